"""Reading the tables of a live source: the layout is learned from its first rows, and then held to."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd

from patchloom.data.clock import Clock
from patchloom.data.grid import same_rate
from patchloom.data.lengths import SECONDS
from patchloom.data.readers.options import ReadOptions, find_column
from patchloom.data.readers.tables import choose_channels, is_numeric, mark_missing, parse_numbers, sentinels_below
from patchloom.data.readers.times import (
    DateFormat,
    date_format,
    elapsed_seconds,
    parse_dates,
    read_clock,
    time_column,
    time_columns,
)
from patchloom.data.recording import Recording, Stream
from patchloom.data.schema import Schema
from patchloom.errors import InputError, listed

SOURCE = "the stream"
_FEW_ROWS = 8  # settle a clock that ticks as the model's does


@dataclass(frozen=True)
class ChunkLayout:
    ROWS: ClassVar[int] = 64  # settle any layout

    columns: list[str]  # for each of the model's channels
    scale: np.ndarray  # to the model's units
    offset: np.ndarray
    options: ReadOptions
    sentinels: list[list[float]]  # for each channel
    clock: Clock
    rate: float | None
    times: list[str]  # the columns that give each row its time; none when rows are simply counted
    dates: DateFormat | None = None
    numeric_time: bool = False

    @classmethod
    def learn(cls, first: pd.DataFrame, schema: Schema, options: ReadOptions, text: bool) -> tuple["ChunkLayout", bool]:
        """The layout of a source's first rows, and whether more rows would leave it as it is."""
        layout, clean = cls._of(first.head(_FEW_ROWS), schema, options, text)
        if clean and len(first) >= (_FEW_ROWS if layout.times else 2):
            return layout, True
        if len(first) > _FEW_ROWS:
            layout = cls._of(first.head(cls.ROWS), schema, options, text)[0]
        return layout, len(first) >= cls.ROWS

    @classmethod
    def _of(cls, table: pd.DataFrame, schema: Schema, options: ReadOptions, text: bool) -> tuple["ChunkLayout", bool]:
        named = table.attrs["named"]
        numbers = {name: parse_numbers(table[name], options)[0] for name in table if is_numeric(table[name], options)}
        table = table.assign(**{name: numbers[name] for name in numbers if table[name].dtype.kind == "O"})
        times = time_columns(table, options, SOURCE)
        by_name = named and schema.named
        chosen = choose_channels(table, [name for name in table if name not in times], options, SOURCE, by_name)
        streams, units = (Stream(tuple(chosen.values()), np.empty((len(chosen), 1))),), table.attrs.get("units", {})
        stated = {channel: units[column] for column, channel in chosen.items() if column in units}
        outline = Recording(streams, source=SOURCE, named=by_name, stated_units=stated)
        column_of = {channel: column for column, channel in chosen.items()}
        columns, (scale, offset) = [column_of[name] for name in schema.match(outline)], schema.conversions(outline)
        usual = (np.array(schema.mean)[:, None] + np.outer(schema.spread, [-3, 3]) - offset[:, None]) / scale[:, None]
        sentinels = [sentinels_below(bounds) if text and options.missing is None else [] for bounds in usual]
        layout = cls(
            columns,
            scale,
            offset,
            options,
            sentinels,
            Clock(),
            options.rate or table.attrs.get("rate") or schema.rate,
            [],
        )
        if not times:
            return layout, True

        column = time_column(table, times)
        dates = date_format(column.dropna(), times[0], options, SOURCE, live=True) if column.notna().any() else None
        layout = replace(layout, times=times, dates=dates, numeric_time=column.dtype.kind in "iuf")
        readable = pd.notna(layout._instants(table))
        if not readable.any():
            raise InputError(f"{SOURCE}: {times[0]} holds {column.iloc[0]!r}, which is not a time")
        if schema.slow:  # the clock is that of the rows with a fast channel
            fast = [name for row, name in enumerate(columns) if row not in {each[0] for each in schema.slow}]
            ticks = table[fast].notna().any(axis=1).to_numpy()
            if (readable & ticks).sum() < 4:
                clock = read_clock(table[readable].head(1), times, options, SOURCE, live=True)[0]
                return replace(layout, clock=clock), False
            table, readable = table[ticks], readable[ticks]
        clock, _, seconds, rate = read_clock(table[readable], times, options, SOURCE, live=True)
        if seconds is None:
            return replace(layout, clock=clock, rate=rate, times=[]), False
        expected, steps = layout.rate, np.diff(seconds)
        if rate and expected and len(steps):
            # A few rows with jitter cannot fix a rate closely: it is another only if jitter cannot explain it.
            jitter = np.abs(steps * rate - np.round(steps * rate))
            rate = expected if same_rate(rate, expected, 4 * np.median(jitter) / len(steps) ** 0.5) else rate
        clean = len(seconds) == len(table) and rate == expected and bool((np.abs(steps * (rate or 1) - 1) < 0.01).all())
        return replace(layout, clock=clock, rate=rate), clean

    def read(self, table: pd.DataFrame, near: float | None) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """Values in the model's order and units, seconds on the clock, and which rows could not be read.

        A time of day is taken on the day that brings it closest to the second `near`.
        """
        names = list(table)
        found = {name: find_column(name, names) for name in (*self.columns, *self.times)}
        if absent := [name for name, column in found.items() if column is None]:
            raise InputError(f"{SOURCE} has no column {listed(absent)}; it has {listed(names)}")
        parsed = [parse_numbers(table[found[name]], self.options) for name in self.columns]
        values = np.array([numbers for numbers, _ in parsed], np.float64)
        unread = np.any([bad for _, bad in parsed], 0)
        mark_missing(values, self.columns, self.options, SOURCE, from_file=False)
        for channel, sentinels in zip(values, self.sentinels, strict=True):
            for sentinel in sentinels:
                channel[channel == sentinel] = np.nan
        values = values * self.scale[:, None] + self.offset[:, None]
        if not self.times:
            return values, None, unread

        instants = self._instants(pd.DataFrame({name: table[found[name]] for name in self.times}, copy=False))
        if self.dates is not None:
            seconds = self.clock.seconds_of(instants)
        elif self.numeric_time:
            seconds = instants * self.clock.unit
        else:
            timed = np.isfinite(instants)
            seconds = instants.copy()
            seconds[timed] = np.unwrap(
                np.concatenate([instants[timed][:1] if near is None else [near], instants[timed]]), period=SECONDS["d"]
            )[1:]
        return values, seconds, unread | ~np.isfinite(seconds)

    def _instants(self, table: pd.DataFrame) -> "np.ndarray | pd.DatetimeIndex":
        column = time_column(table, self.times)
        if self.dates is not None:
            return parse_dates(column, self.dates)
        return parse_numbers(column, ReadOptions())[0] if self.numeric_time else elapsed_seconds(column)
