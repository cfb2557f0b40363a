"""Running a model along evenly spaced samples, with a row for each step. Batch calls and live streams share it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pandas.api.internals import create_dataframe_from_blocks

from patchloom.data.clock import Clock
from patchloom.data.grid import Signal, Timeline
from patchloom.data.watch import SensorWatch
from patchloom.runtime.bursts import whole_bursts
from patchloom.store.state import State, nested, part

if TYPE_CHECKING:
    import torch

    from patchloom.nn.cache import Cache

Columns = dict[str, Any]  # NumPy or pandas arrays of one length


class Memory:
    """What a causal model carries from step to step."""

    def __init__(self) -> None:
        self.arrays: State = {}
        self.ends: tuple[Timeline, np.ndarray] | None = None  # of the steps that are being answered

    @cached_property
    def cache(self) -> "Cache":
        """Made on first use, since a compiled model runs without torch."""
        from patchloom.nn.cache import Cache

        return Cache()

    def with_past(self, name: str, new: np.ndarray, keep: int, axis: int = -1) -> np.ndarray:
        """`new` after the `keep` steps before it, which are zeros at the start."""
        axis %= new.ndim
        if name not in self.arrays:
            self.arrays[name] = np.zeros((*new.shape[:axis], keep, *new.shape[axis + 1 :]), new.dtype)
        both = np.concatenate([self.arrays[name], new], axis)
        self.arrays[name] = both[(slice(None),) * axis + (slice(new.shape[axis], None),)]
        return both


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
    device: "torch.device | str"
    causal: bool = False
    ahead: int = 0  # the rows that a forecaster gives at each step
    bursts: bool = False  # each step is one burst of samples, after a pause
    least: int | None = None  # the samples before the first step, if fewer than `span`: the rest are masked
    watch: SensorWatch | None = None  # for a model whose rows do not say when a sensor has stopped
    # The function that answers for a single window, and the samples that it needs. It gives a stream's last row.
    whole_window: tuple[Callable[[np.ndarray, int, Memory], Columns], int] | None = None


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
        if self.plan.bursts and values.shape[-1]:
            values, times = whole_bursts(values, times, rate, self.plan.hop, self.memory.arrays)
        return self._add(values, times, clock, rate)

    def _add(self, values: np.ndarray, times: np.ndarray | None, clock: Clock, rate: float | None) -> pd.DataFrame:
        plan, count = self.plan, values.shape[-1]
        if not count:
            return self._no_rows(values, clock, rate)
        if self.recent is not None and self.recent.shape[-1]:
            values = np.concatenate([self.recent, values], -1)
            times = None if times is None or self.times is None else np.concatenate([self.times, times])
        seen = self.seen + count
        first = seen - values.shape[-1]
        ends = np.arange(self.next_end - first, seen - first + 1, plan.hop)
        if len(ends):
            size = max(1, plan.batch // len(values))
            pieces = [ends[index : index + size] for index in range(0, len(ends), size)]
            timeline, answers = Timeline(clock, rate, times, first), []
            for piece in pieces:
                span, self.memory.ends = (
                    _padded(values[..., : piece[-1]], piece[-1] - piece[0] + plan.span),
                    (timeline, piece),
                )
                answers.append(plan.answer(span, len(piece), self.memory))
            rows = self._table(answers, pieces, values, timeline)
            self.answered = first + int(ends[-1])
        else:
            rows = self._no_rows(values, clock, rate)
        self.seen, self.next_end = seen, self.next_end + len(ends) * plan.hop
        window = plan.whole_window[1] if plan.whole_window else 0
        oldest = min(self.next_end - max(plan.span, plan.covers), seen - window)
        needed = slice(max(0, oldest - first), None)
        self.recent, self.times = values[..., needed].copy(), None if times is None else times[needed].copy()
        return rows

    def finish(self, rows: pd.DataFrame, clock: Clock, rate: float | None) -> pd.DataFrame:
        """`rows`, and one that ends on the newest sample unless it was given. A short signal is padded in front."""
        plan, kept = self.plan, self.memory.arrays
        if plan.bursts and "burst" in kept:  # the newest may be a little short
            nothing = kept["burst"][..., :0], np.empty(0) if "burst times" in kept else None
            last = self._add(*whole_bursts(*nothing, rate, plan.hop, kept, last=True), clock, rate)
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
        steps, cached = (self.memory.cache.steps, self.memory.cache.remembered()) if self.plan.causal else (0, {})
        state = {"place": np.array([self.seen, self.next_end, steps]), "recent": self.recent, "times": self.times}
        state["answered"] = np.array(self.answered)
        tensors = {name: tensor.cpu().numpy().copy() for name, tensor in cached.items()}
        held = {name: array for name, array in state.items() if array is not None}
        return held | nested("cache", tensors) | nested("memory", self.memory.arrays)

    def restore(self, state: State) -> None:
        self.seen, self.next_end, tokens = state["place"].tolist()
        self.answered = int(state["answered"])
        self.recent, self.times = state.get("recent"), state.get("times")
        self.memory.arrays = part("memory", state)
        if self.plan.causal:
            import torch

            from patchloom.nn.cache import Cache

            cached = part("cache", state).items()
            self.memory.cache = Cache(
                tokens, {name: torch.tensor(each, device=self.plan.device) for name, each in cached}
            )


def _padded(values: np.ndarray, length: int) -> np.ndarray:
    """The last `length` of (streams, channels, time) samples, with NaN before the first."""
    if (lacking := length - values.shape[-1]) <= 0:
        return values[..., -length:]
    return np.pad(values, ((0, 0), (0, 0), (lacking, 0)), constant_values=np.nan)


def _frame(columns: list[tuple[str, Any]]) -> pd.DataFrame:
    """`pd.DataFrame` spends as long on inspecting its columns as a live step does on the network."""
    names, arrays = zip(*columns, strict=True)
    header, places = _header(names)
    blocks = [
        (array.reshape(1, -1) if isinstance(array, np.ndarray | pd.arrays.DatetimeArray) else array, place)
        for array, place in zip(arrays, places, strict=True)
    ]
    return create_dataframe_from_blocks(blocks, pd.RangeIndex(len(arrays[0])), header.view())


@cache
def _header(names: tuple[str, ...]) -> tuple[pd.Index, list[np.ndarray]]:
    return pd.Index(names), [np.array([place]) for place in range(len(names))]


def moving_count(flags: np.ndarray, span: int) -> np.ndarray:
    """How many are set in each run of `span` on the last axis."""
    totals = np.concatenate([np.zeros_like(flags[..., :1]), flags], -1).cumsum(-1)
    return totals[..., span:] - totals[..., :-span]
