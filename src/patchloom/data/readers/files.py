"""Which files make a recording, and which reader opens each."""

import csv
import io
import os
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from pathlib import Path
from typing import Any

import pandas as pd

from patchloom.data.readers import empatica, instruments
from patchloom.data.readers.archives import is_archive
from patchloom.data.readers.arrays import read_arrays
from patchloom.data.readers.delimited import parse_text, read_delimited
from patchloom.data.readers.paths import IMAGE_SUFFIXES, TABLE_SUFFIXES, PathLike, find_files
from patchloom.data.readers.tables import tidy
from patchloom.data.readers.traces import Traces
from patchloom.errors import InputError, check_memory, listed
from patchloom.feedback import note

_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
_OTHER_FORMATS = (".h5", ".hdf5", ".zip", ".gz", ".json")


def find_recordings(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    """A path for each recording: its file, its WFDB header, or the folder that a wristband exported."""
    files = find_files(paths, TABLE_SUFFIXES)
    exports = set(filter(empatica.is_export, {file.parent for file in files}))
    named = set(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths))

    def whole(file: Path) -> Path:
        if file.suffix.lower() in (".dat", ".mat", ".atr") and file.with_suffix(".hea").is_file():
            return file.with_suffix(".hea")
        return file.parent if file.parent in exports and file not in named else file

    return list(dict.fromkeys(map(whole, files)))


def holds_traces(path: Path) -> bool:
    """Whether it is an instrument's own format rather than a table."""
    return path.is_dir() or path.suffix.lower() in instruments.READERS


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each format's library fails in its own way
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {cause}") from error


def open_traces(path: Path) -> Traces:
    return empatica.read_export(path) if path.is_dir() else instruments.READERS[path.suffix.lower()](path)


def read_table(path: Path, text_columns: Collection[str] = ()) -> pd.DataFrame:
    """Any supported table, tidy."""
    return next(read_tables(path, text_columns))


def read_tables(
    path: Path, text_columns: Collection[str] = (), piece_bytes: int | None = None
) -> Iterator[pd.DataFrame]:
    """One tidy table, or with `piece_bytes` one for each piece of the file."""
    suffix = path.suffix.lower()
    if suffix in (*_OTHER_FORMATS, *IMAGE_SUFFIXES, *instruments.READERS):
        raise InputError(
            f"{path} is a {suffix} file, which is not read as a table; these are read: {listed(TABLE_SUFFIXES, 30)}"
        )
    if is_archive(path):
        raise InputError(f"{path} holds many cases, not one recording; use read_dataset")
    with naming(path):
        if suffix in (".npy", ".npz"):
            tables = read_arrays(path, piece_bytes)
        elif suffix in (".parquet", ".pq"):
            tables = _read_parquet(path, piece_bytes)
        elif suffix in _SPREADSHEETS:
            tables = iter([parse_text(_sheet_as_text(path), path, text_columns)])
        else:
            tables = read_delimited(path, text_columns, piece_bytes)
        for table in tables:
            yield tidy(table, str(path))


def _read_parquet(path: Path, piece_bytes: int | None) -> Iterator[pd.DataFrame]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, buffer_size=2**20 if piece_bytes else 0, pre_buffer=not piece_bytes) as file:
        rows, columns = file.metadata.num_rows, file.metadata.num_columns
        if piece_bytes is None:
            check_memory(f"reading {path} whole", 16.0 * rows * columns, "inspect, predict and fit take it in pieces")
        batches = file.iter_batches(1 + piece_bytes // (8 * columns)) if piece_bytes else [file.read()]
        yield from (batch.to_pandas() for batch in batches)


def _sheet_as_text(path: Path) -> str:
    """The fullest sheet as CSV, so that one set of rules finds the table in both."""
    from python_calamine import CalamineWorkbook

    check_memory(f"reading {path}", 100.0 * path.stat().st_size, "save it as CSV")
    with warnings.catch_warnings(action="ignore"), CalamineWorkbook.from_path(path) as book:
        sheets = list(map(book.get_sheet_by_name, book.sheet_names))
        sheet = max(sheets, key=lambda own: own.height * own.width)
        if sum(own.height > 1 for own in sheets) > 1:
            note(f"{path}: of its sheets, only the fullest is read: {sheet.name}")
        rows = sheet.to_python()
    # A date at midnight comes as a plain date, which in a column of times must look like the others.
    timed = {column for row in rows for column, cell in enumerate(row) if isinstance(cell, datetime)}

    def spelled(column: int, cell: Any) -> Any:
        if column in timed and isinstance(cell, date):
            return pd.Timestamp(cell).isoformat(" ", "milliseconds")
        return int(cell) if isinstance(cell, float) and cell.is_integer() else cell

    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows([spelled(*each) for each in enumerate(row)] for row in rows)
    return text.getvalue()
