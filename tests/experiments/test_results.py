import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import bayes_cl as bcl
from bayes_cl.experiments.storage.spreadsheets import write_csv

FORMAT_1 = Path(__file__).parent / "format_1"


def test_results_of_format_1_still_load_and_summarise_as_their_csv_does():
    results, rows = bcl.Results.load(FORMAT_1), pd.read_csv(FORMAT_1 / "results.csv")
    pd.testing.assert_frame_equal(results.frame, rows)
    accuracy = rows.query("metric == 'accuracy'").pivot(
        index="seed", columns=["after_task", "task"], values="value"
    )
    final, summary = accuracy[1].mean(axis=1), results.summary().loc["finetune"]
    assert summary["accuracy"] == pytest.approx(final.mean())
    assert summary["accuracy_se"] == pytest.approx(abs(final[0] - final[1]) / 2)
    assert summary["forgetting"] == pytest.approx((accuracy[0, 0] - accuracy[1, 0]).mean())
    bins = results.reliability()
    assert (bins["rows"] * bins["observed"]).sum() / bins["rows"].sum() == pytest.approx(
        final.mean()
    )


def test_folders_that_cannot_be_read_say_why(tmp_path):
    with pytest.raises(bcl.InputError, match="holds no results"):
        bcl.Results.load(tmp_path)
    folder = shutil.copytree(FORMAT_1, tmp_path / "copy")
    next(folder.glob("runs/*")).write_text("{")
    with pytest.raises(bcl.InputError, match="is damaged; delete it"):
        bcl.Results.load(folder)
    (folder / "experiment.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(bcl.InputError, match="upgrade"):
        bcl.Results.load(folder)


def test_users_text_never_becomes_a_formula(tmp_path):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", " \t=1"]
    write_csv(pd.DataFrame({"=name": [*texts, "a=b"], "value": -1.5}), tmp_path / "table.csv")
    written = pd.read_csv(tmp_path / "table.csv")
    assert written["'=name"].tolist() == [*(f"'{text}" for text in texts), "a=b"]
    assert set(written["value"]) == {-1.5}


def test_a_latex_table_has_each_row_and_keeps_users_text_as_text():
    results = bcl.Results.load(Path(__file__).parents[1] / "release/format_1/finished")
    results.config["data"]["name"] = r"50% of \input{x}_1"
    text = results.to_latex()
    assert r"50\% of \textbackslash input\{x\}\_1" in text and r"accuracy \%" in text
    for scheme, accuracy in results.summary()["accuracy"].items():
        assert f"\n{scheme} & {100 * accuracy:.1f} & " in text
    assert text.isascii()
