"""Finding a table's time column, and reading its dates or numbers."""

import re
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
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
_TIME_WORD = re.compile(
    r"time|stamp|elapsed|epoch|millis|micros|\bticks?\b|seconds|minutes|zeit|tiempo|\bsecs?\b", re.I
)
_DATE_PARTS = [
    ("year", "yyyy", "yr"),
    ("month", "mo"),
    ("day", "dd", "dy"),
    ("hour", "hh", "hr"),
    ("minute", "min"),
    ("second", "sec", "ss"),
]
_EPOCH_UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


class DateFormat(NamedTuple):
    form: str  # "native", "spreadsheet", a unit since 1970, "ISO8601" or a strptime format
    zoned: bool = False


def time_columns(table: pd.DataFrame, options: ReadOptions, source: str) -> list[str]:
    """Every column that tells the time, the one to use first. None of them is a channel."""
    head = table.head(1000)
    dated = [name for name in head if _holds_dates(head[name])]
    named = [name for name in head if name not in dated and _counts_time(name, head)]
    # Dates that repeat are coarser than a column of seconds beside them.
    found = named + dated if named and dated and head[dated[0]].head(100).duplicated().mean() > 0.2 else dated + named
    found.sort(key=lambda name: name in named and not _TIME_NAME.fullmatch(split_unit(name)[0].casefold()))
    if not found and _looks_like_a_clock(head):
        found = [head.columns[0]]
    parts = [name for part in _DATE_PARTS for name in head if name.casefold().lstrip("#") in part]
    if not dated and _are_date_parts(parts):
        found = parts + [name for name in found if name not in parts]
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


def _counts_time(name: str, table: pd.DataFrame) -> bool:
    (base, unit), column = split_unit(name), table[name]
    plain = _TIME_NAME.fullmatch(base.casefold())
    if plain and len(base) > 2:
        return True
    if column.dtype.kind not in "iuf" or (plain and unit and not unit_seconds(unit)):
        return False
    # "T" is as often a temperature, and "run time" a measurement: each is the time only if it keeps rising.
    hinted = _TIME_WORD.search(base) or (name == table.columns[0] and unit and unit_seconds(unit))
    return bool(plain or (hinted and len(column) > 4 and len(table.columns) > 1)) and _rises(column)


def _rises(column: pd.Series) -> bool:
    steps = np.diff(column.dropna().to_numpy(np.float64))
    return (steps > 0).sum() >= max(1, 0.9 * len(steps))


def _looks_like_a_clock(table: pd.DataFrame) -> bool:
    """A first column with no telling name must be Unix time, or rise as evenly as only a clock does."""
    if (
        table.shape[1] < 2
        or len(table) < 5
        or (column := table.iloc[:, 0]).dtype.kind not in "iuf"
        or not _rises(column)
    ):
        return False
    name, values = table.columns[0].casefold(), column.dropna().to_numpy(np.float64)
    if re.fullmatch(r"x[ _-]?(axis|value)", name):
        return True
    steps = np.diff(values)
    even = np.abs(steps / np.median(steps) - 1).max() < 0.05 and (values % 1).any()
    unix = any(8e8 < values[0] / scale < 3e9 for scale in _EPOCH_UNITS.values())
    return bool((name == "x" or not table.attrs.get("named", True)) and (unix or (even and table.attrs.get("text"))))


def _are_date_parts(columns: list[str]) -> bool:
    return len(columns) > 2 and all(
        name.casefold().lstrip("#") in part for name, part in zip(columns[:3], _DATE_PARTS, strict=False)
    )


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
        return Clock(), slice(None), None, _stated_rate(table, options, source)
    name, column, stamps, raw = _raw_times(table, columns, options, source)
    known_rate = _stated_rate(table, options, source)
    if known_rate and len(raw) > 1 and (np.diff(raw) >= 0).all() and np.mean(np.diff(raw) == 0) > 0.1:
        note(f"{source}: {name} is coarser than the samples, which are taken at {describe_rate(known_rate)}")
        return Clock(name, None if stamps is None else stamps[0]), slice(None), None, known_rate
    rows = np.unique(raw, return_index=True)[1] if live else ordered_rows(raw, source)
    if stamps is not None:
        clock, seconds = from_timestamps(stamps[rows], name)
    else:
        clock = Clock(
            name,
            unit=_unit(name, raw[rows], replace(options, rate=options.rate or table.attrs.get("rate")))
            if column.dtype.kind in "iuf"
            else 1.0,
        )
        seconds = raw[rows] if clock.unit == 1 else raw[rows] * clock.unit
    rate = 1 / clock.calendar_step if clock.calendar else nominal_rate(seconds)
    if rate and options.rate and not same_rate(rate, options.rate):
        note(f"{source}: {name} gives {describe_rate(rate)}, which is used instead of the given rate")
    return clock, rows, seconds, rate or known_rate


def _stated_rate(table: pd.DataFrame, options: ReadOptions, source: str) -> float | None:
    """A file's own setting may be misread or rounded, so a given rate wins over it."""
    stated = table.attrs.get("rate")
    if stated and options.rate and not same_rate(stated, options.rate):
        note(f"{source} says {describe_rate(stated)}, but the given rate is used")
    return options.rate or stated or options.assumed_rate


def _raw_times(
    table: pd.DataFrame, columns: list[str], options: ReadOptions, source: str
) -> tuple[str, pd.Series, pd.DatetimeIndex | None, np.ndarray]:
    """The time column's name and cells, its dates if it has any, and numbers that put its rows in order."""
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

    return name, column, stamps, raw


