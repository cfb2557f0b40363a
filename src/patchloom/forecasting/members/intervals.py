"""Quantiles of a forecast, from its past errors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from patchloom.data.windows import Windows
from patchloom.features.normal import ndtr, ndtri
from patchloom.forecasting.layout import ForecastLayout

if TYPE_CHECKING:
    from patchloom.forecasting.members.base import ForecastTask
    from patchloom.forecasting.members.network import ForecastNetwork

_SCORES = np.linspace(-2.4, 2.4, 25)  # the normal scores of the levels that are kept
_MOST_KNOTS = 12
_ENOUGH = 100  # forecasts of one channel, for it to get its own size and shape
# The first two sum to less than 1, since a calm context is often followed by a less calm horizon.
_POWERS = (0.15, 0.5, 0.2, 0.3, 0.0, 0.1)
_PRIOR_HORIZONS = 10  # the data that it takes to move them halfway
_IN_SAMPLE = 1.1  # errors on training data are too small by about this factor


@dataclass(frozen=True)
class Intervals:
    """An error is modelled as a volatility, times a size for its step ahead, times a draw from one shape.

    Volatility is a product of `powers` of the signs that `signs` lists, and the powers are fitted to past errors.
    The unit is the standard deviation of the training data.
    """

    lag: int
    powers: list[float]  # of the first so many signs
    knots: list[float]  # steps ahead
    size: list[list[float]]  # (channels, knots)
    shape: list[list[float]]  # (channels, levels), with a median of 0

    def signs(self, contexts: np.ndarray, forecasts: np.ndarray, layout: ForecastLayout) -> list[np.ndarray]:
        """The logarithms of what foretells large errors, each (B, targets, horizon) or (B, targets, 1).

        They are the context's standard deviation, its mean change over `lag` samples, how much more it changed lately,
        and how high the forecast lies: over zero, from the mean, and towards the side of the context's spikes.
        """
        x = contexts[:, : forecasts.shape[1], -layout.lags :].astype(np.float64, order="C")
        grows = np.isin(layout.roles.targets, layout.traits.never_negative)[:, None]
        with np.errstate(all="ignore"):  # an empty or a constant context gives signs that are not finite
            anchor = np.fmax.reduce(x, -1, keepdims=True)  # so that a constant's deviations are exactly zero
            mean = anchor + _mean(x - anchor)
            std = np.nan_to_num(np.sqrt(_mean(np.square(x - mean))))
            standard = (x - mean) / np.where(std == 0, 1, std)
            changes = np.abs(standard[..., self.lag :] - standard[..., : -self.lag])
            change = np.nan_to_num(_mean(changes), nan=1) + 0.02
            recent = _mean(changes[..., -max(8, layout.horizon, changes.shape[-1] // 8) :]) + 0.02
            level = np.log(np.minimum((np.abs(forecasts / mean) + 0.1) / 1.1, 10)) * grows
            away, skew = ((forecasts - mean) / std).clip(-4, 4), _mean(standard * standard * standard).clip(-1, 1)
            others = np.log(recent / change), level, np.log(0.5 + np.abs(away) / 2), skew * away.clip(-2, 2)
            relative = std / layout.target_scale[:, None]
            return [np.log(relative), np.log(relative * change), *map(np.nan_to_num, others)][: len(self.powers)]

    def volatility(self, signs: list[np.ndarray]) -> np.ndarray:
        """A constant context has none."""
        varies = np.isfinite(signs[0])
        return varies * np.exp(
            sum(power * np.where(varies, sign, 0) for power, sign in zip(self.powers, signs, strict=True))
        )

    def measured(self, training: np.ndarray, validation: np.ndarray, trust: float, horizons: float) -> Intervals:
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
        size = (trust * size + (1 - trust) * seen_size) * np.sqrt(1 + 1 / max(horizons, 1))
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


def _mean(values: np.ndarray) -> np.ndarray:
    """Of those that are known, over the last axis, which is kept."""
    mean = values.sum(-1, keepdims=True) / np.float64(values.shape[-1])
    if not np.isnan(mean).any():
        return mean
    return np.nansum(values, -1, keepdims=True) / (~np.isnan(values)).sum(-1, keepdims=True)


def measure_intervals(network: ForecastNetwork, task: ForecastTask, season: int) -> Intervals:
    layout, scale = task.layout, task.layout.target_scale
    lag = max(1, min(layout.lags // 2, -(-layout.horizon // (2 * season)) * season))  # half a horizon, in whole seasons
    intervals, totals = Intervals(lag, list(_POWERS), [], [], []), np.isin(layout.roles.targets, layout.traits.totals)

    def errors(windows: Windows) -> tuple[np.ndarray, list[np.ndarray]]:
        windows = layout.with_context(windows)
        windows = windows.evenly(max(8, np.clip(2**21 // windows.length, 2048, 8192) // windows.samples.shape[1]))
        contexts, truth = np.split(windows.take(), [layout.context], axis=-1)
        forecasts = layout.apply(network, contexts, task.device)
        residuals = truth[:, : len(scale)] - forecasts
        residuals[:, totals] = np.nancumsum(residuals[:, totals], -1)
        return residuals / scale[:, None], intervals.signs(contexts, forecasts, layout)

    parts, steps = [errors(task.training), errors(task.validation)], slice(None, None, 1 + layout.horizon // 8)
    signs = np.concatenate(
        [np.stack(np.broadcast_arrays(*(sign[..., steps] for sign in each)), -1) for _, each in parts]
    )
    sizes = np.abs(np.concatenate([residuals[..., steps] for residuals, _ in parts]))
    horizons = (len(task.training) + len(task.validation)) / layout.horizon
    intervals = replace(intervals, powers=_fitted_powers(signs, sizes, horizons * len(scale)))
    volatilities = (intervals.volatility(each) for _, each in parts)
    scaled = [
        residuals / np.where(each > 0, each, np.nan) for (residuals, _), each in zip(parts, volatilities, strict=True)
    ]
    return intervals.measured(scaled[0], scaled[1], task.trust, horizons)


def _fitted_powers(signs: np.ndarray, sizes: np.ndarray, horizons: float) -> list[float]:
    """For (B, channels, horizon, signs) and the errors' sizes: a Laplace regression, held near the usual powers."""
    usable = np.isfinite(sizes) & np.isfinite(signs).all(-1)
    count = usable.sum(0).clip(min=1)
    signs, sizes = np.where(usable[..., None], signs, 0), np.where(usable, sizes, 0)
    # What differs by channel or by step is left to `size`.
    signs, sizes = signs - signs.sum(0) / count[..., None], sizes / (sizes.sum(0) / count + 1e-30)
    x, y, powers = signs[usable], sizes[usable], np.array(_POWERS)
    if not y.any():
        return list(_POWERS)
    penalty = _PRIOR_HORIZONS / horizons
    curvature = x.T @ x / len(x) + penalty * np.eye(len(powers))
    for _ in range(8):
        ratios = y * np.exp(-x @ powers)
        ratios = (ratios / ratios.mean()).clip(max=6)
        powers += np.linalg.solve(curvature, x.T @ (ratios / ratios.mean() - 1) / len(x) - penalty * (powers - _POWERS))
        powers = powers.clip(-1, 1.5)
    return powers.tolist()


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
