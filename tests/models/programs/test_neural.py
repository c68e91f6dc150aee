"""Amortised guides, Bayesian modules and point estimates in a Pyro program."""

import copy
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroParam
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.models.base import one_draw

pytestmark = pytest.mark.filterwarnings("ignore:VCL took only", "ignore:.*has not converged")

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(40, 3, generator=GENERATOR)
Y = X @ torch.tensor([1.0, -0.5, 0.2]) + 0.5 * torch.randn(40, generator=GENERATOR)
BITS = (torch.rand(2, 24, 6, generator=GENERATOR) < torch.tensor([0.2, 0.8])[:, None, None]).float()
QUICK = bcl.VCL(epochs=4, batch_size=8)


def effects(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 2.0))
    with pyro.plate("rows", len(y)):
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("obs", dist.Normal(mu + z, 2.0), obs=y)


def affine(y):
    loc = pyro.param("slope", torch.zeros(())) * y + pyro.param("shift", torch.zeros(()))
    scale = pyro.param("scale", torch.ones(()), constraint=dist.constraints.positive)
    with pyro.plate("rows", len(y)):
        pyro.sample("z", dist.Normal(loc, scale))


class VAE(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.encoder = nn.Linear(6, 4)
        self.decoder = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 6))

    def model(self, x):
        pyro.module("decoder", self.decoder)
        with pyro.plate("data", x.shape[0]):
            z = pyro.sample("latent", dist.Normal(x.new_zeros(len(x), 2), 1.0).to_event(1))
            probs = self.decoder(z).sigmoid()
            pyro.sample("obs", dist.Bernoulli(probs, validate_args=False).to_event(1), obs=x)

    def guide(self, x):
        pyro.module("encoder", self.encoder)
        with pyro.plate("data", x.shape[0]):
            loc, log_scale = self.encoder(x).chunk(2, -1)
            pyro.sample("latent", dist.Normal(loc, log_scale.exp()).to_event(1))

    def bayesian(self, **options):
        options = {"guide": self.guide, "bayesian": "decoder", "points": "decoder.0"} | options
        return bcl.from_pyro(self.model, **options)


def two_heads(model, scheme=QUICK, **options):
    learner = bcl.Learner(model, scheme, **options)
    for head, rows in enumerate(BITS):
        learner.update(rows, head=head)
    return learner


@pytest.mark.parametrize("scheme", [bcl.VCL(epochs=200, lr=0.05), bcl.Laplace(epochs=200, lr=0.05)])
def test_a_guide_gives_the_mean_field_of_the_sites_and_the_marginal_likelihood(scheme):
    learner = bcl.Learner(bcl.from_pyro(effects, guide=affine), scheme)
    y = 1 + 2 * Y
    learner.update(y=y)
    # The mean is exact. The guide cannot follow mu, so the precision is as if z were known.
    mean = learner.posterior.mean["mu"]
    variance = learner.posterior.variance["mu"]
    assert abs(mean - y.sum() / 5 / (1 / 4 + 40 / 5)) < 0.25 * variance.sqrt()
    assert float(variance) == pytest.approx(1 / (1 / 4 + 40 / 4), rel=0.15)
    points = learner.model.points[None]
    assert float(points["slope"]) == pytest.approx(1 / 5, abs=0.03)
    assert float(points["scale"].exp()) == pytest.approx(math.sqrt(4 / 5), abs=0.06)
    log_prob, ess = learner.predict(y=y).importance(y)
    expected = dist.Normal(mean, (5 + variance).sqrt()).log_prob(y)
    assert ((log_prob - expected).abs() < 4 * (1 / ess - 1 / 1001).sqrt()).all()
    assert ess.min() > 700


def test_the_effective_sample_size_shows_a_poor_guide():
    def astray(y):
        with pyro.plate("rows", len(y)):
            pyro.sample("z", dist.Normal(y / 5 + 3, 1.0))

    learner = bcl.Learner(bcl.from_pyro(effects, guide=astray), QUICK)
    learner.update(y=Y)
    assert learner.predict(y=Y).importance(Y).ess.median() < 30


