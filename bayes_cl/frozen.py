"""Changed copies of frozen dataclasses, of which one update makes dozens."""

import dataclasses
from functools import cache
from typing import Any, TypeVar

Value = TypeVar("Value")


def replace(value: Value, /, **changes: Any) -> Value:
    """As `dataclasses.replace`, in a fifth of the time. The constructor must take every field."""
    kind: Any = type(value)
    names, is_checked = _facts(kind)
    changed = object.__new__(kind)
    own = changed.__dict__
    own.update(value.__dict__)
    if len(own) > len(names):
        for cached in own.keys() - names:
            del own[cached]
    own.update(changes)
    if len(own) > len(names):
        raise TypeError(f"{kind.__name__} has no field {min(own.keys() - names)!r}")
    if is_checked:
        changed.__post_init__()
    return changed


@cache
def _facts(kind: type) -> tuple[frozenset[str], bool]:
    return frozenset(one.name for one in dataclasses.fields(kind)), hasattr(kind, "__post_init__")
