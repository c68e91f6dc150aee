"""VCL on a NumPyro model against a plain loop over `svi.run`, which recompiles for each task.

Both fit a mean-field guide to a 10-weight logistic regression: 50 tasks of 200 rows, 2,000 steps
of one draw each. Times include every compilation. Usage: python benchmarks/numpyro_svi.py [TASKS]
"""

import sys
import time
import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import bayes_cl as bcl

WEIGHTS, ROWS, STEPS = 10, 200, 2000


def logistic(x, y=None, loc=0.0, scale=1.0):
    w = numpyro.sample("w", dist.Normal(loc, scale).expand([WEIGHTS]).to_event(1))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)


def stock(tasks):
    loc, scale = np.zeros(WEIGHTS, np.float32), np.ones(WEIGHTS, np.float32)
    svi = SVI(logistic, AutoNormal(logistic), numpyro.optim.Adam(0.005), Trace_ELBO())
    params = None
    for index, (x, y) in enumerate(tasks):
        key = jax.random.key(index)
        params = svi.run(
            key, STEPS, x, y, loc, scale, init_params=params, progress_bar=False
        ).params
        loc, scale = np.asarray(params["w_auto_loc"]), np.asarray(params["w_auto_scale"])
    return loc


def learn(scheme, tasks):
    learner = bcl.Learner(bcl.from_numpyro(logistic), scheme)
    for x, y in tasks:
        learner.update(x, y)
    return learner.posterior


def main(count=50):
    random = np.random.default_rng(0)
    x = random.normal(size=(count, ROWS, WEIGHTS)).astype(np.float32)
    y = (random.logistic(size=(count, ROWS)) < x @ random.normal(size=WEIGHTS) / 2).astype(
        np.float32
    )
    tasks = list(zip(x, y, strict=True))
    # With this many rows the posterior is all but Gaussian. This fit also pays for the imports.
    batch = learn(bcl.Laplace(), [(x.reshape(-1, WEIGHTS), y.ravel())])
    mean, sd = batch.mean["w"].numpy(), batch.variance["w"].sqrt().numpy()
    warnings.simplefilter("ignore", bcl.InferenceWarning)
    runs = {
        "svi.run for each task": lambda: stock(tasks),
        f"VCL(epochs={STEPS}, samples=1)": lambda: (
            learn(bcl.VCL(epochs=STEPS, samples=1), tasks).mean["w"].numpy()
        ),
        "VCL()": lambda: learn(bcl.VCL(), tasks).mean["w"].numpy(),
    }
    print(
        f"{count} tasks{'':23}seconds   CPU seconds   speed-up   "
        "largest error of a mean, in batch sds"
    )
    seconds = []
    for name, run in runs.items():
        wall, cpu = time.perf_counter(), time.process_time()
        error = np.abs((run() - mean) / sd).max()
        seconds.append(time.perf_counter() - wall)
        print(
            f"{name:30}{seconds[-1]:8.1f}{time.process_time() - cpu:14.1f}"
            f"{seconds[0] / seconds[-1]:10.1f}×{error:8.2f}"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
