"""The chunks of a live source, brought to a model's channels, units and clock."""

import io
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.clock import Clock
from patchloom.data.grid import open_gaps, own_gap, same_rate, skips_of
from patchloom.data.holding import Holder
from patchloom.data.lengths import describe_rate
from patchloom.data.readers.chunks import SOURCE, ChunkLayout
from patchloom.data.readers.options import ReadOptions
from patchloom.data.readers.tables import is_table, mark_missing, tidy
from patchloom.data.recording import Recording, real_array
from patchloom.data.reorder import Reorderer
from patchloom.data.resampling import Resampler
from patchloom.data.schema import Schema
from patchloom.data.units import name_key
from patchloom.errors import InputError
from patchloom.feedback import Tally, note
from patchloom.store.state import State, as_array, nested, part

Samples = tuple[np.ndarray, np.ndarray | None]  # (streams, channels, time), and their seconds if they carry any

_TROUBLES = {
    "malformed": "rows or lines could not be read, and were skipped",
    "late": "rows came too late or were repeated, and were dropped; if the source's clock was set back, start anew",
    "wild": "rows had a timestamp far ahead of those around them, and were dropped",
    "gaps": "gaps in time were masked",
    "infinite": "infinite values were treated as missing",
}


class Feed:
    """Gives the samples that `Schema.conform` gives for the whole recording, as soon as each is settled.

    `count` is the number of streams that run in step, and `text` says that the tables were read from text.
    """

    def __init__(self, schema: Schema, options: ReadOptions, longest_gap: int, count: int | None, text: bool) -> None:
        self.schema, self.options, self.longest_gap, self.count, self.text = schema, options, longest_gap, count, text
        self.tally = Tally(_TROUBLES)
        self.clock, self.rate = Clock(), schema.rate
        self.accepted = 0  # the source's samples that have been passed on
        self._first: pd.DataFrame | None = None  # the rows that the layout is learned from
        self._layout: ChunkLayout | None = None
        self._order: Reorderer | None = None
        self._resampler: Resampler | None = None
        self._holder = Holder(schema.cadences, count or 1, len(schema.channels)) if schema.slow else None
        self._made = 0  # ticks of the model's clock
        self._nothing: Samples = np.empty((count or 1, len(schema.channels), 0)), None
        self._set_rate(options.rate)

    @property
    def received(self) -> int:
        if self._layout is None and self._first is not None:
            return self.accepted + len(self._first)
        return self.accepted + (0 if self._order is None else len(self._order.times))

    def push(self, chunk: Any) -> Samples:
        return self._with_slow(self._push(chunk), wait=True)

    def flush(self) -> Samples:
        """The samples that are still waiting for later ones."""
        return self._with_slow(self._flush(), wait=False)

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
            if self._order is not None or (self._first is not None and self._layout is None):
                raise InputError("this stream began with timed tables, so it cannot place an array; push a table")
            return self._resampled(self._finite(self._array(chunk)), None)
        if self.count is not None:
            raise InputError(f"{self.count} streams in step take arrays of shape (streams, channels, time)")
        if not len(chunk):
            return self._nothing
        table = tidy(chunk, SOURCE)
        if self.schema.slow and table.attrs["named"]:  # a chunk need not hold every sensor
            keys, spelled = (
                set(map(name_key, table)),
                self.schema.channels if self._layout is None else self._layout.columns,
            )
            if len(absent := [name for name in spelled if name_key(name) not in keys]) < len(spelled):
                table = table.assign(**dict.fromkeys(absent, np.nan))
        if self._layout is not None:
            return self._rows(table)
        first = table if self._first is None else pd.concat([self._first, table], ignore_index=True)
        first.attrs = table.attrs
        layout, settled = ChunkLayout.learn(first, self.schema, self.options, self.text)
        if layout.times and self.accepted:
            raise InputError("this stream began with arrays, so it cannot place timed rows; leave out the time column")
        self._first, self.clock, self.rate = first, layout.clock, self.schema.rate or layout.rate
        return self._start(layout) if settled else self._nothing

    def _flush(self) -> Samples:
        parts = []
        if self._layout is None and self._first is not None:
            parts.append(self._start(ChunkLayout.learn(self._first, self.schema, self.options, self.text)[0]))
        if self._order is not None:
            parts.append(self._in_order(np.empty(0), self._nothing[0][0], last=True))
        if self._resampler is not None and self.accepted:
            parts.append(
                self._resampler.push(self._nothing[0], None if self._order is None else np.empty(0), last=True)
            )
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
            raise InputError(
                f"a chunk must have shape {axes} = ({', '.join(map(str, expected))}, n), got {values.shape}"
            )
        if self.options.missing is not None:
            mark_missing(values := values.copy(), self.schema.channels, self.options, SOURCE, from_file=False)
        return values[None] if self.count is None else values

    def _as_table(self, chunk: dict[str, Any] | Recording) -> pd.DataFrame:
        if isinstance(chunk, dict):
            if not all(isinstance(entry, tuple) for entry in chunk.values()):  # columns, or the cells of one row
                return pd.DataFrame(chunk, index=None if any(map(np.ndim, chunk.values())) else [0])
            chunk = Recording.from_arrays(chunk, ordered=False)
        main = chunk.main
        apart = not all(len(own) == len(main) and np.all(own.times == main.times) for own in chunk.streams)
        if apart and (len(chunk.streams) - 1 > len(self.schema.slow) or main.times is None):
            raise InputError(
                "give each channel of a live chunk its times; only those that trained as slower may differ"
            )
        names = {
            name: f"{name} ({unit})"
            for name, unit in chunk.stated_units.items()
            if name_key(f"{name} ({unit})") == name_key(name)
        }
        parts = [pd.DataFrame(own.values.T, own.times, own.names, copy=False) for own in chunk.streams]
        table = (pd.concat(parts).sort_index(kind="stable") if apart else pd.concat(parts, axis=1)).rename(
            columns=names
        )
        if main.times is not None:
            seconds, table = table.index.to_numpy(), table.reset_index(drop=True)
            dated = chunk.clock.origin is not None
            return table.assign(time=chunk.clock.stamps(seconds)) if dated else table.assign(**{"time (s)": seconds})
        if main.rate and (rate := self.options.rate or self.schema.rate) and not same_rate(main.rate, rate):
            raise InputError(f"the chunk is at {describe_rate(main.rate)}; open the stream with rate={main.rate:g}")
        return table if chunk.named else table.set_axis(range(table.shape[1]), axis=1)

    def _set_rate(self, own: float | None) -> None:
        wanted = self.schema.rate
        self.rate, self._resampler = wanted or own, None
        if own and wanted and not same_rate(own, wanted):
            note(f"{SOURCE}: resampled from {describe_rate(own)} to {describe_rate(wanted)}")
            self._resampler = Resampler(own, wanted, self.schema.causal)

    def _adopt(self, layout: ChunkLayout) -> None:
        self._layout, self.clock = layout, layout.clock
        if layout.times or layout.rate != (self.options.rate or self.schema.rate):
            self._set_rate(layout.rate)
        if layout.times:
            self._order = Reorderer(layout.rate or 1.0, len(layout.columns), self.tally)

    def _start(self, layout: ChunkLayout) -> Samples:
        assert self._first is not None
        self._adopt(layout)
        first, self._first = self._first, self._first.head(ChunkLayout.ROWS).copy()
        return self._rows(first)

    def _rows(self, table: pd.DataFrame) -> Samples:
        assert self._layout is not None
        values, seconds, unread = self._layout.read(table, None if self._order is None else self._order.last)
        if unread.any():
            self.tally.add("malformed", int(unread.sum()))
            values, seconds = values[:, ~unread], None if seconds is None else seconds[~unread]
        values = self._finite(values)
        if self._holder is not None and seconds is not None:
            ticks = ~self._holder.note(values[None], seconds)
            values, seconds = values[:, ticks], seconds[ticks]
        return self._resampled(values[None], None) if seconds is None else self._in_order(seconds, values)

    def _finite(self, values: np.ndarray) -> np.ndarray:
        if not (infinite := np.isinf(values)).any():
            return values
        self.tally.add("infinite", int(infinite.sum()))
        return np.where(infinite, np.nan, values)

    def _in_order(self, seconds: np.ndarray, values: np.ndarray, last: bool = False) -> Samples:
        assert self._order is not None
        before, rate = self._order.last, self._order.rate
        seconds, values = self._order.push(seconds, values, last)
        if not len(seconds):
            return self._nothing
        if before is not None:  # the last row sent stands in front, as a gap may follow it
            seconds, values = np.concatenate([[before], seconds]), np.concatenate([values[:, :1], values], 1)
        skips = skips_of(np.diff(seconds) * rate)
        self.tally.add("gaps", int((skips > 1).sum()))
        values, seconds = open_gaps(values, seconds, skips, rate, own_gap(self.longest_gap, rate, self.rate or rate))
        return self._resampled(values[None, :, before is not None :], seconds[before is not None :])

    def _resampled(self, values: np.ndarray, seconds: np.ndarray | None) -> Samples:
        if self._holder is not None and seconds is None:
            own = self._resampler.rate if self._resampler else self.rate or 1
            self._holder.note(values, (self.accepted + np.arange(values.shape[-1])) / own)
        self.accepted += values.shape[-1]
        if self._resampler is None or not values.shape[-1]:
            return values, seconds
        return self._resampler.push(values, seconds)

    def _stages(self) -> list[tuple[str, Reorderer | Resampler | Holder | None]]:
        return [("order", self._order), ("resampler", self._resampler), ("holder", self._holder)]

    def state(self) -> State:
        state = {
            "accepted": np.array([self.accepted, self._made]),
            "tally": np.array([self.tally[kind] for kind in _TROUBLES]),
        }
        if self._first is not None:  # the layout is not stored, but learned again from these rows
            first = self._first.astype(
                dict.fromkeys([name for name, kind in self._first.dtypes.items() if kind.kind == "O"], "str")
            )
            state |= {"first": as_array(first.to_parquet()), "settled": np.array(self._layout is not None)}
        for name, stage in self._stages():
            state |= {} if stage is None else nested(name, stage.state())
        return state

    def restore(self, state: State) -> None:
        if "first" in state:
            self._first = pd.read_parquet(io.BytesIO(state["first"].tobytes()))
            layout = ChunkLayout.learn(self._first, self.schema, self.options, self.text)[0]
            self.clock, self.rate = layout.clock, self.schema.rate or layout.rate
            if state["settled"]:
                self._adopt(layout)
        self.accepted, self._made = state["accepted"].tolist()
        self.tally.update(dict(zip(_TROUBLES, state["tally"].tolist(), strict=True)))
        for name, stage in self._stages():
            if stage is not None:
                stage.restore(part(name, state))
