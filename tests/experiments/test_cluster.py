"""A real Dask scheduler and two workers, on the loopback interface."""

import socket
import subprocess
import sys

import pytest
from distributed import Client
from toy_runs import blobs, line_table, own_file, skip_reports, updates

import bayes_cl as bcl
from bayes_cl.experiments.runs import pools
from bayes_cl.randomness import derive_seed

SWEEP = """
seeds = 2
data = { source = "line.csv", target = "y", task_column = "site" }
model = { hidden = [4] }
schemes."mine.py:Watched".lr = [0.01, 0.05]
"""


@pytest.fixture
def cluster(tmp_path):
    dask, file = [sys.executable, "-m", "dask"], tmp_path / "scheduler.json"
    shared = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        file,
    ]
    worker = [
        *dask,
        "worker",
        "--no-nanny",
        "--nthreads",
        "2",
        "--local-directory",
        tmp_path / "dask",
        *shared,
    ]
    commands = [[*dask, "scheduler", "--port", "0", *shared], worker, worker]
    processes = [subprocess.Popen(command, cwd=tmp_path) for command in commands]
    try:
        with Client(scheduler_file=file, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            address = client.scheduler.address
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_gives_the_local_figures_though_a_worker_is_killed(
    cluster, tmp_path, monkeypatch
):
    skip_reports(monkeypatch)
    address, workers = cluster
    line_table(tmp_path / "line.csv")
    own_file(tmp_path)
    (path := tmp_path / "sweep.toml").write_text(SWEEP)
    local = bcl.sweep(path, progress=False)
    needed = len(updates(tmp_path))
    (tmp_path / "fuse").write_text(f"0.05 {derive_seed(1, 2)}")
    remote = bcl.sweep(path, out=tmp_path / "out", scheduler=address, progress=False)
    assert sum(worker.poll() is not None for worker in workers) == 1
    assert remote.validation.frame.equals(local.validation.frame)
    assert remote.test.frame.equals(local.test.frame)
    assert len(updates(tmp_path)) == 2 * needed + 1  # only the task that was cut short ran twice


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    monkeypatch.setattr(pools, "_CONNECT_TIMEOUT", 0.2)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(bcl.InputError, match="no Dask scheduler answers"):
            bcl.compare(
                blobs(),
                "finetune",
                scheduler=f"tcp://127.0.0.1:{silent.getsockname()[1]}",
                progress=False,
            )
