"""What holds for every scheme, kind of model, use of heads and coreset."""

import functools
import random
from dataclasses import replace

import numpy as np
import numpyro
import numpyro.distributions as jax_dist
import pyro
import pyro.distributions as dist
import pytest
import torch
from known import SCHEMES, learn, mlp, same
from torch import nn

import bayes_cl as bcl
from bayes_cl.schemes import BUILT_IN, traits_of

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")


# A new scheme enters by itself, with its defaults unless it is given quicker settings.
EVERY = {name: kind() for name, kind in BUILT_IN.items()} | SCHEMES
EVERY |= {
    "finetune": bcl.FineTune(epochs=60, lr=0.05),
    "nuts": bcl.NUTS(chains=2, draws=50),
    "coreset-only": bcl.CoresetOnly(SCHEMES["laplace"]),
    "replay": bcl.Replay(epochs=100, lr=0.1),
    "derpp": bcl.DERpp(epochs=100, lr=0.1),
}


def make_model(kind, classifies, heads, select=None):
    if kind == "module":
        likelihood = bcl.likelihoods.Categorical() if classifies else bcl.likelihoods.Gaussian(0.3)
        body = nn.Sequential(nn.Linear(2, 8), nn.ReLU())
        net = (
            bcl.MultiHead(body, lambda: nn.Linear(8, 1 + classifies))
            if heads
            else mlp(2, 8, 1 + classifies)
        )
        return bcl.from_module(net, likelihood, select=select)

    def program(x, y=None, head=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 2.0).expand([2]).to_event(1))
        output = x @ slope + pyro.sample(f"offset {head}", dist.Normal(0.0, 1.0))
        pyro.sample(
            "y", dist.Bernoulli(logits=output) if classifies else dist.Normal(output, 0.3), obs=y
        )

    def jax_program(x, y=None, head=None):
        slope = numpyro.sample("slope", jax_dist.Normal(0.0, 2.0).expand([2]).to_event(1))
        output = x @ slope + numpyro.sample(f"offset {head}", jax_dist.Normal(0.0, 1.0))
        found = jax_dist.Bernoulli(logits=output) if classifies else jax_dist.Normal(output, 0.3)
        numpyro.sample("y", found, obs=y)

    return bcl.from_numpyro(jax_program) if kind == "numpyro" else bcl.from_pyro(program)


@functools.cache
def numpyro_model(classifies):
    """One for all the schemes, so that each of its functions compiles once."""
    return make_model("numpyro", classifies, None)


def make_tasks(classifies, heads, rows=30):
    x = torch.randn(2, rows, 2)
    signal = x[..., 0] - x[..., 1]
    y = (signal > 0).long() if classifies else signal + 0.1 * torch.randn(2, rows)
    return [(x[index], y[index], index if heads else None) for index in range(2)]


# (classifies, heads, coreset): four of the eight, in which each pair of choices occurs.
CASES = [(True, True, True), (True, False, False), (False, True, False), (False, False, True)]


@pytest.mark.parametrize(
    "kind, classifies, heads, coreset",
    [
        *((kind, *case) for kind in ("module", "program") for case in CASES),
        ("numpyro", False, True, False),
    ],
)
@pytest.mark.parametrize("name", EVERY)
def test_learns_predicts_and_resumes(name, kind, classifies, heads, coreset, tmp_path):
    select = "last" if name == "nuts" else None  # hidden units would take it long trajectories
    select = "last" if name == "nearest-mean" else select
    model = make_model(kind, classifies, heads, select)
    model = numpyro_model(classifies) if kind == "numpyro" else model
    tasks = make_tasks(classifies, heads)
    scheme = EVERY[name]
    traits = traits_of(scheme)
    budget = 6 * (coreset or bool(traits.replays)) if traits.carries else 50
    if name == "smc-gaussian" and kind == "module":
        scheme = replace(scheme, select="last")  # no Gaussian fits hidden units' mirror-image modes
    learner = bcl.Learner(model, scheme, bcl.coresets.KCenter(budget=budget) if budget else None)
    needs_module = name in ("owm", "vcl-kronecker", "replay", "derpp", "nearest-mean")
    if (kind != "module" and needs_module) or (name == "nearest-mean" and not classifies):
        with pytest.raises(ValueError, match=r"from_module|Categorical"):
            learner.update(*tasks[0])
        return
    generators = (torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate())
    learner.update(*tasks[0])
    learner.save(tmp_path / "first")
    info = learner.update(*tasks[1])
    resumed = bcl.Learner.load(tmp_path / "first", model)
    resumed.update(*tasks[1])
    assert same(resumed.carried, learner.carried) and resumed.history == learner.history

    (old_x, old_y, old_head), (x, y, head) = tasks
    assert learner.predict(old_x, old_head).log_prob(old_y).isfinite().all()
    prediction = learner.predict(x, head)
    assert prediction.log_prob(y).shape == (30,)
    if classifies:
        # Chance reaches 0.8 once in 1,000. Class means of untrained features fit no boundary.
        least = 0.7 if name == "nearest-mean" else 0.8
        assert (prediction.probs.argmax(1) == y).float().mean() >= least
    else:
        assert (prediction.mean - y).square().mean() < y.var() / 2
        assert prediction.mean.shape == y.shape and (prediction.std >= 0.299).all()
    assert all(len(draws) == 5 and not draws.requires_grad for draws in learner.sample(5).values())
    if name == "auto":
        assert info.stored == budget if kind == "module" else 0 < info.stored <= 60
    else:
        assert info.stored == (60 if name in ("smc", "nuts", "joint") else budget)
    assert torch.get_rng_state().equal(generators[0]) and random.getstate() == generators[2]
    assert (np.random.get_state()[1] == generators[1]).all() and not pyro.get_param_store().keys()