def read_instants(
    table: pd.DataFrame, columns: list[str], options: ReadOptions, source: str
) -> tuple[Clock, np.ndarray]:
    """The clock, and the seconds of every row, for rows that need not be in order or at different times."""
    name, column, stamps, raw = _raw_times(table, columns, options, source)
    _, firsts, places = np.unique(raw, return_index=True, return_inverse=True)
    if stamps is not None:
        clock, seconds = from_timestamps(stamps[firsts], name)
        return clock, seconds[places]
    clock = Clock(
        name, unit=_unit(name, raw[firsts], replace(options, assumed_rate=None)) if column.dtype.kind in "iuf" else 1.0
    )
    return clock, raw * clock.unit


def time_column(table: pd.DataFrame, columns: list[str]) -> pd.Series:
    """The time column, or a date column and a time-of-day column as one."""
    if len(columns) == 1:
        return table[columns[0]]
    if _are_date_parts(columns):
        words = {part[0]: name for part in _DATE_PARTS for name in columns if name.casefold().lstrip("#") in part}
        return pd.to_datetime(pd.DataFrame({word: table[name] for word, name in words.items()}), errors="coerce")
    firsts = {name: str(table[name].iloc[0]).strip() for name in columns[:2]}
    dotted = [
        name
        for name, text in firsts.items()
        if re.fullmatch(r"\d\d?\.\d\d\.\d\d", text) and "dat" not in name.casefold()
    ]
    pair = sorted(firsts, key=lambda name: (_is_time_of_day(firsts[name]), name in dotted))
    if (
        (_is_time_of_day(firsts[pair[1]]) or pair[1] in dotted)
        and ":" not in firsts[pair[0]]
        and _formats(firsts[pair[0]])
    ):
        day, time = (table[name].astype("str").str.strip() for name in pair)
        return day + " " + (time.str.replace(".", ":") if pair[1] in dotted else time)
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
    if form == "ISO8601" and len(text) > 10_000:
        with suppress(pa.ArrowInvalid):  # Arrow is ten times as fast, but stops at any odd cell
            return pd.DatetimeIndex(pa.array(text).cast(pa.timestamp("us", "UTC" if dates.zoned else None)).to_pandas())
    return pd.DatetimeIndex(pd.to_datetime(text, format=form, errors="coerce", utc=dates.zoned))


def _are_spreadsheet_dates(column: pd.Series, name: str, options: ReadOptions, source: str) -> bool:
    """Days since 1900 lie in the same range as seconds since midnight, so only the name can settle it."""
    if split_unit(name)[1] or not 25_000 <= column.iloc[0] <= 60_000 or not column.between(25_000, 60_000).all():
        return False
    if "date" in name.casefold():
        return True
    per_day = 1 / (column.head(10_000).drop_duplicates().diff().median() or 1)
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
    if len(formats) == 2 and (options.dayfirst is not None or re.match(r"\d+\.\d+\.", first)):
        formats = [formats[options.dayfirst is not False]]  # dotted dates have the day before the month everywhere
    usual = len(formats)
    if short := re.match(r"%[dm](\W)%[dm]\W%y", formats[0].form):  # 21.04.08 may also begin with its year
        formats.append(DateFormat(f"%y{short[1]}%m{short[1]}%d{formats[0].form[short.end() :]}", zoned))
    if len(formats) == 1:
        return formats[0]
    readings = [parse_dates(column.iloc[:: 1 + len(column) // 20_000], dates).dropna() for dates in formats]
    fitting = [index for index, reading in enumerate(readings) if len(reading) == max(map(len, readings))]
    # A wrong reading tears the rows apart at midnight. That tells nothing where each row is a day or a month on.
    paths = sorted((np.abs(np.diff(readings[index].as_unit("ms").asi8)).sum(), index) for index in fitting)
    if paths[1:] and 5 * paths[0][0] < paths[1][0] and paths[0][0] / len(column) < 12 * 3_600_000:
        return formats[paths[0][1]]
    fitting = [index for index in fitting if index < usual] or fitting
    # A stream goes on to dates where the order matters.
    if len(fitting) > 1 and (live or not readings[0].equals(readings[1])):
        raise InputError(
            f"{source}: {column.iloc[-1]!r} in {name} may have the day or the month first; give dayfirst "
            "(--dayfirst or --monthfirst)"
        )
    return formats[fitting[0]]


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
    worded = re.search(
        r"(?:^|[ _/]|(?<=[a-z])(?=[A-Z]))((?i:[numµ]s|millis|micros|minutes?|min|hours?))(?i:econds?)?$", base
    )
    spelled = worded and {"millis": "ms", "micros": "us"}.get(worded[1].lower(), worded[1])
    if stated := unit_seconds(bracketed or (match and match["unit"]) or spelled or ""):
        return stated
    per_unit, rate = nominal_rate(numbers), options.rate or options.assumed_rate
    if not rate or not per_unit:
        return 1.0
    nearest = min((1.0, 1e-3, 1e-6, 1e-9), key=lambda unit: abs(np.log(per_unit / unit / rate)))
    if same_rate(per_unit / nearest, rate):
        return nearest
    # Steps of exactly one are sample numbers. Any other rate than a model's own is real, and gets resampled.
    return per_unit / rate if options.rate or (per_unit == 1 and rate > 1) else nearest
