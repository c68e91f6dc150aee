"""Errors after a retraction and after a merge; false alarms; and the gain from two workers."""

import cProfile
import pstats
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import streams
from distributed import Client
from streams import errors

import bayes_cl as bcl

sys.path.append(str(Path(__file__).parents[2] / "examples"))

import merge_partitions

ARMS = {
    "Learner(model)": bcl.Auto(),
    "NUTS()": bcl.NUTS(),
    "SMC()": bcl.SMC(),
    "Laplace()": bcl.Laplace(),
    'VCL(covariance="full")': bcl.VCL(covariance="full"),
    "ADF()": bcl.ADF(),
}
# How each model's bad batch is made, and the column by which its shards differ.
MODELS = {"kidiq": (lambda y: 5 * y, "mom_iq"), "wells": (lambda y: 1 - y, "arsenic")}


def revisions(name, arm, seed, folder, truth):
    """A spoilt copy of the third of four batches comes before it, and is retracted at the end."""
    data, _ = streams.load(name, folder)
    spoil, column = MODELS[name]
    target = streams.TARGETS[name]

    def learnt(batches):
        learner = bcl.Learner(streams.model(name), ARMS[arm], seed=seed)
        for batch in batches:
            learner.update(batch)
        return learner

    def judged(revise):
        try:
            learner = revise()
        except bcl.InputError as error:
            return {"refused": str(error)}
        mean, sd = errors(learner.sample(8000), pd.DataFrame(truth))
        info = learner.history[-1]
        estimate = info.details.get("revision_error")
        return {"mean": mean, "sd": sd, "estimate": estimate, "warned": bool(info.warnings)}

    good = streams.batches(name, data, count=4)
    bad = good[2] | {target: spoil(good[2][target])}
    dragged = learnt([*good[:2], bad, *good[2:]])
    order = np.argsort(data[column], kind="stable")
    shards = streams.batches(name, {key: one[order] for key, one in data.items()}, count=4)
    return {
        "noticed": any(doubt.kind == "surprising batch" for doubt in dragged.history[2].doubts),
        "never given": judged(lambda: learnt(good)),
        "left in": judged(lambda: dragged),
        "retracted": judged(lambda: dragged.retract(2)),
        "merged": judged(lambda: bcl.merge([learnt([shard]) for shard in shards])),
    }


def alarms(name, seed, folder, updates=100):
    """On a stream that the model makes from real inputs: the warnings, and their share of time."""
    data, _ = streams.load(name, folder)
    target = streams.TARGETS[name]
    maker = bcl.Learner(streams.model(name), bcl.Laplace(), seed=seed)
    maker.update(data)
    random = np.random.default_rng(seed)
    sizes = np.exp(random.uniform(0, np.log(200), updates)).astype(int) + 9 * (
        np.arange(updates) < 1
    )
    rows = random.integers(len(data[target]), size=sizes.sum())
    stream = {column: values[rows] for column, values in data.items() if column != target}
    stream[target] = maker.predict(stream, method="mean").sample(1)[0].numpy()
    learner = bcl.Learner(streams.model(name), seed=seed)
    with cProfile.Profile(time.process_time) as profile:
        for part in np.split(np.arange(len(rows)), sizes.cumsum()[:-1]):
            learner.update({column: values[part] for column, values in stream.items()})
    spent = pstats.Stats(profile).get_stats_profile().func_profiles
    kinds = [{doubt.kind for doubt in info.doubts} for info in learner.history]
    return {
        "updates": updates,
        "alarms": sum(bool(own & {"surprising batch", "repeated batch"}) for own in kinds),
        "share": (spent["watched"].cumtime + spent["noted"].cumtime) / spent["learn"].cumtime,
    }


def workers(regions=8, rows=20_000):
    """Wall-clock seconds of the example's job on one worker and on two, once they have started."""
    seconds, source = {}, merge_partitions.__file__  # an upload reloads the module from a copy
    with tempfile.TemporaryDirectory() as folder:
        paths = merge_partitions.write_partitions(folder, regions, rows)
        for count in (1, 2):
            with Client(n_workers=count, threads_per_worker=1, dashboard_address=None) as client:
                client.upload_file(source)
                client.run(merge_partitions.learn, paths[0])
                began = time.perf_counter()
                merge_partitions.learn_all(client, paths)
                seconds[count] = time.perf_counter() - began
    return seconds
