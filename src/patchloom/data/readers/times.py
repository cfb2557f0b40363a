"""Finding a table's time column, and reading its dates or numbers."""

import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from patchloom.data.clock import Clock, from_timestamps, nominal_rate
from patchloom.data.grid import same_rate
from patchloom.data.lengths import describe_rate, unit_seconds
from patchloom.data.readers.options import ReadOptions, require_column
from patchloom.data.recording import ordered_rows
from patchloom.data.units import split_unit
from patchloom.errors import InputError
from patchloom.feedback import note

_TIME_NAME = re.compile(
    r"(?:(?:unix|epoch|utc|elapsed|relative)[ _]?)?(?:time|date|date[ _]?time|time[ _]?stamp|t|ts|ds|seconds|elapsed)"
    r"(?:[ _](?:utc|elapsed|(?P<unit>[numµ]?s|sec|seconds|min)))?"
)
_EPOCH_UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


class DateFormat(NamedTuple):
    form: str  # "native", "spreadsheet", a unit since 1970, "ISO8601" or a strptime format
    zoned: bool = False


def time_columns(table: pd.DataFrame, options: ReadOptions, source: str) -> list[str]:
    """Every column that tells the time, the one to use first. None of them is a channel."""
    dated = [name for name in table if _holds_dates(table[name])]
    named = [name for name in table if name not in dated and _counts_time(name, table[name])]
    # Dates that repeat are coarser than a column of seconds beside them.
    found = named + dated if named and dated and table[dated[0]].head(100).duplicated().mean() > 0.2 else dated + named
    if options.time is None:
        return found
    chosen = require_column("time", options.time, list(table), source)
    return [chosen, *(name for name in found if name != chosen)]


def _holds_dates(column: pd.Series) -> bool:
    if column.dtype.kind in "Mm" or isinstance(column.dtype, pd.PeriodDtype):
        return True
    if column.dtype.kind != "O" or (row := column.first_valid_index()) is None:
        return False
    text = str(column[row]).strip()
    return _is_time_of_day(text) or (len(re.findall(r"\d+", text)) > 1 and bool(_formats(text)))


def _counts_time(name: str, column: pd.Series) -> bool:
    base, unit = split_unit(name)
    if not _TIME_NAME.fullmatch(base.casefold()) or (
        unit and base.casefold() in ("t", "ts") and not unit_seconds(unit)
    ):
        return False
    if len(base) > 2:
        return True
    # "T" is as often a temperature: it is the time only if it keeps rising.
    return column.dtype.kind in "iuf" and (column.diff() > 0).sum() >= max(1, 0.9 * (column.count() - 1))


def _is_time_of_day(text: str) -> bool:
    return bool(re.fullmatch(r"\d{1,3}:\d\d(:\d\d([.,]\d+)?)?( ?[AP]M)?", text, re.IGNORECASE))


def _formats(text: str) -> list[str]:
    """The formats that a date could be in: month first, then day first."""
    if re.fullmatch(r"[-+]?\d*[.,]?\d*(e[-+]?\d+)?", text, re.IGNORECASE) and not re.fullmatch(r"\d{8}", text):
        return []
    if re.match(r"\d{4}-\d\d(-\d\d([T ]\d|$)|$)", text):
        return ["ISO8601"]
    # pandas guesses no two-digit year, so the guess is made on a four-digit one.
    full = re.sub(r"^(\d\d?([-/.])(?:\d\d?|[A-Za-z]{3})\2)(\d\d)\b", r"\g<1>20\3", text)
    full = re.sub(r"(?i)\b\d\d?(:\d\d[\d:.]* ?)[AP]M", r"11\1AM", full)  # nor is it reliable after noon
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(full, dayfirst=first) for first in (False, True)]
    short_year = bool(re.match(r"\d\d?([-/.])\w{1,3}\1\d\d\b", text))
    found = [guess.replace("%Y", "%y") if short_year else guess for guess in guesses if guess and "%d" in guess]
    return list(dict.fromkeys(guess for guess in found if not re.match(r"%Y.?%d", guess)))


