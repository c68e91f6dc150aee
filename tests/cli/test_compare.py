import json
import subprocess
import sys

import pandas as pd
import pytest
from toy_runs import line_table, own_file

from bayes_cl.cli import main


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line_table(tmp_path / "line.csv")


def test_help_loads_no_heavy_library():
    program = (
        "import sys; from bayes_cl.cli import main; main(['--help']); main(['compare', '--help']);"
        "print({'torch', 'jax', 'pandas', 'numpy', 'matplotlib'} & set(sys.modules))"
    )
    printed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert "--schemes" in printed and printed.endswith("set()\n")


def test_it_prints_a_table_and_writes_results_with_their_configuration(tmp_path, capsys):
    line = (
        "compare --schemes joint:epochs=2 laplace:epochs=2 --seeds 2 --tasks "
        "2 --hidden 5 4 --workers 1"
    )
    assert main(line.split()) == 0
    printed = capsys.readouterr().out
    for words in (
        "task-incremental",
        "joint:epochs=2 (keeps all data)",
        "±",
        "ECE",
        "forgetting",
        "moderated",
    ):
        assert words in printed
    (out,) = tmp_path.glob("results/split-digits-*")
    assert len(pd.read_csv(out / "results.csv")) == 2 * 2 * 3 * 3
    assert "keeps all data" in (out / "report.html").read_text()
    header = json.loads((out / "experiment.json").read_text())
    arm = header["config"]["arms"]["laplace:epochs=2"]
    assert (arm["scheme"]["curvature_weight"], arm["model"]["hidden"]) == (1, [5, 4])
    assert header["command"] == f"bayes-cl {line}" and "pyro-ppl" in header["versions"]


def test_a_failed_run_fails_the_command_after_the_others_have_finished(tmp_path, capsys):
    own_file(tmp_path)
    line = (
        "compare line.csv --target y --tasks 2 --schemes mine.py:Broken laplace "
        "--hidden 0 --seeds 1 --workers 1"
    )
    assert main([*line.split(), "--out", "out"]) == 1
    printed = capsys.readouterr()
    assert "RMSE" in printed.out and "ZeroDivisionError" in printed.out
    assert "regression" in printed.err.lower() and "error: 1 of 2 runs failed" in printed.err
    assert set(pd.read_csv("out/results.csv")["scheme"]) == {"laplace"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("compare split-mnsit", "did you mean split-mnist"),
        ("compare --schemes vcl laplas", "did you mean laplace"),
        ("compare --scheme vcl", "--schemes"),
        ("compare --seeds 0", "--seeds"),
        ("compare --scenario klass", "did you mean class"),
        ("compare --prior-scale wide", "--prior-scale"),
        ("compare --target y", "for tables"),
        ("compare --model absent.py:net", "no file absent.py"),
        ("compare --model absent.py:net --hidden 3", "cannot go with --model"),
        ("compare --out line.csv", "is a file"),
        ("compare --out line.csv/inside", "line.csv"),
        ("compare line.csv", "--target"),
        ("compare line.csv --target y --task-column sight", "did you mean site"),
        ("compare absent.csv --target y --tasks 2", "absent.csv"),
        ("sweep absent.toml", "no file absent.toml"),
    ],
)
def test_a_mistake_ends_with_one_line(line, cause, capsys):
    assert main(line.split()) != 0
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("error: ") and cause in message
