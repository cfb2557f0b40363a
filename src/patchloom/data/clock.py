"""Time inside patchloom is seconds from an origin. A clock takes it back to the user's own timestamps."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.lengths import SECONDS

_DAY = SECONDS["d"]
_MONTH = 365.25 * _DAY / 12


@dataclass(frozen=True)
class Clock:
    name: str | None = None  # of the time column
    origin: pd.Timestamp | None = None  # None where time is a plain number
    unit: float = 1.0  # seconds in one unit of a numeric time column
    calendar: Any = None  # a pandas offset, where rows follow days or months of unequal length
    calendar_step: float = 0.0  # the seconds that stand for one such step
    # Seconds keep rising where the clock was set back. Each pair is the second of a setback and the total lead from it.
    setbacks: tuple[tuple[float, float], ...] = ()

    def stamps(self, seconds: np.ndarray) -> Any:
        """A NumPy array of numbers, or a pandas array of timestamps."""
        if self.setbacks:
            starts, leads = np.transpose(self.setbacks)
            seconds = seconds - np.append(0, leads)[np.searchsorted(starts - 1e-6, seconds, "right")]
        if self.origin is None:
            return (seconds / self.unit).round(9)
        if self.calendar is not None:
            steps = np.round(seconds / self.calendar_step).astype(np.int64)
            return _after(self.origin, self.calendar, steps).array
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
        return len(pd.date_range(self.origin, stamp, freq=self.calendar, inclusive="left")) * self.calendar_step


def seconds_since(origin: pd.Timestamp, stamps: pd.DatetimeIndex) -> np.ndarray:
    return (stamps.asi8.view(f"M8[{stamps.unit}]") - origin.to_datetime64()) / np.timedelta64(1, "s")


def from_timestamps(stamps: pd.DatetimeIndex, name: str | None) -> tuple[Clock, np.ndarray]:
    """A clock for sorted timestamps, and their seconds on it."""
    seconds = seconds_since(stamps[0], stamps)
    intervals = np.diff(seconds[: 2**16])
    days = np.median(intervals[intervals > 0]) / _DAY if (intervals > 0).any() else 0.0
    fits = []
    for offset, step in _calendars(days) if stamps[-1].year < 5000 else ():  # or a step runs past the year 9999
        if (rows := _steps_to(stamps, offset)) is not None:
            fits.append((rows[-1], Clock(name, stamps[0], calendar=offset, calendar_step=step), rows * step))
    if not fits:
        return Clock(name, stamps[0]), seconds
    return min(fits, key=lambda fit: fit[0])[1:]  # the calendar with the fewest gaps


def _after(origin: pd.Timestamp, offset: Any, steps: np.ndarray) -> pd.DatetimeIndex:
    """The timestamps `steps` offsets after the origin. Days are added in NumPy, since pandas adds one at a time."""
    local = origin.tz_localize(None)
    if isinstance(offset, pd.offsets.BusinessDay):
        days = (np.busday_offset(local.date(), steps) - np.datetime64(local.date())).astype(np.int64)
    elif "days" in offset.kwds:
        days = steps * offset.days
    else:
        distinct, places = np.unique(steps, return_inverse=True)
        return pd.DatetimeIndex([origin + int(step) * offset for step in distinct])[places]
    stamps = pd.DatetimeIndex(local.to_datetime64() + days.astype("m8[D]"))
    return stamps.tz_localize(origin.tz, ambiguous=np.ones(len(days), bool), nonexistent="shift_forward")


def _steps_to(stamps: pd.DatetimeIndex, offset: Any) -> np.ndarray | None:
    """How many offsets from the first stamp each one is; None if some lie between two."""
    dates = stamps.tz_localize(None).to_numpy().astype("M8[D]")
    if isinstance(offset, pd.offsets.BusinessDay):
        steps = np.busday_count(dates[0], dates) if np.is_busday(dates).all() else None
    elif "days" in offset.kwds:
        steps = (dates - dates[0]).astype(np.int64) // offset.days
    else:
        steps = pd.date_range(stamps[0], stamps[-1], freq=offset).get_indexer(stamps)
        return steps if (steps >= 0).all() else None
    return steps if steps is not None and (_after(stamps[0], offset, steps) == stamps).all() else None


def _calendars(days: float) -> list[tuple[Any, float]]:
    """The calendars that a typical step of so many days could belong to."""
    offsets, months = pd.offsets, round(days * _DAY / _MONTH)
    if days < 0.9:
        return []
    found = [(pd.DateOffset(days=round(days)), round(days) * _DAY)]
    if round(days) == 1:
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
    doubles = np.flatnonzero(np.isclose(intervals, 2 * typical) | np.isclose(intervals, typical / 2))
    return len(doubles) > max(8, len(intervals) / 50) and np.ptp(np.diff(doubles)) <= 1 and typical < 0.5
