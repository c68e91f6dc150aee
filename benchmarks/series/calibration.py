"""Calibration by simulation: series are drawn from the prior, and learnt in batches."""

import jax
import numpy as np
import numpyro
from numpyro.infer import Predictive
from scipy import stats

import bayes_cl as bcl

from .accuracy import streamed
from .cases import AHEAD, CASES

ROWS = 40


def main(options):
    print("series | simulations | least p of uniform ranks | 90% covers, 1 and 8 steps ahead")
    for name in options.cases or ("nile", "earthquakes", "volatility"):
        case = CASES[name]._replace(batch=10)
        free = numpyro.handlers.uncondition(case.program)
        with jax.enable_x64():
            drawn = Predictive(free, num_samples=options.simulations)
            truths = jax.device_get(drawn(jax.random.key(0), np.zeros(ROWS + AHEAD, int)))
        model, random = bcl.from_numpyro(case.program), np.random.default_rng(0)
        ranks = []
        for seed in range(options.simulations):
            truth = {site: values[seed] for site, values in truths.items()}
            learner = streamed(case, truth["y"][:ROWS], None, seed, model)
            draws = learner.sample(512) | {"y": learner.forecast(AHEAD, draws=512).sample(512)}
            draws[case.state], truth[case.state] = (
                draws[case.state][:, -1],
                truth[case.state][ROWS - 1],
            )
            truth["y"] = truth["y"][ROWS:]
            gaps = np.hstack(
                [(one.numpy() - truth[s]).reshape(512, -1) for s, one in draws.items()]
            )
            ranks.append((gaps < 0).mean(0) + random.uniform() * (gaps == 0).mean(0))  # ties
        ranks = np.array(ranks)
        tests = stats.kstest(ranks[:, : -AHEAD + 1], "uniform").pvalue
        covers = (np.abs(ranks[:, [-AHEAD, -1]] - 0.5) < 0.45).mean(0)
        least = f"{tests.min():.3f} of {len(tests)} tests"
        print(name, len(ranks), least, *(f"{one:.1%}" for one in covers), sep=" | ", flush=True)