def read_clock(
    table: pd.DataFrame, columns: list[str], options: ReadOptions, source: str, live: bool = False
) -> tuple[Clock, np.ndarray | slice, np.ndarray | None, float | None]:
    """A table's clock, its rows in time order, their seconds (None for evenly spaced), and the rate.

    `live` rows are the first of a stream, which counts and reports its own disorder.
    """
    if not columns:
        return Clock(), slice(None), None, options.rate or options.assumed_rate
    name, column = columns[0], time_column(table, columns)
    if (blank := column.isna()).any():
        raise InputError(f"{source}: {blank.sum():,} rows have no {name}, the first being row {blank.idxmax() + 1:,}")
    stamps = _timestamps(column, name, options, source)
    if stamps is not None:
        raw = stamps.asi8
    elif column.dtype.kind in "iuf":
        raw = column.to_numpy(np.float64)
    else:
        raw = _elapsed(column, name, source)

    known_rate = options.rate or options.assumed_rate
    if known_rate and len(raw) > 1 and (np.diff(raw) >= 0).all() and np.mean(np.diff(raw) == 0) > 0.1:
        note(f"{source}: {name} is coarser than the samples, which are taken at {describe_rate(known_rate)}")
        return Clock(name, None if stamps is None else stamps[0]), slice(None), None, known_rate
    rows = np.unique(raw, return_index=True)[1] if live else ordered_rows(raw, source)
    if stamps is not None:
        clock, seconds = from_timestamps(stamps[rows], name)
    else:
        clock = Clock(name, unit=_unit(name, raw[rows], options) if column.dtype.kind in "iuf" else 1.0)
        seconds = raw[rows] * clock.unit
    rate = 1 / clock.calendar_step if clock.calendar else nominal_rate(seconds)
    if rate and options.rate and not same_rate(rate, options.rate):
        note(f"{source}: {name} gives {describe_rate(rate)}, which is used instead of the given rate")
    return clock, rows, seconds, rate or known_rate


def time_column(table: pd.DataFrame, columns: list[str]) -> pd.Series:
    """The time column, or a date column and a time-of-day column as one."""
    if len(columns) == 1:
        return table[columns[0]]
    pair = sorted(columns[:2], key=lambda name: _is_time_of_day(str(table[name].iloc[0]).strip()))
    first, last = (str(table[name].iloc[0]).strip() for name in (pair[0], pair[-1]))
    if _is_time_of_day(last) and ":" not in first and _formats(first):
        return table[pair[0]].astype("str").str.strip() + " " + table[pair[1]].astype("str").str.strip()
    return table[columns[0]]


def _timestamps(column: pd.Series, name: str, options: ReadOptions, source: str) -> pd.DatetimeIndex | None:
    dates = date_format(column, name, options, source)
    if dates is None:
        return None
    try:
        stamps = parse_dates(column, dates)
    except ValueError as error:
        raise InputError(f"{source}: {name} cannot be read as dates: {error}") from error
    if stamps.hasnans:
        raise _not_a_date(column, int(stamps.isna().argmax()), name, source)
    return stamps.tz_convert(pd.Timestamp(column.iloc[-1].strip()).tz) if dates.zoned else stamps


def _not_a_date(column: pd.Series, row: int, name: str, source: str) -> InputError:
    return InputError(
        f"{source}: {name} holds {str(column.iloc[row]).strip()!r} in row {column.index[row] + 1:,}, which is not a "
        "date like the others; write them all as 2024-01-31 12:00:00"
    )


def date_format(
    column: pd.Series, name: str, options: ReadOptions, source: str, live: bool = False
) -> DateFormat | None:
    """How a column spells its dates; None if it holds plain numbers, durations or times of day."""
    if column.dtype.kind == "M" or isinstance(column.dtype, pd.PeriodDtype):
        return DateFormat("native")
    if column.dtype.kind in "iuf":
        if "date" in name.casefold() and column.between(19000101, 21001231).all() and (column % 1 == 0).all():
            return DateFormat("%Y%m%d")
        if _are_spreadsheet_dates(column, name, options, source):
            return DateFormat("spreadsheet")
        # Any unit puts the years 1995 to 2065 in a range of its own.
        typical = column.head(3).median()
        return next((DateFormat(unit) for unit, scale in _EPOCH_UNITS.items() if 8e8 < typical / scale < 3e9), None)
    if column.dtype.kind == "m" or _is_time_of_day(str(column.iloc[0]).strip()):
        return None
    return _text_format(column, name, options, source, live)


def parse_dates(column: pd.Series, dates: DateFormat) -> pd.DatetimeIndex:
    """NaT for whatever does not fit the format."""
    if isinstance(column.dtype, pd.PeriodDtype):
        return pd.DatetimeIndex(column.dt.to_timestamp())
    if column.dtype.kind == "M":
        return pd.DatetimeIndex(column)
    if dates.form == "spreadsheet":
        days = pd.to_numeric(column, errors="coerce")
        return pd.DatetimeIndex(pd.to_datetime(days, unit="D", origin="1899-12-30", errors="coerce")).round("s")
    if dates.form in _EPOCH_UNITS:
        ticks = pd.to_numeric(column, errors="coerce")
        stamps = pd.DatetimeIndex(pd.to_datetime(ticks, unit=dates.form, errors="coerce"))
        return stamps.round("us").as_unit("us") if ticks.dtype.kind == "f" else stamps
    text = column.astype("str").str.strip()
    text = text.str.removesuffix(".0") if column.dtype.kind == "f" else text
    form = "ISO8601" if dates.form == "native" else dates.form
    return pd.DatetimeIndex(pd.to_datetime(text, format=form, errors="coerce", utc=dates.zoned))


