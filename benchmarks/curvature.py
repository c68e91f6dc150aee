"""A curvature pass over a 784-100-100-10 network, beside laplace-torch's defaults."""

import time

import torch
from laplace import Laplace
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bayes_cl as bcl
from bayes_cl.task import Task

torch.manual_seed(0)
net = nn.Sequential(
    nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10)
)
model = bcl.from_module(net, bcl.likelihoods.Categorical())

for ours, theirs, rows in [("kronecker", "kron", 60_000), ("diagonal", "diag", 1_000)]:
    x, y = torch.rand(rows, 784), torch.randint(10, (rows,))
    peer = Laplace(net, "classification", subset_of_weights="all", hessian_structure=theirs)
    loader = DataLoader(TensorDataset(x, y), batch_size=256)
    model.curvature(model.weights(None), [Task(x[:256], y[:256])], ours)  # both are warmed up
    peer.fit(DataLoader(TensorDataset(x[:8], y[:8]), batch_size=8))

    began = time.perf_counter()
    blocks = model.curvature(model.weights(None), [Task(x, y)], ours)
    for block in blocks:
        block.precision.logdet()  # the peer's fit includes its eigendecompositions
    middle = time.perf_counter()
    peer.fit(loader)
    own, other = middle - began, time.perf_counter() - middle
    print(
        f"{ours}, {rows:,} rows: ours {own:.3f} s, "
        f"laplace-torch {other:.1f} s, {other / own:.1f} × ours"
    )

diagonal = torch.cat([block.precision.values for block in blocks])
print(
    f"the two diagonals differ by "
    f"{float((diagonal - peer.H).norm() / peer.H.norm()):.1e} of their norm"
)
