import jax.numpy as jnp
import numpyro
import pyro
import pyro.distributions as dist
import pytest
import torch
from known import conjugate, learn, linear_module, linear_program, linear_tasks, mlp, moments
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.inspect import get_model_relations
from torch import nn
from torch.distributions import MultivariateNormal, biject_to, kl_divergence
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.engines.svi.loop import FusedAdam
from bayes_cl.engines.svi.plan import Plan
from bayes_cl.task import Task

TASKS = linear_tasks()
CLASSES = bcl.likelihoods.Categorical()


@pytest.fixture(autouse=True)
def own_parameter_store():
    with pyro.get_param_store().scope():
        yield


def groups(group, y=None):
    """Hierarchical, with positive, simplex and dependent supports."""
    tau = pyro.sample("tau", dist.LogNormal(group.new_zeros((), dtype=torch.float64), 0.5))
    shares = pyro.sample("shares", dist.Dirichlet(tau.new_full((3,), 4.0)))
    with pyro.plate("groups", 3):
        effects = pyro.sample("effects", dist.Normal(0.0, tau))
    level = pyro.sample("level", dist.Uniform(-tau, tau))
    mean = pyro.deterministic("mean", level + (effects + shares)[group])
    with pyro.plate("rows", len(group)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def grouped_rows():
    group = torch.arange(3).repeat(8)
    return group, group - 1 + torch.randn(24, dtype=torch.float64)


def latent_sites(model, *args):
    trace = poutine.util.prune_subsample_sites(poutine.trace(model).get_trace(*args))
    return {name: trace.nodes[name] for name in trace.stochastic_nodes}


def assert_prior_is(gaussian, model, *args):
    """The model's prior density, taken to unconstrained space, is the Gaussian's marginal."""
    log_density, point = 0.0, {}
    for name, site in latent_sites(model, *args).items():
        bijection = biject_to(site["fn"].support)
        point[name] = bijection.inv(site["value"])
        log_density += site["fn"].log_prob(site["value"]).sum()
        log_density += bijection.log_abs_det_jacobian(point[name], site["value"]).sum()
    layout = gaussian.layout.only(point)
    kept = gaussian.layout.positions(point)
    marginal = MultivariateNormal(
        layout.flatten(gaussian.loc), gaussian.covariance()[kept][:, kept]
    )
    assert_close(log_density, marginal.log_prob(layout.flatten(point)))


@pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")
@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_a_programs_prior_is_the_carried_posterior(covariance):
    rows = grouped_rows()
    learner = learn(bcl.from_pyro(groups), bcl.VCL(covariance=covariance, epochs=5), [rows])
    assert_prior_is(learner.carried, learner.pyro_model(), *rows)


@pytest.mark.parametrize("covariance", ["diagonal", "kronecker", "full"])
def test_a_modules_prior_is_the_carried_posterior_and_other_heads_are_integrated_out(covariance):
    net = bcl.MultiHead(nn.Linear(3, 2).double(), lambda: nn.Linear(2, 1))
    model = bcl.from_module(net, bcl.likelihoods.Gaussian())
    tasks = [(*TASKS[head], head) for head in range(2)]
    learner = learn(model, bcl.Laplace(covariance=covariance, epochs=20), tasks)
    assert_prior_is(learner.carried, learner.pyro_model(), *tasks[0])


@pytest.mark.parametrize("covariance", ["kronecker", "full"])
def test_draws_of_a_correlated_prior_are_correlated(covariance):
    learner = learn(linear_module(), bcl.Laplace(covariance=covariance), TASKS[2:])
    draws = Predictive(learner.pyro_model(), num_samples=400)(TASKS[0][0])
    mean, exact, _ = conjugate(TASKS[2:])
    flat = torch.cat([draws["weight"].view(400, -1), draws["bias"].view(400, -1)], 1)
    white = (flat - mean) @ torch.linalg.cholesky(exact.inverse())
    assert (white.T @ white / 400 - torch.eye(4)).abs().max() < 4 * (2 / 400) ** 0.5


@pytest.mark.parametrize("updates", [0, 1])
def test_the_kl_has_no_monte_carlo_error(updates):
    model = bcl.from_module(nn.Linear(3, 1).double(), bcl.likelihoods.Gaussian())
    learner = learn(model, bcl.Laplace(covariance="diagonal"), TASKS[:updates])
    prior = poutine.block(learner.pyro_model(), hide=["y"])
    guide = learner.pyro_guide()
    guide(*TASKS[1])
    for _, param in pyro.get_param_store().named_parameters():
        param.data += 0.3
    carried = model.extend(learner.carried, [Task(*TASKS[1])])
    expected = sum(
        kl_divergence(
            dist.Normal(*(pyro.param(f"task{updates}.{name}.{part}") for part in ("loc", "scale"))),
            dist.Normal(carried.loc[name], carried.variance[name].sqrt()),
        ).sum()
        for name in ("weight", "bias", "noise_scale")
    )
    losses = [TraceMeanField_ELBO().loss(prior, guide, *TASKS[1]) for _ in range(2)]
    assert losses[0] == losses[1] == pytest.approx(expected.item())


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceMeanField_ELBO])
@pytest.mark.parametrize("model", [linear_module, lambda: bcl.from_pyro(linear_program)])
def test_a_users_own_loop_learns_the_next_task(model, elbo):
    learner = learn(model(), bcl.Laplace(covariance="full"), TASKS[:1])
    before = moments(learner.carried)[0].clone()
    adam = FusedAdam(lambda param: 0.03, Plan(400, 0, 0, 0, 1, None))  # loads faster than Pyro's
    svi = SVI(learner.pyro_model(), learner.pyro_guide(), adam, elbo())
    for _ in range(400):
        svi.step(*TASKS[1])
    mean, covariance, _ = conjugate(TASKS[:2])
    found = torch.cat([pyro.param(f"task1.{name}.loc").flatten() for name in ("weight", "bias")])
    sd = covariance.diagonal().sqrt()
    assert ((found - mean) / sd).abs().max() < 0.35 < ((before - mean) / sd).abs().max() / 2
    assert moments(learner.carried)[0].equal(before)


