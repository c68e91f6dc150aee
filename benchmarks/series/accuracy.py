"""`Learner(model)` beside a posterior that none of the library's code has touched."""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from joblib import Memory
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, init_to_median
from numpyro.infer.util import initialize_model
from scipy import optimize, special

import bayes_cl as bcl

from .cases import AHEAD, CASES, load, volatility_exact


def streamed(case, y, scheme=None, seed=0, model=None):
    learner = bcl.Learner(model or bcl.from_numpyro(case.program), scheme, seed=seed)
    for start in range(0, len(y), case.batch):
        learner.update(y=y[start : start + case.batch])
    return learner


@Memory("results/series", verbose=0).cache
@jax.enable_x64()
def reference(name, y):
    """The means and the sds of the parameters, by name; of the last state; and of the forecasts."""
    case = CASES[name]

    def marginal():
        numpyro.factor("y", case.exact(y, **case.parameters())[0])

    model = initialize_model(jax.random.key(0), marginal, init_strategy=init_to_median)
    start, named = ravel_pytree(model.param_info.z)
    energy = jax.jit(lambda flat: model.potential_fn(named(flat)))
    slope = jax.jit(jax.grad(energy))
    mode = optimize.minimize(energy, start, jac=slope, tol=1e-2).x
    root = np.linalg.cholesky(np.linalg.inv(optimize.approx_fprime(mode, slope, 1e-5)))
    method = by_quadrature if case.exact is volatility_exact else by_nuts
    points, weights = method(lambda z: energy(mode + root @ z), len(mode))
    draws = jax.vmap(lambda z: model.postprocess_fn(named(mode + root @ z)))(points)
    means, variances = jax.lax.map(lambda one: case.exact(y, **one)[1:], draws)
    values = np.hstack([*(draws[name].reshape(len(weights), -1) for name in sorted(draws)), means])
    mean = weights @ values
    variance = weights @ (values - mean) ** 2
    variance[-means.shape[1] :] += weights @ variances
    return sorted(draws), mean, np.sqrt(variance)


def by_nuts(energy, size, count=8000):
    sampler = NUTS(potential_fn=energy, dense_mass=True, target_accept_prob=0.95, max_tree_depth=7)
    mcmc = MCMC(sampler, num_warmup=500, num_samples=count, progress_bar=False)
    mcmc.run(jax.random.key(0), init_params=jnp.zeros(size))
    ess = effective_sample_size(np.array(mcmc.get_samples(True))).min()
    print(f"NUTS: least ESS {ess:.0f}, {mcmc.get_extra_fields()['diverging'].sum()} divergences")
    return mcmc.get_samples(), np.full(count, 1 / count)


def by_quadrature(energy, size):
    """The trapezoidal rule, one sd apart in a ball of 5.5 sds of the Laplace approximation."""
    grid = np.array([*itertools.product(np.arange(-5.0, 6), repeat=size)])
    grid = grid[np.linalg.norm(grid, axis=1) < 5.5]
    return grid, special.softmax(-np.array([energy(z) for z in grid]))


def errors(case, learner, names, mean, sd):
    """The worst error of a mean, in sds, and of an sd: of parameters, last state and forecasts."""
    count = 4096 if learner.stored < 1000 else 1024
    count *= 32 if case.state == "regime" else 1  # one of its last values has a chance of 0.1%
    draws, forecast = learner.sample(count), learner.forecast(AHEAD)
    columns = [draws[name].reshape(count, -1) for name in names]
    columns += [draws[case.state][:, -1:]] if case.state in draws else []
    values = np.hstack(columns)
    size = len(mean) - AHEAD - bool(case.state)
    kept = np.r_[np.arange(values.shape[1]), np.arange(-AHEAD, 0)]
    shifts = np.abs(np.r_[values.mean(0), forecast.mean] - mean[kept]) / sd[kept]
    ratios = np.abs(np.r_[values.std(0), forecast.std] / sd[kept] - 1)
    parts = slice(size), slice(size, -AHEAD), slice(-AHEAD, None)
    return [
        f"{shifts[part].max():.2f} sd, {ratios[part].max():.0%}" if len(shifts[part]) else "-"
        for part in parts
    ]


def main(options):
    print(
        "series | scheme | seed | parameters | last state | forecasts | filter | CPU s | warnings"
    )
    for name in options.cases or CASES:
        case, y = CASES[name], load(name, options.data_dir)
        truth, model = reference(name, y), bcl.from_numpyro(case.program)
        runs = [(bcl.Auto(), seed) for seed in range(options.seeds)]
        for scheme, seed in runs + [(bcl.Laplace(), 0)] * options.laplace:
            began = time.process_time()
            learner = streamed(case, y, scheme, seed, model)
            seconds = round(time.process_time() - began)
            found = errors(case, learner, *truth)
            warned = {doubt.kind for info in learner.history for doubt in info.doubts}
            how = learner.history[-1].details["filter"]
            print(
                name,
                type(scheme).__name__,
                seed,
                *found,
                how,
                seconds,
                warned,
                sep=" | ",
                flush=True,
            )
