"""Live streams fed with text: one for each source, or for each machine that a source's rows name."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import pandas as pd

from patchloom.data.labels import label_key
from patchloom.data.units import name_key
from patchloom.errors import MAX_STREAMS, InputError, listed
from patchloom.feedback import Tally, note
from patchloom.reading.options import find_column
from patchloom.reading.table import Table
from patchloom.store.state import State, as_array, nested
from patchloom.streaming.deferred import Stream
from patchloom.streaming.lines import LineReader
from patchloom.streaming.live import answer_together


class TooMany(InputError):
    pass


class Output(NamedTuple):
    """Rows, or events in their place."""

    source: str
    machine: str | None  # the value of the group column
    table: pd.DataFrame


class Watched:
    def __init__(self, live: Stream) -> None:
        self.live = live
        self.heard = self.reported = time.monotonic()
        self.trouble: str | None = None  # why its last chunk could not be used


class _Source(NamedTuple):
    reader: LineReader
    streams: dict[str | None, Watched]  # with no group column, one under None


class Fleet:
    """A source is a pipe, which has no name, an MQTT topic, or an HTTP key.

    `open_stream` is given the machine, or else the source's name.
    """

    def __init__(self, open_stream: Callable[[str | None], Stream], group: str | None, channels: list[str]) -> None:
        self._open, self.group, self._channels = open_stream, group, channels
        self.sources: dict[str, _Source] = {}
        self.fed: list[tuple[str, str | None]] = []  # the streams that the last `feed` brought samples
        self.tally = Tally(
            {
                "unusable": "chunks did not fit the model, and were skipped",
                "malformed": "rows or lines could not be read, and were skipped",
            }
        )

    def __iter__(self) -> Iterator[tuple[str, str | None, Watched]]:
        return (
            (name, machine, own) for name, source in self.sources.items() for machine, own in source.streams.items()
        )

    def __len__(self) -> int:
        return sum(len(source.streams) for source in self.sources.values())

    @property
    def counts(self) -> Counter[str]:
        return sum((own.live.counts for _, _, own in self), Counter(self.tally))

    def _new_source(self, name: str) -> _Source:
        if self.group is not None:
            reader = LineReader(lambda count: self.tally.add("malformed", count), self._channels, self.group)
            return _Source(reader, {})
        live = self._open(name or None)
        return _Source(
            LineReader(lambda count: live.counts.add("malformed", count), live.channels), {None: Watched(live)}
        )

    def _check_room(self, more: int = 1) -> None:
        if max(len(self), len(self.sources)) + more > MAX_STREAMS:
            raise TooMany(f"over the limit of {MAX_STREAMS:,} streams; share the machines among several processes")

    def _parts(self, table: Table) -> list[tuple[str | None, Table]]:
        """The rows of each machine."""
        if self.group is None:
            return [(None, table)]
        if (column := find_column(self.group, table.names)) is None:
            raise InputError(f"the rows have no column {self.group}; they have {listed(table.names)}")
        machines, cells = table.cells[column].map(label_key, na_action="ignore"), table.cells.drop(columns=column)
        places = machines.groupby(machines.where(machines != "").to_numpy(), sort=False).indices
        return [(name, replace(table, cells=cells.iloc[rows].reset_index(drop=True))) for name, rows in places.items()]

    def is_timed(self, name: str) -> bool:
        """Whether a source's rows carry their times."""
        return name in self.sources and any(own.live.is_timed for own in self.sources[name].streams.values())

    def check(self, name: str, content: bytes, promised: int = 0) -> int:
        """Refuse a whole payload of which any part could not be used. Nothing is changed.

        Returns how many streams it would open. Room is left for `promised` others.
        """
        if name not in self.sources:
            self._check_room(promised + 1)
        source, malformed = self.sources.get(name) or self._new_source(name), list[int]()
        if source.reader.reads_csv and content.startswith((b"{", b"[")):
            raise InputError("the stream began with CSV, so it takes no JSON")
        reader = source.reader.trial(malformed.append)
        tables = list(reader.read(content, last=True))
        if sum(malformed):
            raise InputError(
                f"{sum(malformed):,} of its lines are neither JSON objects nor rows of the stream's columns"
            )
        if not tables:
            raise InputError("it holds no rows")
        by_machine: dict[str | None, list[Table]] = {}
        for table in tables:
            parts = self._parts(table)
            if sum(len(rows) for _, rows in parts) < len(table):
                raise InputError(f"a row has no {self.group}")
            for machine, rows in parts:
                by_machine.setdefault(machine, []).append(rows)
        if new := by_machine.keys() - source.streams.keys():
            self._check_room(promised + len(new))
        for machine, own in by_machine.items():
            live = source.streams[machine].live if machine in source.streams else self._open(machine)
            live.check(own)
            # JSON rows keep the columns of earlier ones, so one of other names alone would pass for a gap.
            if reader.sent and live.received and not live.is_named_in(reader.sent):
                raise InputError(
                    f"it has {listed(sorted(reader.sent), 6)}, but the stream takes {listed(live.channels)}"
                )

        return len(new) or int(name not in self.sources)

    def feed(self, blocks: Mapping[str, bytes], last: bool = False) -> list[Output]:
        """The rows that each source's bytes complete. Streams that are due together run as one batch."""
        outputs, waiting = list[Output](), dict[tuple[str, str | None], list[Table]]()
        fatal: InputError | None = None
        self.fed = []
        for name, content in blocks.items():
            try:
                if name not in self.sources:
                    self._check_room()
                    self.sources[name] = self._new_source(name)
                for table in self.sources[name].reader.read(content, last):
                    parts = self._parts(table)
                    self.tally.add("malformed", len(table) - sum(len(rows) for _, rows in parts))
                    for machine, rows in parts:
                        waiting.setdefault((name, machine), []).append(rows)
            except InputError as error:
                fatal = self._unusable(name, None, error, outputs) or fatal
        for turn in zip_longest(*waiting.values()):
            taken = {}
            for (name, machine), table in zip(waiting, turn, strict=True):
                try:
                    if table is not None:
                        before = (own := self._watched(name, machine)).live.received
                        taken[name, machine, own] = own.live.take(table)
                        if own.live.received > before:
                            own.heard, own.reported, own.trouble = time.monotonic(), time.monotonic(), None
                            self.fed.append((name, machine))
                except InputError as error:
                    fatal = self._unusable(name, machine, error, outputs) or fatal
            for (name, machine, own), rows in zip(taken, answer_together(list(taken.values())), strict=True):
                outputs += [Output(name, machine, rows)] if len(rows) else []
                if events := own.live.events():
                    outputs.append(Output(name, machine, pd.DataFrame(events)))
        if fatal is not None:
            raise Stopped(fatal, outputs)
        return outputs

    def _watched(self, name: str, machine: str | None) -> Watched:
        if name not in self.sources:  # an earlier part of the same bytes was unusable
            self.sources[name] = self._new_source(name)
        if machine not in (streams := self.sources[name].streams):
            self._check_room()
            streams[machine] = Watched(self._open(machine))
        return streams[machine]

    def _unusable(self, name: str, machine: str | None, error: InputError, outputs: list[Output]) -> InputError | None:
        """A pipe's one writer must get the error, so it is returned. Other topics and machines go on."""
        if not name and machine is None:
            return error
        if self.tally["unusable"] < 10:
            note(f"{machine or name}: {error}")
        self.tally.add("unusable")
        streams = self.sources[name].streams if name in self.sources else {}
        own = streams.get(machine)
        if own is not None and own.live.received:
            if own.trouble != str(error):
                outputs.append(Output(name, machine, pd.DataFrame([{"event": "unusable", "cause": str(error)}])))
            own.trouble = str(error)
        elif machine is not None:
            streams.pop(machine, None)
        elif not any(each.live.received for each in streams.values()):
            self.sources.pop(name, None)
        return None

    def flush(self) -> list[Output]:
        return [Output(name, machine, rows) for name, machine, own in self if len(rows := own.live.flush())]

    def state(self) -> State:
        state: State = {}
        for index, (reader, streams) in enumerate(self.sources.values()):
            state |= nested(f"{index}/lines", reader.state())
            if self.group is not None:
                state[f"{index}/machines"] = as_array(json.dumps([self.group, *streams]).encode())
            for place, (machine, own) in enumerate(streams.items()):
                state |= nested(_slot(index, place, machine), own.live.state())
        return state

    def restore(self, names: list[str], state: State, path: object) -> None:
        # One pass over the names, since a search for each stream's part would take the square of their number.
        parts: dict[str, State] = {}
        for key, array in state.items():
            number, stream, rest = [*key.split("/", 2), "", ""][:3]
            parts.setdefault(f"{number}/{stream}", {})[rest] = array
        for index, name in enumerate(names):
            group, *machines = (
                json.loads(state[key].tobytes()) if (key := f"{index}/machines") in state else (None, None)
            )
            if (group and name_key(group)) != (self.group and name_key(self.group)):
                raise InputError(f"{path} is the state of streams with {f'--group {group}' if group else 'no --group'}")
            source = self.sources[name] = self._new_source(name)
            for place, machine in enumerate(machines):
                self._watched(name, machine).live.restore(parts[_slot(index, place, machine)], path)
            source.reader.restore(parts[f"{index}/lines"])


class Stopped(InputError):
    """A pipe's rows could not be used. `outputs` are of those before them."""

    def __init__(self, cause: InputError, outputs: list[Output]) -> None:
        super().__init__(str(cause))
        self.outputs = outputs


def _slot(source: int, place: int, machine: str | None) -> str:
    return f"{source}/live" if machine is None else f"{source}/live{place}"


def labelled(output: Output, source_column: str | None, group: str | None) -> pd.DataFrame:
    """Its table, after columns that say whose it is."""
    names: dict[str, Any] = {source_column: output.source} if source_column and output.source else {}
    names |= {group: output.machine} if group and output.machine is not None else {}
    return pd.concat([pd.DataFrame(names, output.table.index), output.table], axis=1) if names else output.table
