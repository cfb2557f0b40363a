"""Writes that either finish or leave nothing behind."""

import errno
import os
import platform
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path

from patchloom.errors import InputError

PARTIAL = ".partial-"


def check_writable(target: Path) -> None:
    """Refuse, before any work, a target whose folder cannot be written."""
    folder = next(path for path in (target.absolute(), *target.absolute().parents) if os.path.lexists(path))
    # A single open, since tempfile on Windows takes a refusal for a name clash and retries for hours.
    probe = _draft_in(folder.parent if folder == target.absolute() and folder.is_file() else folder)
    try:
        probe.open("xb").close()
        probe.unlink()
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror} ({folder}); choose another place") from error


@contextmanager
def publishing(target: Path) -> Iterator[Path]:
    """Yield a free path beside `target`. The file or folder made there replaces `target` if the block succeeds."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    _sweep(target.parent, int(time.monotonic()))
    draft = _draft_in(target.parent)
    try:
        yield draft
        for file in draft.iterdir() if draft.is_dir() else [draft]:
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:  # the error would name the draft, or no file at all
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(error.errno, os.strerror(error.errno), str(target)) from error
        raise
    finally:
        _remove(draft)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder against other processes, leaving no file. It does nothing on Windows and some network disks."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            import fcntl

            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield


def _draft_in(folder: Path) -> Path:
    return folder / f"{_this_machine()}{os.getpid()}-{secrets.token_hex(6)}"


def _remove(draft: Path) -> None:
    if draft.is_dir():
        shutil.rmtree(draft, ignore_errors=True)
    else:
        draft.unlink(missing_ok=True)


@cache
def _this_machine() -> str:
    """The start of a draft's name. A process's number means something only on its machine, in its container."""
    space = os.readlink(link) if os.path.islink(link := "/proc/self/ns/pid") else ""
    return f"{PARTIAL}{zlib.crc32(f'{platform.node()} {space}'.encode()):08x}-"


@lru_cache(16)
def _sweep(folder: Path, second: int) -> None:
    """Remove the drafts of processes that were killed: once a `second`, as a job may write many files to a folder."""
    for draft in folder.glob(f"{_this_machine()}*"):
        import psutil

        with suppress(OSError, ValueError):
            if not psutil.pid_exists(int(draft.name.split("-")[2])):
                _remove(draft)
