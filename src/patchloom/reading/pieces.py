"""Files too large to hold, a piece at a time."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from patchloom.data.recording import Recording
from patchloom.errors import available_memory
from patchloom.feedback import note
from patchloom.reading.files import holds_traces, naming, open_traces, read_tables
from patchloom.reading.formats import parquet
from patchloom.reading.formats.physionet import record_files
from patchloom.reading.options import ReadOptions
from patchloom.reading.table import Table
from patchloom.store.paths import is_path

LARGE_BYTES = 2**28  # a larger file is inspected and predicted in pieces
_SMALL_BYTES = 2**14  # of a file that is read faster than the free memory is measured
PIECE_BYTES = 2**24


def stored_bytes(path: Path) -> int:
    """Roughly how many bytes a recording's samples take once unpacked."""
    suffix = path.suffix.lower()
    if suffix == ".hea":
        return 4 * sum(file.stat().st_size for file in record_files(path))
    if holds_traces(path) and path.is_dir():
        return 0
    if suffix in parquet.SUFFIXES or path.is_dir():
        with naming(path):
            return parquet.stored_bytes(path)
    return path.stat().st_size * {".flac": 4, ".wav": 2, ".edf": 4}.get(suffix, 1)


def _is_one(path: Path) -> bool:
    return path.is_file() or (not holds_traces(path) and bool(parquet.parts_in(path)))


def is_large(data: Any) -> bool:
    return is_path(data) and Path(data).exists() and _is_one(Path(data)) and stored_bytes(Path(data)) > LARGE_BYTES


def read_pieces(path: Path, options: ReadOptions, text_columns: Collection[str] = ()) -> Iterator[Recording | Table]:
    """A file from start to end in bounded memory: as recordings, or as tables."""
    if not holds_traces(path):
        rows = 0
        for table in read_tables(path, [*text_columns, *options.named_columns()], PIECE_BYTES):
            table.cells.index += rows
            rows += len(table)
            yield table
        return
    with naming(path):
        yield from open_traces(path).pieces(options, str(path), PIECE_BYTES // 8)


def training_pieces(
    path: Path, options: ReadOptions, text_columns: Collection[str] = ()
) -> Iterator[Recording | Table] | None:
    """Evenly spaced pieces of a large file, plus each piece with a new label; None if the file fits whole."""
    if (size := stored_bytes(path)) <= _SMALL_BYTES or size <= (allowed := training_bytes()):
        return None
    every, seen = -(-size // min(allowed, LARGE_BYTES)), set[Any]()
    note(f"{path} is too large to hold whole, so one stretch in {every:,} is used")

    def is_new(piece: Recording | Table) -> bool:
        if isinstance(piece, Recording):
            return False
        columns = [name for name in piece.names if name.casefold() in text_columns]
        labels = {(name, cell) for name in columns for cell in piece.cells[name].dropna().unique()[:50]} - seen
        seen.update(labels)
        return bool(labels) and len(seen) < 50  # with more values than that, the column is a measurement

    pieces = enumerate(read_pieces(path, options, text_columns))
    return (piece for number, piece in pieces if is_new(piece) or number % every == 0)


def training_bytes() -> int:
    """Training holds about three copies of the samples, in half of the available memory."""
    return max(LARGE_BYTES, available_memory() // 8)