@pytest.mark.parametrize(
    "scheme",
    [
        bcl.VCL(epochs=300, lr=0.03, scale_lr=0.06, samples=4),
        bcl.Laplace(covariance="full", epochs=200, lr=0.05),
    ],
)
def test_a_bayesian_module_has_the_conjugate_posterior(scheme):
    line = nn.Linear(3, 1)

    def regression(x, y=None):
        pyro.module("line", line)
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", dist.Normal(line(x)[:, 0], 0.5), obs=y)

    learner = bcl.Learner(bcl.from_pyro(regression, bayesian="line", prior_scale=0.3), scheme)
    info = learner.update(X, Y)
    design = torch.cat([X, torch.ones(40, 1)], 1)
    precision = torch.eye(4) / 0.3**2 + design.T @ design / 0.25
    posterior = learner.posterior
    gap = posterior.layout.flatten(posterior.loc) - torch.linalg.solve(precision, Y @ design / 0.25)
    assert (gap * precision.diagonal().sqrt()).abs().max() < 0.2
    found = posterior.layout.flatten(posterior.precision_diagonal())
    assert_close(found, precision.diagonal(), rtol=0.15, atol=0)
    assert info.details.get("path", "local reparameterisation") == "local reparameterisation"


@pytest.mark.parametrize("structure", ["diagonal", "kronecker"])
def test_a_layers_fisher_is_the_gauss_newton_matrix(structure):
    line = nn.Linear(3, 2)

    def program(x, y=None):
        pyro.module("line", line)
        with pyro.plate("rows", len(x)):
            pyro.sample("obs", dist.Normal(line(x), torch.tensor([0.5, 2.0])).to_event(1), obs=y)

    model = bcl.from_pyro(program, bayesian="line")
    x = torch.randn(4000, 3) * torch.tensor([1.0, 2.0, 3.0])
    task = bcl.Learner(model, QUICK).read(x, torch.zeros(4000, 2), None, {})
    point = model.initial(bcl.posteriors.Gaussian(), [task])
    found = torch.cat([part.diagonal() for _, part in model.curvature(point, [task], structure)])
    noise = torch.tensor([4.0, 0.25])
    expected = torch.cat([torch.outer(noise, x.square().sum(0)).flatten(), 4000 * noise])
    assert_close(found.float(), expected, rtol=4 * math.sqrt(6 / 4000), atol=0)


def test_a_weight_that_is_used_twice_is_drawn_whole():
    tied, plain = nn.Linear(3, 3), nn.Linear(3, 1)

    def program(x, y=None):
        pyro.module("tied", tied)
        pyro.module("plain", plain)
        pyro.sample("obs", dist.Normal(plain(tied(tied(x)))[:, 0], 1.0), obs=y)

    model = bcl.from_pyro(program, bayesian="*")
    task = bcl.Learner(model, QUICK).read(X, Y, None, {})
    assert [layer.sites for layer in model.anatomy([task]).layers] == [
        ("plain.weight", "plain.bias")
    ]


def test_the_elbo_equals_pyros_own():
    vae = VAE()
    model = vae.bayesian()
    rows = BITS[0].repeat(200, 1)
    task = bcl.Learner(model, QUICK).read(rows, None, 0, {})
    theta = one_draw(model.initial(bcl.posteriors.Gaussian(), [task]))
    with pyro.get_param_store().scope():
        expected = -pyro.infer.TraceMeanField_ELBO().loss(vae.model, vae.guide, rows)
    error = model.log_weights(theta, task).std() * math.sqrt(2 * len(rows))
    assert abs(model.total_log_likelihood(theta, task) - expected) < 4 * error


@pytest.mark.parametrize(
    "scheme",
    [
        QUICK,
        bcl.Laplace(covariance="kronecker", epochs=4),
        bcl.EWC(epochs=4),
        bcl.SI(epochs=4),
        bcl.FineTune(epochs=4),
    ],
)
def test_each_head_keeps_its_point_estimates_and_nothing_of_the_users_changes(scheme):
    vae = VAE()
    before = copy.deepcopy(vae.state_dict())
    with pyro.get_param_store().scope():
        pyro.param("encoder$$$bias", torch.full((4,), torch.nan))
        learner = bcl.Learner(vae.bayesian(), scheme)
        learner.update(BITS[0], head=0)
        first = copy.deepcopy(learner.model.points[0])
        learner.update(BITS[1], head=1)
        assert list(pyro.get_param_store()) == ["encoder$$$bias"]
    assert_close(vae.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in vae.parameters())
    assert_close(learner.model.points[0], first, rtol=0, atol=0)
    assert set(first) == {"encoder.weight", "encoder.bias", "decoder.0.weight", "decoder.0.bias"}
    assert not any(first[name].equal(before[name]) for name in first)
    assert not any(first[name].equal(learner.model.points[1][name]) for name in first)
    assert set(learner.posterior.layout) == set(before) - set(first)


