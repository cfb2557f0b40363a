"""The finished parts of a long job, kept in `OUTPUT.partial` so that the job can go on after a stop."""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from patchloom.errors import InputError
from patchloom.feedback import note

_APPLICATION_ID = 0x504C4F4D  # at byte 68 of the file, it tells our databases from any other
_PIECE_BYTES = 2**28  # SQLite takes at most 1 GB in one value, and a checkpoint may be larger
# With an exclusive lock the write-ahead log needs no shared memory, so it also works on network disks.
_SET_UP = f"""pragma locking_mode = exclusive; pragma application_id = {_APPLICATION_ID}; pragma journal_mode = wal;
pragma synchronous = normal; create table if not exists parts (key, piece, content, primary key (key, piece))"""


class ResumeStore:
    """Bytes by key, in an SQLite file that survives a kill. It is made at the first `put`, and removed when its
    `with` block ends with no error.

    A key must name all that its part depends on: the model, the options and the `stamp` of each input file.
    """

    def __init__(self, output: Path, resume: bool) -> None:
        self.path = Path(f"{output.resolve()}.partial")
        self._database: sqlite3.Connection | None = None
        if not self.path.exists():
            return
        if not _is_ours(self.path):
            raise InputError(f"{self.path} is in the way, and this version of patchloom did not write it; move it")
        whole = False
        with suppress(sqlite3.DatabaseError), self._transaction() as database:
            whole = resume and database.execute("pragma quick_check").fetchone() == ("ok",)
        if not whole:
            note(f"{self.path} is {'damaged' if resume else 'from an earlier run'}, so the work starts again")
            self._close(remove=True)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._database is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._database = sqlite3.connect(self.path, timeout=0, check_same_thread=False)
                self._database.executescript(_SET_UP)
            with self._database:
                yield self._database
        except sqlite3.OperationalError as error:
            cause = "another run is using it" if "locked" in str(error) else error
            raise OSError(f"cannot write {self.path}: {cause}") from error

    def __contains__(self, key: str) -> bool:
        return bool(self._select("piece", key))

    def get(self, key: str) -> bytes:
        """Empty where there is no such part."""
        return b"".join(content for (content,) in self._select("content", key))

    def _select(self, column: str, key: str) -> list[tuple[bytes]]:
        if self._database is None:
            return []
        with self._transaction() as database:
            return database.execute(f"select {column} from parts where key = ? order by piece", [key]).fetchall()

    def put(self, key: str, content: bytes) -> None:
        view = memoryview(content)
        pieces = [(key, first, view[first : first + _PIECE_BYTES]) for first in range(0, len(view), _PIECE_BYTES)]
        with self._transaction() as database:
            database.execute("delete from parts where key = ?", [key])
            database.executemany("insert into parts values (?, ?, ?)", pieces)

    @property
    def has_parts(self) -> bool:
        return self._database is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._close(remove=error_type is None)

    def _close(self, remove: bool) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None
        if remove:
            self.path.unlink(missing_ok=True)


def _is_ours(path: Path) -> bool:
    if path.is_dir():
        return False
    with path.open("rb") as file:
        return not (header := file.read(72)) or int.from_bytes(header[68:]) == _APPLICATION_ID


def key_of(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def stamp(file: Path) -> str:
    """Text that changes when the file does."""
    try:
        status = os.stat(file)
    except OSError:
        return ""
    return f"{file}|{status.st_size}|{status.st_mtime_ns}"
