"""The gallery's models, as a Pyro user writes them. Nothing here knows of bayes_cl."""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from pyro.distributions.transforms import OrderedTransform
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroSample
from torch import nn


def kidiq(mom_iq, kid_score=None):
    beta = pyro.sample("beta", dist.ImproperUniform(constraints.real, (), (2,)))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("children", len(mom_iq)):
        pyro.sample("obs", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)


def earnings(height, earn=None):
    beta = pyro.sample("beta", dist.Normal(torch.zeros(2), 1.0).to_event(1).mask(False))
    sigma = pyro.sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
    pyro.sample("obs", dist.Normal(beta[0] + beta[1] * height, sigma).to_event(1), obs=earn)


def kilpisjarvi(N, x, y=None):
    alpha = pyro.sample("alpha", dist.Normal(9.3129, 100.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 1 / 30))
    sigma = pyro.sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
    with pyro.plate("years", N):
        pyro.sample("obs", dist.Normal(alpha + beta * x, sigma), obs=y)


def diamonds(x, y=None):
    b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    intercept = pyro.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = pyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 10.0)))
    with pyro.plate("diamonds", len(x)):
        pyro.sample("obs", dist.Normal(intercept + x @ b, sigma), obs=y)


def ar5(lag, y=None):
    alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
    with pyro.plate("lags", lag.shape[1]):
        beta = pyro.sample("beta", dist.Normal(0.0, 10.0))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("times", len(lag)):
        pyro.sample("obs", dist.Normal(alpha + lag @ beta, sigma), obs=y)


def mixture(y):
    mu = pyro.sample("mu", dist.ImproperUniform(constraints.ordered_vector, (), (2,)))
    pyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    with pyro.plate("components", 2):
        sigma = pyro.sample("sigma", dist.HalfNormal(2.0))
    theta = pyro.sample("theta", dist.Beta(5.0, 5.0))
    with pyro.plate("data", len(y)):
        weights = torch.stack([theta, 1 - theta])
        z = pyro.sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
        pyro.sample("obs", dist.Normal(mu[z], sigma[z]), obs=y)


@pyro.poutine.reparam(config={"theta": LocScaleReparam(0.0)})
def eight_schools(J, school, sigma, y=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", J):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
    with pyro.plate("trials", len(school)):
        pyro.sample("obs", dist.Normal(theta[school], sigma), obs=y)


def radon(county, floor, n_counties, log_radon=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 10.0))
    sigma_a = pyro.sample("sigma_a", dist.HalfNormal(1.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    with pyro.plate("counties", n_counties):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
    alpha = pyro.deterministic("alpha", mu + sigma_a * z)
    with pyro.plate("homes", len(floor)):
        pyro.sample("obs", dist.Normal(alpha[county] + beta * floor, sigma), obs=log_radon)


def radon_centred(county, floor, n_counties, log_radon=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 10.0))
    sigma_a = pyro.sample("sigma_a", dist.HalfNormal(1.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    with pyro.plate("counties", n_counties):
        alpha = pyro.sample("alpha", dist.Normal(mu, sigma_a))
    with pyro.plate("homes", len(floor)):
        pyro.sample("obs", dist.Normal(alpha[county] + beta * floor, sigma), obs=log_radon)


class Wells(PyroModule):
    def __init__(self):
        super().__init__()
        self.alpha = PyroSample(dist.Normal(0.0, 5.0))
        self.beta = PyroSample(dist.Normal(0.0, 2.5).expand([4]).to_event(1))

    def forward(self, dist_100, arsenic, educ, assoc, switched=None):
        features = torch.stack([dist_100, arsenic, educ / 4, assoc], -1)
        logits = self.alpha + nn.functional.linear(features, self.beta)
        with pyro.plate("households", len(arsenic)):
            pyro.sample("obs", dist.Bernoulli(logits=logits), obs=switched)


wells = Wells()


def claims(age, exposure, count=None):
    a = pyro.sample("a", dist.Normal(0.0, 2.0))
    b = pyro.sample("b", dist.Normal(0.0, 1.0))
    with pyro.plate("policies", len(age), subsample_size=10) as batch:
        rate = torch.exp(a + b * age[batch]) * exposure[batch]
        pyro.sample("obs", dist.Poisson(rate), obs=count[batch])


def survival(treated, censored, time=None):
    a = pyro.sample("a", dist.Normal(0.0, 2.0))
    b = pyro.sample("b", dist.Normal(0.0, 1.0))
    rate = torch.exp(a + b * treated)
    with pyro.plate("patients", len(treated)), pyro.poutine.mask(mask=~censored):
        pyro.sample("obs", dist.Exponential(rate), obs=time)
    pyro.factor("survived", -(rate * time)[censored].sum())


def two_outcomes(dose, weighed, weight=None, recovered=None):
    a = pyro.sample("a", dist.Normal(0.0, 2.0).expand([2]).to_event(1))
    effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
    sigma = pyro.sample("sigma", dist.Exponential(1.0))
    with pyro.plate("patients", len(dose)):
        gain = dist.Normal(a[0] + effect * dose, sigma)
        pyro.sample("weight", gain, obs=weight, obs_mask=weighed)
        pyro.sample("recovered", dist.Bernoulli(logits=a[1] + effect * dose), obs=recovered)


def correlations(data):
    d = data.shape[1]
    scale = pyro.sample("scale", dist.HalfNormal(2 * data.new_ones(d)).to_event(1))
    root = pyro.sample("root", dist.LKJCholesky(d, data.new_tensor(2.0)))
    pyro.deterministic("rho", (root @ root.T)[0, 1:])
    with pyro.plate("rows", len(data)):
        normal = dist.MultivariateNormal(data.new_zeros(d), scale_tril=scale[:, None] * root)
        pyro.sample("obs", normal, obs=data)


def ratings(quality, stars=None):
    b = pyro.sample("b", dist.Normal(0.0, 2.0))
    ordered = dist.TransformedDistribution(dist.Normal(torch.zeros(3), 1.0), OrderedTransform())
    cuts = pyro.sample("cuts", ordered)
    with pyro.plate("reviews", len(quality)):
        pyro.sample("obs", dist.OrderedLogistic(b * quality, cuts), obs=stars)


def die(rolls):
    faces = pyro.sample("faces", dist.Dirichlet(torch.ones(6)))
    with pyro.plate("rolls", len(rolls)):
        pyro.sample("obs", dist.Categorical(faces), obs=rolls)
