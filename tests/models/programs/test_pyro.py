import pyro
import pyro.distributions as dist
import pytest
import torch
from known import learn, prepared
from torch.testing import assert_close

import bayes_cl as bcl

X = torch.linspace(-1, 1, 12, dtype=torch.float64)


def constrained(x, y=None):
    top = pyro.sample("top", dist.Gamma(2.0, 1.0))
    scale = pyro.sample("scale", dist.Uniform(0.0, top))
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
    pyro.deterministic("twice", 2 * scale)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(shares[0] * x, scale), obs=y)


def test_samples_lie_in_the_models_own_space():
    draws = learn(
        bcl.from_pyro(constrained), bcl.Laplace(), [(X, X / 2 + 0.3 * torch.randn(12))]
    ).sample(200)
    assert ((draws["scale"] > 0) & (draws["scale"] < draws["top"])).all()
    assert draws["shares"].shape == (200, 3)
    assert_close(draws["shares"].sum(1), torch.ones(200, dtype=torch.float64))


def test_the_unconstrained_prior_integrates_to_one():
    def program(x, y=None):
        top = pyro.sample("top", dist.Gamma(2.0, 1.0))
        pyro.sample("y", dist.Normal(x, pyro.sample("scale", dist.Uniform(0.0, top))), obs=y)

    model = bcl.from_pyro(program)
    top, scale = torch.cartesian_prod(*[torch.linspace(-14, 14, 141).double()] * 2).T
    density = model.log_prior(
        {"top": top, "scale": scale}, [prepared(model, X, X)], ["top", "scale"]
    ).exp()
    assert float(density.sum()) * 0.2**2 == pytest.approx(1, abs=1e-4)


def discrete(x, y=None):
    pyro.sample("y", dist.Normal(x * pyro.sample("switch", dist.Bernoulli(0.5)), 1.0), obs=y)


def per_datum(x, y=None):
    for row in pyro.plate("rows", len(x)):
        own = pyro.sample(f"own {row}", dist.Normal(0.0, 1.0))
        pyro.sample(f"y {row}", dist.Normal(own, 1.0), obs=y[row])


def with_param(x, y=None):
    pyro.sample(
        "y",
        dist.Normal(
            pyro.sample("a", dist.Normal(0.0, 1.0)) + pyro.param("b", torch.zeros(())), 1.0
        ),
        obs=y,
    )


def peeking(x, y=None):
    pyro.sample(
        "y", dist.Normal(pyro.sample("level", dist.Normal(y.mean(), 1.0)) + 0 * x, 1.0), obs=y
    )


def broadcasting(x, y=None):
    pyro.sample("y", dist.Normal(pyro.sample("a", dist.Normal(0.0, 1.0)) * x[:, None], 1.0), obs=y)


def counts(x, y=None):
    pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Gamma(1.0, 1.0)) + 0 * x), obs=y)


@pytest.mark.parametrize(
    "program, message",
    [
        (discrete, "'switch' is discrete"),
        (per_datum, "'own 32' grows with the rows"),
        (with_param, "'b' is a pyro.param"),
        (peeking, "'level' depends on the data"),
        (broadcasting, "one term for each row"),
        (counts, "row 0 .* out of range"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(program, message):
    with pytest.raises(ValueError, match=message):
        learn(bcl.from_pyro(program), bcl.VCL(), [(X, X)])
    assert not pyro.get_param_store().keys()


def test_a_program_may_branch_on_a_latent():
    def program(x, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(slope * x if slope > 0 else 0 * x, 1.0).to_event(1), obs=y)

    model = bcl.from_pyro(program)
    found = model.log_likelihood(
        {"slope": torch.tensor([2.0, -2.0]).double()}, prepared(model, X, X)
    )
    assert_close(found, dist.Normal(torch.stack([2 * X, 0 * X]), 1.0).log_prob(X))


def groups(x, y=None, head=0):
    centre = pyro.sample("centre", dist.Normal(x.new_zeros(()), 2.0))
    effect = pyro.sample(f"effect {head}", dist.Normal(centre, 1.0))
    pyro.sample("y", dist.Normal(effect + 0 * x, 1.0), obs=y)


@pytest.mark.parametrize("scheme", [bcl.Laplace(), bcl.ADF()])
def test_a_hierarchy_is_carried_jointly_and_new_heads_hang_from_it(scheme):
    heads, y = torch.tensor([0, 1, 0]), torch.randn(3, 12, dtype=torch.float64) + 3
    posterior = learn(
        bcl.from_pyro(groups), scheme, [(X, row, int(h)) for row, h in zip(y, heads, strict=True)]
    ).posterior
    each = heads.repeat_interleave(12)
    covariance = (4 + (each[:, None] == each) + torch.eye(36)).double()
    gain = torch.linalg.solve(covariance, torch.full((36,), 4.0, dtype=torch.float64))
    assert_close(posterior.loc["centre"], gain @ y.flatten())
    assert_close(posterior.variance["centre"], 4 - 4 * gain.sum())


def test_a_diagonal_covariance_says_that_it_cuts_the_hierarchy():
    with pytest.warns(
        bcl.InferenceWarning, match="'effect 0' loose from its hyperparameter centre"
    ):
        learn(bcl.from_pyro(groups), bcl.VCL(epochs=5), [(X, X, 0)])
