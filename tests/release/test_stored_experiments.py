"""The comparisons and audits that releases stored open whole."""

import json
import shutil
from unittest.mock import Mock

import pandas as pd
import pytest
from release.folders import cases as folders
from release.format_1 import cases
from release.test_stored_files import EXPECTED, READ, STORED, assert_holds
from toy_runs import skip_reports

import bayes_cl as bcl

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")


def assert_table_holds(found, path, tolerance):
    assert_holds(found.to_dict("list"), pd.read_csv(path).to_dict("list"), tolerance)


def copy(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / name)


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
    assert all(run.finished for run in results.runs)
    assert results.runs[0] == bcl.Results.load(STORED / "interrupted").runs[0]
    # A run whose checkpoint is refused begins again in silence, and only its times show that.
    times = [step.seconds for step in results.runs[1].steps]
    assert times[:2] == [step.seconds for step in before.steps]
    assert (folder / "report.html").stat().st_size > 0


def test_an_audit_of_the_first_release_may_be_made_again_in_its_folder(tmp_path):
    folder = copy("audit", tmp_path)
    cases.audit(folder)
    for name in ("audit.csv", "references.csv"):
        assert pd.read_csv(folder / name).columns.equals(
            pd.read_csv(STORED / "audit" / name).columns
        )
    stored = json.loads((STORED / "audit/audit.json").read_bytes())
    written = json.loads((folder / "audit.json").read_bytes())
    assert written["settings"] == stored["settings"]
    assert written["findings"].keys() == stored["findings"].keys()


@pytest.fixture(params=["format_1", "format_2"])
def stored(request, tmp_path, monkeypatch):
    skip_reports(monkeypatch)
    monkeypatch.setattr("bayes_cl.experiments.audits.audit_page", Mock())
    return shutil.copytree(STORED.with_name("folders") / request.param, tmp_path / "stored")


def test_a_stopped_comparison_of_a_program_goes_on_only_under_that_program(stored):
    folder = stored / "stopped-comparison"
    before = bcl.Results.load(folder)
    assert before.config == json.loads((folder / "experiment.json").read_bytes())["config"]
    with pytest.raises(bcl.InputError, match="another model"):
        folders.compare(folder, offset=0.1)
    [run] = folders.compare(folder).runs
    assert run.finished and run.steps[:2] == before.runs[0].steps


def test_an_audits_folder_takes_only_that_audit(stored):
    with pytest.raises(bcl.InputError, match="give --schemes laplace vcl:epochs=2 --seed 0 "):
        folders.audit(stored / "audit", ["laplace"], seed=1)
    with pytest.raises(bcl.InputError, match="different experiment"):
        folders.audit(stored / "stopped-audit", seed=1)
    resumed = folders.audit(stored / "stopped-audit")
    assert not list(stored.glob("*/unfinished*"))
    again = folders.audit(stored / "audit")
    pd.testing.assert_frame_equal(resumed.table(), again.table(), atol=1e-3)
