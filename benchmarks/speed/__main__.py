"""An update beside a refit, a bare filter and an earlier version, as ratios of CPU times.

    python benchmarks/speed [PART…] [--before CHECKOUT] [--seeds 0 1 2]

Each job runs in a new process. The cache of compiled code starts empty for each part.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from jobs import WEEKS
from programs import WEEK

JOBS = Path(__file__).with_name("jobs.py")
TIMED_WEEKS = 4  # one of about so many thins the rows


def job(*arguments, code=None):
    """`code` is a checkout to take bayes_cl from."""
    environment = os.environ | ({"PYTHONPATH": code} if code else {})
    command = [sys.executable, JOBS, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=environment))


def compare(what, ours, other, theirs):
    print(f"{what}: {ours:.3g} s, {other} {theirs:.3g} s, {theirs / ours:.2g}×", flush=True)


def accuracy(ours, refit):
    mean = np.abs(np.subtract(ours["mean"], refit["mean"]) / refit["sd"]).max()
    sd = np.abs(np.divide(ours["sd"], refit["sd"]) - 1).max()
    return f"means within {mean:.2f} sd and sds within {sd:.0%} of the refit's"


def weekly(seed, before):
    path = Path(os.environ["XDG_CACHE_HOME"], "sales.safetensors")
    warm = job("weeks", path, seed)
    cold = [job("weekly", path, week, seed) for week in range(WEEKS, WEEKS + TIMED_WEEKS)]
    refit = job("refit", "sales", (WEEKS + TIMED_WEEKS) * WEEK, seed)
    compare("weekly job", np.mean([one["process"] for one in cold]), "refit", refit["process"])
    late = np.mean(warm["seconds"][-2 * TIMED_WEEKS :])
    compare("warm update", late, "compiled refit", refit["warm"])
    print(f"  {accuracy(cold[-1], refit)}; least ESS {min(one['ess'] for one in cold):.0f}")
    print(f"  {warm['samplers'].count('importance')} of {WEEKS} updates by importance sampling")


def league(seed, before):
    ours, refit = job("league", seed), job("refit", "league", 3000, seed)
    for place, seconds in enumerate(ours["seconds"], 1):
        compare(f"league, batch {place}", seconds, "refit", refit["first"])
    least = min(one["ess"] for one in ours["details"])
    print(f"  {accuracy(ours, refit)}; least ESS {least:.0f}; compiled refit {refit['warm']:.3g} s")


def row(seed, before):
    floor = job("bare_filter", 2000, seed)["seconds"]
    for engine in ("numpyro", "pyro"):
        for scheme in ("Laplace", "ADF"):
            ours = np.mean(job("one_row", engine, scheme, 300, seed)["seconds"])
            print(f"one row, {engine} {scheme}: {ours / floor:.0f}× a bare filter's {floor:.2g} s")
            if before:
                old = job("one_row", engine, scheme, 100, seed, code=before)["seconds"]
                compare(f"one row, {engine} {scheme}", ours, "before", np.mean(old))


def groups(seed, before):
    found = job("new_groups", 500, seed)
    new, known = np.mean(found["new"]), np.mean(found["known"])
    print(f"a new group: {new:.3g} s, none {known:.3g} s, {new / known:.2g} times as long")
    print("  MB at each 50 groups:", np.round(found["megabytes"][::5]))


def constant(seed, before):
    found = job("constants", 30, seed)
    changing, fixed = np.mean(found["changing"]), np.mean(found["fixed"])
    print(
        f"a changing float: {changing:.3g} s and {found['megabytes']:.2f} MB, fixed {fixed:.3g} s"
    )


def reads(seed, before):
    runs = {cache: job("first_reads", seed) for cache in ("empty", "filled")}
    old = job("first_reads", seed, code=before) if before else None
    for cache, found in runs.items():
        for name, seconds in found.items():
            compare(f"first {name}, cache {cache}", seconds, "before", old[name] if old else np.nan)


def stream(seed, before):
    found = job("one_row", "numpyro", "Laplace", 100_000, seed, 0)
    print("100,000 updates, ms in each tenth:", np.round(1000 * np.array(found["seconds"]), 2))
    print("  MB:", np.round(found["megabytes"]))


def main():
    parts = {one.__name__: one for one in (weekly, league, row, groups, constant, reads, stream)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--before", help="a checkout of an earlier version")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    for seed in options.seeds:
        for name in options.parts:
            with tempfile.TemporaryDirectory() as cache:
                os.environ["XDG_CACHE_HOME"] = cache
                parts[name](seed, options.before)


if __name__ == "__main__":
    main()
