import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pyro
import pyro.distributions as torch_dist
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.posteriors import Gaussian
from bayes_cl.task import Task

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(48, 2)) @ np.array([[1.0, 0.8], [0.0, 0.6]])
Y = X @ [1.0, -1.0] + 0.5 * RANDOM.normal(size=48)
PRECISION = X.T @ X / 0.25 + np.eye(2)
MEAN, SD = np.linalg.solve(PRECISION, X.T @ Y / 0.25), np.linalg.inv(PRECISION).diagonal() ** 0.5
LOG_EVIDENCE = stats.multivariate_normal(cov=X @ X.T + 0.25 * np.eye(48)).logpdf(Y)


def linear(x, y=None):
    w = numpyro.sample("w", dist.Normal(0, 1).expand([2]).to_event(1))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(x @ w, 0.5), obs=y)


LINEAR = bcl.from_numpyro(linear)  # shared, so that it is compiled once


def twin(engine, distributions, number):
    def program(x, y=None, head=None):
        tau = engine.sample("tau", distributions.LogNormal(number(-1.0), number(0.5)))
        sigma = engine.sample("sigma", distributions.Gamma(number(3.0), number(4.0)))
        w = engine.sample(f"w{head}", distributions.Normal(number([0.0, 1.0]), tau).to_event(1))
        with engine.plate("rows", len(x)):
            engine.sample("y", distributions.Normal(x @ w, sigma), obs=y)

    return program


TWINS = (
    bcl.from_pyro(twin(pyro, torch_dist, lambda value: torch.tensor(value, dtype=torch.float64))),
    bcl.from_numpyro(twin(numpyro, dist, jnp.asarray)),
)
HEADS = [
    Task(torch.tensor(X[rows]), torch.tensor(Y[rows]), head)
    for head, rows in enumerate([slice(9), slice(9, 20)])
]


def learn(scheme, model=LINEAR, **options):
    learner = bcl.Learner(model, scheme, **options)
    for rows in np.split(np.arange(48), 3):
        learner.update(X[rows], Y[rows])
    return learner


def test_twins_have_equal_densities_derivatives_and_predictions():
    flat = torch.randn(5, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) / 2
    found = []
    for model in TWINS:
        target = bcl.Target(model, Gaussian(), [model.prepare(task) for task in HEADS])
        theta = target.layout.unflatten(flat)
        assert model.schema(HEADS).parents == {"w0": ["tau"], "w1": ["tau"]}
        assert list(target.prior.loc) == ["tau"]
        derivatives = target.value_and_grad(flat), target.precision(flat[0])
        found.append(
            [derivatives, model.moments(theta, HEADS[1])[:2], model.constrain(theta, HEADS)]
        )
    assert_close(*found, rtol=1e-9, atol=1e-9)


def test_twins_reach_the_same_variational_posterior():
    posteriors = []
    for model in TWINS:
        learner = bcl.Learner(model, bcl.VCL(covariance="full", samples=256, epochs=100))
        learner.update(X[:16], Y[:16], head=0)
        posteriors.append(learner.posterior)
    first, second = posteriors
    for name, variance in first.variance.items():
        assert ((first.mean[name] - second.mean[name]).abs() < 0.05 * variance.sqrt()).all()
        assert_close(variance, second.variance[name], rtol=0.08, atol=0)


@pytest.mark.parametrize(
    ("scheme", "tolerance"),
    [
        (bcl.Laplace(), 1e-8),
        (bcl.ADF(), 1e-8),
        (bcl.VCL(covariance="full"), 0.05),
        (bcl.SMC(), 0.15),
    ],
    ids=["laplace", "adf", "vcl", "smc"],
)
def test_every_scheme_finds_the_conjugate_posterior_through_a_coreset_and_a_checkpoint(
    scheme, tolerance, tmp_path
):
    learn(scheme, coreset=bcl.coresets.Random(2)).save(tmp_path / "learner")
    posterior = bcl.Learner.load(tmp_path / "learner", LINEAR).posterior
    assert np.abs((posterior.mean["w"].numpy() - MEAN) / SD).max() < tolerance
    assert np.abs(posterior.variance["w"].sqrt().numpy() / SD - 1).max() < tolerance


