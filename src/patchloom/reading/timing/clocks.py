"""From a table's time columns to instants, and from those to a clock. Files and live streams both come here."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from patchloom.data.account import Account
from patchloom.data.clock import Clock, from_timestamps, nominal_rate, seconds_since
from patchloom.data.grid import same_rate
from patchloom.data.lengths import describe_rate
from patchloom.errors import InputError
from patchloom.feedback import note
from patchloom.reading.numbers import parse_numbers
from patchloom.reading.options import ReadOptions
from patchloom.reading.table import Table
from patchloom.reading.timing.date_parts import dates_from
from patchloom.reading.timing.dates import (
    EPOCH_UNITS,
    DateFormat,
    digits_format,
    elapsed_seconds,
    is_time_of_day,
    not_a_date,
    parse_dates,
    text_format,
)
from patchloom.reading.timing.ordering import Ordered, Ticking, put_in_order
from patchloom.reading.timing.time_columns import DATE_WORD, TimeColumns, epoch_unit, stated_unit

Instants = Any  # a pd.DatetimeIndex, or an array of seconds
_LOGGING_INTERVALS = [*np.outer([1, 60], [1, 2, 5, 10, 15, 20, 30]).flat, *np.multiply(3600, [1, 2, 3, 4, 8])]


@dataclass(frozen=True)
class Times:
    """How the rows of a table spell their time."""

    columns: TimeColumns
    dates: DateFormat | None = None  # None for plain numbers, times of day and dates in parts
    unit: float = 1.0  # seconds per unit of a plain number, or of the finer column
    daily: bool = False  # times of day, with no date
    meaning: str = "dates"

    @classmethod
    def learn(cls, table: Table, columns: TimeColumns, options: ReadOptions, live: bool = False) -> "Times":
        if "time" in columns.parts:
            times = cls._of_column(table, columns, options, live)
        else:
            times = cls(columns, meaning="a part of the date")
        if columns.finer:
            coarse = times.instants(table.cells.iloc[:100_000])
            times = replace(times, unit=_finer_unit(table, columns.finer, coarse))
        return times

    @classmethod
    def _of_column(cls, table: Table, columns: TimeColumns, options: ReadOptions, live: bool) -> "Times":
        column = table.cells[columns.parts["time"]]
        if (column := column.dropna() if column.hasnans else column).empty:
            raise InputError(f"{table.source}: {column.name} is empty, so the rows have no time")
        if column.dtype.kind == "M" or isinstance(column.dtype, pd.PeriodDtype):
            return cls(columns, DateFormat("native"))
        if column.dtype.kind == "m":
            return cls(columns, meaning="durations")
        if column.dtype.kind not in "iuf":
            if is_time_of_day(first := str(column.iloc[0]).strip()):
                return cls(columns, daily=True, meaning="times of day")
            # One odd cell among numbers does not make them dates.
            head = column.iloc[:20].astype("str").str.normalize("NFKC").str.strip()
            if head.str.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?").mean() < 0.5 or re.fullmatch(r"\d{8}", first):
                return cls(columns, text_format(column, options.dayfirst, table.source, live))
            column = pd.Series(_floats(column), name=column.name).dropna()
        numbers, unit = column.to_numpy(np.float64), stated_unit(table, column.name)
        if dates := _numbered_dates(table, column.name, numbers, unit, options):
            return cls(columns, dates, meaning="Unix time" if dates.form in EPOCH_UNITS else "dates, as numbers")
        if unit:
            return cls(columns, unit=unit, meaning=f"in units of {unit:g} s, as stated")
        if unit := _unit_by_rate(numbers, table.stated.rate or options.rate, options):
            return cls(columns, unit=unit, meaning=f"in units of {unit:g} s, as the rate implies")
        return cls(columns, meaning="taken as seconds, since it states no unit")

    @property
    def name(self) -> str:
        return self.columns.used[0]

    def instants(self, cells: pd.DataFrame) -> Instants:
        """NaT or NaN where a row's time cannot be read."""
        parts = self.columns.parts
        if "time" not in parts:
            instants = dates_from(cells, parts)
        elif self.dates is not None:
            instants = parse_dates(cells[self.name], self.dates)
        elif self.daily or cells[self.name].dtype.kind == "m":
            instants = elapsed_seconds(cells[self.name])
        else:
            instants = _floats(cells[self.name]) * self.unit if self.unit != 1 else _floats(cells[self.name])
        if not self.columns.added:
            return instants
        later = sum(_seconds_in(cells[name], unit) for name, unit in self.columns.added.items())
        if isinstance(instants, np.ndarray):
            return instants + later
        return instants + pd.to_timedelta(np.round(np.multiply(later, 1e6)), "us").as_unit("us")

    def all_instants(self, table: Table) -> Instants:
        """The instants of a file's rows. Unlike in a live stream, a row with no time is an error."""
        try:
            instants = self.instants(table.cells)
        except (ValueError, OverflowError) as error:
            raise InputError(f"{table.source}: {self.name} cannot be read as dates: {error}") from error
        if not (lacking := ~np.isfinite(instants) if isinstance(instants, np.ndarray) else instants.isna()).any():
            return instants
        row = int(lacking.argmax())
        if blank := [name for name in self.columns.used if pd.isna(table.cells[name].iloc[row])]:
            count, first = table.cells[blank[0]].isna().sum(), table.cells.index[row] + 1
            rows = f"{count:,} rows have" if count > 1 else "1 row has"
            raise InputError(f"{table.source}: {rows} no {blank[0]}, the first being row {first:,}")
        cells = table.cells.iloc[row : row + 1]
        odd = [name for name, unit in self.columns.added.items() if np.isnan(_seconds_in(cells[name], unit)[0])]
        if not odd and self.dates is None and not self.daily and "time" in self.columns.parts:
            cell, row = cells[self.name].iloc[0], cells.index[0] + 1
            raise InputError(f"{table.source}: {self.name} holds '{cell}' in row {row:,}, which is not a finite number")
        raise not_a_date(table.cells[[*odd, self.name][0]], row, table.source)

    def finer(self, cells: pd.DataFrame) -> np.ndarray | None:
        return _floats(cells[self.columns.finer]) * self.unit if self.columns.finer else None

    def clock(self, instants: Instants) -> Clock:
        """A clock for these instants. If they are dates, the first is second 0."""
        dated = not isinstance(instants, np.ndarray)
        return Clock(self.name, instants[0]) if dated else Clock(self.name, unit=self.unit)


