"""How a user's function is called: its signature, and what is fixed as rows and draws vary."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from bayes_cl.arguments import given_as_pair
from bayes_cl.errors import InputError
from bayes_cl.frozen import replace
from bayes_cl.models.programs.room import Room, padded_sizes
from bayes_cl.models.schema import Shape as Shape
from bayes_cl.task import SITE_VALUE as SITE_VALUE
from bayes_cl.task import Constants, Head, Task

PLACES = f"{SITE_VALUE}places of the latents"  # (N, d): where they lie in a sampler's flat vector
ALL = f"{SITE_VALUE}all "  # the constant "=all x" holds every row of x so far
ITEM = "/"  # "data/x" names the item x of an argument that is a dict


class Signature:
    """A function, and the names by which it takes data.

    Attributes:
        names: its arguments, less `head`.
        required: those that have no default.
        valued: those whose default is not None.
        ordered: those that can be given by position, `head` among them.
        pair: the two that take x and y in `update(x, y)`.
        any_head: whether heads differ by their point estimates, and so need no argument.
    """

    def __init__(self, fn: Callable[..., Any], any_head: bool = False) -> None:
        self.fn = fn
        self.any_head = any_head
        parameters = inspect.signature(unhandled(fn)).parameters
        self.has_heads = "head" in parameters
        kinds = inspect.Parameter
        self.open = any(one.kind == kinds.VAR_KEYWORD for one in parameters.values())
        named = [
            one
            for one in parameters.values()
            if one.name != "head" and one.kind not in (kinds.VAR_POSITIONAL, kinds.VAR_KEYWORD)
        ]
        self.names = [one.name for one in named]
        self.required = [one.name for one in named if one.default is kinds.empty]
        defaults = {one.name: one.default for one in named if one.name not in self.required}
        self.valued = [name for name, default in defaults.items() if default is not None]
        self.positional = [one.name for one in named if one.kind == kinds.POSITIONAL_ONLY]
        by_place = (kinds.POSITIONAL_ONLY, kinds.POSITIONAL_OR_KEYWORD)
        self.ordered = [one.name for one in parameters.values() if one.kind in by_place]
        self.pair = self.names[:2]
        if {"x", "y"} <= set(self.names):
            self.pair = ["x", "y"]
        elif len(self.names) < 2 and len(named) + self.has_heads < len(parameters):
            self.pair = self.positional = [*self.names, *["x", "y"][len(self.names) :]]

    def named(self, task: Task) -> Task:
        """`Task(x, y)` under the names of the arguments that take x and y. Others are unchanged."""
        if task.roles.aliases or self.pair == ["x", "y"] or not given_as_pair(task):
            return task
        if len(self.pair) < 2:
            raise InputError("the program takes no y beside x; give its data by name")
        if self.pair[0] == "y":
            raise InputError("the program's first argument is y; give its data by name")
        return task.renamed(dict(zip("xy", self.pair, strict=True)))

    def call(self, values: Mapping[str, Any], head: Head) -> Any:
        arguments: dict[str, Any] = {}
        for name, value in values.items():
            argument, is_item, key = name.partition(ITEM)
            arguments[argument] = arguments.get(argument, {}) | {key: value} if is_item else value
        if head is not None and not (self.has_heads or self.any_head):
            raise InputError(f"unknown head {head!r}: this program has no argument named head")
        if head is not None and self.has_heads:
            arguments["head"] = head
        leading = [arguments.pop(name) for name in self.positional if name in arguments]
        return self.fn(*leading, **arguments)


def unhandled(fn: Any) -> Any:
    """The function that has the arguments: effect handlers wrap it in (*args, **kwargs)."""
    if isinstance(fn, nn.Module):
        return fn.forward
    wrapper = getattr(fn, "func", None)
    if isinstance(wrapper, functools.partial) and wrapper.args and callable(wrapper.args[-1]):
        return unhandled(wrapper.args[-1])  # Pyro's
    is_handler = type(fn).__module__.startswith(("pyro.", "numpyro."))
    return unhandled(fn.fn) if is_handler and hasattr(fn, "fn") else fn


class WholeCall(NamedTuple):
    """How a program is run on all its rows at once.

    Attributes:
        rows: the length of the longest array, or 0 if the program is not run in this way.
        numpy: whether NumPyro gets NumPy's arrays, as it must for `int(np.max(x))`, and not JAX's.
        samples_gaps: whether what an `obs_mask` leaves out is read, and is therefore a latent site.
        items: into how many independent parts the discrete latents fall, or 0 if into none.
        entries: the shape of those that fall further, into independent entries of an item.
        inner: how many combinations one such entry has.
        mixed: the continuous latent sites whose priors read a discrete one.
        known: for each site that has outcomes to come, the shape of the terms that count.
        unknown: the sites that have nothing else.
        coming: for each site that gains new rows, their axis, and the place of the first.
    """

    rows: int = 0
    numpy: bool = False
    samples_gaps: bool = False
    items: int = 0
    entries: Shape = ()
    inner: int = 1
    mixed: tuple[str, ...] = ()
    known: tuple[tuple[str, Shape], ...] = ()
    unknown: tuple[str, ...] = ()
    coming: tuple[tuple[str, tuple[int, int]], ...] = ()


@dataclass(frozen=True)
class Call:
    """A program at one head and one set of constants. Equal calls share their compilations.

    Attributes:
        counts: the arguments that take the number of rows.
        shapes: the global latent sites' unconstrained shapes, in the order of flat vectors.
        local: for each continuous latent site in the rows' plate, that of one row's entries.
        guided: whether the local sites' values come from a guide, in the model's own space.
        discrete: for each discrete latent site, the shape of one row's entries and their choices.
        row_axes: the sites whose rows lie along another axis than the first, each with that axis.
        penalties: observed sites and factors that read no row, and so belong to the prior, each
            with the last latent site that it depends on.
        pooled: whether a site sums or selects rows, so that a row's term needs a run of its own.
        focus: the one site that is being predicted.
        drawn: local sites, and observed ones whose values were not given, that are drawn.
        given: the observed sites that tell about a row's own latents: those before any that is
            drawn or in focus.
        room: how its plates are padded, if they are.
    """

    signature: Signature
    head: Head
    counts: tuple[str, ...]
    constants: Mapping[str, Any] = field(compare=False)
    constants_key: tuple = ()
    shapes: tuple[tuple[str, Shape], ...] = ()
    local: tuple[tuple[str, Shape], ...] = ()
    guided: bool = False
    discrete: tuple[tuple[str, Shape, int], ...] = ()
    row_axes: tuple[tuple[str, int], ...] = ()
    penalties: tuple[tuple[str, str | None], ...] = ()
    pooled: bool = False
    focus: str | None = None
    drawn: frozenset[str] = frozenset()
    given: tuple[str, ...] = ()
    whole: WholeCall = WholeCall()  # noqa: RUF009
    room: Room | None = field(default=None, compare=False)

    @property
    def floats(self) -> dict[str, float]:
        """The constants that are plain floats."""
        return {name: value for name, value in self.constants.items() if type(value) is float}

    def outline(self) -> Call:
        """This call, made equal to those that differ from it only in their `floats`."""
        floats = self.floats
        key = tuple((name, float if name in floats else own) for name, own in self.constants_key)
        return replace(self, constants_key=key)

    def padded(self) -> Call:
        """This call with its plates padded, which is equal for many of their sizes."""
        if self.room is None:
            return self
        sizes = padded_sizes(self.room.sizes)
        key = tuple((dict(self.constants_key) | dict(Constants(sizes).key)).items())
        constants, shapes = {**self.constants, **sizes}, tuple(self.room.layout.items())
        return replace(self, constants=constants, constants_key=key, shapes=shapes, room=None)

    def with_floats(self, floats: Mapping[str, Any]) -> Call:
        return replace(self, constants={**self.constants, **floats})

    def count(self, rows: Mapping[str, Any]) -> int:
        """How many rows the function gets."""
        return self.whole.rows or len(next(iter(rows.values())))

    @classmethod
    def of(cls, signature: Signature, task: Task) -> Call:
        key = task.constants.key
        return cls(signature, task.head, task.roles.counts, task.constants, key)

    def __call__(self, rows: Mapping[str, Any], array: Callable[[Any], Any]) -> Any:
        """Run the function on these rows. `array` makes a constant one of the engine's own."""
        values = {name: rows[name] for name in rows if not name.startswith(SITE_VALUE)}
        values |= {name.removeprefix(ALL): array(value) for name, value in self.constants.items()}
        return self.signature.call(values | dict.fromkeys(self.counts, self.count(rows)), self.head)
