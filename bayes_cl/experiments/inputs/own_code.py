"""Users' own code, named as `file.py:name`."""

from __future__ import annotations

import hashlib
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from bayes_cl.errors import InputError, unknown
from bayes_cl.randomness import seeded

PREFIX = "own_file_"
_REFERENCE = re.compile(r"(?P<file>[^=]+?\.py)(?::(?P<name>\w+))?(?::(?P<rest>.*))?")


def split_reference(text: str) -> tuple[str, str] | None:
    """`file.py:name:rest` → (`file.py:name`, `rest`), or None if the text names no file."""
    found = _REFERENCE.fullmatch(text)
    if found and not found["name"]:
        raise InputError(f"say what to take from {found['file']}, as in {found['file']}:name")
    return found and (f"{found['file']}:{found['name']}", found["rest"] or "")


def load(reference: str) -> Any:
    """Run the file, once, and return the object of that name."""
    parts = split_reference(reference)
    if parts is None or parts[1]:
        raise InputError(f"{reference!r} must have the form file.py:name")
    file, _, name = reference.rpartition(":")
    module = _run(Path(file).expanduser())
    if not hasattr(module, name):
        public = [
            key
            for key, value in vars(module).items()
            if key[0] != "_" and not isinstance(value, ModuleType)
        ]
        raise InputError(f"{file}: {unknown('name', name, public)}")
    return getattr(module, name)


def one_line(error: BaseException) -> str:
    """The error's message, and the place in the user's own file that raised it, if one did."""
    message = " ".join(str(error).split())
    if not isinstance(error, InputError):
        message = f"{type(error).__name__}: {message}".removesuffix(": ")
    places = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(PREFIX)
    ]
    return message + (places[-1] if places else "")


def _run(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    source = path.read_bytes()
    # The digest tells results which version made them.
    name = PREFIX + hashlib.sha256(source).hexdigest()[:12]
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path.resolve())
        if (folder := str(path.resolve().parent)) not in sys.path:
            sys.path.append(folder)  # it may import its neighbours
        try:
            with seeded(0):  # a module made at the top of the file has the same weights every time
                exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise InputError(f"cannot run {path}: {one_line(error)}") from error
        cloudpickle.register_pickle_by_value(module)  # workers need not see the file
    return sys.modules[name]
