"""Hierarchies of many groups, beside lme4 and NumPyro's NUTS. It needs Rscript with lme4."""

import argparse
import io
import multiprocessing
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import programs
import torch
from numpyro.infer import MCMC, NUTS

import bayes_cl as bcl

SCHEMES = {"Laplace()": bcl.Laplace(), "no scheme": None}


def lme4(table):
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        table.to_csv(file.name, index=False)
        command = ["Rscript", Path(__file__).with_name("lme4.R"), file.name]
        fit = pd.read_csv(io.BytesIO(subprocess.check_output(command)), index_col="name")
    print("lme4:", fit.value.round(3).to_dict(), flush=True)
    return fit


def batches(table, count):
    return [table.iloc[part] for part in np.array_split(np.arange(len(table)), count)]


def ratings_learner(scheme, centred=True):
    model = bcl.from_pyro(programs.crossed(centred), labels=["rater", "rated"])
    return bcl.Learner(model, scheme)


def errors(learner, fit):
    """The worst of a fixed effect, in lme4's standard errors; and of a scale, in its own sd."""
    mean, variance = learner.posterior.mean, learner.posterior.variance
    fixed = [abs(mean[name] - fit.value[name]) / one for name, one in fit.error.dropna().items()]
    scales = [
        abs(mean[name] - np.log(fit.value[name])) / variance[name].sqrt()
        for name in mean
        if name.startswith("sd_")
    ]
    return f"fixed effects {max(fixed):.3f} se, scales {max(scales):.3f} sd"


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def insteval(folder):
    table = pd.read_csv(folder / "insteval.csv")[["s", "d", "service", "y"]]
    table = table.set_axis(["rater", "rated", "x", "y"], axis=1)
    fit = lme4(table)
    ratings_learner(bcl.Laplace()).update(table[:2000])  # loads the code, as lme4.R does
    for name, scheme in SCHEMES.items():
        for centred in (True, False):
            once = ratings_learner(scheme, centred).update(table).seconds
            learner = ratings_learner(scheme, centred)
            late = np.mean([learner.update(one).seconds for one in batches(table, 20)][-5:])
            print(
                f"{name}, {'centred' if centred else 'non-centred'}: {errors(learner, fit)}; at "
                f"once {once:.2f} s, {fit.value.seconds / once:.1f}× quicker; a late update "
                f"{late:.2f} s, {fit.value.seconds / late:.1f}× quicker",
                flush=True,
            )


def movies(folder):
    table = pd.read_csv(folder / "movietweetings-100k.csv").sort_values("timestamp", kind="stable")
    table = table[["user", "movie", "rating"]].set_axis(["rater", "rated", "y"], axis=1)
    learner, began, scores = ratings_learner(None), time.perf_counter(), []
    for batch in batches(table, 20):
        if learner.history:
            prediction = learner.predict(batch[["rater", "rated"]])
            scores.append((prediction.mean.numpy() - batch.y) / prediction.std.numpy())
        learner.update(batch)
    mean = learner.posterior.mean
    covered = (abs(np.concatenate(scores)) < 1.645).mean()
    print(
        f"{learner.posterior.layout.size:,} values: {time.perf_counter() - began:.0f} s and "
        f"{peak():.2f} GiB, the last update {learner.history[-1].seconds:.1f} s; {covered:.1%} of "
        "the ratings lay within 1.645 predicted sds",
        {name: round(float(one.exp()), 3) for name, one in mean.items() if "sd_" in name},
        flush=True,
    )
    print(errors(learner, lme4(table)))


def beside_nuts(program, data, runs):
    """The worst error of a mean in sds, and of an sd, for each site."""
    jax.config.update("jax_enable_x64", True)
    sampler = MCMC(NUTS(program), num_warmup=500, num_samples=3000, progress_bar=False)
    sampler.run(jax.random.key(0), **data)
    draws = {name: torch.tensor(np.array(one)) for name, one in sampler.get_samples().items()}
    model = bcl.from_numpyro(program)
    for name, parts in runs:
        learner = bcl.Learner(model, SCHEMES[name])
        order = np.random.default_rng(0).permutation(len(data["y"]))
        for part in np.array_split(order, parts):
            learner.update({key: one[part] if np.ndim(one) else one for key, one in data.items()})
        own, worst = learner.sample(4000), {}
        for site, true in draws.items():
            varies = true.std(0) > 1e-9
            shift = ((own[site].mean(0) - true.mean(0)) / true.std(0))[varies].abs().max()
            ratio = (own[site].std(0) / true.std(0) - 1)[varies].abs().max()
            worst[site] = f"{shift:.2f} sd, {ratio:.0%}"
        kinds = {one.kind for info in learner.history for one in info.doubts}
        print(f"{name}, {parts} batches:", worst, *kinds, flush=True)


def sleepstudy(folder):
    table = pd.read_csv(folder / "sleepstudy.csv")
    subject, days = pd.factorize(table.Subject)[0], table.Days.to_numpy(float)
    data = {"subject": subject, "days": days, "y": table.Reaction.to_numpy()}
    beside_nuts(programs.sleep, data, [("Laplace()", 4), ("no scheme", 1)])


def logistic(folder):
    """Whether InstEval's first 500 students gave a 4 or a 5."""
    table = pd.read_csv(folder / "insteval.csv").query("s <= 500")
    student, lecturer = pd.factorize(table.s)[0], pd.factorize(table.d)[0]
    data = {"student": student, "lecturer": lecturer, "service": table.service.to_numpy(float)}
    sizes = {"n_students": int(student.max() + 1), "n_lecturers": int(lecturer.max() + 1)}
    print(len(table), "rows,", sizes)
    data |= sizes | {"y": (table.y >= 4).to_numpy(float)}
    beside_nuts(programs.logistic, data, [("no scheme", 4), ("Laplace()", 1), ("Laplace()", 4)])


def simulated(groups, rows):
    random = np.random.default_rng(0)
    group = random.permutation(rows) % groups
    y = random.normal(1, 0.5, groups)[group] + random.normal(size=rows)
    return {"group": group, "n_groups": groups, "y": y}


def one_size(groups):
    bcl.Learner(bcl.from_pyro(programs.one_way)).update(simulated(1100, 3300))
    learner, idle = bcl.Learner(bcl.from_pyro(programs.one_way)), peak()
    seconds = learner.update(simulated(groups, 10 * groups)).seconds
    tau = learner.posterior.mean["tau"].exp()
    print(f"{groups:,} groups: {seconds:.1f} s, {peak() - idle:.2f} GiB more; τ {tau:.3f} for 0.5")


def scale(folder):
    for groups in (10_000, 100_000):
        alone(one_size, groups)


def mean_field(folder):
    for scheme in (None, bcl.VCL(start="previous"), bcl.VCL()):
        learner = bcl.Learner(bcl.from_pyro(programs.one_way), scheme)
        info = learner.update(simulated(2000, 6000))
        tau = learner.sample(4000)["tau"]
        start = getattr(scheme, "start", "")
        print(type(scheme).__name__, start, f"τ {tau.mean():.3f} ± {tau.std():.3f}", info.check)


def alone(function, *arguments):
    """In a process of its own, so that its peak memory is its own."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()


PARTS = {one.__name__: one for one in (insteval, sleepstudy, logistic, movies, scale, mean_field)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds insteval.csv and the other tables")
    parser.add_argument("parts", nargs="*", default=[*PARTS], help=", ".join(PARTS))
    given = parser.parse_args()
    for part in given.parts:
        print(f"\n{part}", flush=True)
        alone(PARTS[part], given.folder)
