"""Which of the point and the comma marks a file's decimals, and which its thousands."""

import re
from typing import NamedTuple

import pandas as pd

from patchloom.errors import InputError
from patchloom.reading.formats.text.cells import Rows, kind_of

_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"),
}


class Marks(NamedTuple):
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
    columns = [
        [row[at] for row in rows if len(row) > at and kind_of(row[at]) == "number"]
        for at, kind in enumerate(kinds)
        if kind == "number"
    ]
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
