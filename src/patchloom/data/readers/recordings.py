"""`read`: one recording from a file, or from the files of its sensors."""

import re
from collections.abc import Collection
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from patchloom.data.readers.archives import is_archive
from patchloom.data.readers.arrays import read_arrays
from patchloom.data.readers.delimited import read_delimited
from patchloom.data.readers.options import ReadOptions
from patchloom.data.readers.paths import IMAGE_SUFFIXES, TABLE_SUFFIXES, PathLike, are_paths, find_files, is_path
from patchloom.data.readers.tables import is_table, tidy, to_recording
from patchloom.data.recording import Recording, join
from patchloom.errors import InputError, check_memory
from patchloom.feedback import few_notes

_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".mat", ".wav", ".flac", ".edf", ".bdf", ".tdms", ".h5", ".zip", ".gz")


def read(source: Any, **options: Any) -> Recording:
    """Read a CSV, Parquet or NumPy file, or a table in memory. A folder or a glob is joined into one recording.

    Options: `channels` and `exclude` (names or globs), `missing` (values that mean no reading), `time` (the time
    column), `rate` (Hz, where the data does not say) and `dayfirst`.

    >>> read(pd.DataFrame({"time": [0.0, 0.5, 1.0], "flow": [3.0, 4.0, 5.0]}))
    Recording(flow; 3 samples; rate=2.0)
    """
    return as_recording(source, ReadOptions(**options))


def as_recording(data: Any, options: ReadOptions | None = None, source: str = "the data") -> Recording:
    """Whatever a user may pass for one recording."""
    options = options or ReadOptions()
    if isinstance(data, Recording):
        return data.with_rate(options.rate)
    if is_path(data):
        return _read_path(data, options)
    if is_table(data):
        return to_recording(tidy(data, source), options, source)[0]
    if isinstance(data, dict):
        return Recording.from_arrays(data)
    return Recording.from_array(data, options.rate, source)


def as_recordings(data: Any, options: ReadOptions) -> list[Recording]:
    """Whatever a user may pass for one series or several. Here each file of a folder or a glob is its own."""
    if are_paths(data):
        data = find_files(data, TABLE_SUFFIXES)
    several = isinstance(data, list | tuple) and len(data) > 0 and not np.isscalar(data[0])
    if not several and getattr(data, "ndim", 0) != 3:
        return [as_recording(data, options)]
    with few_notes():
        return [as_recording(item, options, f"series {index}") for index, item in enumerate(data)]


def read_table(path: Path, text_columns: Collection[str] = ()) -> pd.DataFrame:
    """Any supported file as a tidy table."""
    suffix = path.suffix.lower()
    if suffix in (*_OTHER_FORMATS, *IMAGE_SUFFIXES):
        raise InputError(f"{path} is a {suffix} file; recordings are read from CSV, Parquet and NumPy files")
    if is_archive(path):
        raise InputError(f"{path} holds many cases, not one recording; use read_dataset")
    try:
        if suffix in (".npy", ".npz"):
            return tidy(read_arrays(path), str(path))
        if suffix in (".parquet", ".pq"):
            return tidy(_read_parquet(path), str(path))
        return tidy(read_delimited(path, text_columns), str(path))
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def _read_parquet(path: Path) -> pd.DataFrame:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        check_memory(f"reading {path}", 16.0 * file.metadata.num_rows * file.metadata.num_columns, "split the file")
        return file.read().to_pandas()


def _read_path(path: PathLike, options: ReadOptions) -> Recording:
    files = find_files(path, TABLE_SUFFIXES)
    if len(files) == 1:
        return to_recording(read_table(files[0]), options, str(files[0]), from_file=True)[0]
    return read_joined(files, options, str(path))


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
    return replace(joined, streams=tuple(streams), read_options=options.lasting())


def _shared(lists: list[list[str]]) -> int:
    """How many words all the lists start with."""
    return sum(1 for _ in takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False)))


def _differing_parts(files: list[Path]) -> list[str]:
    words = [re.split(r"[\W_]+", str(file.with_suffix(""))) for file in files]
    head = _shared(words)
    tail = _shared([own[head:][::-1] for own in words])
    return ["_".join(own[head : len(own) - tail]) or file.stem for own, file in zip(words, files, strict=True)]
