"""Time inside patchloom is seconds from an origin. A clock takes it back to the user's own timestamps."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.lengths import SECONDS
from patchloom.data.opening import Opening

_DAY = SECONDS["d"]
_MOST_REMEMBERED = 4096  # timestamps
_MONTH = 365.25 * _DAY / 12
# One zone for each rule of summer time, with the offsets that follow it.
SUMMER_ZONES = (
    *(f"Europe/{city}" for city in ("Berlin", "London", "Helsinki", "Moscow")),
    *(f"America/{city}" for city in ("New_York", "Chicago", "Denver", "Los_Angeles", "Anchorage", "Halifax")),
    *(f"America/{city}" for city in ("St_Johns", "Mexico_City", "Santiago", "Sao_Paulo")),
    *("Australia/Sydney", "Australia/Adelaide", "Pacific/Auckland", "Asia/Jerusalem", "Africa/Cairo"),
)


@dataclass(frozen=True)
class Clock:
    name: str | None = None  # of the time column
    origin: pd.Timestamp | None = None  # None where time is a plain number
    unit: float = 1.0  # seconds in one unit of a numeric time column
    calendar: Any = None  # a pandas offset where rows follow days or months of unequal length, or an `Opening`
    calendar_step: float = 0.0  # the seconds that stand for one such step
    # Seconds keep rising where the clock was set back. Each pair is the second of a setback and the total lead from it.
    setbacks: tuple[tuple[float, float], ...] = ()
    zone: str | None = None  # whose days the calendar counts, where the dates are written in UTC

    def stamps(self, seconds: np.ndarray) -> Any:
        """A NumPy array of numbers, or a pandas array of timestamps."""
        if self.setbacks:
            starts, leads = np.transpose(self.setbacks)
            seconds = seconds - np.append(0, leads)[np.searchsorted(starts - 1e-6, seconds, "right")]
        if self.origin is None:
            return (seconds / self.unit).round(9)
        if self.calendar is not None:
            steps = np.round(seconds / self.calendar_step).astype(np.int64)
            stamps = _after(_in_zone(self.origin, self.zone), self.calendar, steps)
            return (stamps.tz_convert(self.origin.tz) if self.zone else stamps).array
        ticks = np.round(seconds * 1e6).astype(np.int64)
        if self.origin.unit != "ns":
            return (self.origin + pd.to_timedelta(ticks, unit="us")).array
        # Over days, float64 seconds hold microseconds but not nanoseconds.
        ticks = np.where(np.abs(seconds) > 1e5, ticks * 1000, np.round(seconds * 1e9).astype(np.int64))
        return (self.origin + pd.to_timedelta(ticks, unit="ns")).array

    def seconds_of(self, stamps: pd.DatetimeIndex) -> np.ndarray:
        """From the origin to each timestamp, as written; NaN for NaT."""
        assert self.origin is not None
        if self.calendar is None and (stamps.tz is None) == (self.origin.tz is None):
            return seconds_since(self.origin, stamps)
        if isinstance(self.calendar, Opening):  # a row outside its hours has no place
            rows, is_open = self._open_rows(stamps)
            return np.where(is_open, rows * self.calendar_step, np.nan)
        return np.array([np.nan if pd.isna(stamp) else self._since_origin(stamp) for stamp in stamps])

    def seconds(self, stamp: pd.Timestamp) -> float:
        """The inverse of `stamps`. A timestamp with no zone is taken in the clock's."""
        return float(self.with_setbacks(np.array(self._since_origin(stamp))))

    def with_setbacks(self, written: np.ndarray) -> np.ndarray:
        """Add the setbacks to seconds as the dates give them. A time that came twice means its first occurrence."""
        seconds = written
        for start, lead in self.setbacks:
            seconds = np.where(seconds >= start - 1e-6, written + lead, seconds)
        return seconds

    def _since_origin(self, stamp: pd.Timestamp) -> float:
        assert self.origin is not None
        zone = self.origin.tz
        stamp = stamp.tz_convert(zone) if stamp.tz and zone else stamp.tz_localize(zone)
        if self.calendar is None or stamp <= self.origin:
            return (stamp - self.origin).total_seconds()
        if isinstance(self.calendar, Opening):
            return float(self._open_rows(pd.DatetimeIndex([stamp]))[0][0]) * self.calendar_step
        ends = (_in_zone(each, self.zone) for each in (self.origin, stamp))
        return len(pd.date_range(*ends, freq=self.calendar, inclusive="left")) * self.calendar_step

    def _open_rows(self, stamps: pd.DatetimeIndex) -> tuple[np.ndarray, np.ndarray]:
        assert self.origin is not None
        rows, is_open = self.calendar.rows(stamps.tz_convert(self.origin.tz) if stamps.tz else stamps)
        return rows - self.calendar.rows(pd.DatetimeIndex([self.origin]))[0], is_open


