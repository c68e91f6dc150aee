"""Work follows the model's device. These tests are skipped without a GPU."""

from dataclasses import replace
from functools import partial

import known
import pyro
import pyro.distributions as dist
import pytest
import torch
from known import mlp
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.data import images
from bayes_cl.data.generative import one_class_each
from bayes_cl.experiments.presets import PRESETS
from bayes_cl.experiments.presets.vae import continual_vae

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning"),
]
DEVICE = "cuda"

SCHEMES = known.SCHEMES | {
    "vcl": bcl.VCL(epochs=60, lr=0.1),
    "owm-step": bcl.OWM(epochs=60, when="step", alpha=1.0, exact_readout=False),
}
NETWORKS = {
    "dense": lambda: mlp(2, 8, 2),
    "heads": lambda: bcl.MultiHead(
        nn.Sequential(nn.Linear(2, 8), nn.ReLU()), lambda: nn.Linear(8, 2)
    ),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 2)), nn.Conv1d(1, 4, 1), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2)
    ),
}


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("name", SCHEMES)
def test_a_network_learns_on_the_gpu_and_its_checkpoint_opens_on_the_cpu(name, network, tmp_path):
    net, x = NETWORKS[network](), torch.randn(2, 60, 2)
    y, heads = (x[..., 0] > x[..., 1]).long(), [0, 1] if network == "heads" else [None, None]
    on_cpu = bcl.from_module(net, bcl.likelihoods.Categorical())
    model = bcl.from_module(net.to(DEVICE), bcl.likelihoods.Categorical())
    learner = bcl.Learner(
        model, SCHEMES[name], bcl.coresets.KCenter(20) if network == "dense" else None
    )
    for task in zip(x, y, heads, strict=True):
        learner.update(*task)
    probs = learner.predict(x[1], heads[1]).probs
    assert probs.device.type == DEVICE
    assert (probs.argmax(1).cpu() == y[1]).float().mean() > 0.75  # chance is 0.5 ± 0.065

    learner.save(tmp_path / "learner")
    for other in (model, on_cpu):
        loaded = bcl.Learner.load(tmp_path / "learner", other)
        assert_close(loaded.carried.mean, learner.carried.mean, check_device=other is model)
        assert loaded.predict(x[1], heads[1]).probs.device.type == other.device.type


def regression(x, y=None):
    weights = pyro.sample("weight", dist.Normal(x.new_zeros(1, 3), 1.0).to_event(2))
    pyro.sample("y", dist.Normal(x @ weights[0], 0.5), obs=y)


@pytest.mark.parametrize("kind", ["module", "program"])
@pytest.mark.parametrize(
    "scheme, sds",
    [
        (bcl.Laplace(covariance="full"), 1e-6),
        (bcl.ADF(covariance="full"), 1e-6),
        (bcl.VCL(covariance="full"), 0.25),  # as on the CPU
        (bcl.SMC(particles=1000), 0.25),  # 4 standard errors at an effective size of 250
    ],
)
def test_linear_regression_on_the_gpu_has_the_conjugate_mean(scheme, sds, kind):
    x = torch.randn(40, 3, dtype=torch.float64, device=DEVICE)
    y = x.sum(1) + 0.5 * torch.randn_like(x[:, 0])
    linear = bcl.from_module(nn.Linear(3, 1, bias=False).to(x), bcl.likelihoods.Gaussian(0.5))
    learner = bcl.Learner(linear if kind == "module" else bcl.from_pyro(regression, DEVICE), scheme)
    for task in zip(x.chunk(2), y.chunk(2), strict=True):
        learner.update(*task)
    covariance = torch.linalg.inv(torch.eye(3).to(x) + x.T @ x / 0.25)
    error = learner.posterior.mean["weight"][0] - covariance @ x.T @ y / 0.25
    assert (error.abs() <= sds * covariance.diagonal().sqrt()).all()
    assert learner.predict(x).mean.device.type == DEVICE


def test_a_seeded_run_repeats_and_leaves_the_gpus_generator_alone():
    model = bcl.from_module(mlp(2, 8, 2).to(DEVICE), bcl.likelihoods.Categorical())
    x, before = torch.randn(60, 2), torch.cuda.get_rng_state()
    learners = [bcl.Learner(model, bcl.VCL(epochs=20, batch_size=16)) for _ in range(2)]
    for learner in learners:
        learner.update(x, (x[:, 0] > 0).long())
    assert_close(learners[0].carried.mean, learners[1].carried.mean, rtol=0, atol=0)
    assert torch.cuda.get_rng_state().equal(before)


def test_pruning_counts_the_units_that_it_counts_on_the_cpu(tmp_path):
    stream = bcl.data.split_digits()[:2]
    learner = bcl.Learner(bcl.Network().build(stream, device=DEVICE), bcl.VCL())
    for task in stream:
        learner.update(task.x, task.y, task.head)
    learner.save(tmp_path / "learner")
    on_cpu = bcl.Learner.load(tmp_path / "learner", bcl.Network().build(stream))
    assert bcl.pruning(learner, stream).active() == bcl.pruning(on_cpu, stream).active()


