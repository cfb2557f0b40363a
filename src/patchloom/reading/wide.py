"""A recording from a table with a row for each instant and a column for each channel."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from patchloom.data.recording import Recording, Track, as_samples
from patchloom.errors import InputError, listed
from patchloom.reading.numbers import Numbers, bad_readings, mark_missing, not_a_number, parse_numbers
from patchloom.reading.options import ReadOptions
from patchloom.reading.roles import Roles
from patchloom.reading.table import Table
from patchloom.reading.timing.clocks import counted, read_clock

Rows = np.ndarray | slice


def wide_recordings(
    roles: Roles, options: ReadOptions, parts: Iterable[tuple[str, Rows]]
) -> Iterator[tuple[Recording, Rows]]:
    """For each name and its rows of the table: the recording, and which of those rows it holds, in its order."""
    names = channel_names(roles.table, roles, options)
    # Each column is parsed once, since a table may hold many thousands of short series.
    parsed = {name: readings_in(roles.table.cells, name, roles, options) for name in names}
    return (_recording(roles, options, names, parsed, source, rows) for source, rows in parts)


def _recording(
    roles: Roles, options: ReadOptions, names: dict[str, str], parsed: dict[str, Numbers], source: str, rows: Rows
) -> tuple[Recording, Rows]:
    table, units, columns = replace(roles.table, source=source), dict[str, str](), []
    for name, new in names.items():
        numbers, unit = parsed[name].at(rows).in_one_unit(table.unit(name))
        if numbers.unread is not None:
            raise not_a_number(table.cells[name].iloc[rows], numbers.unread, source)
        columns.append(numbers.values)
        units |= {new: unit} if unit and (name in table.stated.units or not table.unit(name)) else {}
    values = _stacked(columns, table.from_file)
    mark_missing(values, list(names), options, source, table.from_file)
    values = as_samples(values, source)
    if roles.times is None:
        clock, order, rate = counted(table.rows(rows), values, options)
    else:
        table = table.rows(rows) if roles.times.columns.finer else table  # no other cells are read
        clock, order, rate = read_clock(table, roles.times, roles.instants[rows], values, options)
    track = Track(tuple(names.values()), order.values, rate, order.seconds)
    named = table.named or isinstance(options.channels, dict)
    return Recording((track,), clock, source, named, options.lasting(), units, account=order.account), order.rows


def channel_names(table: Table, roles: Roles, options: ReadOptions) -> dict[str, str]:
    """The channel name for each column that is a channel."""
    names = roles.channels
    if not names:
        raise InputError(f"{table.source} has no column of numbers to use as a channel; it has {listed(table.names)}")
    if len(names) == 1 and table.stated.only_name:
        return dict.fromkeys(names, table.stated.only_name)
    if not table.named and roles.times and not isinstance(options.channels, dict):  # positions count the channels alone
        return {name: str(place) for place, name in enumerate(names)}
    return names


def readings_in(cells: pd.DataFrame, name: str, roles: Roles, options: ReadOptions) -> Numbers:
    """A column's numbers, with the unit column applied and the readings that a quality column rejects set to NaN."""
    numbers = parse_numbers(cells[name], options)
    if roles.unit in cells and numbers.units is None:
        numbers = numbers._replace(units=cells[roles.unit].to_numpy(object, na_value=None))
    marks, scheme = roles.quality.get(name, (None, ""))
    if marks in cells and (bad := bad_readings(cells[marks], scheme)).any():
        unread = None if numbers.unread is None or not (numbers.unread & ~bad).any() else numbers.unread & ~bad
        numbers = numbers._replace(values=np.where(bad, np.nan, numbers.values), unread=unread)
    return numbers


def _stacked(columns: list[np.ndarray], owned: bool) -> np.ndarray:
    """Like `np.stack`, but a view if the columns are adjacent rows of one array that is `owned`, not the caller's."""
    base, dtype = columns[0].base, columns[0].dtype
    if owned and isinstance(base, np.ndarray) and base.ndim == 2 and base.flags.writeable and base.dtype == dtype:
        first = (columns[0].ctypes.data - base.ctypes.data) // base.strides[0]
        view = base[first : first + len(columns), : len(columns[0])]
        found, wanted = ([(row.ctypes.data, row.strides, len(row)) for row in rows] for rows in (view, columns))
        if found == wanted:
            return view
    return np.stack(columns)
