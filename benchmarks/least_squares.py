"""Rows a second that exact OWM absorbs at 256 features, beside padasip's least squares."""

import time

import numpy as np
import padasip
from torch import nn

import bayes_cl as bcl

WIDTH = 256
generator = np.random.default_rng(0)
x = generator.normal(size=(200_000, WIDTH))
y = x @ generator.normal(size=WIDTH) + generator.normal(size=len(x))
model = bcl.from_module(nn.Linear(WIDTH, 1, bias=False).double(), bcl.likelihoods.Gaussian(1.0))


def ours(recursion, rows):
    learner = bcl.Learner(model, bcl.OWM(recursion=recursion))
    learner.update(x[:10], y[:10])
    began = time.perf_counter()
    learner.update(x[10:rows], y[10:rows])
    return (rows - 10) / (time.perf_counter() - began), learner.posterior


peer, began = padasip.filters.FilterRLS(WIDTH, mu=1.0, eps=1.0, w="zeros"), time.perf_counter()
for row, target in zip(x[:3000], y[:3000], strict=True):
    peer.adapt(target, row)
theirs = 3000 / (time.perf_counter() - began)
print(f"padasip {theirs:9,.0f} rows/s")
for recursion, rows in [("rows", 3000), ("blocks", len(x))]:
    rate, posterior = ours(recursion, rows)
    state = posterior.blocks[0].precision.inputs.nbytes
    print(
        f"{recursion:7} {rate:9,.0f} rows/s, {rate / theirs:.0f} × padasip; "
        f"Φ is {state:,} bytes after {rows:,} rows"
    )
print(
    f"the weights differ by at most "
    f"{np.abs(ours('rows', 3000)[1].loc['weight'].numpy() - peer.w).max():.1e}"
)
