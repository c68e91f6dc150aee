"""What spares an update of one row its overheads must let nothing through."""

import dataclasses
import random

import numpy as np
import numpyro
import pyro
import pytest
import torch

import bayes_cl as bcl
from bayes_cl import frozen
from bayes_cl.continual.state import State
from bayes_cl.models.schema import Schema
from bayes_cl.randomness import normals, seeded
from bayes_cl.task import Task


def counts(ppl):
    def program(group, x, y=None):
        with ppl.plate("groups", 2):
            slope = ppl.sample("slope", ppl.distributions.Normal(0.0, 1.0))
        ppl.sample("y", ppl.distributions.Poisson(np.e ** (slope[group] * x)), obs=y)

    return getattr(bcl, f"from_{ppl.__name__}")(program)


def taught(ppl):
    generator = np.random.default_rng(0)
    learner = bcl.Learner(counts(ppl), bcl.Laplace())
    learner.update(
        group=np.arange(400) % 2, x=generator.normal(size=400), y=generator.poisson(1, 400)
    )
    return learner


@pytest.mark.parametrize("ppl", [pyro, numpyro], ids=["pyro", "numpyro"])
def test_one_bad_row_is_refused(ppl):
    learner = taught(ppl)
    good = {"group": [1], "x": [0.5], "y": [2.0]}
    learner.update(good)
    for name, value, cause in [
        ("group", 2, "out of range"),
        ("group", -1, "indices begin at 0"),
        ("x", np.nan, "NaN"),
        ("y", -1.0, "out of range"),
        ("y", 0.5, "out of range"),
    ]:
        with pytest.raises(bcl.InputError, match=cause):
            learner.update(good | {name: [value]})


@pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")
def test_slight_updates_share_a_check_and_any_other_has_its_own():
    learner = taught(pyro)
    checks = [learner.update(group=[0], x=[0.5], y=[1.0]).check for _ in range(100)]
    assert 0 < sum(check is not None for check in checks) < 12
    assert all(learner.update(group=[1], x=[3.0], y=[y]).check for y in (20.0, 40.0))


def test_a_prediction_that_reads_a_blank_only_in_later_rows_is_refused():
    def program(late, y=None):
        a = pyro.sample("a", pyro.distributions.Normal(0.0, 1.0))
        pyro.sample("y", pyro.distributions.Normal(a, (late * y).exp()), obs=y)

    learner = bcl.Learner(bcl.from_pyro(program), bcl.Laplace())
    learner.update(late=[0.0, 1.0], y=[0.3, 0.2])
    learner.predict(late=[0.0])
    with pytest.raises(bcl.InputError, match="needs y"):
        learner.predict(late=[1.0])


def test_seeds_nest_and_leave_the_generators_where_they_were():
    def draws():
        return random.random(), np.random.normal(), float(torch.rand(()))

    def after(work):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        draws()  # NumPy now has a second normal value in hand
        return work(), draws(), draws()

    def nested():
        with seeded(1):
            with seeded(2):
                draws()
            return draws()

    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    first = draws()
    assert after(nested) == after(lambda: first)


def test_normals_that_are_kept_are_those_that_would_be_drawn():
    def drawn(draw, seed):
        with seeded(seed):
            return torch.cat([draw().flatten().add_(1), torch.rand(2)])

    for seed in (0, 0, 1, 0):
        kept = drawn(lambda: normals((100, 10), torch.zeros(())), seed)
        assert kept.equal(drawn(lambda: torch.randn(100, 10), seed))


@pytest.mark.parametrize("ppl", [pyro, numpyro], ids=["pyro", "numpyro"])
def test_one_bad_row_is_refused_in_a_prediction(ppl):
    learner = taught(ppl)
    learner.predict(group=[1], x=[0.5])
    for group, x, cause in [(2, 0.5, "out of range"), (-1, 0.5, "begin at 0"), (1, np.nan, "NaN")]:
        with pytest.raises(bcl.InputError, match=cause):
            learner.predict(group=[group], x=[x])


def test_newtons_method_is_the_same_in_numpy_as_in_torch(monkeypatch):
    quick = taught(pyro).posterior
    monkeypatch.setattr("bayes_cl.models.density._FEW_VALUES", 0)
    monkeypatch.setattr("bayes_cl.posteriors.cholesky._SMALL", 0)
    plain = taught(pyro).posterior
    torch.testing.assert_close(
        (quick.mean, quick.covariance(), quick.log_normaliser),
        (plain.mean, plain.covariance(), plain.log_normaliser),
    )


def test_a_changed_copy_is_the_one_that_dataclasses_would_make():
    info = bcl.Info("exact")
    changed = frozen.replace(info, warnings=("too wide",), rows=3)
    assert changed == dataclasses.replace(info, warnings=("too wide",), rows=3)
    assert changed.warnings[0].kind and not info.warnings
    state = State(schemas=(Schema(Task(torch.ones(2))),))
    assert state.templates and not frozen.replace(state, schemas=()).templates
    with pytest.raises(TypeError, match="row"):
        frozen.replace(info, row=3)
