import math
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score
from toy_runs import blob_rows, blobs, line_table

import bayes_cl as bcl
from bayes_cl.experiments.inputs.arms import Arm
from bayes_cl.experiments.inputs.networks import Network
from bayes_cl.schemes import BUILT_IN

QUICK = bcl.EWC(epochs=4, batch_size=8, lr=0.05)


def compare(data, schemes=QUICK, **settings):
    return bcl.compare(
        data, schemes, **{"model": Network([6]), "seeds": 1, "progress": False} | settings
    )


@dataclass
class Spy:
    """Keeps what it is given and what it fits."""

    heads: list = field(default_factory=list)
    rows: list = field(default_factory=list)
    fitted: list = field(default_factory=list)

    def update(self, model, prior, tasks, seed):
        posterior, info = bcl.VCL(epochs=2).update(model, prior, tasks, seed)
        self.heads.append(tasks[0].head)
        self.rows.append(tasks[0].x)
        self.fitted += [*posterior.mean.values(), *posterior.variance.values()]
        return posterior, bcl.Info(info.approximation)


def test_figures_are_those_of_a_loop_written_by_hand():
    stream, coreset = blobs(), bcl.coresets.Random(4)
    frame = compare(stream, coreset=coreset, seeds=[7]).frame
    assert list(frame) == ["scheme", "seed", "after_task", "task", "metric", "value"]
    assert len(frame) == 6 * 3
    values = frame.set_index(["after_task", "task", "metric"])["value"]
    learner = bcl.Learner(Network([6]).build(stream, 7), QUICK, coreset, 7)
    for after, new in enumerate(stream):
        learner.update(new.x, new.y, new.head)
        for index, task in enumerate(stream[: after + 1]):
            probs = learner.predict(task.test_x, task.head).probs
            assert values[after, index, "accuracy"] == pytest.approx(
                (probs.argmax(1) == task.test_y).double().mean()
            )
            assert values[after, index, "nll"] == pytest.approx(
                log_loss(task.test_y, probs[:, 1]), rel=1e-4
            )


def test_class_incremental_prediction_never_receives_the_task(monkeypatch):
    asked, predict = [], bcl.Learner.predict

    def watched(learner, x, head=None, **options):
        asked.append((head, (prediction := predict(learner, x, head, **options)).probs.shape[1]))
        return prediction

    monkeypatch.setattr(bcl.Learner, "predict", watched)
    results = compare(blobs("class"), {"finetune": bcl.FineTune(epochs=10, batch_size=8, lr=0.05)})
    assert set(asked) == {(None, 6)}
    # Told the task, it could not fall below a half.
    assert results.summary().loc["finetune", "accuracy"] < 0.5
    assert "class-incremental" in repr(results)
    assert results.summary().loc["finetune", ["scenario", "prediction"]].tolist() == [
        "class",
        "mean",
    ]


def test_scrambling_the_test_labels_changes_no_fitted_state():
    (x, y), spies = blob_rows(1), (Spy(), Spy())
    scrambled = y[torch.randperm(len(y), generator=torch.Generator().manual_seed(0))]
    scores = [
        compare(bcl.data.split(blob_rows(0), (x, labels)), spy).frame["value"]
        for labels, spy in zip((y, scrambled), spies, strict=True)
    ]
    assert spies[0].fitted and all(map(torch.equal, spies[0].fitted, spies[1].fitted))
    assert not scores[0].equals(scores[1])


def test_validation_trains_without_its_rows_and_never_reads_the_test_rows():
    (x, y), spy = blob_rows(1), Spy()
    first = compare(blobs(), spy, validation=0.25)
    second = compare(bcl.data.split(blob_rows(0), (-x, y)), Spy(), validation=0.25)
    assert [len(rows) for rows in spy.rows] == [30, 30, 30]
    assert first.frame.equals(second.frame)
    assert "validation rows" in first.caption


def test_seeds_are_paired_across_schemes_and_decide_the_first_weights():
    results = compare(blobs(), {"a": QUICK, "b": QUICK}, seeds=2)
    assert np.array_equal(
        results.matrices("a", "nll"), results.matrices("b", "nll"), equal_nan=True
    )
    assert results.summary().loc["a", "nll_se"] > 0
    assert results.summary(relative_to="a").loc["b", ["nll", "nll_se"]].tolist() == [0, 0]
    first, again, other = (Network().build(blobs(), seed).weights(1) for seed in (0, 0, 1))
    assert all(
        first[name].equal(again[name]) and not first[name].equal(other[name]) for name in first
    )


