"""A density's derivatives against closed forms, and how often an update enters JAX."""

import numpy as np
import pyro
import pytest
import torch
from engines_alike import NUMPYRO, PYRO, both_engines
from jax import vmap
from jax.experimental.ode import odeint
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.models.programs.numpyro import density as jax_density
from bayes_cl.models.programs.numpyro.bridge import Compiler
from bayes_cl.posteriors import Gaussian
from bayes_cl.randomness import seeded
from bayes_cl.schemes.smc.moves import move
from bayes_cl.task import Task

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")


def target_of(model, *tasks):
    return bcl.Target(model, Gaussian(), [model.prepare(task) for task in tasks])


@pytest.mark.parametrize(
    ("ppl", "dtype", "pieces"),
    [(PYRO, torch.float64, 1), (NUMPYRO, torch.float64, 1), (NUMPYRO, torch.float32, 3)],
    ids=["pyro", "numpyro", "numpyro in float32, piece by piece"],
)
def test_weighted_counts_have_their_three_derivatives(ppl, dtype, pieces, monkeypatch):
    def counts(x, y=None):
        a = ppl.sample("a", ppl.dist.Gamma(2.0, 3.0))
        b = ppl.sample("b", ppl.dist.Normal(0.0, 1.0))
        ppl.sample("y", ppl.dist.Poisson(a * ppl.xp.exp(b * x)), obs=y)

    if pieces > 1:
        monkeypatch.setattr(jax_density, "_MOST_NUMBERS", 1000)
    x, weights = torch.linspace(-1, 1, 600).double(), torch.linspace(0, 2, 600).double()
    y = (torch.arange(600) % 4).double()
    task = Task(x.to(dtype), y.to(dtype), weights=weights)
    target = target_of(ppl.model(counts), task[:500], task[500:])
    assert list(target.layout) == ["b", "a"]  # not the program's order
    at = torch.tensor([0.3, -0.2]).double()
    directions = torch.tensor([[1.0, 0.5], [-0.3, 2.0]]).double()

    inputs = torch.stack([x, torch.ones_like(x)], 1)
    rates = (inputs @ at).exp()
    prior_rate = 3 * at[1].exp()
    along_a = torch.tensor([0.0, 1.0]).double()
    rows = weights @ torch.distributions.Poisson(rates).log_prob(y)
    priors = np.log(9) + 2 * at[1] - prior_rate - (at[0] ** 2 + np.log(2 * np.pi)) / 2
    gradient = (weights * (y - rates)) @ inputs + torch.stack([-at[0], 2 - prior_rate])
    precision = (weights * rates * inputs.T) @ inputs + torch.diag(1 + (prior_rate - 1) * along_a)
    slope = -(weights * rates * (inputs @ directions.T).square().sum(1)) @ inputs
    slope -= prior_rate * directions[:, 1].square().sum() * along_a

    close = {"rtol": 1e3 * torch.finfo(dtype).eps + 1e-9, "atol": 0}
    assert_close(tuple(target.expand(at.to(dtype))), (rows + priors, gradient, precision), **close)
    assert_close(target.curvature_slope(at.to(dtype), directions), slope, **close)


@both_engines
def test_an_impossible_row_of_no_weight_does_not_count(ppl):
    def bounded(x, y=None):
        top = ppl.sample("top", ppl.dist.LogNormal(0.0, 1.0))
        ppl.sample("y", ppl.dist.Uniform(0.0, top * x), obs=y)

    task = Task(torch.ones(3), torch.tensor([5.0, 0.5, 1.0]), weights=torch.tensor([0.0, 1, 2]))
    likelihood = target_of(ppl.model(bounded), task).terms.likelihood
    value, gradient = likelihood.value_and_grad(torch.tensor([[0.5], [-0.5]]))
    assert value.tolist() == [pytest.approx(-1.5), -np.inf]
    assert gradient[0].item() == pytest.approx(-3)


def test_an_ode_has_the_derivatives_of_its_solution():
    def decay(solve):
        def program(x, y=None):
            rate = NUMPYRO.sample("rate", NUMPYRO.dist.LogNormal(0.0, 1.0))
            NUMPYRO.sample("y", NUMPYRO.dist.Normal(solve(rate, x), 0.1), obs=y)

        times = torch.linspace(0.5, 2, 4).double()
        return target_of(bcl.from_numpyro(program), Task(times, (-times).exp()))

    def numerically(rate, times):
        def at(time):
            span = NUMPYRO.xp.stack([0 * time, time])
            return odeint(lambda u, _, rate: -rate * u, 1 + 0 * time, span, rate)[1]

        return vmap(at)(times)

    solved, exact = decay(numerically), decay(lambda rate, times: NUMPYRO.xp.exp(-rate * times))
    at = torch.tensor([-0.4]).double()
    assert_close(solved.expand(at), exact.expand(at), rtol=1e-5, atol=0)
    slopes = (one.curvature_slope(at, torch.full((1, 1), 0.1)) for one in (solved, exact))
    assert_close(*slopes, rtol=1e-4, atol=0)


