"""Under each effect handler, a program has the log joint that its engine gives it."""

import jax
import numpy as np
import numpyro
import pyro
import pytest
import torch
from engines_alike import NUMPYRO, PYRO, both_engines, fitted
from numpyro.infer.util import log_density
from pyro import poutine
from pyro.infer import reparam
from torch.testing import assert_close

import bayes_cl as bcl

X, Y = np.linspace(-1, 1, 6), np.array([0.3, -0.2, 1.1, 0.8, 2.0, 1.4])


def _normal(ppl):
    return ppl.dist.Normal(0.5, 2.0)


def _number(ppl):
    return ppl.xp.asarray(0.25)


def _earlier_trace(ppl):
    if ppl is PYRO:
        with poutine.block():
            return poutine.trace(lambda: ppl.sample("slope", _normal(ppl))).get_trace()
    return {"slope": {"type": "sample", "is_observed": False, "value": 0.25, "infer": {}}}


def _decentred(ppl):
    return (reparam if ppl is PYRO else numpyro.infer.reparam).LocScaleReparam(0.0)


# name: (the statements that it wraps, its arguments given the engine and x)
_SHARED = {
    "block": ("rows", lambda ppl, x: {"hide": ["obs"]}),
    "condition": ("slope", lambda ppl, x: {"data": {"slope": _number(ppl)}}),
    "do": ("slope", lambda ppl, x: {"data": {"slope": _number(ppl)}}),
    "infer_config": ("rows", lambda ppl, x: {"config_fn": lambda site: {}}),
    "lift": ("param", lambda ppl, x: {"prior": {"offset": _normal(ppl)}}),
    "mask": ("rows", lambda ppl, x: {"mask": x > 0}),
    "reparam": ("slope", lambda ppl, x: {"config": {"slope": _decentred(ppl)}}),
    "replay": ("slope", lambda ppl, x: {"trace": _earlier_trace(ppl)}),
    "scale": ("rows", lambda ppl, x: {"scale": 2 + x}),
    "seed": ("slope", lambda ppl, x: {"rng_seed": 0}),
    "substitute": ("param", lambda ppl, x: {"data": {"offset": _number(ppl)}}),
    "trace": ("rows", lambda ppl, x: {}),
    "uncondition": ("known", lambda ppl, x: {}),
}
HANDLERS = {
    id(NUMPYRO): _SHARED | {"scope": ("slope", lambda ppl, x: {"prefix": "part"})},
    id(PYRO): _SHARED
    | {
        "broadcast": ("rows", lambda ppl, x: {}),
        "equalize": ("slope", lambda ppl, x: {"sites": ["slope", "level"]}),
        "escape": ("rows", lambda ppl, x: {"escape_fn": lambda site: False}),
        "markov": ("slope", lambda ppl, x: {}),
    },
}
LEFT_OUT = {
    id(NUMPYRO): {"collapse": "it needs funsor"},
    id(PYRO): {
        "collapse": "it needs funsor",
        "enum": "a part of inference, which is ours to do: discrete latents are summed out",
        "queue": "a part of inference, which runs the program many times",
        **dict.fromkeys(
            ["enable_validation", "get_mask", "is_validation_enabled", "unwrap"], "no handler"
        ),
        **dict.fromkeys(["NonlocalExit", "Trace"], "no handler"),
    },
}


def handlers_of(ppl):
    return poutine if ppl is PYRO else numpyro.handlers


def own_log_joint(ppl, program, point, *data):
    if ppl is PYRO:
        trace = poutine.trace(poutine.condition(program, point))
        return trace.get_trace(*map(torch.tensor, data)).log_prob_sum()
    with jax.enable_x64():
        arrays = {name: value.numpy() for name, value in point.items()}
        joint = jax.jit(lambda *data: log_density(program, data, {}, arrays)[0])
        return torch.tensor(float(joint(*data)), dtype=torch.float64)


def log_joint(model, values, **data):
    """Ours, and the point, which has these values in the order of the sites."""
    task = bcl.Learner(model, bcl.Laplace()).read(data, None, None, {})
    layout = model.layout([task])
    theta = layout.unflatten(torch.tensor([values[: layout.size]], dtype=torch.float64))
    total = model.log_prior(theta, [task], layout) + model.log_likelihood(theta, task).sum()
    return total[0], {name: value[0] for name, value in theta.items()}


@both_engines
def test_every_handler_is_tried_or_left_out_for_a_reason(ppl):
    assert sorted([*HANDLERS[id(ppl)], *LEFT_OUT[id(ppl)]]) == sorted(handlers_of(ppl).__all__)


