"""A linear map from the context to the horizon, which wins on some series and costs under a second."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from patchloom.data.windows import Windows
from patchloom.forecasting.layout import ForecastLayout
from patchloom.forecasting.members.base import Batch, Contexts, ForecastMember, ForecastTask
from patchloom.nn.norms import hold_last, present
from patchloom.training.ridge import PENALTIES, Ridge

MOST_INPUTS = 2048  # the time to solve is cubic in them
FITTED_SAMPLES = 2**25


class LagRidge(ForecastMember):
    name = "ridge"

    weight: Tensor

    def __init__(self, layout: ForecastLayout) -> None:
        super().__init__(layout)
        self.register_buffer("weight", torch.zeros(min(layout.lags, MOST_INPUTS), layout.horizon))
        self._penalties: list[float] = []  # the one chosen; none if inherited weights did best

    def _lags(self, standard: Tensor) -> Tensor:
        return hold_last(standard, present(standard))[..., -len(self.weight) :].to(self.weight.dtype)

    def forward(self, contexts: Contexts) -> Tensor:
        return self._lags(contexts.standard) @ self.weight

    def _inputs(self, batch: Batch) -> Tensor:
        return (self._lags(batch.contexts.standard) * batch.std).flatten(0, 1)

    def fit(self, task: ForecastTask) -> np.ndarray:
        if task.trained and isinstance(scored := task.earlier.get(self.name), LagRidge) and self.inherit(task):
            self._penalties = scored._penalties
            return super().fit(task)
        inherited = [self.weight.clone()] if self.inherit(task) else []
        inputs = torch.cat([self._inputs(batch) for batch in task.held_out])
        solutions = [*self._solutions(task, task.training, PENALTIES), *inherited]
        errors = np.array([(inputs @ weight - task.truth).square().nanmean().item() for weight in solutions])
        errors[len(PENALTIES) :] /= 2 - task.trust  # inherited weights give way only to a gain that is beyond doubt
        choice = int(errors.argmin())
        self.weight.copy_(solutions[choice])
        self._penalties = PENALTIES[choice : choice + 1]
        return (inputs @ self.weight).cpu().numpy()

    def refit(self, task: ForecastTask) -> None:
        if self._penalties and task.everything is not None:
            self.weight.copy_(next(self._solutions(task, task.everything, self._penalties)))

    def _solutions(self, task: ForecastTask, windows: Windows, penalties: list[float]) -> Iterator[Tensor]:
        """A penalty pulls the weights towards the inherited ones, or towards zero."""
        inherits = self.name in task.earlier and not task.trained
        start = task.earlier[self.name].get_buffer("weight").to(task.device) if inherits else None
        ridge = Ridge(len(self.weight), task.layout.horizon, task.device)
        for batch in task.sample(windows, FITTED_SAMPLES):
            inputs, target = self._inputs(batch), batch.target.flatten(0, 1)
            ridge.add(inputs, target if start is None else target - inputs @ start)
        return (weight if start is None else start + weight for weight in ridge.solutions(penalties))
