"""Which columns tell the time. A guess needs both a name and values that fit it."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from patchloom.data.grid import same_rate
from patchloom.data.lengths import unit_seconds
from patchloom.data.units import split_unit
from patchloom.reading.options import ReadOptions, require_column
from patchloom.reading.table import Table
from patchloom.reading.timing.date_parts import WITHIN_A_DAY, find_parts, part_named
from patchloom.reading.timing.dates import EPOCH_UNITS, digits_format, holds_dates, is_time_of_day

DATE_WORD = re.compile(r"date|datum|day|month|period|ymd|yyyy", re.IGNORECASE)
_PLAIN_NAME = re.compile(
    r"_?((unix|epoch|utc|elapsed|relative)[ _]?)?(time|date|date[ _]?time|time[ _]?stamp|datenum|seconds|elapsed)"
    r"([ _](utc|elapsed|[numµ]?s|sec|seconds|min))?( #\d+)?",
    re.IGNORECASE,
)
_TIME_WORD = re.compile(
    r"time|stamp|elapsed|epoch|millis|micros|\bticks?\b|seconds|minutes|zeit|tiempo|\b[mu]?secs?\b"
    r"|^((?-i:t|tt|ms)|ts|ds|t[ _]([numµ]?s|sec|min))( #\d+)?$|^x[ _-]?(axis|value)",
    re.IGNORECASE,
)
_INITIAL = re.compile(r"t|t_.*|.*_t|(?-i:t[A-Z].*)", re.IGNORECASE)  # such a name is as often a temperature
_FRACTION = re.compile(r"frac(tion)?|sub_?sec(onds?)?", re.IGNORECASE)


class TimeColumns(NamedTuple):
    parts: dict[str, str]  # {"time": its column}, or the columns of "year", "month" and so on
    # Columns that are added to it, each with its unit in seconds, or as "text", "hhmm" or "hhmmss".
    added: dict[str, float | str]
    finer: str | None = None  # a running clock beside dates that are coarser than the rows
    copies: tuple[str, ...] = ()  # further time columns, which are not needed

    @property
    def used(self) -> list[str]:
        return [*self.parts.values(), *self.added, *([self.finer] if self.finer else [])]


def stated_unit(table: Table, name: str) -> float | None:
    """The seconds in one unit of a column, where the file or the column's name says."""
    return unit_seconds(table.unit(name) or "") or _unit_in_name(name)


@lru_cache(4096)
def _unit_in_name(name: str) -> float | None:
    words = re.findall(r"[A-Zµ]?[a-zµ]+|[A-Z]+(?![a-z])", split_unit(name)[0])
    units = map(unit_seconds, ("".join(words[-2:]), *words[-1:], *words[:1]))
    return next((unit for unit in units if unit and unit <= 3600), None)


def epoch_unit(number: float) -> str | None:
    """Each unit of Unix time puts the years 1995 to 2065 in a range of its own."""
    return next((name for name, unit in EPOCH_UNITS.items() if 8e8 < number * unit < 3e9), None)


def find_time_columns(head: Table, names: list[str], options: ReadOptions) -> TimeColumns | None:
    """Find the time columns among `names`, from the first rows of one device."""
    cells = head.cells
    numeric = {name for name in names if head.kinds[name] in "biuf"}
    dated = [name for name in names if name not in numeric and holds_dates(cells[name])]
    if dated[1:]:  # the dates of an export, or of a query's range, are the same in every row
        dated.sort(key=lambda name: cells[name].nunique() == 1)
    plain = [name for name in names if name not in dated and _PLAIN_NAME.fullmatch(split_unit(name)[0])]
    hinted = [name for name in names if name in numeric and name not in plain and _seems_a_clock(head, name, options)]
    hinted.sort(key=lambda name: not _TIME_WORD.search(split_unit(name)[0]))
    found = dated + plain + hinted

    hours = [name for name in found if name not in numeric and _holds_times_of_day(cells[name])]
    parts = {} if set(dated) - set(hours) else find_parts(cells, names)
    if len(parts) < 3 and "day of year" not in parts and found:
        parts = {}
    if options.time is not None:
        chosen = require_column("time", options.time, head.names, head.source)
        parts = parts if chosen in (*parts.values(), *hours) else {}
        found = [chosen, *(name for name in found if name != chosen)]
    if not parts and not found:
        return None
    columns = _in_parts(parts, hours) if parts else _date_and_time(cells, found, hours, options.time is not None)
    if len(names) > len(columns.used) + 1 and _repeats(cells, columns.used) > 0.1:
        columns = _with_finer(head, columns, [name for name in names if name in numeric], found)
    others = [name for name in found if name not in columns.used]
    return columns._replace(copies=tuple(name for name in others if name not in hinted or _is_second_clock(name)))


