"""Seasonal naive: the last season, repeated."""

import torch
from torch import Tensor

from patchloom.forecasting.layout import ForecastLayout
from patchloom.forecasting.members.base import Contexts, ForecastMember, ForecastTask


class SeasonalNaive(ForecastMember):
    name = "naive"

    def __init__(self, layout: ForecastLayout) -> None:
        super().__init__(layout)
        self.season, self.horizon = max(1, layout.cycle), layout.horizon

    @classmethod
    def is_automatic(cls, task: ForecastTask) -> bool:
        return task.layout.cycle > 1

    def prior(self, task: ForecastTask) -> float:
        return 0.01

    def forward(self, contexts: Contexts) -> Tensor:
        places = torch.arange(self.horizon, device=contexts.samples.device) % self.season - self.season
        return contexts.standardise(contexts.samples[..., places]).nan_to_num()
