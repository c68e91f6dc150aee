"""A file's columns as a program's arguments: none is lost in silence, and gaps are named."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import bayes_cl as bcl
from bayes_cl.experiments.inputs.sources import open_for_programs


def sales(store, stores, lag, sale, exposure=1.0, y=None):
    weights = pyro.sample("weights", dist.Normal(torch.zeros(lag.shape[1]), 1.0).to_event(1))
    with pyro.plate("shops", stores):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(store)):
        mean = level[store] + lag @ weights.to(lag) + sale
        pyro.sample("obs", dist.Normal(exposure * mean, 1.0), obs=y)


MODEL = bcl.from_pyro(sales)
TABLE = pd.DataFrame(
    np.random.default_rng(0).random((24, 4)).round(3), columns=["lag1", "Lag 2", "Exposure", "y"]
).assign(store=np.arange(24) % 3, sale=["Yes", "no"] * 12, remark="none")


@pytest.fixture
def opened(tmp_path):
    def open_table(frame, model=MODEL, **settings):
        frame.to_csv(tmp_path / "sales.csv", index=False)
        return open_for_programs(str(tmp_path / "sales.csv"), [model], {}, tasks=2, **settings)[0]

    return open_table


def with_gap(column, line):
    return TABLE.assign(**{column: TABLE[column].mask(TABLE.index + 2 == line)})


def joined(stream, name):
    return torch.cat([task.batch.rows[name] for task in stream]).numpy()


def test_the_command_and_python_match_the_same_columns(opened):
    stream = opened(TABLE)
    np.testing.assert_array_equal(joined(stream, "lag"), TABLE[["lag1", "Lag 2"]])
    np.testing.assert_array_equal(joined(stream, "exposure"), TABLE.Exposure)
    np.testing.assert_array_equal(joined(stream, "sale"), TABLE.sale == "Yes")
    assert [task.name for task in stream] == ["part 0", "part 1"]
    assert "lag has the columns 'lag1', 'Lag 2'" in stream.notes
    assert "left out what the program does not take: 'remark'" in stream.notes
    learner = bcl.Learner(MODEL, bcl.Laplace())
    task = learner.read(TABLE.assign(sale=TABLE.sale == "Yes"), None, None, {"stores": 3})
    for name, values in task.rows.items():
        np.testing.assert_array_equal(joined(stream, name), values)
    misspelt = TABLE.rename(columns={"Exposure": "exposures"})
    for attempt in (lambda: opened(misspelt), lambda: learner.update(misspelt, stores=3)):
        with pytest.raises(bcl.InputError, match="takes exposure, but the table has 'exposures'"):
            attempt()


@pytest.mark.parametrize(
    ("column", "missing"), [("Lag 2", None), ("sale", None), ("store", None), ("store", "impute")]
)
def test_a_gap_is_refused_by_its_column_and_its_line(opened, column, missing):
    with pytest.raises(bcl.InputError, match=f"row 20, column '{column}'.*--missing drop"):
        opened(with_gap(column, 20), missing=missing)


@pytest.mark.parametrize(("column", "missing"), [("store", "drop"), ("lag1", "drop"), ("y", None)])
def test_a_row_with_a_gap_is_dropped_as_from_any_table(opened, column, missing):
    stream = opened(with_gap(column, 5), missing=missing)
    np.testing.assert_array_equal(joined(stream, "y"), TABLE.y.drop(3))
    assert [len(task.batch) for task in stream] == [12, 11]
    assert f"dropped 1 row with no '{column}' (row 5)" in stream.notes


def test_a_gap_is_imputed_from_the_first_tasks_training_rows(opened):
    stream = opened(with_gap("Lag 2", 20), missing="impute")
    expected = TABLE["Lag 2"].copy()
    expected[18] = expected[stream[0].train.rows.numpy()].mean()
    assert len(stream[0].train) == 9
    np.testing.assert_allclose(joined(stream, "lag")[:, 1], expected)
    assert any("imputed 'Lag 2' in 1 row (row 20)" in note for note in stream.notes)


def test_the_programs_own_refusal_says_where_its_task_begins(opened):
    frame = TABLE.assign(store=TABLE.store.mask(TABLE.index == 15, -1))
    with pytest.raises(bcl.InputError, match=r"part 1', whose row 0 is row 14 of the table.*row 3"):
        opened(frame)


def test_a_program_that_masks_its_gaps_keeps_their_rows(opened):
    def masked(exposure, y):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)), pyro.poutine.mask(mask=~y.isnan()):
            pyro.sample("obs", dist.Normal(level * exposure, 1.0), obs=y)

    frame = with_gap("y", 5)
    np.testing.assert_array_equal(joined(opened(frame, bcl.from_pyro(masked)), "y"), frame.y)
