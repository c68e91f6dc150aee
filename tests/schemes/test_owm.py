import pytest
import torch
from known import design, learn, mlp
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.data.images import digits
from bayes_cl.models.networks.likelihoods import Bernoulli, Categorical, Gaussian
from bayes_cl.schemes.owm.gain import left_out
from bayes_cl.schemes.owm.projection import Projector


def matrix(posterior, prefix=""):
    return torch.cat(
        [posterior.loc[f"{prefix}weight"].flatten(1), posterior.loc[f"{prefix}bias"][:, None]], 1
    )


@pytest.mark.parametrize("recursion", ["blocks", "rows"])
def test_many_outputs_in_float32_give_ridge_regression(recursion):
    x, y = torch.randn(300, 6) + 100, torch.randn(300, 3)
    tasks = zip(x.chunk(5), y.chunk(5), strict=True)
    posterior = learn(
        bcl.from_module(nn.Linear(6, 3), Gaussian(1.0)),
        bcl.OWM(alpha=0.1, recursion=recursion),
        tasks,
    ).posterior
    phi = design(x.double()).T @ design(x.double()) + 0.1 * torch.eye(7)
    assert_close(posterior.blocks[0].precision.inputs, phi)
    assert_close(
        matrix(posterior),
        torch.linalg.solve(phi, design(x.double()).T @ y.double()).T.float(),
        rtol=1e-3,
        atol=1e-4,
    )


def test_one_row_is_a_gradient_step_preconditioned_by_the_new_p():
    x, y = torch.randn(9, 3, dtype=torch.float64), torch.randn(9, 1, dtype=torch.float64)
    learner = learn(
        bcl.from_module(nn.Linear(3, 1).double(), Gaussian(1.0)),
        bcl.OWM(recursion="rows"),
        [(x[:8], y[:8])],
    )
    w, p, a = matrix(learner.posterior)[0], learner.posterior.covariance(), design(x)[8]
    learner.update(x[8:], y[8:])
    p = p - torch.outer(p @ a, p @ a) / (1 + a @ p @ a)
    assert_close(learner.posterior.covariance(), p)
    assert_close(matrix(learner.posterior)[0], w + p @ a * (y[8] - a @ w))


def test_as_alpha_vanishes_the_projector_is_the_complement_of_the_qr_basis():
    inputs = torch.randn(3, 7, dtype=torch.float64)
    basis = torch.linalg.qr(inputs.T).Q
    after, during = (
        Projector(torch.zeros(1, 7).double(), m, 1e-7)
        for m in (inputs.T @ inputs, torch.zeros(7, 7).double())
    )
    for row in inputs:
        during.absorb(row[None], now=True)
    for projector in (after, during):
        assert_close(projector.projector, torch.eye(7) - basis @ basis.T, atol=1e-6, rtol=0)


@pytest.mark.parametrize("recursion", ["blocks", "rows"])
@pytest.mark.parametrize("scale", [0.0, 1e3])
def test_100000_degenerate_rows_leave_phi_positive_definite(recursion, scale):
    x = scale * torch.randn(100_000, 1).expand(-1, 3)
    model = bcl.from_module(nn.Linear(3, 1), Gaussian(1.0))
    learner = learn(
        model, bcl.OWM(alpha=1e-6, recursion=recursion), [(part, part[:, 0]) for part in x.chunk(4)]
    )
    phi = learner.posterior.blocks[0].precision.inputs
    assert phi.isfinite().all() and torch.linalg.cholesky_ex(phi).info == 0
    assert_close(phi, phi.T, rtol=1e-14, atol=0)
    assert_close(learner.predict(x[:5]).mean, x[:5, 0], rtol=1e-3, atol=1e-3)


NETS = {
    "dense": (lambda: mlp(12, 20, 2), (12,)),
    "convolutional": (
        lambda: nn.Sequential(nn.Conv2d(6, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2)),
        (6, 3, 3),
    ),
}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"exact_readout": False},
        {"momentum": 0.0, "weight_decay": 0.1},
        {"when": "step"},
        {"inputs": "batch-means", "batch_size": 1},
    ],
)
@pytest.mark.parametrize("kind", NETS)
def test_old_outputs_stay_fixed_as_alpha_vanishes(kind, options):
    make, shape = NETS[kind]
    model, x = (
        bcl.from_module(make().double(), Categorical()),
        torch.randn(2, 3, *shape, dtype=torch.float64),
    )
    y = torch.tensor([0, 1, 1])

    def outputs(posterior):
        """An exact readout's gain is one temperature for all outputs, and does not move the fit."""
        gain = next(
            (value for name, value in posterior.state.items() if name.endswith("/gain")), 1.0
        )
        return model.forward(posterior.loc, x[0], None) / gain

    def drift(alpha):
        learner = learn(model, bcl.OWM(alpha=alpha, epochs=20, **options), [(x[0], y)])
        before = outputs(learner.posterior)
        learner.update(x[1], 1 - y)
        return float((outputs(learner.posterior) - before).norm() / before.norm())

    assert drift(1e-9) < 1e-5 < 1e-2 < drift(1e3)


@pytest.mark.parametrize("anneal, last", [(True, 0.95), (False, 0.9)])
def test_weight_decay_shrinks_a_weight_that_meets_no_input_by_the_product_of_its_steps(
    anneal, last
):
    net, x = mlp(2, 3, 2), torch.randn(8, 2) * torch.tensor([1.0, 0.0])
    scheme = bcl.OWM(
        epochs=4, lr=0.5, momentum=0.0, weight_decay=0.2, anneal=anneal, exact_readout=False
    )
    posterior = learn(
        bcl.from_module(net, Categorical()), scheme, [(x, torch.arange(8) % 2)]
    ).posterior
    assert_close(posterior.loc["0.weight"][:, 1], net[0].weight[:, 1].detach() * 0.9**3 * last)


