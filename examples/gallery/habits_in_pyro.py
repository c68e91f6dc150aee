"""Models whose rows depend on each other, or that need their data as plain arrays, in Pyro."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.ops.indexing import Vindex
from torch.nn.functional import pad


def gaussian_process(x, y=None):
    height = pyro.sample("height", dist.LogNormal(0.0, 0.5))
    width = pyro.sample("width", dist.LogNormal(0.0, 0.5))
    noise = pyro.sample("noise", dist.LogNormal(-1.0, 0.5))
    kernel = height**2 * torch.exp(-(((x[:, None] - x) / width) ** 2) / 2)
    covariance = kernel + noise**2 * torch.eye(len(x))
    pyro.sample("obs", dist.MultivariateNormal(x.new_zeros(len(x)), covariance), obs=y)


def adstock(spend, sales=None):
    base = pyro.sample("base", dist.Normal(0.0, 5.0))
    effect = pyro.sample("effect", dist.HalfNormal(2.0))
    decay = pyro.sample("decay", dist.Beta(2.0, 2.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    stock = pad(spend, (5, 0)).unfold(0, 6, 1) @ decay ** torch.arange(5, -1, -1)
    with pyro.plate("weeks", len(spend)):
        pyro.sample("obs", dist.Normal(base + effect * stock, sigma), obs=sales)


def random_walk(y):
    drift = pyro.sample("drift", dist.LogNormal(0.0, 0.5))
    times = torch.arange(1, len(y) + 1).to(y)
    root = drift * (times[:, None] >= times).to(y)
    level = pyro.sample("level", dist.MultivariateNormal(0 * times, scale_tril=root))
    pyro.sample("obs", dist.Normal(level, 0.3).to_event(1), obs=y)


def smoothing(reset, y):
    gain = pyro.sample("gain", dist.Beta(2.0, 2.0))
    sigma = pyro.sample("sigma", dist.LogNormal(0.0, 1.0))
    level = 0.0
    for time in range(len(y)):
        mean = 0.0 if reset[time] else level
        seen = pyro.sample(f"obs {time}", dist.Normal(mean, sigma), obs=y[time])
        level = mean + gain * (seen - mean)


def hidden_rate(count):
    usual = pyro.sample("usual", dist.Normal(3.0, 1.0))
    memory = pyro.sample("memory", dist.Beta(8.0, 8.0))
    path = [usual]
    for time in pyro.markov(range(len(count))):
        mean = usual + memory * (path[-1] - usual)
        path.append(pyro.sample(f"log_rate {time}", dist.Normal(mean, 0.4)))
        pyro.sample(f"obs {time}", dist.Poisson(path[-1].exp()), obs=count[time])
    pyro.deterministic("path", torch.stack(path[1:]))


def centred(x, y=None):
    spread = y.std(correction=0)
    level = pyro.sample("level", dist.Normal(y.mean(), 2.5 * spread))
    slope = pyro.sample("slope", dist.Normal(0.0, 2.5 * spread / x.std(correction=0)))
    sigma = pyro.sample("sigma", dist.Exponential(1 / spread))
    with pyro.plate("rows", len(x)):
        pyro.sample("obs", dist.Normal(level + slope * (x - x.mean()), sigma), obs=y)


def unique_groups(group, y=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    with pyro.plate("groups", len(np.unique(group))):
        level = pyro.sample("level", dist.Normal(mu, 1.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(group)):
        pyro.sample("obs", dist.Normal(level[group], sigma), obs=y)


def group_shape(group, y=None):
    level = pyro.sample("level", dist.Normal(0.0, 2.0).expand(group.shape).to_event(1))
    sigma = pyro.sample("sigma", dist.LogNormal(0.0, 0.3))
    with pyro.plate("rows", len(group)):
        pyro.sample("obs", dist.Normal(level[group], sigma), obs=y)


def imputed(x, y=None):
    gaps = x.isnan().nonzero()[:, 0]
    typical = pyro.sample("typical", dist.Normal(0.0, 2.0))
    fills = pyro.sample(
        "fills", dist.Normal(typical, 1.0).expand([len(gaps)]).to_event(1).mask(False)
    )
    x = x.clone()
    x[gaps] = fills
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    sigma = pyro.sample("sigma", dist.LogNormal(0.0, 0.5))
    with pyro.plate("rows", len(x)):
        pyro.sample("covariate", dist.Normal(typical, 1.0), obs=x)
        pyro.sample("obs", dist.Normal(slope * x, sigma), obs=y)


def overdispersed(count):
    usual = pyro.sample("usual", dist.Normal(3.0, 1.0))
    spread = pyro.sample("spread", dist.LogNormal(-0.5, 0.3))
    with pyro.plate("rows", len(count)):
        log_rate = pyro.sample("log_rate", dist.Normal(usual, spread))
        pyro.sample("obs", dist.Poisson(log_rate.exp()), obs=count)


def annotations(annotator, label):
    classes = int(label.max()) + 1
    share = pyro.sample("share", dist.Dirichlet(5 * torch.ones(classes)))
    with pyro.plate("annotators", len(annotator.unique()), dim=-2), pyro.plate("classes", classes):
        confusion = pyro.sample("confusion", dist.Dirichlet(3 + 9 * torch.eye(classes)))
    with pyro.plate("items", len(label), dim=-2):
        truth = pyro.sample("truth", dist.Categorical(share), infer={"enumerate": "parallel"})
        with pyro.plate("positions", label.shape[1]):
            chances = Vindex(confusion)[annotator, truth, :]
            pyro.sample("obs", dist.Categorical(chances), obs=label)


def two_sets(dose, response, blank):
    offset = pyro.sample("offset", dist.Normal(0.0, 2.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    with pyro.plate("samples", len(dose)):
        pyro.sample("treated", dist.Normal(offset + slope * dose, sigma), obs=response)
    with pyro.plate("blanks", len(blank)):
        pyro.sample("untreated", dist.Normal(offset, sigma), obs=blank)
