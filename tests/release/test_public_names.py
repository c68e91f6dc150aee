"""The names and flags that the release's README and manual show keep working."""

import functools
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

LINES = [cases.line(0), cases.line(1)]

# By what they are reached from, below `bcl`.
NAMES = {
    "": """from_pyro from_numpyro from_module MultiHead GrowingLinear Learner InputError
        InferenceWarning VCL Laplace ADF SMC NUTS OWM FineTune Joint EWC SI CoresetOnly Info Target
        audit to_arviz pruning subspaces compare Arm Network Results sweep reproduce
        ContinualClassifier ContinualRegressor""",
    "Learner": """from_draws load save update predict sample generate snapshot posterior carried
        posterior_for memory stored phi pyro_guide pyro_model to_arviz""",
    "coresets": "Custom KCenter Random Weighted",
    "data": "load permuted permuted_digits split split_digits table",
    "features": "RandomContext RandomConvolutions RandomFourier",
    "likelihoods": """Categorical Bernoulli Gaussian Poisson StudentT HeteroscedasticGaussian
        Likelihood""",
    "plots": "audit_contours audit_errors capacity curves spectrum unit_map",
    "posteriors": "Gaussian Particles Chains Diagonal Kronecker Full Storable",
    "problems": "linear",
}
# One that takes a value ends in "=".
_TABLES = "--data-dir= --tasks= --target= --task-column= --kind= --model="
_COLUMNS = """--features= --categorical= --constant= --missing= --no-scale --test-fraction=
    --decimal= --encoding="""
_NETWORKS = "--scenario= --hidden= --prior-scale= --device="
FLAGS = {
    "compare": f"""--schemes= --coreset= --seeds= --out= --orders= --validation= --evaluate=
        --workers= --threads= --scheduler= {_TABLES} {_COLUMNS} {_NETWORKS}""",
    "sweep": "--out= --data-dir= --device= --workers= --threads= --scheduler=",
    "audit": f"--schemes= --coreset= --out= --orders= {_TABLES} {_COLUMNS}",
    "pruning": f"--scheme= --epochs= --coreset= --out= {_TABLES} {_NETWORKS}",
    "reproduce": "--only= --seeds= --out= --data-dir= --workers= --threads= --device= --search",
}

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")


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


@pytest.mark.parametrize("owner", NAMES)
def test_the_manuals_names_exist(owner):
    reached = functools.reduce(getattr, owner.split(), bcl)
    assert [name for name in NAMES[owner].split() if not hasattr(reached, name)] == []


def test_the_manuals_import_of_digits():
    from bayes_cl.data.images import digits

    assert callable(digits)


@pytest.mark.parametrize("command", FLAGS)
def test_the_manuals_flags_are_accepted(command, capsys):
    main = entry_points(group="console_scripts")["bayes-cl"].load()
    words = FLAGS[command].replace("=", "=1").split()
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
    assert_close(learner.posterior_for(None).covariance(), precision.inverse())
    assert (flat(learner.carried.variance) > flat(learner.posterior.variance)).all()
    assert learner.sample(5, seed=0)["weight"].shape == (5, 1, 2)

    prediction = learner.predict(x, method="linearised")
    design = nn.functional.pad(x, (0, 1), value=1)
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
    from pyro.distributions import Normal

    class HalfUnitNoise(bcl.likelihoods.Likelihood):
        def distribution(self, outputs, theta):
            return Normal(outputs, 0.5).to_event(1)

        def hessian_root(self, outputs, point):
            return torch.diag_embed(torch.full_like(outputs, 2))

    learner = learnt(bcl.from_module(nn.Linear(2, 1).double(), HalfUnitNoise()), bcl.Laplace())
    assert_close(flat(learner.posterior.mean), exact()[0])
    assert learner.predict(LINES[0][0]).noise_variance.tolist() == pytest.approx([0.25] * 12)


def test_a_scheme_of_ones_own():
    @dataclass(frozen=True)
    class Newton:
        def update(self, model, prior, tasks, seed):
            target = bcl.Target(model, prior, tasks)
            mode, _ = target.mode()
            precision = bcl.posteriors.Full(target.precision(mode))
            posterior = bcl.posteriors.Gaussian.from_flat(target.layout, mode, precision)
            return posterior, bcl.Info("a Gaussian at the mode", warnings=("only a test",))

    with pytest.warns(bcl.InferenceWarning, match="only a test"):
        learner = learnt(cases.linear_regression(), Newton())
    assert_close(flat(learner.posterior.mean), exact()[0])


def test_coresets():
    x, y = LINES[0]
    custom = bcl.coresets.Custom(2, selector=lambda x, y, count: range(count))
    learner = learnt(cases.linear_regression(), bcl.Laplace(), custom)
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


def test_audit(audit):
    assert audit.schemes == ["narrow", "full"]
    assert audit.metric == "distance"
    assert audit.metric in set(audit.frame["metric"])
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
