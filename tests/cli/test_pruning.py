import pandas as pd
import pytest

from bayes_cl.cli import main


def test_vcl_prunes_units_that_nothing_needs(tmp_path, capsys):
    command = [
        "pruning",
        "--tasks",
        "2",
        "--hidden",
        "20",
        "--epochs",
        "300",
        "--out",
        str(tmp_path),
    ]
    assert main(command) == 0
    active = pd.read_csv(tmp_path / "units.csv").query("after_task == 1")["active"].sum()
    assert 0 < active < 15 and f"{active} of 20" in capsys.readouterr().out
    removal = pd.read_csv(tmp_path / "removal.csv").mean()
    assert removal["accuracy_pruned"] > max(0.95, removal["accuracy"] - 0.02)
    report = (tmp_path / "report.html").read_text("utf-8")
    assert "bayes-cl pruning --tasks 2" in report and report.count("<img") == 6

    assert main(command) == 1
    assert (
        "already holds" in capsys.readouterr().err
        and (tmp_path / "report.html").read_text("utf-8") == report
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--hidden", "0"], "no hidden layer"),
        (["--scheme", "finetune", "--epochs", "1"], "Gaussian posterior"),
        (["--threshold", "0"], "threshold must be"),
    ],
)
def test_mistakes_are_one_line(tmp_path, capsys, words, message):
    assert main(["pruning", *words, "--out", str(tmp_path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
