"""The time of day, the day of the week and the season, as inputs that are always known ahead."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.grid import Signal
from patchloom.data.lengths import SECONDS
from patchloom.data.recording import Recording
from patchloom.errors import InputError, listed
from patchloom.feedback import note

_CYCLES = {"day": SECONDS["d"], "week": SECONDS["w"], "year": 365.25 * SECONDS["d"]}


def cycles_within(step: float, span: float) -> list[str]:
    """The cycles that samples `step` seconds apart resolve, and that recur in `span` seconds.

    >>> cycles_within(3600, 100 * 86_400)
    ['day', 'week']
    """
    return [name for name, seconds in _CYCLES.items() if 2 * step <= seconds <= span / 1.5]


def cycles_of(signals: Sequence[Signal]) -> list[str]:
    _check_dated([signal.recording for signal in signals])
    first, last = (longest := max(signals, key=len)).timeline.stamps(np.array([0, len(longest)]))
    if not (cycles := cycles_within(1 / (longest.rate or 1), (last - first).total_seconds())):
        note("the data shows no day, week or year one and a half times, so the calendar is not used")
    return cycles


def calendar_of(signal: Signal, columns: np.ndarray, cycles: Sequence[str], brief: bool = False) -> np.ndarray:
    if not cycles:
        return np.empty((0, len(columns)))
    _check_dated([signal.recording])
    return _features(signal.timeline.stamps(columns), cycles, brief)


def _check_dated(recordings: list[Recording]) -> None:
    if undated := [recording.source for recording in recordings if recording.clock.origin is None]:
        raise InputError(f"the calendar needs a table with dates, and {listed(undated, 3)} has none")


def _features(stamps: Any, cycles: Sequence[str], brief: bool) -> np.ndarray:
    """(features, time), by the wall clock: habits follow it across a change to summer time.

    A pretrained model needs only the `brief` form, with two for each cycle.
    """
    local = pd.DatetimeIndex(stamps).tz_localize(None)
    day = np.asarray((local - local.normalize()) / pd.Timedelta(days=1))
    weekday, features = np.asarray(local.day_of_week), []
    year = (np.asarray(local.day_of_year) + day) / 365.25
    if brief:
        phases = {"day": day, "week": (weekday + day) / 7, "year": year}
        return np.concatenate([_harmonics(phases[name], 1) for name in cycles])
    if "day" in cycles:
        features.append(_harmonics(day, 6))
    if "week" in cycles:
        features.append(2.0 * (weekday == np.arange(7)[:, None]))
    if {"day", "week"} <= set(cycles):  # a weekend's day has a shape of its own
        features.append(_harmonics(day, 4) * (weekday >= 5))
    if "year" in cycles:
        features.append(_harmonics(year, 4))
    return np.concatenate(features)


def _harmonics(phase: np.ndarray, count: int) -> np.ndarray:
    angles = 2 * np.pi * np.arange(1, count + 1)[:, None] * phase
    return np.concatenate([np.sin(angles), np.cos(angles)])
