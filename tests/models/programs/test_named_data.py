"""Any signature, by name. The model is linear and Gaussian, so Laplace must be exact."""

import numpy as np
import pandas as pd
import pytest
import torch
from engines_alike import NUMPYRO, PYRO, both_engines, fitted
from torch.testing import assert_close
from torch.utils.data import DataLoader

import bayes_cl as bcl

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(RANDOM.normal(size=(24, 3)), columns=["dose", "age", "response"])
DESIGN = torch.tensor(FRAME[["dose", "age"]].to_numpy())
PRECISION = DESIGN.T @ DESIGN / 0.5**2 + torch.eye(2)
MEAN = torch.linalg.solve(PRECISION, DESIGN.T @ torch.tensor(FRAME.response.to_numpy()) / 0.5**2)


def regression(ppl):
    def program(N, dose, age, noise=0.5, response=None):
        w = ppl.sample("w", ppl.dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        with ppl.plate("patients", N):
            ppl.sample("obs", ppl.dist.Normal(w[0] * dose + w[1] * age, noise), obs=response)

    return program


MODELS = {id(ppl): ppl.model(regression(ppl)) for ppl in (PYRO, NUMPYRO)}  # compiled once


def columns(rows):
    return {name: values.to_numpy() for name, values in FRAME[rows].items()} | {
        "N": len(FRAME[rows])
    }


def assert_exact(learner):
    assert_close(learner.posterior.mean["w"], MEAN)
    assert_close(learner.posterior.covariance(), PRECISION.inverse())


@both_engines
def test_keywords_a_dict_and_a_data_frame_in_any_order_are_the_same(ppl):
    learner = bcl.Learner(MODELS[id(ppl)], bcl.Laplace())
    learner.update(**columns(slice(0, 5)))
    learner.update(columns(slice(5, 6)))
    learner.update(FRAME[6:15].assign(remark="unused"), N=9)
    learner.update(FRAME[15:][["response", "age", "dose"]])
    assert_exact(learner)
    assert_close(learner.predict(FRAME[["age", "dose"]]).mean, DESIGN @ MEAN)


@both_engines
def test_a_coreset_and_a_checkpoint_keep_names_and_constants(ppl, tmp_path):
    model = MODELS[id(ppl)]
    first = fitted(model, columns(slice(0, 12)), coreset=bcl.coresets.KCenter(budget=5))
    first.save(tmp_path / "learner")
    learner = bcl.Learner.load(tmp_path / "learner", model)
    learner.update(FRAME[12:], noise=0.5)
    assert learner.stored == 5
    assert_exact(learner)


def test_rows_keep_the_constants_of_their_own_batch():
    batches = [columns(slice(0, 12)) | {"noise": 2.0}, columns(slice(12, 24)) | {"noise": 0.1}]
    learner = fitted(MODELS[id(PYRO)], *batches, coreset=bcl.coresets.Random(6))
    weights = torch.tensor([2.0**-2] * 12 + [0.1**-2] * 12, dtype=torch.float64)
    expected = DESIGN.T @ (weights[:, None] * DESIGN) + torch.eye(2)
    assert_close(learner.posterior.dense_precision(), expected)


def test_a_loader_may_yield_dicts():
    def program(dose, age, response=None):
        regression(PYRO)(len(dose), dose, age, response=response)

    assert_exact(fitted(bcl.from_pyro(program), DataLoader(FRAME.to_dict("records"), 5)))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"doze": FRAME.dose, "dose": None}, "unknown argument 'doze'; did you mean dose"),
        ({"age": None}, "needs age"),
        ({"response": None}, "needs response|not given.*response"),
        ({"age": FRAME.age[:23]}, "differ in length.*23.*age"),
        ({"age": FRAME.age.where(FRAME.index != 7)}, "age has NaN in row 7"),
        ({"response": FRAME.response.where(FRAME.index != 3)}, "response has NaN in row 3"),
        ({"age": np.ma.masked_array(FRAME.age, FRAME.index == 2)}, "age has NaN in row 2"),
        ({"age": ["old"] * 24}, "age"),
        ({"noise": float("nan")}, "noise has NaN"),
        ({"N": 25}, "N.*25"),
    ],
)
@pytest.mark.parametrize("earlier", [0, 1])
def test_bad_data_are_named_and_leave_the_learner_as_it_was(change, message, earlier):
    learner = fitted(MODELS[id(PYRO)], *[columns(slice(24))] * earlier)
    data = {name: one for name, one in (columns(slice(24)) | change).items() if one is not None}
    with pytest.raises(bcl.InputError, match=message):
        learner.update(**data)
    assert len(learner.history) == earlier


