"""Weighted rows with no budget, under Laplace, against Laplace on all the rows."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from known import learn, moments, same
from torch import nn

import bayes_cl as bcl
from bayes_cl.pasts.coresets import Weighted
from bayes_cl.pasts.coresets.probes import Region
from bayes_cl.pasts.coresets.reduction import _faint_directions, _walk
from bayes_cl.task import Task

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def classifier(width, scale=2.5):
    return bcl.from_module(
        nn.Linear(width, 1).double(), bcl.likelihoods.Bernoulli(), prior_scale=scale
    )


def labelled(rows, slopes):
    slopes = torch.as_tensor(slopes, dtype=torch.float64)
    x = torch.randn(rows, slopes.shape[-1], dtype=torch.float64)
    return x, torch.bernoulli((x * slopes).sum(1).sigmoid())


def streamed(model, tasks, scheme=None):
    return learn(model, scheme or bcl.Laplace(), tasks, coreset=Weighted(), check=False)


def error(learner, task):
    """The worst of a mean, in sds, and of an sd, as a share."""
    whole = bcl.Learner(learner.model, bcl.Laplace(), check=False)
    whole.update(task)
    (found, spread), (mean, covariance) = moments(learner.posterior), moments(whole.posterior)
    sd = covariance.diagonal().sqrt()
    return float(torch.cat([(found - mean) / sd, spread.diagonal().sqrt() / sd - 1]).abs().max())


def joined(tasks, weights=None):
    return Task(*map(torch.cat, zip(*tasks, strict=True)), weights=weights)


def cut(x, y, size):
    return list(zip(x.split(size), y.split(size), strict=True))


def test_a_stream_sorted_by_its_label_is_right():
    x, y = labelled(3000, [1.5, -1, 0.5, 1, -0.5, 1])
    order = y.argsort(stable=True)
    learner = streamed(classifier(6, scale=10.0), cut(x[order], y[order], 1000))
    assert error(learner, Task(x, y)) < 0.03


def test_outliers_do_not_hide_the_other_rows():
    slopes = torch.tensor([1, 0.6, 0.5]).lerp(
        torch.tensor([1, -1.2, 0.5]), torch.linspace(0, 1, 4000)[:, None]
    )
    x, y = labelled(4000, slopes)
    x[:, 1] /= 100
    x[100:102, 1], y[100:102] = 90, 0
    model = classifier(3, scale=30.0)
    first = streamed(model, [(x[:1500], y[:1500])])
    rows = [first.prepare(Task(x[:1500], y[:1500]))]
    plain = Region.around(model, first.posterior, rows)
    robust = plain.without_outliers(model, rows, torch.ones(1500, dtype=torch.float64))
    wide, narrow = (one.probes(900, 1, 0).theta["weight"].std(0)[0] for one in (robust, plain))
    assert wide[1] > 3 * narrow[1]
    assert wide[0] < 1.5 * narrow[0]

    first.update(x[1500:], y[1500:])
    assert error(first, Task(x, y)) < 0.03
    assert first.stored < 2000


@pytest.fixture(scope="module")
def settled():
    with torch.random.fork_rng():
        torch.manual_seed(1)
        task = labelled(1500, [1, -1, 0.5, 1])
        return streamed(classifier(4), [task]), task


def test_a_few_rows_work_and_their_error_is_measured(settled):
    learner = settled[0].snapshot()
    [reserve] = learner.memory
    [working] = learner._state.past.working
    assert len(reserve) == learner.stored < 1200
    new = labelled(300, [1, -1, 0.5, 1])
    details = learner.update(*new).details
    assert details["coreset_working_rows"] == working.count_nonzero() <= 250
    gap = reserve.replace(weights=working - reserve.weights)
    true = learner.model.total_log_likelihood(learner.posterior.sample(2000), gap).std()
    assert details["coreset_working_error"] == pytest.approx(float(true), rel=0.3)
    assert error(learner, joined([settled[1], new])) < 0.02


def test_a_fit_that_leaves_its_working_rows_is_made_again(settled):
    learner = settled[0].snapshot()
    new = labelled(2500, [-2, 2, 2, -2])
    info = learner.update(*new)
    assert info.details["coreset_working_rows"] == settled[0].stored
    assert error(learner, joined([settled[1], new])) < 0.02


def test_a_checkpoint_holds_the_reserve_and_the_working_rows(settled, tmp_path):
    learner = settled[0].snapshot()
    learner.save(tmp_path / "learner")
    loaded = bcl.Learner.load(tmp_path / "learner", learner.model)
    new = labelled(400, [1, -1, 0.5, 1])
    assert learner.update(*new) == loaded.update(*new)
    assert same(learner.posterior, loaded.posterior)
    assert learner.memory[0].weights.equal(loaded.memory[0].weights)


def test_forgetting_fades_both_tiers():
    tasks = [labelled(700, [slope, 1]) for slope in (1, 0.8, 0.6)]
    learner = streamed(classifier(2), tasks, bcl.Laplace(forgetting=0.5))
    weights = torch.tensor([0.25, 0.5, 1.0]).double().repeat_interleave(700)
    assert learner.history[-1].details["coreset_working_rows"] < 500
    assert float(learner.memory[0].weights.sum()) == pytest.approx(1225, rel=1e-3)
    assert error(learner, joined(tasks, weights)) < 0.01


def test_rows_without_weight_are_not_stored_and_the_others_are_copied():
    tasks = [labelled(6, [1, 1]) for _ in range(2)]
    weights = torch.tensor([0.0, 1, 2]).double().repeat(4)
    learner = bcl.Learner(classifier(2), bcl.Laplace(), Weighted(), check=False)
    reused = tasks[0][0].clone()
    learner.update(Task(reused, tasks[0][1], weights=weights[:6]))
    reused.zero_()
    assert learner.update(Task(*tasks[1], weights=weights[6:])).stored == 8
    assert error(learner, joined(tasks, weights)) < 1e-5


def test_rows_that_are_exact_only_nearby_are_not_taken_for_sufficient():
    def location(y):
        mu = pyro.sample("mu", dist.Normal(y.new_zeros(()), 50.0))
        pyro.sample("y", dist.StudentT(3.0, mu), obs=y)

    y = 2 * torch.randn(1000, dtype=torch.float64)
    learner = bcl.Learner(bcl.from_pyro(location), bcl.Laplace(), Weighted(), check=False)
    learner.update(y=y)
    [rows] = learner.memory
    mu = torch.linspace(-10, 10, 201, dtype=torch.float64)
    kept = learner.model.total_log_likelihood({"mu": mu}, rows)
    gaps = kept - dist.StudentT(3.0, mu[:, None]).log_prob(y).sum(1)
    assert gaps.diff().abs().max() < 0.01  # over steps of about two sds


def test_sufficient_statistics_are_found_in_float32():
    x = torch.randn(600, 3)
    model = bcl.from_module(nn.Linear(3, 1), bcl.likelihoods.Gaussian(1.0), prior_scale=1.0)
    learner = streamed(model, cut(x, x.sum(1) + torch.randn(600), 200))
    assert learner.stored <= 3 * 15


def test_a_league_merges_equal_games_and_loses_none_as_it_grows():
    def league(home, away, teams, won=None):
        with pyro.plate("teams", teams):
            skill = pyro.sample("skill", dist.Normal(torch.zeros((), dtype=torch.float64), 1.0))
        pyro.sample("won", dist.Bernoulli(logits=skill[home] - skill[away]), obs=won)

    home = torch.cat([torch.randint(52, (700,)), torch.randint(60, (700,))])
    away = (home - torch.randint(1, 9, (1400,))).abs()
    won = torch.bernoulli(torch.full((1400,), 0.5, dtype=torch.float64))
    model = bcl.from_pyro(league)
    learner = bcl.Learner(model, bcl.Laplace(), Weighted(), check=False)
    for rows, teams in ((slice(700), 52), (slice(700, None), 60)):
        info = learner.update(home=home[rows], away=away[rows], teams=teams, won=won[rows])
    games = {"home": home, "away": away, "teams": 60, "won": won}
    assert error(learner, learner.read(None, None, None, games)) < 1e-3
    assert learner.stored <= len(torch.stack([home, away, won]).unique(dim=1).T)
    assert not info.warnings


def test_the_walk_keeps_its_equations_and_favours_no_row():
    matrix = torch.cat([torch.randn(4, 50), torch.ones(1, 50)]).double()
    weights = torch.rand(50, dtype=torch.float64) + 0.5
    directions = _faint_directions((matrix.T @ matrix).numpy(), 0.0, 50)
    ends = torch.stack([list(_walk(directions, weights.numpy()))[-1][-1] for _ in range(300)])
    assert (ends >= 0).all()
    assert (ends.count_nonzero(1) == 5).all()
    torch.testing.assert_close(ends @ matrix.T, (matrix @ weights).expand(300, 5))
    assert ((ends.mean(0) - weights).abs() < 4.5 * ends.std(0) / 300**0.5).all()
