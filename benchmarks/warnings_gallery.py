"""Does an update warn when its posterior is wrong, and only then? The gallery, beside NUTS.

    python benchmarks/warnings_gallery.py OUT [--data-dir POSTERIORDB] [--seeds N] [models…]

OUT keeps the references and every fit. A second run fits nothing again and only repeats the checks,
so that their thresholds can be changed cheaply. They are set on the models in `TUNING`.
"""

import argparse
import itertools
import json
import pickle
import sys
import time
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import bayes_cl as bcl

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "gallery"))
import datasets
import in_numpyro
import run as gallery

MODELS = [*gallery.MODELS, "horseshoe"]
TUNING = MODELS[::2]
SCHEMES = {
    "vcl": bcl.VCL(),
    "vcl-full": bcl.VCL(covariance="full"),
    "laplace": bcl.Laplace(),
    "adf": bcl.ADF(),
}
LEAST_ROWS = {4: 0, 40: 200}


def horseshoe(x, y=None):
    tau = numpyro.sample("tau", dist.HalfCauchy(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    with numpyro.plate("inputs", x.shape[1]):
        local = numpyro.sample("local", dist.HalfCauchy(1))
        z = numpyro.sample("z", dist.Normal(0, 1))
    numpyro.deterministic("log_tau", jnp.log(tau))
    beta = numpyro.deterministic("beta", z * local * tau)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("obs", dist.Normal(x @ beta, sigma), obs=y)


in_numpyro.horseshoe = horseshoe


@dataclass(frozen=True)
class Stored:
    """A scheme whose fits are kept on disk, by their seeds."""

    scheme: object
    folder: Path

    def update(self, model, prior, tasks, seed):
        path = self.folder / f"{seed}.pickle"
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps(self.scheme.update(model, prior, tasks, seed)))
        return pickle.loads(path.read_bytes())


def load(name, options):
    """The data, and the reference's means and sds."""
    if name == "horseshoe":
        random = np.random.default_rng(0)
        x = random.normal(size=(200, 20))
        data, reference = {"x": x, "y": random.normal(x[:, :3] @ [2, -1, 0.5])}, None
    else:
        data, reference = datasets.load(name, options.data_dir)
    if reference is None:
        name = name.removesuffix("_centred")
        path = options.out / f"{name}-reference.csv"
        if not path.exists():
            gallery.nuts(name, data, draws=4000).to_csv(path)
        reference = pd.read_csv(path, index_col=0)
    if name == "horseshoe":  # the scales have no variance to compare with
        reference = reference.filter(regex="beta|sigma|log_tau", axis=0)
    return data, reference


def stream(name, data, count):
    """In 40 batches all the groups are declared at once, since each new number compiles anew."""
    batches = list(datasets.batches(name, data, count))
    sizes = {size: batches[-1][size] for size in datasets.SIZES if size in batches[-1]}
    return [batch | sizes for batch in batches] if count == 40 else batches


def measure(model, scheme, batches, reference, seed):
    learner = bcl.Learner(model, scheme, seed=seed)
    try:
        for batch in batches:
            learner.update(batch)
    except bcl.InputError as error:
        return {"refused": str(error)}
    found = gallery.summary(learner.sample(4096))
    shared = found.index.intersection(reference.index)
    shifts = ((found["mean"] - reference["mean"]) / reference.sd)[shared]
    ratios = (found.sd / reference.sd)[shared]
    return {
        "mean": shifts.abs().max(),
        "least_sd": ratios.min(),
        "most_sd": ratios.max(),
        "warned": any(info.warnings for info in learner.history),
        "shifts": shifts.to_dict(),
        "history": [asdict(info) for info in learner.history],
    }


def report(out):
    cells = pd.DataFrame([json.loads(path.read_text()) for path in sorted(out.glob("*.json"))])
    columns = ["model", "scheme", "batches", "seed", "mean", "least_sd", "most_sd"]
    columns += ["warned", "refused"]
    print(cells.reindex(columns=columns).round(2).to_string(index=False, max_colwidth=40))
    cells = cells[cells.warned.notna()]
    close = (cells.least_sd >= 0.8) & (cells.most_sd <= 1.2)
    far = ~((cells.least_sd >= 0.5) & (cells.most_sd <= 2))
    kinds = {
        "over 2 sd off, or an sd under half or over twice": far | ~(cells["mean"] <= 2),
        "over 1 sd off": ~(cells["mean"] <= 1),
        "within 0.25 sd and 20%": close & (cells["mean"] <= 0.25),
    }
    tuning = cells.model.isin(TUNING)
    for half, chosen in {"tuning": tuning, "held out": ~tuning}.items():
        for kind, rows in kinds.items():
            warned = cells.warned[chosen & rows]
            print(f"{half:9} {kind:50} {warned.sum()} of {len(warned)} warned")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--data-dir")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--schemes", nargs="*", default=list(SCHEMES), choices=SCHEMES)
    parser.add_argument("--batches", nargs="+", type=int, default=[4, 40], choices=LEAST_ROWS)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", bcl.InferenceWarning)  # they are read from the history
    for name in options.models if options.schemes else ():
        data, reference = load(name, options)
        model = bcl.from_numpyro(getattr(in_numpyro, name))
        rows = len(next(iter(data.values())))
        for count in (count for count in options.batches if rows >= LEAST_ROWS[count]):
            for label, seed in itertools.product(options.schemes, range(options.seeds)):
                began = time.process_time()
                cell = f"{name}-{label}-{count}"
                scheme = Stored(SCHEMES[label], options.out / cell)
                result = {"model": name, "scheme": label, "batches": count, "seed": seed}
                result |= measure(model, scheme, stream(name, data, count), reference, seed)
                (options.out / f"{cell}-seed{seed}.json").write_text(json.dumps(result))
                print(
                    f"{cell}-seed{seed}: {time.process_time() - began:.0f} s",
                    file=sys.stderr,
                    flush=True,
                )
        jax.clear_caches()
    report(options.out)


if __name__ == "__main__":
    main()
