"""What release 0.1.0 stored still opens, whole, and can be gone on with."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from release.format_1 import cases

import bayes_cl as bcl

STORED = Path(__file__).with_name("format_1")
EXPECTED = json.loads((STORED / "expected.json").read_text())
READ = 1e-5  # the tolerance for what is only read
REFITTED = 2e-3  # and for what is fitted again, which another processor rounds differently

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")


def assert_holds(found, expected, tolerance, place=""):
    """All of `expected` is in `found`, to whose dicts a later release may have added keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= found.keys(), place
        for key, value in expected.items():
            assert_holds(found[key], value, tolerance, f"{place}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for index, value in enumerate(expected):
            assert_holds(found[index], value, tolerance, f"{place}/{index}")
    elif isinstance(expected, float):
        close = pytest.approx(expected, rel=tolerance, abs=tolerance / 100, nan_ok=True)
        assert found == close, place
    else:
        assert found == expected, place


def assert_table_holds(found, path, tolerance):
    assert_holds(found.to_dict("list"), pd.read_csv(path).to_dict("list"), tolerance)


def copy(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / name)


@pytest.mark.parametrize("name", cases.CHECKPOINTS)
def test_a_checkpoint_opens_whole_and_goes_on(name, tmp_path):
    case = cases.CHECKPOINTS[name]
    expected = EXPECTED[name]
    x = case.task(2)[0]
    path = shutil.copy(STORED / f"{name}.safetensors", tmp_path)

    learner = bcl.Learner.load(path, case.model())
    assert learner.scheme == case.scheme
    assert learner.coreset == case.coreset
    assert_holds(cases.records(learner), expected["records"], READ)
    found = cases.beliefs(learner, x)
    assert_holds(found, expected["saved"], REFITTED)
    for moment in ("mean", "variance"):
        assert found[moment].keys() == expected["saved"][moment].keys()
        assert_holds(found[moment], expected["saved"][moment], READ)

    learner.update(*case.task(2))
    assert_holds(cases.beliefs(learner, x), expected["next"], REFITTED)

    learner.save(path)
    again = bcl.Learner.load(path, learner.model)
    assert len(again.history) == 3
    assert_holds(cases.plain(again.carried.mean), expected["next"]["mean"], REFITTED)


@pytest.mark.parametrize("name", ["finished", "interrupted"])
def test_a_comparison_opens_whole(name, tmp_path):
    results = bcl.Results.load(copy(name, tmp_path))
    header = json.loads((STORED / name / "experiment.json").read_bytes())
    assert_holds(cases.figures(results), EXPECTED[name], READ)
    assert_holds(results.config, header["config"], READ)
    assert results.versions == header["versions"]
    for run, path in zip(results.runs, sorted(STORED.glob(f"{name}/runs/*.json")), strict=True):
        steps = json.loads(path.read_bytes())["steps"]
        for step, stored in zip(run.steps, steps, strict=True):
            assert_holds({key: getattr(step, key) for key in stored}, stored, READ)


def test_a_finished_comparison_is_not_run_again(tmp_path):
    folder = copy("finished", tmp_path)
    results = cases.compare(folder)
    assert_holds(cases.figures(results), EXPECTED["finished"], READ)
    for name in ("results.csv", "summary.csv"):  # the summary has the times
        assert_table_holds(pd.read_csv(folder / name), STORED / "finished" / name, READ)


def test_an_interrupted_comparison_resumes_from_its_checkpoint(tmp_path):
    folder = copy("interrupted", tmp_path)
    before = bcl.Results.load(folder).runs[1]
    results = cases.compare(folder)
    assert_holds(cases.figures(results), EXPECTED["finished"], REFITTED)
    # A run whose checkpoint is refused begins again in silence, and only its times show that.
    times = [step.seconds for step in results.runs[1].steps]
    assert times[:2] == [step.seconds for step in before.steps]
    assert (folder / "report.html").stat().st_size > 0


def test_an_audit_knows_its_folder_and_repeats_its_figures(tmp_path):
    folder = copy("audit", tmp_path)
    result = cases.audit(folder)
    assert_holds(result.table().to_dict("list"), EXPECTED["audit"], REFITTED)
    for name in ("audit.csv", "references.csv"):
        assert_table_holds(pd.read_csv(folder / name), STORED / "audit" / name, REFITTED)
    stored = json.loads((STORED / "audit/audit.json").read_bytes())
    written = json.loads((folder / "audit.json").read_bytes())
    assert_holds(written["settings"], stored["settings"], READ)
    assert written["findings"].keys() == stored["findings"].keys()
