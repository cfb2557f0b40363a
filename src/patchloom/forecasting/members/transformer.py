"""PatchTST, as a member of a forecaster."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Self

import numpy as np
from torch import Tensor

from patchloom.data.windows import Windows
from patchloom.forecasting.layout import ForecastLayout
from patchloom.forecasting.members.base import Batch, Contexts, ForecastMember, ForecastTask
from patchloom.members.blend import weigh
from patchloom.members.names import TRANSFORMER
from patchloom.nn.networks.patchtst import PatchTST
from patchloom.training.loop import Plan, train
from patchloom.training.team import current_team, own_share

_BATCH_SERIES = 128
_LEARNING_RATE = 8e-3  # at a width of 32
_REFIT_SHARE = 0.25  # of the steps


class Transformer(ForecastMember):
    name = TRANSFORMER

    def __init__(self, layout: ForecastLayout) -> None:
        super().__init__(layout)
        arguments = layout.architecture.arguments()
        self.network = PatchTST(layout.member_channels, layout.lags, layout.horizon, **arguments)
        self._improved = True  # on the inherited weights

    def forward(self, contexts: Contexts) -> Tensor:
        return self.network.forecast_standard(contexts.standard)

    def predict_batch(self, batch: Batch) -> Tensor:
        return self.network.forecast_standard(batch.contexts.standard, batch.source) * batch.std

    def fit(self, task: ForecastTask) -> np.ndarray:
        """Keeps the checkpoint that blends best with the other members on the validation part."""
        if task.trained and self.inherit(task):
            return super().fit(task)
        forecasts, least = np.empty(0), float("inf")

        def keep_if_best(averaged: Self) -> None:
            nonlocal forecasts, least
            candidate, count = averaged.forecast(task.held_out).cpu().numpy(), 1 + len(task.outputs)
            loss = task.loss(np.stack([candidate, *task.outputs]))
            if (error := loss.score(weigh(loss, np.full(count, 1 / count))) ** 2) < least:
                forecasts, least = candidate, error
                self.load_state_dict(averaged.state_dict())

        if self.inherit(task):
            keep_if_best(self.eval())
            least /= 2 - task.trust  # inherited weights give way only to a gain that is beyond doubt
        before, time_share = least, 1.0 if task.everything is None or task.provisional else 0.9 / (1 + _REFIT_SHARE)
        plan = replace(self._plan(task), averaging=0.1, checks=[0.25, 0.5, 0.75, 1])
        averaged = train(deepcopy(self), _loss(task, task.training), plan, task.run, keep_if_best, time_share)
        if task.run.stopped == "interrupted":
            keep_if_best(averaged)
        self._improved = bool(least < before if (team := current_team()) is None else team.largest(least < before))
        return forecasts

    def refit(self, task: ForecastTask) -> None:
        if self._improved and task.everything is not None:
            first = self._plan(task)
            plan = Plan(max(1, round(first.steps * _REFIT_SHARE)), first.learning_rate / 3, averaging=0.3)
            self.network = train(self, _loss(task, task.everything), plan, task.run).network

    def _plan(self, task: ForecastTask) -> Plan:
        one_pass = len(task.training) * task.layout.member_channels / _BATCH_SERIES
        rate = _LEARNING_RATE * (32 / task.layout.architecture.width) ** 0.5
        rate /= 3 if self.name in task.earlier and not task.trained else 1
        # The windows of short series overlap more, and a model that is handed on is trained further then.
        steps = np.clip(one_pass, 300, 2000 if task.layout.cycle else 3000) * (1 - _REFIT_SHARE * task.provisional)
        return Plan(task.options.training_steps(steps), rate)


def _loss(task: ForecastTask, windows: Windows) -> Callable[[Transformer], Tensor]:
    mine, size = windows[own_share(len(windows))], max(2 if task.together > 64 else 16, _BATCH_SERIES // task.together)

    def next_loss(member: Transformer) -> Tensor:
        batch = task.batch(mine, task.run.random.integers(task.count(mine), size=size))
        # The absolute error generalises better than the squared one, even when judged by the squared.
        errors = (member.predict_batch(batch) - batch.target.nan_to_num()) * ~batch.target.isnan()
        return task.as_answered(errors, batch.source).abs().mean()

    return next_loss
