import itertools
import re
from pathlib import Path

import psutil
import pytest
import torch
from toy_runs import blobs

import bayes_cl as bcl
from bayes_cl import memory
from bayes_cl.cli import main
from bayes_cl.errors import LIMITS, require_count
from bayes_cl.experiments.runs.pools import usual_workers

HUGE = 10**12


@pytest.fixture
def no_data(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for source in ("digits", "mnist", "fashion"):
        monkeypatch.setattr(f"bayes_cl.data.images.{source}", lambda *_: pytest.fail("data read"))


def test_each_limit_is_the_one_in_the_manual():
    page = (Path(__file__).parents[1] / "docs" / "limits.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (.*) \| ([\d,]+) \|$", page, re.MULTILINE)
    for name in LIMITS:
        (stated,) = [int(most.replace(",", "")) for names, most in rows if f"`{name}`" in names]
        require_count(**{name: stated})
        with pytest.raises(bcl.InputError, match=f"{name} .* limit is {stated:,}"):
            require_count(**{name: stated + 1})


@pytest.mark.parametrize(
    "line",
    [
        "compare permuted-digits --tasks 100000000",
        f"compare --seeds {HUGE}",
        f"compare --orders {HUGE}",
        "compare --seeds 1000 --orders 100",
        f"compare --workers {HUGE}",
        f"compare --threads {HUGE}",
        f"compare --hidden 10 {HUGE}",
        f"compare --schemes smc:particles={HUGE}",
        f"compare --coreset random:{HUGE}",
        f"audit split-digits --chains {HUGE}",
        f"audit split-digits --draws {HUGE}",
        f"audit split-digits --schemes adf:passes={HUGE}",
        f"pruning --epochs {HUGE}",
        f"pruning --scheme vcl:samples={HUGE}",
        "reproduce split-mnist --seeds 100000",
    ],
)
def test_a_command_refuses_a_count_before_it_reads_data(line, no_data, capsys):
    assert main(line.split()) == 1
    assert "the limit is" in capsys.readouterr().err


@pytest.mark.parametrize(
    "call",
    [
        lambda: bcl.data.permuted_mnist(tasks=HUGE),
        lambda: bcl.compare(seeds=itertools.count()),
        lambda: bcl.compare(orders=HUGE),
        lambda: bcl.compare(threads=HUGE),
        lambda: bcl.compare(schemes=bcl.Arm("vcl", draws=HUGE)),
        lambda: bcl.reproduce("split-mnist", workers=HUGE),
    ],
)
def test_a_function_refuses_a_count_before_it_reads_data(call, no_data):
    with pytest.raises(bcl.InputError, match="limit"):
        call()


def test_a_grid_is_counted_with_its_seeds_before_it_is_built(no_data):
    values = list(range(1, 201))
    Path("grid.toml").write_text(
        f'data = "split-digits"\n[schemes.vcl]\nepochs = {values}\nsamples = {values}'
    )
    with pytest.raises(bcl.InputError, match="runs would be 120,000"):
        bcl.sweep("grid.toml")


def test_widths_that_fit_only_one_by_one_are_refused():
    widths = [10**6, 10**6]
    with pytest.raises(bcl.InputError, match="narrower"):
        bcl.Network(widths).build(blobs())
    with pytest.raises(bcl.InputError, match="narrower"):
        bcl.ContinualRegressor(hidden=widths).fit(torch.eye(3).numpy(), [0.0, 1.0, 2.0])


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 2**30}),
        ("0::/job/step", {"job/memory.max": 2**30, "job/step/memory.max": "max"}),
        ("5:cpu:/other\n4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": 2**30}),
        ("4:memory:/docker/unseen", {"memory/memory.limit_in_bytes": 2**30}),
    ],
)
def test_the_memory_guard_heeds_a_container(membership, files, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    memory.require_memory("a matrix", 2**29, "shrink it", copies=2)
    with pytest.raises(bcl.InputError, match=r"container allows 1\.0 GiB"):
        memory.require_memory("a matrix", 2**29, "shrink it", copies=3)
    assert usual_workers(blobs(), 1, "cpu") == 1


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="the system has no such limit")
def test_the_memory_guard_heeds_ulimit():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**30, before[1]))
    try:
        memory.require_memory("a matrix", 2**28, "shrink it", copies=2)
        with pytest.raises(bcl.InputError, match="ulimit -v leaves"):
            memory.require_memory("a matrix", 2**28, "shrink it", copies=5)
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)