class Timing(NamedTuple):
    clock: Clock
    order: Ordered
    rate: float | None


def read_clock(table: Table, times: Times, instants: Instants, values: np.ndarray, options: ReadOptions) -> Timing:
    """Find the clock of one device's rows, and put their (channels, time) `values` in the order they were taken."""
    clock, rate = times.clock(instants), known_rate(table, options)
    seconds = instants if clock.origin is None else seconds_since(clock.origin, instants)
    if (finer := times.finer(table.cells)) is not None:
        seconds, lead = refined(seconds, finer, None)
        clock = replace(clock, origin=clock.origin and clock.origin + pd.Timedelta(seconds=lead).round("us"))
        seconds = seconds - lead
    order = put_in_order(seconds, values, Ticking(clock, times.daily, rate), table.source)
    if clock.origin is not None and not order.retimed and finer is None:
        clock, seconds = from_timestamps(
            instants if isinstance(order.rows, slice) else instants[order.rows], times.name
        )
        order = order._replace(seconds=seconds)
    elif order.setbacks:
        clock = replace(clock, setbacks=order.setbacks)
    measured = 1 / clock.calendar_step if clock.calendar else order.rate or nominal_rate(order.seconds)
    if measured and options.rate and not same_rate(measured, options.rate):
        note(f"{table.source}: {times.name} gives {describe_rate(measured)}, which is used instead of the given rate")
    return Timing(clock, order, measured or rate)


def counted(table: Table, values: np.ndarray, options: ReadOptions) -> Timing:
    """The timing of rows that have no time column."""
    rate, start = known_rate(table, options), table.stated.start
    seconds = table.cells.index.to_numpy() / rate if start is not None and rate else None
    return Timing(Clock(origin=start if rate else None), Ordered(slice(None), seconds, values, Account()), rate)


def known_rate(table: Table, options: ReadOptions) -> float | None:
    """A file's own setting may be misread or rounded, so a given rate wins over it."""
    stated = table.stated.rate
    if stated and options.rate and not same_rate(stated, options.rate):
        note(f"{table.source} says {describe_rate(stated)}, but the given rate is used")
    return options.rate or stated or options.assumed_rate


