"""A fitted forecaster: its members' blend, their intervals, and any pretrained backbone beside them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from patchloom.data.windows import columns_of
from patchloom.forecasting.backbones import Backbone, backbone_of
from patchloom.forecasting.covariates.calendars import calendar_of
from patchloom.forecasting.engine import Answers, Cases, Engine
from patchloom.forecasting.forecasts import on_clocks
from patchloom.forecasting.layout import ForecastLayout
from patchloom.forecasting.members.intervals import Intervals
from patchloom.members.names import Contribution
from patchloom.models.predictor import FittedState, Predictor
from patchloom.reading.labelled.dataset import Dataset
from patchloom.runtime.scanning import ScanPlan
from patchloom.scoring.occlusion import SensorExplanation, occlude, refuse_label, windows_to_explain
from patchloom.store.state import nested, part

if TYPE_CHECKING:
    from patchloom.forecasting.members.network import ForecastNetwork
    from patchloom.runtime.tracing import Trace

BACKBONE = "backbone"


@dataclass(frozen=True)
class BackboneState:
    name: str
    config: dict[str, Any]
    identity: str
    contribution: Contribution


class ForecastState(FittedState, frozen=True, kw_only=True):
    layout: ForecastLayout
    season: int  # the period that the seasonal naive baseline repeats
    intervals: Intervals
    backbone: BackboneState | None = None  # the weights of `members` are shares of what it leaves


@dataclass(frozen=True)
class ForecastPredictor(Predictor[ForecastState, "ForecastNetwork"]):
    backbone: Backbone | None = None  # None too if it has no weight

    @classmethod
    def build(cls, state: ForecastState) -> ForecastNetwork:
        from patchloom.forecasting.members.catalogue import MEMBERS
        from patchloom.forecasting.members.network import network_for
        from patchloom.members.blend import Blend

        layout = state.layout
        if sorted(layout.roles.inputs + layout.roles.known) != list(range(len(layout.schema.channels))):
            raise ValueError("its targets and covariates do not match its channels")
        if not max(0, layout.cycle - 1, layout.lags - 1) < layout.context:
            raise ValueError("its context is shorter than what its members read")
        return network_for(Blend.empty(MEMBERS, state.members, layout), layout)

    @classmethod
    def restore(
        cls, state_type: type[ForecastState], config: dict[str, Any], arrays: dict[str, np.ndarray], source: Path
    ) -> Self:
        own = {name: array for name, array in arrays.items() if not name.startswith(f"{BACKBONE}/")}
        predictor = super().restore(state_type, config, own, source)
        if (saved := predictor.state.backbone) is None or not saved.contribution.weight:
            return predictor
        placing = config["params"]["precision"], config["params"]["device"]
        backbone = backbone_of(saved.name, saved.config, saved.identity, part(BACKBONE, arrays), *placing)
        return replace(predictor, backbone=backbone)

    def arrays(self) -> dict[str, np.ndarray]:
        return super().arrays() | ({} if self.backbone is None else nested(BACKBONE, dict(self.backbone.arrays())))

    def contributions(self) -> dict[str, Contribution]:
        if (saved := self.state.backbone) is None:
            return self.state.members
        left = 1 - saved.contribution.weight
        members = {name: replace(row, weight=left * row.weight) for name, row in self.state.members.items()}
        return members | {BACKBONE: saved.contribution}

    @property
    def engine(self) -> Engine:
        state = self.state
        share = 0.0 if state.backbone is None else state.backbone.contribution.weight
        return Engine(state.layout, state.season, state.seen, self._of_members, self.backbone, share)

    def _of_members(self, cases: Cases, levels: np.ndarray | None) -> Answers:
        layout, intervals, count = self.state.layout, self.state.intervals, len(self.state.layout.roles.targets)
        inputs, gain = columns_of(cases.contexts[..., -layout.context :], layout.roles.inputs), cases.gain[:, :count]
        if layout.roles.many or cases.effect is not None:
            inputs = inputs / cases.gain
        if cases.effect is not None:
            inputs[:, :count] -= cases.effect[..., : layout.context]
        graph = self.graph("forecast")
        points = layout.apply_graph(graph, inputs)[0] if graph else layout.apply(self.network, inputs, self.device)
        answers = (points if cases.effect is None else points + cases.effect[..., layout.context :]) * gain
        if levels is None:
            return answers, None
        volatility = intervals.volatility(intervals.signs(inputs, points, layout)) * layout.target_scale[:, None] * gain
        return answers, intervals.offsets(volatility, layout.horizon, levels)

    def traces(self) -> dict[str, Callable[[], Trace]]:
        return {"forecast": self._trace}

    def _trace(self) -> Trace:
        from patchloom.runtime.tracing import Trace, batches

        layout, network = self.state.layout, self.network
        examples = batches(samples=layout.examples(layout.context, layout.roles.inputs))
        return Trace(network, lambda samples: (network(samples),), examples, ["forecast"])

    def scan_plan(self) -> ScanPlan:
        return self.engine.scan_plan()

    def explain(self, data: Dataset, label: Any) -> SensorExplanation:
        """The change is the root mean square change of the last forecast."""
        refuse_label(label)
        engine, layout, schema, roles = (
            self.engine,
            self.state.layout,
            self.state.layout.schema,
            self.state.layout.roles,
        )
        data = Dataset(on_clocks(data.recordings, schema, roles)) if roles.past or roles.known else data
        signal = layout.conform(data.recordings[0])
        window = windows_to_explain(signal, data.segments, layout.context, layout.context)[-1:]
        gain = roles.gains(
            schema, signal.values.T, np.zeros(1, int), np.array([len(signal)]), [signal.recording.series]
        )
        columns = len(signal) + np.arange(-layout.context, layout.horizon)
        calendar = calendar_of(signal, columns, roles.effects.cycles if roles.effects else [])[None]

        def forecast(contexts: np.ndarray) -> np.ndarray:
            future = np.zeros((len(contexts), len(roles.known), layout.horizon))  # it adds the same to every case
            effect = roles.effects_of(
                schema, np.dstack([contexts[:, roles.known], future]), calendar.repeat(len(future), 0)
            )
            if effect is not None:
                effect[..., layout.context :] = 0
            return engine.answer(Cases(contexts, future * np.nan, gain, effect)) / layout.target_scale[:, None]

        def change(contexts: np.ndarray) -> np.ndarray:
            return np.sqrt(np.nanmean(np.square(forecast(contexts) - unchanged), (1, 2)))

        unchanged = forecast(window.take())
        return occlude(schema, layout.architecture.patch, signal, window, change, None)
