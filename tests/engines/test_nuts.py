import numpy as np
import numpyro
import pyro
import pyro.distributions as dist
import pytest
import torch
from known import conjugate, linear_module, linear_tasks, prepared
from scipy import special

import bayes_cl as bcl
from bayes_cl.engines import nuts
from bayes_cl.engines.nuts import batched
from bayes_cl.posteriors import Gaussian
from bayes_cl.randomness import seeded
from bayes_cl.schemes.nuts import mixing
from bayes_cl.task import Task


def target_of(program, y, make=bcl.from_pyro):
    model = make(program)
    return bcl.Target(model, Gaussian(), [model.prepare(Task(torch.ones(len(y)), torch.tensor(y)))])


def sample(target, chains, draws, searches=2, **effort):
    with seeded(0):
        launch = nuts.plan_launch(target, chains, searches)
        return nuts.sample(target, launch, nuts.Effort(draws, **effort))


def assert_mean(values, expected):
    """Within four Monte Carlo standard errors. `values` is (chains, draws)."""
    error = float(values.std()) / np.sqrt(mixing.ess(values[..., None]))
    assert float(values.mean()) == pytest.approx(expected, abs=4 * error)


def pyro_counts(x, y=None):
    pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Gamma(0.5, 1.0)) * x), obs=y)


def numpyro_counts(x, y=None):
    rate = numpyro.sample("rate", numpyro.distributions.Gamma(0.5, 1.0))
    numpyro.sample("y", numpyro.distributions.Poisson(rate * x), obs=y)


@pytest.mark.parametrize(
    ("make", "program"), [(bcl.from_pyro, pyro_counts), (bcl.from_numpyro, numpyro_counts)]
)
def test_chains_find_a_skewed_posterior(make, program):
    target = target_of(program, [0.0, 1.0, 0.0], make)  # the rate's posterior is Gamma(1.5, 4)
    sampled = sample(target, 8, 750, acceptance=0.9)
    assert (sampled.draws.shape, int(sampled.divergences.sum())) == ((8, 750, 1), 0)
    centred = sampled.draws[..., 0] - (special.digamma(1.5) - np.log(4))
    assert_mean(centred, 0)
    assert_mean(centred**2, special.polygamma(1, 1.5))
    assert_mean(centred**3, special.polygamma(2, 1.5))


def test_the_warm_up_finds_the_covariance_of_an_ill_conditioned_gaussian():
    tasks = [(x * torch.tensor([1e-2, 1, 1e2]), y) for x, y in linear_tasks()]
    model = linear_module()
    target = bcl.Target(model, Gaussian(), [prepared(model, *task) for task in tasks])
    mean, covariance, _ = conjugate(tasks)
    sampled = sample(target, 8, 200, searches=0)
    whiten = torch.linalg.inv(torch.linalg.cholesky(covariance))
    assert torch.linalg.svdvals(whiten @ sampled.root).tolist() == pytest.approx([1] * 4, rel=0.1)
    for z in ((sampled.draws - mean) @ whiten.T).unbind(2):
        assert_mean(z, 0)
        assert_mean(z**2, 1)


def test_a_cliff_makes_transitions_diverge():
    def uniform(x, y=None):
        pyro.sample("y", dist.Uniform(0.0, pyro.sample("top", dist.LogNormal(1.0, 1.0)) * x), obs=y)

    sampled = sample(target_of(uniform, [0.5, 1.0]), 4, 50, searches=0)
    assert sampled.divergences.sum() > 0


def test_a_matrix_with_no_factor_stops_only_its_own_chain():
    def density(theta):
        return torch.linalg.cholesky(theta[:, :, None]).sum((1, 2)), theta

    values, _ = batched._where_defined(density, torch.tensor([[4.0], [-1.0], [9.0]]))
    torch.testing.assert_close(values, torch.tensor([2, torch.nan, 3]), equal_nan=True)


def test_a_program_is_recorded_without_its_handlers():
    calls = []

    def counted(x, y=None):
        calls.append(None)
        pyro.sample("y", dist.Normal(0.0, pyro.sample("sigma", dist.HalfCauchy(1.0)) * x), obs=y)

    target, points = target_of(counted, [0.5, 2.0]), torch.tensor([[[0.3]], [[-1.0]], [[2.0]]])
    expected = list(map(target.value_and_grad, points))
    quick = batched.recorded(lambda point: target.value_and_grad(point), points[0])
    calls.clear()
    torch.testing.assert_close(list(map(quick, points)), expected)
    assert not calls


def test_a_program_that_branches_is_not_recorded_on_one_side():
    def kinked(z):
        return (2 * z if z > 0 else z,)

    assert batched.recorded(kinked, torch.ones(1))(-torch.ones(1))[0] == -1


def test_each_mode_gets_a_chain():
    def squared(x, y=None):
        pyro.sample("y", dist.Normal(pyro.sample("w", dist.Normal(0.0, 3.0)) ** 2 * x, 0.1), obs=y)

    with seeded(0):
        launch = nuts.plan_launch(target_of(squared, [4.0, 4.0]), 2, searches=2)
    assert sorted((launch.centre + launch.starts @ launch.root.T).flatten().round().tolist()) == [
        -2,
        2,
    ]
