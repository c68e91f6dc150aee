"""Class-incremental MNIST on 5,000 training rows, with 0 and with 200 stored rows.

Each scheme takes the best of its candidates on validation rows, under one seed. All have the usual
network, but the nearest mean, which has no hidden layer to train.
"""

import argparse
import time
import warnings

import torch

import bayes_cl as bcl

ROWS = 5000
STEPS = ("", ":lr=0.03", ":epochs=20")
CANDIDATES = {
    "fine-tuning": ["finetune"],
    "EWC": [f"ewc:strength={one}" for one in (10, 1000)],
    "VCL": ["vcl"],
    "Laplace": ["laplace", "laplace:curvature_weight=30"],
    "OWM": ["owm", "owm:relative_alpha=0.001,lr=0.01"],
    "nearest mean": [bcl.Arm("nearest-mean", model=bcl.Network(hidden=()))],
    "Laplace, moments": ["laplace+moments:rank=18"],  # as many numbers as in 200 rows
    "replay, 200": [f"replay{one}+reservoir:200" for one in STEPS],
    "DER++, 200": [
        *(f"derpp{one}+reservoir:200" for one in STEPS),
        "derpp:alpha=0.03+reservoir:200",
    ],
    "VCL, 200": ["vcl+reservoir:200", "vcl:covariance=kronecker+reservoir:200"],
    "Laplace, 200": ["laplace+reservoir:200", "laplace:curvature_weight=3+reservoir:200"],
    "joint training": ["joint"],
}


def milliseconds(stream, scheme, coreset=None):
    """The CPU time of an update of 10 rows, in a stream that does not say where its tasks end."""
    model = bcl.Network().build(stream)
    learner = bcl.Learner(model, scheme, coreset)
    batches = list(zip(stream[0].x[:250].split(10), stream[0].y[:250].split(10), strict=True))
    for index, batch in enumerate(batches):
        if index == 15:
            began = time.process_time()
        learner.update(*batch)
    return 100 * (time.process_time() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_dir")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", bcl.InferenceWarning)
    (x, y), test = bcl.data.images.mnist(options.data_dir)
    stream = bcl.data.split((x[:ROWS], y[:ROWS]), test, scenario="class", name="small-mnist")
    settings = {"evaluate": "last", "progress": False}
    best = {}
    for name, arms in CANDIDATES.items():
        best[name] = arms[0]
        if len(arms) > 1:
            scores = bcl.compare(stream, arms, seeds=1, validation=0.2, **settings).summary()
            best[name] = scores.accuracy.idxmax()
            print(scores.accuracy.round(3).to_dict(), flush=True)
    print(best, bcl.compare(stream, best, **settings).table().to_string(), sep="\n")
    replay = milliseconds(stream, bcl.Replay(), bcl.coresets.Reservoir())
    for scheme in (bcl.Laplace(), bcl.VCL(), bcl.ADF(), bcl.OWM()):
        own = milliseconds(stream, scheme)
        print(f"10 rows, {type(scheme).__name__}: {own:.0f} ms, {own / replay:.0f}× Replay's")


if __name__ == "__main__":
    main()
