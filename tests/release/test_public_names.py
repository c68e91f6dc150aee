"""A program written against release 0.1.0 keeps working. Only public paths are used here."""

import functools
import inspect
import json
import math
import struct
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from release.format_1 import cases
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl

INTERFACE = json.loads(Path(__file__).with_name("interface.json").read_text())
LINES = [cases.line(0), cases.line(1)]

# Each documented path below `bayes_cl`, and its name below `bcl`. The modules `precision` and
# `baselines` have none, so their classes stand for them. `Prediction` is checked where it is made.
PATHS = {
    "models.pyro_program.from_pyro": "from_pyro",
    "models.numpyro_program.from_numpyro": "from_numpyro",
    "models.module.from_module": "from_module",
    "models.heads.MultiHead": "MultiHead",
    "models.likelihoods": "likelihoods",
    "models.features": "features",
    "continual.learner.Learner": "Learner",
    "continual.coresets": "coresets",
    "errors.InputError": "InputError",
    "errors.InferenceWarning": "InferenceWarning",
    "schemes.vcl.VCL": "VCL",
    "schemes.laplace.Laplace": "Laplace",
    "schemes.adf.ADF": "ADF",
    "schemes.smc.SMC": "SMC",
    "schemes.owm.OWM": "OWM",
    "schemes.base.Info": "Info",
    "models.target.Target": "Target",
    "posteriors.gaussian.Gaussian": "posteriors.Gaussian",
    "posteriors.particles.Particles": "posteriors.Particles",
    "data": "data",
    "experiments.audits.audit": "audit",
    "diagnostics.export.to_arviz": "to_arviz",
    "diagnostics.pruning.pruning": "pruning",
    "diagnostics.subspaces.subspaces": "subspaces",
    "diagnostics.metrics": "metrics",
    "diagnostics.plots": "plots",
    "experiments.comparison.compare": "compare",
    "experiments.arms.Arm": "Arm",
    "experiments.networks.Network": "Network",
    "experiments.results.Results": "Results",
    "experiments.sweeps.sweep": "sweep",
    "experiments.reproduction.reproduce": "reproduce",
    "experiments.estimators.ContinualClassifier": "ContinualClassifier",
    "experiments.estimators.ContinualRegressor": "ContinualRegressor",
    "posteriors.Full": "posteriors.Full",
    "posteriors.Gaussian": "posteriors.Gaussian",
    "models.likelihoods.Bernoulli": "likelihoods.Bernoulli",
    "models.likelihoods.Categorical": "likelihoods.Categorical",
    "models.likelihoods.Gaussian": "likelihoods.Gaussian",
    "models.likelihoods.Likelihood": "likelihoods.Likelihood",
    "models.likelihoods.shaped_like": "likelihoods.shaped_like",
    "posteriors.precision.Diagonal": "posteriors.Diagonal",
    "posteriors.precision.Full": "posteriors.Full",
    "posteriors.precision.Kronecker": "posteriors.Kronecker",
    "schemes.baselines.CoresetOnly": "CoresetOnly",
    "schemes.baselines.EWC": "EWC",
    "schemes.baselines.FineTune": "FineTune",
    "schemes.baselines.Joint": "Joint",
    "schemes.baselines.SI": "SI",
}

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")


def imported(path):
    """What `from bayes_cl.a.b import c` gives for "a.b.c"."""
    module, _, name = f"bayes_cl.{path}".rpartition(".")
    return getattr(__import__(module, fromlist=[name]), name)


def reached(path, root=bcl):
    return functools.reduce(getattr, path.split("."), root)


def snapshots(learner, tasks):
    history = []
    for task in tasks:
        learner.update(*task)
        history.append(learner.snapshot())
    return history


def learnt(model, scheme, coreset=None, tasks=LINES):
    return snapshots(bcl.Learner(model, scheme, coreset), tasks)[-1]


def flat(sites):
    return torch.cat([sites["weight"].flatten(), sites["bias"]])


def exact(tasks=LINES):
    """The mean and precision of `cases.linear_regression` after these tasks."""
    x = torch.cat([task[0] for task in tasks])
    y = torch.cat([task[1] for task in tasks])
    design = nn.functional.pad(x, (0, 1), value=1)
    precision = torch.eye(3) + 4 * design.T @ design
    return torch.linalg.solve(precision, 4 * design.T @ y), precision


