"""Dates and times of day, as people and programs spell them."""

import re
import warnings
from contextlib import suppress
from datetime import date, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from patchloom.data.clock import SUMMER_ZONES
from patchloom.errors import InputError

EPOCH_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]

# IST and CST each name several zones, so their dates go by the wall clock.
_OFFSETS = {"UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2, "EET": 2}
_OFFSETS |= {"EEST": 3, "MSK": 3, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13, "EST": -5}
_OFFSETS |= {"EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_ZONE = re.compile(
    r"(?P<time>.*:\d\d(?:[.,]\d+)?(?: ?[AP]M)?)(?: ?(?P<offset>[-+]\d\d:?\d\d))? ?[(\[]?"
    r"(?:(?P<place>[A-Z]\w+/[\w/-]+)|(?P<name>[A-Z]{2,3}[CTKZ])(?P<hours>[-+]\d\d?)?:?(?P<minutes>\d\d)?)[)\]]?"
)
_OFFSET = re.compile(r":\d\d(?:\.\d+)?(?: ?[AP]M)? ?(Z|([-+])(\d\d):?(\d\d)?)$")
_UNTIL = re.compile(r"\s+(?:[-\u2013\u2014]|to)\s+|(?<=[\dZ])/(?=\d{4}-)")
_MONTH_NAME = re.compile(rf"\b({'|'.join(MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b\.?", re.I)
_MONTH = rf"(?P<month>{'|'.join(MONTHS)})"
_PERIODS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_MONTH}[-/ ,']+(?P<year>\d\d|\d{{4}})",
        rf"(?P<year>\d{{4}})[-/ ]{_MONTH}",
        r"(?P<month>0?[1-9]|1[0-2])[-/](?P<year>[12]\d{3})",
        r"(?P<year>[12]\d{3})(?:/|-?M)(?P<month>0?[1-9]|1[0-2])",
        r"(?P<year>\d{4})[-/ ]?Q(?P<quarter>[1-4])",
        r"Q(?P<quarter>[1-4])[-/ ]?(?P<year>\d{4})",
        r"(?P<year>[12]\d{3})-?W(?P<week>0[1-9]|[1-4]\d|5[0-3])",
    )
]
_TIME_OF_DAY = re.compile(
    r"(?:(?P<days>\d+) days?,? )?(?P<hours>\d{1,5}):(?P<minutes>\d\d)(?::(?P<seconds>\d\d(?:[.,]\d+)?))?"
    r" ?(?P<half>[AP]M)?(?: ?[-\u2013] ?\d\d?:\d\d(?::\d\d)?| ?(?:Z|\+\d\d:?\d\d|[A-Z]{3,4}))?",
    re.IGNORECASE,
)
_DIGITS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_DAY_ZERO = {"spreadsheet": 25_569, "datenum": 719_529}  # the number of 1 January 1970


class DateFormat(NamedTuple):
    form: str  # "native", "spreadsheet", "datenum", a unit since 1970, "ISO8601" or a strptime format
    zone: tzinfo | None = None
    offsets: bool = False  # each cell ends with its offset
    respelled: bool = False  # each cell goes through `_plain` first


def _plain(cell: str) -> str:
    """Rewrite a date so that pandas can read it. A span of time is replaced by its start."""
    if len(ends := _UNTIL.split(cell)) == 2 and (":" in ends[0]) == (":" in ends[1]):
        cell = ends[0]
    cell = _MONTH_NAME.sub(r"\1", cell)
    if zoned := _ZONE.fullmatch(cell):
        hours = int(zoned["hours"]) if zoned["hours"] else _OFFSETS.get(zoned["name"])
        return zoned["time"] + (zoned["offset"] or ("" if hours is None else f"{hours:+03}:{zoned['minutes'] or '00'}"))
    if period := next(filter(None, (pattern.fullmatch(cell) for pattern in _PERIODS)), None):
        parts, year = period.groupdict(), int(period["year"])
        year += 0 if year > 99 else 2000 if year < 69 else 1900
        if "week" in parts:
            return str(date.fromisocalendar(year, 1, 1) + timedelta(weeks=int(parts["week"]) - 1))
        month = parts.get("month", "").lower() or str(3 * int(parts["quarter"]) - 2)
        return f"{year}-{MONTHS.index(month) + 1 if month in MONTHS else int(month):02}-01"
    return cell


