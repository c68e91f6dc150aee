"""The programs of the benchmark, as a user would write them."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as nd
import pyro
import pyro.distributions as dist


def crossed(centred=True):
    def ratings(rater, rated, n_raters, n_rated, x=None, y=None):
        mean = pyro.sample("intercept", dist.Normal(0.0, 10.0))
        if x is not None:
            mean = mean + x * pyro.sample("slope", dist.Normal(0.0, 10.0))
        names = "sd_raters", "sd_rated", "sd_noise"
        sd_raters, sd_rated, noise = (pyro.sample(name, dist.HalfNormal(2.0)) for name in names)
        with pyro.plate("raters", n_raters):
            u = pyro.sample("u", dist.Normal(0.0, sd_raters))
        with pyro.plate("items", n_rated):
            v = pyro.sample("v", dist.Normal(0.0, sd_rated if centred else 1.0))
        v = v if centred else sd_rated * v
        with pyro.plate("rows", len(rater)):
            pyro.sample("y", dist.Normal(mean + u[rater] + v[rated], noise), obs=y)

    return ratings


def one_way(group, n_groups, y=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau, noise = (pyro.sample(name, dist.HalfNormal(2.0)) for name in ("tau", "noise"))
    with pyro.plate("groups", n_groups):
        a = pyro.sample("a", dist.Normal(mu, tau))
    with pyro.plate("rows", len(group)):
        pyro.sample("y", dist.Normal(a[group], noise), obs=y)


def sleep(subject, days, y=None):
    beta = numpyro.sample("beta", nd.Normal(jnp.array([250.0, 0.0]), 100.0).to_event(1))
    tau = numpyro.sample("tau", nd.HalfNormal(50.0).expand([2]).to_event(1))
    root = numpyro.sample("root", nd.LKJCholesky(2, 2.0))
    noise = numpyro.sample("noise", nd.HalfNormal(50.0))
    with numpyro.plate("subjects", 18):
        z = numpyro.sample("z", nd.Normal().expand([2]).to_event(1))
    own = beta + z @ (tau[:, None] * root).T
    with numpyro.plate("rows", len(subject)):
        numpyro.sample("y", nd.Normal(own[subject, 0] + own[subject, 1] * days, noise), obs=y)


def logistic(student, lecturer, service, n_students, n_lecturers, y=None):
    beta = numpyro.sample("beta", nd.Normal(0.0, 3.0).expand([2]).to_event(1))
    tau = numpyro.sample("tau", nd.HalfNormal(2.0).expand([2]).to_event(1))
    with numpyro.plate("students", n_students):
        u = numpyro.sample("u", nd.Normal())
    with numpyro.plate("lecturers", n_lecturers):
        v = numpyro.sample("v", nd.Normal())
    logits = beta[0] + beta[1] * service + tau[0] * u[student] + tau[1] * v[lecturer]
    with numpyro.plate("rows", len(student)):
        numpyro.sample("y", nd.Bernoulli(logits=logits), obs=y)
