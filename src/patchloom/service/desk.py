"""The one thread that owns the streams. It answers all the requests that are waiting as one batch."""

import hashlib
import json
import queue
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, TypeVar

from patchloom.errors import InputError
from patchloom.feedback import few_notes
from patchloom.scoring.tables import json_lines
from patchloom.service.board import Board
from patchloom.service.journal import Entry, Journal
from patchloom.store.state import as_array, nested, part
from patchloom.streaming.fleet import Fleet, Output, labelled
from patchloom.streaming.mqtt import Publisher, Subscription, as_lines
from patchloom.streaming.service import StateFile

Item = TypeVar("Item")
MOST_WAITING, MOST_WAITING_BYTES = 2048, 128 * 2**20
_SAVE_AFTER, _MOST_JOURNAL = 10.0, 64 * 2**20  # seconds and bytes; both bound the time that a restart takes


class Busy(Exception):
    pass


class _Request(NamedTuple):
    entry: Entry
    is_named: bool  # whether the client gave its receipt
    answer: "Future[bytes]"


class Desk:
    def __init__(
        self, fleet: Fleet, board: Board, state: Path | None, mqtt: str | None, publisher: Publisher | None
    ) -> None:
        self.fleet, self.board, self._publisher = fleet, board, publisher
        self._state, self._journal = StateFile(fleet, state), None if state is None else Journal(state)
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self.waiting, self._waiting_bytes, self._room = 0, 0, threading.Lock()
        self.failure: BaseException | None = None
        self.counts = dict(fleet.counts)  # a copy that other threads may read
        self.batches, self._changed = 0, False
        saved = self._state.saved
        self._generation = saved["journal"].tobytes().decode() if "journal" in saved else ""
        self._last: dict[str, tuple[str, bytes]] = {}  # for each key, its last request's receipt and answer
        if "journal" in saved:
            board.loads(saved["board"].tobytes())
            answers = part("answers", saved)
            receipts = json.loads(saved["receipts"].tobytes()).items()
            self._last = {key: (receipt, answers[str(at)].tobytes()) for at, (key, receipt) in enumerate(receipts)}
        if self._journal:
            with few_notes():
                self._replay(list(self._journal.entries(self._generation)))
        if publisher is not None:
            self._state.before_saving = publisher.wait
        identity = self._state.identity if state else None
        self._source = None if mqtt is None else Subscription(mqtt, identity, self._state.session)
        self._save()

    def _replay(self, entries: list[Entry]) -> None:
        while entries:
            turn, entries = _one_for_each_key(entries, lambda entry: entry.key)
            self._answer(turn)

    def submit(self, key: str, payload: bytes, receipt: str | None) -> "Future[bytes]":
        """The future gives a JSON list, or raises the `InputError` that kept the payload out of its stream."""
        with self._room:
            if self.failure is not None:
                raise Busy("the streams have stopped")
            if self.waiting >= MOST_WAITING or self._waiting_bytes + len(payload) > MOST_WAITING_BYTES:
                raise Busy("too many requests are waiting")
            self.waiting, self._waiting_bytes = self.waiting + 1, self._waiting_bytes + len(payload)
            digest = hashlib.sha256(f"{receipt} ".encode() + payload).hexdigest()
            self._requests.put(request := _Request(Entry(key, digest, payload), receipt is not None, Future()))
        return request.answer

    def stop(self) -> None:
        self._requests.put(None)

    def run(self) -> None:
        """Until `stop`. After a failure nothing more is saved, so a restart goes on from what was answered."""
        waiting, stopped = list[_Request](), False
        try:
            while waiting or not stopped:
                arrived = self._arrived(0 if waiting else 0.02 if self._source else 0.5)
                stopped = stopped or None in arrived
                turn, waiting = _one_for_each_key([*waiting, *filter(None, arrived)], lambda each: each.entry.key)
                try:
                    self._serve(turn)
                finally:
                    self._release(turn)
                if self._source and (blocks := self._source.take(0)):
                    self._show(blocks, self.fleet.feed(blocks), "topic")
                after = self._source.save_after() if self._source else _SAVE_AFTER
                full = self._journal is not None and self._journal.size > _MOST_JOURNAL
                if self._changed and (full or self._state.is_due(after)):
                    self._save()
            self._save()
            for blocks in self._source.close() if self._source else ():
                self._show(blocks, self.fleet.feed(blocks), "topic")
                self._save()
        except BaseException as error:
            with self._room:
                self.failure = error
            self._release([*waiting, *filter(None, self._arrived(0))])
        finally:
            if self._journal is not None:
                self._journal.close()

    def _arrived(self, timeout: float) -> list[_Request | None]:
        arrived = []
        try:
            arrived.append(self._requests.get(timeout=timeout))
            while True:
                arrived.append(self._requests.get_nowait())
        except queue.Empty:
            return arrived

    def _release(self, requests: list[_Request]) -> None:
        with self._room:
            self.waiting -= len(requests)
            self._waiting_bytes -= sum(len(request.entry.payload) for request in requests)
        for request in requests:
            if not request.answer.done():
                request.answer.set_exception(Busy("the streams have stopped"))

    def _serve(self, requests: list[_Request]) -> None:
        accepted, new = [], 0
        for request in requests:
            (key, receipt, payload), answer = request.entry, request.answer
            if not answer.set_running_or_notify_cancel():
                continue
            # Rows with times cannot come twice, so the same payload again is a client that missed its answer.
            if self._last.get(key, ("",))[0] == receipt and (request.is_named or self.fleet.is_timed(key)):
                answer.set_result(self._last[key][1])
                continue
            try:
                new += self.fleet.check(key, as_lines(payload), new)
                accepted.append(request)
            except InputError as error:
                answer.set_exception(error)
            except Exception as error:  # whatever the payload caused, it has touched no stream
                answer.set_exception(InputError(f"the payload cannot be read: {error}"))
        if not accepted:
            return
        entries = [request.entry for request in accepted]
        self._answer(entries)
        if self._journal is not None:  # as late as can be, since a kill after this loses an answer
            self._journal.add(self._generation, entries)
        for request in accepted:
            request.answer.set_result(self._last[request.entry.key][1])

    def _answer(self, entries: list[Entry]) -> None:
        blocks = {entry.key: as_lines(entry.payload) for entry in entries}
        lines = self._show(blocks, self.fleet.feed(blocks, last=True), None)
        self._last |= {key: (receipt, f"[{','.join(lines[key])}]".encode()) for key, receipt, _ in entries}

    def _show(self, blocks: dict[str, bytes], outputs: list[Output], column: str | None) -> dict[str, list[str]]:
        """Each source's rows as JSON, once the board and the broker have them."""
        lines: dict[str, list[str]] = {name: [] for name in blocks}
        for output in outputs:
            own = list(json_lines(labelled(output, column, self.fleet.group)))
            lines[output.source] += own
            self.board.add(_title(output.source, output.machine), json.loads(f"[{','.join(own)}]"))
            if self._publisher is not None:
                self._publisher.send(own if column else json_lines(labelled(output, "key", self.fleet.group)))
        for name, machine in self.fleet.fed:
            self.board.heard(_title(name, machine))
        self.batches, self._changed = self.batches + 1, True
        if self.batches % 64 == 1 or len(self.fleet.sources) < 64:
            self.counts = dict(self.fleet.counts)
        return lines

    def _save(self) -> None:
        if self._journal is None:
            return
        generation, receipts = secrets.token_hex(8), {key: receipt for key, (receipt, _) in self._last.items()}
        texts = {"journal": generation.encode(), "board": self.board.dumps(), "receipts": json.dumps(receipts).encode()}
        answers = {str(at): as_array(answer) for at, (_, answer) in enumerate(self._last.values())}
        self._state.save(
            self._source, {name: as_array(text) for name, text in texts.items()} | nested("answers", answers)
        )
        self._generation, self._changed = generation, False
        self._journal.clear()


def _title(source: str, machine: str | None) -> str:
    return source if machine is None else f"{source}: {machine}"


def _one_for_each_key(items: list[Item], key_of: Callable[[Item], str]) -> tuple[list[Item], list[Item]]:
    """The first item of each key, and the others, which wait for the next turn."""
    first, later = dict[str, Item](), []
    for item in items:
        if first.setdefault(key_of(item), item) is not item:
            later.append(item)
    return list(first.values()), later