def _in_zone(stamps: Any, zone: str | None) -> Any:
    return stamps if zone is None else (stamps if stamps.tz else stamps.tz_localize("UTC")).tz_convert(zone)


def seconds_since(origin: pd.Timestamp, stamps: pd.DatetimeIndex) -> np.ndarray:
    return (stamps.asi8.view(f"M8[{stamps.unit}]") - origin.to_datetime64()) / np.timedelta64(1, "s")


def from_timestamps(stamps: pd.DatetimeIndex, name: str | None, days: float | None = None) -> tuple[Clock, np.ndarray]:
    """A clock for sorted timestamps, and their seconds on it. `days` is their step, by default the typical one."""
    if len(stamps) > _MOST_REMEMBERED:
        return _clock_of(stamps, name, days)
    clock, seconds = _remembered(stamps.asi8.tobytes(), stamps.dtype, name, days)
    return clock, seconds.copy()


@lru_cache(256)
def _remembered(ticks: bytes, dtype: Any, name: str | None, days: float | None) -> tuple[Clock, np.ndarray]:
    """The series of one table mostly share their dates."""
    return _clock_of(pd.DatetimeIndex(np.frombuffer(ticks, np.int64), dtype=dtype), name, days)


def _clock_of(stamps: pd.DatetimeIndex, name: str | None, days: float | None) -> tuple[Clock, np.ndarray]:
    seconds = seconds_since(stamps[0], stamps)
    if days is None:
        intervals = np.diff(seconds[: 2**16])
        days = np.median(intervals[intervals > 0]) / _DAY if (intervals > 0).any() else 0.0
    if days < 0.9 or stamps[-1].year >= 5000:  # or a step runs past the year 9999
        return Clock(name, stamps[0]), seconds
    zone, fits = _zone_of_days(stamps), []
    for offset, step in _calendars(round(days)):
        if (rows := _steps_to(_in_zone(stamps, zone), offset)) is not None:
            fits.append((rows[-1], Clock(name, stamps[0], calendar=offset, calendar_step=step, zone=zone), rows * step))
            if rows[-1] < len(rows):
                break
    if not fits:
        return Clock(name, stamps[0]), seconds
    return min(fits, key=lambda fit: fit[0])[1:]  # the calendar with the fewest gaps


def _zone_of_days(stamps: pd.DatetimeIndex) -> str | None:
    """For rows whose time of day moves by an hour with the seasons: a zone in which it does not, at midnight if any."""

    def times_of_day(stamps: pd.DatetimeIndex) -> np.ndarray:
        local = _wall(stamps)
        return np.unique((local - local.astype("M8[D]")) / np.timedelta64(1, "h"))

    if len(hours := times_of_day(stamps)) != 2 or np.ptp(hours) not in (1, 23):
        return None
    steady = {zone: hours[0] for zone in SUMMER_ZONES if len(hours := times_of_day(_in_zone(stamps, zone))) == 1}
    return min(steady, key=lambda zone: (steady[zone] != 0, abs(steady[zone] - 12)), default=None)


def _after(origin: pd.Timestamp, offset: Any, steps: np.ndarray) -> pd.DatetimeIndex:
    """The timestamps `steps` offsets after the origin."""
    wall = offset.after(origin, steps) if isinstance(offset, Opening) else _on_wall(_wall(origin), offset, steps)
    return pd.DatetimeIndex(wall).tz_localize(
        origin.tz, ambiguous=np.ones(len(wall), bool), nonexistent="shift_forward"
    )


def _wall(stamps: Any) -> Any:
    return (stamps.tz_localize(None) if stamps.tz else stamps).to_numpy()


