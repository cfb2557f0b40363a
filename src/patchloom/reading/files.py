"""Which files make a recording, and which reader opens each."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from patchloom.errors import InputError, listed
from patchloom.reading.formats import empatica, instruments, nested, parquet, physionet
from patchloom.reading.formats.archives import is_archive
from patchloom.reading.formats.arrays import read_arrays
from patchloom.reading.formats.json_lines import read_json_lines
from patchloom.reading.formats.text.delimited import read_delimited
from patchloom.reading.formats.text.spreadsheets import read_spreadsheet
from patchloom.reading.table import Table
from patchloom.reading.traces import Traces
from patchloom.store.paths import IMAGE_SUFFIXES, TABLE_SUFFIXES, PathLike, find_files

_TRACE_READERS: dict[str, Callable[[Path], Traces]] = {
    **dict.fromkeys((".wav", ".flac"), instruments.read_sound),
    **dict.fromkeys((".edf", ".bdf"), instruments.read_edf),
    **dict.fromkeys((".uff", ".unv", ".uff58"), instruments.read_universal),
    **dict.fromkeys((".mf4", ".mdf"), instruments.read_mdf),
    **dict.fromkeys((".h5", ".hdf5"), nested.read_hdf5),
    ".tdms": instruments.read_tdms,
    ".mat": nested.read_matlab,
    ".hea": physionet.read_wfdb,
}


def find_recordings(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    """A path for each recording: its file, its WFDB header, or the folder of a wristband or of a table's parts."""
    files = find_files(paths, TABLE_SUFFIXES)
    named = set(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths))
    found = set(files) - named
    exports = set(filter(empatica.is_export, {file.parent for file in found}))
    # A folder stands for its parts only if none of them was left out.
    folders = set(map(parquet.table_folder, found))
    tables = {folder for folder in folders if folder and set(parquet.parts_in(folder)) <= found}

    def whole(file: Path) -> Path:
        if file.suffix.lower() in (".dat", ".mat", ".atr") and file.with_suffix(".hea").is_file():
            return file.with_suffix(".hea")
        if file in named:
            return file
        if file.parent in exports:
            return file.parent
        return folder if (folder := parquet.table_folder(file)) in tables else file

    records = dict.fromkeys(map(whole, files))
    segments = {part for file in records if file.suffix.lower() == ".hea" for part in physionet.segment_headers(file)}
    return [file for file in records if file not in segments]


def holds_traces(path: Path) -> bool:
    """Whether it is an instrument's own format rather than a table."""
    return empatica.is_export(path) if path.is_dir() else path.suffix.lower() in _TRACE_READERS


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise error if str(path) in str(error) else InputError(f"{path}: {error}") from error.__cause__
    except MemoryError:
        raise
    except Exception as error:  # each format's library fails in its own way
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {cause}") from error


def open_traces(path: Path) -> Traces:
    return empatica.read_export(path) if path.is_dir() else _TRACE_READERS[path.suffix.lower()](path)


def read_table(path: Path, text_columns: Collection[str] = ()) -> Table:
    return next(read_tables(path, text_columns))


def read_tables(path: Path, text_columns: Collection[str] = (), piece_bytes: int | None = None) -> Iterator[Table]:
    """One table, or with `piece_bytes` one for each piece of the file. `text_columns` (lower case) stay as written."""
    suffix = path.suffix.lower()
    if suffix in (".zip", ".gz", *IMAGE_SUFFIXES, *_TRACE_READERS):
        known = listed(TABLE_SUFFIXES, 40)
        raise InputError(f"{path} is a {suffix} file, which is not read as a table; these are read: {known}")
    if is_archive(path):
        raise InputError(f"{path} holds many cases, not one recording; use read_dataset")
    with naming(path):
        if suffix in parquet.SUFFIXES or path.is_dir():
            yield from parquet.read_parquet(path, piece_bytes)
        elif suffix in (".npy", ".npz"):
            yield from read_arrays(path, piece_bytes)
        elif suffix in (".jsonl", ".ndjson", ".json"):
            yield from read_json_lines(path, piece_bytes)
        elif suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
            yield read_spreadsheet(path, text_columns)
        else:
            yield from read_delimited(path, text_columns, piece_bytes)
