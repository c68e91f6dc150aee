"""A replay gives what the program's own run would, to the last bit, or else the program runs."""

import pickle
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import bayes_cl as bcl
from bayes_cl.models.programs.pyro import replay
from bayes_cl.models.programs.pyro.replay.surroundings import Surroundings
from bayes_cl.models.programs.pyro.replay.tape import OtherBranch, recorded
from bayes_cl.models.programs.pyro.run import PyroRun

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")


def logistic(x, group, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Bernoulli(logits=slope * x), obs=y)


def counts(x, group, y=None):
    with pyro.plate("groups", 3):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Poisson((slope[group] * x).exp()), obs=y)


def scaled(x, group, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(slope * x, pyro.sample("sd", dist.HalfNormal(1.0))), obs=y)


def hierarchy(x, group, y=None):
    spread = pyro.sample("spread", dist.LogNormal(0.0, 0.3))
    with pyro.plate("groups", 3):
        effect = pyro.sample("effect", dist.Normal(0.0, spread))
    pyro.sample("y", dist.Normal(effect[group] + x, 1.0), obs=y)


def rows(count, seed=0):
    random = np.random.default_rng(seed)
    x, y = random.normal(size=count), random.integers(2, size=count).astype(float)
    return {"x": x, "group": np.arange(seed, seed + count) % 3, "y": y}


def streamed(program, scheme, count=20):
    learner = bcl.Learner(bcl.from_pyro(program), scheme)
    learner.update(rows(150))
    means = []
    for seed in range(count):
        row = rows(1, seed)
        means.append(learner.predict(x=row["x"], group=row["group"]).mean)
        learner.update(row)
    return learner, torch.cat(means)


@pytest.fixture
def runs(monkeypatch):
    made, execute = [], PyroRun.execute
    monkeypatch.setattr(PyroRun, "execute", lambda run: (made.append(None), execute(run)))
    return made


@pytest.mark.parametrize("scheme", [bcl.Laplace(), bcl.ADF()], ids=["Laplace", "ADF"])
@pytest.mark.parametrize("program", [logistic, counts, scaled, hierarchy])
def test_a_stream_is_the_same_with_replays_as_without(program, scheme, monkeypatch):
    quick, means = streamed(program, scheme)
    assert sum(kind.replays > 1 for kind in quick.model.replays._kinds.values()) >= 4
    monkeypatch.setattr(replay, "_MOST_NUMBERS", -1)
    plain, expected = streamed(program, scheme)
    assert means.equal(expected) and quick.history == plain.history
    assert quick.posterior.dense_precision().equal(plain.posterior.dense_precision())


def test_the_program_seldom_runs_once_it_is_recorded(runs):
    learner, _ = streamed(logistic, bcl.Laplace())
    runs.clear()
    for seed in range(10):
        learner.predict(x=[0.3], group=[0])
        learner.update(rows(1, seed))
    assert len(runs) < 5  # a check that is due has a shape of its own
    assert not pickle.loads(pickle.dumps(learner.model.replays))._kinds


def test_a_bad_row_is_still_refused():
    learner, _ = streamed(counts, bcl.ADF())
    good = {"x": [0.5], "group": [1]}
    for group, cause in [(3, "out of range"), (-1, "indices begin at 0")]:
        with pytest.raises(bcl.InputError, match=cause):
            learner.predict(good | {"group": [group]})
        with pytest.raises(bcl.InputError, match=cause):
            learner.update(good | {"group": [group], "y": [1.0]})
    for y in (-1.0, 0.5):
        with pytest.raises(bcl.InputError, match="out of range"):
            learner.update(good | {"y": [y]})


@pytest.mark.parametrize("kind", [float, np.array, torch.tensor])
def test_a_setting_that_changes_is_seen_at_once(kind):
    settings = SimpleNamespace(offset=kind(0.0))

    def program(x, group, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(slope * x + torch.as_tensor(settings.offset), 1.0), obs=y)

    learner, _ = streamed(program, bcl.Laplace())
    settings.offset += 5  # in place, if it is an array
    assert float(learner.predict(x=[0.0], group=[0]).mean) == pytest.approx(5)


def test_surroundings_are_followed_through_functions_classes_and_containers():
    class Settings:
        scale = 1.0

    table, settings = {"sizes": [1, 2]}, Settings()

    def helper():
        return table["sizes"], settings.scale

    for change in (lambda: table["sizes"].append(3), lambda: setattr(Settings, "scale", 2.0)):
        surroundings = Surroundings.of(lambda: helper())
        assert surroundings.are_unchanged()
        change()
        assert not surroundings.are_unchanged()
    numbers = iter(range(9))
    assert Surroundings.of(lambda: next(numbers)) is None


def test_a_tape_follows_writes_into_views_and_stops_at_another_branch():
    def function(x):
        total = torch.zeros(2, 3)
        total[0] += x
        total.t_()[1:].mul_(torch.tensor(2.0))
        return (total.exp() if x.sum() > 0 else total), torch.ones(1)

    _, tape = recorded(function, [torch.ones(3)])
    given = [torch.rand(3), torch.rand(3)]
    for x, found in [(x, tape.replay([x])) for x in given]:
        assert all(map(torch.equal, found, function(x)))
    with pytest.raises(OtherBranch):
        tape.replay([-torch.ones(3)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + torch.randn(3),
        lambda x: x[x > 0].sum(),
        lambda x: torch.tensor(np.sin(x.numpy())),
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.tensor([x[0], x[1]]),
        lambda x: x.add_(1),
        lambda x: x * torch.ones(2**20, 1),
    ],
    ids=["random", "selects", "numpy", "list", "entries", "writes its input", "large"],
)
def test_what_a_tape_could_get_wrong_has_none(function):
    assert recorded(function, [torch.ones(3)])[1] is None


def test_a_replay_that_differs_from_a_run_is_dropped():
    replays, generator = replay.Replays(), np.random.default_rng(0)
    found = [
        float(replays.run("noise", [], lambda x: x + generator.normal(), [torch.zeros(())]))
        for _ in range(60)
    ]
    assert len(set(found)) == 60