def is_time_of_day(text: str) -> bool:
    return bool(_TIME_OF_DAY.fullmatch(text))


def holds_dates(column: pd.Series) -> bool:
    """Whether a column holds dates, times of day or durations."""
    if column.dtype.kind in "Mm" or isinstance(column.dtype, pd.PeriodDtype):
        return True
    if column.dtype.kind != "O" or not (cells := [str(cell).strip() for cell in column.iloc[:50].dropna().tolist()]):
        return False
    if re.fullmatch(r"[A-Za-z]+\W\d\d", cells[0]) and len({cell[:3] for cell in cells}) < len(set(cells)) / 6 + 0.7:
        return False  # Jan-15, Jan-16: these are days, with no year
    plain = _plain(cells[0])
    return is_time_of_day(cells[0]) or (len(re.findall(r"\d+", plain)) > 1 and bool(_formats(plain)))


@lru_cache(256)
def _formats(text: str) -> list[str]:
    """The formats that a date could be in: month first, then day first."""
    if re.fullmatch(r"[-+]?\d*[.,]?\d*(e[-+]?\d+)?", text, re.IGNORECASE) and not re.fullmatch(r"\d{8}", text):
        return []
    if re.match(r"\d{4}-\d\d(-\d\d([T ]\d(?!.*[AP]M)|$)|$)", text):
        return ["ISO8601"]
    # pandas guesses no two-digit year, so the guess is made on a four-digit one.
    full = re.sub(r"^(\d\d?([-/.])(?:\d\d?|[A-Za-z]{3})\2)(\d\d)\b", r"\g<1>20\3", text.replace(" 24:00", " 23:00"))
    full = re.sub(r"(?i)\b\d\d?(:\d\d[\d:.]* ?)[AP]M", r"11\1AM", full)  # pandas also guesses badly from PM times
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(full, dayfirst=first) for first in (False, True)]
    short_year = bool(re.match(r"\d\d?([-/.])\w{1,3}\1\d\d\b", text))
    found = [guess.replace("%Y", "%y") if short_year else guess for guess in guesses if guess and "%d" in guess]
    return list(dict.fromkeys(guess.replace("%B", "%b") for guess in found if not re.match(r"%Y.?%d", guess)))