def blobs(scenario="task"):
    y = torch.arange(48) % 4
    centres = 4 * torch.stack([y % 2 - 0.5, y // 2 - 0.5], 1)
    train = centres + cases.inputs(0, 48).float() / 2
    test = centres + cases.inputs(1, 48).float() / 2
    return bcl.data.split((train, y), (test, y), scenario=scenario)


def has_marks(figure):
    return any(axes.has_data() for axes in figure.axes)


@pytest.fixture(scope="module")
def mnist_folder(tmp_path_factory):
    """Twenty made-up images in MNIST's files."""
    folder = tmp_path_factory.mktemp("images")
    pixels = np.random.RandomState(0).bytes(20 * 784)
    images = struct.pack(">4I", 0x803, 20, 28, 28) + pixels
    labels = struct.pack(">2I", 0x801, 20) + bytes(range(10)) * 2
    for part in ("train", "t10k"):
        (folder / f"{part}-images-idx3-ubyte").write_bytes(images)
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(labels)
    return folder


@pytest.fixture(scope="module")
def audit():
    schemes = {"narrow": bcl.Laplace(covariance="diagonal"), "full": "laplace:covariance=full"}
    problem = bcl.problems.linear()
    return bcl.audit(problem.model, schemes, problem.tasks[:2], orders=1)


@pytest.fixture(scope="module")
def pruning():
    stream = blobs()
    learner = bcl.Learner(bcl.Network([4]).build(stream), bcl.VCL(epochs=60, lr=0.05))
    history = snapshots(learner, [(task.x, task.y, task.head) for task in stream])
    return bcl.pruning(history, stream, draws=2)


@pytest.fixture(scope="module")
def reproduction(mnist_folder):
    return bcl.reproduce("split-mnist", data_dir=mnist_folder, only=["adf"], seeds=1)


@pytest.mark.parametrize("path", PATHS)
def test_a_documented_path_gives_the_same_object(path):
    assert imported(path) is reached(PATHS[path])


def test_released_names_are_still_exported():
    for path, names in INTERFACE["exports"].items():
        module = reached(path) if path else bcl
        assert set(names.split()) <= set(module.__all__), path


def broken_parameters(function, released):
    """How calls that were valid for the `released` parameters would now fail."""
    now = dict(inspect.signature(function).parameters)
    now.pop("self", None)
    kinds = {parameter.kind for parameter in now.values()}
    by_position = True
    required = set()
    for position, word in enumerate(released.split()):
        name = word.rstrip("=")
        if word.startswith("*"):
            by_position = False
            kind = (
                inspect.Parameter.VAR_KEYWORD if "**" in word else inspect.Parameter.VAR_POSITIONAL
            )
            if word != "*" and kind not in kinds:
                yield f"{word} is gone"
        elif name not in now or now[name].kind == now[name].POSITIONAL_ONLY:
            yield f"{name} is gone"
        elif by_position and now[name].kind == now[name].KEYWORD_ONLY:
            yield f"{name} has become keyword-only"
        elif by_position and list(now).index(name) != position:
            yield f"{name} has moved"
        if word == name:
            required.add(name)
    for name, parameter in now.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        needed = parameter.default is parameter.empty and not variadic
        if needed and name not in required and not name.startswith("_"):
            yield f"{name} has become required"


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=0, added=0, *, also=0, c=0: None, []),
        (lambda a, added=0, b=0, *, c=0: None, ["b has moved"]),
        (lambda a, b, *, c=0: None, ["b has become required"]),
        (lambda a, *, b=0, c=0: None, ["b has become keyword-only"]),
        (lambda a, b=0, *, added: None, ["c is gone", "added has become required"]),
    ],
)
def test_the_check_of_parameters_tells_additions_from_breaks(function, broken):
    assert list(broken_parameters(function, "a b= * c=")) == broken


def test_released_parameters_are_still_accepted(audit, pruning, reproduction):
    learner = learnt(cases.linear_regression(), bcl.Laplace())
    returned = {
        "audit": audit,
        "pruning": pruning,
        "reproduce": reproduction,
        "from_module": learner.model,
        "Learner.predict": learner.predict(LINES[0][0]),
    }
    broken = []
    for path, released in INTERFACE["parameters"].items():
        maker, _, method = path.partition("().")
        if method:
            function = getattr(returned[maker], method)
        elif path.startswith("models."):
            module, name, *rest = path.split(".")[1:]
            function = functools.reduce(getattr, rest, imported(f"models.{module}.{name}"))
        else:
            function = reached(path)
        broken += [f"{path}: {how}" for how in broken_parameters(function, released)]
    assert broken == []


