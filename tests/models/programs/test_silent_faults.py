"""Programs and data on which a plausible shortcut gives a wrong answer with no error."""

from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from engines_alike import both_engines, fitted
from pyro import sample
from torch.testing import assert_close

import bayes_cl as bcl

ZERO, ONE = torch.zeros(1), torch.ones(1)


def learnt(program, *batches, **options):
    return fitted(bcl.from_pyro(program), *batches, check=False, **options)


def test_only_indices_stay_whole_numbers():
    def program(group, sign, score=None):
        a = sample("a", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        sample("obs", dist.Normal(a[group] + sign, 0.5), obs=score)

    learner = learnt(program, {"group": [0, 1, 1], "sign": [-1, 1, 1], "score": [0, 1, 2]})
    prediction = learner.predict(group=[0], sign=[0.5])
    assert float(prediction.mean) == pytest.approx(0.8 + 0.5, abs=1e-5)
    assert float(prediction.quantile(0.5)) == pytest.approx(1.3, abs=0.08)  # 4 standard errors


def test_a_time_stamp_is_not_rounded():
    def program(time, y):
        sample("obs", dist.Normal(sample("b", dist.Normal(0.0, 1.0)) * (time - 1.7e9), 1.0), obs=y)

    learner = learnt(program, {"time": 1_700_000_000 + torch.arange(4), "y": torch.arange(4.0)})
    assert float(learner.posterior.mean["b"]) == pytest.approx(14 / 15)


def grouped(pick):
    def program(group, size, y):
        a = sample("a", dist.Normal(torch.zeros(size), 1.0).to_event(1))
        sample("obs", dist.Normal(pick(a, group), 1.0), obs=y)

    return program


@pytest.mark.parametrize(
    "pick",
    [
        lambda a, group: torch.cat([a, -a.sum()[None]])[group],
        lambda a, group: torch.cat([-a.sum()[None], a])[group],
        lambda a, group: torch.cat([a, ZERO])[group],
    ],
)
def test_growth_that_changes_any_old_group_is_refused(pick):
    learner = learnt(grouped(pick), {"group": [0, 1, 2, 1], "size": 2, "y": [1.0] * 4})
    with pytest.raises(bcl.InputError, match="earlier rows would depend"):
        learner.update(group=[3], size=3, y=[1.0])


def test_indices_may_begin_at_one():
    batches = {"group": [1, 2, 2], "size": 2, "y": [2.0] * 3}, {"group": [3], "size": 3, "y": [4.0]}
    learner = learnt(grouped(lambda a, group: a[group - 1]), *batches)
    assert learner.posterior.mean["a"].tolist() == pytest.approx([1, 4 / 3, 2])


def test_x_and_y_are_not_swapped():
    def program(y, x_value):
        sample("obs", dist.Normal(sample("b", dist.Normal(0.0, 1.0)) * x_value, 1.0), obs=y)

    with pytest.raises(bcl.InputError, match="first argument is y"):
        bcl.Learner(bcl.from_pyro(program), bcl.Laplace()).update(ONE, 4 * ONE)
    learner = learnt(lambda counts, x: program(counts, x), {"counts": 4 * ONE, "x": ONE})
    assert float(learner.predict(x=3 * ONE).mean) == pytest.approx(6, abs=1e-4)


def test_large_outcomes_in_float32_do_not_hide_dependent_rows():
    def program(x, y):
        sample("obs", dist.Normal(sample("b", dist.Normal(0.0, 1e6)) * x / x.max(), 1e4), obs=y)

    with pytest.raises(bcl.InputError, match="other rows"):
        learnt(program, {"x": torch.arange(1.0, 13), "y": torch.full((12,), 4e5 + 0.5)})


def test_a_constant_may_not_move_a_priors_bounds():
    def program(top, y):
        sample("obs", dist.Normal(sample("mu", dist.Uniform(0.0, top)), 1.0), obs=y)

    with pytest.raises(bcl.InputError, match="prior of site 'mu' changes"):
        learnt(program, {"top": 10.0, "y": [5.0]}, {"top": 20.0, "y": [5.0]})


def test_old_rows_keep_a_constant_that_the_caller_changes():
    def program(settings, y):
        sample("obs", dist.Normal(sample("mu", dist.Normal(0.0, 1.0)), settings.sd), obs=y)

    settings = SimpleNamespace(sd=1.0)
    learner = learnt(
        program, {"settings": settings, "y": [0.0] * 3}, coreset=bcl.coresets.Random(3)
    )
    settings.sd = 100.0
    learner.update(settings=settings, y=[0.0])
    assert float(learner.posterior.variance["mu"]) == pytest.approx(1 / 4.0001)


@both_engines
def test_a_given_outcome_tells_which_class_a_row_is_in(ppl):
    def program(u=None, v=None):
        shift = ppl.sample("shift", ppl.dist.Normal(0.0, 1e-3))
        with ppl.plate("rows", len(u)):
            loc = shift + 6 * ppl.sample("z", ppl.dist.Bernoulli(0.5)) - 3
            ppl.sample("U", ppl.dist.Normal(loc, 0.5), obs=u)
            ppl.sample("V", ppl.dist.Normal(loc, 0.5), obs=v)

    ends = np.array([-3.0, 3.0])
    learner = fitted(ppl.model(program), {"u": ends, "v": ends}, check=False)
    prediction = learner.predict(u=ends)["V"]
    assert prediction.mean.tolist() == pytest.approx(ends, abs=1e-3)
    assert prediction.quantile(0.5).tolist() == pytest.approx(ends, abs=0.05)
    assert prediction.log_prob(ends).exp().tolist() == pytest.approx([0.7979] * 2, abs=1e-3)
    with pytest.raises(bcl.InputError, match="u has NaN in row 1"):
        learner.predict(u=[3.0, np.nan])


@pytest.mark.parametrize(
    "penalty",
    [lambda mu: -5 * (mu - 3).relu() ** 2, lambda mu: -5 * ((mu - 40) ** 2).clamp(max=1296)],
)
def test_a_prior_factor_that_is_flat_near_zero_counts_once(penalty):
    def program(y):
        mu = sample("mu", dist.Normal(0.0, 10.0))
        pyro.factor("soft", penalty(mu))
        sample("obs", dist.Normal(mu, 1.0), obs=y)

    y = torch.full((40,), 5.0, dtype=torch.float64)
    learner = learnt(program, *y.split(10), scheme=bcl.Joint())
    mu = learner.posterior.mean["mu"].clone().requires_grad_()
    (penalty(mu) - mu**2 / 200 - 20 * (mu - 5) ** 2).backward()
    assert abs(float(mu.grad)) < 1e-6


def test_a_prior_factor_of_a_head_is_refused():
    def program(y, head):
        own = sample(f"b{head}", dist.Normal(0.0, 1.0))
        pyro.factor(f"tie{head}", -((own - sample("mu", dist.Normal(0.0, 1.0))) ** 2))
        sample("obs", dist.Normal(own, 1.0), obs=y)

    with pytest.raises(bcl.InputError, match="'tie0' reads no row"):
        learnt(program, {"y": [1.0], "head": 0})


def test_an_indicator_is_a_transform():
    def program(y):
        sample("any", dist.Bernoulli(sample("p", dist.Beta(2.0, 2.0))), obs=(y > 0).float())

    with pytest.raises(bcl.InputError, match="transform"):
        _ = learnt(program, {"y": [0.0, 20.0, 30.0]}).predict().mean


def test_a_likelihood_without_moments_still_needs_its_inputs():
    def program(x=None, w=None, y=None):
        sample("obs", dist.Cauchy(sample("a", dist.Normal(0.0, 1.0)) * (x + w), 3.0), obs=y)

    with pytest.raises(bcl.InputError, match="needs w"):
        learnt(program, {"x": ONE, "w": ONE, "y": ONE}).predict(x=ONE)


def test_scales_and_masks_leave_predictions_alone():
    def program(seen, y=None):
        mu = sample("mu", dist.Normal(0.0, 1e-4))
        with (
            pyro.plate("rows", len(seen)),
            pyro.poutine.mask(mask=seen),
            pyro.poutine.scale(scale=10),
        ):
            sample("obs", dist.Normal(pyro.deterministic("level", mu + 0 * seen, 0), 1.0), obs=y)

    prediction = learnt(program, {"seen": [True, False], "y": [0.0, 0.0]}).predict(seen=[True])
    assert_close(prediction.log_prob(ZERO).float(), dist.Normal(0.0, 1.0).log_prob(ZERO))


def test_what_the_first_batch_hides_is_not_taken_for_granted():
    def program(group, chosen, y):
        a = sample("a", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        pyro.deterministic("average", a[group].mean())
        sample("obs", dist.Normal(a[group][chosen], 1.0), obs=y[chosen])

    learner = learnt(program, {"group": [0, 0], "chosen": [True, True], "y": [1.0, 2.0]})
    assert list(learner.sample(2)) == ["a"]
    with pytest.raises(bcl.InputError, match="only some of the rows"):
        learner.update(group=[0, 1], chosen=[True, False], y=[1.0, 2.0])


@both_engines
def test_one_row_does_not_make_the_count_a_constant(ppl):
    def program(N, y):
        mu = ppl.sample("mu", ppl.dist.Normal(0.0, 1.0))
        with ppl.plate("rows", N):
            ppl.sample("obs", ppl.dist.Normal(mu, 1.0), obs=y)

    learner = fitted(
        ppl.model(program), {"N": 1, "y": [3.0]}, {"N": 4, "y": [3.0] * 4}, check=False
    )
    assert float(learner.posterior.mean["mu"]) == pytest.approx(15 / 6)


def test_data_about_groups_may_be_observed_as_they_arrive():
    def program(level, group, y):
        with pyro.plate("groups", len(level)):
            a = sample("a", dist.Normal(0.0, 1.0))
            sample("measured", dist.Normal(a, 1.0), obs=level)
        sample("obs", dist.Normal(a[group], 1.0), obs=y)

    first = {"level": [3.0], "group": [0, 0], "y": [1.0, 4.0]}
    learner = learnt(program, first, {"level": [3.0, 6.0], "group": [1], "y": [3.0]})
    assert learner.posterior.mean["a"].tolist() == pytest.approx([2, 3])
