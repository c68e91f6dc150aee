"""Learn the partitions of a Parquet data set side by side on Dask, and merge them in a tree.

Each partition holds one region's stores, so no worker sees all the labels. Give `Client` a
scheduler's address to use a real cluster. It needs `pip install "bayes-cl[cluster]"`.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
from distributed import Client

import bayes_cl as bcl


def sales(store, promotion, n_stores, sold=None):
    lift = pyro.sample("lift", dist.Normal(0.0, 1.0))
    with pyro.plate("stores", n_stores):
        level = pyro.sample("level", dist.Normal(2.0, 2.0))
    pyro.sample("sold", dist.Poisson((level[store] + lift * promotion).exp()), obs=sold)


def learn(path):
    learner = bcl.Learner(bcl.from_pyro(sales))
    learner.update(pd.read_parquet(path))
    return learner


def learn_all(client, paths):
    learners = client.map(learn, paths, pure=False)
    while len(learners) > 1:
        pairs = [learners[start : start + 2] for start in range(0, len(learners), 2)]
        learners = [client.submit(bcl.merge, pair) for pair in pairs]
    return learners[0].result()


def write_partitions(folder, regions, rows):
    random = np.random.default_rng(0)
    for region in range(regions):
        store, promotion = random.integers(2, size=rows), random.random(rows)
        sold = random.poisson(np.exp(1 + region / regions + store / 2 + 0.3 * promotion))
        names = [f"store {region}{'ab'[one]}" for one in store]
        frame = pd.DataFrame({"store": names, "promotion": promotion, "sold": sold})
        frame.to_parquet(Path(folder, f"region-{region}.parquet"))
    return sorted(Path(folder).glob("*.parquet"))


if __name__ == "__main__":
    # A learner takes one thread at a time, so workers are processes.
    client = Client(n_workers=2, threads_per_worker=1, dashboard_address=None)
    with client, tempfile.TemporaryDirectory() as folder:
        learner = learn_all(client, write_partitions(folder, regions=4, rows=500))
    lift = learner.sample(4000)["lift"]
    print(learner.labels("stores"))
    print(f"lift {lift.mean():.3f} ± {lift.std():.3f}, from {learner.stored} rows; it was 0.3")
    assert abs(lift.mean() - 0.3) < 4 * lift.std()