PROTECTED = {
    "vcl": bcl.VCL(epochs=400),
    "vcl-kronecker": bcl.VCL(covariance="kronecker", epochs=100),
    "laplace": bcl.Laplace(epochs=300),
    "laplace-diagonal": bcl.Laplace(epochs=300, covariance="diagonal"),
    "adf": bcl.ADF(),
    "smc": bcl.SMC(particles=50, moves=2),
    "owm": bcl.OWM(epochs=300),
    "owm-sgd": bcl.OWM(epochs=300, exact_readout=False),
    "ewc": bcl.EWC(epochs=300),
    "si": bcl.SI(epochs=300, strength=10.0),
}


@functools.cache
def first_and_last_error(scheme):
    """Each task's rms error, as a share of that of predicting zero.

    A curve arrives in two regions, each marked by an input of its own. One network can fit both.
    """
    torch.manual_seed(0)
    position = torch.linspace(-1, 1, 100)[:, None]
    tasks = [
        (torch.cat([position, torch.eye(2)[[side] * 100]], 1), (2 * side - 1) * torch.ones(100))
        for side in (0, 1)
    ]
    tasks = [(x, y + x[:, 0] / 2) for x, y in tasks]
    learner = learn(bcl.from_module(mlp(3, 10, 1), bcl.likelihoods.Gaussian(0.1)), scheme, tasks)
    return [float((learner.predict(x).mean - y).norm() / y.norm()) for x, y in tasks]


@pytest.mark.parametrize("name", PROTECTED)
def test_forgets_less_than_fine_tuning(name):
    forgotten = first_and_last_error(bcl.FineTune(epochs=300))[0]
    kept, learnt = first_and_last_error(PROTECTED[name])
    assert forgotten > 1
    assert kept < 0.75
    assert learnt < 0.1


@pytest.mark.parametrize(
    "scheme",
    [
        bcl.VCL(covariance="full"),
        bcl.Laplace(covariance="full"),
        bcl.ADF(covariance="full"),
        bcl.SMC(particles=10**7),
    ],
)
def test_what_cannot_fit_in_memory_is_refused_with_its_size(scheme):
    model = bcl.from_module(mlp(2, 1000, 1000, 2), bcl.likelihoods.Categorical())
    with pytest.raises(ValueError, match=r"takes [\d,.]+ GiB.*select="):
        learn(model, scheme, make_tasks(True, False))


def test_coreset_only_sees_nothing_but_the_coreset():
    model, tasks = make_model("program", False, False), make_tasks(False, False)
    learner = learn(model, bcl.CoresetOnly(bcl.Laplace()), tasks, coreset=bcl.coresets.Random(4))
    alone = learn(model, bcl.Laplace(), [(rows.x, rows.y) for rows in learner.memory])
    torch.testing.assert_close(learner.posterior.loc, alone.posterior.loc, rtol=1e-3, atol=1e-4)
    with pytest.raises(ValueError, match="coreset"):
        bcl.Learner(model, bcl.CoresetOnly())
