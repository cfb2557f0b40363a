"""A cache of built files that survives damage, concurrent use and a read-only disk."""

import hashlib
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from patchloom.feedback import note
from patchloom.store.atomic import PARTIAL, publishing

_BUDGET_BYTES = 8 * 2**30


def cached_file(key: str, build: Callable[[], bytes]) -> Path | bytes:
    """The file made by `build` for `key`, or its bytes where the cache cannot be written."""
    folder = Path(os.environ.get("PATCHLOOM_CACHE") or user_cache_path("patchloom"))
    stem = hashlib.sha256(key.encode()).hexdigest()[:24]
    if found := _intact(folder, stem):
        return found

    from filelock import FileLock

    content = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "building.lock"):
            if found := _intact(folder, stem):  # another process built it while this one waited
                return found
            content = build()
            _make_room(folder, len(content))
            path = folder / f"{stem}-{zlib.crc32(content):08x}.blob"
            with publishing(path) as draft:
                draft.write_bytes(content)
            return path
    except OSError as error:
        note(f"the cache {folder} cannot be written ({error.strerror}), so each run compiles; set PATCHLOOM_CACHE")
        return build() if content is None else content


def cached_bytes(key: str, build: Callable[[], bytes]) -> bytes:
    found = cached_file(key, build)
    return found if isinstance(found, bytes) else found.read_bytes()


def file_checksum(path: str | os.PathLike[str]) -> str:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def _intact(folder: Path, stem: str) -> Path | None:
    for path in folder.glob(f"{stem}-*.blob"):
        with suppress(OSError):
            if path.stem.endswith(file_checksum(path)):
                return path
    return None


def _make_room(folder: Path, needed: int) -> None:
    """Drop what killed builds left, and the oldest entries past the budget. The caller holds the lock."""
    for draft in folder.glob(f"{PARTIAL}*"):
        draft.unlink()
    for path in sorted(folder.glob(f"{'[0-9a-f]' * 24}-*.blob"), key=lambda path: -path.stat().st_mtime):
        needed += path.stat().st_size
        if needed > _BUDGET_BYTES:
            path.unlink()