@pytest.mark.parametrize("command", INTERFACE["flags"])
def test_released_flags_are_still_accepted(command, capsys):
    main = entry_points(group="console_scripts")["bayes-cl"].load()
    words = INTERFACE["flags"][command].replace("=", "=1").split()
    # Flags are parsed before --help ends the command, and their values are checked after.
    assert main([command, "--help", *words]) == 0, capsys.readouterr().err
    assert main([command, "--help", "--no-such-flag"]) == 2


def test_the_version_is_shown(capsys):
    main = entry_points(group="console_scripts")["bayes-cl"].load()
    assert main(["--version"]) == 0
    assert bcl.__version__ in capsys.readouterr().out


def test_learner_and_prediction(tmp_path):
    x, y = LINES[0]
    model = cases.linear_regression()
    learner = bcl.Learner(model, bcl.Laplace(covariance="full"), bcl.coresets.Random(3), seed=1)
    first, _ = snapshots(learner, LINES)
    mean, precision = exact()
    assert len(first.history) == 1
    assert isinstance(learner.history[1], bcl.Info)
    assert learner.heads == [None]
    assert [len(rows) for rows in learner.memory] == [3, 3]
    assert learner.stored == 6
    assert_close(flat(learner.posterior.mean), mean)
    assert_close(learner.posterior_for(None).dense_precision(), precision)
    assert (flat(learner.carried.variance) > flat(learner.posterior.variance)).all()
    assert learner.prepare(learner.template()).x.shape == (2, 2)
    assert learner.sample(5, seed=0)["weight"].shape == (5, 1, 2)

    prediction = learner.predict(x, method="linearised")
    design = nn.functional.pad(x, (0, 1), value=1)
    assert isinstance(prediction, imported("models.prediction.Prediction"))
    assert prediction.method == "linearised"
    assert prediction.probs is None
    assert_close(prediction.mean, design @ mean)
    assert_close(prediction.model_variance, (design @ precision.inverse() @ design.T).diagonal())
    assert_close(prediction.noise_variance, torch.full_like(y, 0.25))
    normal = torch.distributions.Normal(prediction.mean, prediction.std)
    assert_close(prediction.log_prob(y), normal.log_prob(y))

    learner.save(tmp_path / "learner")
    assert_close(flat(bcl.Learner.load(tmp_path / "learner", model).posterior.mean), mean)
    assert learner.to_arviz(draws=6).posterior["bias"].shape == (1, 6, 1)
    exported = bcl.to_arviz(learner, x, y, draws=6, log_likelihood=True)
    assert exported.log_likelihood["y"].shape == (1, 6, 12)
    with pytest.raises(bcl.InputError, match="shape"):
        learner.predict(x[:, :1])


@pytest.mark.parametrize(
    "scheme",
    [
        bcl.VCL(covariance="full", epochs=100),
        bcl.Laplace(),
        bcl.ADF(),
        bcl.SMC(particles=100, moves=2),
        bcl.OWM(),
        bcl.EWC(),
        bcl.SI(epochs=60, lr=0.05),
        bcl.FineTune(),
        bcl.Joint(),
        bcl.CoresetOnly(bcl.Laplace()),
    ],
    ids=lambda scheme: type(scheme).__name__,
)
def test_a_scheme_finds_the_line(scheme):
    coreset = bcl.coresets.KCenter(6) if isinstance(scheme, bcl.CoresetOnly) else None
    learner = learnt(cases.linear_regression(), scheme, coreset)
    assert_close(flat(learner.posterior.mean), exact()[0], atol=0.25, rtol=0)


def test_programs_agree():
    pyro = learnt(bcl.from_pyro(cases.pyro_program), bcl.Laplace(), tasks=LINES[:1])
    numpyro = learnt(bcl.from_numpyro(cases.numpyro_program), bcl.Laplace(), tasks=LINES[:1])
    assert pyro.posterior.mean["slopes"].tolist() == pytest.approx([1, -0.5], abs=0.2)
    assert_close(pyro.posterior.mean, numpyro.posterior.mean, atol=1e-4, rtol=0)