def _on_wall(origin: np.datetime64, offset: Any, steps: np.ndarray) -> np.ndarray:
    """The same by the wall clock. It is counted in NumPy, since pandas adds one offset at a time."""
    offsets, day = pd.offsets, origin.astype("M8[D]")
    if isinstance(offset, offsets.BusinessDay):
        return origin + (np.busday_offset(day, steps, "forward") - day)
    if "days" in offset.kwds:
        return origin + (steps * offset.days).astype("m8[D]")
    if isinstance(offset, offsets.SemiMonthBegin | offsets.SemiMonthEnd):
        distinct, places = np.unique(steps, return_inverse=True)
        return pd.DatetimeIndex([pd.Timestamp(origin) + int(step) * offset for step in distinct]).to_numpy()[places]
    months = origin.astype("M8[M]") + steps * offset.kwds.get("months", offset.n)
    first, last = months.astype("M8[D]"), (months + 1).astype("M8[D]") - 1
    if isinstance(offset, offsets.BusinessMonthBegin):
        days = np.busday_offset(first, 0, "forward")
    elif isinstance(offset, offsets.BusinessMonthEnd):
        days = np.busday_offset(last, 0, "backward")
    else:
        days = last if isinstance(offset, offsets.MonthEnd) else np.minimum(first + (day - day.astype("M8[M]")), last)
    return origin + (days - day)


def _steps_to(stamps: pd.DatetimeIndex, offset: Any) -> np.ndarray | None:
    """How many offsets from the first stamp each one is; None if some lie between two."""
    wall = _wall(stamps)
    dates = wall.astype("M8[D]")
    if isinstance(offset, pd.offsets.BusinessDay):
        steps = np.busday_count(dates[0], dates)
    elif "days" in offset.kwds:
        steps = (dates - dates[0]).astype(np.int64) // offset.days
    elif isinstance(offset, pd.offsets.SemiMonthBegin | pd.offsets.SemiMonthEnd):
        steps = pd.date_range(stamps[0], stamps[-1], freq=offset).get_indexer(stamps)
        return steps if (steps >= 0).all() else None
    else:
        months = dates.astype("M8[M]").astype(np.int64)
        steps = (months - months[0]) // offset.kwds.get("months", offset.n)
    fits = _after(stamps[0], offset, steps) == stamps if stamps.tz else _on_wall(wall[0], offset, steps) == wall
    return steps if fits.all() else None


@cache
def _calendars(days: int) -> list[tuple[Any, float]]:
    """The calendars that a typical step of so many days could belong to."""
    offsets, months = pd.offsets, round(days * _DAY / _MONTH)
    found = [(pd.DateOffset(days=days), days * _DAY)]
    if days == 1:
        found.append((offsets.BusinessDay(), _DAY))
    if 13 <= days <= 17:
        found += [(offsets.SemiMonthBegin(), _MONTH / 2), (offsets.SemiMonthEnd(), _MONTH / 2)]
    if days >= 27:
        kinds = offsets.MonthEnd, offsets.BusinessMonthEnd, offsets.BusinessMonthBegin
        monthly = [pd.DateOffset(months=months), *(kind(months) for kind in kinds)]
        found = [(offset, months * _MONTH) for offset in monthly] + found
    return found


def nominal_rate(seconds: np.ndarray) -> float | None:
    """The sampling rate of increasing times, whatever their gaps, jitter and rounding."""
    if len(seconds) < 2:
        return None
    stretches = [seconds] if len(seconds) < 2**19 else [part[: 2**16] for part in np.array_split(seconds, 8)]
    intervals = np.concatenate(list(map(np.diff, stretches)))
    typical = np.median(intervals)
    usable = intervals < 2.01 * typical if _is_rounded(intervals, typical) else abs(intervals / typical - 1) < 0.5
    period = intervals[usable].mean() if usable.any() else typical
    # Whichever of the two is above one is the round number: 50 Hz, or 900 s.
    return 1 / float(f"{period:.12g}") if period > 1 else float(f"{1 / period:.12g}")


def _is_rounded(intervals: np.ndarray, typical: float) -> bool:
    """Whether intervals alternate evenly between one unit and two, as rounded timestamps do and lost rows do not."""
    others = 2 * typical, typical / 2
    doubles = np.flatnonzero(np.any([abs(intervals - other) <= 1e-8 + 1e-5 * abs(other) for other in others], 0))
    return len(doubles) > max(8, len(intervals) / 50) and np.ptp(np.diff(doubles)) <= 1 and typical < 0.5
