"""Writes that either finish or leave nothing behind."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from patchloom.errors import InputError

PARTIAL = ".partial-"


def check_writable(target: Path) -> None:
    """Refuse, before any work, a target whose folder cannot be written."""
    folder = next(path for path in (target.absolute(), *target.absolute().parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=folder.parent if folder == target.absolute() and folder.is_file() else folder):
            pass
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror} ({folder}); choose another place") from error


@contextmanager
def publishing(target: Path) -> Iterator[Path]:
    """Yield a free path beside `target`. The file or folder made there replaces `target` if the block succeeds."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{PARTIAL}{secrets.token_hex(6)}")
    try:
        yield draft
        for file in draft.iterdir() if draft.is_dir() else [draft]:
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft, ignore_errors=True)
        else:
            draft.unlink(missing_ok=True)