def test_heads_and_likelihoods():
    module = bcl.MultiHead(nn.Identity(), lambda: nn.Linear(2, 1))
    x, y = cases.labels(0)
    assert_close(module(x, "a"), module.head("a")(x))
    model = bcl.from_module(module, bcl.likelihoods.Bernoulli())
    learner = learnt(model, bcl.Laplace(), tasks=[(x, y, "a"), (x, 1 - y, "b")])
    assert bcl.metrics.accuracy(learner.predict(x, "a").probs.numpy(), y) > 0.8
    assert bcl.metrics.accuracy(learner.predict(x, "b").probs.numpy(), y) < 0.2
    assert model.inventory()["heads.b.weight"] == "bayesian"
    log_prob = bcl.likelihoods.Categorical().log_prob(torch.zeros(12, 2), {}, y)
    assert_close(log_prob, torch.full((12,), -math.log(2)))


def test_a_likelihood_of_ones_own():
    from bayes_cl.models.likelihoods import Likelihood, shaped_like
    from pyro.distributions import Normal

    from bayes_cl.models.base import Moments

    class HalfUnitNoise(Likelihood):
        def targets(self, y, outputs):
            return y.to(outputs.dtype)

        def distribution(self, outputs, theta):
            return Normal(outputs, 0.5).to_event(1)

        def hessian_root(self, outputs, point):
            return torch.diag_embed(torch.full_like(outputs, 2))

        def moments(self, outputs, theta, y):
            mean = shaped_like(outputs, y)
            return Moments(mean, torch.full_like(mean, 0.25))

    learner = learnt(bcl.from_module(nn.Linear(2, 1).double(), HalfUnitNoise()), bcl.Laplace())
    assert_close(flat(learner.posterior.mean), exact()[0])
    assert learner.predict(LINES[0][0]).noise_variance.tolist() == pytest.approx([0.25] * 12)


def test_schemes_of_ones_own():
    @dataclass(frozen=True)
    class Newton:
        def update(self, model, prior, tasks, seed):
            target = bcl.Target(model, prior, tasks)
            mode, _ = target.mode()
            precision = bcl.posteriors.Full(target.precision(mode))
            posterior = bcl.posteriors.Gaussian.from_flat(target.layout, mode, precision)
            return posterior, bcl.Info("a Gaussian at the mode", warnings=("only a test",))

    class Anchor:
        def update(self, model, prior, tasks, seed):
            mode = bcl.Laplace(covariance="diagonal").update(model, prior, tasks, seed)[0].mean
            precision = {name: torch.tensor(10.0) for name in mode}
            info = bcl.Info("the mode", prediction="mean", note="not Bayes")
            return bcl.posteriors.Gaussian.from_diagonal(mode, precision), info

    with pytest.warns(bcl.InferenceWarning, match="only a test"):
        learner = learnt(cases.linear_regression(), Newton())
    assert_close(flat(learner.posterior.mean), exact()[0])
    learner = learnt(cases.linear_regression(), Anchor())
    assert flat(learner.posterior.variance).tolist() == pytest.approx([0.1] * 3)
    assert learner.predict(LINES[0][0]).method == "mean"


def test_target():
    learner = learnt(cases.linear_regression(), bcl.Laplace(), bcl.coresets.Random(12), LINES[:1])
    target = bcl.Target(learner.model, bcl.posteriors.Gaussian(), learner.memory)
    mean, precision = exact(LINES[:1])
    x, y = LINES[0]
    mode, converged = target.mode()
    assert converged
    assert target.is_gaussian()
    assert_close(mode, mean)
    assert_close(target.precision(mode), precision)
    assert_close(target.prior_precision(mode), torch.eye(3).double())
    assert target.prior_diagonal(mode).tolist() == [1, 1, 1]
    assert target.initial().shape == (3,)
    assert target.sample_prior(2000).std().item() == pytest.approx(1, abs=0.1)
    prior = torch.distributions.Normal(0, 1).log_prob(mode).sum().item()
    likelihood = torch.distributions.Normal(x @ mode[:2] + mode[2], 0.5).log_prob(y).sum().item()
    assert target.log_prior(mode[None]).item() == pytest.approx(prior)
    assert target.log_likelihood(mode[None]).item() == pytest.approx(likelihood)
    assert target.log_prob(mode[None]).item() == pytest.approx(prior + likelihood)
    value, gradient = target.value_and_grad(mode[None])
    assert value.item() == pytest.approx(prior + likelihood)
    assert gradient.abs().max() < 1e-6


