"""One job, in a process of its own: `jobs.py NAME ARGUMENT…` prints its figures as JSON.

Times are CPU seconds. A job imports only what it needs, since some are timed with their imports.
"""

import gc
import json
import sys
import time
import warnings

import numpy as np
import programs
from programs import WEEK, part

WEEKS = 15  # before the one that is timed


def timed(work, *arguments, **named):
    began = time.process_time()
    work(*arguments, **named)
    return time.process_time() - began


def megabytes():
    import psutil

    gc.collect()
    return psutil.Process().memory_info().rss / 2**20


def moments(draws):
    flat = np.column_stack([np.asarray(draws[name]) for name in sorted(draws)])
    return {"mean": flat.mean(0).tolist(), "sd": flat.std(0).tolist()}


def refit(name, count, seed):
    """NumPyro's NUTS on all the rows, with 500 + 4,000 draws; and again, compiled."""
    import jax
    from numpyro.infer import MCMC, NUTS

    rows = part(_rows(name, seed), 0, count)
    sampler = NUTS(getattr(programs, name))
    mcmc = MCMC(sampler, num_warmup=500, num_samples=4000, progress_bar=False, jit_model_args=True)

    def run(key):
        mcmc.run(jax.random.key(key), **rows)
        return jax.block_until_ready(mcmc.get_samples())

    began = time.process_time()
    first = run(0)
    process = time.process_time()
    seconds = {"process": process, "first": process - began}
    # `MCMC.run` compiles its loop on every call, unless it is itself compiled.
    compiled = jax.jit(run).lower(1).compile()
    began = time.process_time()
    second = jax.block_until_ready(compiled(1))
    warm = time.process_time() - began
    both = {site: np.concatenate([first[site], second[site]]) for site in first}
    return {**seconds, "warm": warm, **moments(both)}


def weeks(path, seed):
    """The weeks before the weekly job, in one process."""
    import bayes_cl as bcl

    rows = _rows("sales", seed)
    learner = bcl.Learner(bcl.from_numpyro(programs.sales), seed=seed)
    seconds = [
        timed(learner.update, part(rows, week * WEEK, (week + 1) * WEEK)) for week in range(WEEKS)
    ]
    learner.save(path)
    return {"seconds": seconds, "samplers": [one.details["sampler"] for one in learner.history]}


def weekly(path, week, seed):
    import bayes_cl as bcl

    learner = bcl.Learner.load(path, bcl.from_numpyro(programs.sales))
    info = learner.update(part(_rows("sales", seed), week * WEEK, (week + 1) * WEEK))
    learner.save(path)
    process = time.process_time()
    return {"process": process, "ess": info.details["ess"], **moments(learner.sample(20_000))}


def league(seed):
    import bayes_cl as bcl

    rows = _rows("league", seed)
    learner = bcl.Learner(bcl.from_numpyro(programs.league), seed=seed)
    seconds = [timed(learner.update, part(rows, start, start + 1000)) for start in (0, 1000, 2000)]
    details = [one.details for one in learner.history]
    return {"seconds": seconds, "details": details, **moments(learner.sample(20_000))}


def one_row(engine, scheme, count, seed, predicts=True):
    """The time for each row, and the memory, in each tenth of the rows after the first 20."""
    import bayes_cl as bcl

    if engine == "numpyro":
        model = bcl.from_numpyro(programs.logistic)
    else:
        model = bcl.from_pyro(programs.logistic_in_pyro)
    learner = bcl.Learner(model, getattr(bcl, scheme)(), seed=seed)
    rows = programs.logistic_rows(count + 40, seed)
    learner.update(**part(rows, 0, 20))

    def learn(places):
        for place in places:
            if predicts:
                float(learner.predict(x=rows["x"][place : place + 1]).mean)
            learner.update(**part(rows, place, place + 1))

    learn(range(20, 40))
    tenths = np.arange(40, count + 40).reshape(10, -1)
    found = [(timed(learn, places) / len(places), megabytes()) for places in tenths]
    return dict(zip(("seconds", "megabytes"), zip(*found, strict=True), strict=True))


def bare_filter(count, seed):
    """The floor: a jitted extended Kalman filter, written for this one model."""
    import jax
    import jax.numpy as jnp

    @jax.jit
    def predict(mean, covariance, x):
        return jax.nn.sigmoid(x @ mean / jnp.sqrt(1 + np.pi / 8 * x @ covariance @ x))

    @jax.jit
    def update(mean, covariance, x, y):
        p, reach = jax.nn.sigmoid(x @ mean), covariance @ x
        covariance -= jnp.outer(reach, reach) / (1 / (p * (1 - p)) + x @ reach)
        return mean + covariance @ x * (y - p), covariance

    def learn(rows):
        state = jnp.zeros(10), jnp.eye(10)
        for x, y in zip(rows["x"], rows["y"], strict=True):
            float(predict(*state, x))
            state = update(*state, x, y)

    learn(programs.logistic_rows(2, seed))
    return {"seconds": timed(learn, programs.logistic_rows(count, seed)) / count}


def new_groups(count, seed):
    """Under Laplace, updates of three rows. Every second one brings a group."""
    import bayes_cl as bcl

    random = np.random.default_rng(seed)
    learner = bcl.Learner(bcl.from_numpyro(programs.groups), bcl.Laplace(), seed=seed)

    def update(size):
        group = np.array([*random.integers(size, size=2), size - 1])
        return timed(learner.update, group=group, count=size, y=random.normal(size=3))

    update(4), update(4)
    found = [(update(size), update(size), size % 10 or megabytes()) for size in range(5, count + 5)]
    new, known, memory = zip(*found, strict=True)
    return {"new": new, "known": known, "megabytes": memory[5::10]}


def constants(count, seed):
    import bayes_cl as bcl

    random = np.random.default_rng(seed)
    learner = bcl.Learner(bcl.from_numpyro(programs.exposed), bcl.Laplace(), seed=seed)

    def update(exposure):
        x = random.normal(size=20)
        y = random.poisson(exposure * np.exp(x / 2))
        return timed(learner.update, x=x, exposure=exposure, y=y)

    update(1.0), update(1.5), update(1.0)
    fixed = [update(1.0) for _ in range(count)]
    before = megabytes()
    changing = [update(float(random.uniform(1, 2))) for _ in range(count)]
    return {"fixed": fixed, "changing": changing, "megabytes": (megabytes() - before) / count}


def first_reads(seed):
    """The first quantiles of a week, and the first export, of a fit by NUTS."""
    import arviz  # noqa: F401  # its import is not ours to shorten

    import bayes_cl as bcl

    rows = part(_rows("sales", seed), 0, WEEK)
    learner = bcl.Learner(bcl.from_numpyro(programs.sales), bcl.NUTS(), seed=seed)
    learner.update(rows)
    inputs = {name: values for name, values in rows.items() if name != "sold"}
    quantiles = timed(lambda: learner.predict(inputs).quantile([0.05, 0.95]))
    return {"quantiles": quantiles, "to_arviz": timed(learner.to_arviz, rows)}


def _rows(name, seed):
    return getattr(programs, f"{name}_rows")(3000 if name == "league" else 2 * WEEKS * WEEK, seed)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    name, *arguments = sys.argv[1:]
    numbers = [int(one) if one.isdigit() else one for one in arguments]
    print(json.dumps(globals()[name](*numbers)))
