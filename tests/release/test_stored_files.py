"""What release 0.1.0 stored still opens, whole, and can be gone on with."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from known import moments
from release.checkpoint_2 import cases as later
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


LATER = Path(__file__).with_name("checkpoint_2")


@pytest.mark.parametrize("name", later.CHECKPOINTS)
def test_format_2_opens_whole_and_goes_on_as_a_new_run_would(name, tmp_path):
    case = later.CHECKPOINTS[name]
    expected = json.loads((LATER / "expected.json").read_text())[name]
    learner = bcl.Learner.load(LATER / f"{name}.safetensors", case.model())
    assert (learner.scheme, learner.coreset) == (case.scheme, case.coreset)
    assert_holds(later.held(learner), expected, READ)
    learner.save(tmp_path / "again")
    learner = bcl.Learner.load(tmp_path / "again", learner.model)
    assert_holds(later.held(learner), expected, READ)

    info = case.learn(learner, case.updates)
    if name in ("default-prior", "points"):  # short descents, which end where their noise says
        return
    if name == "scaled-mixture":
        with pytest.warns(bcl.InferenceWarning, match="learn the stream again"):
            bcl.Learner.load(LATER / f"{name}.safetensors", case.model())
        return
    afresh = case.learner()
    for index in range(case.updates + 1):
        usual = case.learn(afresh, index)
    assert info.stored == usual.stored or name.startswith("weighted")
    if name == "joint":
        torch.testing.assert_close(learner.posterior.mean, afresh.posterior.mean)
        return
    # Four standard errors of a difference between two samples, each with an ESS of 100.
    tolerance = 0.57 if isinstance(learner.posterior, bcl.posteriors.Particles) else 1e-3
    (mean, covariance), (right, spread) = moments(learner.posterior), moments(afresh.posterior)
    sd = spread.diagonal().sqrt()
    assert ((mean - right).abs() / sd).max() < tolerance
    assert (covariance.diagonal().sqrt() / sd).log().abs().max() < tolerance / 2**0.5
    if info.check:
        assert info.check.inherited == pytest.approx(usual.check.inherited, abs=1e-3)
