"""From a file to a data frame. The cells of a text file stay text."""

import csv
import io
import os
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet
from charset_normalizer import from_bytes
from pandas.io.common import get_handle

from bayes_cl.columns import fold_name
from bayes_cl.errors import InputError
from bayes_cl.frames import as_frame, is_frame

MAX_BYTES = 2**30
MAX_COLUMNS = 20_000
MAX_CELLS = 250_000_000
TEXT = pd.StringDtype("pyarrow")
Row = tuple[int, list[Any]]  # its line in the file, and its cells


def require_size(rows: int = 0, columns: int = 0, size: int = 0) -> None:
    if size > MAX_BYTES or columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        limits = f"{MAX_BYTES / 2**30:g} GiB, {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells"
        raise InputError(f"the table is too large: the limits are {limits}")


def read(source: Any, known: Iterable[str], encoding: str | None = None) -> pd.DataFrame:
    """A path or a frame, indexed as messages number its rows. `known` names mark the header."""
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    try:
        frame = (
            _read_file(path, set(map(fold_name, known)), encoding) if path else _as_frame(source)
        )
    except Exception as error:  # each format's library has errors of its own
        cause = " ".join(str(error).split())
        raise InputError(f"cannot read {path or 'the data frame'}: {cause}") from error
    require_size(*frame.shape)
    if frame.empty:
        raise InputError("the table has no rows")
    names = [" ".join(str(name).split()) for name in frame.columns]
    frame.columns = [name or f"Unnamed: {place}" for place, name in enumerate(names)]
    if len(twice := frame.columns[frame.columns.duplicated()]):
        raise InputError(f"several columns are named {twice[0]!r}; rename them, or add a header")
    frame.attrs = {"name": path.name if path else "table", "notes": (), **frame.attrs}
    return frame


def _as_frame(source: Any) -> pd.DataFrame:
    if not isinstance(source, pd.DataFrame) and is_frame(source):
        source = as_frame(source, "it").to_pandas()
    frame = pd.DataFrame(source)
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return (frame.reset_index(named) if named else frame).reset_index(drop=True)


def _read_file(path: Path, known: set[str], encoding: str | None) -> pd.DataFrame:
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".json", ".npy"):
        raise InputError("save it as CSV, TSV, xlsx, Parquet or npz")
    if suffix in (".parquet", ".pq"):
        layout = pyarrow.parquet.read_metadata(path)
        require_size(layout.num_rows, layout.num_columns)
        return _as_frame(pd.read_parquet(path))
    if suffix in (".npz", ".xlsx"):
        with zipfile.ZipFile(path) as archive:
            require_size(size=sum(member.file_size for member in archive.infolist()))
        return _read_npz(path) if suffix == ".npz" else _read_workbook(path, known)
    with get_handle(path, "rb", compression="infer", is_text=False) as file:
        content = file.handle.read(MAX_BYTES + 1)
    require_size(size=len(content))
    encodings = [encoding] if encoding else ["utf_8", "utf_16", "utf_32", "cp1252"]
    # Shown one byte of prose, the library judges only by what decodes, and so prefers UTF-8.
    text = from_bytes(content, steps=1, chunk_size=1, cp_isolation=encodings).best()
    if text is None or "\0" in str(text):
        raise InputError(f"it is not a text file in {' or '.join(encodings)} (--encoding)")
    content = str(text).encode()
    separator, start = _find_header({mark: _rows(content, mark) for mark in "\t;|,"}, known)
    frame = _below_header(_rows(content, separator, start, strict=True), TEXT)
    frame.attrs["separator"] = separator
    return frame


def _read_npz(path: Path) -> pd.DataFrame:
    with np.load(path, allow_pickle=False) as file:
        arrays = {name: array for name, array in file.items() if np.ndim(array) and array.size}
    if len(lengths := set(map(len, arrays.values()))) > 1:
        raise InputError(f"its arrays differ in their number of rows: {sorted(lengths)}")
    parts = []
    for name, array in arrays.items():
        require_size(len(array), array.size // len(array))
        part = pd.DataFrame(array if array.dtype.names else array.reshape(len(array), -1))
        names = [f"{name}{place}" for place in part] if part.shape[1] > 1 else [name]
        parts.append(part.set_axis(array.dtype.names or names, axis=1))
    return pd.concat(parts, axis=1)


def _read_workbook(path: Path, known: set[str]) -> pd.DataFrame:
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    rows = {name: list(enumerate(sheet.to_numpy().tolist(), 1)) for name, sheet in sheets.items()}
    name, start = _find_header(rows, known)
    filled = (row for row in rows[name][start - 1 :] if _filled(row[1]))
    frame = _below_header(filled, object).infer_objects()
    frame.attrs["notes"] = [f"read only sheet {name!r}"] if len(sheets) > 1 else []
    return frame


def _rows(text: bytes, separator: str, start: int = 1, strict: bool = False) -> Iterator[Row]:
    """The rows that are not blank. `pandas.read_csv` would pad a short one and hide its line."""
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
            raise InputError(f"row {line} has a quotation mark out of place ({error})") from None


def _filled(cells: list[Any]) -> int:
    return sum(1 for cell in cells if str(cell).strip())


def _find_header(layouts: Mapping[str, Iterable[Row]], known: set[str]) -> tuple[str, int]:
    """The separator or sheet with a known name and most rows of one width, and its header line."""
    found = {}
    for layout, lines in layouts.items():
        sample = dict(islice(lines, 200))
        named = {line for line, cells in sample.items() if known & set(map(fold_name, cells))}
        rows = {line: cells for line, cells in sample.items() if _filled(cells) > 1}
        if not (rows := rows or {line: sample[line] for line in sample if line in named}):
            continue
        width, count = Counter(map(len, reversed(rows.values()))).most_common(1)[0]
        most = max(_filled(cells) for cells in rows.values() if len(cells) == width)
        full = [line for line, cells in rows.items() if 2 * _filled(cells) > most]
        headers = [line for line in full if line in named] or full
        header = min(headers, key=lambda line: len(sample[line]) != width)
        found[layout, header] = (header in named, count)
    if not found:
        raise InputError("it has no two columns; separate them by commas, semicolons, tabs or bars")
    return max(found, key=found.__getitem__)  # in a tie the comma loses, as numbers hold it too


def _below_header(rows: Iterator[Row], dtype: Any) -> pd.DataFrame:
    _, header = next(rows)
    names = [str(cell).strip() for cell in header]
    width = len(names)
    last_named = max(place for place, name in enumerate(names) if name)
    body = (row for row in rows if row[1][:width] != header)  # files that were joined repeat it
    parts = [pd.DataFrame(columns=range(width), dtype=dtype)]
    while chunk := dict(islice(body, 1 + 2_000_000 // width)):  # Python's strings are large
        for line, cells in chunk.items():
            if len(cells) != width and (_filled(cells) == 1 or cells[0].startswith("#")):
                del cells[1:]  # a remark
            elif len(cells) <= last_named or any(map(str.strip, cells[width:])):
                raise InputError(f"row {line} has {len(cells)} cells, but the header has {width}")
            cells[width:] = [""] * (width - len(cells))
        parts.append(pd.DataFrame(list(chunk.values()), list(chunk), dtype=dtype))
        require_size(sum(map(len, parts)), width)
    frame = pd.concat(parts)
    used = [place for place, name in enumerate(names) if name or _filled(frame[place])]
    return frame[used].rename(columns=names.__getitem__)
