"""A filter run over some rows. To the engines a series is its parameters and one factor.

Each function here reads one `Evaluation`, and so serves one draw of the parameters.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.experimental import checkify
from jax.flatten_util import ravel_pytree
from numpyro.primitives import _PYRO_STACK
from torch import Tensor

from bayes_cl.models.programs.call import Call
from bayes_cl.models.programs.evaluation import Evaluation
from bayes_cl.models.programs.numpyro.bridge import padded, random_seeds
from bayes_cl.models.programs.numpyro.drawing import draw
from bayes_cl.models.programs.numpyro.run import evaluate, unflatten
from bayes_cl.models.programs.numpyro.runner import NumPyroRunner
from bayes_cl.models.programs.run import Arrays, Site
from bayes_cl.models.programs.runner import Read
from bayes_cl.models.programs.series.filters.base import Belief, Filter
from bayes_cl.models.programs.series.steps import Form, Step, Steps, resting
from bayes_cl.posteriors import Sites
from bayes_cl.task import Rows

FACTOR = "the series"
BELIEF = "=belief"  # among a draw's values: its filter's belief before the first row that counts
_DRAWS_TOGETHER = 512  # at most, so that a step's arrays stay in the cache


@dataclass(frozen=True)
class SeriesCall(Call):
    """Its constants are all arguments of the compiled code:

    rows: the padded arrays.
    first, stop: the rows that count.
    weights: of each row's term.
    anchor, belief, slope: if the earlier rows are gone, the belief is linear in the parameters.
    outcome: values of the site in focus, whose density a forecast gives.

    Attributes:
        span: the length of a pass that cannot be left open, as one with a gradient cannot.
    """

    form: Form = None  # type: ignore[assignment]
    nodes: int = 0
    span: int = 0

    def having(self, **arguments: Any) -> SeriesCall:
        return replace(self, constants={**self.constants, **arguments})

    def __call__(self, rows: Mapping[str, Any], array: Callable[[Any], Any]) -> None:
        point = _PYRO_STACK[-1].point  # of the run that makes this call
        factor = _Pass(self, Steps(self.form, self.constants["rows"]), point)
        numpyro.sample(FACTOR, factor, obs=jnp.zeros(factor.shape()))


class SeriesRunner(NumPyroRunner):
    def parted(self, call: Call) -> tuple[Call, dict[str, Any]]:
        return replace(call, constants={}), dict(call.constants)

    def passes(self, read: Read, call: Call, theta: Sites, brief: bool = False) -> Any:
        """`read` for each draw, stacked."""
        count = len(next(iter(theta.values())))
        room = 128 * math.ceil(count / 128) if count > 16 else None
        draws = jax.tree.map(lambda one: padded(one, room), (theta, random_seeds(count)))
        found = self.run(_each, call, *draws, read=read, brief=brief)
        return jax.tree.map(lambda part: part[:count], found)

    def once(self, read: Read, call: Call, point: Sites) -> Any:
        """At one point, by code that is quick to compile."""
        return self.run(_once, call, point, read=read, brief=True)

    def shapes(self, read: Read, call: Call, point: Sites) -> Any:
        """What `read` gives, with nothing compiled."""
        arguments = jax.tree.map(Tensor.numpy, (dict(call.constants), point))
        with jax.enable_x64():
            return jax.eval_shape(
                lambda own, at: _once(read, call.with_floats(own), at), *arguments
            )


class _Pass(dist.Unit):
    """The factor. It runs the filter only if its density is asked for."""

    def __init__(self, call: SeriesCall, steps: Steps, point: Arrays) -> None:
        super().__init__(jnp.zeros(call.span + 1), validate_args=False)
        self.call, self.steps, self.point, self.given = call, steps, point, call.constants
        self.filter: Filter = call.form.kind(steps, call.nodes)
        ends = (self.given[name] - call.form.lag for name in ("first", "stop"))
        self.first, self.stop = (jnp.maximum(end, 0) for end in ends)  # as numbers of steps

    def log_prob(self, value: Array) -> Array:
        @jax.checkpoint
        def step(belief: Belief, number: Array) -> tuple[Belief, Array]:
            idle = lambda belief, _: (belief, jnp.zeros(()))  # noqa: E731
            return jax.lax.cond(number < self.stop, self.update, idle, belief, number)

        terms = jax.lax.scan(step, self.begin(), self.first + jnp.arange(self.call.span))[1]
        return jnp.append(self.opening(), terms)

    def advance(self) -> tuple[Belief, Array]:
        def step(number: Array, carry: tuple[Belief, Array]) -> tuple[Belief, Array]:
            belief, term = self.update(carry[0], number)
            return belief, carry[1] + term

        return jax.lax.fori_loop(self.first, self.stop, step, (self.begin(), self.opening()))

    def update(self, belief: Belief, number: Array) -> tuple[Belief, Array]:
        belief, term = self.filter.update(belief, number)
        return belief, self.given["weights"][number + self.call.form.lag] * term

    def opening(self) -> Array:
        """It counts with the batch that completes the rows before the first step."""
        rows = max(self.call.form.lag, 1)
        counts = (self.given["first"] < rows) & (rows <= self.given["stop"])
        return jnp.where(counts, self.given["weights"][0] * self.steps.opening(), 0)

    def begin(self) -> Belief:
        start = self.filter.start()
        unravel = ravel_pytree(start)[1]
        if BELIEF in self.point:
            later = unravel(self.point[BELIEF])
        elif "slope" in self.given:
            change = self.given["slope"] @ (self.flat - self.given["anchor"])
            later = self.filter.moved(unravel(self.given["belief"]), unravel(change))
        else:
            return start
        return jax.tree.map(lambda *both: jnp.where(self.first == 0, *both), start, later)

    @property
    def flat(self) -> Array:
        return jnp.concatenate([self.point[name].ravel() for name, _ in self.call.shapes])


def pass_of(evaluation: Evaluation) -> _Pass:
    return evaluation.first.observed[FACTOR].fn


def first_belief(evaluation: Evaluation) -> Array:
    return _flat(pass_of(evaluation).filter.start())


def advanced(evaluation: Evaluation) -> tuple[Array, Array, Array]:
    """The log prior, the weighted log-likelihood of the rows that count, and the last belief."""
    belief, total = pass_of(evaluation).advance()
    return evaluation.log_priors().sum(), total, _flat(belief)


def linearised(evaluation: Evaluation) -> tuple[Array, Array]:
    """The last belief's Jacobian in the parameters, and that belief."""

    def last(flat: Array) -> tuple[Array, Array]:
        moved = replace(evaluation, point=unflatten(evaluation.call.shapes, flat))
        return (_flat(pass_of(moved).advance()[0]),) * 2

    return jax.jacfwd(last, has_aux=True)(pass_of(evaluation).flat)


