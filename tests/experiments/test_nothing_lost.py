"""Crashes, failures, full disks and folders that are in use."""

import errno
import os
import re
import signal
import subprocess
import sys

import pytest
from toy_runs import blobs, line_table, own_file, skip_reports, updates

import bayes_cl as bcl
from bayes_cl.cli import main
from bayes_cl.experiments.inputs.networks import Network
from bayes_cl.randomness import derive_seed

QUICK = "ewc:epochs=2"


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    skip_reports(monkeypatch)


def compare(schemes=QUICK, data=None, **settings):
    return bcl.compare(
        data or blobs(),
        schemes,
        **{"model": Network([6]), "seeds": 1, "progress": False} | settings,
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_after_kill_9_the_same_command_goes_on_to_the_same_figures(tmp_path):
    words = [
        "compare",
        str(line_table(tmp_path / "line.csv")),
        "--target",
        "y",
        "--task-column",
        "site",
    ]
    words += [
        "--schemes",
        f"{own_file(tmp_path)}:Watched",
        "--coreset",
        "random:3",
        "--seeds",
        "2",
        "--workers",
        "1",
    ]
    (tmp_path / "fuse").write_text(f"0.05 {derive_seed(1, 2)}")  # the last task of the second seed
    program = "import sys; from bayes_cl.cli import main; main(sys.argv[1:])"
    killed = subprocess.run(
        [sys.executable, "-c", program, *words, "--out", tmp_path / "resumed"], check=False
    )
    assert killed.returncode == -signal.SIGKILL
    before = len(updates(tmp_path))
    assert main([*words, "--out", str(tmp_path / "resumed")]) == 0
    assert len(updates(tmp_path)) == before + 2  # that task, and its refinement
    assert main([*words, "--out", str(tmp_path / "whole")]) == 0
    assert (tmp_path / "resumed/results.csv").read_bytes() == (
        tmp_path / "whole/results.csv"
    ).read_bytes()
    assert {path.suffix for path in (tmp_path / "resumed/runs").iterdir()} == {".json"}


def test_processes_give_the_same_figures_though_one_is_killed(tmp_path):
    schemes = [f"{own_file(tmp_path)}:Watched"]
    alone = compare(schemes, seeds=2)
    (tmp_path / "fuse").write_text(f"0.05 {derive_seed(1, 2)}")
    assert compare(schemes, seeds=2, workers=2, out=tmp_path / "out").frame.equals(alone.frame)
    assert len(updates(tmp_path)) == 6 + 6 + 1


def test_a_failing_run_is_recorded_while_the_others_finish(tmp_path):
    with pytest.warns(
        bcl.InferenceWarning,
        match=r"failed: ZeroDivisionError: division by zero \(mine.py, line \d+\)",
    ):
        compare({"broken": f"{own_file(tmp_path)}:Broken", "sound": QUICK}, out=tmp_path / "out")
    results = bcl.Results.load(tmp_path / "out")
    assert "return 1 / 0" in results.runs[0].traceback
    assert results.table()["runs"].tolist() == ["0 of 1", "1 of 1"]
    mended = compare({"broken": QUICK, "sound": QUICK}, out=tmp_path / "out")
    assert len(mended.finished()) == 2 and not any("failed" in text for text in mended.remarks)


@pytest.mark.parametrize("writes", [1, 2, 3, 4, 6])
def test_a_full_disk_leaves_earlier_results_whole(writes, tmp_path, monkeypatch):
    compare(out=tmp_path)
    earlier, room = (tmp_path / "results.csv").read_bytes(), iter(range(writes))

    def fsync(descriptor):
        if next(room, None) is None:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", fsync)
        compare(out=tmp_path, seeds=2)
    assert (tmp_path / "results.csv").read_bytes() == earlier
    assert bcl.Results.load(tmp_path).runs[0].finished
    assert compare(out=tmp_path, seeds=2).frame.equals(compare(seeds=2).frame)


def test_a_damaged_checkpoint_costs_time_and_changes_no_figure(tmp_path, monkeypatch):
    update = bcl.Learner.update

    def interrupted(learner, *task):
        if len(learner.history) == 2:
            raise KeyboardInterrupt
        return update(learner, *task)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bcl.Learner, "update", interrupted)
        compare(out=tmp_path)
    (checkpoint,) = tmp_path.glob("runs/*.safetensors")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])
    assert compare(out=tmp_path).frame.equals(compare().frame)


def test_seeds_and_schemes_can_be_added_without_running_anything_twice(tmp_path):
    watched, out = f"{own_file(tmp_path)}:Watched", tmp_path / "out"
    compare(watched, seeds=[1], out=out)
    compare(watched, seeds=[0], out=out)
    grown = compare([watched, QUICK], seeds=2, out=out)
    assert len(updates(tmp_path)) == 6
    assert grown.frame.equals(compare([watched, QUICK], seeds=2).frame)
    assert compare(QUICK, out=out).frame.equals(grown.frame)


def test_two_experiments_cannot_write_to_one_folder_at_once(tmp_path):
    class Intruding:
        def update(self, *arguments):
            compare(out=tmp_path)

    with pytest.raises(bcl.InputError, match="another command is writing"):
        compare(Intruding(), out=tmp_path)


def test_a_folder_that_holds_anything_else_is_left_as_it_is(tmp_path):
    path, out = own_file(tmp_path), tmp_path / "out"
    watched = f"{path}:Watched"
    compare(watched, out=out)
    before = contents(out)
    for cause, settings in {
        "its schemes are": {"schemes": QUICK},
        "data scenario was task, and is now domain": {"data": blobs("domain")},
        r"hidden was \[6\]": {"model": Network([7])},
        "coreset was None": {"coreset": "random:2"},
        "validation was None": {"validation": 0.5},
    }.items():
        with pytest.raises(bcl.InputError, match=f"different experiment.*{cause}"):
            compare(**{"schemes": watched, "out": out} | settings)
    edited = blobs()
    edited[0].train.inputs[0, 0] += 1
    with pytest.raises(bcl.InputError, match="data digest"):
        compare(watched, edited, out=out)
    path.write_text(path.read_text().replace("epochs=3", "epochs=4"))
    with pytest.raises(bcl.InputError, match="scheme class was Watched"):
        compare(watched, out=out)
    assert contents(out) == before
    (tmp_path / "results.csv").write_text("a year's work")
    with pytest.raises(bcl.InputError, match=r"already holds a results\.csv"):
        compare(out=tmp_path)


def test_a_refusal_names_the_flags_that_go_on(tmp_path, capsys):
    words = f"compare --schemes laplace:epochs=2 --tasks 2 --workers 1 --out {tmp_path}".split()
    first = "--hidden 100 --prior-scale 0.5 --evaluate last --validation 0.25"
    assert main([*words, "--seeds", "1", *first.split()]) == 0
    before = contents(tmp_path)
    assert main([*words, "--seeds", "2"]) == 1
    assert contents(tmp_path) == before
    flags = re.search(r"to go on with it, give (.*) \(", capsys.readouterr().err)[1].split()
    assert sorted(flags) == sorted(first.split())
    assert main([*words, "--seeds", "2", *flags]) == 0
    assert len(bcl.Results.load(tmp_path).finished()) == 2
    assert main([*words, *flags, "--coreset", "random:2"]) == 1  # no flag is known for that
    assert "its last command was `bayes-cl compare" in capsys.readouterr().err
