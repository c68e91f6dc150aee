"""Whatever holds the data, they keep their values and their names."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
import xarray as xr
from torch import nn
from torch.testing import assert_close

import bayes_cl as bcl
from bayes_cl.arguments import read_labels
from bayes_cl.arrays import as_tensor
from bayes_cl.columns import match_columns

X = np.random.default_rng(0).integers(0, 120, (12, 2))
Y = X @ [2.0, -1.0]
PRECISION = X.T @ X + np.eye(2)
MEAN = torch.tensor(np.linalg.solve(PRECISION, X.T @ Y))
TABLES = {
    "pandas": pd.DataFrame,
    "nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "polars": pl.DataFrame,
    "lazy": pl.LazyFrame,
    "decimal": lambda columns: pl.DataFrame(columns).cast(pl.Decimal(10, 2)),
    "arrow": pa.table,
    "batch": pa.record_batch,
    "xarray": lambda columns: xr.DataArray(pd.DataFrame(columns)),
}


def linear(dtype=torch.float64):
    module = nn.Linear(2, 1, bias=False, dtype=dtype)
    return bcl.Learner(bcl.from_module(module, bcl.likelihoods.Gaussian(1.0)), bcl.Laplace())


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_columns_are_matched_by_name_in_every_library(table):
    learner = linear()
    learner.update(table({"dose": X[:6, 0], "age": X[:6, 1]}), Y[:6])
    learner.update(table({"age": X[6:, 1], "y": Y[6:], "dose": X[6:, 0]}))
    assert_close(learner.posterior.mean["weight"][0], MEAN)
    with pytest.raises(bcl.InputError, match="lacks 'age', has 'mass'"):
        learner.predict(table({"dose": X[:, 0], "mass": X[:, 1]}))
    with pytest.raises(bcl.InputError, match="x has NaN in row 1, column 'age'"):
        learner.predict(table({"age": [1, None], "dose": [1, 2]}))


def test_the_labelled_channels_of_a_sequence_are_matched_by_name():
    module = nn.Sequential(nn.Flatten(), nn.Linear(2, 1, bias=False)).double()
    learner = bcl.Learner(bcl.from_module(module, bcl.likelihoods.Gaussian(1.0)), bcl.Laplace())
    x = xr.DataArray(X[:, None], dims=["row", "time", "input"], coords={"input": ["dose", "age"]})
    learner.update(x[:6], Y[:6])
    learner.update(x[6:].sortby("input"), Y[6:])
    assert_close(learner.posterior.mean["1.weight"][0], MEAN)


@pytest.mark.parametrize(
    "values",
    [
        *(X.astype(code) for code in ["u1", "u2", "u4", "u8", "i1", "i2", ">i4", ">f8", "e", "g"]),
        *(torch.tensor(X).to(dtype) for dtype in [torch.uint16, torch.uint64, torch.bfloat16]),
        X.astype(object),
        torch.tensor(X).to_sparse(),
        scipy.sparse.csr_matrix(X),
        scipy.sparse.coo_array(X),
        pd.DataFrame(X).astype({0: "UInt8", 1: "Sparse[int]"}),
        pd.DataFrame(X).astype({0: "category", 1: "uint64[pyarrow]"}),
        pd.Series(list(X)),
        pl.DataFrame(X).cast(pl.Int128),
        pl.Series(X.tolist()),
        [[Decimal(int(cell)) for cell in row] for row in X],
    ],
    ids=lambda values: type(values).__name__,
)
def test_any_dtype_of_the_same_values_is_the_same(values):
    assert (as_tensor(values, "x") * 3 - 200).tolist() == (X * 3 - 200).tolist()


def test_whole_numbers_stay_exact_or_are_refused():
    ids = [2**60 + 1, 3]
    for values in (np.array(ids, object), np.array(ids, "u8"), pd.array(ids, "Int64")):
        assert as_tensor(values, "id").tolist() == ids
    mixed = pd.DataFrame({"id": np.array(ids, "u8"), "sign": [-1, 1], "on": [True, False]})
    assert as_tensor(mixed, "x").tolist() == [[ids[0], -1, 1], [3, 1, 0]]
    narrow = pl.DataFrame({"id": np.int32([2**24 + 1]), "dose": np.float32([0.5])})
    assert as_tensor(narrow, "x").tolist() == [[2**24 + 1, 0.5]]
    with pytest.raises(bcl.InputError, match=f"column 'id' of x has {ids[0]} in row 0"):
        as_tensor(mixed.assign(dose=0.5), "x")
    with pytest.raises(bcl.InputError, match="beyond 2⁶³"):
        as_tensor(np.array([2**63 + 5], "u8"), "id")
    with pytest.raises(bcl.InputError, match="complex"):
        as_tensor(X * 1j, "x")


def test_a_missing_category_stays_missing():
    codes = pa.array([5, None, 7]).dictionary_encode()
    for values in (codes, pa.table({"id": codes}), pd.Series([5, None, 7], dtype="category")):
        np.testing.assert_array_equal(as_tensor(values, "id").flatten(), [5, np.nan, 7])


DATES = pd.Series(pd.to_datetime(["2020-01-02", "2020-01-04"]))
ZONED = DATES.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
SPANS = DATES - pd.Timestamp("2020-01-01")


@pytest.mark.parametrize(
    "values",
    [
        *(one.dt.as_unit(unit) for one in (DATES, ZONED, SPANS) for unit in ("s", "ns")),
        *(make(one) for one in (ZONED, SPANS) for make in (list, pd.Index, pl.Series, pa.array)),
        DATES.to_numpy("datetime64[ns]"),
        DATES.dt.date,
        DATES.dt.to_period("D"),
        DATES.astype("category"),
        xr.DataArray(DATES),
        pl.Series([datetime.date(2020, 1, 2), datetime.date(2020, 1, 4)]),
    ],
    ids=lambda values: type(values).__name__,
)
def test_dates_are_refused_with_a_line_that_gives_days(values):
    with pytest.raises(bcl.InputError, match=r"when holds (dates|durations)") as refusal:
        as_tensor(values, "when")
    days = eval(str(refusal.value).partition("into days: ")[2], {"pd": pd, "values": values})
    assert as_tensor(days, "when").tolist() == [1, 3]


@pytest.mark.parametrize("table", [pd.DataFrame, pl.from_pandas, pa.table])
@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (ZONED, "holds dates"),
        (SPANS, "holds durations"),
        (pd.Series([None, "Oslo"]), "has text in row 1, 'Oslo'"),
        (pd.Categorical(["Oslo", "Lima"]), "has text in row 0, 'Oslo'"),
    ],
)
def test_a_column_that_holds_no_numbers_is_named(table, column, cause):
    with pytest.raises(bcl.InputError, match=f"column 'when' of x {cause}"):
        linear().update(table(pd.DataFrame({"dose": [1.0, 2.0], "when": column})), Y[:2])


def test_class_labels_come_in_any_column_but_are_not_dates():
    labels = ["b", "a", "b"]
    for column in (pl.Series(labels, dtype=pl.Enum(["b", "a"])), pl.LazyFrame({"y": labels})):
        places, classes = read_labels(column)
        assert (places.tolist(), classes) == ([1, 0, 1], ("a", "b"))
    with pytest.raises(bcl.InputError, match="y holds dates"):
        read_labels(DATES.to_numpy("datetime64[ns]"))


@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize("earlier", [False, True])
def test_a_module_does_not_round_a_unix_time(dtype, earlier):
    learner = linear(torch.float32)
    if earlier:
        learner.update(pd.DataFrame(X, columns=["dose", "time"]), Y)
    late = pd.DataFrame({"dose": [1, 2], "time": [0, 1_700_000_001]}).astype(dtype)
    with pytest.raises(bcl.InputError, match=r"1700000001(.0)? in row 1, column 'time'.*double"):
        learner.update(late, Y[:2])
    with pytest.raises(bcl.InputError, match="y has 1700000001"):
        learner.update(X[:2], late.time)
    assert linear().read(late, Y[:2], None, {}).x.tolist() == late.to_numpy().tolist()


def test_an_embedding_takes_ids_in_any_dtype():
    def fitted(ids):
        module = nn.Embedding(3, 1).double()
        learner = bcl.Learner(bcl.from_module(module, bcl.likelihoods.Gaussian(1.0)), bcl.Laplace())
        learner.update(ids, np.array([2.0, 4.0, 6.0]))
        return learner.posterior.mean["weight"][:, 0].tolist()

    for dtype in ("u2", "f8"):
        assert fitted(np.arange(3).astype(dtype)) == pytest.approx([1, 2, 3], abs=1e-3)


@pytest.mark.parametrize(
    ("names", "columns", "matches"),
    [
        ("lag", "lag10,Lag_2,lag 3,lag-1,note", {"lag": ["lag-1", "Lag_2", "lag 3", "lag10"]}),
        ("log_radon y", "Log Radon,Y", {"log_radon": "Log Radon", "y": "Y"}),
        ("N n", "n", {"n": "n"}),
        ("T", "t", {}),
        ("X x", "x1,x2", {"x": ["x1", "x2"]}),
        ("x x1", "x1,x2,x3", {"x": ["x2", "x3"], "x1": "x1"}),
        ("dose", "dose,dose2,doses", {"dose": "dose"}),
    ],
)
def test_columns_find_their_arguments(names, columns, matches):
    assert match_columns(names.split(), columns.split(","), valued=["T"]) == matches


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("lag1,Exposures", "takes exposure, but the table has 'Exposures'"),
        ("lag1,lag2,lags 3", "takes lag, but the table has 'lags 3'"),
        ("lags1,lags2", "takes lag, but the table has 'lags"),
        ("lag1,lag_01", "'lag1' and 'lag_01' could both be lag1"),
        ("Exposure,EXPOSURE", "could both be exposure"),
    ],
)
def test_a_column_that_is_nearly_an_argument_is_refused(columns, message):
    with pytest.raises(bcl.InputError, match=message):
        match_columns(["lag", "exposure"], columns.split(","))