def smoothed(evaluation: Evaluation) -> Arrays:
    """{site: (span, …)}: a path of the latent and the deterministic sites, given all the rows."""
    own = pass_of(evaluation)
    numbers = jnp.arange(own.call.span)
    keys = jax.random.split(jax.random.key(evaluation.seed), own.call.span + 1)

    def onward(belief: Belief, number: Array) -> tuple[Belief, Belief]:
        return own.filter.update(belief, number)[0], belief

    def back(after: Any, inputs: tuple[Belief, Array]) -> tuple[Any, Arrays]:
        before, step = own.filter.back(*inputs, after, keys[inputs[1]])
        return before, own.steps.sites(step._replace(observed={}))

    last, beliefs = jax.lax.scan(onward, own.filter.start(), numbers)
    paths = jax.lax.scan(back, own.filter.draw(last, keys[-1]), (beliefs, numbers), reverse=True)[1]
    if walk := own.call.form.walk:  # as the program has it
        paths[walk] = jnp.moveaxis(paths[walk], 0, -1)
    return paths


def ahead(evaluation: Evaluation) -> tuple[Array, Array, tuple[Array, ...]]:
    """Of the site in focus, in each step: a draw, the density of `outcome`, and the moments."""
    own = pass_of(evaluation)
    form, focus, run = own.call.form, str(own.call.focus), own.steps.run
    keys = jax.random.split(jax.random.key(evaluation.seed), own.call.span + 1)
    columns = {site: name for site, name in form.columns.items() if name and form.feeds_back}

    def simulate(state: tuple[list[Array], Arrays], inputs: tuple[Array, ...]) -> tuple[Any, Any]:
        (carry, arrays), (number, key, outcome) = state, inputs
        steps = own.steps.on(arrays) if arrays else own.steps
        for own_site, name in columns.items():  # each draw is written where the program reads it
            value = steps.sites(_drawn(steps, carry, number, key))[own_site]
            row = value.reshape(arrays[name].shape[1:]).astype(arrays[name].dtype)
            arrays = arrays | {name: arrays[name].at[number + form.lag].set(row)}
            steps = own.steps.on(arrays)
        step = _drawn(steps, carry, number, key)
        value = steps.sites(step)[focus]
        if (site := (step.latent | step.observed).get(focus)) is None:
            return (step.carry, arrays), (value, jnp.nan, (1.0 * value, 0.0 * value))
        moments = tuple(steps.own(focus, part) for part in run.moments(site))
        given = replace(site, value=outcome.reshape(site.value_shape), mask=None, scale=1)
        return (step.carry, arrays), (value, run.log_prob(given).sum(), moments)

    belief = own.begin()
    carry = own.filter.carry(belief, own.filter.draw(belief, keys[-1]))
    arrays = {name: own.steps.arrays[name] for name in columns.values()}
    arrays |= {
        name: 1.0 * arrays[name] for site, name in columns.items() if form.observed[site].is_real
    }
    inputs = own.stop + jnp.arange(own.call.span), keys[:-1], own.given["outcome"]
    return jax.lax.scan(simulate, (carry, arrays), inputs)[1]


