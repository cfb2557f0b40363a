"""Parse the tables of a live source. Its first rows are read as a file is, and later rows the same way."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from patchloom.data.clock import Clock
from patchloom.data.grid import is_irregular, same_rate
from patchloom.data.labels import label_key
from patchloom.data.recording import Recording, Track
from patchloom.data.resampling import Samples
from patchloom.data.schema import Schema
from patchloom.data.units import name_key, required_conversion
from patchloom.errors import InputError, listed
from patchloom.feedback import Tally, collected_notes
from patchloom.reading.devices import follow_each_other
from patchloom.reading.numbers import mark_missing, sentinels_below
from patchloom.reading.options import ReadOptions, find_column
from patchloom.reading.roles import assign_roles
from patchloom.reading.table import Table
from patchloom.reading.tables import several_devices
from patchloom.reading.timing.clocks import known_rate, read_clock, refined
from patchloom.reading.timing.ordering import LEAST_RUN, Ticking
from patchloom.reading.wide import channel_names, readings_in

SOURCE = "the stream"
_FIRST_ROWS = 64  # enough to learn the columns and the clock, unless the timestamps are very coarse
_FEW_ROWS = 8  # enough if the clock is steady at the expected rate
_MOST_ROWS = 2**18


class _Columns(NamedTuple):
    """Where one header has the model's channels, and in which units."""

    names: list[str | None]
    units: list[str | None]
    scale: np.ndarray
    offset: np.ndarray
    renamed: dict[str, str]  # time and device columns that this header spells differently


