"""Members by name, and what each adds to a blend. It needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from patchloom.errors import check_choice
from patchloom.reading.options import as_list

TRANSFORMER = "transformer"


@dataclass(frozen=True)
class Contribution:
    """A row of `members_`. The scores are of the validation data, and are None where there was none."""

    weight: float
    metric: str | None = None
    score: float | None = None  # of the member alone
    adds: float | None = None  # how much worse the blend scores without it
    needed: bool = False  # it is saved even with no weight


def member_names(asked: str | Sequence[str], known: Sequence[str]) -> list[str] | None:
    """The names in the option `members`, or None for "auto"."""
    if (names := as_list(asked)) == ["auto"]:
        return None
    for name in names or [asked]:
        check_choice("a name in members", name, known)
    return names
