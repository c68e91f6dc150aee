import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayes_cl as bcl
from bayes_cl.cli import main
from bayes_cl.experiments import problems
from bayes_cl.experiments.audits import USUAL_SCHEMES, AuditPlan
from bayes_cl.posteriors import Gaussian
from bayes_cl.task import Task

FORMAT_1 = Path(__file__).with_name("audit_format_1")
LINEAR = ["audit", "linear", "--schemes", "laplace:covariance=diagonal", "--orders", "1", "--out"]
OWN_MODEL = """
import pyro, pyro.distributions as dist

def line(x, y=None):
    slope = pyro.sample("<b>slope", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(slope * x[:, 0], 1.0), obs=y)
"""


def test_a_built_in_problem_still_gives_its_stored_results(tmp_path, capsys):
    out = tmp_path / "out"
    assert main([*LINEAR, str(out)]) == 0
    printed = capsys.readouterr().out.splitlines()
    [verdict] = [line for line in printed if "too small" in line]
    assert verdict.startswith("laplace") and verdict.endswith("the mean-field family.")
    assert len(printed) < 12
    for name in ("audit.csv", "references.csv"):
        stored, new = (pd.read_csv(folder / name) for folder in (FORMAT_1, out))
        assert list(new.columns) == list(stored.columns)
    stored, new = (
        pd.read_csv(folder / "audit.csv").query("metric == 'sd_ratio'")
        for folder in (FORMAT_1, out)
    )
    assert new.value.tolist()[: len(stored)] == pytest.approx(stored.value.tolist())
    assert json.loads((out / "audit.json").read_text())["format"] == 2
    assert (out / "report.html").read_text().count("<img") == 4


def test_the_folder_of_another_audit_is_not_written_over(tmp_path, capsys):
    out = shutil.copytree(FORMAT_1, tmp_path / "out")
    assert main([*LINEAR, str(out), "--seed", "1"]) == 1
    assert "to go on with it, give --seed 0 " in capsys.readouterr().err
    assert (out / "audit.csv").read_text() == (FORMAT_1 / "audit.csv").read_text()


def test_the_usual_schemes_include_the_refits_unless_the_model_is_a_network():
    def plan(name, schemes=None):
        problem = problems.load(name)
        return AuditPlan(
            problem.model, schemes, problem.tasks, None, problem.predictions_only, 1, 4, None, 0
        )

    assert list(plan("linear").arms) == [*USUAL_SCHEMES, "nuts", "nuts+weighted"]
    assert list(plan("network").arms) == list(USUAL_SCHEMES)


def test_a_table_and_an_own_model(tmp_path):
    x = np.random.default_rng(0).normal(size=24)
    pd.DataFrame({"dose": x, "response": x + np.sin(9 * x)}).to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "own.py").write_text(OWN_MODEL)
    table = [
        str(tmp_path / "t.csv"),
        "--target",
        "response",
        "--tasks",
        "2",
        "--model",
        f"{tmp_path / 'own.py'}:line",
    ]
    for _ in range(2):  # the same audit may be made again in its folder
        assert main(["audit", *table, "--schemes", "laplace", "--out", str(tmp_path / "out")]) == 0
    errors = pd.read_csv(tmp_path / "out" / "audit.csv").query("metric == 'mean_error'")
    assert set(errors.subject) == {"<b>slope"}
    assert (errors.value.abs() < errors.noise_floor).all()
    assert "<b>slope" not in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [(["bimodl"], "did you mean bimodal"), (["linear", "--target", "y"], "does not apply")],
)
def test_mistakes_end_in_one_line(words, message, capsys):
    assert main(["audit", *words]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["logistic", "hierarchical", "bimodal", "network", "three classes"]
)
def test_each_problem_is_a_model_of_its_data_with_no_closed_form(name):
    frame = pd.DataFrame({"size": np.sin(np.arange(30)), "kind": list("abc") * 10})
    problem = (
        problems.load(name)
        if name in problems.PROBLEMS
        else problems.regression(bcl.data.table(frame, "kind", tasks=2))
    )
    task = problem.model.prepare(Task(problem.tasks[-1].x, problem.tasks[-1].y))
    assert not bcl.Target(problem.model, Gaussian(), [task]).is_gaussian()
