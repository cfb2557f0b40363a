"""Fitting a `BlendedForecast`: solve its linear map, train its transformer, and let validation mix them."""

from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchloom.data.windows import Windows
from patchloom.nn.patchtst import BlendedForecast, PatchTST
from patchloom.training.intervals import Intervals
from patchloom.training.loop import Plan, Run, train
from patchloom.training.ridge import Ridge

BATCH_SERIES = 128
_LEARNING_RATE = 8e-3  # at a width of 32
_PENALTIES = [1e-6, 1e-5, 1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0]
_RIDGE_SAMPLES = 2**24
_VALIDATION_SAMPLES = 2**22
_REFIT_SHARE = 0.25  # of the steps
# Validation must hold about this many separate horizons before it outweighs an even blend.
_BLEND_DOUBT = 20


class Batch(NamedTuple):
    standard: Tensor  # (B, C, context), standardised per window
    source: Tensor  # (B, C)
    spread: Tensor  # (B, C, 1): the window's spread, in spreads of the training data
    target: Tensor  # (B, C, horizon): less the window's mean, in spreads of the training data; NaN if missing


class ForecastTrainer:
    def __init__(self, network: BlendedForecast, scale: np.ndarray, run: Run, random: np.random.Generator) -> None:
        self.network, self.run, self.random = network, run, random
        self.device = network.linear.device
        self.scale = torch.tensor(scale, device=self.device)
        # Independent channels are drawn one at a time, which makes a batch far more varied.
        self.together = network.transformer.channels if network.transformer.mix_channels else 1

    def fit(self, training: Windows, validation: Windows, steps: int, everything: Windows | None) -> Intervals:
        """Fit the network in place. With `everything`, train on from the chosen settings with the newest data too."""
        network = self.network
        held_out = self._spread_over(validation, _VALIDATION_SAMPLES)
        inputs = torch.cat([self._linear_inputs(batch) for batch in held_out])
        target = torch.cat([batch.target.flatten(0, 1) for batch in held_out])
        solutions = list(self._ridge(training).solutions(_PENALTIES))
        choice = int(np.argmin([(inputs @ weights - target).square().nanmean().item() for weights in solutions]))
        network.linear.copy_(solutions[choice])
        linear_error = (inputs @ network.linear - target).nan_to_num()
        horizons = len(validation) / network.linear.shape[1]
        trust, best = horizons / (horizons + _BLEND_DOUBT), float("inf")
        network.share.zero_()  # until the transformer has been checked

        @torch.no_grad()
        def keep_if_best(averaged: PatchTST) -> None:
            nonlocal best
            error = (torch.cat([_forecast(averaged, batch).flatten(0, 1) for batch in held_out]) - target).nan_to_num()
            difference = error - linear_error
            ideal = (-(linear_error * difference).sum() / difference.square().sum().clamp(min=1e-30)).clamp(0, 1)
            alone = sorted(part.square().sum().item() for part in (error, linear_error))
            # A clear win needs no long validation to be believed.
            share = torch.lerp(torch.full_like(ideal, 0.5), ideal, max(trust, 1 - alone[0] / (alone[1] + 1e-30)))
            if (loss := (linear_error + share * difference).square().sum().item()) < best:
                best = loss
                network.share.copy_(share)
                network.transformer.load_state_dict(averaged.state_dict())

        plan = Plan(steps, _LEARNING_RATE * (32 / network.transformer.encoder.config.width) ** 0.5, averaging=0.1)
        checked = replace(plan, checks=np.linspace(0.25, 1, 4).tolist())
        time_share = 1.0 if everything is None else 0.9 / (1 + _REFIT_SHARE)
        loss = lambda transformer: self._loss(transformer, training)  # noqa: E731
        averaged = train(deepcopy(network.transformer), loss, checked, self.run, keep_if_best, time_share)
        if self.run.stopped == "interrupted":
            keep_if_best(averaged)
        # Before the refit, after which these would no longer be errors on unseen data.
        intervals = self._intervals(held_out, linear_error, horizons)
        if self.run.stopped != "interrupted" and everything is not None:
            network.linear.copy_(next(self._ridge(everything).solutions([_PENALTIES[choice]])))
            plan = Plan(max(1, round(steps * _REFIT_SHARE)), plan.learning_rate / 3, averaging=0.3)
            loss = lambda transformer: self._loss(transformer, everything)  # noqa: E731
            network.transformer = train(network.transformer, loss, plan, self.run)
        return intervals

    @torch.no_grad()
    def _intervals(self, held_out: list[Batch], linear_error: Tensor, horizons: float) -> Intervals:
        _, source, spread, target = (torch.cat(parts).flatten(0, 1) for parts in zip(*held_out, strict=True))
        own = torch.cat([_forecast(self.network.transformer, batch).flatten(0, 1) for batch in held_out])
        errors = -linear_error.lerp(own - target, self.network.share)
        return Intervals.measure(
            errors.cpu().numpy(), spread[:, 0].cpu().numpy(), source.cpu().numpy(), len(self.scale), horizons
        )

    def _batch(self, windows: Windows, series: np.ndarray) -> Batch:
        """`series` numbers the windows, or each channel of each window where channels are drawn alone."""
        transformer, channels = self.network.transformer, len(self.scale)
        if self.together > 1:
            values, source = windows.take(series), np.tile(np.arange(channels), (len(series), 1))
        else:
            values, source = windows.take(series // channels, series % channels), (series % channels)[:, None]
        x, sources = torch.from_numpy(values).to(self.device, torch.float64), torch.from_numpy(source).to(self.device)
        standard, (mean, spread) = transformer.revin(x[..., : transformer.context])
        scale = self.scale[sources].unsqueeze(-1)
        target = (x[..., transformer.context :] - mean) / scale
        return Batch(standard.float(), sources, (spread / scale).float(), target.float())

    def _count(self, windows: Windows) -> int:
        return len(windows) * len(self.scale) // self.together

    def _spread_over(self, windows: Windows, samples: int) -> list[Batch]:
        """Batches from all over the windows, with about so many samples in all."""
        count, size = self._count(windows), windows.length * self.together
        wanted = max(samples // size, 2048 // self.together, 16)
        series = np.arange(count) if count <= wanted else np.sort(self.random.choice(count, wanted, replace=False))
        return [
            self._batch(windows, part)
            for part in np.array_split(series, min(len(series), 1 + len(series) * size // 2**18))
        ]

    def _linear_inputs(self, batch: Batch) -> Tensor:
        return (self.network.linear_inputs(batch.standard) * batch.spread).flatten(0, 1)

    def _ridge(self, windows: Windows) -> Ridge:
        ridge = Ridge(self.network.linear.shape[0], self.network.linear.shape[1], self.device)
        for batch in self._spread_over(windows, _RIDGE_SAMPLES * 2):
            ridge.add(self._linear_inputs(batch), batch.target.flatten(0, 1))
        return ridge

    def _loss(self, transformer: PatchTST, windows: Windows) -> Tensor:
        size = max(2 if self.together > 64 else 16, BATCH_SERIES // self.together)
        batch = self._batch(windows, self.random.integers(self._count(windows), size=size))
        # The absolute error generalises better than the squared one, even when judged by the squared.
        return ((_forecast(transformer, batch) - batch.target.nan_to_num()).abs() * ~batch.target.isnan()).mean()


def _forecast(transformer: PatchTST, batch: Batch) -> Tensor:
    return transformer.forecast_standard(batch.standard, batch.source) * batch.spread


def seasonal_naive(context: np.ndarray, season: int, horizon: int) -> np.ndarray:
    """Repeat the last `season` samples of (..., context); where one is missing, the context's mean."""
    repeated = context[..., np.arange(horizon) % season - season]
    if not np.isnan(repeated).any():
        return repeated
    mean = np.nansum(context, -1, keepdims=True) / (~np.isnan(context)).sum(-1, keepdims=True).clip(min=1)
    return np.where(np.isnan(repeated), mean, repeated)


def best_season(windows: Windows, context: int, scale: np.ndarray) -> int:
    """The period whose repetition best forecasts these windows; 1 repeats the last value."""
    horizon, channels = windows.length - context, len(scale)
    count = len(windows) * channels
    series = np.linspace(0, count - 1, int(np.clip(2**25 // (context * horizon), 8, 400))).astype(np.int64)
    series = series // channels * channels + np.arange(len(series)) % channels
    values = windows.take(series // channels, series % channels)[:, 0] / scale[series % channels, None]
    past, future = values[:, :context], values[:, context : context + 1024]
    errors = []
    for season in range(1, min(context, 2048) + 1):
        squared = np.square(seasonal_naive(past, season, future.shape[1]) - future)
        known = squared[~np.isnan(squared)]
        errors.append(known.mean() if len(known) else np.inf)
    # The shortest period that is about as good: its multiples differ only by chance.
    return int(np.argmax(np.array(errors) <= 1.02 * min(errors) + 1e-12)) + 1
