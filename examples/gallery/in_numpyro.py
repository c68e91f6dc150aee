"""The gallery's models, as a NumPyro user writes them. Nothing here knows of bayes_cl."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import OrderedTransform
from numpyro.infer.reparam import LocScaleReparam


def kidiq(mom_iq, kid_score=None):
    beta = numpyro.sample("beta", dist.ImproperUniform(constraints.real, (), (2,)))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    with numpyro.plate("children", len(mom_iq)):
        numpyro.sample("obs", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)


def earnings(height, earn=None):
    beta = numpyro.sample("beta", dist.ImproperUniform(constraints.real, (), (2,)))
    sigma = numpyro.sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
    numpyro.sample("obs", dist.Normal(beta[0] + beta[1] * height, sigma), obs=earn)


def kilpisjarvi(N, x, y=None):
    alpha = numpyro.sample("alpha", dist.Normal(9.3129, 100))
    beta = numpyro.sample("beta", dist.Normal(0, 1 / 30))
    sigma = numpyro.sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
    with numpyro.plate("years", N):
        numpyro.sample("obs", dist.Normal(alpha + beta * x, sigma), obs=y)


def diamonds(x, y=None):
    b = numpyro.sample("b", dist.Normal(0, 1).expand([x.shape[1]]).to_event(1))
    intercept = numpyro.sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    with numpyro.plate("diamonds", len(x)):
        numpyro.sample("obs", dist.Normal(intercept + x @ b, sigma), obs=y)


def ar5(lag, y=None):
    alpha = numpyro.sample("alpha", dist.Normal(0, 10))
    with numpyro.plate("lags", lag.shape[1]):
        beta = numpyro.sample("beta", dist.Normal(0, 10))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    with numpyro.plate("times", len(lag)):
        numpyro.sample("obs", dist.Normal(alpha + lag @ beta, sigma), obs=y)


def mixture(y):
    mu = numpyro.sample("mu", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    numpyro.factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    with numpyro.plate("components", 2):
        sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    theta = numpyro.sample("theta", dist.Beta(5, 5))
    with numpyro.plate("data", len(y)):
        z = numpyro.sample("z", dist.Bernoulli(1 - theta), infer={"enumerate": "parallel"})
        numpyro.sample("obs", dist.Normal(mu[z], sigma[z]), obs=y)


@numpyro.handlers.reparam(config={"theta": LocScaleReparam(0)})
def eight_schools(J, school, sigma, y=None):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", J):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
    with numpyro.plate("trials", len(school)):
        numpyro.sample("obs", dist.Normal(theta[school], sigma), obs=y)


def radon(county, floor, n_counties, log_radon=None):
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    sigma_a = numpyro.sample("sigma_a", dist.HalfNormal(1))
    beta = numpyro.sample("beta", dist.Normal(0, 10))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    with numpyro.plate("counties", n_counties):
        z = numpyro.sample("z", dist.Normal(0, 1))
        alpha = numpyro.deterministic("alpha", mu + sigma_a * z)
    with numpyro.plate("homes", len(floor)):
        numpyro.sample("obs", dist.Normal(alpha[county] + beta * floor, sigma), obs=log_radon)


def radon_centred(county, floor, n_counties, log_radon=None):
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    sigma_a = numpyro.sample("sigma_a", dist.HalfNormal(1))
    beta = numpyro.sample("beta", dist.Normal(0, 10))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    with numpyro.plate("counties", n_counties):
        alpha = numpyro.sample("alpha", dist.Normal(mu, sigma_a))
    with numpyro.plate("homes", len(floor)):
        numpyro.sample("obs", dist.Normal(alpha[county] + beta * floor, sigma), obs=log_radon)


def wells(dist_100, arsenic, educ, assoc, switched=None):
    alpha = numpyro.sample("alpha", dist.Normal(0, 5))
    beta = numpyro.sample("beta", dist.Normal(0, 2.5), sample_shape=(4,))
    logits = alpha + jnp.stack([dist_100, arsenic, educ / 4, assoc], -1) @ beta
    with numpyro.plate("households", len(arsenic)):
        numpyro.sample("obs", dist.Bernoulli(logits=logits), obs=switched)


def claims(age, exposure, count=None):
    a = numpyro.sample("a", dist.Normal(0, 2))
    b = numpyro.sample("b", dist.Normal(0, 1))
    with numpyro.plate("policies", len(age)):
        rate = numpyro.deterministic("rate", jnp.exp(a + b * age))
        numpyro.sample("obs", dist.Poisson(rate * exposure), obs=count)


def survival(treated, censored, time=None):
    a = numpyro.sample("a", dist.Normal(0, 2))
    b = numpyro.sample("b", dist.Normal(0, 1))
    rate = jnp.exp(a + b * treated)
    numpyro.sample("obs", dist.Exponential(rate).mask(~censored), obs=time)
    numpyro.factor("survived", jnp.where(censored, -rate * time, 0).sum())


def two_outcomes(dose, weighed, weight=None, recovered=None):
    a = numpyro.sample("a", dist.Normal(0, 2).expand([2]))
    effect = numpyro.sample("effect", dist.Normal(0, 1))
    sigma = numpyro.sample("sigma", dist.Exponential(1))
    with numpyro.plate("patients", len(dose)):
        gain = dist.Normal(a[0] + effect * dose, sigma)
        numpyro.sample("weight", gain, obs=weight, obs_mask=weighed)
        numpyro.sample("recovered", dist.Bernoulli(logits=a[1] + effect * dose), obs=recovered)


def correlations(data):
    d = data.shape[1]
    scale = numpyro.sample("scale", dist.HalfNormal(2 * jnp.ones(d)))
    root = numpyro.sample("root", dist.LKJCholesky(d, 2.0))
    numpyro.deterministic("rho", (root @ root.T)[0, 1:])
    with numpyro.plate("rows", len(data)):
        normal = dist.MultivariateNormal(jnp.zeros(d), scale_tril=scale[:, None] * root)
        numpyro.sample("obs", normal, obs=data)


def ratings(quality, stars=None):
    b = numpyro.sample("b", dist.Normal(0, 2))
    ordered = dist.TransformedDistribution(dist.Normal(0, 1).expand([3]), OrderedTransform())
    cuts = numpyro.sample("cuts", ordered)
    with numpyro.plate("reviews", len(quality)):
        numpyro.sample("obs", dist.OrderedLogistic(b * quality, cuts), obs=stars)


def die(rolls):
    faces = numpyro.sample("faces", dist.Dirichlet(jnp.ones(6)))
    with numpyro.plate("rolls", len(rolls)):
        numpyro.sample("obs", dist.Categorical(faces), obs=rolls)
