"""How two configurations differ, and which flags would make the new one the stored one again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple


class Change(NamedTuple):
    place: tuple[str, ...]
    was: Any
    now: Any

    def __str__(self) -> str:
        return f"{' '.join(self.place)} was {self.was!s:.60}, and is now {self.now!s:.60}"

    def flag(self) -> str | None:
        """What to put on the command line to undo it, if there is such a flag."""
        was = self.was
        match self.place:
            case ("arms", _, "model", "prior_scale") if isinstance(was, float | int):
                return f"--prior-scale {was:.15g}"
            case ("arms", _, "model", "prior_scale") if isinstance(was, str):
                return f"--prior-scale {was}"
            case ("arms", _, "model", "hidden") if was is not None:
                return f"--hidden {' '.join(map(str, was or [0]))}"
            case ("schemes",):
                return f"--schemes {' '.join(was)}"
            case ("orders",):
                return f"--orders {len(was)}"
            case ("settings", "parameters"):
                return "no --predictions-only" if was else "--predictions-only"
            case ("validation" | "evaluate" | "device" as name,) | ("settings", name):
                return f"no --{name}" if was is None else f"--{name} {was}"
        return None


def changes(old: Any, new: Any, *place: str) -> Iterator[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from changes(old.get(key), new.get(key), *place, key)
    elif old != new:
        yield Change(place, old, new)


def remedy(found: Sequence[Change], command: str | None) -> str:
    """How to go on with the stored experiment, as far as that can be told."""
    if any(change.place == ("validation",) for change in found):  # which cuts the data otherwise
        found = [change for change in found if change.place[0] != "data"]
    flags = list(dict.fromkeys(change.flag() for change in found))
    if None not in flags:
        return f"to go on with it, give {' '.join(map(str, flags))} (or the same settings), or "
    return f"its last command was `{command}`; give its settings, or " if command else ""
