"""What a cell of text looks like, before its column is parsed."""

import re
from functools import lru_cache

from patchloom.data.lengths import unit_seconds
from patchloom.data.units import is_known
from patchloom.reading.numbers import NOT_AVAILABLE

Rows = list[list[str]]
_NUMBER = re.compile(r"[-+−]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE)
_DATE = re.compile(
    r"\d{1,4}([-/.]\d{1,2}[-/.]\d{1,4}|:\d\d|-\d\d$|[- ][a-z]{3,9}[- ]\d| days?,? \d+:)|[a-z]{3,9} \d\d?,? \d{4}", re.I
)


@lru_cache(4096)
def kind_of(cell: str) -> str:
    """One of "number", "date" and "text", or "" for a blank."""
    if cell in NOT_AVAILABLE:
        return ""
    return "date" if _DATE.match(cell) else "number" if _NUMBER.fullmatch(cell) else "text"


def shape_of(cell: str) -> str:
    """The same for cells that differ only in their digits, and for the names of files of one kind."""
    return suffix[0] if (suffix := re.search(r"\.[A-Za-z]\w{1,6}$", cell)) else re.sub(r"\d+", "0", cell)


def are_units(row: list[str], share: float = 0.5) -> bool:
    cells = [cell for cell in row if cell.strip("-") and kind_of(cell) != "number"]
    if not cells:
        return not any(kind_of(cell) for cell in row if cell.strip("-"))
    return sum(cell[0] in "([" or is_known(cell) or bool(unit_seconds(cell)) for cell in cells) >= share * len(cells)


def gives_units(key: str) -> bool:
    return bool(re.fullmatch(r"((vertical|y|engineering)[ _]?)?units?([ _]label)? *[:=]?", key, re.I))


def padded(row: list[str], width: int) -> list[str]:
    return [*row, *[""] * width][:width]