def screened(evaluation: Evaluation) -> tuple[Array, Array]:
    """For each row: whether an outcome is outside a fixed support, and whether a NaN has spread."""
    own = pass_of(evaluation)
    steps, lag = own.steps, own.call.form.lag

    def look(number: Array, faults: Array) -> Array:
        step = steps(steps.init, number, resting)
        fixed = (site for site in step.observed.values() if not jax.tree.leaves(site.fn.support))
        outside = sum((~steps.run.in_support(site)).sum() for site in fixed) > 0
        values = [*step.carry, steps.terms(step.latent | step.observed)]
        spread = sum(jnp.isnan(one).sum() for one in values) > 0
        return faults.at[number + lag].set(jnp.array([outside, spread]))

    faults = jnp.zeros((len(own.given["weights"]), 2), bool)
    # The steps after the last row may read it as a lag.
    faults = jax.lax.fori_loop(own.first, own.stop + lag + 1, look, faults)
    return faults[:, 0], faults[:, 1]


def out_of_range(evaluation: Evaluation) -> Any:
    """The error of an index that JAX would clamp in silence."""
    own = pass_of(evaluation)

    def run(arrays: Arrays) -> Any:
        steps = own.steps.on(arrays)
        step = lambda number, _: steps(steps.init, number, resting).carry  # noqa: E731
        return jax.lax.fori_loop(own.first, own.stop, step, steps.init)

    return checkify.checkify(run, checkify.index_checks)(own.steps.arrays)[0]


def _drawn(steps: Steps, carry: list[Array], number: Array, key: Array) -> Step:
    keys = (jax.random.fold_in(key, index) for index in range(2**30))

    def choose(name: str, site: Site) -> Array:
        return site.value if steps.run.is_factor(site) else draw(site.fn, next(keys), site.shape)

    return steps(carry, number, choose)


def _flat(belief: Belief) -> Array:
    return ravel_pytree(belief)[0]


def _once(read: Read, call: Call, point: Arrays, seed: Any = 0) -> Any:
    made_up: Rows = {"": jnp.zeros(1)}
    return evaluate(read, call, point, made_up, seed)


def _each(read: Read, call: Call, theta: Arrays, seeds: Array) -> Any:
    together = math.gcd(len(seeds), _DRAWS_TOGETHER)
    return jax.lax.map(lambda own: _once(read, call, *own), (theta, seeds), batch_size=together)
