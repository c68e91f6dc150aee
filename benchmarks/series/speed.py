"""The volatility model's updates of five returns, beside one refit. Times include compilation."""

import time

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

import bayes_cl as bcl

from .accuracy import errors, reference, streamed
from .cases import CASES, returns

CASE = CASES["volatility"]


def timed(y, scheme=None):
    began = time.perf_counter()
    learner = streamed(CASE, y, scheme)
    seconds = time.perf_counter() - began
    median = np.median([info.seconds for info in learner.history])
    how = learner.history[-1].details["filter"]
    print(
        f"{len(y)} rows: {seconds:.0f} s, median update {1000 * median:.0f} ms, {how}", flush=True
    )
    return seconds, learner


def refit(options):
    y = returns(options.data_dir)[-2500:]
    ours, learner = timed(y)
    began = time.perf_counter()
    mcmc = MCMC(NUTS(CASE.program), num_warmup=1000, num_samples=1000, progress_bar=False)
    mcmc.run(jax.random.key(0), y)
    ess = effective_sample_size(np.array(mcmc.get_samples(True)["size"]))
    seconds = time.perf_counter() - began
    print(f"one chain: {seconds:.0f} s, ESS of size {ess:.0f}. We cost {ours / seconds:.2f} of it")
    print("our errors:", *errors(CASE, learner, *reference("volatility", y)), sep=" | ")


def length(options):
    y, scheme = returns(options.data_dir), bcl.SMC(particles=options.particles)
    short, long = (timed(part, scheme)[0] / len(part) for part in (y[-2500:], y))
    print(f"a row of them all costs {long / short:.2f} of a row of the last 2,500")
