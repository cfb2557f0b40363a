"""Quantiles of a forecast, from its past errors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from patchloom.nn.norms import RevIN

_SCORES = np.linspace(-2.4, 2.4, 25)  # the normal scores of the levels that are kept
_MOST_KNOTS = 12
_ENOUGH = 100  # forecasts of one channel, for it to get figures of its own
_IN_SAMPLE = 1.1  # errors on training data are too small by about this factor


@dataclass(frozen=True)
class Intervals:
    """An error is its context's unrest, times a size for its step ahead, times a draw from one shape.

    Unrest is a product of `powers` of the context's spread and of its mean change over `lag` samples. They sum to less
    than one, since a calm context promises less calm than it shows. All is in spreads of the training data.
    """

    lag: int
    powers: list[float]
    knots: list[float]  # steps ahead
    size: list[list[float]]  # (channels, knots)
    shape: list[list[float]]  # (channels, levels), with a median of 0

    @classmethod
    def unmeasured(cls, context: int, horizon: int, season: int) -> "Intervals":
        lag = max(1, min(context // 2, -(-horizon // (2 * season)) * season))  # half a horizon, in whole seasons
        return cls(lag, [0.25, 0.5], [], [], [])

    def unrest(self, contexts: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Of (B, channels, context) samples: (B, channels, 1)."""
        standard, (_, spread) = RevIN()(torch.tensor(contexts, dtype=torch.float64))
        change = (standard[..., self.lag :] - standard[..., : -self.lag]).abs().nanmean(-1, keepdim=True)
        unit = spread.numpy() / scale[:, None]
        return unit ** self.powers[0] * (unit * (change.nan_to_num(1).numpy() + 0.02)) ** self.powers[1]

    def measured(self, training: np.ndarray, validation: np.ndarray, trust: float, horizons: float) -> "Intervals":
        """From each part's errors over their unrest, (B, channels, horizon).

        A short validation part may be an odd spell, so it counts by `trust`, and the training part for the rest.
        `horizons` is how many forecasts in both did not overlap.
        """
        edges = np.unique(np.geomspace(1, training.shape[-1] + 1, _MOST_KNOTS + 1).round().astype(int)) - 1
        knots = (edges[:-1] + edges[1:] - 1) / 2
        (seen_size, seen_shape), (size, shape) = (_figures(part, edges, knots) for part in (training, validation))
        seen_size = np.maximum(_IN_SAMPLE * seen_size, size / 2)  # a network that knows them by heart tells nothing
        # A few horizons show less than all that can happen.
        size = (trust * size + (1 - trust) * seen_size) * np.sqrt(1 + 2 / max(horizons, 1))
        shape = trust * shape + (1 - trust) * seen_shape
        return replace(self, knots=knots.tolist(), size=size.tolist(), shape=shape.tolist())

    def offsets(self, unrest: np.ndarray, horizon: int, levels: Any) -> np.ndarray:
        """To add to forecasts whose contexts have this `unrest`: (B, channels, horizon, levels)."""
        scores = ndtri(levels)
        inside = scores.clip(_SCORES[0], _SCORES[-1])
        shape = np.array([np.interp(inside, _SCORES, own) for own in self.shape])
        shape *= np.divide(scores, inside, out=np.ones_like(scores), where=inside != scores)  # past the last level kept
        size = np.array([np.interp(np.arange(horizon), self.knots, own) for own in self.size])
        return unrest[..., None] * size[..., None] * shape[:, None]


def _figures(errors: np.ndarray, edges: np.ndarray, knots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's size and shape."""

    def figures(own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not len(own):
            return np.zeros(len(knots)), _SCORES
        known = ~np.isnan(own)
        total, count = (np.add.reduceat(part.sum(0), edges[:-1]) for part in (np.nan_to_num(np.abs(own)), known))
        size = np.interp(knots, knots[count > 0], total[count > 0] / count[count > 0])
        draws = (own / np.interp(np.arange(own.shape[1]), knots, size).clip(min=1e-30))[known]
        shape = np.quantile(np.sort(draws[:: 1 + len(draws) // 2**16]), ndtr(_SCORES))
        return size, shape - shape[len(shape) // 2]

    usable = ~np.isnan(errors).all(-1)
    pooled = None if (usable.sum(0) >= _ENOUGH).all() else figures(errors[usable])
    each = [
        figures(errors[rows, channel]) if pooled is None or rows.sum() >= _ENOUGH else pooled
        for channel, rows in enumerate(usable.T)
    ]
    return np.array([size for size, _ in each]), np.array([shape for _, shape in each])
