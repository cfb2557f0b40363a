"""A date that is spread over columns, from the year down."""

import re

import numpy as np
import pandas as pd

from patchloom.reading.timing.dates import MONTHS

# Each part's names, and its least and largest value.
_PARTS = {
    "year": ("year|yyyy|yr|yy|jahr", 0, 2200),
    "month": ("month|mo|(?-i:MM)|monat", 1, 12),
    "quarter": ("quarter|qtr", 1, 4),
    "day": ("day|dd|dy", 1, 31),
    "day of year": ("doy|day[ _]?of[ _]?year", 1, 366),
    "hour": ("hour|hh|hr|hour[ _]?ending", 0, 24),
    "minute": ("minute|min|(?-i:mm)", 0, 60),
    "second": ("second|sec|ss", 0, 60),
}
_NAME = re.compile("|".join(f"#?({names})" for names, _, _ in _PARTS.values()), re.IGNORECASE)
WITHIN_A_DAY = {"hour": 3600.0, "minute": 60.0, "second": 1.0}


def part_named(name: str) -> str | None:
    match = _NAME.fullmatch(name)
    return match and list(_PARTS)[(match.lastindex or 1) - 1]


def find_parts(cells: pd.DataFrame, names: list[str]) -> dict[str, str]:
    """The column for each part of a date, from the year down to the first part that is missing."""
    named = {part: name for name in reversed(names) if (part := part_named(name))}

    def fits(part: str) -> bool:
        if part not in named:
            return False
        numbers = _numbers(cells[named[part]].dropna(), part)
        return bool(numbers.between(*_PARTS[part][1:]).all() and (part == "second" or not (numbers % 1).any()))

    if not fits("year"):
        return {}
    chains: list[list[str]] = [["month", "day"], ["day of year"], ["month"], ["quarter"], []]
    found = {part: named[part] for part in ("year", *next(chain for chain in chains if all(map(fits, chain))))}
    if not {"day", "day of year"} & set(found):  # a year or a month alone may be when a machine was built
        distinct = len(cells[list(found.values())].drop_duplicates())
        return found if cells[named["year"]].min() >= 1000 and distinct > max(2, len(cells) / 200) else {}
    for part in WITHIN_A_DAY:
        if not fits(part):
            break
        # "min" may be a minimum, "mm" rain and "hr" a heart rate. It is a time only if the rows repeat without it.
        doubtful = named[part].casefold() in ("min", "mm", "hr") and cells[named[part]].nunique() > 1
        if doubtful and cells.duplicated(list(found.values())).mean() < 0.1:
            break
        found[part] = named[part]
    return found


def dates_from(cells: pd.DataFrame, parts: dict[str, str]) -> pd.DatetimeIndex:
    numbers = {part: _numbers(cells[name], part) for part, name in parts.items()}
    year = numbers["year"] + np.select([numbers["year"] < 69, numbers["year"] < 100], [2000, 1900], 0)
    month = 3 * numbers["quarter"] - 2 if "quarter" in parts else numbers.get("month", 1)
    dates = pd.to_datetime(pd.DataFrame({"year": year, "month": month, "day": numbers.get("day", 1)}), errors="coerce")
    if "day of year" in parts:
        dates = dates + pd.to_timedelta(numbers["day of year"] - 1, "D")
    return pd.DatetimeIndex(dates)


def _numbers(column: pd.Series, part: str) -> pd.Series:
    numbers = pd.to_numeric(column, errors="coerce")
    if part != "month" or column.dtype.kind != "O":
        return numbers
    return numbers.fillna(column.astype("str").str[:3].str.lower().map(dict(zip(MONTHS, range(1, 13), strict=True))))