def test_gaussian():
    posteriors = bcl.posteriors
    loc = posteriors.Sites(weight=torch.ones(1, 2))
    block = posteriors.Block(("weight",), posteriors.Diagonal(torch.full((2,), 4.0)))
    weight = posteriors.Gaussian(loc, (block,))
    bias = posteriors.Gaussian.from_diagonal({"bias": torch.ones(1)}, {"bias": torch.tensor(4.0)})
    both = weight | bias
    assert isinstance(both, posteriors.Posterior)
    assert both.layout == posteriors.Layout({"weight": (1, 2), "bias": (1,)})
    assert both.structure == "diagonal"
    assert flat(both.mean).tolist() == [1] * 3
    assert flat(both.variance).tolist() == [0.25] * 3
    assert flat(both.precision_diagonal()).tolist() == [4] * 3
    assert [layout.size for layout, _, _ in both.parts()] == [2, 1]
    assert both.sample(2000)["weight"].std().item() == pytest.approx(0.5, abs=0.05)
    assert both.log_normaliser == pytest.approx(1.5 * math.log(2 / math.pi))
    at_mean = {name: value[None] for name, value in both.mean.items()}
    assert both.log_prob(at_mean).item() == pytest.approx(both.log_normaliser)
    assert_close(both.dense_precision(), 4 * torch.eye(3).double())
    assert_close(both.covariance(), torch.eye(3).double() / 4)
    assert_close(both.layer_precision(["weight", "bias"]).dense(), both.dense_precision())
    assert [list(part.mean) for part in both.split(["bias"])] == [["bias"], ["weight"]]
    assert flat(both.forget(0.5, posteriors.Gaussian()).variance).tolist() == [0.5] * 3


@pytest.mark.parametrize(
    "precision",
    [
        bcl.posteriors.Diagonal(torch.full((2,), 4.0).double()),
        bcl.posteriors.Full(4 * torch.eye(2)),
        bcl.posteriors.Kronecker(2 * torch.eye(1), 2 * torch.eye(2)),
    ],
    ids=lambda precision: type(precision).__name__,
)
def test_a_precision(precision):
    ones = torch.ones(2).double()
    assert isinstance(precision, bcl.posteriors.Precision)
    assert_close(precision.matvec(ones), 4 * ones)
    assert_close(precision.solve(ones), ones / 4)
    assert_close(precision.colour(ones), ones / 2)
    assert_close(precision.diagonal(), 4 * ones)
    assert_close(precision.variance(), ones / 4)
    assert_close(precision.scaled(0.25).dense(), ones.diag())
    assert precision.logdet().item() == pytest.approx(math.log(16))


def test_particles():
    particles = bcl.posteriors.Particles({"a": torch.tensor([0.0, 2.0])}, torch.zeros(2))
    assert len(particles) == particles.distinct == particles.ess == 2
    assert particles.layout.size == 1
    assert particles.weights.tolist() == [0.5, 0.5]
    assert particles.mean["a"] == 1
    assert particles.variance["a"] == 1
    assert particles.take(torch.tensor([1]))["a"].tolist() == [2]
    assert sorted(particles.sample(4)["a"].tolist()) == [0, 0, 2, 2]
    assert particles.gaussian().covariance().item() == pytest.approx(1)
    assert bcl.posteriors.Particles.point({"a": torch.tensor(3.0)}).mean["a"] == 3


def test_coresets():
    class First(bcl.coresets.Coreset):
        def select(self, x, y, count):
            return range(count)

    x, y = LINES[0]
    custom = bcl.coresets.Custom(2, selector=lambda x, y, count: range(count))
    for coreset in (First(2), custom):
        learner = learnt(cases.linear_regression(), bcl.Laplace(), coreset)
        assert_close(learner.memory[0].x, x[:2])
    assert len(set(bcl.coresets.Random(5).select(x, y, 5).tolist())) == 5
    outlier = torch.tensor([[0.0], [0.1], [0.2], [9.0]])
    assert 3 in bcl.coresets.KCenter(2).select(outlier, y[:4], 2)


def test_features():
    points = bcl.features.RandomFourier(1, 4000, seed=0)(torch.tensor([[0.0], [1.0]]))
    assert (points[0] @ points[1]).item() == pytest.approx(math.exp(-0.5), abs=0.05)
    features = bcl.features.RandomConvolutions((1, 8, 8), filters=3, size=3, grid=2, seed=0)
    assert features(torch.rand(5, 64)).shape == (5, features.out_features) == (5, 12)


