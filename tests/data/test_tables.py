import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import bayes_cl as bcl
from bayes_cl.data import table
from bayes_cl.data.tables.named_columns import read_columns
from bayes_cl.experiments.storage.configuration import describe_stream, digest

silent = pytest.mark.filterwarnings("error")


def clinic(rows=60):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "site": np.repeat(["north", "east", "south"], rows // 3),
            "dose": generator.normal(50, 10, rows),
            "sex": generator.choice(["male", "female"], rows),
        }
    )
    return frame.assign(
        y=4000 + 20 * frame.dose + 300 * (frame.sex == "male") + generator.normal(0, 50, rows)
    )


def test_tasks_partition_the_rows():
    frame = clinic()
    stream = table(frame, "y", "site", scenario="task")
    assert [(task.name, task.head, len(task.train), len(task.test)) for task in stream] == [
        ("north", 0, 15, 5),
        ("east", 1, 15, 5),
        ("south", 2, 15, 5),
    ]
    for cut in (stream, table(frame, "y", tasks=3)):
        for index, task in enumerate(cut):
            assert sorted([*task.train.rows.tolist(), *task.test.rows.tolist()]) == [
                *range(20 * index, 20 * index + 20)
            ]
    assert not table(frame, "y", "site", seed=1)[0].test.rows.equal(stream[0].test.rows)


@pytest.mark.parametrize("names", [[10, 9, 100], ["2024-02", "2023-12", "2024-10"]])
def test_numbers_and_iso_dates_order_the_tasks(names):
    stream = table(clinic().assign(site=np.repeat(names, 20)), "y", "site")
    assert [task.name for task in stream] == [str(name) for name in sorted(names)]


def test_the_first_tasks_training_rows_set_the_scale_and_fill_the_gaps():
    frame = clinic()
    frame.loc[[3, 45], "dose"] = frame.loc[46, "sex"] = None
    stream, plain = table(frame, "y", "site"), table(frame, "y", "site", scale=False)
    first = frame.iloc[stream[0].train.rows.tolist()]
    dose, sexes = frame.dose.fillna(first.dose.mean()), [frame.sex == "female", frame.sex == "male"]
    scaled = (
        (dose - first.dose.mean()) / first.dose.std(ddof=0),
        (frame.y - first.y.mean()) / first.y.std(ddof=0),
    )
    assert stream.columns == ("dose", "sex=female", "sex=male")
    for tasks, (x, y) in ((stream, scaled), (plain, (dose, frame.y))):
        for view in (view for task in tasks for view in (task.train, task.test)):
            np.testing.assert_allclose(
                view.x, np.column_stack([x, *sexes])[view.rows.tolist()], rtol=1e-6
            )
            np.testing.assert_allclose(view.y, y[view.rows.tolist()], rtol=1e-6)
    assert "of 3 rows (2 in 'dose', 1 in 'sex')" in stream.notes[1]
    dropped = table(frame, "y", "site", missing="drop")
    assert sum(len(task.train) + len(task.test) for task in dropped) == 57
    assert dropped.notes[1].startswith("dropped 3 rows")


ARRANGEMENTS = [
    lambda stream: stream,
    lambda stream: stream.validation(0.3),
    lambda stream: stream.reordered([2, 0, 1]),
    lambda stream: stream.reordered([1, 2, 0]).validation(0.3),
    lambda stream: stream.validation(0.3).reordered([1, 2, 0]),
    lambda stream: stream[::-1],
]


@pytest.mark.filterwarnings("ignore::bayes_cl.errors.InferenceWarning")
@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(
    st.sampled_from(ARRANGEMENTS),
    st.integers(0, 2),
    st.booleans(),
    st.sampled_from(["north", "east", "south"]),
    st.sampled_from([np.nan, 0.1]),
)
def test_a_task_knows_nothing_of_held_out_rows_or_later_tasks(arrange, index, scale, site, flat):
    frame = clinic()
    frame.loc[::7, "dose"] = np.nan
    frame.loc[frame.site == site, "dose"] = flat  # empty or constant in one task
    stream = arrange(table(frame, "y", "site", scale=scale))
    known = torch.cat([task.train.rows for task in stream[: index + 1]]).tolist()
    probe = int(stream[index].test.rows[0])
    frame.loc[frame.index.difference([*known, probe]), ["dose", "y"]] = 1e4 + 0.5
    other = arrange(table(frame, "y", "site", scale=scale, features=["dose", "sex"]))
    for part in ("x", "y"):
        assert getattr(stream[index], part).equal(getattr(other[index], part))
        assert getattr(stream[index], f"test_{part}")[0].equal(
            getattr(other[index], f"test_{part}")[0]
        )


