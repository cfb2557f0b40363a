"""The error for mistakes that a user can mend, and the stated limits."""

from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from numbers import Integral
from pathlib import Path
from typing import Any

MAX_CHANNELS = 16_384
MAX_TOKENS = 16_384
MAX_EVENTS = 100_000_000
MAX_PIXELS = 300_000_000
MAX_STREAMS = 1024
MAX_LINE_BYTES = 16 * 2**20
CGROUP = Path("/sys/fs/cgroup")


class InputError(ValueError):
    """Says what was found, where, and what to do about it."""


def listed(items: Iterable[Any], most: int = 12) -> str:
    """Names for a message, cut short when there are many."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """A library that only an extra installs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f"{purpose} needs {module}: pip install 'patchloom[{extra}]'") from error


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    allowed = list(choices)
    if value not in allowed:
        raise InputError(f"{name} is {value!r}; choose one of {listed(map(repr, allowed))}")


def check_positive(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = 0.0
    if not 0 < number < float("inf"):
        raise InputError(f"{name} must be a positive number, not {str(value)!r}")
    return number


def check_count(name: str, value: Any) -> None:
    if not isinstance(value, Integral) or value < 1:
        raise InputError(f"{name} must be a whole number from 1, not {value!r}")


def check_limit(what: str, count: int, limit: int, remedy: str) -> None:
    if count > limit:
        raise InputError(f"{count:,} {what} is over the limit of {limit:,}; {remedy}")


def check_picture_name(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path} must end in .png, .svg or .pdf")


def available_memory() -> int:
    """In bytes, within a container's limit and the process's own."""
    import psutil

    process, room = psutil.Process(), [psutil.virtual_memory().available]
    if hasattr(psutil, "RLIMIT_AS"):
        used = process.memory_info()
        for limit, taken in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            room += [most - taken] if (most := process.rlimit(limit)[0]) >= 0 else []
    # The container's limit, in cgroup v2 and v1. Cached files can be evicted, so they do not count as used.
    for folder, name, key in ("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"):
        with suppress(OSError, ValueError, KeyError):
            counts = dict(line.split() for line in (CGROUP / folder / "memory.stat").read_text().splitlines())
            room.append(int((CGROUP / folder / name).read_text()) - int(counts[key]))
    return max(0, min(room))


def check_memory(what: str, size: float, remedy: str) -> None:
    """Refuse, before allocating, anything that takes more than half of the available memory."""
    if size < 2**24:  # asking takes longer than reading a small file
        return
    limit = available_memory() / 2
    if size > limit:
        allowed = f"half the available memory ({limit / 1e9:,.2f} GB)"
        raise InputError(f"{what} needs {size / 1e9:,.2f} GB, over the limit of {allowed}; {remedy}")
