"""`read`: one recording from whatever a user may pass for one, or several from whatever stands for many."""

import glob
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.recording import Recording
from patchloom.errors import InputError
from patchloom.feedback import few_notes
from patchloom.reading.files import find_recordings, holds_traces, naming, open_traces, read_table
from patchloom.reading.joining import join_files
from patchloom.reading.options import ReadOptions, find_column, require_column
from patchloom.reading.pieces import is_large, read_pieces, training_pieces
from patchloom.reading.table import Table, as_table, is_table
from patchloom.reading.tables import one_recording, table_parts
from patchloom.store.paths import are_paths, is_path


def read(source: Any, **options: Any) -> Recording:
    """Read a table or an instrument's file, or a table in memory. A folder or a glob is joined into one recording.

    Options: `channels` and `exclude` (names or globs), `missing` (values that mean no reading), `time` (the time
    column), `rate` (Hz, where the data does not say), `dayfirst`, and `variable` and `value` (of a long table).

    >>> read(pd.DataFrame({"time": [0.0, 0.5, 1.0], "flow": [3.0, 4.0, 5.0]}))
    Recording(flow; 3 samples; rate=2.0)
    """
    return as_recording(source, ReadOptions(**options))


def as_recording(data: Any, options: ReadOptions | None = None, source: str = "the data") -> Recording:
    """Whatever a user may pass for one recording."""
    options = options or ReadOptions()
    if isinstance(data, Recording):
        return data.with_rate(options.rate)
    if options.series is not None and (is_path(data) or is_table(data)):
        first, *others = _each_series(data, options)
        if others:
            raise InputError(f"the data holds {len(others) + 1:,} series by {options.series}; give the rows of one")
        return first
    if is_path(data):
        files = find_recordings(data)
        return read_joined(files, options, str(data)) if len(files) > 1 else read_file(files[0], options)
    if is_table(data):
        return one_recording(as_table(data, source), options)
    if isinstance(data, dict):
        return Recording.from_arrays(data)
    return Recording.from_array(data, options.rate, source)


def as_recordings(data: Any, options: ReadOptions) -> list[Recording]:
    """Whatever a user may pass for one series or several. Here each file of a folder or a glob is its own."""
    if options.series is not None:
        return _each_series(data, options)
    if are_paths(data):
        with few_notes():
            return [part for path in find_recordings(data) for part in sampled_recordings(path, options)]
    several = isinstance(data, list | tuple) and len(data) > 0 and not np.isscalar(data[0])
    if not several and getattr(data, "ndim", 0) != 3:
        return [as_recording(data, options)]
    with few_notes():
        return [as_recording(item, options, f"series {index}") for index, item in enumerate(data)]


def _each_series(data: Any, options: ReadOptions) -> list[Recording]:
    """A recording for each value of the `series` column."""
    if isinstance(data, Recording):
        return [data.with_rate(options.rate)]
    if not is_path(data) and not is_table(data):
        if not isinstance(data, list | tuple) or not data:
            raise InputError(f"series is {options.series!r}, the name of a column, so the data must be a table")
        return [recording for item in data for recording in _each_series(item, options)]
    files, recordings = find_recordings(data) if is_path(data) else [], []
    with few_notes():
        for table in [read_table(file, options.named_columns()) for file in files] or [as_table(data, "the data")]:
            column = require_column("series", str(options.series), table.names, table.source)
            parts = table_parts(table, options, group=column, by_device=False)
            recordings += [replace(part.recording, series=part.group) for part in parts]
    return recordings


def read_file(path: Path, options: ReadOptions) -> Recording:
    if not holds_traces(path):
        return one_recording(unless_manifest(read_table(path, options.named_columns()), path), options)
    with naming(path):
        return open_traces(path).whole(options, str(path))


def unless_manifest(table: Table, path: Path) -> Table:
    column = find_column("path", table.names)
    if column and any(glob.iglob(str(table.cells[column].iloc[0]), root_dir=path.parent)):
        raise InputError(
            f"{path} is a manifest of other files, not a recording; name one of those, or use read_dataset"
        )
    return table


def piece_as_recording(piece: Recording | Table, options: ReadOptions) -> Recording:
    return piece if isinstance(piece, Recording) else one_recording(piece, options)


def last_piece(path: Path, options: ReadOptions) -> tuple[Recording, float]:
    """A whole file, or the end of a large one. Also the time skipped before it, if its rows carry no times."""
    if not is_large(path):
        return read_file(path, options), 0
    ends, rows = deque[Any](maxlen=2), 0  # the last table may hold only a few rows
    for piece in read_pieces(path, options):
        ends.append(piece)
        rows += len(piece)
    end = ends[-1]
    if isinstance(end, Table):
        end = replace(end, cells=pd.concat([table.cells for table in ends]))
    recording, skipped = piece_as_recording(end, options), rows - len(end)
    return recording, 0 if recording.main.times is not None else skipped / recording.rate if recording.rate else skipped


def sampled_recordings(path: Path, options: ReadOptions) -> list[Recording]:
    pieces = training_pieces(path, options)
    return [read_file(path, options)] if pieces is None else [piece_as_recording(piece, options) for piece in pieces]


def read_joined(files: list[Path], options: ReadOptions, source: str) -> Recording:
    unfiltered = replace(options, channels=None, exclude=None)
    return join_files([read_file(file, unfiltered) for file in files], files, options, source)