def test_a_column_that_is_constant_at_first_is_scaled_once_it_varies():
    stream = table(clinic().assign(altitude=np.repeat([0.1, 800.1, 1600.1], 20)), "y", "site")
    assert [task.x[:, -1].unique().tolist() for task in stream] == [[0], [1], [2]]


def test_slices_keep_their_scaling_and_streams_pickle():
    stream = table(clinic(), "y", "site")
    later = pickle.loads(pickle.dumps(stream))[1:]
    assert later[0].x.equal(stream[1].x) and later.target_scale == stream.target_scale


def test_useless_columns_are_left_out_with_a_note():
    frame = clinic().assign(
        row=range(1, 61),
        patientId=np.arange(60) * 7 // 2,
        name=[f"P{index}" for index in range(60)],
        day=pd.date_range("2024-01-01", periods=60).astype(str),
        lab=[1.5] * 6 + [None] * 54,
        grams=np.arange(60) * 7,
    )
    stream = table(frame, "y", "site", missing="drop")
    assert stream.columns == ("dose", "sex=female", "sex=male", "grams")
    assert [note.split("'")[1] for note in stream.notes[1:]] == [
        "row",
        "patientId",
        "name",
        "day",
        "lab",
    ]
    assert "90% of it is empty" in stream.notes[-1]
    assert table(frame, "y", "site", features=["ROW", "dose"]).columns == ("row", "dose")


