"""NumPy files: `.npy` holds (channels, time), and `.npz` an array for each named sensor."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from patchloom.errors import InputError, check_memory


def read_arrays(path: Path, piece_bytes: int | None = None) -> Iterator[pd.DataFrame]:
    if piece_bytes is None or path.suffix.lower() == ".npz":
        yield _whole(path)
        return
    shape = np.load(path, mmap_mode="r").shape
    _columns(np.broadcast_to(0, shape), str(path), slice(0))
    rows = 1 + piece_bytes // (8 * min(shape) if shape[1:] else 8)
    for first in range(0, max(shape), rows):
        content = np.load(path, mmap_mode="r")  # anew, since the pages of a map stay in memory as long as it lives
        part = slice(first, first + rows)
        yield pd.DataFrame(
            np.array(content[part]) if content.dtype.names else _columns(content, str(path), part), copy=False
        )


def _whole(path: Path) -> pd.DataFrame:
    """The arrays as a table with a row per instant. Pickled objects are never opened."""
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            check_memory(f"reading {path}", 16.0 * content.size, "split the file")
            return pd.DataFrame(np.array(content) if content.dtype.names else _columns(content, str(path)))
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
    table = pd.DataFrame(columns)
    rate = next((arrays[name] for name in ("rate", "fs", "sample_rate") if name in arrays), None)
    if rate is not None and rate.size == 1 and "time" not in table:
        table.insert(0, "time (s)", np.arange(len(table)) / rate.item())
    return table


def _columns(array: np.ndarray, source: str, rows: slice = slice(None)) -> np.ndarray:
    if array.ndim not in (1, 2) or array.dtype.kind == "c":
        raise InputError(f"{source} must be real, of shape (channels, time), not {array.dtype} {array.shape}")
    block = np.atleast_2d(array)
    if len(block) > block.shape[1] > 1:
        raise InputError(f"{source} has shape {array.shape}, but arrays are (channels, time); save its transpose")
    return np.array((block if block.shape[1] == 1 else block.T)[rows])
