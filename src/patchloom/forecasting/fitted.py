"""What a fitted forecaster does: it forecasts series and streams."""

import os
from typing import Any

from patchloom.data.lengths import Length, to_samples
from patchloom.data.recording import Recording
from patchloom.forecasting.engine import Engine
from patchloom.forecasting.forecasts import Forecasts, on_clocks
from patchloom.forecasting.predictor import ForecastPredictor, ForecastState
from patchloom.models.fitted_sensor import FittedSensorModel, Learned
from patchloom.reading.options import ReadOptions
from patchloom.runtime.scanning import ScanPlan
from patchloom.streaming.live import LiveStream


class FittedForecaster(Forecasts, FittedSensorModel[ForecastPredictor]):
    kind, _predictor_type, _state_type = "forecaster", ForecastPredictor, ForecastState

    rpm: float | str | None
    precision: str = "auto"
    horizon_ = Learned[int]("layout.horizon")
    context_ = Learned[int]("layout.context")
    targets_ = Learned[list[str]]("layout.targets")
    season_ = Learned[int]("season")  # the period that the seasonal naive baseline repeats

    def read_options(self, **options: Any) -> ReadOptions:
        return self._fitted.read_options(**options)

    def engine_for(self, recordings: list[Recording], scoring: bool = False) -> tuple[Engine, list[Recording]]:
        engine = self._fitted.engine
        return engine, on_clocks(recordings, engine.layout.schema, engine.layout.roles)

    def stream(
        self, count: int | None = None, *, state: str | os.PathLike[str] | None = None, hop: Length = 1, **options: Any
    ) -> LiveStream:
        """A forecast every `hop`: `horizon_` rows, with the last sample seen as `origin`."""
        layout = self._fitted.state.layout
        plan = self._live_plan(to_samples("hop", hop, self.rate_, float(self.rpm) if self.rpm else None))
        return self._open_stream(plan, layout.level_schema, count, state, **options)

    def _new_plan(self, predictor: ForecastPredictor, hop: int | None) -> ScanPlan:
        plan = predictor.engine.scan_plan(hop or 1)
        predictor.graph("forecast")  # now, and not when the first row is due
        return plan
