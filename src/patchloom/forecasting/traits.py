"""What kind of quantity a series is: bounded, often zero, or a running total. Also its glitches."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

_GLITCH_RANGES = 3  # how many times the range of the other values a glitch lies beyond them
_GLITCH_SHARE = 0.01  # of the samples, at most
_LEAST_SAMPLES = 24  # fewer say too little about what is usual
_LEAST_READINGS = 48  # of a running total


@dataclass(frozen=True)
class Traits:
    """Of each channel, as in training. A pretrained model has had none, and with `by_context` asks each context."""

    screens: bool = False  # glitches are masked
    by_context: bool = False
    totals: list[int] = field(default_factory=list)  # the channels that are forecast by their increments
    never_negative: list[int] = field(default_factory=list)
    ceilings: list[tuple[int, float]] = field(default_factory=list)  # a channel, and the most that it can be

    @classmethod
    def of(cls, signals: list[np.ndarray], known: list[int]) -> "Traits":
        """From (channels, time) training series, of which most decide."""
        screened = [without_glitches(each[None], known)[0] for each in signals[:: 1 + len(signals) // 200]]
        totals = np.mean([is_total(each) for each in screened], 0) > 0.5
        totals[known] = False
        never_negative = np.mean([~(each < 0).any(-1) for each in screened], 0) > 0.5
        ceilings = ceiling_of(np.concatenate(screened, 1))
        capped = [(int(place), float(ceilings[place])) for place in np.flatnonzero(np.isfinite(ceilings) & ~totals)]
        return cls(True, False, np.flatnonzero(totals).tolist(), np.flatnonzero(never_negative).tolist(), capped)

    def screen(self, contexts: np.ndarray, known: list[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(B, channels, time) without glitches; the same with increments for totals; and which those are."""
        levels = without_glitches(contexts, known) if self.screens else contexts
        totals = np.zeros(contexts.shape[:2], bool)
        totals[:, self.totals] = True
        if self.by_context:
            totals = is_total(levels)
            totals[:, known] = False
        if not totals.any():
            return levels, levels, totals
        samples = levels.astype(np.float64)
        samples[totals] = without_glitches(increments(samples[totals])[:, None], [])[:, 0]
        return levels, samples, totals

    def limits(self, targets: list[int]) -> bool:
        """Whether any of these may have a bound."""
        return self.by_context or bool({*self.never_negative, *dict(self.ceilings)} & set(targets))

    def bounds(self, targets: list[int], contexts: Any, xp: Any = np) -> tuple[Any, Any]:
        """The least and the greatest forecast, (B, targets, 1). A context that passes a bound lifts it."""
        ceilings = dict(self.ceilings)
        floors = [0.0 if self.by_context or place in self.never_negative else -np.inf for place in targets]
        low, high = (
            xp.asarray([[bound] for bound in bounds], dtype=contexts.dtype)
            for bounds in (floors, [ceilings.get(place, np.inf) for place in targets])
        )
        high = ceiling_of(contexts)[..., None] if self.by_context else high
        below, above = (passed.any(-1)[..., None] for passed in (contexts < low, contexts > high))
        return xp.where(below, -np.inf, low), xp.where(above, np.inf, high)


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


def ceiling_of(samples: np.ndarray) -> np.ndarray:
    """For (..., time): the greatest value if a varying series keeps coming back to it, as at 100%; else infinity."""
    top = np.fmax.reduce(samples, -1)
    there, count = samples == top[..., None], (~np.isnan(samples)).sum(-1)
    visits = (there[..., 1:] & ~there[..., :-1]).sum(-1)
    saturates = (visits >= 3) & ((there.sum(-1) >= 0.05 * count) | (top == 100))
    return np.where(saturates, top, np.inf)


def increments(totals: Any, xp: Any = np) -> Any:
    """The rise since the sample before; NaN at the start and at a reset. `xp` is NumPy or torch."""
    steps = xp.concatenate([totals[..., :1] * np.nan, totals[..., 1:] - totals[..., :-1]], -1)
    return xp.where(steps < 0, np.nan, steps)


def as_totals(steps: Any, contexts: Any, xp: Any = np) -> Any:
    """(..., horizon) increments, added on to the newest reading of (..., time) totals."""
    present = ~xp.isnan(contexts)
    newest = present & (present.cumsum(-1) == present.sum(-1)[..., None])
    missed = (newest.cumsum(-1).sum(-1) - 1)[..., None]  # samples since then
    return xp.where(newest, contexts, 0).sum(-1)[..., None] + missed * steps.mean(-1)[..., None] + steps.cumsum(-1)


def with_zeros(answers: np.ndarray, contexts: np.ndarray, levels: np.ndarray | None, season: int | None) -> np.ndarray:
    """Set to zero those (B, targets, horizon, levels) quantiles of a series that is often zero which stand for it.

    That is any that is tiny, and a lower one at a point of the `season` where zero came more often than its level.
    """
    zeros = contexts == 0
    often = zeros.sum(-1) > 0.05 * (~np.isnan(contexts)).sum(-1)
    if not often.any() or not (often := often & ~(contexts < 0).any(-1)).any():
        return answers
    rows, quantiles = contexts[often], answers[often]
    usual = (np.nansum(rows, -1) / (rows > 0).sum(-1).clip(min=1))[:, None, None]
    least = np.where(rows > 0, rows, np.inf).min(-1)[:, None, None]
    is_zero = quantiles < np.minimum(0.02 * usual, 0.5 * least)
    if levels is not None and season is not None:
        cycles = np.pad(rows, ((0, 0), (-rows.shape[-1] % season, 0)), constant_values=np.nan)
        cycles = cycles.reshape(len(rows), -1, season)[..., np.arange(answers.shape[2]) % season]
        share = (cycles == 0).sum(1) / (~np.isnan(cycles)).sum(1).clip(min=1)
        is_zero |= (levels < np.minimum(share[..., None], 0.5)) & (quantiles < 0.6 * usual)
    answers[often] = np.where(is_zero, 0, quantiles)
    return answers
