"""Stream each model of the gallery in both engines, and set it against NUTS on all the rows.

    python examples/gallery/run.py [--data-dir POSTERIORDB] [--schemes smc laplace] [models…]

It prints the worst error of a mean, in the reference's sds, and the worst relative error of an sd.
It fails unless `auto` is within 0.1 and 10%, and `smc` within 0.15 and 15%. The reference is
NumPyro's own NUTS, or Stan's draws.
"""

import argparse
import sys
import time
import warnings

import datasets
import habits_in_numpyro
import habits_in_pyro
import in_numpyro
import in_pyro
import jax
import numpy as np
import numpyro
import pandas as pd
from numpyro.infer import MCMC, NUTS

import bayes_cl as bcl
from bayes_cl.experiments.inputs.specs import parse_scheme

POSTERIORDB = "kidiq earnings kilpisjarvi diamonds ar5 mixture eight_schools radon wells"
OTHERS = "radon_centred claims survival two_outcomes correlations ratings die"
HABITS = (
    "gaussian_process adstock random_walk smoothing hidden_rate centred unique_groups group_shape "
    "imputed overdispersed annotations two_sets"
)
MODELS = f"{POSTERIORDB} {OTHERS} {HABITS}".split()
TOLERANCES = {"auto": 0.1, "smc": 0.15}
ENGINES = {
    "numpyro": (bcl.from_numpyro, vars(in_numpyro) | vars(habits_in_numpyro)),
    "pyro": (bcl.from_pyro, vars(in_pyro) | vars(habits_in_pyro)),
}


def summary(draws):
    """The mean and sd of each entry, under Stan's names."""
    rows = {}
    for site, values in draws.items():
        values = np.asarray(values)
        for index in np.ndindex(values.shape[1:]):
            name = f"{site}[{','.join(str(one + 1) for one in index)}]" if index else site
            entry = values[(slice(None), *index)]
            rows[name] = entry.mean(), entry.std()
    table = pd.DataFrame(rows, index=["mean", "sd"]).T
    return table[table.sd > 1e-9]


def nuts(name, data, draws=10_000):
    """NumPyro's own sampler on all the rows."""
    model = ENGINES["numpyro"][1][name]
    [arguments] = datasets.batches(name, data, 1)
    if name == "mixture":  # NumPyro needs funsor to enumerate
        model = _marginal_mixture
    if name == "annotations":
        model = _marginal_annotations
    if name == "two_outcomes":  # and cannot differentiate past a NaN, even a masked one
        arguments["weight"] = np.nan_to_num(arguments["weight"])
        model = numpyro.handlers.substitute(model, {"weight_unobserved": arguments["weight"]})
        model = numpyro.handlers.block(model, hide=["weight_unobserved", "weight"])
    sampler = NUTS(model, dense_mass=not name.startswith("radon"), target_accept_prob=0.95)
    mcmc = MCMC(sampler, num_warmup=1500, num_samples=draws, progress_bar=False)
    with jax.enable_x64():
        mcmc.run(jax.random.key(0), **arguments)
        return summary(mcmc.get_samples())


def _marginal_mixture(y):
    def without_z(site):
        return {"z": np.zeros(len(y), int)}.get(site["name"])

    hidden = numpyro.handlers.block(
        numpyro.handlers.substitute(in_numpyro.mixture, substitute_fn=without_z), hide=["z", "obs"]
    )
    sites = numpyro.handlers.trace(hidden).get_trace(y)
    mu, sigma, theta = (sites[name]["value"] for name in ("mu", "sigma", "theta"))
    weights = numpyro.distributions.Categorical(jax.numpy.stack([theta, 1 - theta]))
    components = numpyro.distributions.Normal(mu, sigma)
    numpyro.sample("y", numpyro.distributions.MixtureSameFamily(weights, components), obs=y)


def _marginal_annotations(annotator, label):
    given = numpyro.handlers.substitute(
        habits_in_numpyro.annotations, {"truth": np.zeros((len(label), 1), int)}
    )
    hidden = numpyro.handlers.block(given, hide=["truth", "obs"])
    sites = numpyro.handlers.trace(hidden).get_trace(annotator, label)
    share, confusion = (jax.numpy.log(sites[name]["value"]) for name in ("share", "confusion"))
    terms = share + confusion[annotator, :, label].sum(1)
    numpyro.factor("label", jax.nn.logsumexp(terms, 1).sum())


def errors(draws, reference):
    """The worst error of a mean, in sds, and of an sd, as a share."""
    found = summary(draws)
    shared = found.index.intersection(reference.index)
    found, reference = found.loc[shared], reference.loc[shared]
    means = (found["mean"] - reference["mean"]).abs() / reference.sd
    return means.max(), (found.sd / reference.sd - 1).abs().max()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--data-dir")
    parser.add_argument("--engines", nargs="+", default=list(ENGINES), choices=ENGINES)
    parser.add_argument("--schemes", nargs="+", default=["auto"])
    parser.add_argument("--batches", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore", bcl.InferenceWarning)  # the last column counts them
    print(f"{'model':16} {'engine':8} {'scheme':20} seed   mean     sd  seconds  warned")
    misses = 0
    for name in options.models:
        data, reference = datasets.load(name, options.data_dir)
        reference = nuts(name, data) if reference is None else reference
        for engine in options.engines:
            make, programs = ENGINES[engine]
            model = make(programs[name])
            for spec, seed in (
                (one, seed) for one in options.schemes for seed in range(options.seeds)
            ):
                began = time.process_time()
                learner = bcl.Learner(model, parse_scheme(spec), seed=seed)
                for batch in datasets.batches(name, data, options.batches):
                    learner.update(batch)
                mean, sd = errors(learner.sample(20_000), reference)
                seconds = time.process_time() - began
                warned = sum(bool(info.warnings) for info in learner.history)
                figures = f"{seed:4} {mean:6.2f} {sd:6.0%} {seconds:8.0f} {warned:7}"
                print(f"{name:16} {engine:8} {spec:20} {figures}", flush=True)
                misses += spec in TOLERANCES and not np.max([mean, sd]) <= TOLERANCES[spec]
    sys.exit(f"{misses} runs missed their tolerance" if misses else 0)


if __name__ == "__main__":
    main()
