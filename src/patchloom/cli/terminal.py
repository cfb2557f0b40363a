"""Text for a person. Labels and file names in it never act as terminal commands."""

import json
import logging
import os
import re
import sys
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from patchloom.scoring.evaluation import Evaluation

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_follower() -> bool:
    """Whether torchrun started this process as a worker other than the first."""
    return under_torchrun() and os.environ.get("RANK") != "0"


def tell(message: str) -> None:
    if message.startswith("error") or not is_follower():
        print(printable(message), file=sys.stderr)


def print_evaluation(result: "Evaluation", as_json: bool, closing: str | None = None) -> None:
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        print(printable(str(result)))
    if closing:
        print(printable(closing), file=sys.stderr if as_json else sys.stdout)


class NoteHandler(logging.Handler):
    """Shows each note once, though a command may pass over the same data several times."""

    shown: frozenset[str] = frozenset()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self.shown:
            self.shown |= {message}
            tell(f"note: {message}")


def exit_if_unread(causes: list[str]) -> None:
    """End a command that is done except for these inputs."""
    for cause in causes:
        tell(f"error: {cause}")
    if causes and not under_torchrun():  # which would take that for a crash, and run it all again
        raise typer.Exit(1)
