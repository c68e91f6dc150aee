"""A file as people save it gives what a clean one gives, or a message that names the cause."""

import csv
import gzip
import io
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayes_cl.data import table
from bayes_cl.data.tables import files as table_files
from bayes_cl.errors import InputError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def unscaled(source, target="y", task_column=None, **options):
    """The stream, with all rows as they were read in `x` and `y`: in float64, with their gaps."""
    tasks = None if task_column else 1
    stream = table(source, target, task_column, tasks, scale=False, **options)
    return SimpleNamespace(**vars(stream), x=stream._x, y=stream._y, features=stream._features)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def load(content, target="y", name="table.csv", encoding=None, **options):
        if content is not None:
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return unscaled(folder / name, target, encoding=encoding, **options)

    load.folder = folder
    return load


LABELS = ["Zürich", "São Paulo", "a, b", "c; d", 'the "end"', "l’Été €", "=1+1"]
ROW = st.tuples(st.floats(-1e9, 1e9), st.none() | st.integers(-9999, 9999), st.sampled_from(LABELS))


@seeded
@given(
    rows=st.lists(ROW, min_size=2, max_size=12),
    dialect=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", "|.", ",,"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from(
        [[], [["Trial 7, spring; final"]], [["Trial 7", "", "", ""], [], ["Unit:", "g"]]]
    ),
    blank=st.sampled_from([None, [], ["", "", "", ""], ["  "]]),
    gap=st.sampled_from(["", "NA", "n/a", "NaN", "?"]),
    pad=st.sampled_from(["", " "]),
    case=st.sampled_from([str, str.upper]),
)
def test_any_way_of_saving_gives_the_values(
    load, rows, dialect, encoding, end, quoting, title, blank, gap, pad, case
):
    rows = [(0.5, 1, LABELS[0]), *rows]  # 0.5 settles the decimal mark
    separator, decimal = dialect
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=end, quoting=quoting)
    writer.writerows([*title, [pad + case(name) + pad for name in ("dose", "count", "city", "y")]])
    for index, (dose, count, city) in enumerate(rows):
        cells = [
            repr(dose).replace(".", decimal),
            gap if count is None else str(count),
            case(city),
            "ab"[index % 2],
        ]
        writer.writerows(
            [[pad + cell + pad for cell in cells], *([] if blank is None else [blank])]
        )
    coded = load(text.getvalue().encode(encoding), features=["dose", "count", "city"])
    np.testing.assert_array_equal(coded.x[:, :2], np.array([row[:2] for row in rows], float))
    assert [coded.features[2].levels[place] for place in coded.x[:, 2:].argmax(1)] == [
        case(row[2]) for row in rows
    ]
    assert coded.y.tolist() == [index % 2 for index in range(len(rows))]


CELL = st.sampled_from(
    ["", "1", "2", "1.5", "1,5", "1.234", "-", "NA", "a", "A", "1e999", '"', "y", "\n", "5%", "(1)"]
)


@settings(seeded, max_examples=100)
@given(
    st.lists(st.lists(CELL, min_size=2, max_size=3).map(";".join), max_size=6),
    st.binary(max_size=2),
    st.booleans(),
)
def test_any_file_is_read_or_refused_in_one_line(load, lines, tail, grouped):
    content = "\n".join(["x;t;y", "1;a;1", "2;a;2", *lines]).encode() + tail
    try:
        coded = load(content, task_column="t" if grouped else None)
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert len(coded.x) == len(coded.y) == sum(len(t.train) + len(t.test) for t in coded.tasks)
        assert np.isfinite(coded.y).all() and not np.isinf(coded.x).any()


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234.5", "2"], [1234.5, 2]),
        (["1.234,5", "1.000"], [1234.5, 1000]),
        (["1\u00a0234,5", "1'000"], [1234.5, 1000]),
        (["−2.5", "+1E3"], [-2.5, 1000]),
        (["(2.5)", "3-"], [-2.5, -3]),
        (["$2.50", "12.5 %"], [2.5, 0.125]),
        (["-", ".5"], [np.nan, 0.5]),
    ],
)
def test_numbers_as_spreadsheets_write_them(load, cells, values):
    coded = load(f"x;z;y\n{cells[0]};1;a\n{cells[1]};1;b\n")
    np.testing.assert_array_equal(coded.x[:, 0], values)


def test_an_ambiguous_number_is_settled_by_the_table_or_the_user(load):
    with pytest.raises(
        InputError, match=r"row 3, column 'x': '1.234' may be a fraction or thousands.*--decimal"
    ):
        load("x;y\n7;a\n1.234;b\n")
    assert load("x;y\n7;a\n1.234;b\n", decimal=",").x[1, 0] == 1234
    assert load("x;z;y\n7;0,5;a\n1.234;1;b\n").x[1, 0] == 1234
    assert load("x;z;y\n7;0.5;a\n1.234;1;b\n").x[1, 0] == 1.234
    assert load("x,y\n7,a\n1.234,b\n").x[1, 0] == 1.234


def test_what_surrounds_the_rows_is_not_data(load):
    coded = load("x,z,y,\n1,5,2.5,\nx,z,y,\n2,6,3.5,\nSource: a survey\nTotal,11,6.0,\n")
    assert coded.x.tolist() == [[1, 5], [2, 6]]
    assert coded.notes[1:] == (
        "dropped 1 row of totals (row 6)",
        "dropped 1 row with no 'y' (row 5)",
    )


