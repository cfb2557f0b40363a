"""`read`: one recording from a file, or from the files of its sensors."""

import re
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.readers.files import find_recordings, holds_traces, naming, open_traces, read_table
from patchloom.data.readers.long import long_columns, long_recording
from patchloom.data.readers.options import ReadOptions, require_column
from patchloom.data.readers.paths import PathLike, are_paths, is_path
from patchloom.data.readers.pieces import is_large, read_pieces, training_pieces
from patchloom.data.readers.tables import is_table, tidy, to_recording
from patchloom.data.recording import Recording, join
from patchloom.errors import InputError
from patchloom.feedback import few_notes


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
        return _read_path(data, options)
    if is_table(data):
        return from_table(tidy(data, source), options, source)[0]
    if isinstance(data, dict):
        return Recording.from_arrays(data)
    return Recording.from_array(data, options.rate, source)


def as_recordings(data: Any, options: ReadOptions) -> list[Recording]:
    """Whatever a user may pass for one series or several. Here each file of a folder or a glob is its own."""
    if options.series is not None:
        return _each_series(data, options)
    if are_paths(data):
        with few_notes():
            return [each for path in find_recordings(data) for each in sampled_recordings(path, options)]
    several = isinstance(data, list | tuple) and len(data) > 0 and not np.isscalar(data[0])
    if not several and getattr(data, "ndim", 0) != 3:
        return [as_recording(data, options)]
    with few_notes():
        return [as_recording(item, options, f"series {index}") for index, item in enumerate(data)]


def _each_series(data: Any, options: ReadOptions) -> list[Recording]:
    """The recordings in tables whose `series` column says which one a row is of."""
    if isinstance(data, Recording):
        return [data.with_rate(options.rate)]
    if not is_path(data) and not is_table(data):
        if not isinstance(data, list | tuple) or not data:
            raise InputError(f"series is {options.series!r}, the name of a column, so the data must be a table")
        return [each for item in data for each in _each_series(item, options)]
    column, recordings = str(options.series), []
    files = find_recordings(data) if is_path(data) else []
    tables = {str(file): read_table(file, [column.casefold()]) for file in files} or {
        "the data": tidy(data, "the data")
    }
    with few_notes():
        for source, table in tables.items():
            found = require_column("series", column, list(table), source)
            for name, rows, part in split_by(table, found, source):
                recording = from_table(rows, options, part, [found], from_file=bool(files))[0]
                recordings.append(replace(recording, series=name))
    return recordings


def split_by(table: pd.DataFrame, column: str, source: str) -> Iterator[tuple[Any, pd.DataFrame, str]]:
    """For each value of a column: that value, its rows, and a name for them."""
    if (blank := table[column].isna() & table.notna().any(axis=1)).any():
        raise InputError(f"{source}: row {blank.idxmax() + 1:,} has no {column}")
    keys = table[column]  # an accent may be spelled as a character of its own, which must not make another group
    for name, rows in table.groupby(keys.str.normalize("NFC") if keys.dtype == "str" else keys, sort=False):
        rows.attrs = table.attrs
        yield name, rows, f"{source} ({column} {name})"


def from_table(
    table: pd.DataFrame, options: ReadOptions, source: str, reserved: Collection[str] = (), from_file: bool = False
) -> tuple[Recording, pd.DataFrame]:
    """The recording in a wide or a long table, and the `reserved` columns in the order of the recording's rows."""
    free = table.drop(columns=list(reserved)) if reserved else table
    if (columns := long_columns(free, options, source)) is None:
        return to_recording(table, options, source, reserved, from_file)
    recording, rows = long_recording(free, columns, options, source)
    return recording, table[list(reserved)].iloc[rows]


def _read_path(path: PathLike, options: ReadOptions) -> Recording:
    files = find_recordings(path)
    if len(files) > 1:
        return read_joined(files, options, str(path))
    if holds_traces(files[0]):
        with naming(files[0]):
            return open_traces(files[0]).whole(options, str(files[0]))
    return from_table(read_table(files[0]), options, str(files[0]), from_file=True)[0]


def piece_as_recording(piece: Recording | pd.DataFrame, options: ReadOptions, source: object) -> Recording:
    return piece if isinstance(piece, Recording) else from_table(piece, options, str(source), from_file=True)[0]


def last_piece(path: Path, options: ReadOptions) -> tuple[Recording, float]:
    """A file whole, or only the end of a large one; and where its rows carry no times, the time left out before it."""
    if not is_large(path):
        return _read_path(path, options), 0
    ends, rows = deque[Any](maxlen=2), 0  # the last table may hold only a few rows
    for piece in read_pieces(path, options):
        ends.append(piece)
        rows += len(piece)
    end = ends[-1] if isinstance(ends[-1], Recording) else pd.concat(ends, ignore_index=True)
    recording, skipped = piece_as_recording(end, options, path), rows - len(end)
    return recording, 0 if recording.main.times is not None else skipped / recording.rate if recording.rate else skipped


def sampled_recordings(path: Path, options: ReadOptions) -> list[Recording]:
    pieces = training_pieces(path, options)
    return (
        [_read_path(path, options)]
        if pieces is None
        else [piece_as_recording(piece, options, path) for piece in pieces]
    )


def read_joined(files: list[Path], options: ReadOptions, source: str) -> Recording:
    """Channels are named by the part of each file's name that differs, and are chosen by those names."""
    parts = [_read_path(file, replace(options, channels=None, exclude=None)) for file in files]
    joined = join(parts, _differing_parts(files), source)
    chosen = options.choose(joined.channels, joined.channels, source)
    streams = []
    for stream in joined.streams:
        if rows := [row for row, name in enumerate(stream.names) if name in chosen]:
            names = tuple(chosen[stream.names[row]] for row in rows)
            streams.append(replace(stream, names=names, values=stream.values[rows]))
    units = {new: unit for name, new in chosen.items() if (unit := joined.stated_units.get(name))}
    return replace(joined, streams=tuple(streams), stated_units=units, read_options=options.lasting())


def _shared(lists: list[list[str]]) -> int:
    """How many words all the lists start with."""
    return sum(1 for _ in takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False)))


def _differing_parts(files: list[Path]) -> list[str]:
    words = [re.split(r"[\W_]+", str(file.with_suffix(""))) for file in files]
    head = _shared(words)
    tail = _shared([own[head:][::-1] for own in words])
    return ["_".join(own[head : len(own) - tail]) or file.stem for own, file in zip(words, files, strict=True)]
