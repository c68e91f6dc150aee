"""From a CSV, TSV, Parquet or npz file to a data frame. The cells of a text file stay text."""

import csv
import io
import math
import os
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow.parquet

from bayes_cl.errors import InputError, unknown

MAX_BYTES = 2**30
MAX_COLUMNS = 20_000
MAX_CELLS = 250_000_000
TEXT = pd.StringDtype("pyarrow")

_SEPARATORS = "\t;|,"  # the comma last, since it also stands inside numbers
_SAMPLE = 200  # the rows that decide the separator and the header


def fold(text: object) -> str:
    """What is left of a name or label when letter case and stray spaces do not count."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).split()).casefold()


def require_size(rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise InputError(
            f"the table is too large: {rows:,} rows of {columns:,} columns, "
            f"and the limits are {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells"
        )


def read(source: Any, known: str, encoding: str | None = None) -> pd.DataFrame:
    """The table, with text for names, and indexed by the row numbers that messages give.

    Args:
        source: a path, a data frame, or what `pandas.DataFrame` takes.
        known: the name of one column, which helps to tell the header from a title.
        encoding: of a text file, if it is neither Unicode nor Windows-1252.
    """
    if isinstance(source, str | os.PathLike):
        frame = _read_file(Path(source).expanduser(), known, encoding)
    else:
        try:
            frame = _with_named_index(pd.DataFrame(source))
        except (TypeError, ValueError) as error:
            raise InputError(f"a table must be a path or a data frame: {error}") from None
    require_size(*frame.shape)
    if frame.empty:
        raise InputError("the table has no rows")
    names = [
        " ".join(str(name).split()) or f"Unnamed: {place}"
        for place, name in enumerate(frame.columns)
    ]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"{count} columns are named {name!r}; rename all but one, or add a header if there is none"
        )
    frame.columns = names
    return frame


def _with_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return (frame.reset_index(named) if named else frame).reset_index(drop=True)


def _read_file(path: Path, known: str, encoding: str | None) -> pd.DataFrame:
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsx", ".ods", ".gz", ".zip", ".json", ".npy"):
        raise InputError(f"cannot read {path}: save or unpack it as CSV, TSV, Parquet or npz")
    try:
        if not path.is_file():
            raise InputError("it is not a file" if path.exists() else "there is no such file")
        _require_bytes(path.stat().st_size)
        if suffix in (".parquet", ".pq"):
            layout = pyarrow.parquet.read_metadata(path)
            require_size(layout.num_rows, layout.num_columns)
            return _with_named_index(pd.read_parquet(path))
        return (
            _read_npz(path)
            if suffix == ".npz"
            else _read_text(_as_utf8(path.read_bytes(), encoding), known)
        )
    except (
        OSError,
        ValueError,
        EOFError,
        zipfile.BadZipFile,
        zlib.error,
        pyarrow.ArrowException,
    ) as error:
        raise InputError(f"cannot read {path}: {' '.join(str(error).split())}") from None


def _require_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"it holds {size / 2**30:.1f} GiB, and the limit is {MAX_BYTES / 2**30:g} GiB"
        )


def _read_npz(path: Path) -> pd.DataFrame:
    with zipfile.ZipFile(path) as archive:
        _require_bytes(sum(member.file_size for member in archive.infolist()))
    columns: list[tuple[str, np.ndarray]] = []
    with np.load(path, allow_pickle=False) as arrays:
        for name, stored in arrays.items():
            array = np.asarray(stored)
            if array.size == 0 or array.ndim == 0:
                continue
            if columns and len(array) != len(columns[0][1]):
                raise InputError(
                    f"{name!r} has {len(array)} rows, but {columns[0][0]!r} has {len(columns[0][1])}"
                )
            flat = (array.astype(str) if array.dtype.kind == "S" else array).reshape(len(array), -1)
            require_size(len(flat), len(columns) + flat.shape[1])
            if array.dtype.names:
                columns += [(field, array[field]) for field in array.dtype.names]
            else:
                columns += [
                    (f"{name}{i}" if flat.shape[1] > 1 else name, values)
                    for i, values in enumerate(flat.T)
                ]
    return pd.DataFrame(dict(enumerate(values for _, values in columns))).set_axis(
        [n for n, _ in columns], axis=1
    )


def _as_utf8(content: bytes, encoding: str | None) -> bytes:
    encodings = [encoding] if encoding else ["utf_8", "utf_16", "utf_32", "cp1252"]
    matches = charset_normalizer.from_bytes(content, cp_isolation=encodings, threshold=math.inf)
    if not matches:
        raise InputError(
            f"it is not {encoding or 'Unicode or Windows-1252'} text; give its encoding (--encoding)"
        )
    # Not the library's best guess: almost any bytes are Windows-1252, and a table has little prose to judge by.
    return str(min(matches, key=lambda match: match.encoding == "cp1252")).encode()


def _records(
    text: bytes, separator: str, start: int = 1, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """The rows from line `start` on that are not blank, each with the number of its first line."""
    lines = islice(io.TextIOWrapper(io.BytesIO(text), "utf-8", newline=""), start - 1, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = start
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = start + reader.line_num
    except csv.Error as error:
        if strict:
            raise InputError(
                f"row {line} has a quotation mark that is stray or never closed ({error})"
            ) from None


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _find_header(text: bytes, known: str) -> tuple[str, int, list[str]]:
    """The separator, and the header's line and cells.

    The separator is the one that gives most rows as many cells as a header has. The header is the first row of
    that width that names the known column, or else the first that is more than half filled.
    """
    best: tuple[tuple[bool, int], str, int, list[str]] | None = None
    for separator in _SEPARATORS:
        rows = [row for row in islice(_records(text, separator), _SAMPLE) if _filled(row[1]) > 1]
        if not rows:
            continue
        width, count = Counter(len(cells) for _, cells in reversed(rows)).most_common(1)[0]
        most = max(_filled(cells) for _, cells in rows if len(cells) == width)
        full = [row for row in rows if 2 * _filled(row[1]) > most]
        named = [row for row in full if fold(known) in map(fold, row[1])]
        headers = [row for row in named or full if len(row[1]) == width] or named
        if best is None or (bool(named), count) > best[0]:
            best = (bool(named), count), separator, *headers[0]
    line, cells = next(_records(text, "\t"), (0, []))
    if not (best and best[0][0]) and list(map(fold, cells)) == [
        fold(known)
    ]:  # new rows for a model with one input
        return "\t", line, cells
    if best is None:
        raise InputError("it has no two columns separated by commas, semicolons, tabs or bars")
    return best[1:]


def _read_text(text: bytes, known: str) -> pd.DataFrame:
    if b"\0" in text:
        raise InputError("it is not a text file")
    separator, start, header = _find_header(text, known)
    width, names = len(header), [cell.strip() for cell in header]
    named = max(place for place, name in enumerate(names) if name) + 1
    require_size(text.count(separator.encode()) // width, width)

    def body() -> Iterator[tuple[int, list[str]]]:
        for line, cells in islice(_records(text, separator, start, strict=True), 1, None):
            if len(cells) != width:
                remark = _filled(cells) == 1 or cells[0].startswith("#")
                if not remark and (len(cells) < named or any(map(str.strip, cells[width:]))):
                    raise InputError(
                        f"row {line} has {len(cells)} cells, but the header in row {start} has {width}; "
                        f"look for a missing or unquoted {separator!r}"
                    )
                cells = (cells[: 1 if remark else width] + [""] * width)[:width]
            if cells != header:  # files that were joined repeat it
                yield line, cells

    rows, parts = body(), []
    while chunk := dict(
        islice(rows, 1 + 2_000_000 // width)
    ):  # in chunks, as Python's strings are large
        parts.append(pd.DataFrame(list(chunk.values()), list(chunk), dtype=TEXT))
    if not parts:
        raise InputError("it has a header but no rows")
    frame = pd.concat(parts).set_axis(names, axis=1)
    frame = frame.loc[
        :,
        [bool(name) or (frame.iloc[:, i].str.strip() != "").any() for i, name in enumerate(names)],
    ]
    frame.attrs["separator"] = separator
    return frame


def find_column(frame: pd.DataFrame, name: object) -> str:
    """The column of this name, or else the only one that differs from it in letter case or spaces alone."""
    matches = [column for column in frame.columns if column == str(name)]
    matches = matches or [column for column in frame.columns if fold(column) == fold(name)]
    if len(matches) != 1:
        raise unknown("column", name, frame.columns)
    return matches[0]
