"""Scoring each batch before it is learnt, and programs that read their own columns."""

import numpy as np
import numpyro
import pandas as pd
import pytest
import torch
from numpyro.contrib.control_flow import scan
from scipy.stats import multivariate_normal, norm
from toy_runs import blobs, line_table, skip_reports

import bayes_cl as bcl
from bayes_cl.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")

SOURCE = """
import pyro, pyro.distributions as dist, torch

def slope(name):
    return pyro.sample(name, dist.Normal(0.0, 1.0))

def small(x, y=None):
    pyro.sample("y", dist.Normal(slope("b") * x, 1.0), obs=y)

def large(x, z, y=None):
    pyro.sample("obs", dist.Normal(slope("b") * x + slope("c") * z, 1.0), obs=y)

def lagged(x, y=None):
    before = torch.cat([x.new_zeros(1), x[:-1]])
    pyro.sample("y", dist.Normal(slope("b") * before, 1.0), obs=y)

def squashed(x, y=None):
    pyro.sample("y", dist.Normal(slope("b") * x, 1.0), obs=y.tanh())

def choosy(x, y=None):
    pyro.sample("y", dist.Normal(slope("b") * x, 1.0).mask(x > -1), obs=y)

def reverse(x, z=None):
    pyro.sample("y", dist.Normal(slope("b") * x, 1.0), obs=z)
"""
exec(SOURCE, MODELS := {"__name__": __name__})
RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(RANDOM.normal(size=(40, 2)), columns=["x", "z"])
TABLE["y"] = RANDOM.normal(TABLE.x + TABLE.z)
WEEKS = [TABLE[start : start + 10] for start in range(0, 40, 10)]


def compare(names, schemes="laplace", data=WEEKS, **options):
    options = {"evaluate": "prequential", "seeds": 1, "progress": False} | options
    return bcl.compare(data, schemes, model=[MODELS[name] for name in names.split()], **options)


def exact_scores(design, y=TABLE.y, ends=(10, 20, 30, 40)):
    """log p(week | the earlier ones), under standard normal weights and noise."""
    covariance = np.eye(len(y)) + np.asarray(design) @ np.asarray(design).T
    evidence = [multivariate_normal(cov=covariance[:n, :n]).logpdf(y[:n]) for n in ends]
    return np.diff(evidence, prepend=0)


def tolerance(results):
    return 4 * np.hypot.reduce(results.summary()["score_error"].fillna(0)) + 1e-3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    compare("small large", out=(path := tmp_path_factory.mktemp("weeks")))
    return path


def test_running_scores_are_the_log_evidence_and_its_paired_differences(folder):
    results = bcl.Results.load(folder)
    small, large = exact_scores(TABLE[["x"]]), exact_scores(TABLE[["x", "z"]])
    running = results.running().set_index("scheme")
    behind, best = running.loc["small with laplace"], running.loc["large with laplace"]
    slack = tolerance(results)
    assert list(behind.score) == pytest.approx(small.cumsum(), abs=slack)
    assert list(behind.behind) == pytest.approx((large - small).cumsum(), abs=slack)
    errors = [np.sqrt(weeks) * (large - small)[:weeks].std(ddof=1) for weeks in (2, 3, 4)]
    assert list(behind.behind_se)[1:] == pytest.approx(errors, abs=slack)
    assert (best.behind == 0).all()
    summary = results.summary()
    assert list(summary.score) == pytest.approx([small.sum(), large.sum()], abs=slack)
    assert summary.behind_se["small with laplace"] == behind.behind_se.iloc[-1]
    line = bcl.plots.running(results).axes[0].lines[1]
    assert list(line.get_ydata()) == list(-behind.behind)
    assert "behind the best" in (folder / "report.html").read_text()


def test_a_week_is_predicted_from_the_earlier_ones_alone(folder):
    x, y = TABLE.x.to_numpy(), TABLE.y.to_numpy()
    errors = [
        y[n : n + 10] - x[n : n + 10] * (x[:n] @ y[:n]) / (1 + x[:n] @ x[:n]) for n in (10, 20, 30)
    ]
    results = bcl.Results.load(folder)
    found = results.frame.query("scheme == 'small with laplace' and metric == 'rmse'")
    assert found[["after_task", "task"]].to_numpy().tolist() == [[0, 1], [1, 2], [2, 3]]
    assert list(found.value) == pytest.approx(np.sqrt(np.mean(np.square(errors), 1)), rel=1e-4)
    pooled = np.sqrt(np.mean(np.square(errors)))
    assert results.summary().rmse["small with laplace"] == pytest.approx(pooled, rel=1e-4)


def test_a_folder_notices_a_column_that_only_a_later_model_reads(folder):
    with pytest.raises(bcl.InputError, match="large with laplace model data"):
        compare("small large", data=[week.assign(z=-week.z) for week in WEEKS], out=folder)