def refined(coarse: np.ndarray, finer: np.ndarray, lead: float | None) -> tuple[np.ndarray, float]:
    """Seconds from the `finer` running clock, anchored to `coarse` dates, and anchored again where they diverge.

    Also returns how far the dates are ahead of the running clock: at the start, or at the end if `lead` is given.
    """
    apart, changes = coarse - finer, np.diff(coarse)
    tick = max(1.0, float(np.median(changes[changes > 0]))) if (changes > 0).any() else 1.0
    stretch = np.cumsum(np.abs(np.diff(apart, prepend=apart[0] if lead is None else lead)) > 2.5 * tick)
    # A date is its instant rounded down, so the largest difference is the true offset.
    leads = pd.Series(apart).groupby(stretch).transform(lambda offsets: offsets.iloc[:100_000].max()).to_numpy()
    leads = leads if lead is None else np.where(stretch == 0, lead, leads)
    return finer + leads, float(leads[0] if lead is None else leads[-1])


def _floats(column: pd.Series) -> np.ndarray:
    return parse_numbers(column, ReadOptions()).values.astype(np.float64, copy=False)


def _seconds_in(column: pd.Series, unit: float | str) -> np.ndarray:
    if unit == "text":
        return elapsed_seconds(column)
    if not isinstance(unit, str):
        return _floats(column) * unit
    digits = _floats(column) * (100 if unit == "hhmm" else 1)
    return digits // 10_000 * 3600 + digits // 100 % 100 * 60 + digits % 100


def _numbered_dates(
    table: Table, name: str, numbers: np.ndarray, unit: float | None, options: ReadOptions
) -> DateFormat | None:
    epoch = epoch_unit(float(np.median(numbers[:3])))
    if unit:  # a stated unit holds, however large the numbers are
        return DateFormat(epoch) if epoch and EPOCH_UNITS[epoch] == unit else None
    if dates := digits_format(numbers, bool(DATE_WORD.search(name))):
        return dates
    if epoch or not 25_000 <= numbers[0] <= 770_000:
        return DateFormat(epoch) if epoch else None
    rate, intervals = table.stated.rate or options.rate, np.diff(pd.unique(numbers[:10_000]))
    interval = abs(np.median(intervals)) if len(intervals) else 1.0
    if numbers.min() > 693_000 and numbers.max() < 770_000:  # MATLAB's days, from 1900 to 2100
        in_seconds = rate and same_rate(interval, 1 / rate)
        is_date = "date" in name.casefold() or (table.stated.datenums and not in_seconds)
        return DateFormat("datenum") if is_date else None
    if numbers.min() < 25_000 or numbers.max() > 60_000 or table.unit(name):
        return None
    # A spreadsheet's days lie in the same range as seconds since midnight, so only the name can settle it.
    if "date" in name.casefold():
        return DateFormat("spreadsheet")
    if not rate and np.isclose(interval * 86_400, _LOGGING_INTERVALS, rtol=0.002).any():
        raise InputError(
            f"{table.source}: {numbers[0]} in {name} may be a spreadsheet date or seconds; name the column 'date' or "
            "'time (s)'"
        )
    return None


def _unit_by_rate(numbers: np.ndarray, stated: float | None, options: ReadOptions) -> float | None:
    """The unit of a plain number that makes it tick at a known rate."""
    if not (rate := options.rate or stated or options.assumed_rate):
        return None
    intervals = np.diff(numbers[:100_000])
    rising = np.mean(intervals < 0) < 0.1 if len(intervals) else True
    ticks = np.append(0, intervals[intervals > 0].cumsum()) if rising else np.unique(numbers[:100_000])
    if not (per_unit := nominal_rate(ticks)):
        return None
    rows = (len(intervals) + 1) / len(ticks)  # rows per tick
    nearest = min(EPOCH_UNITS.values(), key=lambda unit: abs(np.log(per_unit * rows**0.5 / unit / rate)))
    if same_rate(per_unit / nearest, rate) or rows > 1.1:
        return nearest
    # Intervals of exactly 1 are sample numbers. Otherwise a rate that differs from the model's is real.
    counts = options.rate or (stated and not (ticks % 1).any()) or (per_unit == 1 and rate > 1)
    return per_unit / rate if counts else nearest


def _finer_unit(table: Table, name: str, coarse: Instants) -> float:
    seconds = coarse if isinstance(coarse, np.ndarray) else seconds_since(coarse.min(), coarse)
    if unit := stated_unit(table, name):
        return unit
    ticks = np.flatnonzero(np.diff(seconds) > 0)
    intervals = np.diff(_floats(table.cells[name].iloc[:100_000])[ticks])
    if not (intervals > 0).any():
        return 1.0
    slope = np.median(np.diff(seconds[ticks])[intervals > 0] / intervals[intervals > 0])
    return min(EPOCH_UNITS.values(), key=lambda unit: abs(np.log(slope / unit)))
