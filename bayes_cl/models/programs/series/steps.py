"""A program's loop, taken out so that one step can be run from any state. All of this is JAX.

The program always gets all the rows so far, padded to a capacity. So it may count time with
`arange`, start from `y[0]` or take lags, and one compilation serves many lengths.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.contrib.control_flow.scan import _subs_wrapper, scan_wrapper
from numpyro.primitives import _PYRO_STACK

from bayes_cl.models.programs.call import Call, Shape, Signature
from bayes_cl.models.programs.numpyro.run import Message, NumPyroRun
from bayes_cl.models.programs.reading.failures import NoFilter
from bayes_cl.models.programs.run import Arrays, Site

Choose = Callable[[str, Site], Array]  # the value of a site; an observed one has its own already


class Outcome(NamedTuple):
    shape: Shape
    is_real: bool
    is_correlated: bool


@dataclass(frozen=True, eq=False)
class Form:
    """What a survey has found of a series at one capacity.

    Attributes:
        call: the program with its constants, and with neither rows nor `counts`.
        outcomes: the arrays that sites observe.
        kind: the class of its filter.
        shared: the parameters, and the deterministic sites that are made from them alone.
        shapes: of each site's value in one step.
        lag: how many rows come before the first step's, as one does with `scan(f, y[0], y[1:])`.
        walk: the `GaussianRandomWalk` over the rows, if that is the loop.
        first: a discrete latent site that is the first state.
        outside: the sites outside the loop that have a value for each step.
        latents: the shape of each latent site of a step.
        observed: a step's observed sites and factors.
        choices: for each discrete one, how many values an entry can take.
        random: for each leaf of the carry, whether it depends on them.
        entries: how many independent series lie along the first axis of the state.
        observes_first: whether the outcome reads the state that enters a step, and not the new one.
        feeds_back: whether a step reads the outcomes otherwise than through `sample`.
        columns: for each observed site, the array that it equals, or None if it is a transform.
    """

    call: Call
    counts: tuple[str, ...]
    outcomes: tuple[str, ...]
    kind: Any = None
    shared: tuple[str, ...] = ()
    shapes: dict[str, Shape] = field(default_factory=dict)
    lag: int = 0
    walk: str | None = None
    first: str | None = None
    outside: tuple[str, ...] = ()
    latents: dict[str, Shape] = field(default_factory=dict)
    observed: dict[str, Outcome] = field(default_factory=dict)
    choices: dict[str, int] = field(default_factory=dict)
    random: tuple[bool, ...] = ()
    entries: int = 1
    observes_first: bool = False
    feeds_back: bool = False
    columns: dict[str, str | None] = field(default_factory=dict)

    def on(self, arrays: Arrays) -> Call:
        counts = dict.fromkeys(self.counts, len(next(iter(arrays.values()))))
        return replace(self.call, constants={**self.call.constants, **arrays, **counts})


class Loop(NamedTuple):
    step: Callable[[Any, Array], tuple[Any, Any]]  # (carry, the step's number) → (carry, output)
    init: Any
    length: int
    before: frozenset[str]  # the sites that came before it
    walk: str | None = None


class Record(NumPyroRun):
    """One run of a program or of a step, whose sites have the values that `choose` gives.

    Args:
        enter: what the loop returns, in place of running it.
        gap: whether NaN is a missing observation here. It is not if the program has made it.
        passed: the sites that are left to the run that encloses this one.
    """

    def __init__(
        self,
        call: Call,
        choose: Choose,
        enter: Callable[[Loop], Any] | None = None,
        is_walk: Callable[[str, int], bool] = lambda name, steps: False,
        gap: Any = True,
        passed: Collection[str] = (),
    ) -> None:
        self.choose, self.enter, self.is_walk = choose, enter, is_walk
        self.gap, self.passed = gap, passed
        self.values: Arrays = {}  # of the latent sites
        super().__init__(call, {}, {})

    def process_message(self, msg: Message) -> None:
        if msg["type"] in ("sample", "deterministic") and msg["name"] in self.passed:
            self.claim(msg["name"])
        else:
            super().process_message(msg)

    def postprocess_message(self, msg: Message) -> None:
        super().postprocess_message(msg)
        if msg["type"] == "sample" and msg["name"] in self.passed:
            self.values[msg["name"]] = msg["value"]

    def visit(self, name: str, site: Site, observed: Array) -> Array:
        self.claim(name)
        outcome = name.removesuffix("_unobserved")
        if observed is None and outcome != name and f"{outcome}_observed" in self.observed:
            return self._impute(outcome, site)
        walks = observed is None and isinstance(site.fn, dist.GaussianRandomWalk)
        if walks and self.enter and self.is_walk(name, site.fn.num_steps):
            return jnp.moveaxis(self.enter(_walk(name, site, frozenset(self.names)))[1], 0, -1)
        site.value = observed
        if observed is not None and observed.dtype.kind == "f" and not self.is_factor(site):
            events = range(-len(site.fn.event_shape), 0)
            there = ~(self.gap & jnp.isnan(observed).all(tuple(events)))
            site.mask = there if site.mask is None else there & site.mask
        site.value = self.choose(name, site)
        if observed is None:
            self.latent[name], self.values[name] = site, site.value
        else:
            self.observed[name] = site
        return site.value

    def _enter_flow(self, msg: Message) -> None:
        if self.enter is None or msg["fn"] is not scan_wrapper:
            raise NoFilter("it uses cond, or one scan inside another")
        step, init, inputs, length, reverse = msg["args"]
        if reverse:
            raise NoFilter("its scan runs backwards")
        around = _PYRO_STACK[_PYRO_STACK.index(self) :]
        if any(isinstance(handler, handlers.mask | handlers.scale) for handler in around):
            raise NoFilter("a mask or a scale lies around its scan, and not inside the step")
        length = len(jax.tree.leaves(inputs)[0]) if length is None else length

        def numbered(carry: Any, number: Array) -> tuple[Any, Any]:
            given = step
            for kind, data in msg["kwargs"]["substitute_stack"]:
                value = partial(_subs_wrapper, data, number, length)
                given = getattr(handlers, kind)(given, **{f"{kind}_fn": value})
            return given(carry, jax.tree.map(lambda array: jnp.asarray(array)[number], inputs))

        carry, outputs = self.enter(Loop(numbered, init, length, frozenset(self.names)))
        msg["value"] = (length, None, carry), (_NoSites, outputs)


class _NoSites:
    trace: dict[str, Message] = {}  # noqa: RUF012


class Step(NamedTuple):
    carry: list[Array]  # its leaves, afterwards
    latent: dict[str, Site]
    observed: dict[str, Site]
    derived: Arrays


class Steps:
    """The loop at one value of the parameters. Without `values` an enclosing run sets them.

    Attributes:
        run: the program's own sites. What the loop returned there is zeros.
        init: the leaves of the first carry.
    """

    init: list[Array]
    tree: Any

    def __init__(self, form: Form, arrays: Arrays, values: Arrays | None = None) -> None:
        self.form = form
        self.arrays = arrays
        self.values = values or {}
        self.loop: Loop = None  # type: ignore[assignment]
        capacity = len(next(iter(arrays.values())))
        self.run = Record(
            form.on(arrays),
            self._outer,
            self._open,
            lambda name, steps: capacity // 2 < steps <= capacity,
            passed=form.shared if values is None else (),
        )
        if self.loop is None:
            raise NoFilter("")
        self.values = self.run.values

    def on(self, arrays: Arrays, **values: Array) -> Steps:
        return Steps(self.form, self.arrays | arrays, self.values | values)

    def __call__(self, carry: Sequence[Array], number: Array, choose: Choose) -> Step:
        """One step, with that row's part of the sites outside the loop."""
        form = self.form
        rows = (self.arrays[name][number + form.lag] for name in form.outcomes)
        gap = sum(jnp.isnan(row).sum() for row in rows) > 0
        (after, output), run = self._inner(self.tree.unflatten(carry), number, choose, gap)
        leaves = [
            jnp.asarray(new).astype(old.dtype)
            for new, old in zip(self.tree.flatten_up_to(after), self.init, strict=True)
        ]
        step = Step(leaves, run.latent, run.observed, run.derived)
        if not form.outside:
            return step
        window = {
            name: jax.lax.dynamic_slice_in_dim(array, number, form.lag + 1)
            for name, array in self.arrays.items()
        }
        rest = Record(
            form.on(window),
            lambda name, site: (choose if name in form.outside else self._outer)(name, site),
            lambda loop: (after, jax.tree.map(lambda one: jnp.asarray(one)[None], output)),
            lambda name, steps: name == form.walk,
            gap,
        )
        for own, found in (step.observed, rest.observed), (step.derived, rest.derived):
            own |= {name: found[name] for name in form.outside if name in found}
        return step

    def own(self, name: str, array: Array) -> Array:
        """A site's values or terms in one step. Outside the loop they have an axis of one row."""
        return array[0] if name in self.form.outside else array

    def sites(self, step: Step) -> Arrays:
        """The value of each."""
        sampled = step.latent | step.observed
        values = {
            name: jnp.broadcast_to(site.value, site.value_shape)
            for name, site in sampled.items()
            if not self.run.is_factor(site)
        }
        return {name: self.own(name, one) for name, one in (values | step.derived).items()}

    def terms(self, sites: dict[str, Site], entries: int = 1) -> Array:
        """(entries,): the log density of these sites."""
        each = (self.run.log_prob(site).reshape(entries, -1).sum(1) for site in sites.values())
        return sum(each, jnp.zeros(entries))

    def opening(self) -> Array:
        """The log density of what is observed once, as the first row of an autoregression is."""
        observed = self.run.observed
        return self.terms({n: observed[n] for n in observed if n not in self.form.outside})[0]

    def _outer(self, name: str, site: Site) -> Array:
        return self.values[name] if name in self.values else resting(name, site)

    def _inner(self, carry: Any, number: Array, choose: Choose, gap: Any) -> tuple[Any, Record]:
        results = []
        body = Signature(lambda: results.append(self.loop.step(carry, number)))
        run = Record(replace(self.form.call, signature=body, constants={}), choose, gap=gap)
        return results[0], run

    def _open(self, loop: Loop) -> tuple[Any, Any]:
        if self.loop is not None:
            raise NoFilter("it has more than one scan or random walk")
        self.loop = loop
        carry, output = jax.eval_shape(
            lambda init, number: self._inner(init, number, resting, True)[0], loop.init, 0
        )
        leaves, self.tree = jax.tree.flatten(loop.init)
        pairs = zip(leaves, jax.tree.leaves(carry), strict=True)
        self.init = [jnp.asarray(leaf).astype(like.dtype) for leaf, like in pairs]
        stacked = jax.tree.map(lambda one: jnp.zeros((loop.length, *one.shape), one.dtype), output)
        return jax.tree.map(jnp.zeros_like, carry), stacked


