"""Live streams fed with text from a source: one for each topic, watched for silence, and saved as they go."""

import json
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sized
from pathlib import Path
from typing import Protocol

import pandas as pd

from patchloom.data.readers.lines import LineReader
from patchloom.errors import InputError
from patchloom.feedback import Tally, note
from patchloom.runtime.live import LiveStream
from patchloom.store.state import as_array, nested, part, read_state, write_state
from patchloom.store.tensors import reading

MAX_TOPICS = 1024
_SAVE_EVERY = 10  # seconds


class Source(Protocol):
    ended: bool

    def take(self, timeout: float) -> dict[str, bytes]: ...

    def close(self) -> Iterator[dict[str, bytes]]: ...


class _Topic:
    def __init__(self, live: LiveStream) -> None:
        self.live = live
        self.reader = LineReader(lambda count: live.counts.add("malformed", count))
        self.heard = self.reported = time.monotonic()


class Service:
    def __init__(self, open_stream: Callable[[], LiveStream], state: Path | None, silence: float) -> None:
        self._open, self._state, self._silence = open_stream, state, silence
        self._topics: dict[str, _Topic] = {}
        self._nobody = _Topic(open_stream())  # stands for the source until a topic speaks
        self.tally = Tally({"unusable": "chunks did not fit the model, and were skipped"})
        self.identity = f"patchloom-{secrets.token_hex(6)}"  # lasts as long as the state file
        if state is not None and state.exists():
            saved = read_state(state)
            with reading(state):
                self.identity, *names = json.loads(saved["names"].tobytes())
                for index, name in enumerate(names):
                    topic = self._topics[name] = _Topic(open_stream())
                    topic.live.restore(part(f"{index}/live", saved), state)
                    topic.reader.restore(part(f"{index}/lines", saved))

    @property
    def counts(self) -> Counter[str]:
        return sum((topic.live.counts for topic in self._topics.values()), Counter(self.tally))

    def run(self, source: Source, write: Callable[[pd.DataFrame], None], stops: Sized) -> None:
        """Until the source ends, or `stops` holds something. The state never runs ahead of the rows written."""
        self._save()
        saved = time.monotonic()
        rest = source.close()  # a generator: nothing is closed until it is read
        try:
            while not source.ended and not len(stops):
                self._handle(source.take(0.2), write)
                for report in self._silences():
                    write(report)
                if time.monotonic() - saved > _SAVE_EVERY:
                    self._save()
                    saved = time.monotonic()
            for blocks in rest:
                self._handle(blocks, write)
        finally:
            list(rest)
        for name, topic in self._topics.items():
            if source.ended or self._state is None:
                self._write(name, topic.live.push(topic.reader.read(b"", last=source.ended)), write)
            if self._state is None:  # with a state the stream goes on, so rows that wait for late ones keep waiting
                self._write(name, topic.live.flush(), write)
        self._save()

    def _handle(self, blocks: dict[str, bytes], write: Callable[[pd.DataFrame], None]) -> None:
        for name, content in blocks.items():
            topic = self._topics.get(name) or _Topic(self._open())
            before = topic.live.received
            try:
                if name not in self._topics and len(self._topics) >= MAX_TOPICS:
                    raise InputError(f"over the limit of {MAX_TOPICS:,} topics; subscribe to fewer")
                rows = topic.live.push(topic.reader.read(content))
            except InputError as error:
                if not name and not before:  # a pipe that starts wrong is a mistake; a broker has many publishers
                    raise
                if self.tally["unusable"] < 10:
                    note(f"{name}: {error}" if name else str(error))
                self.tally.add("unusable")
                if not before:
                    self._topics.pop(name, None)
                continue
            self._topics[name] = topic
            self._write(name, rows, write)
            if topic.live.received > before:
                topic.heard = topic.reported = time.monotonic()

    def _write(self, name: str, rows: pd.DataFrame, write: Callable[[pd.DataFrame], None]) -> None:
        if len(rows):
            write(pd.concat([pd.DataFrame({"topic": [name] * len(rows)}), rows], axis=1) if name else rows)

    def _silences(self) -> Iterator[pd.DataFrame]:
        for name, topic in (self._topics or {"": self._nobody}).items():
            if (now := time.monotonic()) - topic.reported >= self._silence:
                topic.reported = now
                report = {"topic": name} if name else {}
                yield pd.DataFrame([report | {"event": "silent", "seconds": round(now - topic.heard, 1)}])

    def _save(self) -> None:
        if self._state is None:
            return
        state = {"names": as_array(json.dumps([self.identity, *self._topics]).encode())}
        for index, topic in enumerate(self._topics.values()):
            state |= nested(f"{index}/live", topic.live.state()) | nested(f"{index}/lines", topic.reader.state())
        write_state(self._state, state)
