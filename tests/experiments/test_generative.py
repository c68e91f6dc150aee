"""The generative experiment, offline: the presets' own VAE, made small, on the small digits."""

from dataclasses import replace
from functools import partial

import pandas as pd

import bayes_cl as bcl
from bayes_cl.cli import main
from bayes_cl.data import images
from bayes_cl.data.generative import one_class_each
from bayes_cl.experiments.presets import PRESETS
from bayes_cl.experiments.presets.vae import continual_vae


def test_vcl_keeps_the_digits_that_fine_tuning_loses(tmp_path, monkeypatch, capsys):
    preset = PRESETS["generative-mnist"]
    quick = {"epochs": 60, "batch_size": 256, "lr": 0.01}
    small = replace(
        preset,
        stream=lambda folder: one_class_each(*images.digits(), name="digits")[:2],
        model=partial(continual_vae, hidden=48, latents=2),
        arms={
            "vcl": replace(preset.arms["vcl"], **quick, scale_lr=0.15),  # few rows: a wider prior
            "finetune": replace(preset.arms["finetune"], **quick),
        },
    )
    monkeypatch.setitem(PRESETS, "generative-digits", small)
    main(
        ["reproduce", "generative-digits", "--seeds", "1", "--workers", "1", "--out", str(tmp_path)]
    )
    assert "when learnt" in capsys.readouterr().out

    results = bcl.Results.load(tmp_path)
    summary = results.summary()
    lost = summary["when_learnt"] - summary["log_likelihood"]
    assert lost["vcl"] < 2 < 5 < lost["finetune"]
    first = {run.scheme: run.steps[-1].scores[0]["recognised"] for run in results.runs}
    assert first["vcl"] > 0.4 + first["finetune"]
    frame = pd.read_csv(tmp_path / "results.csv").query("metric == 'log_likelihood'")
    assert len(frame) == 2 * 3 and frame["value"].between(-80, -15).all()
    report = (tmp_path / "report.html").read_text()
    assert all(title in report for title in ("Samples", "log-likelihood by task", "verdict"))
