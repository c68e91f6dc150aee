import shutil

import pandas as pd
import pytest
from toy_runs import line_table, own_file, skip_reports, updates

import bayes_cl as bcl
from bayes_cl.cli import main

HEAD = """
seeds = 2
coresets = ["none", "random:3"]
[data]
source = "line.csv"
target = "y"
task_column = "site"
[model]
hidden = [4]
"""
GRID = '[schemes."mine.py:Watched"]\nlr = [1e-6, 0.1]\n'


def write(folder, text):
    line_table(folder / "line.csv")
    own_file(folder)
    (path := folder / "sweep.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_the_best_of_each_group_is_tested_and_the_command_resumes(tmp_path, capsys, monkeypatch):
    skip_reports(monkeypatch)
    words = [
        "sweep",
        str(write(tmp_path, HEAD + GRID)),
        "--out",
        str(out := tmp_path / "out"),
        "--workers",
        "1",
    ]
    assert main(words) == 0
    assert "validation rows" in (printed := capsys.readouterr().out) and "test rows" in printed
    selection = pd.read_csv(out / "selection.csv")
    best = ["mine.py:Watched:lr=0.1", "mine.py:Watched:lr=0.1+random:3"]
    assert (
        selection.query("chosen")["scheme"].tolist()
        == bcl.Results.load(out / "test").schemes
        == best
    )
    assert len(bcl.Results.load(out / "validation").finished()) == 2 * 2 * 2
    done = updates(tmp_path)
    assert main(words) == 0
    assert updates(tmp_path) == done


def test_a_sweep_may_search_on_fewer_seeds_and_score_at_the_end_alone(tmp_path):
    cheaper = 'validation_seeds = 1\nevaluate = "last"'
    path = write(tmp_path, cheaper + HEAD.replace(', "random:3"', "") + GRID)
    found = bcl.sweep(path, progress=False)
    assert [run.seed for run in found.validation.runs] == [0, 0]
    assert [run.seed for run in found.test.runs] == [0, 1]
    assert found.test.config["evaluate"] == "last"


def test_an_own_scheme_may_have_a_setting_with_the_name_of_a_top_level_key(tmp_path):
    path = write(tmp_path, HEAD + '[schemes."own.py:make"]\nevaluate = [1e-6, 0.1]\n')
    (tmp_path / "own.py").write_text(
        "import bayes_cl\ndef make(evaluate):\n    return bayes_cl.EWC(epochs=3, lr=evaluate)\n"
    )
    assert bcl.sweep(path, progress=False).test.schemes[0] == "own.py:make:evaluate=0.1"


def test_the_data_folder_is_relative_to_where_the_command_runs(tmp_path, monkeypatch):
    skip_reports(monkeypatch)
    for folder in ("plans", "data"):
        (tmp_path / folder).mkdir()
    write(tmp_path / "plans", HEAD.replace(', "random:3"', "") + GRID)
    shutil.move(tmp_path / "plans" / "line.csv", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    assert main(["sweep", "plans/sweep.toml", "--workers", "1"]) != 0
    assert main(["sweep", "plans/sweep.toml", "--workers", "1", "--data-dir", "data"]) == 0


def test_the_test_rows_have_no_say_in_the_choice(tmp_path):
    path = write(
        tmp_path, HEAD.replace("seeds = 2", "seeds = 1").replace(', "random:3"', "") + GRID
    )
    before = bcl.sweep(path, progress=False)
    table = pd.read_csv(tmp_path / "line.csv")
    for task in bcl.data.table(table, "y", "site"):
        # there, the fit that learns least is best.
        table.loc[task.test.rows.numpy(), "y"] = 1000 - table["y"]
    table.to_csv(tmp_path / "line.csv", index=False)
    after = bcl.sweep(path, progress=False)
    assert after.selection.equals(before.selection)
    assert after.test.summary()["rmse"].item() > before.test.summary()["rmse"].item()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEAD, "schemes is missing"),
        ("seed = 2" + HEAD + GRID, "unknown key 'seed'; did you mean seeds"),
        (HEAD.replace("target", "traget") + GRID, "did you mean target"),
        (HEAD + "orders = 2\n" + GRID, "orders belongs at the top"),
        (HEAD + GRID + "orders = 2", "orders belongs at the top"),
        (HEAD.replace("[4]", '"4"') + GRID, "model.hidden: input should be a valid list"),
        (HEAD.replace('"site"', '""') + GRID, "data.task_column: string should have at least 1"),
        ('schemes = ["vcl"]' + HEAD, r"such as \[schemes.vcl\]"),
        (HEAD + "[schemes.vcl]\nepochs = []", "0 combinations"),
        (HEAD + "[schemes.vcl]\nepoch = [1, 2]", "did you mean epochs"),
        (HEAD + "[schemes.vcl]\ncovariance = full", "not valid TOML.*line 11"),
        ('select = "accuracy"' + HEAD + GRID, "rmse, nll for regression"),
        ((HEAD + GRID).encode("utf-16"), "not UTF-8"),
        (
            b"\xef\xbb\xbf" + HEAD.replace("\n", "\r\n").encode() + b"[schemes.vlc]",
            "did you mean vcl",
        ),
    ],
)
def test_a_mistake_in_the_file_is_named_before_any_training(text, cause, tmp_path):
    with pytest.raises(bcl.InputError, match=cause):
        bcl.sweep(write(tmp_path, text), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_sweep_does_not_go_on_under_another_prior(tmp_path, monkeypatch):
    skip_reports(monkeypatch)
    out = tmp_path / "out"
    bcl.sweep(write(tmp_path, HEAD + "prior_scale = 0.5\n" + GRID), out=out, progress=False)
    shutil.rmtree(out / "test")
    with pytest.raises(bcl.InputError, match=r"give --prior-scale 0\.5 "):
        bcl.sweep(write(tmp_path, HEAD + GRID), out=out, progress=False)
    assert not (out / "test").exists()
