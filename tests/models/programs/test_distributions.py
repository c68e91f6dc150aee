"""Every distribution of both engines has the engine's own density, and can be predicted.

Several share a program, and nothing is fitted, since compiling is what takes the time.
"""

import contextlib
import inspect
import itertools
import math
from dataclasses import dataclass
from functools import partial

import distributions
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from engines_alike import NUMPYRO, PYRO, both_engines
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.models.programs.numpyro.bridge import _options
from bayes_cl.posteriors import Gaussian
from bayes_cl.schemes import Info, Traits

TABLES = {id(NUMPYRO): distributions.NUMPYRO, id(PYRO): distributions.PYRO}
ROWS = 4
SHIFTS = (-20.0, 20.5, 0.25)  # each takes some values out of their supports
X, TRIALS = np.linspace(-0.6, 0.7, ROWS), np.arange(ROWS) + 3

LEFT_OUT = {
    id(NUMPYRO): {
        "Distribution": "abstract",
        "Delta": "a point mass has no density",
        "ImproperUniform": "a flat prior, which cannot be drawn",
        "Unit": "a factor",
    },
    id(PYRO): {
        "Distribution": "abstract",
        "ExponentialFamily": "abstract",
        "TorchDistribution": "abstract",
        "Delta": "a point mass has no density",
        "Empirical": "point masses have no density",
        "ImproperUniform": "a flat prior, which cannot be drawn",
        "Unit": "a factor",
        "GaussianMRF": "Pyro gives it neither a support nor a sampler",
        "LinearHMM": "Pyro gives it no log_prob",
        "GaussianScaleMixture": "its log_prob takes one vector, and no rows",
        "GroupedNormalNormal": "as GaussianScaleMixture",
        "GeneralizedPareto": "torch's log_prob fails in float64",
        "CoalescentTimes": "Pyro crashes on times that no tree has, as made-up rows are",
        "CoalescentTimesWithRate": "as CoalescentTimes",
        "OneOneMatching": "one discrete structure, whose support is checked without rows",
        "OneTwoMatching": "as OneOneMatching",
        "SpanningTree": "as OneOneMatching",
    },
}
NO_PRIOR = {
    id(NUMPYRO): {
        "IntervalCensoredDistribution": "its value is an interval of data",
        "ProjectedNormal": "NumPyro cannot map a sphere to unconstrained space",
    },
    id(PYRO): {
        "ProjectedNormal": "Pyro cannot map a sphere to unconstrained space",
        "Rejector": "it declares no support",
        "VonMises3D": "as ProjectedNormal",
        "Wishart": "Pyro cannot map positive definite matrices to unconstrained space",
    },
}
# These have their densities tried, but cannot be drawn.
NO_SAMPLER = {
    id(NUMPYRO): {"GaussianCopulaBeta": "its sampler needs TensorFlow Probability"},
    id(PYRO): dict.fromkeys(
        ["GammaGaussianHMM", "LogNormalNegativeBinomial", "VonMises3D"],
        "Pyro has none",
    ),
}
LABELS = {"Categorical", "CategoricalLogits", "CategoricalProbs", "OrderedLogistic"}


@pytest.fixture(autouse=True)
def quick_compiling():
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@dataclass(frozen=True)
class Unfitted:
    """A narrow Gaussian around zero, whatever the data."""

    traits = Traits(aims_at_posterior=False)

    def update(self, model, prior, tasks, seed):
        loc = {name: torch.zeros(shape).double() for name, shape in model.layout(tasks).items()}
        precision = {name: value + 1e6 for name, value in loc.items()}
        return Gaussian.from_diagonal(loc, precision), Info("none")


def in_groups(size, without=None):
    """Those that cannot be drawn are a group apart."""
    cases = []
    for engine, ppl in {"pyro": PYRO, "numpyro": NUMPYRO}.items():
        names = TABLES[id(ppl)].keys() - (without[id(ppl)] if without else ())
        drawn = sorted(names - NO_SAMPLER[id(ppl)].keys())
        parts = [drawn[start : start + size] for start in range(0, len(drawn), size)]
        parts.append(sorted(names - set(drawn)))
        cases += [pytest.param(ppl, part, id=f"{engine}-{part[0]}-{part[-1]}") for part in parts]
    return pytest.mark.parametrize(("ppl", "names"), cases)