def digits_format(numbers: np.ndarray, named_date: bool) -> DateFormat | None:
    """The format of integers that spell dates, such as 20240131. Without `named_date`, many must agree."""
    if not len(numbers) or not 1e5 < numbers[0] < 1e14:
        return None
    text = str(int(numbers[0]))
    if len(text) not in _DIGITS or not 1900 <= int(text[:4]) <= 2100 or (numbers != np.floor(numbers)).any():
        return None
    if not named_date and (len(text) == 6 or len(np.unique(numbers[:200])) < (32 if len(text) == 10 else 5)):
        return None
    dates = DateFormat(_DIGITS[len(text)])
    return None if parse_dates(pd.Series(numbers[:: 1 + len(numbers) // 1000]), dates).hasnans else dates


def text_format(column: pd.Series, dayfirst: bool | None, source: str, live: bool) -> DateFormat:
    """How a column of text spells its dates. `live` cells are the first of a stream."""
    written = str(column.iloc[0]).strip()
    first = _plain(written)
    respelled, offsets = first != written or bool(_MONTH_NAME.search(written)), bool(_OFFSET.search(first))
    place = (zoned := _ZONE.fullmatch(_UNTIL.split(written)[0])) and zoned["place"]
    try:
        zone = ZoneInfo(place) if place else None
    except (KeyError, ValueError, OSError) as error:
        raise InputError(f"{source}: {column.name} names the time zone {place}, which is not known") from error
    formats = [DateFormat(form, zone, offsets, respelled) for form in _formats(first)]
    if not formats:
        raise not_a_date(column, 0, source)
    if len(formats) == 2 and (dayfirst is not None or re.match(r"\d+\.\d+\.", first)):
        formats = [formats[dayfirst is not False]]  # dotted dates have the day before the month everywhere
    usual = len(formats)
    if short := re.match(r"%[dm](\W)%[dm]\W%y", formats[0].form):  # 21.04.08 may also begin with its year
        formats.append(formats[0]._replace(form=f"%y{short[1]}%m{short[1]}%d{formats[0].form[short.end() :]}"))
    dates = formats[0] if len(formats) == 1 else _likeliest(column, formats, usual, source, live)
    return dates._replace(zone=_zone_of(column, dates)) if offsets and zone is None else dates


def _likeliest(column: pd.Series, formats: list[DateFormat], usual: int, source: str, live: bool) -> DateFormat:
    readings = [parse_dates(column.iloc[:: 1 + len(column) // 20_000], dates).dropna() for dates in formats]
    fitting = [index for index, reading in enumerate(readings) if len(reading) == max(map(len, readings))]
    # The wrong order makes the time jump at midnight. That is no evidence if rows are days or months apart.
    paths = sorted((np.abs(np.diff(readings[index].as_unit("ms").asi8)).sum(), index) for index in fitting)
    if paths[1:] and 5 * paths[0][0] < paths[1][0] and paths[0][0] / len(column) < 12 * 3_600_000:
        return formats[paths[0][1]]
    fitting = [index for index in fitting if index < usual] or fitting
    # A live stream will reach dates where the order matters, even if these do not show it.
    if len(fitting) > 1 and (live or not readings[0].equals(readings[1])):
        raise InputError(
            f"{source}: {column.iloc[-1]!r} in {column.name} may have the day or the month first; give dayfirst "
            "(--dayfirst or --monthfirst)"
        )
    return formats[fitting[0]]


def _zone_of(column: pd.Series, dates: DateFormat) -> tzinfo:
    """A zone that matches the cells' offsets, so that later dates follow its summer time; else the last offset."""
    sample = column.iloc[np.linspace(0, len(column) - 1, min(len(column), 400)).astype(np.int64)]
    cells = [str(cell).strip() for cell in sample.tolist()]
    ends = [_OFFSET.search(_plain(cell) if dates.respelled else cell) for cell in cells]
    minutes = np.array([int(f"{end[2] or '+'}1") * (60 * int(end[3] or 0) + int(end[4] or 0)) for end in ends if end])
    if np.ptp(minutes):
        stamps = parse_dates(sample[list(map(bool, ends))], dates)
        for name in SUMMER_ZONES:
            offsets = (stamps.tz_convert(name).tz_localize(None) - stamps.tz_localize(None)) / pd.Timedelta(minutes=1)
            if (offsets == minutes).all():
                return ZoneInfo(name)
    return timezone(timedelta(minutes=int(minutes[-1])))


def not_a_date(column: pd.Series, row: int, source: str) -> InputError:
    return InputError(
        f"{source}: {column.name} holds {str(column.iloc[row]).strip()!r} in row {column.index[row] + 1:,}, which is "
        "not a date like the others; write them all as 2024-01-31 12:00:00"
    )


def parse_dates(column: pd.Series, dates: DateFormat) -> pd.DatetimeIndex:
    """NaT for whatever does not fit the format."""
    if isinstance(column.dtype, pd.PeriodDtype):
        return pd.DatetimeIndex(column.dt.to_timestamp())
    if column.dtype.kind == "M":
        return pd.DatetimeIndex(column)
    if dates.form in _DAY_ZERO:
        seconds = (pd.to_numeric(column, errors="coerce") - _DAY_ZERO[dates.form]) * 86_400
        # Day numbers have few digits, so fractions of a second are kept only if rows are under a second apart.
        digits = 4 if 0 < seconds.iloc[:1000].diff().abs().median() < 0.9 else 0
        microseconds = (seconds.round(digits) * 1e6).round()
        return pd.DatetimeIndex(pd.to_datetime(microseconds, unit="us", errors="coerce")).as_unit("us")
    if dates.form in EPOCH_UNITS:
        ticks = pd.to_numeric(column, errors="coerce")
        stamps = pd.DatetimeIndex(pd.to_datetime(ticks, unit=dates.form, errors="coerce"))
        return stamps.round("us").as_unit("us") if ticks.dtype.kind == "f" else stamps
    text = column.astype("str")
    if not isinstance(column.dtype, pd.StringDtype):
        text = text.str.strip().str.removesuffix(".0")
    if dates.respelled:
        text = text.map({cell: _plain(cell) for cell in text.dropna().unique().tolist()}).astype("str")
    stamps = _parsed(text, dates)
    if stamps.hasnans and (late := stamps.isna() & text.str.contains("[ T]24:00").to_numpy()).any():
        midnights = _parsed(text.str.replace("([ T])24:00", r"\g<1>00:00", regex=True), dates) + pd.Timedelta(days=1)
        stamps = midnights.where(late, stamps)
    if dates.zone is None or dates.offsets:
        return stamps.tz_convert(dates.zone) if dates.zone else stamps
    first_pass = stamps.asi8 > np.maximum.accumulate(np.append(stamps.asi8[:1] - 1, stamps.asi8[:-1]))
    return stamps.tz_localize(dates.zone, ambiguous=first_pass, nonexistent="shift_forward")


def _parsed(text: pd.Series, dates: DateFormat) -> pd.DatetimeIndex:
    form = "ISO8601" if dates.form == "native" else dates.form
    if form == "ISO8601" and len(text) > 10_000:
        with suppress(pa.ArrowInvalid):  # Arrow is ten times as fast, but stops at any odd cell
            kind = pa.timestamp("us", "UTC" if dates.offsets else None)
            return pd.DatetimeIndex(pa.array(text).cast(kind).to_pandas())
    return pd.DatetimeIndex(pd.to_datetime(text, format=form, errors="coerce", utc=dates.offsets))


def elapsed_seconds(column: pd.Series) -> np.ndarray:
    """Seconds from durations or times of day; NaN for anything else.

    >>> elapsed_seconds(pd.Series(["24:00", "1:30:00 PM", "1 day, 0:00:01.5", "06.30.00"])).tolist()
    [86400.0, 48600.0, 86401.5, 23400.0]
    """
    if column.dtype.kind == "m":
        return column.dt.total_seconds().to_numpy()
    import pyarrow.compute as arrow

    text = pa.array(column.astype("str"), pa.string(), from_pandas=True)
    text = arrow.replace_substring_regex(text, r"^(\d\d?)\.(\d\d)\.(\d\d)$", r"\1:\2:\3")
    parts = arrow.extract_regex(text, f"(?i)^{_TIME_OF_DAY.pattern}$".replace("\\u2013", "\u2013"))

    def number(name: str) -> np.ndarray:
        digits = arrow.utf8_lpad(arrow.replace_substring(arrow.struct_field(parts, name), ",", "."), 1, "0")
        return digits.cast(pa.float64()).to_numpy(zero_copy_only=False)

    hours, half = number("hours"), arrow.utf8_upper(arrow.struct_field(parts, "half")).to_numpy(zero_copy_only=False)
    hours = np.where(half == "", hours, hours % 12 + 12 * (half == "PM"))
    return ((number("days") * 24 + hours) * 60 + number("minutes")) * 60 + number("seconds")


def ends_summer_time(stamp: pd.Timestamp) -> bool:
    """Whether some zone's wall clock shows this time twice."""
    moment = stamp.floor("s").to_pydatetime()
    first, second = moment.replace(fold=0), moment.replace(fold=1)
    zones = map(ZoneInfo, SUMMER_ZONES)
    return any((zone.utcoffset(first) or timedelta()) > (zone.utcoffset(second) or timedelta()) for zone in zones)
