"""Finding a table's time column, and reading its dates or numbers."""

import re
import warnings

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
    table: pd.DataFrame, columns: list[str], options: ReadOptions, source: str
) -> tuple[Clock, np.ndarray | slice, np.ndarray | None, float | None]:
    """A table's clock, its rows in time order, their seconds (None for evenly spaced), and the rate."""
    if not columns:
        return Clock(), slice(None), None, options.rate or options.assumed_rate
    name, column = columns[0], _joined(table, columns)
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
    rows = ordered_rows(raw, source)
    if stamps is not None:
        clock, seconds = from_timestamps(stamps[rows], name)
    else:
        clock = Clock(name, unit=_unit(name, raw[rows], options) if column.dtype.kind in "iuf" else 1.0)
        seconds = raw[rows] * clock.unit
    rate = 1 / clock.calendar_step if clock.calendar else nominal_rate(seconds)
    if rate and options.rate and not same_rate(rate, options.rate):
        note(f"{source}: {name} gives {describe_rate(rate)}, which is used instead of the given rate")
    return clock, rows, seconds, rate or known_rate


def _joined(table: pd.DataFrame, columns: list[str]) -> pd.Series:
    """The time column, or a date column and a time-of-day column as one."""
    pair = sorted(columns[:2], key=lambda name: _is_time_of_day(str(table[name].iloc[0]).strip()))
    first, last = (str(table[name].iloc[0]).strip() for name in (pair[0], pair[-1]))
    if _is_time_of_day(last) and ":" not in first and _formats(first):
        return table[pair[0]].astype("str").str.strip() + " " + table[pair[1]].astype("str").str.strip()
    return table[columns[0]]


def _timestamps(column: pd.Series, name: str, options: ReadOptions, source: str) -> pd.DatetimeIndex | None:
    if isinstance(column.dtype, pd.PeriodDtype):
        return pd.DatetimeIndex(column.dt.to_timestamp())
    if column.dtype.kind == "M":
        return pd.DatetimeIndex(column)
    if column.dtype.kind in "iuf":
        if "date" in name.casefold() and column.between(19000101, 21001231).all() and (column % 1 == 0).all():
            return _parse_dates(column.astype(np.int64).astype("str"), name, options, source)
        if _are_spreadsheet_dates(column, name, options, source):
            return pd.DatetimeIndex(pd.to_datetime(column, unit="D", origin="1899-12-30")).round("s")
        # Any unit puts the years 1995 to 2065 in a range of its own.
        unit = next((unit for unit, scale in _EPOCH_UNITS.items() if 8e8 < column.min() / scale < 3e9), None)
        if unit is None:
            return None
        stamps = pd.DatetimeIndex(pd.to_datetime(column, unit=unit))
        return stamps.round("us") if column.dtype.kind == "f" else stamps
    if column.dtype.kind == "m" or _is_time_of_day(str(column.iloc[0]).strip()):
        return None
    return _parse_dates(column.astype("str").str.strip(), name, options, source)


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


def _parse_dates(text: pd.Series, name: str, options: ReadOptions, source: str) -> pd.DatetimeIndex:
    zoned = bool(re.search(r":\d\d(\.\d+)? ?(Z|[-+]\d\d(:?\d\d)?)$", text.iloc[0]))
    formats = _formats(text.iloc[0])
    if len(formats) == 2 and (options.dayfirst is not None or re.match(r"\d+\.\d+\.", text.iloc[0])):
        formats = [formats[options.dayfirst is not False]]  # dotted dates have the day first wherever they are used
    try:
        readings = [pd.DatetimeIndex(pd.to_datetime(text, format=form, errors="coerce", utc=zoned)) for form in formats]
    except ValueError as error:
        raise InputError(f"{source}: {name} cannot be read as dates: {error}") from error
    whole = [reading for reading in readings if not reading.hasnans]
    if not whole:
        row = max((int(reading.isna().argmax()) for reading in readings), default=0)
        raise InputError(
            f"{source}: {name} holds {text.iloc[row]!r} in row {text.index[row] + 1:,}, which is not a date like the "
            "others; write them all as 2024-01-31 12:00:00"
        )
    if len(whole) == 2 and not whole[0].equals(whole[1]):
        # Reading days as months tears even rows apart, unless each row is a day or a month after the last.
        spans = [reading.max() - reading.min() for reading in whole]
        even = [np.ptp(np.diff(reading.unique().sort_values().asi8)) == 0 for reading in whole]
        if sum(even) != 1 or spans[even.index(True)] / len(text) >= pd.Timedelta(hours=12):
            raise InputError(
                f"{source}: {text.iloc[-1]!r} in {name} may have the day or the month first; give dayfirst "
                "(--dayfirst or --monthfirst)"
            )
        whole = [whole[even.index(True)]]
    return whole[0].tz_convert(pd.Timestamp(text.iloc[-1]).tz) if zoned else whole[0]


def _elapsed(column: pd.Series, name: str, source: str) -> np.ndarray:
    """Seconds from durations or times of day, counting on past midnight."""
    if column.dtype.kind == "m":
        return column.dt.total_seconds().to_numpy()
    text = column.astype("str").str.strip().str.replace(",", ".").str.replace(r"^(\d+:\d\d)$", r"\1:00", regex=True)
    seconds = pd.to_timedelta(text, errors="coerce").dt.total_seconds().to_numpy()
    if np.isnan(seconds).any() or text.str.contains("(?i)m").any():
        raise InputError(f"{source}: {name} must hold times of day in 24 hours, such as 13:05:00")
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