def test_streams(mnist_folder):
    data = bcl.data
    assert [task.name for task in data.split_digits()] == ["0/1", "2/3", "4/5", "6/7", "8/9"]
    assert data.permuted_digits(2).input_shape == (64,)
    assert len(data.load("split-digits", tasks=3)) == 3
    for split in (data.split_mnist, data.split_fashion):
        assert split(mnist_folder, "class")[1].y.tolist() == [2, 3, 2, 3]
    for permuted in (data.permuted_mnist, data.permuted_fashion):
        first, second = permuted(mnist_folder, 2)
        assert not first.x.equal(second.x)
        assert_close(first.x.sort().values, second.x.sort().values)
    assert len(data.permuted(cases.labels(0), cases.labels(1), tasks=3)) == 3
    stream = data.Stream("mine", blobs().tasks, "task")
    assert [task.head for task in stream.reordered([1, 0])] == [1, 0]
    assert len(stream.validation(0.25)[0].test_y) == 6


def test_tables():
    dose = np.arange(24.0) % 12
    frame = pd.DataFrame({"dose": dose, "site": ["a", "b"] * 12, "effect": 100 + 3.5 * dose})
    stream = bcl.data.table(frame, "effect", "site", kind="regression")
    assert isinstance(stream, bcl.data.TableStream)
    assert stream.columns == ("dose",)
    assert stream.classes == ()
    model = bcl.from_module(nn.Linear(1, 1), bcl.likelihoods.Gaussian(0.05))
    learner = learnt(model, bcl.Laplace(), tasks=[(task.x, task.y) for task in stream])
    decoded = stream.decode(learner.predict(stream.encode(frame[:2])))
    assert decoded["mean"].tolist() == pytest.approx([100, 103.5], abs=0.1)


def test_metrics():
    metrics = bcl.metrics
    probs = [[0.9, 0.1], [0.9, 0.1]]
    assert metrics.accuracy(probs, [0, 1]) == 0.5
    assert metrics.ece(probs, [0, 1]) == pytest.approx(0.4)
    assert metrics.confidence_bins(probs, [0, 1]).sum(0) == pytest.approx([2, 1.8, 1])
    assert metrics.rmse([0, 0], [2, -2]) == 2
    assert metrics.interval_bins([0, 0], [1, 1], [0, 9])[0] == pytest.approx([2, 0.2, 1])
    matrix = [[1, math.nan], [0.75, 1]]
    assert metrics.forgetting(matrix) == 0.25
    assert metrics.backward_transfer(matrix) == -0.25
    x, y = LINES[0]
    prediction = learnt(cases.linear_regression(), bcl.Laplace()).predict(x)
    scores, _ = metrics.score(prediction, y)
    assert scores["nll"] == pytest.approx(-prediction.log_prob(y).mean().item())


@pytest.mark.parametrize("name", ["linear", "logistic", "hierarchical", "bimodal", "network"])
def test_a_problem(name):
    problem = getattr(bcl.problems, name)()
    loaded = bcl.problems.load(name)
    assert problem.tasks.name == name
    assert_close(problem.tasks[0].y, loaded.tasks[0].y)
    assert bcl.problems.Problem(problem.model, problem.tasks, "mine").predictions_only is None


def test_audit(audit):
    assert audit.schemes == ["narrow", "full"]
    assert audit.judged_task == 1
    assert audit.metric == "distance"
    assert audit.metric in set(audit.frame["metric"])
    assert "after task 1" in audit.caption
    assert audit.flags == []
    assert audit.has_curves
    assert audit.held_out
    assert not audit.predictions_only
    assert audit.references["trusted"].all()
    assert "mean-field" in audit.findings["narrow"]
    narrow, full = audit.table()["total"]
    assert full < 0.1 < narrow
    for name in ("audit_contours", "audit_curves", "audit_errors", "audit_pareto"):
        assert has_marks(getattr(bcl.plots, name)(audit)), name


