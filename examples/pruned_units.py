"""How much of a network does mean-field VCL use, and is the rest really idle?"""

import arviz as az
import torch
from torch import nn

import bayes_cl as bcl

torch.manual_seed(0)
stream = bcl.data.split_digits()[:3]
network = bcl.MultiHead(nn.Sequential(nn.Linear(64, 50), nn.ReLU()), lambda: nn.Linear(50, 2))
model = bcl.from_module(network, bcl.likelihoods.Categorical(), prior_scale=1.0)

learner = bcl.Learner(model, bcl.VCL(start="fresh", epochs=300, lr=0.02, scale_lr=0.02))
history = []
for task in stream:
    learner.update(task.x, task.y, head=task.head)
    history.append(learner.snapshot())

result = bcl.pruning(history, stream)
print(result, result.module(), sep="\n\n")

# What each head makes of the unit that is farthest from its prior.
unit = result.final()["kl"].idxmax()
data = learner.to_arviz(sites="heads.*.weight", units={"unit_0": [unit]})
print(az.summary(data, kind="stats"))
