"""A model on an endless stream."""

import os
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from patchloom.data.grid import Timeline
from patchloom.data.resampling import Samples
from patchloom.data.units import name_key
from patchloom.data.watch import STATES, SensorWatch
from patchloom.errors import InputError
from patchloom.feedback import Tally, note
from patchloom.reading.table import Table
from patchloom.runtime.scanning import Due, Scanner, rows_together
from patchloom.store.migrations import STATE_FORMAT, upgraded_stream
from patchloom.store.state import State, nested, part, write_state
from patchloom.streaming.feed import Feed

_CHECKED_SAMPLES = 64  # this many first samples are compared with the training data
_MOST_EVENTS = 1000  # older events are dropped if nobody takes them


class LiveStream:
    """Takes chunks of any size, and gives the rows that the batch call gives. Make one with `model.stream()`.

    `watch` is for a model whose own rows do not say when a sensor has stopped.
    """

    def __init__(self, feed: Feed, scanner: Scanner, identity: np.ndarray, watch: SensorWatch | None) -> None:
        self._feed, self._scanner, self._identity, self._watch = feed, scanner, identity, watch
        self._memory: State = {}
        self._events: list[dict[str, Any]] = []
        self.channels = feed.schema.channels

    @property
    def counts(self) -> Tally:
        """The trouble met so far: malformed, late and wild rows, gaps, cells with no number, and setbacks."""
        return self._feed.tally

    @property
    def received(self) -> int:
        """How many usable samples have come."""
        return self._feed.received

    @property
    def is_timed(self) -> bool:
        """Whether its rows carry their times."""
        return self._feed.is_timed

    def push(self, chunk: Any) -> pd.DataFrame:
        """The rows that a (channels, time) array, a table or `{name: (values, times)}` completes: often none."""
        return self._rows(self._feed.push(chunk))

    def flush(self) -> pd.DataFrame:
        """At the end of a stream: the rows that were waiting for late samples, and one that ends on the newest."""
        rows = self._rows(self._feed.flush())
        return self._scanner.finish(rows, self._feed.clock, self._feed.rate)

    def events(self) -> list[dict[str, Any]]:
        """Since the last call, each time that a sensor became "dead" or "stuck", or was "working" again."""
        events, self._events = self._events, []
        return events

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state atomically. `model.stream(state=path)` goes on from it."""
        write_state(path, self.state())

    def state(self) -> State:
        parts = nested("feed", self._feed.state()) | nested("steps", self._scanner.state())
        copies = {name: array.copy() for name, array in (parts | nested("watch", self._memory)).items()}
        return {"model": self._identity, "format": np.array(STATE_FORMAT)} | copies

    def restore(self, state: State, source: object) -> None:
        if state.get("format", 0) > STATE_FORMAT:
            raise InputError(f"{source} was saved by a later version; upgrade patchloom")
        if not np.array_equal(state.get("model", ()), self._identity):
            raise InputError(
                f"{source} is the state of another model, or of other stream options; remove it to start anew"
            )
        state = {name: array.copy() for name, array in upgraded_stream(state).items()}
        self._feed.restore(part("feed", state))
        self._scanner.restore(part("steps", state))
        self._memory = part("watch", state)

    def check(self, tables: Sequence[Table]) -> None:
        """Raise the error that pushing these would, or one if they hold no reading, and change nothing."""
        self._feed.check(tables)

    def is_named_in(self, names: Collection[str]) -> bool:
        """Whether any of these is the column of a channel."""
        return not set(map(name_key, names)).isdisjoint(map(name_key, self._feed.columns))

    def take(self, chunk: Any) -> "Taken":
        """The first half of `push`. `answer_together` is the second, and must follow before the next chunk."""
        return self._scanner, self._due(self._feed.push(chunk))

    def _rows(self, samples: Samples) -> pd.DataFrame:
        return self._scanner.rows(self._due(samples))

    def _due(self, samples: Samples) -> Due:
        values, times = samples
        if self._scanner.seen < _CHECKED_SAMPLES <= self._scanner.seen + values.shape[-1]:
            self._feed.schema.check_scale(values[0].T, only_units=self._watch is None)
        if self._watch is not None and values.shape[-1]:
            self._notice(self._watch.states(values, self._memory), values, times)
        return self._scanner.due(values, times, self._feed.clock, self._feed.rate)

    def _notice(self, states: np.ndarray | None, values: np.ndarray, times: np.ndarray | None) -> None:
        before = self._memory.setdefault("states", np.zeros((*values.shape[:2], 1), np.int64))
        if states is None and not before.any():
            return
        states = np.concatenate([before, np.zeros(values.shape, np.int64) if states is None else states], -1)
        self._memory["states"] = states[..., -1:]
        timeline = Timeline(self._feed.clock, self._feed.rate, times, self._scanner.seen)
        for column, stream, row in np.argwhere(np.diff(states).transpose(2, 0, 1))[-_MOST_EVENTS:]:
            state, channel = STATES[states[stream, row, column + 1]], self.channels[row]
            which = {} if self._scanner.streams is None else {"stream": int(stream)}
            time = timeline.stamps(np.array([column])).tolist()[0]
            self._events.append(which | {"event": state or "working", "channel": channel, "time": time})
            if state is not None:
                self.counts.add("stopped")
                if self.counts["stopped"] <= 10:
                    note(f"{channel} is {state} at {time}")
        del self._events[:-_MOST_EVENTS]


Taken: TypeAlias = tuple[Scanner, Due] | pd.DataFrame  # or the rows already


def answer_together(taken: Sequence[Taken]) -> list[pd.DataFrame]:
    """The rows of each stream. Those of one model that have as many steps due run as one batch."""
    rows = iter(rows_together([each for each in taken if isinstance(each, tuple)]))
    return [next(rows) if isinstance(each, tuple) else each for each in taken]
