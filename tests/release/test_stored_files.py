"""What release 0.1.0 stored still opens, whole, and can be gone on with."""

import json
import shutil
from pathlib import Path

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
    learner.save(path)
    again = bcl.Learner.load(path, learner.model)
    assert len(again.history) == 3
    assert_holds(cases.plain(again.carried.mean), cases.plain(learner.carried.mean), READ)
