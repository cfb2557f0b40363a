"""The error for mistakes that a user can mend, and the stated limits."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

MAX_CHANNELS = 16_384
MAX_TOKENS = 16_384
MAX_EVENTS = 100_000_000
MAX_PIXELS = 300_000_000
MAX_LINE_BYTES = 16 * 2**20


class InputError(ValueError):
    """Says what was found, where, and what to do about it."""


def listed(items: Iterable[Any], most: int = 12) -> str:
    """Names for a message, cut short when there are many."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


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


def check_limit(what: str, count: int, limit: int, remedy: str) -> None:
    if count > limit:
        raise InputError(f"{count:,} {what} is over the limit of {limit:,}; {remedy}")


def check_picture_name(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path} must end in .png, .svg or .pdf")


def check_memory(what: str, size: float, remedy: str) -> None:
    """Refuse, before allocating, anything that takes more than half of the available memory."""
    import psutil

    limit = psutil.virtual_memory().available / 2
    if size > limit:
        raise InputError(
            f"{what} needs {size / 1e9:,.1f} GB, over the limit of half the available memory "
            f"({limit / 1e9:,.1f} GB); {remedy}"
        )
