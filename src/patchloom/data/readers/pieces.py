"""Files too large to hold, a piece at a time."""

import glob
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from patchloom.data.readers.files import holds_traces, naming, open_traces, read_tables
from patchloom.data.readers.options import ReadOptions
from patchloom.data.readers.paths import is_path
from patchloom.data.recording import Recording
from patchloom.errors import available_memory
from patchloom.feedback import note

LARGE_BYTES = 2**28  # a larger file is inspected and predicted in pieces
PIECE_BYTES = 2**24


def record_files(header: Path) -> Iterator[Path]:
    """All the files of a WFDB record."""
    return header.parent.glob(f"{glob.escape(header.stem)}.*")


def stored_bytes(path: Path) -> int:
    """About what a recording's samples take, packed files as if unpacked."""
    suffix = path.suffix.lower()
    if suffix == ".hea":
        return 4 * sum(file.stat().st_size for file in record_files(path))
    if suffix in (".parquet", ".pq"):
        from pyarrow import parquet

        with naming(path):
            about = parquet.read_metadata(path)
        return 8 * about.num_rows * about.num_columns
    return path.stat().st_size * {".flac": 4, ".wav": 2, ".edf": 4}.get(suffix, 1)


def is_large(data: Any) -> bool:
    return is_path(data) and Path(data).is_file() and stored_bytes(Path(data)) > LARGE_BYTES


def read_pieces(
    path: Path, options: ReadOptions, text_columns: Collection[str] = ()
) -> Iterator[Recording | pd.DataFrame]:
    """A file from start to end in bounded memory: as recordings, or as tidy tables."""
    if not holds_traces(path):
        yield from read_tables(path, text_columns, PIECE_BYTES)
        return
    with naming(path):
        yield from open_traces(path).pieces(options, str(path), PIECE_BYTES // 8)


def training_pieces(
    path: Path, options: ReadOptions, text_columns: Collection[str] = ()
) -> Iterator[Recording | pd.DataFrame] | None:
    """None for a file that can be trained on whole. Else evenly spaced pieces, and the first of any other label."""
    if not path.is_file() or (size := stored_bytes(path)) <= (allowed := training_bytes()):
        return None
    every, seen = -(-size // min(allowed, LARGE_BYTES)), set[Any]()
    note(f"{path} is too large to hold whole, so one stretch in {every:,} is used")

    def is_new(piece: Recording | pd.DataFrame) -> bool:
        if isinstance(piece, Recording):
            return False
        columns = [name for name in piece if name.casefold() in text_columns]
        labels = {(name, cell) for name in columns for cell in piece[name].dropna().unique()[:50]} - seen
        seen.update(labels)
        return bool(labels) and len(seen) < 50  # past that it is a measurement

    pieces = enumerate(read_pieces(path, options, text_columns))
    return (piece for number, piece in pieces if is_new(piece) or number % every == 0)


def training_bytes() -> int:
    """Training holds about three copies of the samples, in half of the available memory."""
    return max(LARGE_BYTES, available_memory() // 8)
