"""Quantiles of a forecast, from its errors on validation data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

_SCORES = np.linspace(-2.4, 2.4, 25)  # the normal scores of the levels that are kept
_MOST_KNOTS = 12
_ENOUGH = 100  # forecasts of one channel, for it to get figures of its own


@dataclass(frozen=True)
class Intervals:
    """An error is the root of its window's spread, times a size for its step ahead, times a draw from one shape.

    All are in spreads of the training data. The root is halfway between errors that follow a window's spread and
    errors that ignore it.
    """

    knots: list[float]  # steps ahead
    size: list[list[float]]  # (channels, knots)
    shape: list[list[float]]  # (channels, levels), with a median of 0

    @classmethod
    def measure(
        cls, errors: np.ndarray, spread: np.ndarray, source: np.ndarray, channels: int, horizons: float
    ) -> "Intervals":
        """From truth less forecast, (forecasts, horizon), with each one's window `spread` and `source` channel.

        `horizons` is how many of them did not overlap.
        """
        usable = (spread > 0) & ~np.isnan(errors).all(1)
        scaled, source = errors[usable] / spread[usable, None] ** 0.5, source[usable]
        edges = np.unique(np.geomspace(1, errors.shape[1] + 1, _MOST_KNOTS + 1).round().astype(int)) - 1
        knots = (edges[:-1] + edges[1:] - 1) / 2

        def figures(own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if not len(own):
                return np.zeros(len(knots)), _SCORES
            total, count = (
                np.add.reduceat(part.sum(0), edges[:-1]) for part in (np.nan_to_num(np.abs(own)), ~np.isnan(own))
            )
            size = np.interp(knots, knots[count > 0], total[count > 0] / count[count > 0])
            shape = np.nanquantile(own / np.interp(np.arange(own.shape[1]), knots, size).clip(min=1e-30), ndtr(_SCORES))
            # A few horizons show less than all that can happen.
            return size * np.sqrt(1 + 2 / max(horizons, 1)), shape - shape[len(shape) // 2]

        pooled = figures(scaled[:: 1 + scaled.size // 2**20])
        each = [
            figures(scaled[source == channel]) if (source == channel).sum() >= _ENOUGH else pooled
            for channel in range(channels)
        ]
        return cls(knots.tolist(), *(np.array(part).tolist() for part in zip(*each, strict=True)))

    def offsets(self, spread: np.ndarray, horizon: int, levels: Any) -> np.ndarray:
        """To add to forecasts whose windows have this (..., channels) `spread`: (..., channels, horizon, levels)."""
        scores = ndtri(levels)
        inside = scores.clip(_SCORES[0], _SCORES[-1])
        shape = np.array([np.interp(inside, _SCORES, own) for own in self.shape])
        shape *= np.divide(
            scores, inside, out=np.ones_like(scores), where=inside != scores
        )  # on past the last level kept
        size = np.array([np.interp(np.arange(horizon), self.knots, own) for own in self.size])
        return spread[..., None, None] ** 0.5 * size[..., None] * shape[:, None]
