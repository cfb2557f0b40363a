"""The chunks of a live source, brought to a model's channels, units and clock."""

import io
from collections.abc import Sequence
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.clock import Clock
from patchloom.data.grid import Gridder, first_tick, same_rate
from patchloom.data.holding import Holder
from patchloom.data.lengths import describe_rate
from patchloom.data.recording import Recording, real_array
from patchloom.data.resampling import Samples
from patchloom.data.schema import Schema
from patchloom.data.units import name_key
from patchloom.errors import InputError, listed
from patchloom.feedback import Tally, collected_notes, note
from patchloom.reading.numbers import mark_missing
from patchloom.reading.options import ReadOptions
from patchloom.reading.table import Stated, Table, as_table, is_table
from patchloom.store.state import State, as_array, nested, part
from patchloom.streaming.parsing import SOURCE, ChunkParser
from patchloom.streaming.reorder import Reorderer

TROUBLES = {
    "malformed": "rows or lines could not be read, and were skipped",
    "late": "rows came too late or were repeated, and were dropped",
    "wild": "rows had a timestamp far ahead of those around them, and were dropped",
    "gaps": "gaps in time were masked",
    "infinite": "infinite values were treated as missing",
    "unread": "cells held no number, and were treated as missing",
    "setbacks": "times the source's clock went back; the stream follows it",
    "stopped": "times a sensor gave no values, or stayed flat, for far longer than in training",
}


