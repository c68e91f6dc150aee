"""CPU time as electricity's 45 batches arrive, and of NUTS in torch against NUTS in JAX."""

import time

import jax
import streams
from numpyro.infer import MCMC, NUTS

import bayes_cl as bcl


def timed(work, *arguments, **named):
    began = time.process_time()
    work(*arguments, **named)
    return time.process_time() - began


def updates(folder, seed):
    data, _ = streams.load("electricity", folder, 45)
    model = streams.model("electricity")
    learner = bcl.Learner(model, seed=seed)
    seconds = [timed(learner.update, batch) for batch in streams.batches("electricity", data)]
    return {
        "seconds": seconds,
        "stored": [info.stored for info in learner.history],
        "warnings": [info.warnings for info in learner.history],
    }


def refit(folder, dense_mass):
    """NumPyro's NUTS on all the rows: one warm-up, and as many draws as `bcl.NUTS()` makes."""
    data, _ = streams.load("electricity", folder, 45)
    scheme = bcl.NUTS()
    sampler = NUTS(streams.logistic, dense_mass=dense_mass)
    mcmc = MCMC(
        sampler, num_warmup=500, num_samples=scheme.chains * scheme.draws, progress_bar=False
    )

    def run():
        mcmc.run(jax.random.key(0), **data)
        jax.block_until_ready(mcmc.get_samples())

    with jax.enable_x64():
        return timed(run)


def engines(name, folder):
    """The CPU seconds of a stream of four batches in each engine: with a new model, and again.

    Only the first stream has to compile, which takes JAX seconds and torch next to nothing.
    """
    data, _ = streams.load(name, folder)

    def learn(model):
        learner = bcl.Learner(model, bcl.NUTS())
        for batch in streams.batches(name, data, count=4):
            learner.update(batch)

    models = {"numpyro": bcl.from_numpyro(streams.program(name)), "pyro": streams.pyro_model(name)}
    return {engine: [timed(learn, model) for _ in range(2)] for engine, model in models.items()}
