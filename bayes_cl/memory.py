"""Refusing an allocation that cannot fit, before it is made."""

from collections.abc import Iterator
from pathlib import Path

import psutil

from bayes_cl.errors import InputError

_ALWAYS_FITS = 2**20  # bytes. Reading the limits takes longer than working on these.
_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def require_memory(what: str, size: int, alternative: str, copies: int = 6) -> None:
    """Refuse `what`, of `size` bytes, unless the `copies` that its algorithm holds at once fit."""
    if size * copies < _ALWAYS_FITS:
        return
    ceilings = {"this machine has": psutil.virtual_memory().total}
    if limits := list(container_limits()):
        ceilings["this container allows"] = min(limits)
    if (left := _address_space_left()) is not None:
        ceilings["ulimit -v leaves"] = left
    cause, ceiling = min(ceilings.items(), key=lambda item: item[1])
    if size * copies > ceiling:
        raise InputError(
            f"{what} takes {size / 2**30:,.1f} GiB, and about {copies} times that to work on, "
            f"but {cause} {ceiling / 2**30:.1f} GiB; {alternative}"
        )


def container_limits() -> Iterator[int]:
    """The limits in bytes of this process's control group, and of each group above it."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # version 2 has one tree for all controllers
            name = "memory.max"
        elif "memory" in controllers.split(","):
            name = "memory.limit_in_bytes"
        else:
            continue
        # A container may see its own group as the root, so the root is read too.
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            if (text := _read(_CGROUPS / controllers / folder / name)).isdigit():
                yield int(text)


def _address_space_left() -> int | None:
    """What `ulimit -v` leaves beyond all that is mapped already, or None without such a limit."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return None
    process = psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0]
    return None if limit == psutil.RLIM_INFINITY else max(0, limit - process.memory_info().vms)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
