"""A fleet of live streams fed from a pipe or a broker, watched for silence, and saved as it goes."""

import json
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from pathlib import Path
from typing import Any, Protocol

import pandas as pd

from patchloom.errors import InputError
from patchloom.store.state import State, as_array, read_state, write_state
from patchloom.store.tensors import reading
from patchloom.streaming.fleet import Fleet, Output, Stopped, labelled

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


class StateFile:
    """A fleet's saved state, with what a broker needs in order to go on. With no `path` nothing is kept."""

    def __init__(self, fleet: Fleet, path: Path | None) -> None:
        self.fleet, self.path = fleet, path
        self.identity = f"patchloom-{secrets.token_hex(6)}"  # lasts as long as the file
        self.session: dict[str, Any] = {}
        self.saved: State = {}  # as it was found, for what others keep in it
        self.before_saving: Callable[[], object] = lambda: None  # waits until the rows so far are delivered
        self._at, self._cost = time.monotonic(), 0.0
        if path is not None and path.exists():
            saved = read_state(path)
            with reading(path):
                self.identity, *names = json.loads(saved["names"].tobytes())
                self.session = json.loads(saved["session"].tobytes()) if "session" in saved else {"topics": names}
                fleet.restore(names, saved, path)
            self.saved = {name: array for name, array in saved.items() if not name[0].isdigit()}

    def is_due(self, after: float) -> bool:
        """Saving never takes more than a fifth of the time."""
        return self.path is not None and time.monotonic() - self._at > max(after, 4 * self._cost)

    def save(self, source: Source | None, more: State | None = None) -> None:
        if self.path is None:
            return
        self.before_saving()
        started = time.monotonic()
        texts = {"names": [self.identity, *self.fleet.sources], "session": source.session() if source else self.session}
        state = {name: as_array(json.dumps(value).encode()) for name, value in texts.items()}
        write_state(self.path, state | self.fleet.state() | (more or {}))
        if source is not None:
            source.on_saved()
        self._at, self._cost = time.monotonic(), time.monotonic() - started


class Service:
    def __init__(self, fleet: Fleet, state: Path | None, silence: float) -> None:
        self.fleet, self._silence, self.state = fleet, silence, StateFile(fleet, state)
        if "journal" in self.state.saved:
            raise InputError(f"{state} is the state of patchloom serve; give the stream its own")
        self._started = self._reported = time.monotonic()  # silence is reported before the first row too

    def run(self, source: Source, write: Write, stops: Sized) -> None:
        """Until the source ends, or `stops` holds something. The state never runs ahead of the rows written."""
        fleet, state = self.fleet, self.state

        def emit(outputs: Iterable[Output]) -> None:
            for output in outputs:
                write(labelled(output, "topic", fleet.group))

        rest = source.close()  # a generator: nothing is closed until it is read
        try:
            state.save(source)
            while not source.ended and not len(stops):
                emit(fleet.feed(source.take(0.2)))
                emit(self._silences(source))
                if state.is_due(source.save_after()):
                    state.save(source)
            state.save(source)  # before closing, so that the source can still acknowledge messages
            for blocks in rest:
                emit(fleet.feed(blocks))
            if source.ended:
                emit(fleet.feed(dict.fromkeys(fleet.sources, b""), last=True))
            if state.path is None:  # with a state file, rows that wait for late ones wait for the next run
                emit(fleet.flush())
        except InputError as error:
            emit(error.outputs if isinstance(error, Stopped) else ())
            if any(own.live.received for _, _, own in fleet):
                state.save(source)
            raise
        finally:
            list(rest)
        state.save(source)

    def _silences(self, source: Source) -> Iterator[Output]:
        def report(since: float) -> pd.DataFrame:
            return pd.DataFrame([{"event": "silent", "seconds": round(now - since, 1)}])

        # A topic saved by an earlier run is not reported, unless it is still subscribed to.
        now, heard = time.monotonic(), [each for each in self.fleet if source.carries(each[0])]
        for name, machine, own in heard:
            if now - own.reported >= self._silence:
                own.reported = now
                yield Output(name, machine, report(own.heard))
        if not heard and now - self._reported >= self._silence:
            self._reported = now
            yield Output("", None, report(self._started))
