"""Errors that a user can cause, and the library's warnings."""

from __future__ import annotations

import inspect
import traceback
import warnings
from collections.abc import Iterable, Mapping
from difflib import get_close_matches

# The largest value of each count, by the name of its setting. docs/limits.md lists them.
LIMITS = {
    **dict.fromkeys(["chains", "threads", "grid"], 10**3),
    "workers": 10**4,
    **dict.fromkeys(["tasks", "seeds", "orders", "runs"], 10**5),
    **dict.fromkeys(["hidden", "filters", "samples", "moves", "passes"], 10**6),
    **dict.fromkeys(["epochs", "particles", "in_features", "out_features"], 10**7),
    **dict.fromkeys(["draws", "count"], 10**8),
    "batch_size": 2**63 - 1,  # a huge batch is a way to ask for all the rows, and costs nothing
}
OTHER_LIMIT = 10**9
_MUCH_WORSE = 3.0  # a doubt of a kind that was raised is raised again at this many times its size


class InputError(ValueError):
    """Data, a setting, a model or a file cannot be used. The message names the cause."""


class DivergenceError(InputError):
    """A fit produced values that are not finite."""


class InferenceWarning(UserWarning):
    """An update finished, but its posterior should not be trusted as it is."""


class Doubt(str):
    """A reason to distrust a result: a sentence for people, and three facts for code.

    Attributes:
        kind: such as "not converged". A sentence that is given alone is its own kind.
        site: the site that it is about, if any.
        size: how bad it is, as a multiple of the least that is warned of; 1 if it has no measure.
    """

    kind: str
    site: str | None
    size: float

    def __new__(
        cls, text: str, kind: str | None = None, site: str | None = None, size: float = 1.0
    ) -> Doubt:
        doubt = super().__new__(cls, text)
        vars(doubt).update(kind=kind or str(text), site=site, size=float(size))
        return doubt

    def advising(self, advice: str) -> Doubt:
        return Doubt(f"{self}. {advice}", self.kind, self.site, self.size)


def warn(message: str) -> None:
    """Raise an `InferenceWarning` at the line that called the library."""
    modules = [
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    ]
    depth = max(index for index, name in enumerate(modules) if name.split(".")[0] == "bayes_cl")
    warnings.warn(message, InferenceWarning, stacklevel=depth + 2)


def warn_of_new(doubts: Iterable[Doubt], raised: Mapping[str, float]) -> dict[str, float]:
    """Warn of each doubt whose kind is new, or much worse. `raised` has each kind's last size."""
    sizes = dict(raised)
    for doubt in doubts:
        if doubt.size > _MUCH_WORSE * raised.get(doubt.kind, -1):
            warn(doubt)
            sizes[doubt.kind] = max(doubt.size, sizes.get(doubt.kind, 0))
    return sizes


def unknown(kind: str, name: object, known: Iterable[object]) -> InputError:
    """The error for a name that does not exist, with the near ones, or else all of them."""
    names = [str(option) for option in known]
    by_lower = {option.lower(): option for option in names}
    near = [by_lower[match] for match in get_close_matches(str(name).lower(), by_lower)]
    if near:
        return InputError(f"unknown {kind} {name!r}; did you mean {' or '.join(near)}?")
    listed = ", ".join(names[:20]) + (", …" if len(names) > 20 else "")
    return InputError(f"unknown {kind} {name!r}; known: {listed or 'none'}")


def require_choice(kind: str, value: object, *options: object) -> None:
    if value not in options:
        raise unknown(kind, value, [option for option in options if option is not None])


def require_positive(**settings: object) -> None:
    """Each setting is None, which means "choose for me", or a finite number above zero."""
    for name, value in settings.items():
        number = isinstance(value, int | float) and not isinstance(value, bool)
        if value is not None and not (number and 0 < value < float("inf")):  # type: ignore[operator]
            raise InputError(f"{name} must be a positive number, not {value!r}")


def require_count(**settings: object) -> None:
    """Each setting is None, or a whole number from 1 to the limit for its name."""
    for name, value in settings.items():
        if value is None:
            continue
        if not isinstance(value, int) or isinstance(value, bool) or value < 1:
            raise InputError(f"{name} must be a positive whole number, not {value!r}")
        if value > (limit := LIMITS.get(name, OTHER_LIMIT)):
            raise InputError(f"{name} would be {value:,}, and the limit is {limit:,}")


def require_below_one(**values: object) -> None:
    for name, value in values.items():
        if not (isinstance(value, int | float) and 0 <= value < 1):
            raise InputError(f"{name} must lie in [0, 1), not {value!r}")
