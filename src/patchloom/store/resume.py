"""The finished parts of a long job, kept in a folder beside its output so that it can go on after a stop."""

import re
from pathlib import Path

from patchloom.errors import InputError
from patchloom.store.atomic import PARTIAL, publishing

_OURS = re.compile(rf"[0-9a-f]{{32}}-\w+\.part|{re.escape(PARTIAL)}.*")


class ResumeStore:
    """`job` is 32 hexadecimal digits that differ between jobs. Parts of any other job are dropped."""

    def __init__(self, output: Path, job: str, resume: bool) -> None:
        self.folder, self._job = Path(f"{output.resolve()}.partial"), job
        if self.folder.exists() and not (
            self.folder.is_dir() and all(_OURS.fullmatch(own.name) for own in self._files())
        ):
            raise InputError(f"{self.folder} is in the way, and is not of this kind of job; move it")
        for file in self._files():
            if not resume or not file.name.startswith(job):
                file.unlink()

    def __len__(self) -> int:
        return len(self._files())

    def _files(self) -> list[Path]:
        return list(self.folder.iterdir()) if self.folder.is_dir() else []

    def path(self, name: str) -> Path:
        return self.folder / f"{self._job}-{name}.part"

    def put(self, name: str, content: bytes) -> None:
        with publishing(self.path(name)) as draft:
            draft.write_bytes(content)

    def finish(self) -> None:
        for file in self._files():
            file.unlink()
        if self.folder.is_dir():
            self.folder.rmdir()
