"""Outside a support there is no density, wherever in a program the density is asked for."""

import numpy as np
import numpyro
import pyro
import pytest
import torch
from engines_alike import NUMPYRO, PYRO, both_engines, fitted
from scipy import stats

import bayes_cl as bcl

Y = np.array([0.5, 1.0, 2.0, 4.0])


def terms(model, value, **data):
    task = bcl.Learner(model, bcl.Laplace()).read(data, None, None, {})
    theta = {"theta": torch.tensor([value], dtype=torch.float64)}
    return model.log_likelihood(theta, task)[0].numpy()


def theta_of(ppl):
    return ppl.sample("theta", ppl.dist.Normal(0.0, 3.0))


@both_engines
@pytest.mark.parametrize("form", ["shifted value", "transform", "by hand"])
def test_a_latent_can_push_a_row_out_of_its_support(ppl, form):
    waiting = ppl.dist.Exponential(1.0).expand([1])  # made before any run, as a PyroSample's is

    def program(y):
        onset = theta_of(ppl)
        if form == "shifted value":
            ppl.sample("obs", waiting, obs=y - onset)
        elif form == "transform":
            shift = ppl.dist.transforms.AffineTransform(onset, 1.0)
            ppl.sample("obs", ppl.dist.TransformedDistribution(waiting, [shift]), obs=y)
        else:
            ppl.factor("fit", waiting.log_prob(y - onset))

    assert terms(ppl.model(program), 1.5, y=Y) == pytest.approx(stats.expon(1.5).logpdf(Y))


@pytest.mark.parametrize(
    ("ppl", "dist"), [(NUMPYRO, NUMPYRO.dist), (PYRO, PYRO.dist), (PYRO, torch.distributions)]
)
def test_a_component_counts_only_within_its_support(ppl, dist):
    def program(y):
        signal = dist.Normal(theta_of(ppl), 1.0).log_prob(y)
        glitch = dist.Pareto(1.5, 2.0).log_prob(y)
        ppl.factor("fit", ppl.xp.logaddexp(signal, glitch))

    expected = np.log(stats.norm(0.3).pdf(Y) + stats.pareto(2, scale=1.5).pdf(Y))
    assert terms(ppl.model(program), 0.3, y=Y) == pytest.approx(expected)


def test_an_impossible_component_does_not_spoil_the_gradient_in_pyro():
    def program(y):
        theta = theta_of(PYRO)
        late = PYRO.dist.Gamma(theta.exp(), 1.0).log_prob(y - 1.5)
        pyro.factor("fit", torch.logaddexp(PYRO.dist.Normal(0.0, 1.0).log_prob(y), late))

    grid = np.linspace(-3, 3, 6001)
    mixed = stats.norm.pdf(Y) + stats.gamma(np.exp(grid[:, None])).pdf(Y - 1.5)
    mode = grid[(np.log(mixed).sum(1) + stats.norm(0, 3).logpdf(grid)).argmax()]
    learner = fitted(bcl.from_pyro(program), {"y": Y}, check=False)
    assert float(learner.posterior.mean["theta"]) == pytest.approx(mode, abs=1e-3)


def test_a_parameter_that_pyro_would_refuse_has_no_density():
    def program(x, y):
        pyro.sample("obs", PYRO.dist.Poisson(theta_of(PYRO) + x), obs=y)

    found = terms(bcl.from_pyro(program), -1.5, x=Y, y=0 * Y)
    assert found == pytest.approx([-np.inf, -np.inf, -0.5, -2.5])


@both_engines
def test_a_distribution_that_is_told_not_to_validate_takes_any_value(ppl):
    def program(y):
        fn = ppl.dist.Bernoulli(logits=theta_of(ppl), validate_args=False)
        with ppl.plate("rows", len(y)):
            ppl.sample("obs", fn, obs=y)

    expected = 0.3 * Y / 5 - np.log1p(np.exp(0.3))
    assert terms(ppl.model(program), 0.3, y=Y / 5) == pytest.approx(expected)


def test_gaps_are_left_to_a_distribution_that_marginalises_them():
    def program(y):
        mean = theta_of(PYRO).expand(2)
        pyro.sample("obs", PYRO.dist.NanMaskedMultivariateNormal(mean, torch.eye(2).to(y)), obs=y)

    y = np.array([[0.5, np.nan], [1.0, 2.0], [np.nan, np.nan]])
    expected = np.nansum(stats.norm(0.3).logpdf(y), 1)
    assert terms(bcl.from_pyro(program), 0.3, y=y) == pytest.approx(expected)


@both_engines
def test_a_latent_that_rounding_puts_outside_its_support_keeps_its_density(ppl):
    def program(y):
        shares = ppl.sample("shares", ppl.dist.Dirichlet(ppl.xp.ones(3000)))
        ppl.sample("obs", ppl.dist.Normal(shares[0], 1.0), obs=y)

    model = ppl.model(program)
    task = bcl.Learner(model, bcl.Laplace()).read({"y": Y.astype(np.float32)}, None, None, {})
    assert model.log_prior({"shares": torch.randn(16, 2999)}, [task], ["shares"]).isfinite().all()


@both_engines
@pytest.mark.parametrize("scheme", [bcl.Laplace(), bcl.VCL(epochs=2)], ids=["laplace", "vcl"])
def test_the_users_validation_setting_neither_changes_nor_matters(ppl, scheme, monkeypatch):
    def program(y):
        ppl.sample("obs", ppl.dist.Exponential(ppl.xp.exp(theta_of(ppl))), obs=y)

    base = torch.distributions.Distribution if ppl is PYRO else numpyro.distributions.Distribution
    monkeypatch.setattr(base, "_validate_args", False)  # as set_default_validate_args does
    own = torch.distributions.Exponential.log_prob
    fitted(ppl.model(program), {"y": Y}, scheme=scheme, check=False)
    with pytest.raises(bcl.InputError, match="out of range"):
        fitted(ppl.model(program), {"y": -Y}, scheme=scheme)
    assert base._validate_args is False
    assert torch.distributions.Exponential.log_prob is own


def test_a_distribution_that_is_defined_during_an_update_is_guarded_and_then_restored():
    kinds = []

    def program(y):
        class Waiting(pyro.distributions.TorchDistribution):
            arg_constraints = {}  # noqa: RUF012
            support = torch.distributions.constraints.positive

            def log_prob(self, value):
                return -value

        kinds.append(Waiting)
        pyro.factor("obs", Waiting(y.shape).log_prob(y - theta_of(PYRO)))

    found = terms(bcl.from_pyro(program), 1.5, y=Y + 1)
    assert found.tolist() == [-np.inf, -0.5, -1.5, -3.5]
    assert not any(hasattr(kind.log_prob, "__wrapped__") for kind in kinds)
    assert "__init_subclass__" not in vars(torch.distributions.Distribution)
