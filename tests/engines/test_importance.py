import numpy as np
import pytest
import torch
from known import conjugate, linear_module, linear_tasks

import bayes_cl as bcl
from bayes_cl.engines.cubature import fit_gaussian
from bayes_cl.engines.importance import importance_sample, pareto_k
from bayes_cl.posteriors import Gaussian


@pytest.mark.parametrize("k", [0.2, 0.5, 0.9])
def test_pareto_k_recovers_the_tail_of_pareto_ratios(k):
    quantiles = (np.arange(4000) + 0.5) / 4000
    assert pareto_k(-k * np.log(quantiles)) == pytest.approx(k, abs=0.05)


def test_pareto_k_of_ratios_that_are_constant_or_hopeless():
    noise = np.random.default_rng(0).normal(size=1000)
    assert pareto_k(1e-6 * noise - 50) == -np.inf
    assert pareto_k(1e4 * noise) > 1


def test_a_climb_from_afar_ends_at_a_gaussian_target():
    tasks = linear_tasks(1)
    learner = bcl.Learner(linear_module())
    target = bcl.Target(learner.model, Gaussian(), [learner.read(*tasks[0], None, {})])
    mean, covariance = conjugate(tasks)[:2]
    fit = fit_gaussian(target, mean + 100, 1e-4 * torch.eye(len(mean)).to(mean))
    torch.testing.assert_close(fit.loc, mean)
    torch.testing.assert_close(fit.root @ fit.root.T, covariance)


class Funnel:
    """v ~ N(0, spread²), and 59 entries whose sd is exp(v)."""

    def __init__(self, spread):
        self.spread = spread

    def log_prob(self, flat):
        v, others = flat[:, 0], flat[:, 1:]
        return -((v / self.spread) ** 2 + others.square().sum(1) / (2 * v).exp()) / 2 - 59 * v

    @torch.enable_grad()
    def value_and_grad(self, flat):
        values = self.log_prob(flat.requires_grad_())
        return values.detach(), torch.autograd.grad(values.sum(), flat)[0]


def test_a_funnel_whose_mouth_the_weights_would_miss_is_refused():
    """At a spread of 0.2, k̂ and the ESS alone pass an sd that is a quarter too small."""
    starts, root = torch.randn(4, 60).double(), torch.eye(60).double()
    assert importance_sample(Funnel(0.2), starts, root, 2000) is None
    weighed, _ = importance_sample(Funnel(0.05), starts, root, 2000)
    sd = (weighed.log_weights.softmax(0) @ weighed.draws[:, 0].square()).sqrt()
    assert sd == pytest.approx(0.05, rel=0.07)