class ChunkParser:
    """Reads chunks as the `first` was. With `text`, sentinels and dropped columns are taken as missing values."""

    def __init__(self, first: Table, schema: Schema, options: ReadOptions, text: bool) -> None:
        self.first, self.schema, self.options, self.text = first, schema, options, text
        roles = self.roles = assign_roles(first, options, live=True)
        if roles.variable:
            raise InputError(f"{first.source} has a row for each {roles.variable}; send one for each instant")
        if roles.tags or not follow_each_other(roles.table.cells, roles.devices, roles.instants):
            raise several_devices(first, [*roles.tags, *roles.devices][0])
        chosen = channel_names(first, roles, options)
        tracks = (Track(tuple(chosen.values()), np.empty((len(chosen), 1))),)
        outline = Recording(tracks, source=first.source, named=first.named or isinstance(options.channels, dict))
        column_of = {channel: column for column, channel in chosen.items()}
        self.columns = [column_of[name] for name in schema.match(outline)]
        keys = [name for name, fate in roles.fates.items() if fate.role == "key" and not options.excludes(name)]
        self.devices, self._recent = keys, pd.DataFrame()  # the last rows' ids, indexed by their seconds
        self._cell_units = [readings_in(first.cells, name, roles, options).in_one_unit()[1] for name in self.columns]
        self._headers: dict[object, _Columns] = {}
        found = self._columns_of(first)
        usual = np.array(schema.mean)[:, None] + np.outer(schema.std, [-3, 3])
        usual = (usual - found.offset[:, None]) / found.scale[:, None]
        self._sentinels = [sentinels_below(bounds) if text and options.missing is None else [] for bounds in usual]

        self.times, self.clock, self.rate = roles.times, Clock(), known_rate(first, options)
        self.tick: float | None = None  # the resolution of timestamps that are coarser than the rows
        self.irregular = False
        self.lead = 0.0  # seconds by which coarse dates are ahead of the finer clock beside them
        if self.times is not None:
            self._readable = np.flatnonzero(pd.notna(roles.instants))
            if not len(self._readable):
                cell = roles.table.cells[self.times.name].iloc[0]
                raise InputError(f"{first.source}: {self.times.name} holds {cell!r}, which is not a time")
            self.clock = self.times.clock(roles.instants[self._readable])

    @classmethod
    def learn(
        cls, first: Table, schema: Schema, options: ReadOptions, text: bool, rows: int | None, last: bool = False
    ) -> tuple["ChunkParser", bool]:
        """A parser for a source that begins with `first`, and whether it is final. `last` says that no more will come.

        It learns from `rows` rows of a large file. With None the source is live, and as few as possible are used.
        """
        live, rows = rows is None, max(rows or 0, _FIRST_ROWS)
        parser = cls(first.rows(slice(_FEW_ROWS if live else rows)), schema, options, text)
        if parser.times is None and len(first) >= 2:
            return parser, True
        if live and len(first) >= _FEW_ROWS and parser._is_steady():
            parser._learn_clock()
            return parser, True
        if len(first) > len(parser.first):
            parser = cls(first.rows(slice(rows)), schema, options, text)
        if len(first) < _FIRST_ROWS and not last:
            return parser, False
        times = parser.times
        if times is not None and times.columns.finer is None and len(pd.unique(parser.roles.instants)) < 4:
            instants = np.asarray(times.instants(first.cells))
            ticks = np.flatnonzero(instants[1:] != instants[:-1])  # the rate shows only in whole ticks
            if len(ticks) < 3 and len(first) < _MOST_ROWS and not last:
                return parser, False
            parser = cls(first.rows(slice(ticks[2] + 2 if len(ticks) > 2 else None)), schema, options, text)
        if parser.times is not None:
            parser._learn_clock()
        return parser, True

    @property
    def ticking(self) -> Ticking:
        return Ticking(self.clock, self.times is not None and self.times.daily, self.rate)

    def _fast_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The first rows that have a time and a channel at the model's own rate, and their values."""
        values, slow = self._values(self.roles.table)[0], [cadence.channel for cadence in self.schema.slow]
        rows = self._readable
        rows = rows[~np.isnan(np.delete(values, slow, 0)[:, rows]).all(0)] if slow else rows
        return rows, values[:, rows]

    def _is_steady(self) -> bool:
        rows = self._fast_rows()[0]
        if not self.rate or len(self._readable) < len(self.first) or len(rows) < 4:
            return False
        instants = self.roles.instants[rows]
        seconds = instants if self.clock.origin is None else self.clock.seconds_of(instants)
        return bool((np.abs(np.diff(seconds) * self.rate - 1) < 0.01).all())

    def _learn_clock(self) -> None:
        assert self.times is not None
        rows, values = self._fast_rows()
        if not len(rows):
            return
        table, instants = self.roles.table.rows(rows), self.roles.instants[rows]
        if len(rows) > _FEW_ROWS and np.mean(instants[1:] < instants[:-1]) > 0.9:
            raise InputError(f"{table.source} has its newest row first, so it cannot be followed; sort it by time")
        with collected_notes():  # a stream counts and reports its own disorder
            clock, order, rate = read_clock(table, self.times, instants, values, self.options)
        expected, intervals = self.rate, np.diff(order.seconds)
        self.irregular = is_irregular(order.seconds, rate)
        if rate and expected and len(intervals):
            # A few jittery rows give only a rough rate, so the expected one stands if jitter explains the difference.
            jitter = np.abs(intervals * rate - np.round(intervals * rate))
            rate = expected if same_rate(rate, expected, 4 * np.median(jitter) / len(intervals) ** 0.5) else rate
        self.clock, self.rate, self.tick = replace(clock, setbacks=()), rate, order.tick
        opening = self.schema.opening
        if opening and clock.origin is not None and same_rate(rate or 0, 1 / opening.step):
            self.clock = Clock(clock.name, clock.origin, calendar=opening, calendar_step=opening.step)

    def _columns_of(self, table: Table) -> _Columns:
        """Find the model's channels by name, so that a new header may reorder them."""
        names = table.names
        if (key := (*names, *table.stated.units.items())) in self._headers:
            return self._headers[key]
        alike = {name_key(name): name for name in names}
        found = [find_column(name, names) or alike.get(name_key(name)) for name in self.columns]
        times = [] if self.roles.times is None else self.roles.times.columns.used
        absent = [name for name, column in zip(self.columns, found, strict=True) if column is None]
        if (self.text or self.schema.slow) and any(found):  # a chunk need not hold every sensor
            absent = []
        if absent := absent + [name for name in times if find_column(name, names) is None]:
            raise InputError(f"{table.source} has no column {listed(absent)}; it has {listed(names)}")
        if any(table.unit(str(find_column(name, names))) not in (None, self.first.unit(name)) for name in times):
            raise InputError(f"{table.source} changed the unit of {listed(times)}; start it anew")
        units = [(name and table.unit(name)) or unit for name, unit in zip(found, self._cell_units, strict=True)]
        triples = zip(self.columns, units, self.schema.units, strict=True)
        factors = [required_conversion(f"{name} of {table.source}", given, wanted) for name, given, wanted in triples]
        scale, offset = np.transpose(factors)
        needed = [*times, *self.devices]
        renamed = {column: name for name in needed if (column := find_column(name, names)) and column != name}
        self._headers = {key: _Columns(found, units, scale, offset, renamed)}
        return self._headers[key]

    def _values(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """The (channels, time) values in the model's units, and a mask of the cells that held no number."""
        found = self._columns_of(table)
        values, unread = np.full((len(found.names), len(table)), np.nan), np.zeros((len(found.names), len(table)), bool)
        for row, (name, unit) in enumerate(zip(found.names, found.units, strict=True)):
            if name is not None:
                numbers = readings_in(table.cells, name, self.roles, self.options).in_one_unit(unit)[0]
                values[row], unread[row] = numbers.values, numbers.unread is not None and numbers.unread
        mark_missing(values, self.columns, self.options, table.source, from_file=False)
        for channel, sentinels in zip(values, self._sentinels, strict=True):
            for sentinel in sentinels:
                channel[channel == sentinel] = np.nan
        return values * found.scale[:, None] + found.offset[:, None], unread

    def read(self, table: Table, tally: Tally) -> Samples:
        """The (channels, time) values in the model's order and units, and their seconds as written."""
        (values, unread), renamed = self._values(table), self._columns_of(table).renamed
        cells = table.cells.rename(columns=renamed) if renamed else table.cells
        seconds, usable = None, ~unread.all(0) if len(values) > 1 else np.ones(len(table), bool)
        if self.times is not None:
            instants = self.times.instants(cells)
            seconds = instants if self.clock.origin is None else self.clock.seconds_of(instants)
            finer = self.times.finer(cells)
            usable = np.isfinite(seconds if finer is None else seconds + finer)
            seconds = seconds[usable]
            if finer is not None and len(seconds):
                seconds, self.lead = refined(seconds, finer[usable], self.lead)
        if self.devices:
            self._check_one_device(replace(table, cells=cells[usable]), seconds)
        skipped = sum(skip.rows for skip in table.account.skipped if not skip.expected)
        tally.add("malformed", int((~usable).sum()) + skipped)
        tally.add("unread", int(unread[:, usable].sum()))
        return values[:, usable], seconds

    def _check_one_device(self, table: Table, seconds: np.ndarray | None) -> None:
        """A device may take over from another, but two must not send side by side."""
        names = [name for name in self.devices if name in table.names]
        ids = table.cells[names].set_axis(np.zeros(len(table)) if seconds is None else seconds).dropna().map(label_key)
        ids = pd.concat([self._recent.reindex(columns=names), ids]) if len(self._recent) else ids
        changes = np.flatnonzero((ids.to_numpy()[1:] != ids.to_numpy()[:-1]).any(1))
        times = ids.index.to_numpy()
        if len(changes) and ((np.diff(changes) < LEAST_RUN).any() or (times[changes + 1] <= times[changes]).any()):
            raise several_devices(replace(table, cells=ids), max(names, key=lambda name: ids[name].nunique()))
        self._recent = ids.iloc[-LEAST_RUN:]
