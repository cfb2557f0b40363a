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
from patchloom.members.losses import SquaredError
from patchloom.members.member import Member
from patchloom.models.options import SensorOptions
from patchloom.nn.norms import RevIN
from patchloom.training.loop import Run

VALIDATION_SAMPLES = 2**22
_HALF_TRUSTED = 20  # a validation part of this many separate horizons counts for half
_LEAST_EVIDENCE = 30  # independent errors: a member that wins by far needs no long validation to be believed


class Batch(NamedTuple):
    standard: Tensor  # (B, C, context), standardised per window
    source: Tensor  # (B, C): which channel each row is
    std: Tensor  # (B, C, 1): the window's standard deviation, over that of the training data
    target: Tensor  # (B, C, horizon): less the window's mean, over the training data's std; NaN if missing


@dataclass(frozen=True)
class ForecastTask:
    """The windows hold a context and a horizon of the targets and the past covariates."""

    options: SensorOptions
    layout: ForecastLayout
    training: Windows
    validation: Windows
    everything: Windows | None  # to refit on, if there is to be a refit
    earlier: "Mapping[str, ForecastMember]"  # the members of the model given as `init`
    run: Run
    device: torch.device
    outputs: list[np.ndarray] = field(default_factory=list)

    @property
    def trust(self) -> float:
        """How far the validation part can be believed, from 0 to 1."""
        return len(self.validation) / (len(self.validation) + _HALF_TRUSTED * self.layout.horizon)

    @cached_property
    def together(self) -> int:
        """Channels that do not meet in the network are drawn one at a time, which makes a batch far more varied."""
        return self.layout.member_channels if self.layout.architecture.mix_channels else 1

    @cached_property
    def _scale(self) -> Tensor:
        return torch.tensor(self.layout.schema.scale[self.layout.roles.inputs], device=self.device)

    def count(self, windows: Windows) -> int:
        """How many series can be drawn from these windows."""
        return len(windows) * self.layout.member_channels // self.together

    def batch(self, windows: Windows, series: np.ndarray) -> Batch:
        channels, context = self.layout.member_channels, self.layout.context
        if self.together > 1:
            values, source = windows.take(series), np.tile(np.arange(channels), (len(series), 1))
        else:
            values, source = windows.take(series // channels, series % channels), (series % channels)[:, None]
        x, sources = torch.from_numpy(values).to(self.device, torch.float64), torch.from_numpy(source).to(self.device)
        standard, (mean, std) = RevIN()(x[..., :context])
        scale = self._scale[sources].unsqueeze(-1)
        return Batch(standard.float(), sources, (std / scale).float(), ((x[..., context:] - mean) / scale).float())

    def sample(self, windows: Windows, samples: int) -> Iterable[Batch]:
        """Batches from all over the windows, with about so many samples in all."""
        count, size = self.count(windows), windows.length * self.together
        wanted = max(samples // size, 2048 // self.together, 16)
        series = np.arange(count) if count <= wanted else np.sort(self.run.random.choice(count, wanted, replace=False))
        parts = np.array_split(series, min(len(series), 1 + len(series) * size // 2**18))
        return (self.batch(windows, part) for part in parts)

    @cached_property
    def held_out(self) -> list[Batch]:
        return list(self.sample(self.validation, VALIDATION_SAMPLES))

    @cached_property
    def truth(self) -> Tensor:
        """The targets of `held_out`, with a row for each channel of each window."""
        return torch.cat([batch.target.flatten(0, 1) for batch in self.held_out])

    def loss(self, outputs: np.ndarray) -> SquaredError:
        truth = self.truth.cpu().numpy()
        # Neighbouring errors are alike, so only about the root of a horizon's samples count as independent.
        count = self.count(self.validation) * self.together / self.layout.horizon**0.5
        return SquaredError((outputs - truth)[:, ~np.isnan(truth)], _LEAST_EVIDENCE + count)


class ForecastMember(Member[ForecastTask]):
    """Its `forward` takes (B, C, context), standardised per window and with NaN for missing, to (B, C, horizon).

    Its `fit` returns `forecast` of the task's `held_out` batches.
    """

    def __init__(self, layout: ForecastLayout) -> None:
        super().__init__()

    def predict_batch(self, batch: Batch) -> Tensor:
        """In the units of the batch's target."""
        return self(batch.standard) * batch.std

    @torch.no_grad()
    def forecast(self, batches: Iterable[Batch]) -> Tensor:
        return torch.cat([self.predict_batch(batch).flatten(0, 1) for batch in batches])

    def inherit(self, task: ForecastTask) -> bool:
        """Take over the weights of the same member in the model given as `init`, if it has one."""
        if self.name in task.earlier:
            self.load_state_dict(task.earlier[self.name].state_dict())
        return self.name in task.earlier