def radon(county, floor, n_counties, log_radon=None):
    sample, dist = NUMPYRO.sample, NUMPYRO.dist
    mu, sigma_a = sample("mu", dist.Normal(0, 10)), sample("sigma_a", dist.HalfNormal(1))
    beta, sigma = sample("beta", dist.Normal(0, 10)), sample("sigma", dist.HalfNormal(1))
    with NUMPYRO.plate("counties", n_counties):
        alpha = mu + sigma_a * sample("z", dist.Normal(0, 1))
    with NUMPYRO.plate("homes", len(floor)):
        sample("obs", dist.Normal(alpha[county] + beta * floor, sigma), obs=log_radon)


RADON = bcl.from_numpyro(radon)


@pytest.mark.parametrize(
    ("scheme", "most"),
    [(bcl.Laplace(), 6), (bcl.VCL(), 10), (bcl.SMC(particles=200), 3), (bcl.NUTS(draws=200), 8)],
    ids=["laplace", "vcl", "smc", "nuts"],
)
def test_a_steady_update_enters_jax_a_few_times(scheme, most, monkeypatch):
    calls, call = [], Compiler.call
    monkeypatch.setattr(
        Compiler, "call", lambda *given, **named: calls.append(None) or call(*given, **named)
    )
    learner = bcl.Learner(RADON, scheme)
    random = np.random.default_rng(0)
    for _ in range(3):
        county, floor = random.integers(5, size=20), random.integers(2, size=20)
        log_radon = random.normal(np.cos(county) - floor, 0.7)
        calls.clear()
        info = learner.update(county=county, floor=floor, n_counties=5, log_radon=log_radon)
    stages = len(info.details.get("power", ()))  # each of SMC's weighs once, and moves once
    assert 0 < len(calls) <= most + 2 * stages


def test_chains_leave_a_posterior_that_a_new_row_rules_out():
    def bounded(y):
        top = pyro.sample("top", PYRO.dist.Pareto(1.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("obs", PYRO.dist.Uniform(0.0, top), obs=y)

    scheme = bcl.NUTS(chains=4, draws=100, acceptance=0.6)
    learner = bcl.Learner(bcl.from_pyro(bounded), scheme, coreset=bcl.coresets.Weighted())
    learner.update(y=np.linspace(0.1, 2, 40))
    learner.update(y=np.array([1.0, 5.0]))
    learner.update(y=np.array([0.5]))
    top = learner.sample(2000)["top"]
    assert top.min() >= 5
    assert float(top.mean()) == pytest.approx(5 * 44 / 43, abs=0.1)  # Pareto(5, 44), with sd 0.12


def test_the_last_moves_free_the_particles_in_a_funnel_and_keep_its_law():
    def funnel(x, y=None):
        log_scale = pyro.sample("log_scale", PYRO.dist.Normal(0.0, 1.0))
        z = pyro.sample("z", PYRO.dist.Normal(0.0, 1.0))
        pyro.sample("y", PYRO.dist.Normal(log_scale.exp() * z * x, 0.3), obs=y)

    target = target_of(bcl.from_pyro(funnel), Task(torch.ones(1), torch.zeros(1)))
    with seeded(0):
        grid = torch.linspace(-6, 6, 4001)
        masses = (-(grid**2) / 2).exp() / (0.09 + (2 * grid).exp()).sqrt()
        log_scale = grid[torch.multinomial(masses, 4000, replacement=True)]
        z = torch.randn(4000) / (1 + (2 * log_scale).exp() / 0.09).sqrt()
        start = torch.stack([log_scale, z], 1)
        usual, last = (move(target, start, 0.8, 8, last).particles for last in (False, True))
    neck = log_scale.topk(40).indices
    assert (usual == start)[neck].float().mean() > 0.3
    assert (last == start)[neck].float().mean() < 0.1
    mean = masses @ grid / masses.sum()
    assert abs(last[:, 0].mean() - mean) < 4 * log_scale.std() / 4000**0.5


@pytest.mark.parametrize(
    "scheme",
    [bcl.VCL(epochs=2), bcl.Laplace(covariance="kronecker", epochs=2)],
    ids=["vcl", "laplace"],
)
def test_a_program_with_a_module_keeps_its_layers_when_its_groups_grow(scheme):
    layer = nn.Linear(3, 1)

    def program(x, group, groups, y=None):
        pyro.module("layer", layer)
        with pyro.plate("groups", groups):
            shift = pyro.sample("shift", PYRO.dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", PYRO.dist.Normal(layer(x)[:, 0] + shift[group], 0.5), obs=y)

    learner = bcl.Learner(bcl.from_pyro(program, bayesian="layer"), scheme)
    x = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
    for groups in 2, 4:
        info = learner.update(x=x, group=torch.arange(24) % groups, groups=groups, y=x[:, 0])
    if isinstance(scheme, bcl.VCL):
        assert info.details["path"] == "local reparameterisation"
        return
    assert learner.posterior.structure == "kronecker"
    precision = 1 / learner.posterior.variance["shift"]
    assert_close(precision, 1 + torch.tensor([18.0, 18, 6, 6]) / 0.25)