@pytest.mark.parametrize("inputs", ["examples", "batch-means", "task-means"])
def test_what_enters_phi(inputs):
    x = torch.randn(12, 3, dtype=torch.float64)
    scheme = bcl.OWM(alpha=(0.5, 2.0), inputs=inputs, batch_size=4, epochs=2)
    posterior = learn(
        bcl.from_module(mlp(3, 4, 2).double(), Categorical()), scheme, [(x, x[:, 0] > 0)]
    ).posterior
    rows = (
        design(x).view({"examples": 12, "batch-means": 3, "task-means": 1}[inputs], -1, 4).mean(1)
    )
    assert_close(
        posterior.layer_precision(["0.weight", "0.bias"]).inputs, rows.T @ rows + 0.5 * torch.eye(4)
    )


@pytest.mark.parametrize("likelihood, outputs", [(Categorical(), 2), (Bernoulli(), 1)])
def test_one_hot_regression_gives_sensible_probabilities(likelihood, outputs):
    x = torch.randn(4000, 2)
    truth = (x[:, 0] - x[:, 1] / 2).sigmoid()
    y = torch.bernoulli(truth)
    by_class = [(x[y == label], y[y == label]) for label in (0, 1)]
    probs = (
        learn(bcl.from_module(nn.Linear(2, outputs), likelihood), bcl.OWM(), by_class)
        .predict(x)
        .probs
    )
    assert (probs[:, 1] - truth).abs().mean() < 0.05


def test_the_noise_is_inferred_from_the_residuals_of_all_tasks():
    x = torch.randn(2000, 2)
    y = 50 * x[:, 0] + 7 * torch.randn(2000)
    learner = learn(
        bcl.from_module(nn.Linear(2, 1), Gaussian(), 100.0),
        bcl.OWM(),
        zip(x.chunk(4), y.chunk(4), strict=True),
    )
    assert float(learner.sample(100)["noise_scale"].mean()) == pytest.approx(7, rel=4 / 4000**0.5)


def test_parameters_that_owm_cannot_protect_are_refused():
    net = nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3), nn.Linear(3, 2))
    with pytest.raises(ValueError, match=r"1\.bias.*select="):
        learn(bcl.from_module(net, Categorical()), bcl.OWM(), [(torch.randn(4, 2), torch.zeros(4))])


def test_fourier_features_approximate_their_kernel():
    x = torch.randn(5, 3)
    features = bcl.features.RandomFourier(3, 20_000, length_scale=2.0)(x)
    assert_close(
        features @ features.T, (-torch.cdist(x, x).square() / 8).exp(), rtol=0, atol=4 / 20_000**0.5
    )


def test_random_convolutions_learn_digits_class_by_class():
    features, stream = (
        bcl.features.RandomConvolutions((1, 8, 8), filters=32, size=3, grid=3),
        bcl.data.split_digits("class"),
    )
    model = bcl.from_module(
        nn.Sequential(features, nn.Linear(features.out_features, 10)), Categorical()
    )
    learner = learn(model, bcl.OWM(), [(task.x, task.y) for task in stream])
    assert all(
        (learner.predict(task.test_x).probs.argmax(1) == task.test_y).float().mean() > 0.9
        for task in stream
    )


def test_a_frozen_torchvision_backbone():
    from torchvision.models import squeezenet1_1

    backbone = nn.Sequential(squeezenet1_1().features, nn.Flatten())
    model = bcl.from_module(
        nn.Sequential(backbone, nn.Linear(512, 2)), Categorical(), select="last"
    )
    x, y = torch.randn(12, 3, 32, 32), torch.arange(12) // 6
    learner = learn(model, bcl.OWM(alpha=1e-6), [(x[:6], y[:6]), (x[6:], y[6:])])
    assert learner.predict(x).probs.argmax(1).equal(y)


def test_left_out_outputs_equal_those_of_refits_without_each_row():
    inputs, targets = torch.randn(7, 3).double(), torch.randn(7, 2).double()
    counts = torch.ones(7).double()

    def ridge(counts):
        phi = torch.eye(3) + inputs.T @ (counts[:, None] * inputs)
        return torch.linalg.solve(phi, inputs.T @ (counts[:, None] * targets)).T, phi

    expected = [ridge(counts * (torch.arange(7) != row))[0] @ inputs[row] for row in range(7)]
    assert_close(left_out(*ridge(counts), inputs, targets), torch.stack(expected))


@pytest.mark.parametrize("rows_a_task", [1200, 20])
def test_the_gain_gives_nearly_the_best_log_loss_that_any_gain_could(rows_a_task):
    (x, y), (test_x, test_y) = digits()
    net = nn.Sequential(bcl.features.RandomFourier(64, 200, 3.0), nn.Linear(200, 10))
    tasks = zip(x[:1200].split(rows_a_task), y[:1200].split(rows_a_task), strict=True)
    learner = learn(bcl.from_module(net, Categorical()), bcl.OWM(alpha=0.01), tasks)
    logits = learner.predict(test_x).probs.log()
    losses = [nn.functional.cross_entropy(1.1**power * logits, test_y) for power in range(-9, 10)]
    assert losses[9] < 1.1 * min(losses)
