"""Opening hours: the times of the week at which a series has rows. Closed hours and days are no part of it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from patchloom.data.lengths import SECONDS

_DAY, _WEEK = SECONDS["d"], SECONDS["w"]
_MONDAY = np.datetime64("2001-01-01")


@dataclass(frozen=True)
class Opening:
    """The week is cut into slots of `step` seconds by the wall clock, from `phase` seconds after Monday begins."""

    step: float
    phase: float
    runs: tuple[tuple[int, int], ...]  # the first open slot and the first closed one

    @classmethod
    def of(cls, stamps: pd.DatetimeIndex, step: float) -> "Opening | None":
        """None unless most gaps come at the same times of each week, or of each day where there are too few weeks."""
        if not 1 <= step <= 1.01 * _DAY or abs(_DAY / step / round(_DAY / step) - 1) > 0.01:
            return None
        step, seconds = _DAY / round(_DAY / step), seconds_since_monday(stamps)
        angle = np.angle(np.exp(2j * np.pi * (seconds % step) / step).mean())
        phase = round(angle / (2 * np.pi) * step)
        slots, week = np.unique(np.round((seconds - phase) / step).astype(np.int64)), round(_WEEK / step)
        span = slots[-1] - slots[0] + 1
        period = week if span >= (3.5 if step == _DAY else 1.5) * week else week // 7
        if period == 1 or span < 2.3 * period < week:
            return None
        chances = span // period + ((np.arange(period) - slots[0]) % period < span % period)
        counts = np.bincount(slots % period, minlength=period)
        is_open = counts > 0.2 * chances
        closed, missing = (chances - counts)[~is_open].sum(), span - len(slots)
        if closed < max(0.6 * missing, 0.03 * span) or counts[~is_open].sum() > 0.01 * len(slots):
            return None
        edges = np.flatnonzero(np.diff(np.tile(is_open, week // period), prepend=False, append=False))
        repeats = chances[~is_open].min() >= 2 or len(edges) >= 8  # one outage is no habit
        runs = tuple(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True))
        return cls(step, phase, runs) if repeats else None

    @cached_property
    def _open(self) -> np.ndarray:
        return np.concatenate([np.arange(first, end) for first, end in self.runs])

    def rows(self, stamps: pd.DatetimeIndex) -> tuple[np.ndarray, np.ndarray]:
        """For each time, the number of the first open slot from it on, and whether it is open itself."""
        weeks, slots = np.divmod(
            np.round((seconds_since_monday(stamps) - self.phase) / self.step), round(_WEEK / self.step)
        )
        places = np.searchsorted(self._open, slots)
        return weeks * len(self._open) + places, self._open.take(places, mode="clip") == slots

    def after(self, origin: pd.Timestamp, steps: np.ndarray) -> np.ndarray:
        """The wall clock's time so many open slots after the origin."""
        weeks, places = np.divmod(int(self.rows(pd.DatetimeIndex([origin]))[0][0]) + steps, len(self._open))
        seconds = weeks * _WEEK + self._open[places] * self.step + self.phase
        return _MONDAY + np.round(seconds * 1e6).astype("m8[us]")

    def rows_in(self, seconds: float) -> int:
        """A week counts its open slots, and a day those of a day that is open."""
        if seconds < _DAY:
            return max(1, round(seconds / self.step))
        days = 7 if seconds >= _WEEK else len(np.unique(self._open // round(_DAY / self.step)))
        return max(1, round(seconds / _DAY * len(self._open) / days))


def seconds_since_monday(stamps: pd.DatetimeIndex) -> np.ndarray:
    return (stamps.tz_localize(None).to_numpy() - _MONDAY) / np.timedelta64(1, "s")
