"""The time of day, the day of the week and the season, as inputs that are always known ahead."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.lengths import SECONDS

_CYCLES = {"day": SECONDS["d"], "week": SECONDS["w"], "year": 365.25 * SECONDS["d"]}


def cycles_within(step: float, span: float) -> list[str]:
    """The cycles that samples `step` seconds apart resolve, and that recur in `span` seconds.

    >>> cycles_within(3600, 100 * 86_400)
    ['day', 'week']
    """
    return [name for name, seconds in _CYCLES.items() if 2 * step <= seconds <= span / 1.5]


def calendar_features(stamps: Any, cycles: Sequence[str]) -> np.ndarray:
    """(features, time), by the wall clock: habits follow it across a change to summer time."""
    local = pd.DatetimeIndex(stamps).tz_localize(None)
    day = np.asarray((local - local.normalize()) / pd.Timedelta(days=1))
    weekday, features = np.asarray(local.day_of_week), []
    if "day" in cycles:
        features.append(_harmonics(day, 6))
    if "week" in cycles:
        features.append(2.0 * (weekday == np.arange(7)[:, None]))
    if {"day", "week"} <= set(cycles):  # a weekend's day has a shape of its own
        features.append(_harmonics(day, 4) * (weekday >= 5))
    if "year" in cycles:
        features.append(_harmonics((np.asarray(local.day_of_year) + day) / 365.25, 4))
    return np.concatenate(features) if features else np.empty((0, len(local)))


def _harmonics(phase: np.ndarray, count: int) -> np.ndarray:
    angles = 2 * np.pi * np.arange(1, count + 1)[:, None] * phase
    return np.concatenate([np.sin(angles), np.cos(angles)])