def made(ppl, names, real, trials):
    values = distributions.parameters(ppl.xp, real, trials)
    return {name: distributions.make(TABLES[id(ppl)], name, ppl.dist, values) for name in names}


def in_engine(ppl, function, *arguments):
    """`function` on the engine's own arrays, in float64. Tensors go in and come out."""
    arguments = jax.tree.map(np.asarray, arguments)
    if ppl is PYRO:
        return function(*jax.tree.map(torch.tensor, arguments))
    with jax.enable_x64():
        return jax.tree.map(
            lambda one: torch.tensor(np.array(one)),
            jax.jit(function, compiler_options=_options())(*arguments),
        )


def bijection(ppl, fn):
    if ppl is NUMPYRO:
        return ppl.dist.biject_to(fn.support)
    return torch.distributions.biject_to(support(getattr(fn, "component_distribution", fn)))


def support(fn):
    with contextlib.suppress(NotImplementedError):
        return fn.support
    return torch.distributions.constraints.real


def inside(ppl, fn, trials):
    """A value for each row, in the support."""
    shape = (ROWS, *fn.batch_shape[1:], *fn.event_shape)
    if ppl is PYRO:
        if type(fn).__name__ not in {*NO_SAMPLER[id(ppl)], "DirichletMultinomial"}:
            return fn.sample(() if fn.batch_shape else (ROWS,)).double()
        if not fn.support.is_discrete:
            return torch.nn.functional.normalize(torch.randn(shape).double(), dim=-1)
    if fn.support.is_discrete:
        return (
            ppl.xp.stack([trials - 3, trials * 0 + 1, trials * 0 + 2], -1)
            if fn.event_shape
            else trials % 2
        )
    if fn.support is ppl.dist.constraints.sphere:
        return jnp.broadcast_to(jnp.array([0.6, 0.0, 0.8]), shape)
    free = bijection(ppl, fn).inverse_shape(shape)
    return bijection(ppl, fn)(np.linspace(-1, 1, math.prod(free)).reshape(free))


def own_terms(ppl, names, real, trials, values):
    """(rows, sites): the engine's own log densities. Where Pyro raises they are −inf."""
    if ppl is NUMPYRO:
        fns = made(ppl, names, real, trials)
        values |= {name: values[name].astype(int) for name in names if name in LABELS}
        terms = [fns[name].log_prob(values[name]) for name in names]
        return jnp.stack([one.reshape(len(real), -1).sum(1) for one in terms], 1)
    terms = torch.full((len(real), len(names)), -math.inf).double()
    for row in range(len(real)):
        for place, (name, fn) in enumerate(made(ppl, names, real[[row]], trials[[row]]).items()):
            with contextlib.suppress(ValueError):
                value = values[name][[row]]
                if name != "TruncatedPolyaGamma" or fn.support.check(value):  # it forgets to check
                    terms[row, place] = fn.log_prob(value).sum()
    return terms


@both_engines
def test_every_distribution_is_tried_or_left_out_for_a_reason(ppl):
    exported = {
        name
        for name in ppl.dist.__all__
        if name[0].isupper()
        and (inspect.isfunction(one := getattr(ppl.dist, name)) or hasattr(one, "log_prob"))
    }
    assert sorted([*TABLES[id(ppl)], *LEFT_OUT[id(ppl)]]) == sorted(exported)


