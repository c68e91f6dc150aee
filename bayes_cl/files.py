"""Where files go, and writing them so that a crash or a full disk leaves the old ones whole."""

import glob
import os
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil


def cache_folder() -> Path:
    """For what can be downloaded or compiled again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "bayes_cl"


def write_atomically(path: str | os.PathLike[str], content: bytes | str) -> None:
    """A file that is there keeps its mode and its owner, and a link keeps its target."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path)
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    earlier = path.stat() if path.exists() else None
    try:
        with open(draft, "wb", opener=partial(os.open, mode=0o600 if earlier else 0o666)) as file:
            if earlier:
                _give_access(draft, earlier)
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _give_access(path: Path, like: os.stat_result) -> None:
    for user, group in ((-1, like.st_gid), (like.st_uid, -1)) if hasattr(os, "chown") else ():
        with suppress(OSError):  # only root may give a file away
            os.chown(path, user, group)
    path.chmod(stat.S_IMODE(like.st_mode))


def _remove_abandoned(path: Path) -> None:
    """The drafts of writers that were killed. In a container they may have had our own pid."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        pid = draft.name[len(path.name) + 2 : -len(".partial")]
        if pid.isdigit() and (int(pid) == os.getpid() or not psutil.pid_exists(int(pid))):
            draft.unlink(missing_ok=True)