def resting(name: str, site: Site) -> Array:
    """An observed site's own value, and any possible one of a latent site."""
    if site.value is not None:
        return site.value
    support = site.fn.support
    return support.feasible_like(jnp.zeros(site.value_shape, int if support.is_discrete else float))


def _walk(name: str, site: Site, before: frozenset[str]) -> Loop:
    if not site.is_plain:
        raise NoFilter(f"the random walk {name!r} is masked or scaled")

    def step(last: Array, number: Array) -> tuple[Array, Array]:
        value = numpyro.sample(name, dist.Normal(last, site.fn.scale))
        return value, value

    return Loop(step, jnp.zeros(site.shape), site.fn.num_steps, before, name)


def has_loop(call: Call, wide: bool) -> bool:
    """Whether the program, which runs on these rows, has a scan or a random walk."""
    found = []

    class Look(Record):
        def process_message(self, msg: Message) -> None:
            fn = self.unwrap(msg["fn"], (), None, 1, {}).fn if msg["type"] == "sample" else None
            if msg.get("fn") is scan_wrapper or isinstance(fn, dist.GaussianRandomWalk):
                found.append(msg["type"])
                raise NoFilter("")
            super().process_message(msg)

    with jax.enable_x64(wide), suppress(Exception):
        jax.eval_shape(lambda: Look(call, resting).values)
    return bool(found)
