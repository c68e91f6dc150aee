import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import bayes_cl as bcl
from bayes_cl.data import table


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
        bcl.InputError, match="row 0, column 'sex': unknown label 'femal'; did you mean female"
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
        ({}, {"task_column": "y"}, "both the target and the task column"),
        ({}, {"task_column": "dose"}, "has only this row"),
        ({}, {"tasks": 31}, "at most 30 tasks"),
        ({}, {"tasks": 2, "features": ["y"]}, "cannot be a feature"),
        ({}, {"tasks": 2, "kind": "regresion"}, "did you mean regression"),
        ({"y": "a"}, {"tasks": 2}, "has 1 in 60 rows"),
        ({"y": "a"}, {"tasks": 2, "kind": "regression"}, "regression needs numbers"),
        ({"y": None}, {"tasks": 2}, "only rows with no 'y'"),
        ({"dose": np.inf}, {"tasks": 2}, "row 0, column 'dose'.*infinite"),
        ({"dose": 1e60}, {"tasks": 2, "scale": False}, "too large"),
    ],
)
def test_a_refusal_names_the_cause(change, options, message):
    with pytest.raises(bcl.InputError, match=message):
        table(clinic().assign(**change), "y", **options)