@in_groups(6)
def test_as_a_likelihood(ppl, names):
    def program(x, trials, **outcomes):
        shift = ppl.sample("shift", ppl.dist.Normal(0.0, 1.0))
        for name, fn in made(ppl, names, x + 0.1 * ppl.xp.tanh(shift), trials).items():
            ppl.sample(name, fn, obs=outcomes[name])

    def examples(x, trials):
        return {name: inside(ppl, fn, trials) for name, fn in made(ppl, names, x, trials).items()}

    values = in_engine(ppl, examples, X + 0.1, TRIALS)
    data = {"x": X, "trials": TRIALS, **values}
    learner = bcl.Learner(ppl.model(program), Unfitted(), check=False)
    learner.update(data)

    # The real rows, and then for each site and shift a row in which that site alone is moved.
    task = learner.read(data, None, None, {})
    task = task[torch.arange(ROWS + len(names) * len(SHIFTS)) % ROWS]
    rows = {name: one.clone() for name, one in task.rows.items()}
    for row, (name, shift) in enumerate(itertools.product(names, SHIFTS), ROWS):
        rows[name][row] += int(shift) if name in LABELS else shift
    found = learner.model.log_likelihood(
        {"shift": torch.full((1,), 30.0).double()}, task.replace(rows=rows)
    )
    real = rows["x"] + 0.1
    expected = in_engine(ppl, partial(own_terms, ppl, names), real, rows["trials"], rows)
    assert expected[:ROWS].isfinite().all()
    assert_close(found[0], expected.sum(1), equal_nan=True)

    if names[0] in NO_SAMPLER[id(ppl)]:
        with pytest.raises(bcl.InputError, match=f"{names[0]} cannot be drawn"):
            learner.to_arviz(data, draws=4)
        return
    draws = 3 if ppl is PYRO else 1  # Pyro's vmap needs several, and JAX would pad them to 16
    export = learner.to_arviz(data, draws=draws)
    prediction = learner.predict(x=X, trials=TRIALS, draws=draws)
    for name in names:
        assert export["posterior_predictive"][name].shape == (1, draws, *values[name].shape), name
        assert prediction[name].mean.shape[0] == ROWS, name
    if ppl is PYRO:  # in NumPyro this would compile the export's samplers a second time
        assert all(prediction[name].sample(2).shape[1:] == values[name].shape for name in names)


@in_groups(20, without=NO_PRIOR)
def test_as_a_prior(ppl, names):
    def continuous():
        fns = made(ppl, names, ppl.xp.asarray(X[:2]), ppl.xp.asarray(TRIALS[:2]))
        return {name: fn for name, fn in fns.items() if not support(fn).is_discrete}

    def program(y):
        total = sum(ppl.sample(name, fn).sum() for name, fn in continuous().items())
        ppl.sample(
            "obs",
            ppl.dist.Normal(total + ppl.sample("level", ppl.dist.Normal(0.0, 1.0)), 1.0),
            obs=y,
        )

    def own_density(point):
        total = ppl.dist.Normal(0.0, 1.0).log_prob(point["level"])
        for name, fn in continuous().items():
            value = bijection(ppl, fn)(point[name])
            jacobian = bijection(ppl, fn).log_abs_det_jacobian(point[name], value)
            total = total + fn.log_prob(value).sum() + jacobian.sum()
        return total

    learner = bcl.Learner(ppl.model(program), Unfitted(), check=False)
    learner.update(y=X)
    task = learner.read({"y": X}, None, None, {})
    layout = learner.posterior.layout
    theta = layout.unflatten(0.3 * torch.randn(1, layout.size).double())
    expected = in_engine(ppl, own_density, {name: one[0] for name, one in theta.items()})
    assert expected.isfinite()
    assert_close(learner.model.log_prior(theta, [task], layout)[0], expected.double())
    assert all(draws.isfinite().all() for draws in learner.sample(4).values())
    if ppl is PYRO or names[0] not in NO_SAMPLER[id(ppl)]:  # an export draws from the prior
        assert set(learner.to_arviz(draws=3 if ppl is PYRO else 1)["posterior"].data_vars) == set(
            layout
        )


@pytest.mark.parametrize(
    ("ppl", "name"),
    [(NUMPYRO, "Multinomial"), (NUMPYRO, "DirichletMultinomial"), (PYRO, "DirichletMultinomial")],
)
def test_counts_are_drawn_with_each_rows_own_total(ppl, name):
    def program(x, trials, y=None):
        real = x + 0.1 * ppl.sample("shift", ppl.dist.Normal(0.0, 1.0))
        ppl.sample("obs", made(ppl, [name], real, trials)[name], obs=y)

    learner = bcl.Learner(ppl.model(program), Unfitted(), check=False)
    learner.update(x=X, trials=TRIALS, y=np.outer(TRIALS, [1, 0, 0]))
    prediction = learner.predict(x=X, trials=TRIALS, draws=1)
    draws = prediction.sample(1000).double()
    assert (draws.sum(-1) == torch.tensor(TRIALS)).all()
    assert ((draws.mean(0) - prediction.mean).abs() < 4 * prediction.std / 1000**0.5).all()
    assert_close(draws.std(0), prediction.std, rtol=0.1, atol=0)  # about 4 standard errors
