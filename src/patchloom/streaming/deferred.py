"""A stream for a model that has seen no data, and so learns its channels and its rate from the first rows."""

import os
from collections.abc import Callable, Collection, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.recording import Recording, real_array
from patchloom.errors import InputError
from patchloom.feedback import Tally
from patchloom.reading.table import Table, as_table, is_table
from patchloom.store.state import State, nested, part, write_state
from patchloom.streaming.feed import TROUBLES, packed, unpacked
from patchloom.streaming.live import LiveStream, Taken
from patchloom.streaming.parsing import SOURCE


class DeferredStream:
    """Holds chunks back until `rows` have come. It is then the `LiveStream` that `open_for` makes for those rows."""

    def __init__(self, open_for: Callable[[Any], LiveStream], rows: int, count: int | None) -> None:
        self._open_for, self._rows, self._count = open_for, rows, count
        self._first: Any = None  # a table, or an array with time last
        self._live: LiveStream | None = None
        self._counts = Tally(TROUBLES)
        self.channels: list[str] = []

    @property
    def counts(self) -> Tally:
        return self._counts if self._live is None else self._live.counts

    @property
    def received(self) -> int:
        if self._live is not None:
            return self._live.received
        return 0 if self._first is None else len(self._first) if is_table(self._first) else self._first.shape[-1]

    @property
    def is_timed(self) -> bool:
        return self._live is not None and self._live.is_timed

    def push(self, chunk: Any) -> pd.DataFrame:
        if self._live is not None:
            return self._live.push(chunk)
        if isinstance(chunk, dict):
            timed = all(isinstance(entry, tuple) for entry in chunk.values())
            index = None if timed or any(map(np.ndim, chunk.values())) else [0]
            chunk = Recording.from_arrays(chunk) if timed else pd.DataFrame(chunk, index)
        chunk = chunk.to_pandas() if isinstance(chunk, Recording) else chunk
        if not len(chunk):
            return pd.DataFrame()
        new = as_table(chunk, SOURCE) if is_table(chunk) else np.atleast_2d(real_array(chunk, "the chunk")).copy()
        before = self._first
        if isinstance(new, Table) and isinstance(before, Table):
            new = replace(new, cells=pd.concat([before.cells, new.cells], ignore_index=True))
        elif before is not None:
            if isinstance(new, Table) or is_table(before) or new.shape[:-1] != before.shape[:-1]:
                raise InputError(
                    "the first chunks must all be tables, or arrays of (channels, time) with equal channels"
                )
            new = np.concatenate([before, new], -1)
        self._first = new
        return self._start() if self.received >= self._rows else pd.DataFrame()

    def take(self, chunk: Any) -> Taken:
        return self.push(chunk) if self._live is None else self._live.take(chunk)

    def is_named_in(self, names: Collection[str]) -> bool:
        return self._live.is_named_in(names) if self._live else not set(names).isdisjoint(self._first.names)

    def check(self, tables: Sequence[Table]) -> None:
        if self._live is not None:
            self._live.check(tables)
        elif tables:
            trial = copy(self)
            trial.channels = []
            for table in tables:
                trial.push(table)
            if trial._live is None and not {"f", "i"} & set(trial._first.kinds.values()):
                raise InputError(f"{SOURCE} holds no numbers")

    def _open(self) -> LiveStream:
        first = self._first
        self._first = first.rows(slice(self._rows)) if is_table(first) else first[..., : self._rows].copy()
        live = self._open_for(self._first if self._count is None or is_table(first) else self._first[0])
        live.counts.update(self._counts)
        self.channels[:] = live.channels  # in place, since a reader of lines keeps the list
        return live

    def _start(self) -> pd.DataFrame:
        waiting = self._first
        self._live = self._open()
        return self._live.push(waiting)

    def flush(self) -> pd.DataFrame:
        if self._live is None and self.received < 2:
            return pd.DataFrame()
        parts = [self._start()] if self._live is None else []
        assert self._live is not None
        parts.append(self._live.flush())
        return pd.concat([rows for rows in parts if len(rows)] or parts[-1:], ignore_index=True)

    def events(self) -> list[dict[str, Any]]:
        return [] if self._live is None else self._live.events()

    def save(self, path: str | os.PathLike[str]) -> None:
        write_state(path, self.state())

    def state(self) -> State:
        first = self._first
        state = {} if first is None else {"table": packed(first)} if is_table(first) else {"array": first}
        return {"deferred": np.array(True)} | state | ({} if self._live is None else nested("live", self._live.state()))

    def restore(self, state: State, source: object) -> None:
        if "deferred" not in state:
            raise InputError(f"{source} is the state of another model; remove it to start anew")
        self._first = unpacked(state["table"]) if "table" in state else state.get("array")
        if live := part("live", state):
            self._live = self._open()
            self._live.restore(live, source)


Stream = LiveStream | DeferredStream
