"""MATLAB and HDF5: arrays in structs or groups, with their clocks and rates beside them."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from patchloom.data.account import Account, Fate
from patchloom.errors import MAX_CHANNELS, InputError, check_memory
from patchloom.reading.traces import Trace, Traces

_RATE_NAME = re.compile(r"(f_?s|sr|(sampl(e|ing)[ _]?)?(rate|freq(uency)?)|srate)([ _]?hz)?", re.IGNORECASE)
_CLOCK_NAME = re.compile(r"t|times?|timestamps?|time_.*", re.IGNORECASE)


class _Array(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[Any], np.ndarray]  # takes an index
    unit: str | None = None
    columns: list[str] | None = None


def read_matlab(path: Path) -> Traces:
    from pymatreader import read_mat
    from scipy.io.matlab import matfile_version

    check_memory(f"reading {path}", 4.0 * path.stat().st_size, "save fewer variables, or Parquet")
    # pymatreader gives the variables of a v7.3 file in hash order, which differs from run to run.
    found = dict(_arrays_in(read_mat(path), sort=matfile_version(path)[0] == 2))
    settings = {name: float(value) for name, value in found.items() if not value.ndim and value.dtype.kind in "biuf"}
    arrays = [_Array(name, value.shape, value.dtype, value.__getitem__) for name, value in found.items() if value.ndim]
    traces = _traces(arrays, settings)
    return replace(traces, traces=[replace(trace, datenums=True) for trace in traces.traces])


def _arrays_in(value: Any, sort: bool, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, Mapping):
        for key in sorted(value) if sort else value:
            if not key.startswith(("__", "#")):
                yield from _arrays_in(value[key], sort, f"{name}/{key}" if name else key)
    elif isinstance(value, list) and len(value) > 1 and all(isinstance(inner, str) for inner in value):
        yield name, np.array(value, object)
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _arrays_in(inner, sort, f"{name}/{index}")
    elif isinstance(value, np.ndarray | np.number | int | float):
        yield name, np.squeeze(value)


def read_hdf5(path: Path) -> Traces:
    import h5py

    def load(name: str, field: str | None, index: Any) -> np.ndarray:
        with h5py.File(path) as file:
            values = np.asarray((file[name] if field is None else file[name].fields(field))[index])
        return np.array(_texts(values), object).reshape(values.shape) if values.dtype.kind in "SO" else values

    arrays, settings = list[_Array](), dict[str, float]()

    def visit(name: str, item: Any) -> None:
        about = {key.casefold(): item.attrs[key] for key in item.attrs}
        if "pandas_type" in about:
            raise InputError(f"{path} is a table in pandas' own layout; load it with pandas.read_hdf, and save Parquet")
        is_array = isinstance(item, h5py.Dataset)
        for key, value in about.items():
            if np.size(value) == 1 and np.asarray(value).dtype.kind in "iuf":
                settings[f"{name}_{key}" if is_array else f"{name}/{key}".lstrip("/")] = float(np.ravel(value)[0])
        if not is_array or item.shape is None:
            return
        if item.external or item.is_virtual:
            raise InputError(f"{name} in {path} keeps its values in other files; name those")
        if item.size == 1 and item.dtype.kind in "iuf":
            settings[name] = float(np.ravel(item[()])[0])
        elif item.size > 1:
            unit = next((_texts(about[key])[0] for key in ("unit", "units") if np.size(about.get(key, ())) == 1), None)
            lists = (_texts(value) for key, value in about.items() if re.search("col|chan|name|label", key))
            columns = next((texts for texts in lists if item.ndim == 2 and len(texts) in item.shape), None)
            for field in item.dtype.names or [None]:
                full, kind = (name, item.dtype) if field is None else (f"{name}/{field}", item.dtype[field])
                shape = item.shape + kind.shape
                arrays.append(_Array(full, shape, kind.base, partial(load, name, field), unit, columns))

    with h5py.File(path) as file:
        visit("", file)
        file.visititems(visit)
    return _traces(arrays, settings)


def _texts(value: Any) -> list[str]:
    return [item.decode(errors="replace") if isinstance(item, bytes) else str(item) for item in np.ravel(value)]


def _traces(arrays: list[_Array], settings: dict[str, float]) -> Traces:
    unusable = {array.name: why for array in arrays if (why := _why_unusable(array))}
    vectors = (array for array in arrays if np.prod(array.shape) == max(array.shape))
    clocks = {max(array.shape) for array in vectors if _CLOCK_NAME.fullmatch(array.name.rpartition("/")[2])}
    rates = {key: value for key, value in settings.items() if _RATE_NAME.search(key.rpartition("/")[2]) or "dt" in key}
    traces = [trace for array in arrays if array.name not in unusable for trace in _of_array(array, clocks, rates)]
    if not (signals := [trace for trace in traces if not trace.aside]) and unusable:
        causes = "; ".join(f"{name} is not read, since {why}" for name, why in list(unusable.items())[:3])
        raise InputError(f"{causes}; save real arrays of (channels, time)")
    # Structs also hold spectra, settings and results. A short array is a slow signal only if it has its own rate.
    main = max(signals, key=lambda trace: trace.length, default=None)
    for index, trace in enumerate(traces):
        short = main and not trace.aside and trace.length < main.length / 10
        if main and short and (trace.length < 16 or (trace.folder and trace.rate in (None, main.rate))):
            traces[index] = replace(trace, aside="it is far shorter than the signals")
    fates = [Fate(name, "ignored", why, False) for name, why in unusable.items()]
    fates += [Fate(name, "ignored", "it is a single number") for name in settings]
    return Traces(traces, account=Account(tuple(fates)), declared=False)


def _of_array(array: _Array, clocks: set[int], settings: dict[str, float]) -> list[Trace]:
    """The time axis is the one as long as one of the `clocks`, else the one without names, else the longer one."""
    name, shape, columns = array.name, array.shape, array.columns or []
    axis = max(range(len(shape)), key=lambda at: (shape[at] in clocks, len(columns) != shape[at], shape[at], -at))
    length, count = shape[axis], int(np.prod(shape)) // shape[axis]
    wide = count > 64 and length <= 10 * count and length not in clocks and not columns
    aside = "either of its axes may be the time" if wide else "it holds text" if array.dtype.kind in "SO" else None
    rate = _rate_for(name, settings)
    whole = Trace([name], length, partial(_slice, array, axis, slice(None)), rate, array.unit, aside=aside)
    if count > 1 and len(columns) == count:  # a table, one of whose columns may be the clock
        return [
            replace(whole, names=[f"{name}/{column}"], load=partial(_slice, array, axis, at))
            for at, column in enumerate(columns)
        ]
    return [whole if count == 1 else replace(whole, names=[f"{name}.{index}" for index in range(count)])]


def _why_unusable(array: _Array) -> str | None:
    if array.dtype.kind == "c":
        return "it is complex"
    if len(array.shape) > 2:
        return f"it has {len(array.shape)} axes"
    if array.dtype.kind not in "biufSO" or not min(array.shape):
        return "it holds no numbers"
    return "both of its axes are too long for channels" if array.shape[1:] and min(array.shape) > MAX_CHANNELS else None


def _slice(array: _Array, axis: int, channels: int | slice, first: int, last: int) -> np.ndarray:
    if len(array.shape) == 1:
        return array.load(slice(first, last))
    return array.load((channels, slice(first, last))) if axis else array.load((slice(first, last), channels)).T


def _rate_for(name: str, numbers: dict[str, float]) -> float | None:
    """The rate in a setting such as fs: the signal's own (ecg_fs), else the nearest in the enclosing structs."""
    leaf, table = name.rpartition("/")[2], name.rpartition("/")[0].rpartition("/")[2]
    for key in sorted(numbers, key=lambda key: (leaf not in key, -key.count("/"))):
        folder, _, word = key.rpartition("/")
        word = re.sub(rf"^({re.escape(leaf)}|{re.escape(table)})_|_{re.escape(leaf)}$", "", word)
        encloses = name.startswith(f"{folder}/" if folder else "")
        if numbers[key] > 0 and encloses and (_RATE_NAME.fullmatch(word) or word == "dt"):
            return 1 / numbers[key] if word == "dt" else numbers[key]
    return None
