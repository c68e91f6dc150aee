import gc
import weakref
from dataclasses import replace

import pyro
import pyro.distributions as dist
import pytest
import torch
from known import learn, mlp, prepared
from pyro.infer import TraceMeanField_ELBO
from torch import nn
from torch.distributions import MultivariateNormal, kl_divergence
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.engines.svi import problems as svi
from bayes_cl.engines.svi.plan import Plan
from bayes_cl.posteriors import Gaussian
from bayes_cl.task import minibatches


def problem(structure="diagonal", net=None, shape=(3,), local=False, samples=1, by_hand=False):
    """A second task, so that the prior is not trivial, with the guide away from its start."""
    model = bcl.from_module((net or mlp(3, 4, 2)).double(), bcl.likelihoods.Categorical(), 0.5)
    task = prepared(model, torch.randn(10, *shape), torch.randint(2, (10,)))
    learner = learn(model, bcl.Laplace(covariance=structure, epochs=3), [(task.x, task.y)])
    blocks = [
        b._replace(precision=getattr(b.precision, "undamped", lambda b=b: b.precision)())
        for b in learner.posterior.blocks
    ]
    prior = Gaussian(learner.posterior.loc, tuple(blocks))
    learner.update(task.x + 1, task.y)
    kind = svi.ChainProblem if by_hand else svi.LocalProblem if local else svi.Problem
    made = kind(
        model, prior, [task], learner.posterior, Plan(1, 10, 0.1, 0.1, samples, prior, local=local)
    )
    for factor in made.factors:
        for offset in factor.offsets.values():
            offset.data.normal_(0, 0.2)
    return made, prior, task


def dense(gaussian):
    return MultivariateNormal(gaussian.layout.flatten(gaussian.loc), gaussian.covariance())


def gradient(made, loss):
    offsets = [offset for factor in made.factors for offset in factor.offsets.values()]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, offsets)])


def assert_same_mean(first, second):
    """Within 4.5 standard errors in every column."""
    error = (first.var(0) / len(first) + second.var(0) / len(second)).sqrt()
    assert ((first.mean(0) - second.mean(0)).abs() <= 4.5 * error + 1e-9).all()


@pytest.mark.parametrize("structure", ["diagonal", "kronecker", "full"])
def test_the_kl_is_analytic(structure):
    made, prior, _ = problem(structure)
    with svi.isolated():
        for factor in made.factors:
            values = [
                float(kl_divergence(factor.refresh(), factor.prior).detach()) for _ in range(2)
            ]
            expected = kl_divergence(dense(factor.gaussian()), dense(prior.split(factor.layout)[0]))
            assert values[0] == values[1] == pytest.approx(float(expected), rel=1e-8)


@pytest.mark.parametrize("structure", ["diagonal", "kronecker", "full"])
def test_our_loss_is_pyros_mean_field_elbo(structure):
    made, _, task = problem(structure)
    with svi.isolated():
        gradients = []
        for loss in (made.loss, TraceMeanField_ELBO().differentiable_loss):
            torch.manual_seed(1)
            gradients.append(gradient(made, loss(made.model, made.guide, [(task, 1.0)])))
    assert_close(*gradients)


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_tuned_gradient_is_that_of_a_stock_model_guide_and_elbo(by_hand):
    made, prior, task = problem(local=True, samples=21, by_hand=by_hand)
    (factor,) = made.factors
    layout, variance = factor.layout, factor.layout.flatten(prior.variance)

    def model():
        with pyro.plate("draws", 20):
            flat = pyro.sample(
                "weights", dist.Normal(layout.flatten(prior.loc), variance.sqrt()).to_event(1)
            )
            w = layout.unflatten(flat)
            hidden = (task.x @ w["0.weight"].mT + w["0.bias"][:, None]).relu()
            pyro.sample(
                "y",
                dist.Categorical(logits=hidden @ w["2.weight"].mT + w["2.bias"][:, None]).to_event(
                    1
                ),
                obs=task.y,
            )

    def guide():
        loc = factor.origin + variance.sqrt() * factor.offsets["loc"]
        scale = factor.geometry.root * (factor.offsets["log_variance"] / 2).exp()
        with pyro.plate("draws", 20):
            pyro.sample("weights", dist.Normal(loc, scale).to_event(1))

    def tuned_gradient():
        pyro.infer.util.zero_grads(factor.offsets.values())
        made.loss_and_grads(made.model, made.guide, [(task, 1.0)])
        return torch.cat([offset.grad for offset in factor.offsets.values()])

    with svi.isolated():
        tuned = [tuned_gradient() for _ in range(200)]
        stock = [
            gradient(made, TraceMeanField_ELBO().differentiable_loss(model, guide) / 20)
            for _ in range(200)
        ]
    assert_same_mean(torch.stack(tuned), torch.stack(stock))
    assert (
        torch.stack(tuned).mean(0).norm() > 30 * (torch.stack(tuned).var(0).sum() / 200).sqrt()
    )  # so it could fail


@pytest.mark.parametrize("structure", ["diagonal", "kronecker"])
@pytest.mark.parametrize(
    "net, shape",
    [
        (lambda: nn.Linear(3, 2), (3,)),
        (lambda: nn.Sequential(nn.Conv2d(2, 2, 2, padding=1), nn.Flatten()), (2, 2, 2)),
    ],
)
def test_local_noise_has_the_moments_of_random_weights(structure, net, shape):
    made, _, task = problem(structure, net(), shape, local=True)
    (factor,) = made.factors
    with svi.isolated(), torch.no_grad():
        point, hooks = factor.refresh().localise(made.layers)
        local = made.source.forward(point, task.x[:1].expand(20_000, *shape), None, hooks)
        drawn = made.source.outputs(factor.gaussian().sample(20_000), task[:1])[:, 0]
    assert_same_mean(*(torch.cat([outputs, outputs.square()], 1) for outputs in (local, drawn)))


@pytest.mark.parametrize("batch_size", [1, 3, 7])
def test_the_expected_elbo_does_not_depend_on_the_batch_size(batch_size):
    made, _, task = problem(local=True, samples=10)
    made.plan = replace(made.plan, kl_weight=0.5)
    with svi.isolated(), torch.no_grad():
        losses = [
            torch.stack([made.loss(made.model, made.guide, next(steps)) for _ in range(200)])
            for steps in (minibatches([task], batch_size), minibatches([task], 10))
        ]
    assert_same_mean(*losses)


@pytest.mark.parametrize("structure", ["diagonal", "kronecker", "full"])
def test_a_guides_density_is_its_gaussians_and_carries_gradients(structure):
    made, _, _ = problem(structure)
    with svi.isolated():
        values = [factor.refresh().sample()[0] for factor in made.factors]

        def log_density():
            pairs = zip(made.factors, values, strict=True)
            return sum(factor.refresh().log_prob(value) for factor, value in pairs)

        pairs = zip(made.factors, values, strict=True)
        assert_close(log_density(), sum(dense(f.gaussian()).log_prob(value) for f, value in pairs))
        for offset in (offset for factor in made.factors for offset in factor.offsets.values()):
            move = 1e-7 * torch.randn_like(offset)
            before = log_density()
            expected = (torch.autograd.grad(before, offset)[0] * move).sum()
            offset.data += move
            assert_close(log_density() - before, expected, rtol=1e-3, atol=1e-11)


@pytest.mark.parametrize("local", [True, False])
def test_a_fit_leaves_no_guide_behind(local):
    made = problem(local=local, by_hand=local)[0]
    made.fit()
    guide = weakref.ref(made.factors[0])
    del made
    gc.collect()
    assert guide() is None