def test_a_prediction_never_makes_an_input_up():
    learner = fitted(MODELS[id(PYRO)], columns(slice(24)))
    with pytest.raises(bcl.InputError, match="needs age"):
        learner.predict(dose=FRAME.dose)

    def optional(dose, age=None, response=None):
        regression(PYRO)(len(dose), dose, age, response=response)

    with pytest.raises(bcl.InputError, match="to predict 'obs', the program needs age"):
        fitted(bcl.from_pyro(optional), FRAME).predict(dose=FRAME.dose)


@both_engines
def test_an_array_that_is_as_long_as_the_rows_by_chance_can_be_named(ppl):
    def program(values, levels):
        w = ppl.sample("w", ppl.dist.Normal(levels, 1.0).to_event(1))
        ppl.sample("obs", ppl.dist.Normal(w.sum(), 1.0), obs=values)

    data = {"values": np.array([1.0, 2.0, 3.0]), "levels": np.array([0.0, 1.0, 2.0])}
    with pytest.raises(bcl.InputError, match="constants="):
        fitted(ppl.model(program), data)
    for options in {"constants": ["levels"]}, {"rows": "values"}:
        total = fitted(ppl.model(program, **options), data).posterior.mean["w"].sum()
        assert float(total) == pytest.approx((3 / 3 + 6) / (1 / 3 + 3))


@both_engines
def test_a_model_may_have_no_inputs_or_take_one_dict(ppl):
    def level(data):
        ppl.sample(
            "obs", ppl.dist.Normal(ppl.sample("mu", ppl.dist.Normal(0.0, 1.0)), 1.0), obs=data
        )

    values = np.array([1.0, 2.0, 6.0])
    learner = fitted(
        ppl.model(level), values[:1], {"data": values[1:]}, coreset=bcl.coresets.KCenter(1)
    )
    assert learner.predict().mean.tolist() == pytest.approx([9 / 4])
    nested = fitted(ppl.model(lambda data: level(data["y"])), {"data": {"y": values}})
    assert float(nested.posterior.mean["mu"]) == pytest.approx(9 / 4)


def test_a_pair_and_the_arguments_own_names_mix():
    def program(features, labels=None):
        regression(PYRO)(len(features), features[:, 0], features[:, 1], response=labels)

    learner = bcl.Learner(bcl.from_pyro(program), bcl.Laplace())
    learner.update(FRAME[:9][["dose", "age"]], FRAME.response[:9])
    learner.update(features=FRAME[9:][["age", "dose"]], labels=FRAME.response[9:])
    assert_exact(learner)


def test_a_module_matches_columns_by_name():
    linear = torch.nn.Linear(2, 1, bias=False).double()
    learner = bcl.Learner(bcl.from_module(linear, bcl.likelihoods.Gaussian(0.5)), bcl.Laplace())
    learner.update(FRAME[:9][["dose", "age"]], FRAME.response[:9])
    learner.update(FRAME[9:][["age", "response", "dose"]].rename(columns={"response": "y"}))
    assert_close(learner.posterior.mean["weight"][0], MEAN)
    assert_close(learner.predict(FRAME[["age", "dose"]]).mean, DESIGN @ MEAN)
    with pytest.raises(bcl.InputError, match="lacks 'age', has 'response'"):
        learner.predict(FRAME[["dose", "response"]])


@both_engines
@pytest.mark.parametrize("given_whole", [True, False])
def test_a_plate_that_subsamples_counts_each_row_once(ppl, given_whole):
    def program(dose, age, response=None):
        w = ppl.sample("w", ppl.dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        size, subsample = (len(dose), 5) if given_whole else (1000, len(dose))
        with ppl.plate("patients", size, subsample_size=subsample) as chosen:
            chosen = chosen if given_whole else slice(None)
            mean = w[0] * dose[chosen] + w[1] * age[chosen]
            ppl.sample("obs", ppl.dist.Normal(mean, 0.5), obs=response[chosen])

    assert_exact(fitted(ppl.model(program), FRAME[:3], FRAME[3:]))


@both_engines
def test_a_row_with_a_weight_counts_that_many_times(ppl):
    model = MODELS[id(ppl)]
    learner = bcl.Learner(model, bcl.Laplace())
    task = learner.read(columns(slice(24)), None, None, {})
    weights = torch.arange(24) % 3
    learner.update(task.replace(weights=weights.double()))
    repeated = fitted(model, task[torch.arange(24).repeat_interleave(weights)])
    assert_close(learner.posterior.mean, repeated.posterior.mean)
    assert_close(learner.posterior.covariance(), repeated.posterior.covariance())
