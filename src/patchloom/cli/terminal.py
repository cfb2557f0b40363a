"""Text for a person. Labels and file names in it never act as terminal commands."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from patchloom.errors import check_picture_name
from patchloom.runtime.workers import is_follower, under_torchrun
from patchloom.scoring.tables import printable
from patchloom.store.atomic import check_writable

if TYPE_CHECKING:
    from patchloom.scoring.evaluation import Evaluation


def tell(message: str) -> None:
    if message.startswith("error") or not is_follower():
        print(printable(message), file=sys.stderr)


def print_evaluation(result: "Evaluation", as_json: bool, closing: str | None = None) -> None:
    print(json.dumps(result.to_dict()) if as_json else printable(str(result)))
    if closing:
        print(printable(closing), file=sys.stderr if as_json else sys.stdout)


class NoteHandler(logging.Handler):
    """Shows each note once, though a command may pass over the same data several times."""

    shown: frozenset[str] = frozenset()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.INFO:
            tell(record.getMessage())
        elif (message := record.getMessage()) not in self.shown:
            self.shown |= {message}
            tell(f"note: {message}")


def check_picture(path: Path | None) -> None:
    if path is not None:
        check_picture_name(path)
        check_writable(path)


@contextmanager
def counting_errors() -> Iterator[Callable[[str], None]]:
    """Yields a function that reports an input which could not be read. If there were any, the exit status is 1."""
    count = 0

    def on_error(cause: str) -> None:
        nonlocal count
        count += 1
        tell(f"error: {cause}")

    yield on_error
    if count:
        tell(f"{count:,} of the files could not be read")
        raise typer.Exit(1)


def exit_if_unread(causes: list[str]) -> None:
    """End a command that is done except for these inputs."""
    for cause in causes:
        tell(f"error: {cause}")
    if causes and not under_torchrun():  # which would take that for a crash, and run it all again
        raise typer.Exit(1)
