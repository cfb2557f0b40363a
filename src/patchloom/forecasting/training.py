"""Fitting a `BlendedForecast`: solve its linear map, train its transformer, and let validation mix them."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchloom.data.windows import Windows
from patchloom.nn.patchtst import BlendedForecast, CovariateForecast, PatchTST
from patchloom.training.loop import Plan, Run, train
from patchloom.training.ridge import PENALTIES, Ridge
from patchloom.training.team import current_team, own_share

BATCH_SERIES = 128
_LEARNING_RATE = 8e-3  # at a width of 32
_RIDGE_SAMPLES = 2**24
_VALIDATION_SAMPLES = 2**22
_REFIT_SHARE = 0.25  # of the steps
_DOUBT = 20  # validation must hold about this many separate horizons before it counts for half


class Batch(NamedTuple):
    standard: Tensor  # (B, C, context), standardised per window
    source: Tensor  # (B, C)
    spread: Tensor  # (B, C, 1): the window's spread, in spreads of the training data
    target: Tensor  # (B, C, horizon): less the window's mean, in spreads of the training data; NaN if missing


class ForecastTrainer:
    def __init__(
        self, network: BlendedForecast, scale: np.ndarray, run: Run, random: np.random.Generator, trained: bool
    ) -> None:
        """The weights of a `trained` network stay among the choices."""
        self.network, self.run, self.random, self.trained = network, run, random, trained
        self.device, self.start = network.linear.device, network.linear.clone()
        self.scale = torch.tensor(scale, device=self.device)
        # Independent channels are drawn one at a time, which makes a batch far more varied.
        self.together = network.transformer.channels if network.transformer.mix_channels else 1

    def fit(self, training: Windows, validation: Windows, steps: int, will_refit: bool) -> None:
        """Fit the network in place."""
        network = self.network
        held_out = self._spread_over(validation, _VALIDATION_SAMPLES)
        inputs = torch.cat([self._linear_inputs(batch) for batch in held_out])
        target = torch.cat([batch.target.flatten(0, 1) for batch in held_out])
        trust, best = trust_in(validation, network.linear.shape[1]), float("inf")
        # What a trained network has is given up only for a gain that a short validation part can show.
        margin = 2 - trust if self.trained else 1
        solutions = [*self._solutions(training, PENALTIES), *[self.start] * self.trained]
        errors = np.array([(inputs @ weights - target).square().nanmean().item() for weights in solutions])
        errors[len(PENALTIES) :] /= margin
        choice = int(errors.argmin())
        network.linear.copy_(solutions[choice])
        linear_error = (inputs @ network.linear - target).nan_to_num()
        self.penalties, usual_share = PENALTIES[choice : choice + 1], float(network.share) if self.trained else 0.5
        network.share.zero_()  # until the transformer has been checked

        @torch.no_grad()
        def keep_if_best(averaged: PatchTST) -> None:
            nonlocal best
            error = (torch.cat([_forecast(averaged, batch).flatten(0, 1) for batch in held_out]) - target).nan_to_num()
            difference = error - linear_error
            ideal = (-(linear_error * difference).sum() / difference.square().sum().clamp(min=1e-30)).clamp(0, 1)
            alone = sorted(part.square().sum().item() for part in (error, linear_error))
            # A clear win needs no long validation to be believed.
            share = torch.lerp(
                torch.full_like(ideal, usual_share), ideal, max(trust, 1 - alone[0] / (alone[1] + 1e-30))
            )
            if (loss := (linear_error + share * difference).square().sum().item()) < best:
                best = loss
                network.share.copy_(share)
                network.transformer.load_state_dict(averaged.state_dict())

        if self.trained:
            keep_if_best(network.transformer)
            best /= margin
        before = best
        rate = _LEARNING_RATE * (32 / network.transformer.encoder.config.width) ** 0.5 / (3 if self.trained else 1)
        self.plan = Plan(steps, rate, averaging=0.1, checks=np.linspace(0.25, 1, 4).tolist())
        time_share = 0.9 / (1 + _REFIT_SHARE) if will_refit else 1.0
        loss = partial(self._loss, windows=training[own_share(len(training))])
        averaged = train(deepcopy(network.transformer), loss, self.plan, self.run, keep_if_best, time_share)
        if self.run.stopped == "interrupted":
            keep_if_best(averaged)
        self.improved = best < before if (team := current_team()) is None else team.largest(best < before)

    def refit(self, everything: Windows) -> None:
        """Train on from the chosen settings, with the newest data too."""
        if self.penalties:
            self.network.linear.copy_(next(self._solutions(everything, self.penalties)))
        if self.trained and not self.improved:
            return
        plan = Plan(max(1, round(self.plan.steps * _REFIT_SHARE)), self.plan.learning_rate / 3, averaging=0.3)
        loss = partial(self._loss, windows=everything[own_share(len(everything))])
        self.network.transformer = train(self.network.transformer, loss, plan, self.run)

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

    def _solutions(self, windows: Windows, penalties: list[float]) -> Iterator[Tensor]:
        """A penalty pulls the map towards where it started."""
        ridge = Ridge(self.network.linear.shape[0], self.network.linear.shape[1], self.device)
        for batch in self._spread_over(windows, _RIDGE_SAMPLES * 2):
            inputs, target = self._linear_inputs(batch), batch.target.flatten(0, 1)
            ridge.add(inputs, target - inputs @ self.start if self.trained else target)
        return (self.start + weights for weights in ridge.solutions(penalties))

    def _loss(self, transformer: PatchTST, windows: Windows) -> Tensor:
        size = max(2 if self.together > 64 else 16, BATCH_SERIES // self.together)
        batch = self._batch(windows, self.random.integers(self._count(windows), size=size))
        # The absolute error generalises better than the squared one, even when judged by the squared.
        return ((_forecast(transformer, batch) - batch.target.nan_to_num()).abs() * ~batch.target.isnan()).mean()


def trust_in(validation: Windows, horizon: int) -> float:
    return len(validation) / (len(validation) + _DOUBT * horizon)


class CrossTrainer:
    """Solves the map of a `CovariateForecast` for what the targets' own past leaves unexplained."""

    def __init__(self, network: CovariateForecast) -> None:
        self.network = network

    @torch.no_grad()
    def fit(self, training: Windows, validation: Windows) -> None:
        """Each target gets the penalty that validation favours, or no map at all."""
        inputs, missed = map(torch.cat, zip(*self._rows(validation, _VALIDATION_SAMPLES), strict=True))
        ridge, targets = self._ridge(training), self.network.targets
        errors = [(inputs @ weights - missed).square().nansum(0) for weights in ridge.solutions(PENALTIES)]
        errors.append(0.99 * missed.square().nansum(0))  # the best of many penalties gains about that by chance
        self.choice = torch.stack(errors).unflatten(1, (targets, -1)).sum(-1).argmin(0)
        self._solve(ridge)

    @torch.no_grad()
    def refit(self, everything: Windows) -> None:
        self._solve(self._ridge(everything))

    def _solve(self, ridge: Ridge) -> None:
        columns = self.choice.repeat_interleave(self.network.own.linear.shape[1])
        for index, weights in enumerate(ridge.solutions(PENALTIES)):
            self.network.cross[:, columns == index] = weights[:, columns == index]

    def _ridge(self, windows: Windows) -> Ridge:
        ridge = Ridge(len(cross := self.network.cross), cross.shape[1], cross.device)
        for inputs, missed in self._rows(windows, 2 * _RIDGE_SAMPLES):
            ridge.add(inputs, missed)
        return ridge

    def _rows(self, windows: Windows, samples: int) -> Iterator[tuple[Tensor, Tensor]]:
        network, size = self.network, windows.length * len(self.network.scale)
        for some in windows.evenly(max(samples // size, 1024)).in_batches(2**19):
            x = torch.from_numpy(some.take()).to(network.scale)
            past, truth = x.tensor_split([network.own.transformer.context], -1)
            missed = (truth[:, : network.targets] - network.from_own_past(past)) / network.scale[: network.targets]
            yield network.cross_inputs(past), missed.flatten(1).float()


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