def test_a_comparison_runs_on_the_gpu(tmp_path):
    results = bcl.compare(
        bcl.data.split_digits(), ["laplace", "owm"], seeds=1, device=DEVICE, out=tmp_path
    )
    assert (results.summary()["accuracy"] > 0.9).all()


@pytest.mark.parametrize("row", ["vcl", "finetune", "laplace-kronecker"])
def test_an_autoencoder_learns_on_the_gpu(row):
    stream = one_class_each(*images.digits(), name="digits")[:2]
    scheme = replace(PRESETS["generative-mnist"].arms[row], epochs=60, lr=0.01)
    model = partial(continual_vae, hidden=48, latents=2)
    results = bcl.compare(stream, scheme, model=model, seeds=1, device=DEVICE)
    assert results.summary()["when_learnt"].item() > -35  # a coin for each pixel has −44


def three_classes(count=90):
    y = torch.arange(count) % 3
    return torch.eye(3)[y] + 0.15 * torch.randn(count, 3), y


@pytest.mark.parametrize(
    "scheme, coreset",
    [
        (None, None),
        (bcl.Replay(), bcl.coresets.Reservoir(30)),
        (bcl.DERpp(), bcl.coresets.Reservoir(30)),
        (bcl.NearestMean(), None),
    ],
)
def test_classes_arrive_on_the_gpu(scheme, coreset, tmp_path):
    body = [] if isinstance(scheme, bcl.NearestMean) else [nn.Linear(3, 3), nn.BatchNorm1d(3)]
    net = nn.Sequential(*body, bcl.GrowingLinear(3)).to(DEVICE)
    model = bcl.from_module(net, bcl.likelihoods.Categorical())
    learner = bcl.Learner(model, scheme, coreset)
    x, y = three_classes()
    learner.update(x[y < 2], y[y < 2])
    learner.save(tmp_path / "learner")
    learner = bcl.Learner.load(tmp_path / "learner", model)
    learner.update(x[y == 2], y[y == 2])
    prediction = learner.predict(x)
    assert (prediction.probs.argmax(1).cpu() == y).float().mean() > 0.8  # the last class has 1/3
    assert prediction.mutual_information.isfinite().all()
    assert learner.module()(x.to(DEVICE)).shape == (90, 3)


@pytest.mark.parametrize("kind", ["module", "program"])
@pytest.mark.parametrize("scheme, sds", [(None, 0.25), (bcl.Laplace(), 1e-6), (bcl.NUTS(), 0.25)])
def test_a_merge_and_a_retraction_on_the_gpu_give_the_conjugate_mean(scheme, sds, kind):
    x = torch.randn(60, 3, dtype=torch.float64, device=DEVICE)
    y = x.sum(1) + 0.5 * torch.randn_like(x[:, 0])
    linear = bcl.from_module(nn.Linear(3, 1, bias=False).to(x), bcl.likelihoods.Gaussian(0.5))
    model = linear if kind == "module" else bcl.from_pyro(regression, DEVICE)
    one, other = bcl.Learner(model, scheme), bcl.Learner(model, scheme, seed=1)
    one.update(x[:20], y[:20])
    one.update(x[:20], -y[:20])
    one.retract(1)
    other.update(x[20:], y[20:])
    whole = bcl.merge([one, other])
    covariance = torch.linalg.inv(torch.eye(3).to(x) + x.T @ x / 0.25)
    error = whole.posterior.mean["weight"][0] - covariance @ x.T @ y / 0.25
    assert (error.abs() <= sds * covariance.diagonal().sqrt()).all()
    assert whole.predict(x).quantile([0.1, 0.9]).isfinite().all()
    assert whole.to_arviz().posterior["weight"].shape[-1] == 3


def test_the_default_learner_thins_its_rows_on_the_gpu():
    x = torch.randn(3000, 3, dtype=torch.float64, device=DEVICE)
    y = x.sum(1) + 0.5 * torch.randn_like(x[:, 0])
    learner = bcl.Learner(bcl.from_pyro(regression, DEVICE), retractable=0)
    for task in zip(x.chunk(3), y.chunk(3), strict=True):
        learner.update(*task)
    covariance = torch.linalg.inv(torch.eye(3).to(x) + x.T @ x / 0.25)
    error = learner.posterior.mean["weight"][0] - covariance @ x.T @ y / 0.25
    assert learner.stored < 1000 and (error.abs() <= 0.25 * covariance.diagonal().sqrt()).all()


@pytest.mark.parametrize("scheme", [None, bcl.VCL(epochs=300), bcl.OWM(epochs=300)])
def test_a_regression_in_odd_units_learns_on_the_gpu(scheme):
    z = torch.randn(100, 4)
    x, y = 2000 + 10 * z, 300 + 50 * z[:, 0] + 5 * torch.randn(100)
    model = bcl.from_module(mlp(4, 16, 1).to(DEVICE), bcl.likelihoods.Gaussian())
    learner = bcl.Learner(model, scheme)
    learner.update(x, y)
    assert (learner.module()(x.to(DEVICE))[:, 0].cpu() - y).std() < 15  # a guess has 50
