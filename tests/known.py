"""Small problems whose answers are known without the library."""

import itertools
import math

import pyro
import pyro.distributions as dist
import torch
from torch import nn

import bayes_cl as bcl
from bayes_cl.task import Task

NOISE, PRIOR_SCALE = 0.5, 2.0


def linear_tasks(count=3, rows=20, width=3):
    """Correlated inputs whose mean shifts from task to task, in float64."""
    generator = torch.Generator().manual_seed(1)
    tasks = []
    for index in range(count):
        x = torch.randn(rows, width, generator=generator, dtype=torch.float64)
        x = x + x[:, :1] + index
        noise = NOISE * torch.randn(rows, generator=generator, dtype=torch.float64)
        tasks.append((x, x @ torch.linspace(-1, 2, width).double() + 0.7 + noise))
    return tasks


def linear_module(width=3):
    return bcl.from_module(
        nn.Linear(width, 1).double(), bcl.likelihoods.Gaussian(NOISE), PRIOR_SCALE
    )


def linear_program(x, y=None):
    weight = pyro.sample("weight", dist.Normal(x.new_zeros(x.shape[1]), PRIOR_SCALE).to_event(1))
    bias = pyro.sample("bias", dist.Normal(x.new_zeros(()), PRIOR_SCALE))
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", dist.Normal(x @ weight + bias, NOISE), obs=y)


def design(x):
    return torch.cat([x, x.new_ones(len(x), 1)], 1)


def conjugate(tasks, powers=None):
    """The mean and covariance of (weight, bias), and the log evidence."""
    x, y = design(torch.cat([x for x, _ in tasks])), torch.cat([y for _, y in tasks])
    powers = torch.tensor(powers or [1.0] * len(tasks), dtype=x.dtype)
    weights = powers.repeat_interleave(torch.tensor([len(y) for _, y in tasks])) / NOISE**2
    covariance = torch.linalg.inv(
        x.T @ (weights[:, None] * x) + torch.eye(x.shape[1]) / PRIOR_SCALE**2
    )
    marginal = dist.MultivariateNormal(
        torch.zeros_like(y), PRIOR_SCALE**2 * x @ x.T + torch.diag(1 / weights)
    )
    return covariance @ x.T @ (weights * y), covariance, float(marginal.log_prob(y))


def moments(posterior):
    """The flat mean and the covariance, with the weight before the bias."""
    gaussian = (
        posterior.gaussian() if isinstance(posterior, bcl.posteriors.Particles) else posterior
    )
    order = gaussian.layout.positions(sorted(gaussian.loc, reverse=True))
    return gaussian.layout.flatten(gaussian.loc)[order], gaussian.covariance()[order][:, order]


def learn(model, scheme, tasks, **options):
    learner = bcl.Learner(model, scheme, **options)
    for task in tasks:
        learner.update(*task)
    return learner


def prepared(model, x, y, head=None):
    return model.prepare(Task(x, y, head))


def mlp(*sizes):
    layers = [
        part for shape in itertools.pairwise(sizes) for part in (nn.Linear(*shape), nn.ReLU())
    ]
    return nn.Sequential(*layers[:-1])


def grid_moments(log_density, *axes):
    """The log mass, mean and covariance of an unnormalised density, by brute force on a grid."""
    lines = [torch.linspace(*axis, dtype=torch.float64) for axis in axes]
    points = torch.cartesian_prod(*lines).view(-1, len(axes))
    values = log_density(points)
    weights = values.softmax(0)
    mean = weights @ points
    cell = sum(math.log(line[1] - line[0]) for line in lines)
    return (
        float(values.logsumexp(0)) + cell,
        mean,
        (points - mean).T @ (weights[:, None] * (points - mean)),
    )


def same(first, second):
    """Whether two posteriors are equal to the last bit in their means and variances."""
    return list(first.mean) == list(second.mean) and all(
        first.mean[name].equal(second.mean[name])
        and first.variance[name].equal(second.variance[name])
        for name in first.mean
    )


# Every scheme, set to learn a few dozen rows quickly.
SCHEMES = {
    "vcl": bcl.VCL(epochs=40, lr=0.1),
    "vcl-full": bcl.VCL(epochs=40, lr=0.1, covariance="full"),
    "vcl-kronecker": bcl.VCL(epochs=10, covariance="kronecker"),
    "laplace": bcl.Laplace(epochs=60, lr=0.05),
    "adf": bcl.ADF(),
    "smc": bcl.SMC(particles=100, moves=2),
    "smc-gaussian": bcl.SMC(particles=100, moves=2, keep_data=False),
    "owm": bcl.OWM(epochs=60),
    "ewc": bcl.EWC(epochs=60, lr=0.05, strength=1),
    "si": bcl.SI(epochs=60, lr=0.05),
    "joint": bcl.Joint(epochs=60, lr=0.05),
}
