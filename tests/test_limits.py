import itertools
import re
from pathlib import Path

import pytest
import torch
from toy_runs import blobs

import bayes_cl as bcl
from bayes_cl.cli import main
from bayes_cl.errors import LIMITS, require_count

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
