"""What kind of quantity a series is: bounded, often zero, or a running total. Also its glitches."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from patchloom.features.readings import increments, is_total, without_glitches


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


def ceiling_of(samples: np.ndarray) -> np.ndarray:
    """For (..., time): the greatest value if a varying series keeps coming back to it, as at 100%; else infinity."""
    top = np.fmax.reduce(samples, -1)
    there, count = samples == top[..., None], (~np.isnan(samples)).sum(-1)
    visits = (there[..., 1:] & ~there[..., :-1]).sum(-1)
    saturates = (visits >= 3) & ((there.sum(-1) >= 0.05 * count) | (top == 100))
    return np.where(saturates, top, np.inf)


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
