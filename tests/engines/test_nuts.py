import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special

import bayes_cl as bcl
from bayes_cl.diagnostics import arviz_seam
from bayes_cl.engines import nuts
from bayes_cl.posteriors import Gaussian
from bayes_cl.randomness import seeded
from bayes_cl.task import Task


def target_of(program, y):
    model = bcl.from_pyro(program)
    return bcl.Target(model, Gaussian(), [model.prepare(Task(torch.ones(len(y)), torch.tensor(y)))])


def test_pyro_chains_find_a_gamma_posterior():
    def counts(x, y=None):
        pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Gamma(2.0, 1.0)) * x), obs=y)

    target = target_of(counts, [0.0, 2.0, 1.0])  # the posterior is Gamma(5, 4)
    with seeded(0):
        draws, divergences = nuts.sample(
            target, nuts.plan_launch(target, 2, searches=2), nuts.Effort(150)
        )
    sd = special.polygamma(1, 5) ** 0.5
    error = 4 * sd / np.sqrt(arviz_seam.ess(draws, "mean").item())
    assert (draws.shape, divergences) == ((2, 150, 1), 0)
    assert float(draws.mean()) == pytest.approx(special.digamma(5) - np.log(4), abs=error)
    assert float(draws.std()) == pytest.approx(sd, abs=error)


def test_a_program_is_recorded_without_its_handlers():
    calls = []

    def counted(x, y=None):
        calls.append(None)
        pyro.sample("y", dist.Normal(0.0, pyro.sample("sigma", dist.HalfCauchy(1.0)) * x), obs=y)

    target, points = target_of(counted, [0.5, 2.0]), torch.tensor([[[0.3]], [[-1.0]], [[2.0]]])
    expected = list(map(target.value_and_grad, points))
    quick = nuts._recorded(lambda point: target.value_and_grad(point), points[0])
    calls.clear()
    torch.testing.assert_close(list(map(quick, points)), expected)
    assert not calls


def test_a_program_that_branches_is_not_recorded_on_one_side():
    def kinked(z):
        return (2 * z if z > 0 else z,)

    assert nuts._recorded(kinked, torch.tensor(1.0))(torch.tensor(-1.0))[0] == -1


def test_each_mode_gets_a_chain():
    def squared(x, y=None):
        pyro.sample("y", dist.Normal(pyro.sample("w", dist.Normal(0.0, 3.0)) ** 2 * x, 0.1), obs=y)

    with seeded(0):
        launch = nuts.plan_launch(target_of(squared, [4.0, 4.0]), 2, searches=2)
    assert sorted((launch.centre + launch.starts @ launch.root.T).flatten().round().tolist()) == [
        -2,
        2,
    ]
