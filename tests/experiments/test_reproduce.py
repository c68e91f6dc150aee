from dataclasses import replace

import pytest
import torch

import bayes_cl as bcl
from bayes_cl.cli import main
from bayes_cl.experiments.comparison import Comparison
from bayes_cl.experiments.presets import PRESETS, Claim, Preset


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_is_a_valid_comparison_and_its_claims_have_rows(name, monkeypatch):
    images = torch.rand(40, 784), torch.arange(40) % 10
    monkeypatch.setattr("bayes_cl.data.images._load", lambda *place: (images, images))
    preset = PRESETS[name]
    assert set(preset.published) <= set(
        Comparison(preset.stream(None), preset.arms, preset.model).arms
    )


def test_the_command_prints_ours_beside_the_published_and_resumes(tmp_path, monkeypatch, capsys):
    claims = {"owm": (Claim(91.5, "one paper"), Claim(92, "another", checked=True))}
    arms = {"owm": bcl.OWM(), "never run": bcl.SMC()}
    preset = Preset(
        "Digits.", lambda folder: bcl.data.split_digits("class"), bcl.Network(()), arms, claims
    )
    monkeypatch.setitem(PRESETS, "digits", preset)
    command = [
        "reproduce",
        "digits",
        "--only",
        "owm",
        "--seeds",
        "2",
        "--workers",
        "1",
        "--out",
        str(tmp_path),
    ]
    assert main(command) == 0
    printed, accuracy = (
        capsys.readouterr().out,
        bcl.Results.load(tmp_path).summary().loc["owm", "accuracy"],
    )
    for part in (
        f"{100 * accuracy:.2f} ±",
        "91.5* (one paper); 92 (another)",
        "not checked",
        "torch ",
    ):
        assert part in printed

    monkeypatch.setattr(bcl.Learner, "update", None)  # nothing is left to learn
    assert main(command) == 0
    assert capsys.readouterr().out == printed
    monkeypatch.setitem(PRESETS, "digits", replace(preset, arms={"owm": bcl.OWM(alpha=2.0)}))
    assert main(command) == 1


def test_names_are_listed_and_near_ones_suggested(capsys):
    assert main(["reproduce"]) == 0
    assert set(PRESETS) <= set(capsys.readouterr().out.splitlines())
    assert main(["reproduce", "split-minst"]) == 1
    assert "did you mean split-mnist" in capsys.readouterr().err
