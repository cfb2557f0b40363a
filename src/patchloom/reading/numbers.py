"""From cells to numbers, as loggers and spreadsheets write them, and the values that mean no reading."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from patchloom.data.units import conversion, is_known
from patchloom.errors import InputError
from patchloom.feedback import note
from patchloom.reading.options import ReadOptions, as_list

NOT_AVAILABLE = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "-nan", "NULL", "null", "None", "<NA>"]
STATES = dict.fromkeys(("true", "on", "open", "yes"), "1") | dict.fromkeys(("false", "off", "closed", "no"), "0")

_BLANKS = {*NOT_AVAILABLE, "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"}
_SENTINELS = (-9999.0, -999.0, -200.0)
# This matches more than can be parsed, so that such a column is refused with an error and not dropped as text.
_LIKE_A_NUMBER = re.compile("[-+−(]?[\\d.,' \xa0\u202f]*\\d[\\d.,]*([eE][-+]?\\d+)?[-)]?")
_WITH_UNIT = re.compile(r"(?P<sign>[-+]?)(?P<before>[$€£]?) ?(?P<number>[-+]?[\d.,' ]*\d) ?(?P<after>[^\d\s.,+-]\S*)?")
_BAD_WORDS = re.compile(r"bad.*|invalid|err(or)?|fail(ed|ure)?|missing|no ?data|false|no")
_GOOD_WORDS = re.compile(r"good.*|uncertain.*|valid|ok|questionable|suspect|estimated|substituted|true|yes")


class Numbers(NamedTuple):
    values: np.ndarray
    unread: np.ndarray | None = None  # True where a cell is neither a number nor blank; None if there is no such cell
    units: np.ndarray | None = None  # the unit of each cell; None if no cell has one

    def at(self, rows: np.ndarray | slice) -> "Numbers":
        unread, units = (None if field is None else field[rows] for field in self[1:])
        return Numbers(self.values[rows], unread if unread is not None and unread.any() else None, units)

    def in_one_unit(self, wanted: str | None = None) -> tuple["Numbers", str | None]:
        """Convert to the `wanted` unit, or else the commonest. A cell that cannot be converted counts as unread."""
        if self.units is None:
            return self, wanted
        counts = pd.Series(self.units[~np.isnan(self.values)]).fillna("").value_counts()
        if not (given := [unit for unit in counts.index if unit]):
            return self, wanted
        values, unit, units = self.values.astype(np.float64), wanted or given[0], pd.Series(self.units).fillna("")
        for written in counts.index:
            rows = (units == written).to_numpy()
            # Beside 1.2 kW, a bare 950 may be in either unit. Beside 1.2 K, it may also be a thousandth as large.
            bare = (1.0, 0.0) if given == [unit] and unit not in ("K", "B") else None
            scale, offset = (conversion(written, unit) if written else bare) or (np.nan, 0)
            values[rows] = values[rows] * scale + offset if written else np.where(values[rows], values[rows] * scale, 0)
        unread = np.isnan(values) & ~np.isnan(self.values)
        unread = unread if self.unread is None else unread | self.unread
        return Numbers(values, unread if unread.any() else None), unit


def is_numeric(column: pd.Series, options: ReadOptions) -> bool:
    """Whether most of its first cells are numbers, with or without a unit, or states such as on and off."""
    if column.dtype.kind in "biufMm":
        return column.dtype.kind in "biuf"
    blanks, first = _blanks(options), column.iloc[:200].dropna()
    cells = [str(cell).strip() for cell in (first if len(first) else column.dropna().iloc[:200]).tolist()]
    cells = [cell for cell in cells if cell not in blanks]
    numbers = {cell for cell in set(cells) if _LIKE_A_NUMBER.fullmatch(cell) or _split_unit(cell)[1]}
    states = {cell for cell in set(cells) if cell.casefold() in STATES}
    # One state beside a few other words is a category, such as a mode that can be off.
    usable = numbers | states if numbers or len(states) > 1 or len(set(cells)) == 1 else set()
    return len(cells) > 0 and 2 * sum(cell in usable for cell in cells) >= len(cells)


def _blanks(options: ReadOptions) -> set[str]:
    return {*_BLANKS, *map(str, as_list(options.missing))}


def _split_unit(cell: str) -> tuple[str, str | None]:
    match = _WITH_UNIT.fullmatch(cell)
    unit = match and (match["before"] or match["after"])
    return (match["sign"] + match["number"], unit) if match and unit and is_known(unit) else (cell, None)


def parse_numbers(column: pd.Series, options: ReadOptions) -> Numbers:
    if column.dtype.kind in "biuf":
        return Numbers(column.to_numpy(np.float32 if column.dtype == np.float32 else np.float64, na_value=np.nan))
    codes, cells = pd.factorize(column.astype("str"))
    text = pd.Series(cells, dtype="str").str.normalize("NFKC").str.strip().str.replace("−", "-")
    text, units = text.mask(text.isin(_blanks(options))), None
    if (worded := text.str.contains(r"[^\d\s.,'()eE+-]|^[eE]")).any():
        pairs = [_split_unit(STATES.get(cell.casefold(), cell)) for cell in text[worded].tolist()]
        text[worded], units = [number for number, _ in pairs], np.full(len(text) + 1, None)
        units[np.flatnonzero(worded)] = [unit for _, unit in pairs]
    text = text.str.replace(r"^\((.+)\)$|^([\d.,' ]+)-$", r"-\1\2", regex=True)  # as accountants write negatives
    text = text.mask(text.str.fullmatch(r"-?\d{1,3}([ ']\d{3})+([.,]\d+)?"), text.str.replace(r"[ ']", "", regex=True))
    # A comma marks decimals or thousands only where some cell leaves no doubt.
    if text.str.fullmatch(r"-?(0|\d{4,}),\d+|-?\d+,(\d\d?|\d{4,})|-?\d{1,3}(\.\d{3})+,\d+").any():
        no_commas = text.mask(text.str.contains(r"\.\d{3}$"), "?")  # 1.234 stays ambiguous
        text = text.str.replace(r"\.(\d{3})", r"\1", regex=True).where(text.str.contains(","), no_commas)
        text = text.str.replace(",", ".")
    elif text.str.fullmatch(r"-?\d{1,3}((,\d{3})+\.\d+|(,\d{3}){2,})").any():
        text = text.str.replace(r",(\d{3})", r"\1", regex=True)
    numbers = pd.to_numeric(text, errors="coerce")
    # A blank cell has the code -1, which finds the entry added at the end.
    values, unread = numbers.to_numpy(np.float64, na_value=np.nan), (numbers.isna() & text.notna()).to_numpy()
    unread_cells = np.append(unread, False)[codes] if unread.any() else None
    cell_units = units[codes] if units is not None and any(units) else None
    return Numbers(np.append(values, np.nan)[codes], unread_cells, cell_units)


def not_a_number(column: pd.Series, unread: np.ndarray, source: str) -> InputError:
    row = int(unread.argmax())
    return InputError(
        f"{source}: {column.name} holds {column.iloc[row]!r} in row {column.index[row] + 1:,}, which is not a plain "
        "number. If it means no reading, give it as missing; to leave the column out, give exclude"
    )


def quality_scheme(column: pd.Series) -> str | None:
    """How a column marks readings as good or bad: "words", "opc" or "opc ua". None if its cells are no such marks."""
    marks = column.dropna().unique()[:64]
    if not len(marks):
        return None
    if column.dtype.kind not in "iuf":
        words = (str(mark).strip().casefold() for mark in marks)
        return "words" if all(_BAD_WORDS.fullmatch(word) or _GOOD_WORDS.fullmatch(word) for word in words) else None
    if marks.max() >= 2**30 and not (marks % 2**16).any():
        return "opc ua"
    return "opc" if 192 in marks and len(marks) < 16 and np.isin(marks, range(256)).all() else None


def bad_readings(column: pd.Series, scheme: str) -> np.ndarray:
    """True where the quality column marks a reading as bad. Uncertain readings are kept."""
    if scheme == "words":
        return column.astype("str").str.strip().str.fullmatch(_BAD_WORDS.pattern, case=False).to_numpy(bool)
    codes = pd.to_numeric(column, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    return codes < 64 if scheme == "opc" else codes >= 2**31


def mark_missing(values: np.ndarray, names: Sequence[str], options: ReadOptions, source: str, from_file: bool) -> None:
    """Set to NaN, in place, the values named as missing, or else a file's conventional sentinels."""
    if options.missing is not None:
        marks = pd.to_numeric(np.array(as_list(options.missing), object), errors="coerce")
        values[np.isin(values, marks.astype(values.dtype))] = np.nan
        return
    for name, channel in zip(names, values, strict=True) if from_file else ():
        for sentinel in _SENTINELS if np.fmin.reduce(channel, initial=0) <= max(_SENTINELS) else ():
            if (hits := channel == sentinel).any() and _lies_far_below(sentinel, channel[~hits & np.isfinite(channel)]):
                channel[hits] = np.nan
                note(f"{source}: {hits.sum():,} values of {sentinel:g} in {name} are taken as missing (see missing)")


def sentinels_below(usual: np.ndarray) -> list[float]:
    return [sentinel for sentinel in _SENTINELS if _lies_far_below(sentinel, usual)]


def _lies_far_below(sentinel: float, others: np.ndarray) -> bool:
    if not len(others):
        return True
    gap = others.min() - sentinel
    return bool(gap >= -sentinel / 2 and (others.min() >= 0 or gap > 5 * others.std()))