def test_scoring_only_at_the_end_gives_the_same_final_figures():
    each, last = (
        compare(blobs(), "laplace:epochs=2+random:4", evaluate=when) for when in ("each", "last")
    )
    assert last.frame.equals(each.frame.query("after_task == 2").reset_index(drop=True))
    assert "forgetting %" in each.table() and "forgetting %" not in last.table()


def test_each_task_order_is_run():
    spy = Spy()
    results = compare(blobs(), spy, orders=3)
    orders = results.config["orders"]
    assert orders[0] == [0, 1, 2] and len(set(map(tuple, orders))) == 3
    assert spy.heads == [head for order in orders for head in order]
    assert set(results.frame["order"]) == {0, 1, 2}


def test_regression_is_scored_in_the_users_units(tmp_path):
    stream = bcl.data.table(line_table(tmp_path / "line.csv", 900), "y", "site")
    results = compare(stream, "laplace", model=Network([]))
    summary, sampling = results.summary().loc["laplace"], 4 / math.sqrt(2 * 225)
    assert summary["rmse"] == pytest.approx(10, rel=sampling)
    assert summary["nll"] == pytest.approx(
        math.log(10 * math.sqrt(2 * math.pi * math.e)), abs=sampling
    )
    bins = results.reliability()
    assert bins["observed"].tolist() == pytest.approx(bins["expected"].tolist(), abs=4 * 0.5 / 15)
    sds = results.contraction().query("site == '0.weight'")["median"].to_numpy()
    assert sds / sds[0] == pytest.approx(1 / np.sqrt([1, 2, 3]), rel=0.2)


def test_notes_warnings_and_details_stay_with_the_results(tmp_path):
    class Doubtful:
        def update(self, model, prior, tasks, seed):
            info = bcl.Info(
                "a point",
                "mean",
                details={"trace": torch.ones(2)},
                warnings=("doubt",),
                note="cheats",
            )
            return QUICK.update(model, prior, tasks, seed)[0], info

    with pytest.warns(bcl.InferenceWarning, match="Doubtful .seed 0. warning: doubt"):
        compare(blobs(), [Doubtful(), Arm(QUICK, model=Network([2, 3]))], out=tmp_path)
    results = bcl.Results.load(tmp_path)
    assert results.runs[0].steps[2].info["details"] == {"trace": [1, 1]}
    assert results.table()["scheme"][0] == "Doubtful (cheats)"
    assert "cheats" in results._repr_html_() and "cheats" in (tmp_path / "summary.csv").read_text()
    assert [arm["model"]["hidden"] for arm in results.config["arms"].values()] == [[6], [2, 3]]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"seeds": 0}, "positive whole number"),
        ({"seeds": [0.5]}, "whole numbers"),
        ({"seeds": 10**9}, "limit"),
        ({"orders": 7}, "at most 6"),
        ({"orders": [[0, 1]]}, "each of 0 to 2"),
        ({"evaluate": "never"}, "unknown evaluate"),
        ({"device": "cuda:99"}, "cannot be used here"),
        ({"schemes": []}, "no scheme"),
        ({"schemes": BUILT_IN["vcl"]}, "instance"),
        ({"schemes": "coreset-only"}, "none was given"),
        ({"model": torch.nn.Linear(5, 2)}, "does not fit blobs"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(settings, cause, tmp_path):
    with pytest.raises(bcl.InputError, match=cause):
        compare(blobs("domain"), out=tmp_path, **settings)
    assert not list(tmp_path.iterdir())


def test_rows_from_another_distribution_are_told_by_their_entropy(tmp_path):
    stream = bcl.data.permuted_digits(2)
    ood, model = torch.rand(50, 8, 8), bcl.Network(hidden=())
    options = {"model": model, "seeds": 1, "progress": False, "out": tmp_path}
    results = bcl.compare(stream, ["laplace"], ood=ood, **options)
    learner = bcl.Learner(model.build(stream), bcl.Laplace())
    for task in stream:
        learner.update(task.x, task.y)
    areas = []
    for task in stream:
        x = torch.cat([task.test_x, ood.flatten(1)[:, task.test.permutation]])
        is_outside = torch.arange(len(x)) >= len(task.test_x)
        areas.append(roc_auc_score(is_outside, learner.predict(x).entropy))
    assert results.summary().auroc["laplace"] == pytest.approx(sum(areas) / 2, abs=1e-3)
    assert "OOD AUROC" in (tmp_path / "report.html").read_text()
    with pytest.raises(bcl.InputError, match="data"):
        bcl.compare(stream, ["laplace"], ood=ood + 1, **options)
    with pytest.raises(bcl.InputError, match="each row of ood"):
        bcl.compare(stream, ["laplace"], ood=ood[:, 1:])