def _in_parts(parts: dict[str, str], hours: list[str]) -> TimeColumns:
    added: dict[str, float | str] = {name: WITHIN_A_DAY[part] for part, name in parts.items() if part in WITHIN_A_DAY}
    days = {part: name for part, name in parts.items() if name not in added}
    return TimeColumns(days, added or dict.fromkeys(hours[:1], "text"))


def _date_and_time(cells: pd.DataFrame, found: list[str], hours: list[str], chosen: bool) -> TimeColumns:
    """The first column that was found, or a date and a time of day as one."""
    if not hours:
        return TimeColumns({"time": found[0]}, {})
    days = [name for name in found if name not in hours and _holds_whole_days(cells[name])]
    if not days and hours[1:] and ":" not in str(cells[hours[0]].iloc[0]):  # 21.04.08 also looks like a time of day
        days, hours = hours[:1], hours[1:]
    others = (name for name in found if name not in days + hours and cells[name].dtype.kind not in "iuf")
    first = found[0] if chosen else next(others, found[0])
    if days and first in days + hours:
        day, hour = first if first in days else days[0], first if first in hours else hours[0]
        return TimeColumns({"time": day}, {hour: "text"})
    return TimeColumns({"time": first}, {})


def _numbers(column: pd.Series) -> np.ndarray:
    numbers = column.to_numpy(np.float64, na_value=np.nan)
    return numbers[~np.isnan(numbers)]


def _repeats(cells: pd.DataFrame, names: list[str]) -> float:
    """The share of rows that repeat an earlier row in these columns."""
    if len(names) > 1:
        return float(cells.duplicated(names).mean())
    return 1 - len(cells[names[0]].unique()) / len(cells)


def _seems_a_clock(head: Table, name: str, options: ReadOptions) -> bool:
    base, unit, first = split_unit(name)[0], head.unit(name), name == head.names[0] and len(head.names) > 1
    worded, initial = _TIME_WORD.search(base), _INITIAL.fullmatch(base)
    if unit and not unit_seconds(unit) and (len(base) < 3 or not worded):
        return False
    if worded or (unit and (first or initial)):
        numbers = _numbers(head.cells[name])
        if len(numbers) < (2 if len(base) < 6 else 5):
            return False
        return bool(epoch_unit(numbers[0])) or _rises(numbers, with_repeats=first or len(base) < 3)
    if initial:
        return _ticks_like_a_clock(_numbers(head.cells[name]), head.stated.rate or options.rate)
    nameless = first and (name in ("", "x", "X") or not head.named)
    if not nameless and not DATE_WORD.search(base):
        return False
    numbers = _numbers(head.cells[name])
    if digits_format(numbers, not nameless):
        return _rises(numbers, with_repeats=True) or _rises(-numbers, with_repeats=True)
    if not nameless or len(numbers) < 5 or not _rises(numbers):
        return False
    # A column with no name must be Unix time, or rise by fractions as evenly as only a clock does.
    return bool(epoch_unit(numbers[0])) or (head.stated.text and bool((numbers % 1).any()) and _is_even(numbers, 0.05))


