"""Streaming against a full refit: accuracy, speed, calibration, retraction and merging.

    python benchmarks/streaming DATA_DIR [--parts PART ...] [--out FOLDER]

DATA_DIR holds posteriordb/, tables/electricity.csv and uci/concrete.csv. Each result is a file in
the output folder and is not computed again, so a run that is stopped goes on where it was.
"""

import argparse
import itertools
import json
import warnings
from pathlib import Path

import accuracy
import calibration
import jax
import report
import revising
import speed
import streams

import bayes_cl as bcl
from bayes_cl.files import write_atomically

PARTS = ("accuracy", "refits", "speed", "calibration", "revising", "workers", "report")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_dir")
    parser.add_argument("--out", type=Path, default=Path("results", "streaming"))
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--models", nargs="+", default=streams.TARGETS, choices=streams.TARGETS)
    parser.add_argument("--arms", nargs="+", default=accuracy.ARMS, choices=accuracy.ARMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    folder = options.data_dir
    warnings.simplefilter("ignore", bcl.InferenceWarning)  # the results hold them
    jax.config.update("jax_compilation_cache_dir", str(options.out / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)

    def kept(name, work, *arguments):
        path = options.out / f"{name}.json"
        if not path.exists():
            write_atomically(path, json.dumps(work(*arguments)))
            print(name, flush=True)
        return json.loads(path.read_text())

    runs = itertools.product(options.seeds, options.models, options.arms, report.ORDERS)
    for seed, name, arm, order in runs if "accuracy" in options.parts else ():
        truth = kept(f"references/{name}", accuracy.reference, name, folder)
        cell = (name, order, arm, seed)
        kept("streams/{},{},{},{}".format(*cell), accuracy.stream, *cell, folder, truth)
    for name in accuracy.MARKS if "refits" in options.parts else ():
        kept(f"refits/{name}", accuracy.refits, name, folder)
    runs = itertools.product(options.seeds, revising.MODELS)
    for seed, name in runs if "revising" in options.parts else ():
        truth = kept(f"references/{name}", accuracy.reference, name, folder)
        for index, arm in enumerate(revising.ARMS):
            if (name, arm) == ("kidiq", "ADF()"):  # which cannot start from a flat prior
                continue
            cell = (name, arm, seed, folder, truth)
            kept(f"revisions/{name},{index},{seed}", revising.revisions, *cell)
        kept(f"alarms/{name},{seed}", revising.alarms, name, seed, folder)
    if "workers" in options.parts:
        kept("workers", revising.workers)
    if "speed" in options.parts:
        jax.config.update("jax_enable_compilation_cache", False)  # a user would wait for it
        for seed in options.seeds:
            kept(f"updates/{seed}", speed.updates, folder, seed)
        for mass in ("dense", "diagonal"):
            kept(f"numpyro/{mass}", speed.refit, folder, mass == "dense")
        for name in ("kidiq", "wells", "mixture"):
            kept(f"engines/{name}", speed.engines, name, folder)
    for seed in range(200) if "calibration" in options.parts else ():
        kept(f"ranks/{seed}", calibration.ranks, seed)
    if "report" in options.parts:
        report.write(options.out)


if __name__ == "__main__":
    main()
