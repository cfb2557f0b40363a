"""What is normal at this point of a cycle: the hour and the weekday, or the phase of the machine's own rhythm."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from patchloom.data.lengths import SECONDS
from patchloom.detection.members.base import FOLDS, Evidence, Scale, Steps, blocks, cross_validated, moving_mean, recent
from patchloom.features.seasons import likely_seasons
from patchloom.runtime.memory import Memory

_DAY = SECONDS["d"]
_KINDS_OF_DAY = ([0] * 7, [0] * 5 + [1] * 2, list(range(7)))  # all alike, working days and weekends, or each its own
_MOST_SLOTS = 96  # in a day
_SPAN = 4  # steps that a deviation is averaged over
_EXPLAINED = 0.4  # the least share of a feature's variation that its cycle must explain, on days left out
_FOLLOWED = 8  # standard deviations of the normal days' levels
_LEAST_EDGE = 0.04  # of a feature's standard deviation, however clean the cycle
_SHORTEST, _TAPS, _MOST_FEATURES, _MOST_WINDOWS = 12, 32, 16, 2048  # of a rhythm


@dataclass(frozen=True)
class Calendar:
    """A feature may be anywhere between its usual values in this slot of the day and in the two beside it."""

    about: np.ndarray
    kinds: np.ndarray  # of each weekday
    usual: np.ndarray  # (features, kinds of day, slots); NaN where training had nothing
    spread: np.ndarray  # the same, in the feature's mean spread
    follows: np.ndarray  # the most that each feature's whole day may lie higher or lower, as with the seasons
    pace: float  # the share of a day that a step is

    @classmethod
    def fit(cls, parts: Sequence[Steps], step_seconds: float | None) -> "tuple[Calendar, Scale, np.ndarray] | None":
        """None unless there are two days with dates, and some channel follows the time of day or the weekday."""
        walls = [part.wall for part in parts if part.wall is not None]
        if len(walls) < len(parts) or not step_seconds or sum(map(len, parts)) * step_seconds < 1.5 * _DAY:
            return None
        wall, features = np.concatenate(walls), np.concatenate([part.features[0] for part in parts], 1)
        slots = int(np.clip(_DAY // step_seconds, 1, _MOST_SLOTS))
        # Whole days are left out, and days a week apart fall in different folds.
        days = np.unique((wall - wall.min()) // _DAY, return_inverse=True)[1] % FOLDS
        with warnings.catch_warnings(action="ignore"):  # an empty slot or channel gives NaN
            spread = np.nanmean(np.abs(features - np.nanmean(features, 1, keepdims=True)), 1)
            errors = np.stack([_unexplained(features, wall, days, np.array(kinds), slots) for kinds in _KINDS_OF_DAY])
        errors = np.nan_to_num(errors / np.where(spread > 1e-6, spread, np.nan), nan=1)
        if not len(about := np.flatnonzero(errors.min(0) < 1 - _EXPLAINED)):
            return None
        kinds = np.array(_KINDS_OF_DAY[(errors[:, about].mean(1) * [1, 1.05, 1.1]).argmin()])

        with warnings.catch_warnings(action="ignore"):
            places = _places(wall, kinds, slots)
            residuals = (
                features[about] - _medians(features[about], places, kinds, slots).reshape(len(about), -1)[:, places]
            )
            daily = pd.DataFrame(residuals.T).groupby(wall // _DAY).mean()
            # Days differ by chance too, but then one day says nothing of the next.
            drifts = (
                (daily.std() > 0.5 * np.nanstd(residuals, 1)) & (daily.corrwith(daily.shift()) > 0.3) & (len(daily) > 5)
            )
            follows = np.where(drifts, _FOLLOWED * daily.std(), 0)

        def learn(usable: list[np.ndarray]) -> "Calendar":
            rows = np.concatenate(usable)
            values, places = features[about][:, rows], _places(wall[rows], kinds, slots)
            usual = _medians(values, places, kinds, slots)
            misses = np.abs(values - usual.reshape(len(about), -1)[:, places])
            # A busy hour may scatter more than a quiet one. A few days tell that only roughly.
            typical = np.nanmean(misses, 1)[:, None, None] + _LEAST_EDGE / 4 * spread[about, None, None]
            ratio = np.nan_to_num(_medians(misses, places, kinds, slots) / typical, nan=1)
            ratio = np.mean([np.roll(ratio, shift, -1) for shift in range(-2, 3)], 0)
            return cls(about, kinds, usual, ((1 + ratio) / 2).clip(max=3), follows, min(1, step_seconds / _DAY))

        with warnings.catch_warnings(action="ignore"):
            method, sizes = cross_validated(learn, parts, np.split(days, np.cumsum(list(map(len, parts)))[:-1]))
        return (
            method,
            Scale.of(sizes, _SPAN, _LEAST_EDGE * spread[about] + errors.min(0)[about] * spread[about] / 2),
            sizes,
        )

    def evidence(self, steps: Steps, memory: Memory) -> Evidence:
        values, slots = steps.features[:, self.about], self.usual.shape[-1]
        if steps.wall is None:
            return Evidence(values * np.nan, values * np.nan)
        usual, spread = (each.reshape(len(each), -1) for each in (self.usual, self.spread))
        shifts = (0, -1, 1) if slots >= 12 else (0,)
        places = [_places(steps.wall + shift * _DAY / slots, self.kinds, slots) for shift in shifts]
        near = usual[:, places]
        if self.follows.any():
            near = near + self._drift(values - near[:, 0], memory)[:, :, None]
        outside = np.maximum(values - np.fmax.reduce(near, -2), 0) + np.minimum(values - np.fmin.reduce(near, -2), 0)
        sizes = np.abs(moving_mean("cycle/deviations", outside / spread[:, places[0]], _SPAN, memory))
        return Evidence(sizes, np.broadcast_to(near[..., 0, :], values.shape))

    def _drift(self, residuals: np.ndarray, memory: Memory) -> np.ndarray:
        """Their mean over about the last day."""
        from scipy.signal import lfilter

        bounded = np.nan_to_num(residuals).clip(-self.follows[:, None], self.follows[:, None])
        before = memory.arrays.get("cycle/drift", np.zeros((*residuals.shape[:2], 1)))
        drift, memory.arrays["cycle/drift"] = lfilter([self.pace], [1, self.pace - 1], bounded, zi=before)
        return drift


def _places(wall: np.ndarray, kinds: np.ndarray, slots: int) -> np.ndarray:
    days, slot = np.divmod((wall / _DAY * slots).astype(np.int64), slots)
    return kinds[days % 7] * slots + slot


def _medians(values: np.ndarray, places: np.ndarray, kinds: np.ndarray, slots: int) -> np.ndarray:
    medians = pd.DataFrame(values.T).groupby(places).median().reindex(range((kinds.max() + 1) * slots))
    return medians.to_numpy().T.reshape(len(values), -1, slots)


def _unexplained(features: np.ndarray, wall: np.ndarray, days: np.ndarray, kinds: np.ndarray, slots: int) -> np.ndarray:
    """Each feature's mean error on days left out; NaN if many of their slots were never seen."""
    places, misses = _places(wall, kinds, slots), np.empty(features.shape)
    for day in np.unique(days):
        usual = _medians(features[:, days != day], places[days != day], kinds, slots).reshape(len(features), -1)
        misses[:, days == day] = np.abs(features[:, days == day] - usual[:, places[days == day]])
    is_covered = (~np.isnan(misses)).sum(1) > 0.7 * (~np.isnan(features)).sum(1)
    return np.where(is_covered, np.nanmean(misses, 1), np.nan)


