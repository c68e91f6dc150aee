"""No stopped or finished experiment goes on under another model, or in another's folder."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from release.folders.cases import stopped
from toy_runs import skip_reports

import bayes_cl as bcl

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cl.InferenceWarning")

# Only the last task has rows beyond the knots.
TASKS = [{"age": age, "y": np.sin(age)} for age in np.linspace(20, 80, 48).reshape(2, 24)]


def hinge(knot):
    def program(age, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(age)):
            pyro.sample("y", dist.Normal(slope * (age - knot).relu(), 1.0), obs=y)

    return bcl.from_pyro(program)


def compare(model, out):
    return bcl.compare(TASKS, "laplace", model=model, seeds=1, out=out, progress=False)


def audit(model, out, schemes=("laplace",)):
    return bcl.audit(model, schemes, TASKS, orders=1, out=out, progress=False)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    skip_reports(monkeypatch)
    monkeypatch.setattr("bayes_cl.experiments.audits.audit_page", lambda *given: _Page())


class _Page:
    def write(self, path):
        path.write_text("the audit's report")


@pytest.mark.parametrize("run", [compare, audit])
def test_an_edited_model_is_refused_and_the_same_one_goes_on(run, tmp_path):
    def assert_refused():
        before = contents(tmp_path)
        with pytest.raises(bcl.InputError, match="begun with another model: the likelihood"):
            run(hinge(71), tmp_path)
        assert contents(tmp_path) == before

    stopped(lambda out: run(hinge(70), out), tmp_path, updates=1)
    assert_refused()
    assert run(hinge(70), tmp_path).frame.equals(run(hinge(70), None).frame)
    assert_refused()


@pytest.mark.parametrize("run", [compare, audit])
def test_a_model_may_be_mended_before_any_work_is_stored(run, tmp_path):
    stopped(lambda out: run(hinge(70), out), tmp_path, updates=0)
    assert run(hinge(60), tmp_path).frame.equals(run(hinge(60), None).frame)


def test_a_sweep_is_refused_when_a_module_that_its_model_imports_is_edited(tmp_path, monkeypatch):
    rows = "".join(f"{age},{np.sin(age)}\n" for age in np.linspace(20, 80, 48))
    (tmp_path / "ages.csv").write_text("age,y\n" + rows)
    (tmp_path / "mine.py").write_text(
        "import torch\ndef net():\n"
        "    return torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(1, 1))"
    )
    (tmp_path / "sweep.toml").write_text(
        'seeds = 1\nmodel = {source = "mine.py:net"}\nschemes.laplace.curvature_weight = [1.0]\n'
        'data = {source = "ages.csv", target = "y", tasks = 2, scale = false}'
    )
    bcl.sweep(tmp_path / "sweep.toml", out=tmp_path / "out", progress=False)
    monkeypatch.setattr(torch.nn, "ReLU", torch.nn.ReLU6)
    with pytest.raises(bcl.InputError, match="begun with another model"):
        bcl.sweep(tmp_path / "sweep.toml", out=tmp_path / "out", progress=False)


@pytest.mark.parametrize(
    ("intruder", "message"), [(compare, "already holds a"), (audit, "another command is writing")]
)
def test_nothing_else_writes_to_the_folder_of_a_running_audit(intruder, message, tmp_path):
    class Interrupted:
        def update(self, *arguments):
            with pytest.raises(bcl.InputError, match=message):
                intruder(hinge(70), tmp_path)
            return bcl.Laplace().update(*arguments)

    audit(hinge(70), tmp_path, [Interrupted()])
    assert (tmp_path / "report.html").read_text() == "the audit's report"


def test_an_audit_leaves_a_comparisons_folder_as_it_is(tmp_path):
    compare(hinge(70), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(bcl.InputError, match=r"already holds a results\.csv"):
        audit(hinge(70), tmp_path)
    assert contents(tmp_path) == before