@pytest.mark.filterwarnings("error::UserWarning", "ignore::bayes_cl.errors.InferenceWarning")
@pytest.mark.parametrize("covariance", [None, "diagonal", "full"])
def test_pyros_tools_take_a_programs_pair(covariance):
    group, y = grouped_rows()
    scheme = bcl.VCL(covariance=covariance or "diagonal", epochs=5)
    learner = learn(bcl.from_pyro(groups), scheme, [(group, y)] if covariance else [])
    model, guide = learner.pyro_model(), learner.pyro_guide()
    assert Predictive(model, guide=guide, num_samples=3)(group=group[:5])["y"].shape == (3, 5)
    for elbo in (Trace_ELBO(), TraceMeanField_ELBO()):
        elbo.differentiable_loss(model, guide, group, y=y).backward()
    gradients = [param.grad for _, param in pyro.get_param_store().named_parameters()]
    assert len(gradients) == 8 and all(g.isfinite().all() and g.all() for g in gradients)
    draws = Predictive(model, guide=guide, num_samples=20)(group)
    assert (draws["level"].abs() < draws["tau"]).all() and draws["y"].std(0).min() > 0.3
    assert_close(draws["shares"].sum(-1), torch.ones_like(draws["tau"]))
    parents = get_model_relations(model, (group, y))["sample_sample"]["y"]
    assert set(parents) >= {"shares", "effects", "level"}


@pytest.mark.parametrize("covariance", ["diagonal", "kronecker"])
def test_a_new_head_has_its_declared_prior_beside_the_carried_body(covariance):
    model = bcl.from_module(bcl.MultiHead(mlp(3, 4), lambda: nn.Linear(4, 2)), CLASSES, 0.7)
    x, y = torch.randn(30, 3), torch.randint(2, (30,))
    learner = learn(model, bcl.Laplace(covariance=covariance, epochs=5), [(x, y, "old")])
    sites = latent_sites(learner.pyro_model(), x, y, "new")
    assert list(sites) == ["body.0.weight", "body.0.bias", "heads.new.weight", "heads.new.bias"]
    assert_close(sites["heads.new.bias"]["fn"].stddev, torch.full((2,), 0.7))
    predictive = Predictive(learner.pyro_model(), guide=learner.pyro_guide(), num_samples=3)
    assert predictive(x, head="new")["y"].shape == (3, 30)
    relations = get_model_relations(learner.pyro_model(), (x, y, "new"))
    assert relations["plate_sample"] == {"rows": ["y"]}
    assert relations["sample_sample"]["y"] == list(sites)


def test_forgetting_widens_the_next_prior():
    learner = learn(linear_module(), bcl.Laplace(covariance="diagonal", forgetting=0.5), TASKS[:1])
    precision = 0.5 / learner.carried.variance["bias"] + 0.5 / 2.0**2
    assert_close(
        latent_sites(learner.pyro_model(), *TASKS[1])["bias"]["fn"].variance, 1 / precision
    )


