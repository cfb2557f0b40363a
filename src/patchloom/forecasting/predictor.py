"""A fitted forecaster: from contexts to forecasts and their quantiles."""

from typing import Any

import numpy as np

from patchloom.data.windows import Windows
from patchloom.forecasting.covariates import Cases, calendar_of
from patchloom.forecasting.intervals import Intervals
from patchloom.forecasting.layout import ForecastLayout
from patchloom.forecasting.member import ForecastMember
from patchloom.forecasting.network import ForecastNetwork, network_for
from patchloom.forecasting.ridge import LagRidge
from patchloom.forecasting.transformer import Transformer
from patchloom.members.blend import Blend
from patchloom.models.predictor import FittedState, Predictor
from patchloom.reading.labelled.dataset import Dataset
from patchloom.runtime.scanning import Columns, Memory, ScanPlan
from patchloom.scoring.occlusion import SensorExplanation, occlude, refuse_label, windows_to_explain

MEMBERS: list[type[ForecastMember]] = [Transformer, LagRidge]  # the transformer stays first


class ForecastState(FittedState, frozen=True, kw_only=True):
    layout: ForecastLayout
    season: int  # the period that the seasonal naive baseline repeats
    intervals: Intervals


class ForecastPredictor(Predictor[ForecastState, ForecastNetwork]):
    @classmethod
    def build(cls, state: ForecastState) -> ForecastNetwork:
        layout = state.layout
        if sorted(layout.roles.inputs + layout.roles.known) != list(range(len(layout.schema.channels))):
            raise ValueError("its targets and covariates do not match its channels")
        return network_for(Blend.empty(MEMBERS, state.members, layout), layout)

    def answer(self, cases: Cases, levels: np.ndarray | None = None) -> np.ndarray:
        """(B, targets, horizon), with a last axis for the `levels` of quantiles."""
        layout, intervals = self.state.layout, self.state.intervals
        outputs = layout.apply(self.network, Windows.of_cases(cases.contexts), self.device)
        answers = (outputs + cases.effect) * cases.gain
        if levels is None:
            return answers
        scale = layout.target_scale
        volatility = intervals.volatility(cases.contexts[:, : len(scale)], scale) * scale[:, None] * cases.gain
        return answers[..., None] + intervals.offsets(volatility, layout.horizon, levels)

    def scan_plan(self) -> ScanPlan:
        layout, device = self.state.layout, self.device
        layout.check_self_contained("run on a stream")
        self.network.blend.require("streams")
        context, horizon, targets, inputs = layout.context, layout.horizon, layout.targets, layout.roles.inputs

        def answer(samples: np.ndarray, count: int, memory: Memory) -> Columns:
            windows = Windows.along(samples, context, count).of_columns(inputs)
            forecasts = layout.apply(self.network, windows, device).transpose(1, 0, 2).reshape(len(targets), -1)
            return {**dict(zip(targets, forecasts, strict=True)), "warming_up": windows.warming_up().repeat(horizon)}

        batch = max(1, 2**20 // (horizon * len(targets)))
        return ScanPlan(answer, context, 1, context, context, batch, device, ahead=horizon, watch=layout.watch())

    def explain(self, data: Dataset, label: Any) -> SensorExplanation:
        """The change is the root mean square change of the last forecast."""
        refuse_label(label)
        layout, schema, roles = self.state.layout, self.state.layout.schema, self.state.layout.roles
        if roles.known:
            data = Dataset([roles.history(schema, data.recordings[0])])
        signal = layout.conform(data.recordings[0])
        window = windows_to_explain(signal, data.segments, layout.context, layout.context)[-1:]
        gain = roles.gain(schema, signal.values, signal.recording.series)[None]
        calendar = calendar_of(signal, len(signal) + np.arange(-layout.context, layout.horizon), roles.cycles)[None]

        def forecast(cases: np.ndarray) -> np.ndarray:
            future = np.zeros((len(cases), len(roles.known), layout.horizon))  # it adds the same to every case
            prepared = roles.cases(schema, cases, gain, future, calendar.repeat(len(cases), 0))
            return self.answer(Cases(prepared.contexts)) / layout.target_scale[:, None]

        def change(cases: np.ndarray) -> np.ndarray:
            return np.sqrt(np.nanmean(np.square(forecast(cases) - unchanged), (1, 2)))

        unchanged = forecast(window.take())
        return occlude(schema, layout.architecture.patch, signal, window, change, None)
