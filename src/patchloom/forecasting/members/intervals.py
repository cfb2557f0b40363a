"""Quantiles of a forecast, from its past errors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from patchloom.data.windows import Windows
from patchloom.forecasting.members.base import ForecastTask
from patchloom.forecasting.members.network import ForecastNetwork
from patchloom.nn.norms import RevIN

_SCORES = np.linspace(-2.4, 2.4, 25)  # the normal scores of the levels that are kept
_MOST_KNOTS = 12
_ENOUGH = 100  # forecasts of one channel, for it to get its own size and shape
_IN_SAMPLE = 1.1  # errors on training data are too small by about this factor


@dataclass(frozen=True)
class Intervals:
    """An error is modelled as its context's volatility, times a size for its step ahead, times a draw from one shape.

    Volatility is a product of `powers` of the context's standard deviation and of its mean change over `lag` samples.
    The powers sum to less than 1, since a calm context is often followed by a less calm horizon. The unit is the
    standard deviation of the training data.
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

    def volatility(self, contexts: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """From (B, channels, context) samples to (B, channels, 1)."""
        standard, (_, std) = RevIN()(torch.tensor(contexts, dtype=torch.float64))
        change = (standard[..., self.lag :] - standard[..., : -self.lag]).abs().nanmean(-1, keepdim=True)
        unit = std.numpy() / scale[:, None]
        return unit ** self.powers[0] * (unit * (change.nan_to_num(1).numpy() + 0.02)) ** self.powers[1]

    def measured(self, training: np.ndarray, validation: np.ndarray, trust: float, horizons: float) -> "Intervals":
        """From each part's errors over their volatility, (B, channels, horizon).

        A short validation part may be untypical, so it counts by `trust`, and the training part for the rest.
        `horizons` is how many forecasts in both did not overlap.
        """
        edges = np.unique(np.geomspace(1, training.shape[-1] + 1, _MOST_KNOTS + 1).round().astype(int)) - 1
        knots = (edges[:-1] + edges[1:] - 1) / 2
        seen_size, seen_shape = _size_and_shape(training, edges, knots)
        size, shape = _size_and_shape(validation, edges, knots)
        seen_size = np.maximum(_IN_SAMPLE * seen_size, size / 2)  # a network may have memorised its training data
        # A few horizons understate the errors to come.
        size = (trust * size + (1 - trust) * seen_size) * np.sqrt(1 + 2 / max(horizons, 1))
        shape = trust * shape + (1 - trust) * seen_shape
        return replace(self, knots=knots.tolist(), size=size.tolist(), shape=shape.tolist())

    def offsets(self, volatility: np.ndarray, horizon: int, levels: Any) -> np.ndarray:
        """What to add to forecasts whose contexts have this `volatility`: (B, channels, horizon, levels)."""
        scores = ndtri(levels)
        inside = scores.clip(_SCORES[0], _SCORES[-1])
        shape = np.array([np.interp(inside, _SCORES, row) for row in self.shape])
        shape *= np.divide(scores, inside, out=np.ones_like(scores), where=inside != scores)  # past the last level kept
        size = np.array([np.interp(np.arange(horizon), self.knots, row) for row in self.size])
        return volatility[..., None] * size[..., None] * shape[:, None]


def measure_intervals(network: ForecastNetwork, task: ForecastTask, season: int) -> Intervals:
    layout, scale = task.layout, task.layout.target_scale
    intervals = Intervals.unmeasured(layout.lags, layout.horizon, season)
    totals = np.isin(layout.roles.targets, layout.traits.totals)

    def errors(windows: Windows) -> np.ndarray:
        windows = layout.with_context(windows)
        windows = windows.evenly(max(8, np.clip(2**21 // windows.length, 2048, 8192) // windows.samples.shape[1]))
        contexts, truth = np.split(windows.take(), [layout.context], axis=-1)
        residuals = truth[:, : len(scale)] - layout.apply(network, contexts, task.device)
        residuals[:, totals] = np.nancumsum(residuals[:, totals], -1)
        volatility = intervals.volatility(contexts[:, : len(scale), -layout.lags :], scale)
        return residuals / (scale[:, None] * np.where(volatility > 0, volatility, np.nan))

    horizons = (len(task.training) + len(task.validation)) / layout.horizon
    return intervals.measured(errors(task.training), errors(task.validation), task.trust, horizons)


def _size_and_shape(errors: np.ndarray, edges: np.ndarray, knots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    def measure(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not len(series):
            return np.zeros(len(knots)), _SCORES
        known = ~np.isnan(series)
        total, count = (np.add.reduceat(part.sum(0), edges[:-1]) for part in (np.nan_to_num(np.abs(series)), known))
        size = np.interp(knots, knots[count > 0], total[count > 0] / count[count > 0])
        draws = (series / np.interp(np.arange(series.shape[1]), knots, size).clip(min=1e-30))[known]
        shape = np.quantile(np.sort(draws[:: 1 + len(draws) // 2**16]), ndtr(_SCORES))
        return size, shape - shape[len(shape) // 2]

    usable = ~np.isnan(errors).all(-1)
    pooled = None if (usable.sum(0) >= _ENOUGH).all() else measure(errors[usable])
    each = [
        measure(errors[rows, channel]) if pooled is None or rows.sum() >= _ENOUGH else pooled
        for channel, rows in enumerate(usable.T)
    ]
    return np.array([size for size, _ in each]), np.array([shape for _, shape in each])