def test_vectorised_particles_work_unless_the_prior_is_correlated():
    def program(x, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(level, 1.0), obs=y)

    def loss(covariance):
        learner = learn(bcl.from_pyro(program), bcl.Laplace(covariance=covariance), [(y, y)])
        elbo = Trace_ELBO(4000, vectorize_particles=True, max_plate_nesting=1)
        return elbo.loss(learner.pyro_model(), learner.pyro_guide(), y, y)

    y = torch.zeros(3)  # the guide starts at the prior, N(0, 1/4)
    assert loss("diagonal") == pytest.approx(3 * (0.9189 + 1 / 8), abs=0.035)
    with pytest.raises(ValueError, match="in turn"):
        loss("full")


def unit(x, y=None):
    weight = pyro.sample("0.weight", dist.Normal(torch.zeros(1, 2), 1.0).to_event(2))
    bias = pyro.sample("0.bias", dist.Normal(torch.zeros(1), 1.0).to_event(1))
    pyro.sample("y", dist.Normal((x @ weight[0] + bias).tanh(), 0.3), obs=y)


def unit_in_numpyro(x, y=None):
    normal = numpyro.distributions.Normal
    weight = numpyro.sample("0.weight", normal(0.0, 1.0).expand((1, 2)).to_event(2))
    bias = numpyro.sample("0.bias", normal(0.0, 1.0).expand((1,)).to_event(1))
    numpyro.sample("y", normal(jnp.tanh(x @ weight[0] + bias), 0.3), obs=y)


def unit_module(*activation):
    net = nn.Sequential(nn.Linear(2, 1), *activation or [nn.Tanh()])
    return bcl.from_module(net, bcl.likelihoods.Gaussian(0.3))


class UnchainedTanh(nn.Module):
    def forward(self, z):
        return 2 * (2 * z).sigmoid() - 1


def learn_unit(model, **options):
    """Two tasks for one tanh unit, tempered and in batches."""
    generator = torch.Generator().manual_seed(2)
    x = torch.randn(2, 40, 2, generator=generator)
    y = (x @ torch.tensor([0.6, -0.4]) + 0.2).tanh() + 0.3 * torch.randn(2, 40, generator=generator)
    settings = {
        "epochs": 120,
        "batch_size": 20,
        "kl_weight": 0.6,
        "start": "previous",
        "lr": 0.02,
        "scale_lr": 0.04,
    }
    return learn(model, bcl.VCL(**settings | options), zip(x, y, strict=True))


@pytest.fixture(scope="module")
def reference():
    return learn_unit(unit_module(), reference=True, samples=4)


# Over seeds, the reference's means vary by 0.1 sd, its sds by 4% and its ELBO by 0.1.
@pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")
@pytest.mark.parametrize(
    "path, model, options",
    [
        ("weight draws", lambda: bcl.from_pyro(unit), {}),
        ("local reparameterisation", lambda: unit_module(UnchainedTanh()), {}),
        ("dense chain", unit_module, {}),
        ("compiled", lambda: bcl.from_numpyro(unit_in_numpyro), {}),
        ("reference", lambda: bcl.from_pyro(unit), {"reference": True, "samples": 4}),
    ],
)
def test_each_path_finds_the_references_posterior(reference, path, model, options):
    learner = learn_unit(model(), **{"samples": 16} | options)
    assert [fit.history[-1].details["path"] for fit in (learner, reference)] == [path, "reference"]
    mean, covariance = moments(learner.carried)
    expected, spread = moments(reference.carried)
    assert ((mean - expected) / spread.diagonal().sqrt()).abs().max() < 0.3
    assert ((covariance.diagonal() / spread.diagonal()).sqrt() - 1).abs().max() < 0.15
    assert learner.history[-1].evidence == pytest.approx(reference.history[-1].evidence, abs=0.5)


def test_what_has_no_pyro_pair_is_refused_by_name():
    in_jax = bcl.from_numpyro(unit_in_numpyro)
    with pytest.raises(ValueError, match="not a numpyro program"):
        bcl.Learner(in_jax, bcl.VCL()).pyro_model()
    with pytest.raises(ValueError, match="not a numpyro program"):
        learn_unit(in_jax, reference=True)
    with pytest.raises(ValueError, match="particles"):
        learn(linear_module(), bcl.SMC(particles=50, moves=1), TASKS[:1]).pyro_guide()
    with pytest.raises(ValueError, match="mean-field"):
        bcl.VCL(reference=True, covariance="full")
