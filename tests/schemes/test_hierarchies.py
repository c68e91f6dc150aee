"""Laplace integrates group effects out. Gaussian effects have their marginal in closed form."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from engines_alike import NUMPYRO, PYRO
from known import NOISE, PRIOR_SCALE, conjugate, learn, linear_tasks, moments
from scipy.optimize import minimize
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.schemes.laplace import marginal as laplace_marginal

GROUPS = 24
RANDOM = np.random.default_rng(0)
GROUP = np.repeat(np.arange(GROUPS), 4)
Y = RANDOM.normal(RANDOM.normal(1, 0.7, GROUPS)[GROUP], 0.8)
HYPERPARAMETERS = ["mu", "tau", "sigma"]


def hierarchy(ppl, centred):
    def program(group, groups, y=None):
        mu = ppl.sample("mu", ppl.dist.Normal(0.0, 5.0))
        tau = ppl.sample("tau", ppl.dist.LogNormal(0.0, 1.0))
        sigma = ppl.sample("sigma", ppl.dist.LogNormal(0.0, 1.0))
        with ppl.plate("groups", groups):
            if centred:
                effect = ppl.sample("effect", ppl.dist.Normal(mu, tau))
            else:
                effect = mu + tau * ppl.sample("effect", ppl.dist.Normal(0.0, 1.0))
        with ppl.plate("rows", len(group)):
            ppl.sample("y", ppl.dist.Normal(effect[group], sigma), obs=y)

    return ppl.model(program)


def laplace_of(log_density, size):
    """The mode, the covariance and the log mass, by scipy and autograd."""

    def objective(point):
        gradient, value = torch.func.grad_and_value(log_density)(torch.tensor(point))
        return -value.numpy(), -gradient.numpy()

    mode = torch.tensor(minimize(objective, np.zeros(size), jac=True, tol=1e-9).x)
    covariance = torch.linalg.inv(-torch.autograd.functional.hessian(log_density, mode))
    return mode, covariance, float(log_density(mode) + (2 * np.pi * covariance).logdet() / 2)


def log_marginal(point):
    """Of (μ, log τ, log σ): y ~ N(μ, τ² ZZᵀ + σ² I)."""
    same = torch.tensor(GROUP[:, None] == GROUP)
    covariance = (2 * point[1]).exp() * same + (2 * point[2]).exp() * torch.eye(len(Y))
    prior = dist.Normal(0.0, torch.tensor([5.0, 1, 1])).log_prob(point).sum()
    return prior + dist.MultivariateNormal(point[0].expand(len(Y)), covariance).log_prob(
        torch.tensor(Y)
    )


MODE, COVARIANCE, EVIDENCE = laplace_of(log_marginal, 3)
SDS = COVARIANCE.diagonal().sqrt()


def streamed(model, batches, groups=None, scheme=None, check=True):
    learner = bcl.Learner(model, scheme or bcl.Laplace(), check=check)
    for rows in np.array_split(np.arange(len(Y)), batches):
        learner.update(group=GROUP[rows], groups=groups or int(GROUP[rows[-1]]) + 1, y=Y[rows])
    return learner


def marginal(learner, sites=HYPERPARAMETERS):
    posterior = learner.posterior
    places = posterior.layout.positions(sites)
    loc = posterior.layout.flatten(posterior.loc)
    return loc[places], posterior.covariance()[places][:, places]


@pytest.mark.parametrize(("ppl", "centred"), [(PYRO, True), (PYRO, False), (NUMPYRO, False)])
def test_either_form_has_the_mode_curvature_and_mass_of_the_exact_marginal(ppl, centred):
    learner = streamed(hierarchy(ppl, centred), 1)
    mode, covariance = marginal(learner)
    assert_close(mode / SDS, MODE / SDS, atol=1e-3, rtol=0)
    units = torch.outer(SDS, SDS)
    assert_close(covariance / units, COVARIANCE / units, atol=5e-3, rtol=0)
    [info] = learner.history
    assert info.evidence == pytest.approx(EVIDENCE, abs=5e-3)
    assert info.details["integrated"] == ["effect"]
    assert "effect integrated out" in info.approximation
    assert not info.warnings


def test_a_trial_step_whose_curvature_no_jitter_can_mend_is_shortened(monkeypatch):
    expand, conditional_mode = bcl.Target.expand, laplace_marginal.conditional_mode
    trials, spoilt = [], []

    def far_out(target, point):
        monkeypatch.setattr(bcl.Target, "expand", expand)
        spoilt.append(point)
        found = expand(target, point)
        return found._replace(precision=torch.full_like(found.precision, 1e20).fill_diagonal_(1))

    def first_step_far_out(*arguments):
        if arguments[-1] > 1:  # a search, and not one look beside its mode
            trials.append(None)
        if len(trials) == 2 and not spoilt:
            monkeypatch.setattr(bcl.Target, "expand", far_out)
        return conditional_mode(*arguments)

    monkeypatch.setattr(laplace_marginal, "conditional_mode", first_step_far_out)
    learner = streamed(hierarchy(PYRO, False), 1)
    assert spoilt and not learner.history[0].warnings
    assert_close(marginal(learner)[0] / SDS, MODE / SDS, atol=1e-3, rtol=0)


def test_the_effects_are_at_their_conditional_mode():
    posterior = streamed(hierarchy(PYRO, True), 1).posterior
    between, within = (2 * MODE[1:]).exp()
    shrinkage = between / (between + within / 4)
    means = torch.tensor(Y.reshape(GROUPS, 4).mean(1))
    expected = MODE[0] + shrinkage * (means - MODE[0])
    assert_close(posterior.loc["effect"], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("declared", [None, GROUPS], ids=["arriving", "declared at once"])
def test_streamed_forms_agree_with_each_other_and_with_all_the_rows(declared):
    (first, first_covariance), (second, second_covariance) = (
        marginal(streamed(hierarchy(PYRO, centred), 3, declared, check=False))
        for centred in (True, False)
    )
    assert ((first - second).abs() < 0.5 * SDS).all()
    for mode, covariance in (first, first_covariance), (second, second_covariance):
        assert ((mode - MODE).abs() < 0.5 * SDS).all()
        assert_close(covariance.diagonal().sqrt(), SDS, rtol=0.25, atol=0)


def test_the_joint_mode_can_be_asked_for_and_its_check_warns():
    with pytest.warns(bcl.InferenceWarning, match="is shifted"):
        learner = streamed(hierarchy(PYRO, False), 1, scheme=bcl.Laplace(integrate=()))
    assert marginal(learner)[0][1] > MODE[1] + 3 * SDS[1]
    assert learner.history[0].details["integrated"] == []


def test_named_effects_of_counts_match_the_laplace_integral_done_by_hand():
    counts = torch.tensor([0.0, 1, 9, 4, 2, 17, 0, 6], dtype=torch.float64)

    def program(x, y=None):
        mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
        tau = pyro.sample("tau", dist.LogNormal(0.0, 1.0))
        z = pyro.sample("z", dist.Normal(torch.zeros(8), 1.0).to_event(1))
        pyro.sample("y", dist.Poisson((mu + tau * z[x]).exp()).to_event(1), obs=y)

    def by_hand(point):
        mu, variance = point[0], (2 * point[1]).exp()
        effect = (counts + 0.5).log()
        for _ in range(15):
            curvature = effect.exp() + 1 / variance
            effect = effect + (counts - effect.exp() - (effect - mu) / variance) / curvature
        peak = counts * effect - effect.exp() + dist.Normal(mu, variance.sqrt()).log_prob(effect)
        return (peak - curvature.log() / 2).sum() - mu**2 / 8 - point[1] ** 2 / 2

    expected = laplace_of(by_hand, 2)
    scheme = bcl.Laplace(integrate=["z"])
    learner = learn(bcl.from_pyro(program), scheme, [(torch.arange(8), counts)], check=False)
    mode, covariance = marginal(learner, ["mu", "tau"])
    assert_close(mode, expected[0], atol=2e-3, rtol=0)
    assert_close(covariance, expected[1], atol=2e-3, rtol=0)


def coefficients_in_a_plate(x, y=None):
    with pyro.plate("inputs", x.shape[1]):
        weight = pyro.sample("weight", dist.Normal(x.new_zeros(()), PRIOR_SCALE))
    bias = pyro.sample("bias", dist.Normal(x.new_zeros(()), PRIOR_SCALE))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ weight + bias, NOISE), obs=y)


def test_a_plate_of_plain_coefficients_keeps_the_conjugate_answer():
    tasks = linear_tasks()
    learner = learn(bcl.from_pyro(coefficients_in_a_plate), bcl.Laplace(), tasks)
    *expected, evidence = conjugate(tasks)
    assert_close(moments(learner.posterior), tuple(expected), atol=1e-8, rtol=0)
    assert sum(info.evidence for info in learner.history) == pytest.approx(evidence, abs=1e-8)
    assert learner.history[-1].details["integrated"] == ["weight"]


def test_sites_that_cannot_be_integrated_out_are_named():
    model = bcl.from_pyro(coefficients_in_a_plate)
    with pytest.raises(bcl.InputError, match="did you mean weight"):
        learn(model, bcl.Laplace(integrate=["weights"]), linear_tasks(1))
    with pytest.raises(bcl.InputError, match="list of sites"):
        bcl.Laplace(integrate="weight")