def test_another_encoding_can_be_named(load):
    content = "x,y\n1,да\n2,нет\n".encode("cp1251")
    assert load(content, encoding="cp1251").classes == ("да", "нет")
    with pytest.raises(InputError, match="encoding"):
        load(content, encoding="klingon")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "Title\n\nx,y\n1,a\n2,b\nabout 3,a\n",
            "row 6, column 'x': 'about 3' is not a finite number",
        ),
        (
            "x;y\n1.5;a\n2.5;b\n3,5;a\n",
            "row 4, column 'x': '3,5' lacks the column's decimal mark",
        ),
        ("x,y\n1,a\n2,b\n1e999,a\n", "row 4, column 'x': '1e999' is infinite"),
        ("x,z,y\n1,1,a\n2,1,b\n3,5,1,a\n", "row 4 has 4 cells, but the header has 3"),
        ("x,z,y\n1,1,a\n2,1,b\n3,a\n", "row 4 has 2 cells"),
        ('x,y\n1,a\n2,"b\n3,a\n', "row 3 has a quotation mark"),
        ("x,x,y\n1,2,a\n3,4,b\n", "several columns are named 'x'"),
        ("x,yy\n1,a\n2,b\n", "unknown column 'y'; did you mean yy"),
        ("x,y\n", "no rows"),
        ("", "no two columns"),
        (b"PK\3\4\0\0,\0", "not a text file"),
    ],
)
def test_a_refusal_names_the_cause(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


@pytest.mark.parametrize(
    "name", ["a.parquet", "a.npz", "a.xlsx", "a.xls", "a.csv.gz", "a.csv.bz2", "a.csv.xz", "a.zip"]
)
def test_a_file_that_is_not_what_it_says(load, name):
    with pytest.raises(InputError, match=f"cannot read .*{name}") as refusal:
        load("x,y\n1,a\n", name=name)
    assert "--encoding" not in str(refusal.value)


def test_every_format_gives_the_same_table(load):
    frame = pd.DataFrame(
        {
            "x0": [0.1, np.nan, 3.0],
            "x1": [4, 5, 7],
            "on": [True, False, True],
            "y": ["b", "a", "b"],
        },
    )
    frame.set_index("x0").to_parquet(load.folder / "table.parquet")
    np.savez(
        load.folder / "table.npz",
        x=frame[["x0", "x1"]],
        on=frame["on"],
        y=np.array(list("bab"), "S"),
        version=1,
    )
    frame.to_excel(load.folder / "table.xlsx", index=False)
    packed = ["table.csv.gz", "table.csv.bz2", "table.csv.xz", "table.zip", "TABLE.CSV.GZ"]
    for name in packed:
        frame.to_csv(load.folder / name, index=False, sep=";", decimal=",")
    expected = load(frame.to_csv(index=False))
    for coded in (
        *(load(None, name=name) for name in ["table.xlsx", *packed]),
        load(frame.to_csv(sep="\t", index=False), name="table.tsv"),
        load(None, name="table.parquet"),
        load(None, name="table.npz"),
        unscaled(frame),
    ):
        np.testing.assert_array_equal(coded.x, expected.x)
        assert (coded.features, coded.classes, coded.y.tolist()) == (
            expected.features,
            ("a", "b"),
            [1, 0, 1],
        )


def test_npz_is_never_unpickled(load):
    np.savez(load.folder / "objects.npz", x=np.array([{}, {}]), y=[0, 1])
    with pytest.raises(InputError, match="Object arrays"):
        load(None, name="objects.npz")


def test_size_limits(load, monkeypatch):
    np.savez_compressed(load.folder / "packed.npz", x=np.zeros(10_000), y=np.zeros(10_000))
    monkeypatch.setattr(table_files, "MAX_BYTES", 10_000)
    bomb = gzip.compress(b"x,y\n" + b"1,a\n2,b\n" * 3000)
    for content, name in (("x,y\n" * 3000, "table.csv"), (None, "packed.npz"), (bomb, "a.csv.gz")):
        with pytest.raises(InputError, match="too large"):
            load(content, name=name)
    monkeypatch.setattr(table_files, "MAX_CELLS", 100)
    with pytest.raises(InputError, match="too large"):
        load("x,y\n" + "1,a\n" * 100)


@pytest.mark.parametrize("label", ["−2.5 µg", "½", "é"])
def test_utf8_with_little_prose_is_not_taken_for_windows_1252(load, label):
    assert set(load(f"x,y\n1,{label}\n2,a\n").classes) == {label, "a"}


@pytest.mark.parametrize("decimal", [None, ","])
def test_a_workbook_has_a_title_other_sheets_and_numbers_beside_text(load, decimal):
    blank = ["", ""]
    rows = [
        ["Trial 7", ""],
        blank,
        ["x", "y"],
        [1.234, "a"],
        ["-", "b"],
        blank,
        ["2,5", "a"],
        [2, ""],
    ]
    with pd.ExcelWriter(load.folder / "book.xlsx") as book:
        for name, cells in {"about": [["y", "the class"]], "data": rows}.items():
            pd.DataFrame(cells).to_excel(book, sheet_name=name, header=False, index=False)
    coded = load(None, name="book.xlsx", decimal=decimal)
    np.testing.assert_array_equal(coded.x[:, 0], [1.234, np.nan, 2.5])
    assert coded.notes[1:3] == ("read only sheet 'data'", "dropped 1 row with no 'y' (row 8)")
