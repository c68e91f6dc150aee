"""A target that is NaN counts for nothing."""

import math

import pytest
import torch
from known import NOISE, PRIOR_SCALE, conjugate, learn, linear_module, linear_tasks, mlp, moments
from torch import nn

import bayes_cl as bcl

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")

LIKELIHOODS = [
    bcl.likelihoods.Gaussian(),
    bcl.likelihoods.StudentT(),
    bcl.likelihoods.Bernoulli(),
    bcl.likelihoods.Poisson(),
    bcl.likelihoods.HeteroscedasticGaussian(),
]


def played(y, arms):
    """(N, 2): y in each row's arm, and NaN in the other."""
    return y[:, None].where(nn.functional.one_hot(arms, 2).bool(), math.nan)


@pytest.mark.parametrize("scheme", [bcl.Laplace(), bcl.ADF()])
def test_each_arm_learns_from_its_own_rows(scheme):
    tasks, arms = linear_tasks(2), torch.arange(20) % 2
    likelihood = bcl.likelihoods.Gaussian(NOISE)
    model = bcl.from_module(nn.Linear(3, 2).double(), likelihood, PRIOR_SCALE)
    both = learn(model, scheme, [(x, played(y, arms)) for x, y in tasks])
    evidence = 0
    for arm in range(2):
        mean, covariance, own = conjugate([(x[arms == arm], y[arms == arm]) for x, y in tasks])
        assert both.posterior.mean["weight"][arm].allclose(mean[:3])
        assert both.posterior.variance["weight"][arm].allclose(covariance.diagonal()[:3])
        evidence += own
    assert sum(info.score for info in both.history) == pytest.approx(evidence, abs=1e-3)


@pytest.mark.parametrize("scheme", [bcl.OWM(), bcl.Laplace()])
def test_rows_and_batches_without_targets_change_nothing(scheme):
    tasks = linear_tasks(2)
    gapped = [(torch.cat([x, x + 1]), torch.cat([y, y * math.nan])) for x, y in tasks]
    learner = learn(linear_module(), scheme, [*gapped, (tasks[0][0], tasks[0][1] * math.nan)])
    assert all(map(torch.allclose, moments(learner.posterior), conjugate(tasks)))
    with pytest.raises(bcl.InputError, match="every target is NaN"):
        learn(linear_module(), scheme, [(tasks[0][0], tasks[0][1] * math.nan)])


def test_an_inferred_noise_counts_only_the_targets_that_are_there():
    [(x, y)] = linear_tasks(1)
    model = bcl.from_module(nn.Linear(3, 1).double(), bcl.likelihoods.Gaussian(), PRIOR_SCALE)
    whole = learn(model, bcl.Laplace(), [(x, y)]).posterior
    gapped = learn(model, bcl.Laplace(), [(x.repeat(2, 1), torch.cat([y, y * math.nan]))]).posterior
    assert all(map(torch.allclose, moments(gapped), moments(whole)))


@pytest.mark.parametrize("likelihood", LIKELIHOODS, ids=repr)
def test_a_gap_has_no_density_and_no_information(likelihood):
    width = 2 * (1 + isinstance(likelihood, bcl.likelihoods.HeteroscedasticGaussian))
    outputs, theta = torch.randn(6, width), dict.fromkeys(likelihood.sites, torch.zeros(()))
    y = torch.tensor([[1.0, math.nan]]).repeat(6, 1)
    gapped, first = likelihood.over(y), outputs[:, ::2]
    assert gapped.log_prob(outputs, theta, y).allclose(likelihood.log_prob(first, theta, y[:, :1]))
    found, true = gapped.hessian_root(outputs, theta), likelihood.hessian_root(first, theta)
    found, true = (root.square().sum(2) for root in (found, true))
    assert found[:, 1::2].abs().max() < 1e-8
    assert found[:, ::2].allclose(true, rtol=0.9)  # 256 draws of a χ², squared: an sd of 0.23
    assert gapped.site_information(outputs, theta) == likelihood.site_information(first, theta)


@pytest.mark.parametrize(
    "scheme", [bcl.VCL(epochs=500), bcl.Laplace(epochs=300), bcl.ADF(passes=3), bcl.EWC(epochs=300)]
)
@pytest.mark.parametrize("likelihood", LIKELIHOODS[:3:2], ids=repr)
def test_a_network_learns_each_arm(scheme, likelihood):
    x, arms = torch.randn(250, 2), torch.arange(250) % 2
    y = played((x[torch.arange(250), arms] > 0).float(), arms)
    learner = learn(bcl.from_module(mlp(2, 16, 2), likelihood), scheme, [(x, y)])
    assert ((learner.predict(x).mean > 0.5) == (x > 0)).float().mean() > 0.85


def test_what_cannot_leave_a_target_out_says_so():
    x, y = torch.randn(4, 3), torch.tensor([0, 1, math.nan, 1])
    with pytest.raises(bcl.InputError, match="NaN in row 2, which Categorical"):
        learn(bcl.from_module(nn.Linear(3, 2), bcl.likelihoods.Categorical()), None, [(x, y)])
    two = bcl.from_module(nn.Linear(3, 2), bcl.likelihoods.Gaussian())
    with pytest.raises(bcl.InputError, match="share one Φ"):
        learn(two, bcl.OWM(), [(x, played(y.nan_to_num(), torch.arange(4) % 2))])
