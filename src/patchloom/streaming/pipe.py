"""A pipe or a file, read as it fills."""

import os
import queue
import threading
from collections.abc import Iterator
from typing import Any


class Pipe:
    """Reads only a little ahead, so a slow consumer makes the writer wait and nothing is lost."""

    def __init__(self, descriptor: int) -> None:
        self.ended = False
        self._blocks: queue.Queue[bytes | OSError] = queue.Queue(maxsize=4)
        self._closing = False
        threading.Thread(target=self._read, args=[descriptor], daemon=True).start()

    def _read(self, descriptor: int) -> None:
        try:
            while not self._closing:
                self._blocks.put(block := os.read(descriptor, 2**18))
                if not block:
                    return
        except OSError as error:
            self._blocks.put(error)

    def take(self, timeout: float) -> dict[str, bytes]:
        """The bytes that have come, under the name of the one stream: ""."""
        blocks: list[bytes] = []
        while not self.ended and len(blocks) < 5:
            try:
                block = self._blocks.get(timeout=0 if blocks else timeout)
            except queue.Empty:
                break
            if isinstance(block, OSError):
                raise block
            self.ended = not block
            blocks.append(block)
        return {"": b"".join(blocks)} if any(blocks) else {}

    def save_after(self) -> float:
        return 10.0

    def session(self) -> dict[str, Any]:
        return {}

    def on_saved(self) -> None:
        """A pipe cannot send anything again."""

    def carries(self, topic: str) -> bool:
        return not topic

    def close(self) -> Iterator[dict[str, bytes]]:
        """What has been read but not yet taken."""
        self._closing = True
        while rest := self.take(0.05):
            yield rest
