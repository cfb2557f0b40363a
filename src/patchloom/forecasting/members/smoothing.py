"""Exponential smoothing, fitted to each context by itself. It needs no training, so it suits short series.

A season is taken out, a level and a trend are forecast by many simple rules, and the rules count by how well they
forecast the context's own past. All of it is matrix products, which take missing samples and run in an export.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patchloom.data.windows import Windows
from patchloom.features.seasons import USUAL
from patchloom.forecasting.layout import ForecastLayout
from patchloom.forecasting.members.base import Contexts, ForecastMember, ForecastTask
from patchloom.nn.norms import RevIN, hold_last, masked_mean

# A saved model holds none of these constants, so changing one changes its answers.
_LEVEL_RATES = (1.0, 0.7, 0.45, 0.25, 0.12, 0.05, 0.015)  # the weight of the newest sample
_SLOPE_RATES = (0.005, 0.05, 0.2)
_TRENDS = ((0, 0.7, 1.0), (1, 0.7, 0.97), (2, 1.0, 0.9))  # which slope, how much of it, and its damping
_STRAIGHT = 2.0  # an undamped line counts only if it errs this many times less than the other rules
_REVERSIONS = ((6, 0.95), (5, 0.7))  # which slow level a fast one returns to, and the share left after a step
_SEASON_DECAYS = (0.4, 0.7, 0.9)  # of a cycle's weight; their weights are averaged
_LONE_CYCLE = 0.7  # how much of its shape is kept, with no other to compare it with
_ORIGINS = 64  # in a context, from which the rules are tried
_MOST_SAMPLES = 1024  # that the level and the trend read
_TRIED = 200  # forecasts, to choose a season
_SHARPNESS = 1.5  # how far the rules that did best outweigh the others


class Smoothing(ForecastMember):
    name = "smoothing"

    def __init__(self, layout: ForecastLayout) -> None:
        super().__init__(layout)
        self.smoother = Smoother(layout.context, layout.horizon, layout.cycle)

    @classmethod
    def is_automatic(cls, task: ForecastTask) -> bool:
        return task.layout.cycle > 0

    def prior(self, task: ForecastTask) -> float:
        return 1 + 4 * task.scarcity

    def forward(self, contexts: Contexts) -> Tensor:
        return contexts.standardise(self.smoother(contexts.samples.flatten(0, 1)).reshape(*contexts.mean.shape[:2], -1))


def context_for(cycle: int, lags: int, longest: int) -> int:
    """Several seasons, but not more than the `longest` series has."""
    return max(lags, min(max(6 * cycle, 512), 4096 + cycle, max(longest, 3 * cycle)))


@torch.no_grad()
def best_cycle(candidates: list[int], windows: Windows, units: np.ndarray, layout: ForecastLayout, longest: int) -> int:
    """The season with which smoothing best forecasts these windows of lags and a horizon; 1 is none.

    `longest` is the length of the longest series, or 0 if the context may not outgrow the lags.
    """
    if not candidates:
        return 1
    windows, channels, errors = windows.evenly(_TRIED), len(layout.roles.targets), {}
    channel, evidence = np.arange(len(windows)) % channels, min(len(windows.samples), 10_000) ** 0.5
    for cycle in sorted({1, *candidates}):
        context = context_for(cycle, layout.lags, longest) if longest else layout.lags
        values = windows.with_lead(context - layout.lags).take(slice(None), channel)[:, 0]
        past, truth = torch.from_numpy(values).double().tensor_split([context], -1)
        error = (Smoother(context, layout.horizon, cycle)(past) - truth).abs().nanmean(-1).numpy()
        # A season that is not there costs little. But one may win by chance, the more so the odder it is.
        doubt = 0.02 if cycle == 1 else 0 if cycle in (4, 7, 12) else (1 if cycle in USUAL else 2) / evidence
        errors[cycle] = np.nanmean(error / units[windows.case, channel]) * (1 + doubt)
    return min(errors, key=errors.__getitem__)


class Smoother(torch.nn.Module):
    """(rows, context) to (rows, horizon), in float64 and in the input's units."""

    rules: Tensor
    handicaps: Tensor
    origins: Tensor
    level_weights: Tensor
    slope_weights: Tensor

    def __init__(self, context: int, horizon: int, cycle: int) -> None:
        super().__init__()
        self.horizon, self.length = horizon, min(context, _MOST_SAMPLES)
        self.season = _Season(context, cycle) if cycle > 1 else None
        count = max(1, min(_ORIGINS, self.length - 2))
        self.stride = max(1, min(self.length // (2 * count), horizon // 4))
        self.steps = sorted({max(1, min(round(horizon * share), self.length // 2)) for share in (0, 0.25, 0.6)})
        origins = self.length - 1 - self.stride * np.arange(count)[::-1]
        age = (origins - np.arange(self.length)[:, None])[..., None]

        def decays(rates: tuple[float, ...]) -> np.ndarray:
            weights = (1.000001 - np.array(rates)) ** age.clip(min=0) * (age >= 0)
            return np.where(weights > 1e-200, weights, 0).reshape(self.length, -1)  # denormal numbers are slow

        tables = {"level_weights": decays(_LEVEL_RATES), "slope_weights": decays(_SLOPE_RATES)}
        rules = _rules(horizon)
        handicaps = np.append(np.ones(len(rules) - 1), _STRAIGHT)
        for name, table in (tables | {"rules": rules, "handicaps": handicaps, "origins": origins}).items():
            self.register_buffer(name, torch.from_numpy(table), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """The season may add to the level or multiply it. A series above zero is also smoothed as its logarithm."""
        positive = ~(x <= 0).any(-1, keepdim=True)
        added, added_error = self._additive(x, logarithmic=False)
        if not torch.jit.is_tracing() and not positive.any():
            return added
        logarithm, error = self._additive(x.where(positive, 1).log(), logarithmic=True)
        share = (2 * (added_error - error)).sigmoid() * positive
        return added + (logarithm.clamp(max=x.nan_to_num(1).amax(-1, True).abs().log() + 3).exp() - added) * share

    def _additive(self, x: Tensor, logarithmic: bool) -> tuple[Tensor, Tensor]:
        """The forecast, and the evidence against its season."""
        standard, (mean, std) = RevIN()(x)
        if self.season is None:
            return self._level_and_trend(standard[:, -self.length :]) * std + mean, torch.zeros_like(mean)
        # An error in the logarithm counts as much more as the value is large.
        shape, error = self.season(standard, std * x.exp() if logarithmic else std.expand_as(x))
        seasonal = shape[:, torch.arange(-self.length, self.horizon, device=x.device) % shape.shape[-1]]
        rest = self._level_and_trend(standard[:, -self.length :] - seasonal[:, : self.length])
        return (rest + seasonal[:, self.length :]) * std + mean, error

    def _level_and_trend(self, x: Tensor) -> Tensor:
        present, values, count = (~x.isnan()).to(x.dtype), x.nan_to_num(), len(self.origins)
        levels = (values @ self.level_weights) / (present @ self.level_weights + 1e-30)
        # Each slope is a regression in which older samples count less.
        time = torch.arange(-self.length, 0, device=x.device)
        terms = torch.stack([present, present * time, present * time**2, values, values * time])
        weight, t, tt, y, ty = (terms @ self.slope_weights).unflatten(-1, (count, -1)).unbind()
        slopes = (ty - y * t / (weight + 1e-12)) / (tt - t * t / (weight + 1e-12) + 10)
        features, cost = torch.cat([levels.unflatten(-1, (count, -1)), slopes], -1), x.new_zeros(())
        recency = 0.99 ** torch.arange(count - 1, -1, -1, device=x.device) * (weight[..., 0] > 4)
        for step in self.steps:
            truth = functional.pad(x, (0, step), value=math.nan)[:, self.origins + step]
            counts = (recency * ~truth.isnan()).to(x.dtype)
            misses = (features @ self.rules[..., step - 1].T - truth.nan_to_num().unsqueeze(-1)).abs()
            evidence = (counts.sum(-1, keepdim=True) / max(1, step / self.stride)) ** 0.6
            cost = cost + evidence * ((counts.unsqueeze(1) @ misses)[:, 0] * self.handicaps + 1e-9).log()
        weights = (-_SHARPNESS * cost).softmax(-1)
        return (weights.unsqueeze(-1) * features[:, -1:]).flatten(1) @ self.rules.flatten(0, 1)


def _rules(horizon: int) -> np.ndarray:
    """(rules, levels + slopes, horizon): each rule's forecast is linear in the levels and the slopes."""
    steps, unit = np.arange(1, horizon + 1), np.eye(len(_LEVEL_RATES) + len(_SLOPE_RATES))[..., None]
    rules = []
    for level, rate in zip(unit, _LEVEL_RATES, strict=False):
        rules.append(level * np.ones(horizon))
        for slope, share, damping in _TRENDS if rate > 0.1 else ():
            reach = (1 - rate) / rate + (damping**steps).cumsum()  # a smoothed level lags behind a trend
            rules.append(level + unit[len(_LEVEL_RATES) + slope] * share * reach)
        for slow, left in _REVERSIONS if rate > 0.2 else ():
            rules.append(unit[slow] + (level - unit[slow]) * (left**steps).round(12))
    return np.array([*rules, unit[0] + unit[len(_LEVEL_RATES)] * steps])  # the undamped line is last


class _Season(torch.nn.Module):
    """A weighted mean of the context's cycles. Each harmonic is shrunk as far as the cycles disagree about it."""

    waves: Tensor
    decays: Tensor

    def __init__(self, context: int, cycle: int) -> None:
        super().__init__()
        self.cycle, self.count = cycle, -(-context // cycle)
        angles = 2 * np.pi * np.outer(np.arange(cycle), np.arange(1, cycle // 2 + 1)) / cycle
        waves = np.hstack([np.cos(angles), np.sin(angles)]).round(12)
        waves /= np.linalg.norm(waves, axis=0).clip(min=1e-6)
        age = np.arange(self.count + 1)[:, None] - 1 - np.arange(self.count)
        decays = (np.array(_SEASON_DECAYS)[:, None, None] ** age.clip(0, 100)) * (age >= 0)
        self.register_buffer("waves", torch.from_numpy(waves), persistent=False)
        self.register_buffer("decays", torch.from_numpy(decays), persistent=False)

    def _cycles(self, x: Tensor) -> Tensor:
        padding = self.count * self.cycle - x.shape[-1]
        return functional.pad(x, (padding, 0), value=math.nan).unflatten(-1, (self.count, self.cycle))

    def forward(self, x: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
        """The shape of one cycle, and a cost that grows with how badly, in `unit`, each cycle foretold the next."""
        cycles = self._cycles(x)
        centres = masked_mean(cycles, ~cycles.isnan())
        phases, present = (cycles - centres).transpose(1, 2), ~cycles.isnan().transpose(1, 2)
        whole = (present.to(x.dtype).mean(1) > 0.6).to(x.dtype)
        # A gap takes its shape from the cycle before, or else of the one after.
        later = hold_last(phases.flip(-1), present.flip(-1)).flip(-1)
        cycles = hold_last(phases, present).where(present.int().cumsum(-1) > 0, later).transpose(1, 2) + centres
        means, pairs = cycles.mean(-1), whole[:, 1:] * whole[:, :-1]
        rises, neighbours = (
            functional.pad(each, (1, 0)) + functional.pad(each, (0, 1))
            for each in ((means[:, 1:] - means[:, :-1]) * pairs, pairs)
        )
        ramp = (torch.arange(self.cycle, device=x.device) - (self.cycle - 1) / 2) / self.cycle
        shapes = cycles - means.unsqueeze(-1) - (rises / neighbours.clamp(min=1)).unsqueeze(-1) * ramp

        # Row k has the weights of the cycles before cycle k, so the last row is for the coming one.
        weights = self.decays * whole[:, None, None]
        weights = (weights / (weights.sum(-1, keepdim=True) + 1e-30)).mean(1)
        counts = whole * weights[:, :-1].sum(-1) * self.decays[-1, -1]
        misses = ((weights[:, :-1] @ shapes - shapes).abs() * self._cycles(unit).nan_to_num()).mean(-1)
        evidence = (counts.sum(-1, keepdim=True) * self.cycle).sqrt()
        cost = evidence * ((misses * counts).sum(-1, keepdim=True) + 1e-30).log()

        coming, harmonics = weights[:, -1:], shapes @ self.waves
        mean, overlap = coming @ harmonics, coming.square().sum(-1, keepdim=True)
        noise = coming @ (harmonics - mean).square() * overlap / (1 - overlap).clamp(min=0.05)
        power, noise = (each.unflatten(-1, (2, -1)).sum(-2) for each in (mean.square(), noise))
        noise = self._averaged(noise)
        kept = (1 - noise / (torch.stack([power, self._averaged(power)]) + 1e-12)).clamp(min=0).mean(0)
        kept = torch.cat([kept, kept], -1).where((whole.sum(-1) > 1)[:, None, None], _LONE_CYCLE)
        return (mean * kept)[:, 0] @ self.waves.T, cost

    def _averaged(self, power: Tensor) -> Tensor:
        """Over neighbouring harmonics."""
        near = max(1, self.cycle // 24)
        both = functional.pad(torch.stack([power, torch.ones_like(power)]), (near + 1, near)).cumsum(-1)
        total, count = (both[..., 2 * near + 1 :] - both[..., : -2 * near - 1]).unbind()
        return total.clamp(min=0) / count
