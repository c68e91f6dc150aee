"""Finding a program's step, and the filter that fits it. Nothing here is compiled."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from torch import Tensor

from bayes_cl.models.programs.numpyro.run import validating
from bayes_cl.models.programs.reading.failures import NoFilter
from bayes_cl.models.programs.run import Arrays, Site
from bayes_cl.models.programs.series.filters.base import Filter
from bayes_cl.models.programs.series.filters.forward import Forward
from bayes_cl.models.programs.series.filters.grid import Grid
from bayes_cl.models.programs.series.filters.kalman import Kalman, coloured
from bayes_cl.models.programs.series.linearity import AFFINE, degrees, highest
from bayes_cl.models.programs.series.steps import Form, Outcome, Step, Steps, resting
from bayes_cl.task import Rows

_MOST_STATES = 64  # a step costs their square
_NORMALS = (dist.Normal, dist.MultivariateNormal)


def survey(form: Form, rows: Rows, apart: bool) -> Form:
    """With `apart`, series that lie along one axis are taken to be independent."""
    found = []
    with jax.enable_x64(), validating():
        jax.eval_shape(
            lambda arrays: found.append(_surveyed(form, arrays, apart)),
            jax.tree.map(Tensor.numpy, rows),
        )
    return found[0]


def _surveyed(form: Form, arrays: Arrays, apart: bool) -> Form:
    steps = Steps(form, arrays, {})
    steps.form = form = _around(steps)
    step = steps(steps.init, jnp.array(0), resting)
    if not step.observed:
        raise NoFilter("no site observes a value for each step")
    if odd := [name for name, site in step.latent.items() if not site.is_plain]:
        raise NoFilter(f"latent site {odd[0]!r} is masked or scaled")
    form = replace(
        form,
        shapes={name: one.shape for name, one in steps.sites(step).items()},
        latents={name: site.value_shape for name, site in step.latent.items()},
        observed={
            name: Outcome(
                site.value_shape,
                not steps.run.support(site.fn).is_discrete,
                isinstance(site.fn, dist.MultivariateNormal),
            )
            for name, site in step.observed.items()
        },
        feeds_back=_feeds_back(steps),
    )
    form = _with_filter(form, steps, step, apart)
    if form.first and not (form.kind is Forward and _is_first_state(form, steps)):
        raise NoFilter(f"latent site {form.first!r} is discrete, and is not the first state")
    return form


def _around(steps: Steps) -> Form:
    """With what lies outside the loop."""
    run, loop = steps.run, steps.loop
    capacity = len(next(iter(steps.arrays.values())))
    if not capacity // 2 < loop.length <= capacity:
        raise NoFilter("its scan does not have a step for each row")
    discrete = [name for name, site in run.latent.items() if run.support(site.fn).is_discrete]
    if discrete[1:]:
        raise NoFilter(f"latent sites {discrete} are discrete, and lie outside its scan")
    if not (parameters := [name for name in run.latent if name not in discrete]):
        raise NoFilter("it has no continuous parameter")
    derived = {name: value.shape for name, value in run.derived.items()}
    shapes = {name: site.shape for name, site in run.observed.items()} | derived
    shared = (name for name in derived if max(derived[name], default=0) < loop.length)
    return replace(
        steps.form,
        shared=(*parameters, *(name for name in shared if name in loop.before)),
        lag=capacity - loop.length,
        walk=loop.walk,
        first=next(iter(discrete), None),
        outside=tuple(name for name in shapes if shapes[name][:1] == (loop.length,)),
    )


def _with_filter(form: Form, steps: Steps, step: Step, apart: bool) -> Form:
    if not step.latent:
        return replace(form, kind=Filter, random=(False,) * len(steps.init))
    discrete = all(site.fn.has_enumerate_support for site in step.latent.values())
    if not (discrete or all(isinstance(site.fn, _NORMALS) for site in step.latent.values())):
        raise NoFilter("the latent sites of a step are neither all normal nor all discrete")

    def parts(carry: list[Array], noise: Arrays) -> dict[str, Any]:
        def choose(name: str, site: Site) -> Array:
            if site.value is not None:
                return site.value
            return noise[name] if discrete else coloured(site, noise[name])

        own = steps(carry, jnp.array(0), choose)
        normal = [site for site in own.observed.values() if isinstance(site.fn, _NORMALS)]
        return {
            "carry": own.carry,
            "terms": steps.terms(own.observed),
            "means": [site.fn.loc for site in normal],
            "rest": [(site.value, site.mask, _spread(site.fn)) for site in normal],
        }

    of = degrees(parts, steps.init, {name: site.value for name, site in step.latent.items()})
    random = [False] * len(steps.init)
    while (
        reached := [a or bool(b) for a, b in zip(random, of(random, True)["carry"], strict=True)]
    ) != random:
        random = reached
    state = [leaf for leaf, varies in zip(steps.init, random, strict=True) if varies]
    if not state:
        raise NoFilter("no latent site of a step reaches the next one")
    axes = {one.shape[:1] for one in state} | {site.shape[:1] for site in step.latent.values()}
    axes |= {steps.own(name, jnp.zeros(one.shape)).shape[:1] for name, one in step.observed.items()}
    entries = math.prod(axes.pop()) if apart and len(axes) == 1 else 1
    form = replace(form, random=tuple(random), entries=entries)

    if discrete:
        if highest(of(random, False)["carry"]):
            raise NoFilter("its state holds more than the last step's discrete values")
        choices = {name: len(one.fn.enumerate_support(False)) for name, one in step.latent.items()}
        form = replace(form, kind=Forward, choices=choices)
        if (count := _count_states(form)) > _MOST_STATES:
            raise NoFilter(f"its state has {count:,} values, and the limit is {_MOST_STATES}")
        return form
    found = of(random, True)
    if highest(found["carry"]) > AFFINE:
        raise NoFilter("its step is not linear in the state")
    plain = all(
        isinstance(one.scale, int | float) and one.scale == 1 for one in step.observed.values()
    )
    normal = plain and len(found["means"]) == len(step.observed)
    if normal and highest(found["means"]) <= AFFINE and not highest(found["rest"]):
        return replace(form, kind=Kalman)
    if sum(one.size for one in state) > entries:
        raise NoFilter(
            "its outcome is not linear and normal, and its state is more than one number"
        )
    return replace(form, kind=Grid, observes_first=not of(False, True)["terms"])


def _spread(normal: Any) -> Array:
    return normal.scale if isinstance(normal, dist.Normal) else normal.scale_tril


def _count_states(form: Form) -> int:
    sizes = {name: math.prod(shape) // form.entries for name, shape in form.latents.items()}
    return math.prod(form.choices[name] ** size for name, size in sizes.items())


def _is_first_state(form: Form, steps: Steps) -> bool:
    site = steps.run.latent[str(form.first)]
    if not site.fn.has_enumerate_support or math.prod(site.value_shape) != form.entries:
        return False
    return len(site.fn.enumerate_support(False)) <= _count_states(form)


def _feeds_back(steps: Steps) -> bool:
    def reads(outcomes: Arrays) -> Any:
        unseen = lambda name, site: resting(name, replace(site, value=None))  # noqa: E731
        step = steps.on(outcomes)(steps.init, jnp.array(0), unseen)
        sites = (step.latent | step.observed).values()
        return step.carry, step.derived, [jax.tree.leaves(site.fn) for site in sites]

    outcomes = {name: steps.arrays[name] for name in steps.form.outcomes}
    return bool(highest(degrees(reads, outcomes)(True)))