@pytest.mark.parametrize(
    "settings", [{}, {"batch_size": 13, "epochs": 300}], ids=["whole", "ragged minibatches"]
)
def test_mean_field_has_the_analytic_optimum_and_elbo(settings):
    learner = bcl.Learner(LINEAR, bcl.VCL(start="fresh", **settings))
    info = learner.update(X, Y)
    assert np.abs((learner.posterior.mean["w"].numpy() - MEAN) / SD).max() < 0.1
    assert learner.posterior.variance["w"].numpy() == pytest.approx(
        1 / PRECISION.diagonal(), rel=0.1
    )
    gap = (np.log(PRECISION.diagonal()).sum() - np.linalg.slogdet(PRECISION)[1]) / 2
    # Four standard errors: 20 steps of 32 independent draws, each with an sd near 1.5.
    assert info.evidence == pytest.approx(LOG_EVIDENCE - gap, abs=2 if settings else 0.25)


def test_uneven_tasks_share_compilations_and_the_configuration_is_left_alone(caplog):
    before = dict(jax.config.values), dist.Distribution._validate_args
    learner = bcl.Learner(LINEAR, bcl.VCL())
    learner.update(X, Y)
    with jax.log_compiles():
        for rows in (17, 30, 41):
            learner.update(X[:rows], Y[:rows])
        assert "Compiling" not in caplog.text
        jax.jit(lambda value: value + 1)(1)
    assert "Compiling" in caplog.text
    assert learner.posterior.mean["w"].dtype == torch.float64
    assert (dict(jax.config.values), dist.Distribution._validate_args) == before


def test_a_used_model_can_be_copied_and_pickled():
    task = LINEAR.prepare(Task(torch.tensor(X), torch.tensor(Y)))
    for model in copy.deepcopy(LINEAR), pickle.loads(pickle.dumps(LINEAR)):
        assert model.layout([task]) == {"w": (2,)}


def test_labels_and_indices_work_in_float32_and_are_checked():
    def groups(x, y=None):
        logits = numpyro.sample("logits", dist.Normal(0, 2).expand([2, 3]).to_event(2))
        numpyro.sample("y", dist.Categorical(logits=logits[x]), obs=y)

    learner = bcl.Learner(bcl.from_numpyro(groups), bcl.Laplace())
    learner.update([0] * 6 + [1] * 6, np.float32([2] * 6 + [1] * 6))
    probs = learner.predict([0, 1]).probs
    assert probs.dtype == torch.float32
    assert probs.argmax(1).tolist() == [2, 1]
    with pytest.raises(bcl.InputError, match=r"row 1 .* out of range"):
        learner.update([0, 1], [0, 3])
    with pytest.raises(bcl.InputError, match="index that is out of range"):
        learner.predict([0, 2])


def test_a_large_program_gets_the_fisher_diagonal():
    def wide(x, y=None):
        w = numpyro.sample("w", dist.Normal(0, 1).expand([1001]).to_event(1))
        numpyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)

    model, x = bcl.from_numpyro(wide), torch.tensor(RANDOM.normal(size=(20, 1001)))
    point = {
        "w": torch.full((1001,), 1e-9, dtype=torch.float64)
    }  # where either label has the same squared score
    (block,) = model.curvature(point, [Task(x, torch.zeros(20, dtype=torch.float64))], "diagonal")
    assert_close(block.precision.values, x.square().sum(0) / 4, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("shift", "message"),
    [
        (lambda x: numpyro.param("b", 0.0), "numpyro.param"),
        (lambda x: numpyro.sample("b", dist.Bernoulli(0.5)), "discrete"),
        (lambda x: numpyro.sample("b", dist.Normal(jnp.zeros((2, len(x))), 1))[0], "first axis"),
        (lambda x: numpyro.sample("b", dist.Normal(0, 1 / len(x))), "depends on the data"),
        (lambda x: x.mean(), "depends on the other rows"),
        (lambda x: x[:, :1], "one term for each row"),
        (lambda x: np.sin(x[:, 0]), "jax.numpy"),
    ],
)
def test_programs_that_cannot_be_carried_on_are_refused(shift, message):
    def program(x, y=None):
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("a", dist.Normal(0, 1)) + shift(x), 1), obs=y
        )

    with pytest.raises(bcl.InputError, match=message):
        bcl.Learner(bcl.from_numpyro(program), bcl.Laplace()).update(X, Y)


def test_pyro_also_refuses_rows_that_depend_on_each_other():
    def centred(x, y=None):
        pyro.sample(
            "y",
            torch_dist.Normal(pyro.sample("a", torch_dist.Normal(0, 1)) * (x - x.mean()), 1),
            obs=y,
        )

    with pytest.raises(bcl.InputError, match="depends on the other rows"):
        bcl.Learner(bcl.from_pyro(centred), bcl.Laplace()).update(X[:, 0], Y)
