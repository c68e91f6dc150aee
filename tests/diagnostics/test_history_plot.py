"""The thinned track of a learner's posterior, and its plot."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.stats import norm

import bayes_cl as bcl
from bayes_cl.continual.track import LEVELS, Track
from bayes_cl.posteriors import Gaussian, Particles

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")


def band(axis, line=0):
    """(updates, 3): what is drawn for the 5%, 50% and 95% quantiles."""
    corners = axis.collections[line].get_paths()[0].vertices
    drawn = [(x, y) for x, y in axis.lines[line].get_xydata() if not np.isnan(y)]
    edges = [corners[corners[:, 0] == x, 1] for x, _ in drawn]
    return np.array([[ys.min(), y, ys.max()] for ys, (_, y) in zip(edges, drawn, strict=True)])


def test_one_checkpoint_draws_the_closed_form_after_each_update(tmp_path):
    def program(y):
        rate = pyro.sample("rate", dist.LogNormal(0.0, 1.0))
        pyro.sample("obs", dist.Normal(rate.log(), 1.0), obs=y)

    model = bcl.from_pyro(program)
    learner = bcl.Learner(model, bcl.Laplace())
    weeks = np.random.default_rng(0).normal(1, 1, (4, 5))
    for index, y in enumerate(weeks):
        learner.update(y=y)
        if index == 1:
            learner.save(tmp_path / "file")
            learner = bcl.Learner.load(tmp_path / "file", model)
    rate, score = bcl.plots.history(learner).axes
    precision = 1 + 5 * np.arange(1, 5)[:, None]
    exact = norm(weeks.sum(1).cumsum()[:, None] / precision, precision**-0.5).ppf(LEVELS)
    np.testing.assert_allclose(band(rate), np.exp(exact), rtol=1e-4)
    assert list(score.lines[0].get_ydata()) == [info.score / 5 for info in learner.history]
    score = bcl.plots.history(learner.retract(2), []).axes[0]
    assert score.lines[1].get_xydata().tolist() == [[2, learner.history[2].score / 5]]


def test_a_group_starts_when_it_arrives_and_a_joint_map_is_not_applied():
    def program(store, stores, y=None):
        ceiling = pyro.sample("ceiling", dist.LogNormal(0.0, 0.3))
        noise = pyro.sample("noise", dist.Uniform(0.0, ceiling))
        mix = pyro.sample("mix", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("stores", stores):
            level = pyro.sample("level", dist.Normal(0.0, 5.0))
        pyro.sample("obs", dist.Normal(level[store] + mix[0], noise + 0.5), obs=y)

    learner = bcl.Learner(bcl.from_pyro(program), bcl.Laplace(), check=False)
    learner.update(store=["Oslo"] * 3, y=[1.0, 1.5, 0.5])
    learner.update(store=["Lima"] * 3, y=[-4.0, -4.5, -3.5])
    titles = [axis.get_title("left") for axis in bcl.plots.history(learner).axes[:4]]
    assert titles == ["ceiling", "noise, unconstrained", "level", "mix, unconstrained"]
    [[update, value], *_] = (
        bcl.plots.history(learner, "level[Lima]").axes[0].lines[0].get_xydata()[::-1]
    )
    assert (update, value) == (1, float(learner.posterior.mean["level"][1]))
    assert learner._state.track.quantiles["level"][0, :, 1].isnan().all()
    with pytest.raises(bcl.InputError, match=r"did you mean level\[Lima\]"):
        bcl.plots.history(learner, "level[Lime]")


def test_the_track_thins_itself_evenly():
    track = Track()
    for update in range(1000):
        belief = Gaussian.from_diagonal({"a": torch.tensor(float(update))}, {"a": torch.ones(())})
        track = track.then(update, belief)
        assert min(update + 1, 32) <= len(track.updates) <= 64
    assert list(track.updates) == track.quantiles["a"][:, 1].tolist() == list(range(0, 1000, 16))


def test_particles_count_by_their_weights():
    grid = torch.linspace(-5, 5, 2001)[torch.randperm(2001)]
    track = Track().then(0, Particles({"a": grid}, -grid.square() / 2))
    assert track.quantiles["a"][0].tolist() == pytest.approx(norm.ppf(LEVELS), abs=0.01)


def test_a_large_model_keeps_no_track():
    learner = bcl.Learner(
        bcl.from_module(torch.nn.Linear(1001, 1), bcl.likelihoods.Gaussian(1.0)),
        bcl.FineTune(epochs=1),
    )
    with pytest.raises(bcl.InputError, match="no task yet"):
        bcl.plots.history(learner)
    learner.update(torch.ones(2, 1001), torch.ones(2))
    assert not learner._state.track.updates
    with pytest.raises(bcl.InputError, match="at most 1,000 values"):
        bcl.plots.history(learner, "bias")
