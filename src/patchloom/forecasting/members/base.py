"""What a member of a forecaster is given to learn from, and what it must do."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchloom.data.windows import Windows
from patchloom.forecasting.layout import ForecastLayout
from patchloom.members.losses import AbsoluteError, Loss, SquaredError
from patchloom.members.member import Member
from patchloom.models.options import SensorOptions
from patchloom.nn.norms import RevIN
from patchloom.training.loop import Run

VALIDATION_SAMPLES = 2**22
_HALF_TRUSTED = 20  # a validation part of this many separate horizons counts for half
_ENOUGH_HORIZONS = 50
_LEAST_EVIDENCE = 30  # independent errors: a member that wins by far needs no long validation to be believed


class Contexts(NamedTuple):
    """(B, C, time), with NaN for missing. The statistics are of the newest samples, which trained members read."""

    samples: Tensor  # float64
    standard: Tensor  # the newest, standardised
    mean: Tensor
    std: Tensor

    @classmethod
    def of(cls, samples: Tensor, lags: int) -> "Contexts":
        standard, (mean, std) = RevIN()(samples[..., -lags:])
        return cls(samples, standard, mean, std)

    def standardise(self, forecasts: Tensor) -> Tensor:
        return ((forecasts - self.mean) / self.std).where(self.std > 0, 0).float()


class Batch(NamedTuple):
    contexts: Contexts
    source: Tensor  # (B, C): which channel each row is
    std: Tensor  # (B, C, 1): the context's standard deviation, in the unit of errors
    target: Tensor  # (B, C, horizon): less the context's mean, in the unit of errors; NaN if missing


@dataclass(frozen=True)
class ForecastTask:
    """The windows hold the lags and a horizon of the targets and the past covariates."""

    options: SensorOptions
    layout: ForecastLayout
    training: Windows
    validation: Windows
    everything: Windows | None  # to refit on, if there is to be a refit
    units: np.ndarray  # (signals, channels): the unit of errors, which makes all count alike
    earlier: "Mapping[str, ForecastMember]"  # the members of the model given as `init`
    run: Run
    device: torch.device
    provisional: bool = False  # the model is only to be scored, and its members then go on to a last fit
    trained: bool = False  # this is that last fit, and `earlier` are those members
    outputs: list[np.ndarray] = field(default_factory=list)

    @property
    def trust(self) -> float:
        """How far the validation part can be believed, from 0 to 1."""
        return len(self.validation) / (len(self.validation) + _HALF_TRUSTED * self.layout.horizon)

    @property
    def scarcity(self) -> float:
        """From 0 to 1, as the training data holds many separate horizons or few."""
        return 1 / (1 + self.count(self.training) * self.together / self.layout.horizon / _ENOUGH_HORIZONS)

    @cached_property
    def together(self) -> int:
        """Channels that do not meet in the network are drawn one at a time, which makes a batch far more varied."""
        return self.layout.member_channels if self.layout.architecture.mix_channels else 1

    @cached_property
    def _totals(self) -> Tensor:
        return torch.tensor(np.isin(self.layout.roles.inputs, self.layout.traits.totals), device=self.device)

    def as_answered(self, errors: Tensor, source: Tensor) -> Tensor:
        """The errors of a running total's increments add up, so a steady bias costs more than noise."""
        if not self.layout.traits.totals:
            return errors
        summed = errors.nan_to_num().cumsum(-1) / torch.arange(1, errors.shape[-1] + 1, device=errors.device).sqrt()
        return summed.where(self._totals[source].unsqueeze(-1) & ~errors.isnan(), errors)

    def count(self, windows: Windows) -> int:
        """How many series can be drawn from these windows."""
        return len(windows) * self.layout.member_channels // self.together

    def batch(self, windows: Windows, series: np.ndarray) -> Batch:
        channels, context = self.layout.member_channels, windows.length - self.layout.horizon
        index = series if self.together > 1 else series // channels
        if self.together > 1:
            values, source = windows.take(index), np.tile(np.arange(channels), (len(series), 1))
        else:
            values, source = windows.take(index, series % channels), (series % channels)[:, None]
        x, sources = torch.from_numpy(values).to(self.device, torch.float64), torch.from_numpy(source).to(self.device)
        past = Contexts.of(x[..., :context], self.layout.lags)
        unit = torch.from_numpy(self.units[windows.case[index, None], source, None]).to(self.device)
        target = ((x[..., context:] - past.mean) / unit).float()
        return Batch(past._replace(standard=past.standard.float()), sources, (past.std / unit).float(), target)

    def sample(self, windows: Windows, samples: int, most: int = 2**30) -> Iterable[Batch]:
        """Batches from all over the windows, with about so many samples in all."""
        count, size = self.count(windows), windows.length * self.together
        wanted = max(min(samples // size, most), 2048 // self.together, 16)
        series = np.arange(count) if count <= wanted else np.sort(self.run.random.choice(count, wanted, replace=False))
        parts = np.array_split(series, min(len(series), 1 + len(series) * size // 2**18))
        return (self.batch(windows, part) for part in parts)

    @cached_property
    def held_out(self) -> list[Batch]:
        return list(self.sample(self.layout.with_context(self.validation), VALIDATION_SAMPLES, 2**14))

    @cached_property
    def truth(self) -> Tensor:
        """The targets of `held_out`, with a row for each channel of each window."""
        return torch.cat([batch.target.flatten(0, 1) for batch in self.held_out])

    def loss(self, outputs: np.ndarray) -> Loss:
        source = torch.cat([batch.source.flatten() for batch in self.held_out])
        errors = self.as_answered(torch.from_numpy(outputs).to(self.device) - self.truth, source).cpu().numpy()
        return self.loss_of(errors, self.count(self.validation) * self.together)

    def loss_of(self, errors: np.ndarray, forecasts: int) -> Loss:
        """For (members, ..., horizon) errors, which stand for so many `forecasts` from neighbouring origins."""
        known, horizon = errors[:, ~np.isnan(errors).any(0)], self.layout.horizon
        if self.layout.cycle:  # a short validation part is ruled by its few wildest errors, and by luck
            return AbsoluteError(known, (5 + forecasts / horizon**0.5) / 2)
        # Forecasts whose horizons overlap have much the same errors, and count as one.
        return SquaredError(known, _LEAST_EVIDENCE + forecasts / horizon)


class ForecastMember(Member[ForecastTask]):
    """Its `forward` takes `Contexts` to standardised (B, C, horizon) forecasts."""

    def __init__(self, layout: ForecastLayout) -> None:
        super().__init__()

    def fit(self, task: ForecastTask) -> np.ndarray:
        return self.forecast(task.held_out).cpu().numpy()

    def predict_batch(self, batch: Batch) -> Tensor:
        """In the units of the batch's target."""
        return self(batch.contexts) * batch.std

    @torch.no_grad()
    def forecast(self, batches: Iterable[Batch]) -> Tensor:
        return torch.cat([self.predict_batch(batch).flatten(0, 1) for batch in batches])

    def inherit(self, task: ForecastTask) -> bool:
        """Take over the weights of the same member in the model given as `init`, if it has one."""
        if self.name in task.earlier:
            self.load_state_dict(task.earlier[self.name].state_dict())
        return self.name in task.earlier
