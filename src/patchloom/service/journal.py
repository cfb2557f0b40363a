"""The payloads that were answered since the last saved state, so that a killed service can take them in again."""

import json
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_HEAD = struct.Struct("<III")  # the lengths of the names and of the payload, and a checksum of both


class Entry(NamedTuple):
    key: str
    receipt: str  # by which the same request is known if it comes again
    payload: bytes


class Journal:
    """Each entry has the `generation` of the state that it follows, so those of an older state are passed over."""

    def __init__(self, state: Path) -> None:
        self.path = state.with_name(f"{state.name}.journal")
        self._file = self.path.open("ab", buffering=0)

    def entries(self, generation: str) -> Iterator[Entry]:
        """An entry that a kill cut short was never answered, and is the last."""
        with self.path.open("rb") as file:
            while len(head := file.read(_HEAD.size)) == _HEAD.size:
                names, size, checksum = _HEAD.unpack(head)
                if zlib.crc32(body := file.read(min(names + size, self.size))) != checksum or not names:
                    return
                own, key, receipt = json.loads(body[:names])
                if own == generation:
                    yield Entry(key, receipt, body[names:])

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def add(self, generation: str, entries: list[Entry]) -> None:
        """They are on the disk when it returns. If it fails, none is."""
        parts, before = [], self.size
        for key, receipt, payload in entries:
            names = json.dumps([generation, key, receipt]).encode()
            parts += [_HEAD.pack(len(names), len(payload), zlib.crc32(payload, zlib.crc32(names))), names, payload]
        try:
            content = memoryview(b"".join(parts))
            while content:
                content = content[self._file.write(content) :]
            os.fsync(self._file.fileno())
        except OSError:
            self._file.truncate(before)
            raise

    def clear(self) -> None:
        self._file.truncate(0)

    def close(self) -> None:
        self._file.close()
