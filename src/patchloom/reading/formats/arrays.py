"""NumPy files: `.npy` holds (channels, time), and `.npz` an array for each named sensor."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from patchloom.data.account import Account, Fate
from patchloom.errors import InputError, check_memory, check_positive
from patchloom.reading.table import Stated, Table, as_table


def read_arrays(path: Path, piece_bytes: int | None = None) -> Iterator[Table]:
    if piece_bytes is None or path.suffix.lower() == ".npz":
        yield _whole(path)
        return
    shape = np.load(path, mmap_mode="r").shape
    _columns(np.broadcast_to(0, shape), str(path), slice(0))
    rows = 1 + piece_bytes // (8 * min(shape) if shape[1:] else 8)
    for first in range(0, max(shape), rows):
        content = np.load(path, mmap_mode="r")  # mapped again, since pages stay in memory while a map lives
        part = slice(first, first + rows)
        cells = np.array(content[part]) if content.dtype.names else _columns(content, str(path), part)
        yield as_table(pd.DataFrame(cells, copy=False), str(path), True)


def _whole(path: Path) -> Table:
    """The arrays as a table with a row per instant. Pickled objects are never opened."""
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            check_memory(f"reading {path}", 16.0 * content.size, "split the file")
            cells = pd.DataFrame(np.array(content) if content.dtype.names else _columns(content, str(path)))
            return as_table(cells, str(path), True)
        with content:
            size = sum(entry.file_size for entry in content.zip.infolist())
            check_memory(f"reading {path}", 2.0 * size, "split the file")
            arrays = {name: content[name] for name in content.files}
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a NumPy file of plain arrays: {error}") from error

    columns: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        if array.size > 1:  # single numbers are settings
            block = _columns(array, f"{name} in {path}").T
            columns |= {name: block[0]} if len(block) == 1 else {f"{name}.{i}": row for i, row in enumerate(block)}
    if len({len(column) for column in columns.values()}) > 1:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise InputError(f"the arrays of {path} differ in length ({shapes}); use Recording.from_arrays")
    rate = next((arrays[name] for name in ("rate", "fs", "sample_rate") if name in arrays), None)
    hertz = check_positive(f"the rate in {path}", rate.item()) if rate is not None and rate.size == 1 else None
    settings = tuple(Fate(name, "ignored", "it is a single value") for name, array in arrays.items() if array.size <= 1)
    return as_table(pd.DataFrame(columns), str(path), True, Stated(rate=hertz), Account(settings))


def _columns(array: np.ndarray, source: str, rows: slice = slice(None)) -> np.ndarray:
    if array.ndim not in (1, 2) or array.dtype.kind == "c":
        raise InputError(f"{source} must be real, of shape (channels, time), not {array.dtype} {array.shape}")
    block = np.atleast_2d(array)
    if len(block) > block.shape[1] > 1:
        raise InputError(f"{source} has shape {array.shape}, but arrays are (channels, time); save its transpose")
    return np.array((block if block.shape[1] == 1 else block.T)[rows])
