"""Readings that are not what they seem: glitches, and running totals."""

from typing import Any

import numpy as np

_GLITCH_RANGES = 3  # how many times the range of the other values a glitch lies beyond them
_GLITCH_SHARE = 0.01  # of the samples, at most
_LEAST_SAMPLES = 24  # fewer say too little about what is usual
_LEAST_READINGS = 48  # of a running total


def without_glitches(samples: np.ndarray, known: list[int]) -> np.ndarray:
    """(B, channels, time) with NaN for rare values far beyond all others, such as a probe's error code.

    They stay if they come at even intervals, or at a rare value of a covariate that is `known` ahead.
    """
    length = samples.shape[-1]
    if length < _LEAST_SAMPLES:
        return samples
    # A few samples from the newest back rule out nearly every series, at far less cost than sorting all.
    low, high = _usual_range(samples[..., :: -max(1, length // 24)])
    samples = samples if samples.strides[-1] == samples.itemsize else np.ascontiguousarray(samples)
    extent = np.ptp(samples, axis=-1)
    if (gaps := np.isnan(extent)).any():
        extent[gaps] = np.fmax.reduce(samples[gaps], -1) - np.fmin.reduce(samples[gaps], -1)
    suspect = (extent > 0) & ~(extent <= _GLITCH_RANGES * (high - low)[..., 0])
    suspect[:, known] = False
    if not suspect.any():
        return samples
    rows = samples[suspect]
    low, high = _usual_range(rows)
    margin = _GLITCH_RANGES * (high - low)
    # Where most values are the same, as in sparse demand, the rare ones are the signal.
    varies = (2 * (rows == low).sum(-1) < (count := (~np.isnan(rows)).sum(-1))) & (count >= _LEAST_SAMPLES)
    wild = ((rows < low - margin) | (rows > high + margin)) & (margin > 0) & varies[:, None]
    if known:
        covariates = samples[np.nonzero(suspect)[0][:, None], known]
        low, high = _usual_range(covariates)
        margin = (high - low) / 2
        wild &= ~((covariates < low - margin) | (covariates > high + margin)).any(1)
    for row in np.flatnonzero(wild.sum(-1) > 1):
        starts = np.flatnonzero(np.diff(wild[row], prepend=False) & wild[row])
        wild[row] &= not _are_even(starts) and not (wild[row, -2:].all())  # two newest that agree are a new level
    if not wild.any():
        return samples
    screened = samples.copy()
    screened[suspect] = np.where(wild, np.nan, rows)
    return screened


def _usual_range(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value, leaving out the few most extreme."""
    ordered, count = np.sort(samples), (~np.isnan(samples)).sum(-1, keepdims=True)
    skipped = np.minimum(2 + (count * _GLITCH_SHARE).astype(np.int64), count // 2)
    low, high = (np.take_along_axis(ordered, place, -1) for place in (skipped, count - 1 - skipped))
    return low, high


def _are_even(places: np.ndarray) -> bool:
    """Whether three or more come at nearly the same interval."""
    intervals = np.diff(places)
    return len(intervals) > 1 and np.ptp(intervals) <= 1 + 0.12 * np.median(intervals)


def is_total(samples: np.ndarray) -> np.ndarray:
    """For (..., time): whether it only ever rises, but for rare resets. One that resets by the clock is a season."""
    steps = np.diff(samples)
    rises, falls, count = (steps > 0).sum(-1), (steps < 0).sum(-1), (~np.isnan(steps)).sum(-1)
    totals = np.atleast_1d((count >= _LEAST_READINGS) & (rises >= 10) & (falls <= 0.02 * rises + 1))
    for place in map(tuple, np.argwhere(totals & (falls > 0))):
        step = np.atleast_2d(steps)[place]
        resets = np.flatnonzero(step < 0)
        totals[place] = not _are_even(resets) and np.median(-step[resets]) > 5 * np.median(step[step > 0])
    return totals


def increments(totals: Any, xp: Any = np) -> Any:
    """The rise since the sample before; NaN at the start and at a reset. `xp` is NumPy or torch."""
    steps = xp.concatenate([totals[..., :1] * np.nan, totals[..., 1:] - totals[..., :-1]], -1)
    return xp.where(steps < 0, np.nan, steps)