@pytest.mark.parametrize(
    ("values", "kind", "classes"),
    [
        (["yes", "no", " Yes", "yes"], None, ("no", "yes")),
        ([7, 3, 7, 10], None, (3, 7, 10)),
        ([7, 3, 7, 10], "regression", ()),
        ([0.5, 1.5, 2.5, 0.5], None, ()),
        ([0.5, 1.5, 2.5, 0.5], "classification", (0.5, 1.5, 2.5)),
        (list(range(30)), None, ()),
    ],
)
def test_the_kind_is_inferred_said_and_can_be_overridden(values, kind, classes):
    stream = table(clinic().assign(y=values * (60 // len(values))), "y", "site", kind=kind)
    assert stream.classes == classes
    assert stream.kind == ("classification" if classes else "regression")
    assert stream.notes[0].startswith(stream.kind)
    assert stream[0].outputs == (len(classes) or 1)


def test_categorical_columns_are_taken_as_written():
    frame = (
        clinic()
        .assign(gene=["Aa", "AA", "aa", "NA"] * 15, ward=[10, 2, None] * 20)
        .drop(columns="sex")
    )
    merged = table(frame, "y", "site")
    assert merged.columns == ("dose", "gene=AA", "ward")
    assert "respelt the label in 30 rows of 'gene'" in merged.notes[1]
    stream = table(frame, "y", "site", categorical=["gene", "ward"])
    assert stream.columns[1:] == ("gene=AA", "gene=Aa", "gene=aa", "gene=NA", "ward=2", "ward=10")
    assert stream.encode({"dose": [None], "gene": ["NA"], "ward": [10]}).tolist() == [
        [0, 0, 0, 0, 1, 0, 1]
    ]


def test_new_rows_are_encoded_as_the_tasks_were(tmp_path):
    frame = clinic()
    stream = table(frame, "y", "site")
    new = frame.iloc[stream[2].test.rows.tolist()][["sex", "dose"]]
    new.assign(sex=new.sex.str.upper()).to_csv(tmp_path / "new.csv", sep=";", decimal=",")
    assert stream.encode(new).equal(stream[2].test_x) and stream.encode(tmp_path / "new.csv").equal(
        stream[2].test_x
    )
    with pytest.raises(
        bcl.InputError, match=r"row 0, column 'sex': 'femal' is none of the labels female, male"
    ):
        stream.encode({"dose": [1], "sex": ["femal"]})
    (tmp_path / "doses.csv").write_text("dose\n1,5\n2\n")
    assert table(frame, "y", "site", features="dose", scale=False).encode(
        tmp_path / "doses.csv"
    ).tolist() == [
        [1.5],
        [2],
    ]


def fitted(stream, likelihood):
    module = nn.Linear(len(stream.columns), stream[0].outputs)
    learner = bcl.Learner(bcl.from_module(module, likelihood, prior_scale=100.0), bcl.Laplace())
    for task in stream:
        learner.update(task.x, task.y)
    return learner


def test_predictions_are_in_the_users_units():
    frame = clinic()
    stream = table(frame, "y", "site")
    learner = fitted(stream, bcl.likelihoods.Gaussian(50 / stream.target_scale))
    predicted = stream.decode(learner.predict(stream.encode(frame)))
    design = np.column_stack([frame.dose, frame.sex == "male", np.ones(60)])
    rows = torch.cat([task.train.rows for task in stream]).tolist()
    variance = 50**2 * ((design @ np.linalg.inv(design[rows].T @ design[rows])) * design).sum(1)
    np.testing.assert_allclose(
        predicted["mean"], design @ np.linalg.lstsq(design[rows], frame.y[rows])[0], rtol=1e-4
    )
    np.testing.assert_allclose(predicted["std"], np.sqrt(50**2 + variance), rtol=1e-3)


def test_predictions_carry_the_users_labels():
    frame = clinic().assign(y=lambda frame: frame.sex.map({"male": "him", "female": "her"}))
    stream = table(frame, "y", "site")
    predicted = stream.decode(
        fitted(stream, bcl.likelihoods.Categorical()).predict(stream.encode(frame), method="mean")
    )
    assert list(predicted) == ["label", "p(her)", "p(him)"]
    assert predicted["label"].tolist() == frame.y.tolist()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {}, "give either"),
        ({}, {"task_column": "site", "tasks": 2}, "give either"),
        ({}, {"task_column": "sight"}, "unknown column 'sight'; did you mean site"),
        ({}, {"task_column": "y"}, "must be different columns"),
        ({}, {"task_column": "dose"}, "has only this row"),
        ({}, {"tasks": 31}, "at most 30 tasks"),
        ({}, {"tasks": 2, "features": ["y"]}, "must be different columns"),
        ({}, {"tasks": 2, "kind": "regresion"}, "did you mean regression"),
        ({"y": "a"}, {"tasks": 2}, "has 1 classes"),
        ({"y": "a"}, {"tasks": 2, "kind": "regression"}, "regression needs numbers"),
        ({"y": None}, {"tasks": 2}, "only rows with no 'y'"),
        ({"dose": np.inf}, {"tasks": 2}, "row 0, column 'dose'.*infinite"),
        ({"dose": 1e60}, {"tasks": 2, "scale": False}, "too large"),
    ],
)
def test_a_refusal_names_the_cause(change, options, message):
    with pytest.raises(bcl.InputError, match=message):
        table(clinic().assign(**change), "y", **options)


def written(tmp_path, frame, name="table.csv", **options):
    frame.to_csv(tmp_path / name, index=False, **options)
    return tmp_path / name


def labelled(labels):
    return clinic().assign(site=np.repeat(labels, 20))


