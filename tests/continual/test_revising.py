"""Retracting and merging, against closed forms and against fits of the right rows at once."""

import pickle
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from engines_alike import NUMPYRO, PYRO
from hypothesis import given, settings
from hypothesis import strategies as st
from known import (
    SCHEMES,
    conjugate,
    grid_moments,
    learn,
    linear_module,
    linear_program,
    linear_tasks,
    mlp,
    moments,
    same,
)
from torch import nn

import bayes_cl as bcl
from bayes_cl.pasts.coresets import Random, Weighted

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")

TASKS = linear_tasks(12, rows=6)
EXACT = {
    "laplace": (bcl.from_pyro(linear_program), bcl.Laplace(), None),
    "weighted": (linear_module(), bcl.Laplace(), Weighted()),
    "owm": (linear_module(), bcl.OWM(), None),
}
ACTS = st.tuples(
    st.sampled_from(["update", "update", "retract", "fork", "merge", "reload"]),
    st.integers(0, 7),
    st.integers(0, 7),
)


def assert_is(posterior, tasks, powers=None):
    mean, covariance, _ = conjugate(tasks, powers)
    found, spread = moments(posterior)
    torch.testing.assert_close(found, mean, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(spread, covariance, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("way", EXACT)
@settings(max_examples=15)
@given(acts=st.lists(ACTS, min_size=4, max_size=10))
def test_any_order_of_acts_counts_each_batch_once(way, acts, tmp_path_factory):
    """Each learner has a list beside it: the batch of each entry, or None; and those retracted."""
    model, scheme, coreset = EXACT[way]
    fresh = iter(range(len(TASKS)))
    pool = []
    for batch in (next(fresh), next(fresh)):
        pool.append((learn(model, scheme, [TASKS[batch]], coreset=coreset), [batch], set()))
    for act, one, two in acts:
        learner, entries, gone = pool[one % len(pool)]
        live = [batch for batch in entries if batch is not None and batch not in gone]
        if act == "update":
            entries.append(next(fresh))
            learner.update(*TASKS[entries[-1]])
        elif act == "retract" and len(live) > 1:
            gone.add(batch := live[two % len(live)])
            learner.retract(entries.index(batch))
            entries.append(None)
        elif act == "fork":
            pool.append((learner.snapshot(), list(entries), set(gone)))
        elif act == "reload":
            learner.save(path := tmp_path_factory.mktemp("acts") / "saved")
            pool[one % len(pool)] = bcl.Learner.load(path, model), entries, gone
        elif act == "merge":
            other, theirs, their_gone = pool[two % len(pool)]
            if (gone ^ their_gone) & {*entries} & {*theirs}:
                with pytest.raises(bcl.InputError, match="only some have retracted"):
                    bcl.merge([learner, other])
                continue
            batches = dict(zip((info.mark for info in learner.history), entries, strict=True))
            batches |= dict(zip((info.mark for info in other.history), theirs, strict=True))
            both = bcl.merge([learner, other])
            pool.append((both, [batches.get(one.mark) for one in both.history], gone | their_gone))
    for learner, entries, gone in pool:
        assert_is(learner.posterior, [TASKS[batch] for batch in {*entries} - {None} - gone])


@pytest.mark.parametrize("way", EXACT)
def test_time_passes_in_a_retracted_update(way):
    model, scheme, coreset = EXACT[way]
    learner = learn(model, type(scheme)(forgetting=0.8), TASKS[:4], coreset=coreset)
    learner.retract(1).retract(3).update(*TASKS[4])
    assert_is(learner.posterior, [TASKS[0], TASKS[2], TASKS[4]], [0.8**4, 0.8**2, 1.0])


@pytest.mark.parametrize(
    ("scheme", "tolerance"),
    [(bcl.Laplace(), 1e-5), (bcl.OWM(), 1e-5), (bcl.NUTS(keep_data=False), 0.25)],
)
def test_heads_are_retracted_and_merged_apart(scheme, tolerance):
    net = bcl.MultiHead(nn.Identity(), lambda: nn.Linear(3, 1).double())
    model = bcl.from_module(net, bcl.likelihoods.Gaussian(0.5), 2.0)
    tasks = [(*task, head) for task, head in zip(linear_tasks(rows=40), (0, 1, 1), strict=True)]
    mean, covariance, _ = conjugate([tasks[2][:2]])
    retracted = learn(model, scheme, tasks).retract(1)
    for learner in (retracted, bcl.merge([learn(model, scheme, [one]) for one in tasks[::2]])):
        gaps = learner.posterior.mean["heads.1.weight"][0] - mean[:3]
        assert (gaps / covariance.diagonal()[:3].sqrt()).abs().max() < tolerance


def test_the_history_keeps_its_numbers_and_records_the_retraction():
    learner = learn(linear_module(), bcl.Laplace(), TASKS[:3])
    before = tuple(learner.history)
    assert learner.retract(1) is learner
    assert learner.history[:3] == before
    assert learner.history[3].details["retracted"] == 1
    for update, cause in [(1, "already"), (3, "is a retraction"), (4, "no update"), ("1", "no up")]:
        with pytest.raises(bcl.InputError, match=cause):
            learner.retract(update)


def test_twelve_updates_can_be_retracted_and_the_refusal_names_the_setting():
    learner = learn(linear_module(), bcl.Laplace(), [*TASKS, TASKS[0]])
    with pytest.raises(bcl.InputError, match=r"earliest that can is 1.*retractable=n"):
        learner.retract(0)
    assert_is(learner.retract(1).posterior, [*TASKS[2:], TASKS[0], TASKS[0]])
    with pytest.raises(bcl.InputError, match="retractable=n"):
        learn(linear_module(), bcl.Laplace(), TASKS[:1], retractable=0).retract(0)


def test_a_factor_that_would_give_its_rows_away_is_kept_only_when_asked_for():
    row = [part[:1] for part in TASKS[1]]
    with pytest.raises(bcl.InputError, match="none can"):
        learn(linear_module(), bcl.Laplace(), [TASKS[0], row]).retract(1)
    learner = learn(linear_module(), bcl.Laplace(), [row, TASKS[0]], retractable=2)
    assert_is(learner.retract(0).posterior, TASKS[:1])


@pytest.mark.parametrize("name", ["vcl", "vcl-kronecker", "ewc", "owm"])
def test_a_network_takes_back_its_latest_update_and_no_other(name):
    model = bcl.from_module(mlp(3, 4, 1).double(), bcl.likelihoods.Gaussian(0.5))
    learner = learn(model, SCHEMES[name], TASKS[:1], retractable=2)
    first = learner.posterior
    learner.update(*TASKS[1])
    with pytest.raises(bcl.InputError, match="hidden layers"):
        learner.retract(0)
    with pytest.raises(bcl.InputError, match="hidden layers"):
        bcl.merge([learner, learner])
    assert same(learner.retract(1).posterior, first)


def test_retracting_the_only_update_leaves_a_new_learner():
    for scheme, coreset in [(bcl.Laplace(), None), (bcl.Laplace(), Weighted())]:
        learner = learn(linear_module(), scheme, TASKS[:1], coreset=coreset).retract(0)
        assert (learner.heads, learner.stored) == ([], 0)
        learner.update(*TASKS[1])
        assert_is(learner.posterior, TASKS[1:2])


@pytest.mark.parametrize("size", [2, 6])
def test_a_coreset_lets_go_of_the_retracted_rows(size):
    learner = learn(linear_module(), bcl.Laplace(), TASKS[:3], coreset=Random(size)).retract(1)
    assert learner.stored == 2 * size
    assert_is(learner.posterior, [TASKS[0], TASKS[2]])


@pytest.mark.parametrize("likelihood", ["Gaussian", "Categorical"])
def test_owm_revises_its_residuals_too(likelihood):
    is_classifier = likelihood == "Categorical"
    layer = nn.Linear(3, 1 + is_classifier).double()
    model = bcl.from_module(layer, getattr(bcl.likelihoods, likelihood)())
    tasks = [(x, (y > y.mean()).long() if is_classifier else y) for x, y in TASKS[:3]]
    right = learn(model, bcl.OWM(), tasks[::2])
    shards = [learn(model, bcl.OWM(), [task]) for task in tasks[::2]]
    for found in (learn(model, bcl.OWM(), tasks, retractable=3).retract(1), bcl.merge(shards)):
        torch.testing.assert_close(found.phi(), right.phi())
        weights = [
            one.posterior.mean["weight"] / one.posterior.state.get("weight/gain", 1)
            for one in (found, right)
        ]
        torch.testing.assert_close(*weights)
        if not is_classifier:
            torch.testing.assert_close(found.posterior.variance, right.posterior.variance)


def stores(ppl):
    def program(store, n_stores, y=None):
        mean = ppl.sample("mean", ppl.dist.Normal(0.0, 3.0))
        with ppl.plate("stores", n_stores):
            level = ppl.sample("level", ppl.dist.Normal(mean, 1.0))
        ppl.sample("y", ppl.dist.Normal(level[store], 0.5), obs=y)

    return ppl.model(program)


LEVELS = {"Oslo": -2.0, "Lima": 0.5, "Pune": 3.0, "Graz": 1.0}
WEEKS = [
    {"store": names, "y": np.array([LEVELS[name] + 0.1 * at for at, name in enumerate(names)])}
    for names in (["Oslo", "Lima", "Oslo"], ["Pune", "Lima", "Pune"], ["Graz", "Pune", "Oslo"])
]


def levels_given(weeks, labels):
    """The closed form of the levels' means and sds."""
    design = np.array([[name == one for one in labels] for w in weeks for name in w["store"]])
    precision = np.linalg.inv(9 + np.eye(len(labels))) + 4.0 * design.T @ design
    covariance = np.linalg.inv(precision)
    y = np.concatenate([week["y"] for week in weeks])
    return covariance @ (4 * design.T @ y), np.sqrt(covariance.diagonal())


def assert_levels(learner, weeks, tolerance):
    mean, sd = levels_given(weeks, learner.labels("stores"))
    posterior = learner.posterior
    assert np.abs((posterior.mean["level"].numpy() - mean) / sd).max() < tolerance
    assert np.abs(posterior.variance["level"].sqrt().numpy() / sd - 1).max() < tolerance


@pytest.mark.parametrize(
    ("ppl", "scheme", "tolerance"), [(PYRO, bcl.Laplace(), 1e-3), (NUMPYRO, None, 0.1)]
)
def test_labels_are_aligned_and_new_groups_keep_their_prior(ppl, scheme, tolerance, tmp_path):
    model = stores(ppl)
    shards = [learn(model, scheme, [[week]]) for week in WEEKS]
    both = bcl.merge(shards[:2])
    assert both.labels("stores") == ["Oslo", "Lima", "Pune"]
    assert_levels(both, WEEKS[:2], tolerance)
    both.save(tmp_path / "both")
    both = bcl.Learner.load(tmp_path / "both", model)
    both.update(WEEKS[2])
    assert_levels(both, WEEKS, tolerance)
    assert_levels(bcl.merge(shards[::-1]), WEEKS, tolerance)
    streamed = learn(model, scheme, [[week] for week in WEEKS], retractable=3)
    assert_levels(streamed.snapshot().retract(2), WEEKS[:2], tolerance)
    assert_levels(streamed.retract(1), WEEKS[::2], tolerance)
    assert streamed.predict(store=["Lima", "Riga"]).mean.isfinite().all()


def counts(x, y=None):
    b = pyro.sample("b", dist.Normal(x.new_zeros(2), 3.0).to_event(1))
    pyro.sample("y", dist.Poisson((b[0] + b[1] * x).exp()), obs=y)


def counted(rows, level=1.0, shift=0.0):
    x = torch.randn(rows, dtype=torch.float64) + shift
    return x, torch.poisson((level + 0.4 * x).exp())


def distance(posterior, tasks):
    """From quadrature: the worst of a mean in sds, and of an sd as a share."""
    x, y = map(torch.cat, zip(*tasks, strict=True))

    def log_density(b):
        rates = torch.stack([(one[0] + one[1] * x).exp().sum() for one in b])
        return b[:, 0] * y.sum() + b[:, 1] * (x @ y) - rates - b.square().sum(1) / 18

    _, mean, covariance = grid_moments(log_density, (0.85, 1.15, 90), (0.3, 0.5, 90))
    sd = covariance.diagonal().sqrt()
    gaps = (posterior.mean["b"] - mean) / sd, posterior.variance["b"].sqrt() / sd - 1
    return float(torch.cat(gaps).abs().max())


def test_weighted_rows_forget_a_batch_that_dragged_them_far(tmp_path):
    good = [counted(1200) for _ in range(4)]
    bad = counted(1200, level=7.0)
    model = bcl.from_pyro(counts)
    learner = learn(model, None, [*good[:2], bad, *good[2:]])
    assert distance(learner.posterior, good) > 100
    assert learner.stored < 6000
    learner.retract(2).save(tmp_path / "mended")
    assert distance(learner.posterior, good) < 0.1
    kept = bcl.Learner.load(tmp_path / "mended", model).memory
    assert not torch.isin(kept[0].rows["x"], bad[0]).any()


def test_shards_that_differ_widely_merge_as_weighted_rows():
    tasks = [counted(1500, shift=shift) for shift in (-3.0, 0.0, 3.0)]
    shards = [learn(bcl.from_pyro(counts), None, [task]) for task in tasks]
    assert all(shard.stored < 1500 for shard in shards)
    shards = pickle.loads(pickle.dumps(shards))  # as between a cluster's workers
    assert distance(bcl.merge([bcl.merge(shards[:2]), shards[2]]).posterior, tasks) < 0.1


def test_factors_that_were_fitted_near_the_bad_batch_have_their_error_estimated():
    good = [counted(200) for _ in range(3)]
    for level, least, most in [(1.0, 0.0, 0.1), (3.0, 1.0, 1000.0)]:
        tasks = [good[0], counted(200, level), *good[1:]]
        learner = learn(bcl.from_pyro(counts), bcl.Laplace(), tasks)
        assert learner.stored == 0
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            estimate = learner.retract(1).history[-1].details["revision_error"]
        assert least <= distance(learner.posterior, good) <= most
        assert least <= estimate <= most
        assert len(caught) == (level != 1)


def test_rows_that_depend_on_each_other_are_retracted_and_not_merged():
    def centred(x, y=None):
        slope = pyro.sample("slope", dist.Normal(x.new_zeros(()), 2.0))
        pyro.sample("y", dist.Normal(slope * (x - x.mean()), 0.5), obs=y)

    tasks = [(x[:, 0], y) for x, y in TASKS[:3]]
    learner = learn(bcl.from_pyro(centred), None, tasks).retract(1)
    x, y = map(torch.cat, zip(*tasks[::2], strict=True))
    precision = 0.25 + 4 * (x - x.mean()).square().sum()
    gap = learner.posterior.mean["slope"] - 4 * (x - x.mean()) @ y / precision
    assert abs(gap * precision.sqrt()) < 0.1
    assert learner.stored == 12
    with pytest.raises(bcl.InputError, match="not independent"):
        bcl.merge([learner, learner])


def test_what_cannot_be_merged_is_refused_by_name():
    one = learn(linear_module(), bcl.Laplace(), TASKS[:1])
    wider = bcl.from_module(nn.Linear(3, 1).double(), bcl.likelihoods.Gaussian(0.5), 5.0)
    fading = learn(linear_module(), bcl.Laplace(forgetting=0.9), TASKS[:1])
    far = learn(linear_module(), bcl.Laplace(), TASKS[:1], retractable=1)
    near = far.snapshot()
    for task in TASKS[1:3]:
        far.update(*task)
    for learners, cause in [
        ([one, learn(wider, bcl.Laplace(), TASKS[1:2])], "different models"),
        ([one, learn(linear_module(), bcl.ADF(), TASKS[1:2])], "different schemes"),
        ([fading, fading], "forgetting"),
        ([near, far], "give that learner first"),
        ([], "one or more"),
    ]:
        with pytest.raises(bcl.InputError, match=cause):
            bcl.merge(learners)
    assert_is(bcl.merge([far, near]).posterior, TASKS[:3])
