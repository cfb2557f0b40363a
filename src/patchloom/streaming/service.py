"""Live streams fed with text from a source: one for each topic, watched for silence, and saved as they go."""

import json
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sized
from pathlib import Path
from typing import Any, Protocol

import pandas as pd

from patchloom.errors import InputError
from patchloom.feedback import Tally, note
from patchloom.store.state import as_array, nested, part, read_state, write_state
from patchloom.store.tensors import reading
from patchloom.streaming.deferred import DeferredStream
from patchloom.streaming.lines import LineReader
from patchloom.streaming.live import LiveStream

MAX_TOPICS = 1024
Stream = LiveStream | DeferredStream
Write = Callable[[pd.DataFrame], None]


class Source(Protocol):
    ended: bool

    def take(self, timeout: float) -> dict[str, bytes]: ...

    def close(self) -> Iterator[dict[str, bytes]]:
        """What has come but was not taken."""

    def save_after(self) -> float:
        """How many seconds should now pass between saves."""

    def session(self) -> dict[str, Any]:
        """What a later run needs in order to go on after the bytes taken so far."""

    def on_saved(self) -> None:
        """Called once everything taken so far is in the saved state."""

    def carries(self, topic: str) -> bool: ...


class _Topic:
    def __init__(self, live: Stream) -> None:
        self.live = live
        self.reader = LineReader(lambda count: live.counts.add("malformed", count), live.channels)
        self.heard = self.reported = time.monotonic()
        self.trouble: str | None = None  # why its last chunk could not be used


class Service:
    def __init__(self, open_stream: Callable[[], Stream], state: Path | None, silence: float) -> None:
        self._open, self._state, self._silence = open_stream, state, silence
        self._topics: dict[str, _Topic] = {}
        self._nobody = _Topic(open_stream())  # reports silence until the first topic arrives
        self.tally = Tally({"unusable": "chunks did not fit the model, and were skipped"})
        self.identity = f"patchloom-{secrets.token_hex(6)}"  # lasts as long as the state file
        self.session: dict[str, Any] = {}
        if state is not None and state.exists():
            saved = read_state(state)
            with reading(state):
                self.identity, *names = json.loads(saved["names"].tobytes())
                self.session = json.loads(saved["session"].tobytes()) if "session" in saved else {"topics": names}
                for index, name in enumerate(names):
                    topic = self._topics[name] = _Topic(open_stream())
                    topic.live.restore(part(f"{index}/live", saved), state)
                    topic.reader.restore(part(f"{index}/lines", saved))

    @property
    def counts(self) -> Counter[str]:
        return sum((topic.live.counts for topic in self._topics.values()), Counter(self.tally))

    def run(self, source: Source, write: Write, stops: Sized) -> None:
        """Until the source ends, or `stops` holds something. The state never runs ahead of the rows written."""
        rest = source.close()  # a generator: nothing is closed until it is read
        try:
            saved, cost = time.monotonic(), self._save(source)
            while not source.ended and not len(stops):
                self._handle(source.take(0.2), write)
                for report in self._silences(source):
                    write(report)
                if time.monotonic() - saved > max(source.save_after(), 4 * cost):
                    saved, cost = time.monotonic(), self._save(source)
            self._save(source)  # before closing, so that the source can still acknowledge messages
            for blocks in rest:
                self._handle(blocks, write)
            for name, topic in self._topics.items():
                if source.ended or self._state is None:
                    self._push(name, topic, b"", write, last=source.ended)
                if self._state is None:  # with a state file, rows that wait for late ones wait for the next run
                    self._write(name, topic.live.flush(), write)
        except InputError:
            if any(topic.live.received for topic in self._topics.values()):
                self._save(source)
            raise
        finally:
            list(rest)
        self._save(source)

    def _handle(self, blocks: dict[str, bytes], write: Write) -> None:
        for name, content in blocks.items():
            topic = self._topics.get(name) or _Topic(self._open())
            before = topic.live.received
            try:
                if name not in self._topics and len(self._topics) >= MAX_TOPICS:
                    raise InputError(f"over the limit of {MAX_TOPICS:,} topics; subscribe to fewer")
                self._topics[name] = topic
                self._push(name, topic, content, write)
            except InputError as error:
                if not name:  # a pipe's one writer must get the error; a broker's other topics go on
                    raise
                if self.tally["unusable"] < 10:
                    note(f"{name}: {error}")
                self.tally.add("unusable")
                if not topic.live.received:
                    self._topics.pop(name, None)
                elif topic.trouble != str(error):
                    write(pd.DataFrame([{"topic": name, "event": "unusable", "cause": str(error)}]))
                topic.trouble = str(error)
            if topic.live.received > before:
                topic.heard = topic.reported = time.monotonic()
                topic.trouble = None

    def _push(self, name: str, topic: _Topic, content: bytes, write: Write, last: bool = False) -> None:
        for table in topic.reader.read(content, last):
            self._write(name, topic.live.push(table), write)
            if events := topic.live.events():
                self._write(name, pd.DataFrame(events), write)

    def _write(self, name: str, rows: pd.DataFrame, write: Write) -> None:
        if len(rows):
            write(pd.concat([pd.DataFrame({"topic": [name] * len(rows)}), rows], axis=1) if name else rows)

    def _silences(self, source: Source) -> Iterator[pd.DataFrame]:
        now = time.monotonic()
        for name, topic in (self._topics or {"": self._nobody}).items():
            if now - topic.reported >= self._silence:
                topic.reported, heard = now, not name or source.carries(name)
                # A topic saved by an earlier run reports silence only while no subscribed topic has arrived.
                if heard or not any(map(source.carries, self._topics)):
                    report = {"topic": name} if name and heard else {}
                    yield pd.DataFrame([report | {"event": "silent", "seconds": round(now - topic.heard, 1)}])

    def _save(self, source: Source) -> float:
        """Returns the seconds that it took."""
        if self._state is None:
            return 0.0
        started = time.monotonic()
        texts = {"names": [self.identity, *self._topics], "session": source.session()}
        state = {name: as_array(json.dumps(value).encode()) for name, value in texts.items()}
        for index, topic in enumerate(self._topics.values()):
            state |= nested(f"{index}/live", topic.live.state()) | nested(f"{index}/lines", topic.reader.state())
        write_state(self._state, state)
        source.on_saved()
        return time.monotonic() - started