def test_a_checkpoint_holds_the_point_estimates(tmp_path):
    learner = two_heads(VAE().bayesian(), coreset=bcl.coresets.Random(4))
    learner.save(tmp_path / "vae.safetensors")
    loaded = bcl.Learner.load(tmp_path / "vae.safetensors", VAE(seed=1).bayesian())
    for one in (learner, loaded):
        one.update(BITS[1], head=0)
    for head in (0, 1):
        found, expected = (one.predict(BITS[0], head, draws=8) for one in (loaded, learner))
        assert found.log_prob(BITS[0]).equal(expected.log_prob(BITS[0]))
    assert loaded.generate(3, head=1)["obs"].equal(learner.generate(3, head=1)["obs"])
    with pytest.raises(bcl.InputError, match=r"another model.*decoder\.0\.weight|prior differs"):
        bcl.Learner.load(tmp_path / "vae.safetensors", VAE().bayesian(prior_scale=2.0))


def test_narrow_layers_round_the_likelihood_and_no_more():
    grey = 0.1 + 0.8 * BITS[0]
    found = []
    for dtype in (None, torch.bfloat16):
        learner = bcl.Learner(VAE().bayesian(layer_dtype=dtype), QUICK)
        learner.update(grey)
        found.append(learner.predict(grey, draws=20).log_prob(grey))
    assert 0 < (found[0] - found[1]).abs().max() < 0.05


def test_a_pyro_module_can_be_the_guide():
    class Guide(PyroModule):
        def __init__(self):
            super().__init__()
            self.line = PyroModule[nn.Linear](1, 1)
            self.scale = PyroParam(torch.tensor(0.2), dist.constraints.positive)

        def forward(self, y):
            with pyro.plate("rows", len(y)):
                pyro.sample("z", dist.Normal(self.line(y[:, None])[:, 0], self.scale))

    guide = Guide()
    learner = bcl.Learner(bcl.from_pyro(effects, guide=guide), bcl.VCL(epochs=30))
    learner.update(y=Y)
    assert learner.model.points[None]["scale"].exp() > 0.25
    assert not pyro.get_param_store().keys()
    assert float(guide.scale_unconstrained.detach().exp()) == pytest.approx(0.2)


def in_plate(name, make):
    def guide(y):
        with pyro.plate("rows", len(y)):
            pyro.sample(name, make(y))

    return guide


@pytest.mark.parametrize(
    "guide, message",
    [
        (in_plate("mu", lambda y: dist.Normal(y, 1.0)), "guide samples 'mu'"),
        (in_plate("z", dist.Delta), "'z'.*maximise"),
        (lambda y: None, "does not sample 'z'"),
        (in_plate("z", lambda y: dist.Normal(pyro.param("loc", 0 * y), 1.0)), "'loc' has shape"),
        (in_plate("z", lambda y: dist.Normal(y[:, None], 1.0).to_event(1)), "'z' has shape"),
    ],
)
def test_a_guide_that_does_not_fit_is_refused_by_name(guide, message):
    with pytest.raises(bcl.InputError, match=message):
        bcl.Learner(bcl.from_pyro(effects, guide=guide), QUICK).update(y=Y)


@pytest.mark.parametrize(
    "options, scheme, message",
    [
        ({"bayesian": "decoder.2"}, QUICK, r"'decoder\.3\.weight' is a pyro\.param"),
        ({"points": "decodr.0"}, QUICK, "points matches nothing"),
        ({}, bcl.NUTS(), "NUTS cannot train"),
        ({}, bcl.Joint(), "Joint cannot train"),
    ],
)
def test_parameters_that_would_be_lost_are_refused_by_name(options, scheme, message):
    with pytest.raises(bcl.InputError, match=message):
        two_heads(VAE().bayesian(**options), scheme)
