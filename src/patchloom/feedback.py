"""Notes and progress bars. Both go to standard error, so results stay clean."""

import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

Item = TypeVar("Item")
logger = logging.getLogger("patchloom")
_collected: ContextVar[list[str] | None] = ContextVar("notes", default=None)


def note(message: str, kind: str = "") -> None:
    """Tell the user about something done to their data. Silence it through the `patchloom` logger.

    `kind` tells apart, for `few_notes`, the notes that one line of code gives.
    """
    if (collected := _collected.get()) is None:
        logger.warning(message, stacklevel=2, extra={"kind": kind})
    else:
        collected.append(message)


@contextmanager
def collected_notes() -> Iterator[list[str]]:
    """Collect notes instead of logging them, as on a worker whose log the user does not see."""
    token = _collected.set(notes := list[str]())
    try:
        yield notes
    finally:
        _collected.reset(token)


class Tally(Counter[str]):
    """Counts the trouble in an endless stream, and notes each kind as its count reaches 1, 10, 100 and so on."""

    def __init__(self, meanings: Mapping[str, str]) -> None:
        super().__init__()
        self.meanings = meanings

    def add(self, kind: str, count: int = 1) -> None:
        before = self[kind]
        self[kind] += count
        if count and (not before or len(str(self[kind])) > len(str(before))):
            note(f"so far {self[kind]:,} {self.meanings[kind]}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Tally, (self.meanings,), None, None, iter(self.items())


@contextmanager
def few_notes(most: int = 4) -> Iterator[None]:
    """Around work on many files: show the first notes of each kind, and count the rest."""
    kinds: Counter[tuple[str, int, str]] = Counter()

    def is_new(record: logging.LogRecord) -> bool:
        kinds[kind := (record.pathname, record.lineno, getattr(record, "kind", ""))] += 1
        return kinds[kind] <= most

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)
    if hidden := sum(max(0, count - most) for count in kinds.values()):
        note(f"{hidden:,} more notes like those above are not shown")


@contextmanager
def progress_bar(title: str, show: bool | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share done. `show=None` draws only on a terminal or in a notebook."""
    if show is None:
        show = sys.stderr.isatty() or "ipykernel" in sys.modules
    if not show:
        yield lambda share: None
        return

    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=console.is_terminal, redirect_stdout=False, refresh_per_second=4) as bar:
        task = bar.add_task(title, total=1.0)
        yield lambda share: bar.update(task, completed=share)


def tracked(items: Iterable[Item], count: int, title: str, show: bool | None) -> Iterator[Item]:
    """The items, under a progress bar with the time left."""
    with progress_bar(title, show) as update:
        for done, item in enumerate(items, 1):
            update(done / count)
            yield item
