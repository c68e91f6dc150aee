"""The comparisons and audits that releases stored open whole."""

import json
import shutil

import pandas as pd
import pytest
from release.format_1 import cases
from release.test_stored_files import EXPECTED, READ, REFITTED, STORED, assert_holds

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