def _ticks_like_a_clock(numbers: np.ndarray, rate: float | None) -> bool:
    """Tell a clock from a rising temperature: it ticks at the stated rate, from near zero, or in round intervals."""
    if not _rises(numbers):
        return False
    intervals = np.diff(numbers)
    usual = np.median(intervals)
    if rate:
        return usual == 1 or any(same_rate(usual * unit, 1 / rate, 0.05) for unit in EPOCH_UNITS.values())
    from_zero = abs(numbers[0]) < 0.15 * numbers[-1] and np.mean(intervals > 0) > 0.99
    # Times of beats or other events always rise, but by far less even amounts than a temperature does.
    of_events = len(intervals) > 100 and intervals.min() > 0 and np.median(np.abs(np.diff(intervals))) > 0.01 * usual
    if from_zero or of_events or epoch_unit(numbers[0]):
        return True
    return bool(_is_even(numbers, 0.01) and np.isclose(usual, float(f"{usual:.2g}")))


def _rises(numbers: np.ndarray, with_repeats: bool = False) -> bool:
    intervals = np.diff(numbers)
    intervals = intervals[intervals != 0] if with_repeats and np.count_nonzero(intervals) > 2 else intervals
    return bool((intervals > 0).sum() >= max(1, 0.9 * len(intervals)))


def _is_even(numbers: np.ndarray, tolerance: float) -> bool:
    intervals = np.diff(numbers)
    return bool(np.mean(np.abs(intervals / np.median(intervals) - 1) < tolerance) > 0.95)


def _is_second_clock(name: str) -> bool:
    """Beside a clock, a rising T is a temperature."""
    return bool(_TIME_WORD.search(split_unit(name)[0]) or DATE_WORD.search(name) or name.startswith("t"))


def _holds_times_of_day(column: pd.Series) -> bool:
    if column.dtype.kind != "O":
        return column.dtype.kind == "m"
    text = str(column.iloc[0]).strip()
    return is_time_of_day(text) or bool(re.fullmatch(r"\d\d?\.\d\d\.\d\d", text) and "dat" not in column.name.lower())


def _holds_whole_days(column: pd.Series) -> bool:
    if column.dtype.kind == "M":
        return bool((column.dt.normalize() == column).all())
    if column.dtype.kind in "iuf":
        numbers = _numbers(column)
        return "date" in column.name.casefold() and not (numbers % 1).any() and numbers.max(initial=0) < 1e8
    return ":" not in str(column.iloc[0])


def _with_finer(head: Table, columns: TimeColumns, numeric: list[str], found: list[str]) -> TimeColumns:
    """Where times repeat, add the columns that tell those rows apart."""
    cells = head.cells
    for name in numeric:
        if name not in columns.used and (unit := _counts_within(head, name, columns, name in found)):
            columns = columns._replace(added=columns.added | {name: unit})
    others = [name for name in found if name not in columns.used]
    finest = min(others, key=lambda name: _repeats(cells, [name]), default=None)
    if finest is None or _repeats(cells, [finest]) > _repeats(cells, columns.used) - 0.1:
        return columns
    main = cells[columns.used[0]]
    dated = main.dtype.kind not in "iuf" or epoch_unit(main.max()) is not None
    if dated and finest in numeric and not epoch_unit(cells[finest].max()):
        return columns._replace(finer=finest)
    return TimeColumns({"time": finest}, {})


def _counts_within(head: Table, name: str, columns: TimeColumns, timely: bool) -> float | str | None:
    """The unit of a column that counts up within each repeated time, and starts again with the next."""
    unit = WITHIN_A_DAY.get(part_named(name) or "") or (1.0 if _FRACTION.fullmatch(name) else _unit_in_name(name))
    if not unit and not (timely and not columns.added and _holds_whole_days(head.cells[columns.used[0]])):
        return None
    numbers, same = _numbers(head.cells[name]), head.cells.duplicated(columns.used).to_numpy()[1:]
    if len(numbers) < len(head) or numbers.min() < 0:
        return None
    rises = np.diff(numbers)
    if not rises[same].any() or np.mean(rises[same] >= 0) < 0.9 or (not same.all() and np.mean(rises[~same] < 0) < 0.5):
        return None
    if unit:
        return unit if numbers.max() * unit <= (86_400 if unit >= 1 else 1) else None
    if (numbers % 100 >= 60).any() or (numbers % 10_000 >= 6000).any():
        return 1.0
    short = numbers.max() <= 2400 and not same.all()
    return 3600.0 if short and numbers.max() <= 24 else "hhmm" if short else "hhmmss"