@silent
@pytest.mark.parametrize(
    "in_time",
    [
        ["2020/02/10", "2020/12/05", "2021/03/01"],
        ["11.2020", "12.2020", "01.2021"],
        ["11/2020", "12/2020", "1/2021"],
        ["2020.1", "2020.2", "2020.10"],
        ["Dec 05, 2019", "Jan 01, 2020", "Feb 01, 2020"],
        ["Dec 2019", "Jan 2020", "Feb 2020"],
        ["05-Dec-19", "01-Jan-20", "01-Feb-20"],
        ["13.01.2020", "01.02.2020", "02.02.2020"],
        ["1/13/20", "2/1/20", "1/2/21"],
        ["01/01/2020", "01/02/2020", "01/03/2020"],  # either reading gives this order
        ["Q4 2019", "Q1 2020", "Q2 2020"],
        ["2019-W52", "2020-W01", "2020-W10"],
        ["2018-19", "2019-20", "2020-21"],
        ["2020-01-01T12:00+05:00", "2020-01-01T10:00Z", "2020-01-01T09:00-05:00"],
        ["2020.25", "2020.5", "2020.75"],
        ["9007199254740992", "9007199254740993", "9007199254740999"],
    ],
)
def test_dates_and_numbers_run_in_rising_order_and_keep_their_rows(tmp_path, in_time):
    stream = table(written(tmp_path, labelled([in_time[i] for i in (2, 0, 1)])), "y", "site")
    assert [task.name for task in stream] == in_time
    assert [int(task.train.rows[0]) // 20 for task in stream] == [1, 2, 0]


@silent
@pytest.mark.parametrize(
    "labels",
    [
        ["T3", "T1", "T2"],
        ["10-20", "1-5", "5-10"],
        ["1.2.4", "1.2.3", "1.1.1"],
        ["23:00", "1:00", "2:00"],
    ],
)
def test_labels_that_pandas_would_take_for_dates_run_as_they_appear(labels):
    assert [task.name for task in table(labelled(labels), "y", "site")] == labels


@pytest.mark.parametrize(
    "labels",
    [
        ["01/02/2020", "02/01/2020", "03/01/2020"],
        ["1.1", "1.2", "1.10"],
        ["2", "1", "pilot"],
        ["2020-02-01", "2020-01-01", "soon"],
    ],
)
def test_an_order_that_is_in_doubt_is_the_files_and_is_said(labels):
    with pytest.warns(bcl.InferenceWarning, match="ambiguous order, and run as they first appear"):
        assert [task.name for task in table(labelled(labels), "y", "site")] == labels


def test_ambiguous_dates_that_are_in_order_under_no_reading_are_refused():
    with pytest.raises(bcl.InputError, match="ambiguous order; write dates as 2024-01-31"):
        table(labelled(["03/01/2020", "01/02/2020", "02/01/2020"]), "y", "site")


@pytest.mark.parametrize("spelling", ["%Y-%m", "%b %d, %Y", "%m.%Y", "%d/%m/%Y", "%b-%y", "%H:%M"])
def test_dates_are_left_out_and_never_one_hot(spelling):
    days = pd.to_datetime(["2020-11-25", "2020-12-01", "2021-01-03"] * 20).strftime(spelling)
    stream = table(clinic().assign(day=days), "y", "site")
    assert stream.columns == ("dose", "sex=female", "sex=male")
    assert stream.notes[1] == "left out column 'day': it holds dates or times"


def test_a_date_that_is_named_as_a_feature_counts_days_and_keeps_its_reading():
    def days(cells):
        return table(clinic().assign(day=cells * 30), "y", "site", features="day", scale=False)

    day_first = days(["13/01/1970", "01/02/1970"])
    assert set(day_first[0].x.flatten().tolist()) == {12, 31}
    assert day_first.encode({"day": ["02/01/1970", "1970-01-05"]}).tolist() == [[1], [4]]
    with pytest.raises(bcl.InputError, match="'01/13/1970' is not a date like the table's"):
        day_first.encode({"day": ["01/13/1970"]})
    with pytest.raises(bcl.InputError, match="'02/01/1970' has two readings"):
        days(["1970-01-13", "1970-02-01"]).encode({"day": ["02/01/1970"]})
    with pytest.raises(bcl.InputError, match="'02/01/1970' has two readings"):
        days(["02/01/1970", "01/02/1970"])


@silent
@pytest.mark.parametrize(
    "first", [[0.3, 0.1 + 0.2], [0, 0.1 + 0.2 - 0.3], [0.3, float(np.float32(0.3))], [0, 1e-9]]
)
def test_a_column_that_is_constant_but_for_rounding_is_scaled_as_a_constant_one(first):
    def scaled(first):
        level = np.r_[first * 10, np.linspace(0, 1, 40)]
        return torch.cat([task.x for task in table(clinic().assign(level=level), "y", "site")])

    np.testing.assert_allclose(scaled(first), scaled([first[0]] * 2), atol=1e-6)


@silent
def test_a_small_spread_about_a_large_mean_is_still_a_spread():
    stream = table(clinic().assign(dose=lambda frame: 1.7e9 + frame.dose), "y", "site")
    assert stream[0].x[:, 0].std(correction=0) == pytest.approx(1)


@pytest.mark.parametrize(("column", "name"), [("dose", "dose"), ("y", "the target")])
def test_leaving_the_first_tasks_range_by_far_is_said(column, name):
    frame = clinic()
    frame.loc[40:, column] *= 1000
    with pytest.warns(bcl.InferenceWarning, match=f"{name} lies up to .* sds"):
        table(frame, "y", "site")


def test_new_rows_that_are_far_are_said_too():
    with pytest.warns(bcl.InferenceWarning, match="dose lies up to"):
        table(clinic(), "y", "site").encode({"dose": [5000], "sex": ["male"]})


@pytest.mark.parametrize("first", [[0, 0], [0.3, 0.1 + 0.2], [0, 1e-17]])
def test_a_target_that_is_constant_at_first_is_said_and_later_ones_stay_in_reach(first):
    frame = clinic()
    frame.loc[:19, "y"] = first * 10
    with pytest.warns(bcl.InferenceWarning, match="target is constant in the first task"):
        stream = table(frame, "y", "site")
    y = stream[2].y
    assert 0.1 < y.abs().max() < 30
    restored = stream.target_shift + stream.target_scale * y
    np.testing.assert_allclose(restored, frame.y[stream[2].train.rows.tolist()], rtol=1e-6)


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        (["1.250", "0,5"], {}, [1250, 1.25]),
        (["1.250", "7"], {"decimal": ","}, [1250, 1.25]),
        (["1.250", "0.5"], {}, [1.25, 1250]),
    ],
)
def test_a_new_cell_means_what_it_would_in_the_table(tmp_path, separator, cells, options, values):
    path = written(tmp_path, clinic().assign(dose=cells * 30, y=range(60)), sep=";")
    stream = table(path, "y", "site", scale=False, **options)
    for cell, value in zip(["1.250", "1,250"], values, strict=True):
        new = pd.DataFrame({"sex": ["male"], "dose": [cell]})
        for source in (new, written(tmp_path, new, "new.csv", sep=separator)):
            assert stream.encode(source).tolist() == [[value, 0, 1]]


