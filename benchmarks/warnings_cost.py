"""The CPU time of the checks, as a share of that of four updates without them.

python benchmarks/warnings_cost.py [POSTERIORDB]
"""

import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import bayes_cl as bcl
from bayes_cl.continual import step

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "gallery"))
import datasets
import run as gallery

SCHEMES = {"vcl": bcl.VCL(), "laplace": bcl.Laplace()}


def share(model, scheme, batches):
    checked = step.checked
    spent = []

    def timed(*arguments):
        began = time.process_time()
        info = checked(*arguments)
        spent.append(time.process_time() - began)
        return info

    began = time.process_time()
    with mock.patch.object(step, "checked", timed):
        learner = bcl.Learner(model, scheme)
        for batch in batches:
            learner.update(batch)
    updates = time.process_time() - began - sum(spent)
    return f"{sum(spent) / updates:4.0%} of {updates:5.2f} s"


def main(folder=None):
    warnings.simplefilter("ignore", bcl.InferenceWarning)
    print(f"{'model':14} {'engine':8} {'scheme':8} {'first run':16} second run")
    for name in ("kidiq", "wells", "diamonds", "radon_centred"):
        batches = list(datasets.batches(name, datasets.load(name, folder)[0], 4))
        if name == "radon_centred":
            batches = [batch | {"n_counties": batches[-1]["n_counties"]} for batch in batches]
        for engine, (make, module) in gallery.ENGINES.items():
            for label, scheme in SCHEMES.items():
                model = make(getattr(module, name))
                runs = 2 if engine == "numpyro" else 1  # the first includes compiling
                shares = " ".join(f"{share(model, scheme, batches):16}" for _ in range(runs))
                print(f"{name:14} {engine:8} {label:8} {shares}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