def test_a_task_that_a_point_estimate_cannot_score_counts_for_none():
    results = compare("small", ["laplace", "finetune"])
    later = exact_scores(TABLE[["x"]])[1:]
    assert results.summary().score.iloc[0] == pytest.approx(later.sum(), abs=tolerance(results))
    assert "the 3 tasks that all have scored" in results.caption
    learner = bcl.Learner(bcl.from_pyro(MODELS["small"]), bcl.FineTune())
    learner.update(WEEKS[0])
    expected = norm(float(learner.sample(1)["b"]) * WEEKS[1].x).logpdf(WEEKS[1].y).sum()
    assert results.runs[1].steps[1].ahead["score"] == pytest.approx(expected, rel=1e-4)


def test_a_network_is_scored_by_its_predictions_and_not_by_its_evidence():
    results = bcl.compare(
        blobs("domain"), "laplace:epochs=2", model=bcl.Network([3]), seeds=1, evaluate="prequential"
    )
    [summary] = results.summary().itertuples()
    assert summary.score == pytest.approx(-80 * summary.nll) and "row by row" in summary.note


def test_rows_that_depend_on_each_other_meet_rows_that_do_not(tmp_path, monkeypatch):
    skip_reports(monkeypatch)
    scheme = {"smc": bcl.SMC(particles=500)}
    results = compare("lagged small", scheme, WEEKS[:2], out=tmp_path)
    designs = TABLE[["x"]].shift(fill_value=0), TABLE[["x"]]
    expected = [exact_scores(design, ends=(10, 20)).sum() for design in designs]
    assert list(results.summary().score) == pytest.approx(expected, abs=0.4)
    with pytest.raises(bcl.InputError, match="data digest"):
        compare("lagged small", scheme, [WEEKS[0], WEEKS[2]], out=tmp_path)


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ("small squashed", {}, "different values of y"),
        ("lagged squashed", {}, "different values of y"),
        ("small squashed", {"evaluate": "each"}, "different values of y"),
        ("small choosy", {}, "different values of y"),
        ("small reverse", {}, "one explains y, the other z"),
        ("small small", {}, "its own name"),
        ("small", {"validation": 0.2}, "no validation"),
        ("small", {"orders": 2}, "no other orders"),
    ],
)
def test_scores_that_would_mislead_are_refused(names, options, message):
    with pytest.raises(bcl.InputError, match=message):
        compare(names, **options)


def test_a_filter_does_not_hide_what_its_series_observes():
    def walk(y):
        def step(level, value):
            level = numpyro.sample("level", numpyro.distributions.Normal(level))
            return level, numpyro.sample("y", numpyro.distributions.Normal(level), obs=value)

        scan(step, numpyro.sample("start", numpyro.distributions.Normal()), y)

    models = [MODELS["squashed"], walk]
    with pytest.raises(bcl.InputError, match="different values of y"):
        bcl.compare(WEEKS[:1], model=models, evaluate="prequential")


def test_programs_with_other_columns_hold_out_the_same_rows():
    ignored = [week.assign(z=0.0) for week in WEEKS]
    rmse = compare("small large", data=ignored, evaluate="last").summary().rmse
    assert rmse.iloc[0] == pytest.approx(rmse.iloc[1], rel=1e-4)


def test_the_command_gives_each_model_its_columns_and_all_the_same_rows(tmp_path, monkeypatch):
    skip_reports(monkeypatch)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(SOURCE)
    TABLE.assign(z=TABLE.z.mask(TABLE.index == 3)).to_csv("weeks.csv", index=False)
    command = "compare --model m.py:small --model m.py:large weeks.csv --tasks 3 --missing drop"
    settings = "--evaluate prequential --schemes laplace --seeds 1 --workers 1 --out runs"
    assert not main([*command.split(), *settings.split()])
    results = bcl.Results.load("runs")
    kept = TABLE.drop(3)
    expected = [exact_scores(kept[own], kept.y, [39])[0] for own in (["x"], ["x", "z"])]
    assert list(results.summary().score) == pytest.approx(expected, abs=tolerance(results))


def test_a_table_holds_nothing_out_and_is_scored_in_its_own_units(tmp_path):
    frame = pd.read_csv(line_table(tmp_path / "line.csv"))[["x", "y"]]
    model = bcl.from_module(torch.nn.Linear(1, 1), bcl.likelihoods.Gaussian(0.1), 1.0)

    def score(unit):
        stream = bcl.data.table(frame.assign(y=frame.y * unit), "y", tasks=3)
        results = bcl.compare(stream, "laplace", model=model, seeds=1, evaluate="prequential")
        assert [step.info["rows"] for step in results.runs[0].steps] == [30] * 3
        return results.summary().score["laplace"]

    assert score(1) - score(10) == pytest.approx(90 * np.log(10), abs=0.1)


def test_a_classifier_is_tested_on_each_task_and_then_trained():
    schemes = [bcl.FineTune(epochs=30, lr=0.05)]
    settings = {"model": bcl.Network([]), "seeds": 1, "evaluate": "prequential"}
    # Each task brings classes that the network has never been shown.
    assert bcl.compare(blobs("class"), schemes, **settings).summary().accuracy.iloc[0] < 0.3
    # And here a head, with which a point estimate can predict nothing.
    assert "no task could be scored" in repr(bcl.compare(blobs("task"), schemes, **settings))
