"""Running a model along evenly spaced samples, with a row for each step. Batch calls and live streams share it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.internals import create_dataframe_from_blocks

from patchloom.data.clock import Clock
from patchloom.data.grid import Signal, Timeline
from patchloom.data.watch import SensorWatch
from patchloom.runtime.bursts import whole_bursts
from patchloom.runtime.memory import Memory
from patchloom.store.state import State, nested, part

Columns = dict[str, Any]  # NumPy or pandas arrays of one length


@dataclass(frozen=True)
class ScanPlan:
    """How a model answers along a signal.

    `answer` takes the (streams, channels, span + (n - 1) · hop) samples of n steps, and n. It gives its columns with
    the rows of each stream together.
    """

    answer: Callable[[np.ndarray, int, Memory], Columns]
    span: int  # the samples that a step reads
    hop: int
    covers: int  # the samples from a row's start to its end
    longest_gap: int  # no step can see across this many missing samples
    batch: int  # steps of one stream to answer at once
    causal: bool = False
    ahead: int = 0  # the rows that a forecaster gives at each step
    joins: bool = True  # streams that are apart may be answered in one call
    bursts: bool = False  # each step is one burst of samples, after a pause
    least: int | None = None  # the samples before the first step, if fewer than `span`: the rest are masked
    watch: SensorWatch | None = None  # for a model whose rows do not say when a sensor has stopped
    # The function that answers for a single window, and the samples that it needs. It gives a stream's last row.
    whole_window: tuple[Callable[[np.ndarray, int, Memory], Columns], int] | None = None


class Due(NamedTuple):
    """Samples that a scanner has been given, and the steps that they complete."""

    values: np.ndarray  # with the earlier ones that those steps need
    timeline: Timeline
    ends: np.ndarray  # of the steps, as columns of the values


class Scanner:
    def __init__(self, plan: ScanPlan, streams: int | None = None) -> None:
        self.plan, self.streams = plan, streams
        self.memory = Memory()
        self.seen, self.next_end = 0, plan.least or plan.span  # in samples since the start
        self.answered = 0  # the sample that the last row ended on
        self.recent: np.ndarray | None = None  # the samples that coming steps need
        self.times: np.ndarray | None = None
        self._blank: dict[tuple[Any, ...], pd.DataFrame] = {}

    def whole(self, signal: Signal) -> pd.DataFrame:
        rows = self.add(signal.values[None], signal.times, signal.recording.clock, signal.rate)
        return self.finish(rows, signal.recording.clock, signal.rate)

    def add(self, values: np.ndarray, times: np.ndarray | None, clock: Clock, rate: float | None) -> pd.DataFrame:
        """The rows that (streams, channels, time) samples complete."""
        return self.rows(self.due(values, times, clock, rate))

    def due(self, values: np.ndarray, times: np.ndarray | None, clock: Clock, rate: float | None) -> Due:
        """Take in samples. `rows` must then be called, before any more."""
        if self.plan.bursts and values.shape[-1]:
            values, times = whole_bursts(values, times, rate, self.plan.hop, self.memory.arrays)
        return self._due(values, times, clock, rate)

    def _due(self, values: np.ndarray, times: np.ndarray | None, clock: Clock, rate: float | None) -> Due:
        plan, count = self.plan, values.shape[-1]
        if not count:
            return Due(values, Timeline(clock, rate), np.empty(0, int))
        if self.recent is not None and self.recent.shape[-1]:
            values = np.concatenate([self.recent, values], -1)
            times = None if times is None or self.times is None else np.concatenate([self.times, times])
        seen = self.seen = self.seen + count
        first = seen - values.shape[-1]
        ends = np.arange(self.next_end - first, seen - first + 1, plan.hop)
        self.next_end += len(ends) * plan.hop
        self.answered = self.next_end - plan.hop if len(ends) else self.answered
        window = plan.whole_window[1] if plan.whole_window else 0
        oldest = min(self.next_end - max(plan.span, plan.covers), seen - window)
        needed = slice(max(0, oldest - first), None)
        self.recent, self.times = values[..., needed].copy(), None if times is None else times[needed].copy()
        return Due(values, Timeline(clock, rate, times, first), ends)

    def rows(self, due: Due, answered: Columns | None = None) -> pd.DataFrame:
        """`answered` are the plan's columns for these steps, if they were computed with those of other streams."""
        values, timeline, ends = due
        if not len(ends):
            return self._no_rows(values, timeline.clock, timeline.rate)
        if answered is not None:
            return self._table([answered], [ends], values, timeline)
        size, answers = max(1, self.plan.batch // len(values)), []
        pieces = [ends[index : index + size] for index in range(0, len(ends), size)]
        for piece in pieces:
            self.memory.ends = timeline, piece
            answers.append(self.plan.answer(self.read_by(values, piece), len(piece), self.memory))
        return self._table(answers, pieces, values, timeline)

    def read_by(self, values: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return _padded(values[..., : ends[-1]], (len(ends) - 1) * self.plan.hop + self.plan.span)

    def finish(self, rows: pd.DataFrame, clock: Clock, rate: float | None) -> pd.DataFrame:
        """`rows`, and one that ends on the newest sample unless it was given. A short signal is padded in front."""
        plan, kept = self.plan, self.memory.arrays
        if plan.bursts and "burst" in kept:  # the newest may be a little short
            nothing = kept["burst"][..., :0], np.empty(0) if "burst times" in kept else None
            last = self.rows(self._due(*whole_bursts(*nothing, rate, plan.hop, kept, last=True), clock, rate))
            return (
                pd.concat([rows, last], ignore_index=True) if len(rows) and len(last) else last if len(last) else rows
            )
        if self.recent is None or self.answered == self.seen:
            return rows
        if plan.whole_window is None and (plan.causal or self.answered):
            return rows
        (answer, length), held = plan.whole_window or (plan.answer, plan.span), self.recent.shape[-1]
        self.answered = self.seen
        timeline = Timeline(clock, rate, self.times, self.seen - held)
        last = self._table(
            [answer(_padded(self.recent, length), 1, Memory())], [np.array([held])], self.recent, timeline
        )
        return pd.concat([rows, last], ignore_index=True) if len(rows) else last

    def _table(
        self, answers: list[Columns], ends: list[np.ndarray], values: np.ndarray, timeline: Timeline
    ) -> pd.DataFrame:
        tables, streams = [], len(values)
        for columns, end in zip(answers, ends, strict=True):
            count, end = len(end), np.tile(end, streams) if streams > 1 else end
            if ahead := self.plan.ahead:
                last, later = np.repeat(end - 1, ahead), np.tile(np.arange(1, ahead + 1), len(end))
                when = {"origin": timeline.stamps(last), timeline.clock.name or "time": timeline.stamps(last, later)}
            else:
                when = timeline.bounds(values[0], np.maximum(end - self.plan.covers, 0), end)
            which = {} if self.streams is None else {"stream": np.repeat(np.arange(streams), count * (ahead or 1))}
            tables.append(_frame([*which.items(), *when.items(), *columns.items()]))
        if len(tables) == 1:
            return tables[0]
        table = pd.concat(tables, ignore_index=True)
        return table if self.streams is None else table.sort_values("stream", kind="stable", ignore_index=True)

    def _no_rows(self, values: np.ndarray, clock: Clock, rate: float | None) -> pd.DataFrame:
        """With the columns and types of real rows, so that results can be joined or tested as they come."""
        key = clock.name, clock.origin, rate is None
        if key not in self._blank:
            zeros, end = np.zeros((*values.shape[:2], self.plan.span)), [np.array([self.plan.span])]
            table = self._table([self.plan.answer(zeros, 1, Memory())], end, zeros, Timeline(clock, rate))
            self._blank = {key: table.iloc[:0]}
        return self._blank[key].copy(deep=False)

    def state(self) -> State:
        steps, cached = self.memory.remembered()
        state = {"place": np.array([self.seen, self.next_end, steps]), "recent": self.recent, "times": self.times}
        state["answered"] = np.array(self.answered)
        held = {name: array for name, array in state.items() if array is not None}
        return held | nested("cache", cached) | nested("memory", self.memory.arrays)

    def restore(self, state: State) -> None:
        self.seen, self.next_end, tokens = state["place"].tolist()
        self.answered = int(state["answered"])
        self.recent, self.times = state.get("recent"), state.get("times")
        self.memory = Memory(part("memory", state), tokens, part("cache", state))


def rows_together(waiting: Sequence[tuple[Scanner, Due]]) -> list[pd.DataFrame]:
    """The rows of several scanners. Those of one plan that have as many steps due are answered in one call."""
    alike: dict[object, list[int]] = {}
    for index, (scanner, due) in enumerate(waiting):
        if scanner.plan.joins and scanner.streams is None and len(due.ends):
            alike.setdefault((id(scanner.plan), len(due.ends), scanner.memory.form()), []).append(index)
    answered: dict[int, Columns] = {}
    for indices in alike.values():
        plan, count = waiting[indices[0]][0].plan, len(waiting[indices[0]][1].ends)
        most, rows = max(1, plan.batch // count), count * (plan.ahead or 1)
        for some in (indices[first : first + most] for first in range(0, len(indices), most)):
            if len(some) > 1:
                pairs = [waiting[index] for index in some]
                samples = np.concatenate([scanner.read_by(due.values, due.ends) for scanner, due in pairs])
                columns = plan.answer(samples, count, memory := Memory.joined([own.memory for own, _ in pairs]))
                memory.hand_back()
                for place, index in enumerate(some):
                    answered[index] = {name: each[place * rows : (place + 1) * rows] for name, each in columns.items()}
    return [scanner.rows(due, answered.get(index)) for index, (scanner, due) in enumerate(waiting)]


def _padded(values: np.ndarray, length: int) -> np.ndarray:
    """The last `length` of (streams, channels, time) samples, with NaN before the first."""
    if (lacking := length - values.shape[-1]) <= 0:
        return values[..., -length:]
    return np.pad(values, ((0, 0), (0, 0), (lacking, 0)), constant_values=np.nan)


def _frame(columns: list[tuple[str, Any]]) -> pd.DataFrame:
    """`pd.DataFrame` spends as long on inspecting its columns as a live step does on the network."""
    names, arrays = zip(*columns, strict=True)
    header, groups = _header(names, tuple([getattr(array.dtype, "char", "") == "d" for array in arrays]))
    blocks = []
    for indices, places in groups:
        array = arrays[indices[0]]
        if isinstance(array, np.ndarray):
            array = np.array([arrays[index] for index in indices]) if indices[1:] else array[None]
        blocks.append((array.reshape(1, -1) if isinstance(array, pd.arrays.DatetimeArray) else array, places))
    return create_dataframe_from_blocks(blocks, pd.RangeIndex.from_range(range(len(arrays[0]))), header.view())


@cache
def _header(names: tuple[str, ...], floats: tuple[bool, ...]) -> tuple[pd.Index, list[tuple[list[int], np.ndarray]]]:
    """The columns of each block. Plain floats share one."""
    groups: dict[int, list[int]] = {}
    for place, is_float in enumerate(floats):
        groups.setdefault(-1 if is_float else place, []).append(place)
    return pd.Index(names), [(places, np.array(places)) for places in groups.values()]


def moving_count(flags: np.ndarray, span: int) -> np.ndarray:
    """How many are set in each run of `span` on the last axis."""
    totals = np.concatenate([np.zeros_like(flags[..., :1]), flags], -1).cumsum(-1)
    return totals[..., span:] - totals[..., :-span]
