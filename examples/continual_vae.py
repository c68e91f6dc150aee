"""A VAE learns the small digits one after another, and then draws each of them.

bayes_cl/experiments/presets/vae.py is the same model at the size of Nguyen et al. (2018).
"""

import math
import warnings

import pyro
import pyro.distributions as dist
import torch
from torch import nn

import bayes_cl as bcl
from bayes_cl.data.images import digits

warnings.simplefilter("ignore", bcl.InferenceWarning)  # the fits are kept short
torch.manual_seed(0)
LATENTS = 4
encoder = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2 * LATENTS))
own = nn.Sequential(nn.Linear(LATENTS, 64), nn.Tanh())
shared = nn.Linear(64, 64)


def model(x):
    pyro.module("own", own)
    pyro.module("shared", shared)
    with pyro.plate("images", len(x)):
        z = pyro.sample("z", dist.Normal(torch.zeros(LATENTS), 1.0).to_event(1))
        pixels = pyro.deterministic("pixels", shared(own(z)).sigmoid(), event_dim=1)
        pyro.sample("image", dist.Bernoulli(pixels).to_event(1), obs=x)


def guide(x):
    pyro.module("encoder", encoder)
    loc, log_scale = encoder(x).chunk(2, -1)
    with pyro.plate("images", len(x)):
        pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))


(x, y), (test_x, test_y) = digits()
vae = bcl.from_pyro(model, guide=guide, bayesian="shared", points="own")
schemes = {
    "fine-tuning": bcl.FineTune(epochs=75, lr=0.02),
    "VCL": bcl.VCL(epochs=75, lr=0.02, initial_variance=math.exp(-8), precondition=False),
    "Kronecker Laplace": bcl.Laplace(covariance="kronecker", epochs=75, lr=0.02),
}
for name, scheme in schemes.items():
    learner = bcl.Learner(vae, scheme)
    for digit in range(5):
        learner.update(x[y == digit], head=digit)
    zeros = test_x[test_y == 0]
    log_prob, ess = learner.predict(zeros, head=0, draws=100).importance(zeros)
    print(f"\n{name}: the zeros now have {log_prob.mean():.1f} nats a row (ESS {ess.mean():.0f})")
    pictures = [learner.generate(1, head=digit)["pixels"].view(8, 8) for digit in range(5)]
    for line in torch.cat(pictures, 1):
        print("".join(2 * " .+#"[int(3.99 * pixel)] for pixel in line))
