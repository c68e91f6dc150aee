"""One VCL step on a 784-100-100-10 network, timed beside Pyro, torch and the bare products."""

import argparse
import statistics
import time
import warnings

import pyro
import pyro.distributions as dist
import torch
import torch.nn.functional as F
from pyro.infer import SVI, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn

import bayes_cl as bcl

SHAPES, BATCH, ROWS = [(100, 784), (100, 100), (10, 100)], 256, 256 * 50
X, Y = torch.rand(ROWS, 784), torch.randint(10, (ROWS,))


def batches(epochs):
    return ((X[rows], Y[rows]) for _ in range(epochs) for rows in torch.randperm(ROWS).split(BATCH))


def ours(epochs):
    net = nn.Sequential(
        nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10)
    )
    bcl.Learner(bcl.from_module(net, bcl.likelihoods.Categorical()), bcl.VCL(epochs=epochs)).update(
        X, Y
    )


def stock_pyro(epochs):
    def model(x, y):
        for index, shape in enumerate(SHAPES):
            weight = pyro.sample(f"weight {index}", dist.Normal(0.0, 1.0).expand(shape).to_event(2))
            bias = pyro.sample(f"bias {index}", dist.Normal(0.0, 1.0).expand(shape[:1]).to_event(1))
            x = F.linear(x.relu() if index else x, weight, bias)
        with pyro.plate("rows", len(x)), pyro.poutine.scale(scale=ROWS / BATCH):
            pyro.sample("y", dist.Categorical(logits=x), obs=y)

    with pyro.get_param_store().scope(), pyro.validation_enabled(False):
        svi = SVI(model, AutoNormal(model), pyro.optim.Adam({"lr": 1e-3}), TraceMeanField_ELBO())
        for batch in batches(epochs):
            svi.step(*batch)


def plain_torch(epochs):
    means = [
        (0.1 * torch.randn(size)).requires_grad_()
        for shape in SHAPES
        for size in (shape, shape[:1])
    ]
    log_variances = [torch.full_like(mean, -6).requires_grad_() for mean in means]
    adam = torch.optim.Adam(means + log_variances, 1e-3)
    for x, y in batches(epochs):
        variances = [value.exp() for value in log_variances]
        for index in range(0, len(means), 2):
            x = x.relu() if index else x
            mean, variance = (
                F.linear(x, *means[index : index + 2]),
                F.linear(x * x, *variances[index : index + 2]),
            )
            x = mean + variance.sqrt() * torch.randn_like(mean)
        kl = sum(
            (v + m * m - 1 - log_v).sum() / 2
            for m, v, log_v in zip(means, variances, log_variances, strict=True)
        )
        adam.zero_grad()
        (F.cross_entropy(x, y) * ROWS + kl).backward()
        adam.step()


def products(epochs):
    layers = [(torch.rand(BATCH, width), torch.rand(height, width)) for height, width in SHAPES]
    for _ in range(2 * epochs * ROWS // BATCH):  # means and variances
        for index, (x, weight) in enumerate(layers):
            outputs = x @ weight.T
            outputs.T @ x
            if index:
                outputs @ weight


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    torch.set_num_threads(parser.parse_args().threads)
    warnings.simplefilter("ignore")
    times = {run: [] for run in (ours, stock_pyro, plain_torch, products)}
    for run in times:
        run(1)  # first calls import and set up
    for _ in range(9):  # interleaved, so that a busy moment hits all alike
        for run, found in times.items():
            epochs, began = 12 if run is ours else 4, time.perf_counter()
            run(epochs)
            found.append((time.perf_counter() - began) / (epochs * ROWS / BATCH))
    for run, found in times.items():
        ratio = statistics.median(
            theirs / own for theirs, own in zip(found, times[ours], strict=True)
        )
        print(
            f"{run.__name__:12} {1e3 * statistics.median(found):6.2f} ms a step, {ratio:.2f} × ours"
        )
