"""The figures of docs/series.md: python -m benchmarks.series PART --data-dir FOLDER

The folder has nile.csv, earthquakes.csv and gbp-usd.csv.
"""

import argparse
import warnings

import torch

import bayes_cl as bcl

from . import accuracy, calibration, smc2, speed

PARTS = {
    "accuracy": accuracy.main,
    "calibration": calibration.main,
    "refit": speed.refit,
    "length": speed.length,
    "smc2": smc2.main,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", choices=PARTS)
parser.add_argument("cases", nargs="*")
parser.add_argument("--data-dir", default=".")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--laplace", action="store_true", help="add a run of Laplace() to accuracy")
parser.add_argument("--simulations", type=int, default=200)
parser.add_argument("--particles", type=int, default=2048, help="for length and smc2")
parser.add_argument("--python", default="python", help="one that has the package particles")
options = parser.parse_args()
torch.set_num_threads(1)
warnings.simplefilter("ignore", bcl.InferenceWarning)  # accuracy lists them
PARTS[options.part](options)