def test_pruning(pruning, tmp_path):
    active = pruning.active()
    assert active
    assert pruning.layers == ["body.0"]
    assert pruning.metric == "accuracy"
    assert str(pruning.threshold) in pruning.rule
    assert f"{len(active)} of 4" in pruning.summary
    assert len(pruning.units) == 2 * 4
    assert pruning.final()["active"].sum() == len(active)
    assert pruning.counts()["active"].iloc[-1] == len(active)
    assert pruning.sensitivity([0.02, 1e9], snr=pruning.snr)["body.0"].tolist() == [len(active), 0]
    assert pruning.removal["accuracy"].min() > 0.8
    assert pruning.ablation["kept"].max() == 4
    assert set(pruning.transfer["task"]) == {0, 1}
    assert pruning.learner.heads == [0, 1]
    assert pruning.module().body[0].out_features == len(active)
    pruning.report(tmp_path / "report.html")
    assert "<img" in (tmp_path / "report.html").read_text()
    for name in ("ablation", "incoming", "outgoing", "sensitivity", "transfer", "unit_map"):
        assert has_marks(getattr(bcl.plots, name)(pruning)), name


def test_subspaces():
    history = snapshots(bcl.Learner(cases.linear_regression(), bcl.OWM(alpha=1.0)), LINES)
    result = bcl.subspaces(history, LINES)
    first, second = result.frame["free"]
    assert 0 < second < first < 1
    assert result.spectra["weight", 1].shape == (3,)
    assert result.bases["weight", 1].shape == (3, 3)
    assert has_marks(bcl.plots.spectrum(result))
    assert has_marks(bcl.plots.capacity(result))


def test_compare():
    schemes = {"plain": "finetune", "kept": bcl.Arm(bcl.Laplace(), "random:2", draws=10)}
    network = bcl.Network(hidden=())
    assert network.widths(blobs()) == []
    results = bcl.compare(blobs(), schemes, model=network, seeds=2, progress=False)
    assert isinstance(results, bcl.Results)
    assert results.schemes == ["plain", "kept"]
    assert results.scenario == "task"
    assert results.metrics == ["accuracy", "nll", "ece"]
    assert "2 paired seeds" in results.caption
    assert results.remarks == []
    assert len(results.frame) == 2 * 2 * 3 * 3
    assert [run.seed for run in results.finished("kept")] == [0, 1]
    assert results.label("kept") == "kept"
    assert results.final()["accuracy"].min() > 0.9
    assert results.summary(relative_to="plain")["stored"].tolist() == [0, 4]
    assert results.table()["rows kept"].tolist() == ["0", "4"]
    assert results.matrices("kept").shape == (2, 2, 2)
    assert results.reliability()["rows"].sum() == 2 * 2 * 48
    assert set(results.contraction()["scheme"]) == {"kept"}
    for name in ("calibration", "contraction", "cost", "curves", "matrices", "ranking"):
        assert has_marks(getattr(bcl.plots, name)(results)), name
    stored = bcl.Results.load(Path(__file__).with_name("format_1") / "finished")
    assert stored.schemes == ["ewc", "vcl"]


def test_sweep(tmp_path):
    lines = [
        "seeds = 1",
        'data = {source = "split-digits", tasks = 2, scenario = "class"}',
        "model = {hidden = []}",
        "schemes.owm.alpha = [1.0, 1e9]",
    ]
    (tmp_path / "sweep.toml").write_text("\n".join(lines))
    result = bcl.sweep(tmp_path / "sweep.toml", progress=False)
    assert len(result.validation.schemes) == 2
    assert result.selection["chosen"].tolist() == [True, False]
    assert result.test.schemes == ["owm:alpha=1.0"]


def test_reproduce(reproduction):
    assert len(reproduction.results.finished("adf")) == 1
    assert reproduction.table()["seeds"].tolist() == ["1"]
    assert reproduction.preset.protocol in reproduction.footnotes()


def test_estimators():
    x, y = (part.numpy() for part in LINES[0])
    regressor = bcl.ContinualRegressor(random_state=0).fit(x[:6], y[:6]).partial_fit(x[6:], y[6:])
    mean, std = regressor.predict(x, return_std=True)
    assert (abs(mean - y) < 4 * std).all()
    assert regressor.score(x, y) > 0.8
    names = np.where(y > 0, "up", "down")
    classifier = bcl.ContinualClassifier(random_state=0).fit(x, names).partial_fit(x, names)
    assert len(classifier.learner_.history) == 2
    assert classifier.classes_.tolist() == ["down", "up"]
    assert classifier.predict_proba(x).sum(1) == pytest.approx(1)
    assert (classifier.predict(x) == names).mean() > 0.8
