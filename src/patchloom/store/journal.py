"""The rows of a long job, kept on disk as they come so that it can go on after a stop."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from patchloom.errors import InputError
from patchloom.feedback import note
from patchloom.store.folder import to_plain

Row = Sequence[Any]


class Journal:
    """JSON Lines: what job this is, then for each input file its path, size and time, and its row."""

    def __init__(self, path: Path, job: Any, resume: bool) -> None:
        self.path, self._places = path, dict[str, int]()
        header, end = (json.dumps({"patchloom": job}) + "\n").encode(), 0
        if path.exists():
            with path.open("rb") as file:
                first = file.readline(2**20)
                if not b'{"patchloom": '.startswith(first[:14]):
                    raise InputError(f"{path} is in the way, and was not written by patchloom; move it")
                if resume and first.endswith(b"\n") and first != header:
                    raise InputError(f"{path} was begun with another model or other options; leave out --resume")
                if resume and first == header:
                    end = self._index(file, len(header))
        if resume or path.exists():
            note(f"going on after {len(self._places):,} rows" if end else "starting from the first file")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b")
        self._file.truncate(end)
        self._file.write(b"" if end else header)

    def _index(self, lines: Iterable[bytes], place: int) -> int:
        """Returns where the last whole line ends."""
        with suppress(ValueError):
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                self._places[json.loads(line)[0]] = place
                place += len(line)
        return place

    def rows(self, files: Sequence[Path], compute: Any, failed: Any) -> Iterator[Row]:
        """A row for each file. `compute` gives the rows of those that are new, changed or `failed`."""
        places = [self._places.get(stamp(file)) if self._places else None for file in files]
        fresh = compute([file for file, place in zip(files, places, strict=True) if place is None])

        def merged() -> Iterator[Row]:
            for file, place in zip(files, places, strict=True):
                if place is not None:
                    self._file.seek(place)
                    yield json.loads(self._file.readline())[1]
                    continue
                row = next(fresh)
                if not failed(row):
                    self._file.write(json.dumps([stamp(file), row], default=to_plain).encode() + b"\n")
                    self._file.flush()
                yield row

        return merged()

    def close(self, finished: bool) -> None:
        self._file.close()
        if finished:
            self.path.unlink(missing_ok=True)


def stamp(file: Path) -> str:
    try:
        status = os.stat(file)
    except OSError:
        return ""
    return f"{file}|{status.st_size}|{status.st_mtime_ns}"