@dataclass(frozen=True)
class Rhythm:
    """The last period, against the nearest such stretch of normal running: a matrix profile.

    A stretch counts from its own mean, since its level may drift and is watched elsewhere.
    """

    about: np.ndarray
    unit: np.ndarray  # of each feature
    block: int  # steps that are averaged into one point of a stretch
    stretches: np.ndarray  # (stretches, features, points)

    @classmethod
    def fit(cls, parts: Sequence[Steps], step_seconds: float | None) -> "tuple[Rhythm, Scale, np.ndarray] | None":
        """None unless the mean or the amplitude of some channel repeats over a dozen steps or more."""
        longest = max(parts, key=len).features[0]
        with warnings.catch_warnings(action="ignore"):
            unit, within = np.nanstd(longest, 1), np.nanmean(longest[len(longest) // 2 :], 1)
            change = np.nanstd(np.diff(longest), 1)
        # A step's mean of a faster wave is only an alias of it.
        is_slow = unit > np.maximum(np.append(within, within / 4), change) + 1e-6
        swings = np.flatnonzero(is_slow)[:256]
        periods = [each for row in swings[:_MOST_FEATURES] for each in likely_seasons([longest[row]], 2)]
        periods = [each for each in periods if _SHORTEST <= each <= longest.shape[1] // 4]
        alike = {period: np.array([_correlation(longest[row], period) for row in swings]) for period in set(periods)}
        if not alike or (strengths := alike[period := max(alike, key=lambda each: alike[each].sum())]).max() < 0.6:
            return None
        about = swings[np.argsort(-strengths)[: min(_MOST_FEATURES, (strengths >= 0.6).sum())]]
        block = -(-period // _TAPS)
        blank = cls(about, unit[about], block, np.empty((0, len(about), -(-period // block))))
        reach, seen = blank.stretches.shape[-1] * block, [blank._stretches(part, Memory())[0] for part in parts]

        def learn(usable: list[np.ndarray]) -> "Rhythm":
            clean = (np.convolve(~rows, np.ones(reach))[: len(rows)] == 0 for rows in usable)
            kept = np.concatenate([each[rows] for each, rows in zip(seen, clean, strict=True)])
            kept = kept[~np.isnan(kept).any((1, 2))]
            chosen = np.random.default_rng(0).permutation(len(kept))[:_MOST_WINDOWS]
            return replace(blank, stretches=(kept[chosen] - kept[chosen].mean(-1, keepdims=True)).astype(np.float32))

        method, sizes = cross_validated(learn, parts, blocks(parts))
        return (method, Scale.of(sizes, period, _LEAST_EDGE), sizes) if len(method.stretches) >= period else None

    def _stretches(self, steps: Steps, memory: Memory) -> np.ndarray:
        """(streams, steps, features, points), each ending on its step."""
        points = moving_mean(
            "cycle/steps", steps.features[:, self.about] / self.unit[:, None], self.block, memory, True
        )
        reach = (self.stretches.shape[-1] - 1) * self.block
        both = recent("cycle/points", points, reach, memory)
        return sliding_window_view(both, reach + 1, -1)[..., :: self.block].transpose(0, 2, 1, 3)

    def evidence(self, steps: Steps, memory: Memory) -> Evidence:
        stretches = self._stretches(steps, memory)
        sizes, expected = np.full((2, *stretches.shape[:3]), np.nan)
        bank = self.stretches.reshape(len(self.stretches), stretches[0, 0].size).T.astype(np.float64)
        for first in range(0, len(steps) if bank.size else 0, 1024):
            part = stretches[:, (rows := slice(first, first + 1024))]
            present = ~np.isnan(part)
            level = np.nansum(part, -1, keepdims=True) / present.sum(-1, keepdims=True).clip(min=1)
            flat = np.nan_to_num(part := part - level).reshape(*part.shape[:2], -1)
            nearest = self.stretches[(present.reshape(flat.shape) @ np.square(bank) - 2 * flat @ bank).argmin(-1)]
            count = np.where(present[..., -1] & (present.mean(-1) > 0.9), present.sum(-1), np.nan)
            sizes[:, rows] = np.sqrt(np.nansum(np.square(part - nearest), -1) / count)
            expected[:, rows] = (nearest + level)[..., -1] * self.unit
        return Evidence(sizes.transpose(0, 2, 1), expected.transpose(0, 2, 1))


def _correlation(values: np.ndarray, lag: int) -> float:
    """Of a series with itself a period later, less that half a period later, which a mere drift has too."""
    series = pd.Series(values)
    with warnings.catch_warnings(action="ignore"):
        return float(np.nan_to_num(series.autocorr(lag) - max(0, series.autocorr(lag // 2))))
