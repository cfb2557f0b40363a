"""What cells of text look like, before their columns are parsed."""

import re
from functools import lru_cache
from typing import NamedTuple

import pandas as pd

from patchloom.data.lengths import unit_seconds
from patchloom.data.units import is_known
from patchloom.errors import InputError
from patchloom.reading.numbers import NOT_AVAILABLE

Rows = list[list[str]]
_NUMBER = re.compile(r"[-+−]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE)
_DATE = re.compile(
    r"\d{1,4}([-/.]\d{1,2}[-/.]\d{1,4}|:\d\d|-\d\d$|[- ][a-z]{3,9}[- ]\d| days?,? \d+:)|[a-z]{3,9} \d\d?,? \d{4}", re.I
)
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"),
}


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


class Marks(NamedTuple):
    """Which of the point and the comma marks a file's decimals, and which its thousands."""

    decimal: str = "."
    thousands: str | None = None

    def ungrouped(self, column: pd.Series) -> pd.Series:
        """The column as text without thousands marks; unchanged if no cell has one."""
        assert self.thousands is not None
        text = column.astype("str").str.strip()
        if not (grouped := text.str.fullmatch(_GROUPED[self.thousands].pattern)).any():
            return column
        return text.mask(grouped, text.str.replace(self.thousands, "")).str.replace(self.decimal, ".")


def find_marks(rows: Rows, kinds: list[str], delimiter: str, source: object) -> Marks:
    """Decide from all the numbers in the first rows, since one cell such as 1.817 is ambiguous."""
    commas = [cell for row in rows for cell, kind in zip(row, kinds, strict=False) if "," in cell and kind == "number"]
    if not any(kind_of(cell) == "number" for cell in commas):
        return Marks()
    places = [at for at, kind in enumerate(kinds) if kind == "number"]
    columns = [[row[at] for row in rows if len(row) > at and kind_of(row[at]) == "number"] for at in places]
    if _marks_decimals(".", columns):
        return Marks(".", "," if _marks_thousands(",", columns) else None)
    pointed = next((cell for column in columns for cell in column if "." in cell), None)
    if not _marks_decimals(",", columns) and (delimiter != ";" or pointed):
        raise InputError(f"{source}: the comma in {commas[0]} may mark decimals or thousands; save it with neither")
    if pointed and not _marks_thousands(".", columns):
        raise InputError(f"{source}: the point in {pointed} may mark decimals or thousands; save it with neither")
    return Marks(",", ".")


def _marks_decimals(mark: str, columns: list[list[str]]) -> bool:
    return any(mark in cell and not _GROUPED[mark].fullmatch(cell) for column in columns for cell in column)


def _marks_thousands(mark: str, columns: list[list[str]]) -> bool:
    """Whether a number has a second mark after it, or stands in a column with whole hundreds."""
    for column in columns:
        grouped = [cell for cell in column if _GROUPED[mark].fullmatch(cell)]
        twice = any(len(re.findall("[.,]", cell)) > 1 for cell in grouped)
        always = 0 < len(grouped) == sum(mark in cell for cell in column)
        if twice or (always and any(re.fullmatch(r"-?\d{3}", cell) for cell in column)):
            return True
    return False