class Feed:
    """Prepares chunks for a model the way a file is prepared, and returns each sample once it can no longer change.

    Values are (streams, channels, time). `count` is the number of streams that run in step. `text` says that the
    tables were read from text. `first_rows` is how many rows of a large file its columns and clock are learned from.
    """

    def __init__(
        self,
        schema: Schema,
        options: ReadOptions,
        longest_gap: int,
        count: int | None,
        text: bool,
        first_rows: int | None = None,
    ) -> None:
        self.schema, self.options, self.longest_gap, self.count = schema, options, longest_gap, count
        self.text, self.first_rows = text, first_rows
        self.tally = Tally(TROUBLES)
        self._clock = Clock()
        self._first: Table | None = None  # the rows that the parser is learned from
        self._packed: tuple[Table, np.ndarray] | None = None
        self._parser: ChunkParser | None = None
        self._order: Reorderer | None = None
        self._holder = Holder(schema.slow, count or 1, len(schema.channels)) if schema.slow else None
        self._made = 0  # samples returned so far, on the model's clock
        self._nothing: Samples = np.empty((count or 1, len(schema.channels), 0)), None
        self._grid: Gridder
        self._set_rate(options.rate)

    @property
    def clock(self) -> Clock:
        return self._clock if self._order is None else self._order.clock

    @property
    def is_timed(self) -> bool:
        return self._order is not None or (self._parser is None and self._first is not None and len(self._first) > 1)

    @property
    def columns(self) -> list[str]:
        """What the source calls the channels, as far as that is known."""
        if self._parser is not None:
            return self._parser.columns
        return self.schema.channels if self._first is None else self._first.names

    @property
    def received(self) -> int:
        if self._parser is None and self._first is not None:
            return self._grid.count + len(self._first)
        return self._grid.count + (0 if self._order is None else len(self._order))

    def push(self, chunk: Any) -> Samples:
        return self._with_slow(self._push(chunk), wait=True)

    def flush(self) -> Samples:
        """The samples that are still waiting for later ones."""
        return self._with_slow(self._flush(), wait=False)

    def check(self, tables: Sequence[Table]) -> None:
        if self._parser is not None:
            parser = copy(self._parser)
        else:  # its columns are not settled, so a copy tries them
            trial = deepcopy(self, {id(self.schema): self.schema})
            with collected_notes():
                for table in tables:
                    trial.push(table)
                if trial._first is None:
                    return
                parser = trial._parser or trial._learn(trial._first)[0]
        for table in tables:
            with collected_notes():
                values = parser.read(table, trouble := Tally(TROUBLES))[0]
            if not values.shape[1] or (np.isnan(values).all() and trouble["unread"]):
                wanted = listed(parser.columns) + (
                    "" if parser.times is None else f" with a time in {parser.times.name}"
                )
                raise InputError(f"no row holds a reading; the stream takes {wanted}")

    def _with_slow(self, samples: Samples, wait: bool) -> Samples:
        if self._holder is None:
            return samples
        (values, times), timed = samples, self._order is not None
        ticks = (self._made + np.arange(values.shape[-1])) / (self.rate or 1) if times is None else times
        self._made += len(ticks)
        values, ticks = self._holder.fill(values, ticks, self.rate, wait and timed)
        return values, ticks if timed else None

    def _push(self, chunk: Any) -> Samples:
        if isinstance(chunk, dict | Recording):
            chunk = self._as_table(chunk)
        if isinstance(chunk, np.ndarray | list | tuple) or not is_table(chunk):
            if self._order is not None or (self._first is not None and self._parser is None):
                raise InputError("this stream began with timed tables, so it cannot place an array; push a table")
            return self._untimed(self._finite(self._array(chunk)))
        if self.count is not None:
            raise InputError(f"{self.count} streams in step take arrays of shape (streams, channels, time)")
        if not len(chunk):
            return self._nothing
        table = as_table(chunk, SOURCE)
        if self._parser is not None:
            return self._rows(table)
        if self.schema.slow and table.named:  # the first chunks need not hold every sensor
            keys = set(map(name_key, table.names))
            absent = [name for name in self.schema.channels if name_key(name) not in keys]
            if len(absent) < len(self.schema.channels):
                table = replace(table, cells=table.cells.assign(**dict.fromkeys(absent, np.nan)))
        if self._first is not None:
            table = replace(table, cells=pd.concat([self._first.cells, table.cells], ignore_index=True))
        parser, settled = self._learn(table)
        if parser.times and self._grid.count:
            raise InputError("this stream began with arrays, so it cannot place timed rows; leave out the time column")
        self._first, self._clock, self.rate = table, parser.clock, self.schema.rate or parser.rate
        return self._start(parser, table) if settled else self._nothing

    def _learn(self, first: Table, last: bool = False) -> tuple[ChunkParser, bool]:
        return ChunkParser.learn(first, self.schema, self.options, self.text, self.first_rows, last)

    def _flush(self) -> Samples:
        parts = []
        if self._parser is None and self._first is not None:
            parts.append(self._start(self._learn(self._first, last=True)[0], self._first))
        if self._order is not None:
            parts.append(self._timed(np.empty(0), self._nothing[0][0], last=True))
        else:
            parts.append(self._grid.push(*self._nothing, last=True))
        parts = [(values, times) for values, times in parts if values.shape[-1]]
        if not parts:
            return self._nothing
        values, times = zip(*parts, strict=True)
        return np.concatenate(values, -1), None if self._order is None else np.concatenate(times)

    def _array(self, chunk: Any) -> np.ndarray:
        values, channels = real_array(chunk, "the chunk"), len(self.schema.channels)
        if self.count is None and values.ndim < 2:  # the samples of one channel, or one instant of several
            values = values.reshape((1, -1) if channels == 1 else (-1, 1))
        expected = (channels,) if self.count is None else (self.count, channels)
        if values.shape[:-1] != expected:
            axes = "(channels, time)" if self.count is None else "(streams, channels, time)"
            sizes = ", ".join(map(str, expected))
            raise InputError(f"a chunk must have shape {axes} = ({sizes}, n), got {values.shape}")
        if self.options.missing is not None:
            mark_missing(values := values.copy(), self.schema.channels, self.options, SOURCE, from_file=False)
        return values[None] if self.count is None else values

    def _as_table(self, chunk: dict[str, Any] | Recording) -> pd.DataFrame:
        if isinstance(chunk, dict):
            if not all(isinstance(entry, tuple) for entry in chunk.values()):  # columns, or the cells of one row
                return pd.DataFrame(chunk, index=None if any(map(np.ndim, chunk.values())) else [0])
            chunk = Recording.from_arrays(chunk, ordered=False)
        main = chunk.main
        apart = not all(len(track) == len(main) and np.all(track.times == main.times) for track in chunk.tracks)
        if apart and (len(chunk.tracks) - 1 > len(self.schema.slow) or main.times is None):
            raise InputError(
                "give each channel of a live chunk its times; only those that trained as slower may differ"
            )
        names = {name: f"{name} ({unit})" for name, unit in chunk.stated_units.items()}
        names = {name: with_unit for name, with_unit in names.items() if name_key(with_unit) == name_key(name)}
        parts = [pd.DataFrame(track.values.T, track.times, track.names, copy=False) for track in chunk.tracks]
        table = pd.concat(parts).sort_index(kind="stable") if apart else pd.concat(parts, axis=1)
        table = table.rename(columns=names)
        if main.times is not None:
            seconds, table = table.index.to_numpy(), table.reset_index(drop=True)
            dated = chunk.clock.origin is not None
            return table.assign(time=chunk.clock.stamps(seconds)) if dated else table.assign(**{"time (s)": seconds})
        if main.rate and (rate := self.options.rate or self.schema.rate) and not same_rate(main.rate, rate):
            raise InputError(f"the chunk is at {describe_rate(main.rate)}; open the stream with rate={main.rate:g}")
        return table if chunk.named else table.set_axis(range(table.shape[1]), axis=1)

    def _set_rate(self, source_rate: float | None, irregular: bool = False) -> None:
        rate = self.rate = self.schema.rate or source_rate
        origin = first_tick(self._clock, rate) if self.schema.on_change and rate else None
        self._grid = Gridder(
            source_rate or rate or 1, rate or 1, self.longest_gap, self.schema.method, irregular, origin
        )
        if source_rate and rate and not same_rate(source_rate, rate) and not irregular and origin is None:
            note(f"{SOURCE}: resampled from {describe_rate(source_rate)} to {describe_rate(rate)}")

    def _adopt(self, parser: ChunkParser) -> None:
        self._parser, self._clock = parser, parser.clock
        self._first = replace(parser.first, cells=parser.first.cells.copy())
        if parser.times or parser.rate != (self.options.rate or self.schema.rate):
            self._set_rate(parser.rate, parser.irregular)
        if parser.times:
            self._order = Reorderer(parser.ticking, parser.tick, len(parser.columns), self.tally)

    def _start(self, parser: ChunkParser, first: Table) -> Samples:
        self._adopt(parser)
        return self._rows(first)

    def _rows(self, table: Table) -> Samples:
        assert self._parser is not None
        values, seconds = self._parser.read(table, self.tally)
        values = self._finite(values)
        return self._untimed(values[None]) if seconds is None else self._timed(seconds, values)

    def _finite(self, values: np.ndarray) -> np.ndarray:
        if not (infinite := np.isinf(values)).any():
            return values
        self.tally.add("infinite", int(infinite.sum()))
        return np.where(infinite, np.nan, values)

    def _timed(self, seconds: np.ndarray, values: np.ndarray, last: bool = False) -> Samples:
        assert self._order is not None
        if self._holder is not None:  # a row that holds only slow readings is not a sample of the fast clock
            alone = self._holder.are_slow_alone(values)
            slow, seconds, values = (values[None][..., alone], seconds[alone]), seconds[~alone], values[:, ~alone]
        seconds, values = self._order.push(seconds, values, last)
        if self._holder is not None:
            self._holder.note(slow[0], slow[1] + self._order.lead)
            self._holder.note(values[None], seconds)
        samples = self._grid.push(values[None], seconds, last)
        self.tally.add("gaps", len(self._grid.gaps))
        return samples

    def _untimed(self, values: np.ndarray) -> Samples:
        if self._holder is not None:
            self._holder.note(values, (self._grid.count + np.arange(values.shape[-1])) / self._grid.source_rate)
        return self._grid.push(values, None)

    def state(self) -> State:
        state = self._grid.state() | {
            "made": np.array(self._made),
            "tally": np.array([self.tally[kind] for kind in TROUBLES]),
            "lead": np.array(0.0 if self._parser is None else self._parser.lead),
        }
        if self._first is not None:  # the parser is not stored, but learned again from these rows
            if self._packed is None or self._packed[0] is not self._first:
                self._packed = self._first, packed(self._first)  # which takes longer than all the rest
            state |= {"first": self._packed[1], "settled": np.array(self._parser is not None)}
        for name, stage in ("order", self._order), ("holder", self._holder):
            state |= {} if stage is None else nested(name, stage.state())
        return state

    def restore(self, state: State) -> None:
        if "first" in state:
            self._first = unpacked(state["first"])
            parser = self._learn(self._first, last=bool(state["settled"]))[0]
            self._clock, self.rate, parser.lead = parser.clock, self.schema.rate or parser.rate, float(state["lead"])
            if state["settled"]:
                parser.times = parser.times if part("order", state) else None  # a stream that began untimed stays so
                self._adopt(parser)
        self._made = int(state["made"])
        self.tally.update(dict(zip(TROUBLES, state["tally"].tolist(), strict=False)))
        self._grid.restore(state)
        for name, stage in ("order", self._order), ("holder", self._holder):
            if stage is not None:
                stage.restore(part(name, state))


def packed(table: Table) -> np.ndarray:
    cells = table.cells.astype({name: "str" for name, kind in table.cells.dtypes.items() if kind.kind == "O"})
    stated = table.stated
    cells.attrs = {"named": table.named, "text": stated.text, "units": dict(stated.units), "rate": stated.rate}
    return as_array(cells.to_parquet())


def unpacked(content: np.ndarray) -> Table:
    cells = pd.read_parquet(io.BytesIO(content.tobytes()))
    about, cells.attrs = cells.attrs, {}
    stated = Stated(about.get("units", {}), about.get("rate"), text=about.get("text", False))
    return Table(cells, SOURCE, about["named"], stated=stated)