def test_new_rows_that_show_another_decimal_mark_settle_their_own_cells_or_are_refused(tmp_path):
    frame = clinic().assign(age=30.5)
    stream = table(written(tmp_path, frame), "y", "site", features=["dose", "age"], scale=False)
    new = {"dose": ["1,250"], "age": ["0,5"]}
    with pytest.raises(bcl.InputError, match=r"'1,250' may be a fraction or thousands"):
        stream.encode(new)
    assert stream.encode(new, decimal=",").tolist() == [[1.25, 0.5]]
    assert stream.encode({"dose": ["1,25"], "age": ["0,5"]}).tolist() == [[1.25, 0.5]]


def test_a_table_is_described_as_the_release_described_it(tmp_path):
    """A stored comparison resumes only if this stays the same, notes and all."""
    rows = (
        f"{i};0{i % 3};{i % 7},5;{['a', 'B', 'b', 'NA'][i % 4]};2020-01-{i + 1:02};{i * i % 11}"
        for i in range(30)
    )
    text = "\n".join(["id;t;x;z;day;y", *rows, "30;01;1,5;a;;", "Total;;;;;9"])
    (tmp_path / "table.csv").write_text(text)
    assert digest(describe_stream(table(tmp_path / "table.csv", "y", "t"))) == "824d8fbdb20b"


def test_named_columns_are_unscaled_and_cut_as_a_table_is(tmp_path):
    frame = labelled(["3 Mar 2020", "1 Jan 2020", "2 Feb 2020"]).assign(count=range(60), on=True)
    frame.loc[7, "dose"] = np.nan
    path = written(tmp_path, frame, sep=";", decimal=",")
    for cut in (("site", None), (None, 7)):
        stream = table(path, "y", *cut)
        columns = read_columns(path, ["Dose", "count", "on", "n_groups"], cut[0])
        for task, (name, places) in zip(stream, columns.cut(cut[1]).items(), strict=True):
            part = columns.values().iloc[places]
            rows = torch.cat([task.train.rows, task.test.rows]).sort().values.tolist()
            assert name == task.name
            assert part.dtypes.to_dict() == {"Dose": "float64", "count": "int64", "on": "int64"}
            np.testing.assert_array_equal(
                part, frame.loc[rows, ["dose", "count", "on"]].astype(float)
            )


