import pytest
from toy_runs import blobs, line_table

import bayes_cl as bcl
from bayes_cl.experiments.inputs.own_models import build_model

MODELS = """
import numpyro
import pyro
from torch import nn

import bayes_cl as bcl


def in_pyro(x, y=None):
    slope = pyro.sample("slope", pyro.distributions.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", pyro.distributions.Normal(slope * x[:, 0], 0.1), obs=y)


def in_numpyro(x, y=None):
    slope = numpyro.sample("slope", numpyro.distributions.Normal(0.0, 1.0))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", numpyro.distributions.Normal(slope * x[:, 0], 0.1), obs=y)


def as_module(inputs, outputs):
    return bcl.from_module(nn.Linear(inputs, outputs, bias=False), bcl.likelihoods.Gaussian(0.1))


def network(inputs, outputs, width=3):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


def forgot_to_return():
    nn.Linear(2, 2)


def one_argument(x):
    pass


def first_rows(x, y, count):
    return list(range(count))
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "models.py").write_text(MODELS)
    return path


def test_one_model_gives_the_same_figures_in_pyro_in_numpyro_and_as_a_module(file, tmp_path):
    stream = bcl.data.table(line_table(tmp_path / "line.csv"), "y", "site")
    names = ["in_pyro", "in_numpyro", "as_module"]
    arms = {name: bcl.Arm("laplace:prediction=mean", model=f"{file}:{name}") for name in names}
    results = bcl.compare(stream, arms, coreset=f"{file}:first_rows:2", seeds=1, progress=False)
    assert len({arm["model"]["kind"] for arm in results.config["arms"].values()}) == 3
    summary = results.summary()
    assert summary["rmse"].tolist() == pytest.approx([summary["rmse"].iloc[0]] * 3, rel=1e-3)
    assert summary["stored"].tolist() == [6] * 3


def test_a_regression_model_is_refused_for_class_labels(file):
    with pytest.raises(bcl.InputError, match="no class probabilities"):
        bcl.compare(blobs("domain"), "laplace", model=f"{file}:in_pyro")


def test_a_factory_is_sized_by_the_stream_and_seeded(file):
    first, again, other = (
        build_model(f"{file}:network", blobs("class"), seed).weights(None) for seed in (0, 0, 1)
    )
    assert (first["0.weight"].shape, first["2.weight"].shape) == ((3, 2), (6, 3))
    assert first["0.weight"].equal(again["0.weight"]) and not first["0.weight"].equal(
        other["0.weight"]
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("netwrok", "did you mean network"),
        ("forgot_to_return", "not NoneType"),
        ("one_argument", "cannot tell whether one_argument is Pyro or NumPyro"),
    ],
)
def test_what_is_not_a_model_is_refused_by_name(file, name, cause):
    with pytest.raises(bcl.InputError, match=cause):
        build_model(f"{file}:{name}", blobs())


@pytest.mark.parametrize(
    ("source", "cause"), [("\nimport absent", "absent.*bad.py, line 2"), ("def (", "line 1")]
)
def test_a_file_that_cannot_run_is_refused_with_its_line(source, cause, tmp_path):
    (tmp_path / "bad.py").write_text(source)
    with pytest.raises(bcl.InputError, match=cause):
        build_model(f"{tmp_path}/bad.py:model", blobs())
