"""A program with named data and groups that arrive, through the export, the audit and `compare`."""

import arviz
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import bayes_cl as bcl
from bayes_cl.cli import main
from bayes_cl.experiments.inputs.program_tables import table_streams

SOURCE = """
import pyro, pyro.distributions as dist

def levels(N, group, groups, dose, noise, response=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    with pyro.plate("clinics", groups):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
    effect = pyro.deterministic("effect", mu + z)
    with pyro.plate("patients", N):
        mean = pyro.deterministic("expected", effect[group] + dose)
        pyro.sample("obs", dist.Normal(mean, noise), obs=response)
"""
exec(SOURCE, NAMES := {"__name__": __name__})
MODEL = bcl.from_pyro(NAMES["levels"])
RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame({"group": np.repeat([0, 1, 2, 1, 3, 0], 6), "dose": RANDOM.normal(size=36)})
TABLE["response"] = RANDOM.normal(TABLE.group + TABLE.dose, 0.5)
BATCHES = [
    {name: TABLE[name][rows].to_numpy() for name in TABLE}
    | {"N": 12, "groups": groups, "noise": 0.5}
    for rows, groups in [(slice(0, 12), 2), (slice(12, 24), 3), (slice(24, 36), 4)]
]


def learners(scheme):
    learner = bcl.Learner(MODEL, scheme)
    return [learner.update(batch) and learner.snapshot() for batch in BATCHES]


def test_the_export_has_the_models_own_names_and_its_deterministic_sites():
    data = learners(bcl.Laplace())[-1].to_arviz(
        BATCHES, draws=400, log_likelihood=True, pareto_k=True
    )
    posterior = data["posterior"]
    assert posterior["effect"].dims == posterior["z"].dims == ("chain", "draw", "clinics")
    np.testing.assert_allclose(posterior["effect"], posterior["mu"] + posterior["z"])
    expected = posterior["effect"].values[..., TABLE.group] + TABLE.dose.values
    np.testing.assert_allclose(posterior["expected"], expected)
    assert data["posterior_predictive"]["obs"].dims == ("chain", "draw", "patients")
    np.testing.assert_array_equal(data["observed_data"]["obs"], TABLE.response)
    np.testing.assert_array_equal(data["constant_data"]["dose"], TABLE.dose)
    terms = dist.Normal(torch.tensor(expected), 0.5).log_prob(torch.tensor(TABLE.response.values))
    np.testing.assert_allclose(data["log_likelihood"]["obs"], terms)
    assert len(arviz.summary(data, var_names="effect")) == 4


def test_a_history_shows_a_group_under_its_prior_until_it_arrives():
    z = bcl.to_arviz(learners(bcl.Laplace()), draws=2000)["posterior"]["z"]
    spread = z.sel(clinics=3).std(("chain", "draw")).values
    assert spread[:2] == pytest.approx(1, abs=4 * (1 / 4000) ** 0.5)
    assert spread[2] < 0.6