@pytest.mark.parametrize("convert", [pl.DataFrame, pl.LazyFrame, lambda one: one.to_arrow()])
def test_a_frame_of_any_library_is_the_same_table(convert):
    frame = clinic().round(3)
    other = pl.from_pandas(frame).cast({"dose": pl.Decimal(8, 3), "sex": pl.Categorical})
    stream, expected = table(convert(other), "y", "site"), table(frame, "y", "site")
    assert stream.columns == expected.columns
    torch.testing.assert_close(stream[2].x, expected[2].x)
    torch.testing.assert_close(stream.encode(convert(other)), expected.encode(frame))


def test_an_unscaled_unix_time_keeps_its_seconds():
    frame = clinic().assign(time=1_700_000_001 + 7 * np.arange(60))
    task = table(frame, "y", "site", features=["time"], scale=False)[0]
    assert task.x[:, 0].tolist() == frame.time[task.train.rows.numpy()].tolist()


def test_named_columns_under_a_header_in_words_and_a_row_of_dashes(tmp_path):
    path = tmp_path / "homes.csv"
    path.write_text("Floor,Log Radon\n-,-\n0,1.5\n1,-\n1,0.25\n")
    columns = read_columns(path, ["floor", "log_radon"])
    expected = pd.DataFrame({"floor": [0, 1, 1], "log_radon": [1.5, np.nan, 0.25]})
    pd.testing.assert_frame_equal(columns.values().reset_index(drop=True), expected)
    assert any("dropped 1 row of gaps" in note for note in columns.table.notes)


def test_named_columns_warn_of_a_label_with_a_stray_full_stop():
    with pytest.warns(bcl.InferenceWarning, match="'store' has the label 'Oslo.'"):
        read_columns({"store": ["Oslo", "Lima", "Oslo."]}, ["store"])


def test_named_columns_hold_labels_and_their_gaps():
    table = {
        "code": ["007", "n/a", "2A", "\uff17", "7", "7", "8"],
        "land": ["NA", "FR", "#REF!", *"DE", " D", "D"],
    }
    columns = read_columns(table, list(table), categorical=list(table))
    assert columns.values().fillna("gap").to_dict("list") == {
        "code": ["007", "gap", "2A", "\uff17", "7", "7", "8"],
        "land": ["NA", "FR", "gap", *"DEDD"],
    }
    assert any("took the spaces off" in note for note in columns.table.notes)
    with pytest.raises(bcl.InputError, match="row 1, column 'code': '7\\.0' is also written"):
        read_columns({"code": ["7", "7.0"]}, ["code"], categorical=["code"]).values()


def test_named_columns_allow_single_rows_and_tell_names_apart_by_case():
    columns = read_columns({"n": [3, 4]}, ["N", "n"])
    parts = [columns.values().iloc[rows] for rows in columns.cut(2).values()]
    assert [part.to_dict("list") for part in parts] == [{"n": [3]}, {"n": [4]}]


@pytest.mark.parametrize(
    ("names", "task", "message"),
    [
        (["dose"], "sight", "unknown column 'sight'"),
        (["a", "b"], "site", "none of the columns a, b; it has site, dose"),
    ],
)
def test_named_columns_that_cannot_be_read_are_refused(names, task, message):
    with pytest.raises(bcl.InputError, match=message):
        read_columns(clinic(), names, task)


@pytest.mark.parametrize(
    ("name", "cells", "doubt"),
    [
        ("city", ["Lima", "Lima."], "has the label 'Lima.'"),
        ("mass", ["1.5 kg", "2.5 kg"], "has the label '1.5 kg'"),
        ("visit_date", [44256, 44190], "is taken as plain numbers"),
    ],
)
def test_a_feature_that_may_not_be_what_it_seems_is_said(name, cells, doubt):
    with pytest.warns(bcl.InferenceWarning, match=f"column '{name}' {doubt}"):
        table(clinic().assign(**{name: cells * 30}), "y", "site")