def _are_spreadsheet_dates(column: pd.Series, name: str, options: ReadOptions, source: str) -> bool:
    """Days since 1900 lie in the same range as seconds since midnight, so only the name can settle it."""
    if not column.between(25_000, 60_000).all() or split_unit(name)[1]:
        return False
    if "date" in name.casefold():
        return True
    per_day = 1 / (column.diff().median() or 1)
    if not options.rate and np.isclose(per_day, [24, 48, 96, 144, 288, 1440, 86_400], rtol=0.002).any():
        raise InputError(
            f"{source}: {column.iloc[0]} in {name} may be a spreadsheet date or seconds; name the column 'date' or "
            "'time (s)'"
        )
    return False


def _text_format(column: pd.Series, name: str, options: ReadOptions, source: str, live: bool) -> DateFormat:
    first = str(column.iloc[0]).strip()
    zoned = bool(re.search(r":\d\d(\.\d+)? ?(Z|[-+]\d\d(:?\d\d)?)$", first))
    formats = [DateFormat(form, zoned) for form in _formats(first)]
    if not formats:
        raise _not_a_date(column, 0, name, source)
    if len(formats) == 1:
        return formats[0]
    if options.dayfirst is not None or re.match(r"\d+\.\d+\.", first):
        return formats[options.dayfirst is not False]  # dotted dates have the day first wherever they are used
    readings = [parse_dates(column, dates).dropna() for dates in formats]
    if len(readings[0]) != len(readings[1]):
        return formats[len(readings[1]) > len(readings[0])]
    if readings[0].equals(readings[1]) and not live:  # a stream goes on to dates where the order matters
        return formats[0]
    # Reading days as months tears even rows apart, unless each row is a day or a month after the last.
    spans = [reading.max() - reading.min() for reading in readings]
    even = [len(set(np.diff(reading.unique().sort_values().asi8))) == 1 for reading in readings]
    if sum(even) != 1 or spans[even.index(True)] / len(column) >= pd.Timedelta(hours=12):
        raise InputError(
            f"{source}: {column.iloc[-1]!r} in {name} may have the day or the month first; give dayfirst "
            "(--dayfirst or --monthfirst)"
        )
    return formats[even.index(True)]


def elapsed_seconds(column: pd.Series) -> np.ndarray:
    """Seconds from durations or times of day in 24 hours; NaN for anything else."""
    if column.dtype.kind == "m":
        return column.dt.total_seconds().to_numpy()
    text = column.astype("str").str.strip().str.replace(",", ".").str.replace(r"^(\d+:\d\d)$", r"\1:00", regex=True)
    return pd.to_timedelta(text.mask(text.str.contains("(?i)m")), errors="coerce").dt.total_seconds().to_numpy()


def _elapsed(column: pd.Series, name: str, source: str) -> np.ndarray:
    """Counting on past midnight."""
    seconds = elapsed_seconds(column)
    if np.isnan(seconds).any():
        raise InputError(f"{source}: {name} must hold times of day in 24 hours, such as 13:05:00")
    if column.dtype.kind == "m":
        return seconds
    return seconds + 86_400 * np.concatenate([[0], (np.diff(seconds) < -43_200).cumsum()])


def _unit(name: str, numbers: np.ndarray, options: ReadOptions) -> float:
    """Seconds in one unit of a numeric time column: as its name says, else as the given rate implies, else one."""
    base, bracketed = split_unit(name)
    match = _TIME_NAME.fullmatch(base.casefold())
    if stated := unit_seconds(bracketed or (match and match["unit"]) or ""):
        return stated
    per_unit, rate = nominal_rate(numbers), options.rate or options.assumed_rate
    if not rate or not per_unit:
        return 1.0
    nearest = min((1.0, 1e-3, 1e-6, 1e-9), key=lambda unit: abs(np.log(per_unit / unit / rate)))
    if same_rate(per_unit / nearest, rate):
        return nearest
    # Steps of exactly one are sample numbers. Any other rate than a model's own is real, and gets resampled.
    return per_unit / rate if options.rate or (per_unit == 1 and rate > 1) else nearest