def test_the_export_names_columns_and_has_no_prior_that_cannot_be_drawn():
    def program(features, y=None):
        w = pyro.sample("w", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        pyro.sample("log_y", dist.Normal(features @ w, 1.0), obs=y.log())

    learner = bcl.Learner(bcl.from_pyro(program), bcl.Laplace())
    learner.update(features=TABLE[["group", "dose"]], y=np.exp(TABLE.response))
    data = learner.to_arviz(features=TABLE[["dose", "group"]], y=np.exp(TABLE.response), draws=10)
    np.testing.assert_allclose(
        data["constant_data"]["features"].sel(features_dim_0="dose"), TABLE.dose
    )
    np.testing.assert_allclose(data["observed_data"]["log_y"], TABLE.response)
    assert "prior" not in data


def test_the_audit_finds_an_exact_scheme_exact_as_groups_arrive_in_any_order():
    frame = bcl.audit(MODEL, ["laplace", "finetune"], BATCHES).frame
    errors = frame[frame.metric.isin(["mean_error", "distance"])]
    exact = errors[errors.scheme == "laplace"]
    assert {"total", "step", "inherited", "order"} <= set(exact.source)
    assert exact[exact.after_task == 2].value.abs().max() < 1e-6
    assert "effect[3]" in set(exact.subject)
    assert errors[errors.scheme == "finetune"].value.abs().max() > 1


def test_a_comparison_takes_named_batches_in_any_order():
    results = bcl.compare(
        BATCHES, ["laplace", "finetune"], model=MODEL, seeds=1, orders=[[0, 1, 2], [2, 0, 1]]
    )
    last = results.frame.query("scheme == 'laplace' and metric == 'rmse' and after_task == 2")
    by_order = last.groupby("order").value.apply(sorted)
    assert by_order[0] == pytest.approx(by_order[1])  # an exact scheme does not mind the order
    rmse = results.summary().rmse
    assert rmse["laplace"] < rmse["finetune"]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.py").write_text(SOURCE)
    TABLE.assign(remark="text").to_csv("trial.csv", index=False)
    return ["trial.csv", "--model", "models.py:levels", "--tasks", "3", "--schemes", "laplace"]


def run(*arguments):
    return main(arguments)


def test_the_commands_take_a_table_by_its_columns_names(files, capsys):
    assert not run("audit", *files, "--constant", "noise=0.5", "--out", "audit")
    said = capsys.readouterr().err
    assert "groups is the largest group so far, plus 1" in said
    assert "N is the number of rows" in said
    found = pd.read_csv("audit/audit.csv").query("source == 'model' and metric == 'log_evidence'")
    evidence = np.cumsum([info.evidence for info in learners(bcl.Laplace())[-1].history])
    assert found.value.to_numpy() == pytest.approx(evidence, rel=1e-5)
    assert not run("compare", *files, "--constant", "noise=0.5", "--seeds", "1", "--out", "runs")
    assert bcl.Results.load("runs").summary().rmse["laplace"] < 0.8


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (["Oslo", "Lima", "São Paulo", "Graz"], []),
        ([27003, 27001, 5, 0], ["--categorical", "group"]),
    ],
)
def test_the_command_takes_labels(labels, options, files, capsys):
    table = TABLE.assign(group=np.array(labels)[TABLE.group])
    table.to_csv("trial.csv", index=False)
    options = [*files, *options, "--constant", "noise=0.5", "--orders", "1"]
    assert not run("audit", *options, "--out", "audit")
    assert "groups is the number of labels of group so far" in capsys.readouterr().err
    found = pd.read_csv("audit/audit.csv")
    assert f"effect[{labels[2]}]" in set(found.subject)
    evidence = sum(info.evidence for info in learners(bcl.Laplace())[-1].history)
    found = found.query("source == 'model' and metric == 'log_evidence'")
    assert found.value.iloc[-1] == pytest.approx(evidence, rel=1e-5)

    table.assign(group=table.group.astype(str).mask(table.index == 3)).to_csv(
        "trial.csv", index=False
    )
    assert run("compare", *options)
    assert "row 5, column 'group': '' is a missing label" in capsys.readouterr().err


def test_a_table_is_cut_by_the_years_of_its_dates():
    dates = ["31/12/2021", "1/1/2020", *["1/1/2021"] * 2, *["13/1/2022"] * 3, "31/12/2023"]
    table = pd.DataFrame({"date": dates, "store": [*"abababcc"], "y": np.arange(8.0)})

    def sales(store, n, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 1.0).expand([n]).to_event(1))
        pyro.sample("obs", dist.Normal(level[store], 1.0), obs=y)

    def tasks(**options):
        [stream] = table_streams([bcl.from_pyro(sales)], table, {}, "date:year", **options)
        return {task.name: task.batch.y.tolist() for task in stream}

    assert tasks(test_fraction=0) == {
        "2020": [1],
        "2021": [0, 2, 3],
        "2022": [4, 5, 6],
        "2023": [7],
    }
    assert tasks() == {"2020 to 2021": [1, 0, 2, 3], "2022 to 2023": [4, 5, 6, 7]}


def test_the_command_names_an_argument_that_it_cannot_find(files, capsys):
    assert run("audit", *files)
    assert "noise" in (said := capsys.readouterr().err) and "--constant" in said