@pytest.mark.parametrize(
    ("ppl", "name"),
    [
        pytest.param(ppl, name, id=f"{engine}-{name}")
        for engine, ppl in {"pyro": PYRO, "numpyro": NUMPYRO}.items()
        for name in HANDLERS[id(ppl)]
    ],
)
def test_the_log_joint_is_the_engines_own(ppl, name):
    where, options = HANDLERS[id(ppl)][name]
    param = (pyro if ppl is PYRO else numpyro).param

    def program(x, y):
        def at(place, statements, otherwise=None):
            if place != where:
                return (otherwise or statements)()
            return getattr(handlers_of(ppl), name)(statements, **options(ppl, x))()

        def rows():
            with ppl.plate("rows", len(x)):
                ppl.sample("obs", ppl.dist.Normal(mean, 0.7), obs=y)

        slope, level = at(
            "slope", lambda: [ppl.sample(n, _normal(ppl)) for n in ("slope", "level")]
        )
        offset = at("param", lambda: param("offset", _number(ppl)), lambda: 0)
        known = at("known", lambda: ppl.sample("known", _normal(ppl), obs=_number(ppl)))
        mean = slope * x + level + offset + known
        at("rows", rows)
        ppl.sample("again", ppl.dist.Normal(2 * mean, 3.0), obs=y)

    found, point = log_joint(ppl.model(program), [0.4, -0.3, 0.9], x=X, y=Y)
    # A known site that reads no latent is a constant, which we leave out of the prior.
    constant = {"uncondition": 0, "condition": 2}.get(name, 1)
    constant *= torch.distributions.Normal(0.5, 2.0).log_prob(torch.tensor(0.25))
    assert_close(found + constant, own_log_joint(ppl, program, point, X, Y), atol=1e-5, rtol=0)


@pytest.mark.parametrize("masked", [False, True])
def test_a_scale_on_a_discrete_latent_is_a_power_on_the_sum_over_it(masked):
    def program_in(ppl):
        def program(x, y):
            mu = ppl.sample("mu", _normal(ppl))
            with ppl.plate("rows", len(y)):
                ppl.sample("apart", ppl.dist.Normal(mu, 1.0), obs=x)
                with handlers_of(ppl).scale(scale=0.2), ppl.mask(mask=(x > 0) | (not masked)):
                    z = ppl.sample("z", ppl.dist.Bernoulli(0.4), infer={"enumerate": "parallel"})
                    ppl.sample("obs", ppl.dist.Normal(mu * z, 1.0), obs=y)

        return program

    def guide(x, y):
        pyro.sample("mu", pyro.distributions.Delta(torch.tensor(1.5)))

    elbo = pyro.infer.TraceEnum_ELBO(max_plate_nesting=1)
    expected = -elbo.loss(program_in(PYRO), guide, torch.tensor(X).float(), torch.tensor(Y).float())
    for ppl in PYRO, NUMPYRO:
        found = log_joint(ppl.model(program_in(ppl)), [1.5], x=X, y=Y)[0]
        assert float(found) == pytest.approx(expected, abs=1e-5)


@both_engines
@pytest.mark.parametrize("second", ["sample", "deterministic"])
def test_two_sites_of_one_name_are_refused(ppl, second):
    def program(x, y):
        level = ppl.sample("level", _normal(ppl))
        ppl.sample("obs", ppl.dist.Normal(level, 1.0), obs=x)
        if second == "sample":
            ppl.sample("obs", ppl.dist.Normal(level, 1.0), obs=y)
        else:
            ppl.deterministic("obs", level + y)

    with pytest.raises(bcl.InputError, match="two sites named 'obs'"):
        fitted(ppl.model(program), {"x": X, "y": Y})


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_a_flax_module_is_learnt_if_every_weight_has_a_prior(kind):
    from flax import linen, nnx
    from numpyro.contrib.module import random_flax_module, random_nnx_module

    layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0)) if kind == "nnx" else linen.Dense(1)

    def model_with(prior):
        def program(x, y):
            if kind == "nnx":
                net = random_nnx_module("net", layer, prior)
            else:
                net = random_flax_module("net", layer, prior, input_shape=(1,))
            numpyro.sample("obs", NUMPYRO.dist.Normal(net(x[:, None])[:, 0], 1), obs=y)

        return bcl.from_numpyro(program)

    mean = fitted(model_with(NUMPYRO.dist.Normal()), {"x": X, "y": Y}, check=False).posterior.mean
    assert float(mean["net/kernel"]) == pytest.approx(X @ Y / (X @ X + 1), abs=1e-5)
    assert float(mean["net/bias"]) == pytest.approx(Y.sum() / 7, abs=1e-5)
    with pytest.raises(bcl.InputError, match=r"'net/bias' is a numpyro\.param"):
        fitted(model_with({"kernel": NUMPYRO.dist.Normal()}), {"x": X, "y": Y})


def test_a_parameter_of_an_svi_step_that_is_under_way_stays_linked_to_the_store():
    def program(x, y):
        pyro.sample("obs", PYRO.dist.Normal(pyro.param("w", torch.zeros(())) * x, 1.0), obs=y)

    with pyro.get_param_store().scope():
        outer = pyro.param("outer", torch.ones(()))
        log_joint(bcl.from_pyro(program, bayesian="w"), [0.4], x=X, y=Y)
        assert outer.unconstrained() is outer
        assert list(pyro.get_param_store()) == ["outer"]
