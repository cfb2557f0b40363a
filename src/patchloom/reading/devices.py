"""Columns that say which machine, person or host a row belongs to. Devices must never be mixed in one channel."""

import re
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.clock import seconds_since
from patchloom.reading.timing.ordering import LEAST_RUN

_SUFFIX = r"([ _.-]?(id|no|nr|num|number|name))?"
_DEVICE = re.compile(
    r"_?(device|host|asset|equipment|subject|participant|patient|person|user|station|site|serial|vehicle|group)"
    + _SUFFIX,
    re.IGNORECASE,
)
# With whole numbers, these names may also be sensors: an engine's speed, or whether a pump runs.
_MACHINE = re.compile(r"(machine|unit|engine|pump|motor|turbine|meter|node|bearing|room|location)" + _SUFFIX, re.I)


def is_device_name(name: str) -> bool:
    return bool(_DEVICE.fullmatch(name) or _MACHINE.fullmatch(name))


def names_devices(column: pd.Series, is_text: bool) -> bool:
    """Whether a column that is named like a device holds ids: few distinct values, each with many rows."""
    codes, ids = pd.factorize(column)
    whole = is_text or (column.dtype.kind != "b" and not (np.asarray(ids, float) % 1).any())
    if not whole or (codes < 0).mean() > 0.5 or len(ids) > max(1, len(column) / 3):
        return False
    machine = _MACHINE.fullmatch(column.name)
    if is_text or not machine or machine[2]:
        return True
    changes, counts = np.count_nonzero(np.diff(codes)), np.bincount(codes[codes >= 0])
    may_be_a_switch = set(ids) <= {0, 1} and machine[1].lower() not in ("machine", "unit")
    in_turn = changes > 0.9 * len(codes) and np.ptp(counts) <= 0.2 * counts.mean()
    return bool(in_turn or (changes == len(ids) - 1 and not may_be_a_switch))


def codes_of(cells: pd.DataFrame, names: list[str]) -> np.ndarray:
    """A number for each combination of values, in the order in which they first come."""
    codes = np.zeros(len(cells), np.int64)
    for name in names:
        column_codes, values = pd.factorize(cells[name], use_na_sentinel=False)
        codes = pd.factorize(codes * len(values) + column_codes)[0] if codes.any() else column_codes
    return codes


def rows_of_each(codes: np.ndarray) -> list[np.ndarray]:
    """The row numbers for each code, in the order of the codes."""
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)


def follow_each_other(cells: pd.DataFrame, names: list[str], instants: Any) -> bool:
    """Whether each value of these columns takes over where the last one stopped, as when a sensor is replaced."""
    changes = np.flatnonzero(np.diff(codes_of(cells, names)))
    if not len(changes):
        return True
    if instants is None or len(changes) >= len(cells) / LEAST_RUN:
        return False
    return bool((instants[changes + 1] > instants[changes]).all())


def unnamed_devices(
    cells: pd.DataFrame, keys: list[str], ids: list[str], numbers: list[str], instants: Any
) -> list[str]:
    """The columns among `ids` and the integer `numbers` whose values each have a separate clock within the `keys`."""
    if not ids and not numbers:
        return []
    seconds = instants if isinstance(instants, np.ndarray) else seconds_since(instants.min(), instants)
    rows, found = np.flatnonzero(~np.isnan(seconds)), []
    if keys:
        codes = codes_of(cells, keys)[rows]
        rows = rows[codes == np.bincount(codes, minlength=1).argmax()]
    if len(rows) < LEAST_RUN or not _could_interleave(seconds[rows]):
        return []
    for name in (*ids, *numbers):
        column = cells[name].iloc[rows]
        # Whole numbers are ids only where the times repeat once for each.
        few = name in ids or len(column.unique()) * len(np.unique(seconds[rows])) <= 4 * len(rows)
        if few and _separates_devices(column, seconds[rows]):
            found.append(name)
            rows = rows[(column == column.iloc[0]).to_numpy()]
    return found


def _could_interleave(seconds: np.ndarray) -> bool:
    """False for one steady clock. Beside such a clock, a column that cycles is a weekday or a shift, not a device."""
    intervals = np.diff(seconds)
    if (intervals < 0).any() or np.mean(intervals == 0) > 0.1:
        return True
    head = intervals[:10_000]
    return bool(len(head) > 3 and np.mean(np.abs(head / (np.median(head) or 1) - 1) > 0.25) > 0.4)


def _separates_devices(column: pd.Series, seconds: np.ndarray) -> bool:
    """Whether each of a column's values has a steady clock of its own, and those clocks run side by side."""
    codes, ids = pd.factorize(column)
    if not 2 <= len(ids) <= len(codes) / 4 or (codes < 0).any():
        return False
    by_device = np.lexsort((seconds, codes))
    intervals = np.diff(seconds[by_device])[np.diff(codes[by_device]) == 0]
    if np.mean(intervals == 0) > 0.05:
        return False
    merged = np.argsort(seconds, kind="stable")
    gaps, in_turn = np.diff(seconds[merged]), np.mean(np.diff(codes[merged]) != 0)
    if np.count_nonzero(np.diff(codes)) == len(ids) - 1:  # in blocks, which must overlap in time
        return bool(in_turn > 0.3)
    steady = np.median(np.abs(intervals / np.median(intervals) - 1)) < 0.2
    return bool(steady and in_turn > 0.6 and _could_interleave(np.append(0, gaps.cumsum())))
