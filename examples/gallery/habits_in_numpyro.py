"""Models whose rows depend on each other, or that need their data as plain arrays, in NumPyro."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import cond, scan
from numpyro.ops.indexing import Vindex


def gaussian_process(x, y=None):
    height = numpyro.sample("height", dist.LogNormal(0, 0.5))
    width = numpyro.sample("width", dist.LogNormal(0, 0.5))
    noise = numpyro.sample("noise", dist.LogNormal(-1, 0.5))
    kernel = height**2 * jnp.exp(-(((x[:, None] - x) / width) ** 2) / 2)
    covariance = kernel + noise**2 * jnp.eye(len(x))
    numpyro.sample("obs", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), obs=y)


def adstock(spend, sales=None):
    base = numpyro.sample("base", dist.Normal(0, 5))
    effect = numpyro.sample("effect", dist.HalfNormal(2))
    decay = numpyro.sample("decay", dist.Beta(2, 2))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    stock = jnp.convolve(spend, decay ** jnp.arange(6))[: len(spend)]
    numpyro.sample("obs", dist.Normal(base + effect * stock, sigma), obs=sales)


def random_walk(y):
    drift = numpyro.sample("drift", dist.LogNormal(0, 0.5))
    level = numpyro.sample("level", dist.GaussianRandomWalk(drift, len(y)))
    numpyro.sample("obs", dist.Normal(level, 0.3), obs=y)


def smoothing(reset, y):
    gain = numpyro.sample("gain", dist.Beta(2, 2))
    sigma = numpyro.sample("sigma", dist.LogNormal(0, 1))

    def step(level, row):
        reset, seen = row

        def observe(mean):
            numpyro.sample("obs", dist.Normal(mean, sigma), obs=seen)
            return mean

        mean = cond(reset, lambda level: observe(0 * level), observe, level)
        return mean + gain * (seen - mean), None

    scan(step, 0.0, (reset, y))


def hidden_rate(count):
    usual = numpyro.sample("usual", dist.Normal(3, 1))
    memory = numpyro.sample("memory", dist.Beta(8, 8))

    def step(last, seen):
        log_rate = numpyro.sample("log_rate", dist.Normal(usual + memory * (last - usual), 0.4))
        numpyro.sample("obs", dist.Poisson(jnp.exp(log_rate)), obs=seen)
        return log_rate, log_rate

    numpyro.deterministic("path", scan(step, usual, count)[1])


def centred(x, y=None):
    level = numpyro.sample("level", dist.Normal(y.mean(), 2.5 * y.std()))
    slope = numpyro.sample("slope", dist.Normal(0, 2.5 * y.std() / x.std()))
    sigma = numpyro.sample("sigma", dist.Exponential(1 / y.std()))
    numpyro.sample("obs", dist.Normal(level + slope * (x - x.mean()), sigma), obs=y)


def unique_groups(group, y=None):
    mu = numpyro.sample("mu", dist.Normal(0, 2))
    with numpyro.plate("groups", len(np.unique(group))):
        level = numpyro.sample("level", dist.Normal(mu, 1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    numpyro.sample("obs", dist.Normal(level[group], sigma), obs=y)


def group_shape(group, y=None):
    level = numpyro.sample("level", dist.Normal(0, 2), sample_shape=group.shape)
    sigma = numpyro.sample("sigma", dist.LogNormal(0, 0.3))
    numpyro.sample("obs", dist.Normal(level[group], sigma), obs=y)


def imputed(x, y=None):
    gaps = np.nonzero(np.isnan(x))[0]
    typical = numpyro.sample("typical", dist.Normal(0, 2))
    fills = numpyro.sample("fills", dist.Normal(typical, 1).expand([len(gaps)]).mask(False))
    x = jnp.asarray(x).at[gaps].set(fills)
    numpyro.sample("covariate", dist.Normal(typical, 1), obs=x)
    slope = numpyro.sample("slope", dist.Normal(0, 2))
    sigma = numpyro.sample("sigma", dist.LogNormal(0, 0.5))
    numpyro.sample("obs", dist.Normal(slope * x, sigma), obs=y)


def overdispersed(count):
    usual = numpyro.sample("usual", dist.Normal(3, 1))
    spread = numpyro.sample("spread", dist.LogNormal(-0.5, 0.3))
    with numpyro.plate("rows", len(count)):
        log_rate = numpyro.sample("log_rate", dist.Normal(usual, spread))
        numpyro.sample("obs", dist.Poisson(jnp.exp(log_rate)), obs=count)


def annotations(annotator, label):
    classes = int(np.max(label)) + 1
    share = numpyro.sample("share", dist.Dirichlet(5 * jnp.ones(classes)))
    with numpyro.plate("annotators", len(np.unique(annotator)), dim=-2):
        confusion = numpyro.sample("confusion", dist.Dirichlet(3 + 9 * jnp.eye(classes)))
    with numpyro.plate("items", len(label), dim=-2):
        truth = numpyro.sample("truth", dist.Categorical(share), infer={"enumerate": "parallel"})
        with numpyro.plate("positions", label.shape[1]):
            chances = Vindex(confusion)[annotator, truth, :]
            numpyro.sample("obs", dist.Categorical(chances), obs=label)


def two_sets(dose, response, blank):
    offset = numpyro.sample("offset", dist.Normal(0, 2))
    slope = numpyro.sample("slope", dist.Normal(0, 2))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    with numpyro.plate("samples", len(dose)):
        numpyro.sample("treated", dist.Normal(offset + slope * dose, sigma), obs=response)
    with numpyro.plate("blanks", len(blank)):
        numpyro.sample("untreated", dist.Normal(offset, sigma), obs=blank)
