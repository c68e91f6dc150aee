"""An update's own check, on targets whose errors are known."""

import warnings
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import pytest
import torch
from known import (
    conjugate,
    grid_moments,
    learn,
    linear_module,
    linear_program,
    linear_tasks,
    mlp,
    same,
)

import bayes_cl as bcl
from bayes_cl.continual.checking import signs
from bayes_cl.posteriors import Full, Gaussian

pytestmark = pytest.mark.filterwarnings("error::bayes_cl.errors.InferenceWarning")

TASKS = linear_tasks()


@dataclass(frozen=True)
class Spoilt:
    """The exact posterior, with its sds scaled, and moved until the bias is `shift` sds off."""

    shift: float = 0.0
    scale: float = 1.0

    def update(self, model, prior, tasks, seed):
        exact, info = bcl.Laplace().update(model, prior, tasks, seed)
        column = exact.covariance()[-1]
        loc = exact.layout.flatten(exact.loc) + self.shift * column / column[-1].sqrt()
        precision = Full(exact.dense_precision() / self.scale**2)
        return Gaussian.from_flat(exact.layout, loc, precision), info


@pytest.mark.parametrize(
    "scheme", [bcl.Laplace(), bcl.ADF(), bcl.Laplace(forgetting=0.5), bcl.VCL(covariance="full")]
)
def test_a_well_fitted_conjugate_model_has_no_errors(scheme):
    tolerance = 0.15 if isinstance(scheme, bcl.VCL) else 1e-6  # SVI stops within its own noise
    for info in learn(linear_module(), scheme, TASKS).history:
        figures = info.check.shift, info.check.sd_ratio, info.check.inherited
        assert figures == pytest.approx((0, 1, 0), abs=tolerance)


def test_a_shift_is_measured_and_its_site_named():
    with pytest.warns(bcl.InferenceWarning, match="'bias' is shifted by about 2.0 sd.*bcl.Learner"):
        [info] = learn(linear_module(), Spoilt(shift=2), TASKS[:1]).history
    assert (info.check.shift, info.check.sd_ratio) == pytest.approx((2, 1))


@pytest.mark.parametrize(("scale", "words"), [(0.3, "too narrow"), (3, "too wide")])
def test_a_wrong_width_is_measured(scale, words):
    with pytest.warns(bcl.InferenceWarning, match=words):
        [info] = learn(linear_module(), Spoilt(scale=scale), TASKS[:1]).history
    assert info.check.sd_ratio == pytest.approx(scale)


def test_a_mean_field_is_told_its_true_narrowness_and_the_advice_cures_it():
    model = bcl.from_pyro(linear_program)
    with pytest.warns(bcl.InferenceWarning, match="'weight' is too narrow") as caught:
        [info] = learn(model, bcl.Laplace(covariance="diagonal"), TASKS[2:]).history
    covariance = conjugate(TASKS[2:])[1]
    ratios = (covariance.diagonal() * covariance.inverse().diagonal()).rsqrt()
    assert info.check.sd_ratio == pytest.approx(float(ratios.min()))
    code = str(caught[0].message).partition("Try ")[2]
    assert not eval(code, {"bcl": bcl, "model": model}).update(*TASKS[2]).warnings


def level_and_noise(x, y=None):
    level = pyro.sample("level", dist.Normal(x.new_zeros(()), 10.0))
    noise = pyro.sample("noise", dist.LogNormal(x.new_zeros(()), 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(level + 0 * x, noise), obs=y)


def test_drift_leaves_an_inherited_error_and_the_same_rows_shuffled_do_not():
    warnings.filterwarnings("ignore", "this batch is")  # a drift is a surprise too
    y = torch.randn(800, dtype=torch.float64) + torch.linspace(0, 3, 800)

    def fit(rows):
        tasks = [(part, part) for part in rows.chunk(8)]
        return learn(bcl.from_pyro(level_and_noise), bcl.Laplace(), tasks)

    def log_density(points):
        terms = dist.Normal(points[:, :1], points[:, 1:].exp()).log_prob(y)
        return terms.sum(1) - points[:, 0] ** 2 / 200 - points[:, 1] ** 2 / 2

    _, mean, covariance = grid_moments(log_density, (1.1, 1.9, 60), (0.0, 0.5, 60))

    def error(learner):
        loc = torch.stack([learner.posterior.loc[name] for name in ("level", "noise")])
        return float(((loc - mean).abs() / covariance.diagonal().sqrt()).max())

    with pytest.warns(
        bcl.InferenceWarning, match="'noise' has an inherited error.*Learner.model.$"
    ):
        drifting = fit(y)
    assert error(drifting) > 1
    assert 0.5 < drifting.history[-1].check.inherited / error(drifting) < 2
    assert error(fit(y[torch.randperm(800)])) < 0.5


def test_a_learner_warns_once_even_across_a_checkpoint_and_each_info_keeps_its_own(tmp_path):
    model = linear_module()
    scheme = Spoilt(shift=2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        first = learn(model, scheme, TASKS[:2])
        first.save(tmp_path / "checkpoint")
        resumed = bcl.Learner.load(tmp_path / "checkpoint", model, scheme)
        assert resumed.update(*TASKS[2]) == first.update(*TASKS[2])
    assert len(caught) == 1
    assert all(info.warnings for info in resumed.history)


def test_the_check_can_be_turned_off_and_changes_no_result():
    scheme = bcl.VCL(covariance="full")
    model = linear_module()
    off, on = (learn(model, scheme, TASKS[:2], check=check) for check in (False, True))
    assert same(off.posterior, on.posterior)
    assert [info.check for info in off.history] == [None, None]
    assert not learn(linear_module(), Spoilt(shift=2), TASKS, check=False).history[-1].warnings


def test_a_check_that_fails_says_so_and_the_update_stands(monkeypatch):
    monkeypatch.setattr(signs, "estimate", lambda *_: 1 / 0)
    model = linear_module()
    with pytest.warns(bcl.InferenceWarning, match="could not be checked: ZeroDivisionError"):
        learner = learn(model, bcl.Laplace(), TASKS)
    assert same(learner.posterior, learn(model, bcl.Laplace(), TASKS, check=False).posterior)


@pytest.mark.parametrize("scheme", [bcl.EWC(), bcl.Laplace(curvature_weight=9), bcl.ADF(passes=9)])
def test_a_scheme_that_does_not_aim_at_the_posterior_is_not_compared_with_it(scheme):
    assert learn(linear_module(), scheme, TASKS[:1]).history[0].check is None


def test_hidden_layers_are_judged_by_their_optimiser_alone():
    x = torch.randn(40, 2)
    model = bcl.from_module(mlp(2, 4, 2), bcl.likelihoods.Categorical())
    assert learn(model, bcl.Laplace(), [(x, (x[:, 0] > 0).long())]).history[0].check is None
