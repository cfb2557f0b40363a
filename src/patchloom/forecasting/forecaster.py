"""The next samples of a series."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from patchloom.data.lengths import Length
from patchloom.data.recording import Recording
from patchloom.data.schema import Schema
from patchloom.errors import InputError, check_choice
from patchloom.forecasting.backbones import Backbone, open_backbone
from patchloom.forecasting.covariates.roles import ChannelRoles
from patchloom.forecasting.fitted import FittedForecaster
from patchloom.forecasting.forecasts import first_reading, on_clocks, read_series
from patchloom.forecasting.layout import horizon_of
from patchloom.forecasting.options import ForecastOptions, Stage
from patchloom.forecasting.predictor import ForecastPredictor
from patchloom.models.sensor import SensorModel


@dataclass(eq=False, repr=False)
class Forecaster(ForecastOptions, SensorModel[ForecastPredictor], FittedForecaster):
    """A blend of a PatchTST, a ridge regression and exponential smoothing, with the weights that validation favours.

    `targets` are forecast, and the other channels are then covariates: `known` ahead, or else only up to now. With
    `calendar`, so are the hour, the weekday and the season. `series` is the id column of a table of many series.
    `backbone` names a pretrained model, such as "amazon/chronos-2", as one more member.

    `validation` is the share (0.15) or the length (2880, "120d") at the end that chooses the penalty, the checkpoint
    and the blend. With `refit` it is then trained on too.

    >>> import numpy as np, pandas as pd
    >>> hours = pd.date_range("2024-01-01", periods=600, freq="h")
    >>> table = pd.DataFrame({"load": np.sin(np.arange(600) * np.pi / 12)}, hours)
    >>> Forecaster(horizon="1d", steps=20).fit(table).predict(table).index[0]
    Timestamp('2024-01-26 00:00:00')
    """

    _starts_from = ("forecaster",)

    horizon: Length = "auto"

    def training_data(self, X: Any, **options: Any) -> list[Recording]:
        """The series to train on, each on its own calendar, and less any last rows that hold only covariates."""
        earlier, options = self.earlier(), {"rate": self.rate, "series": self.series} | options
        if earlier is not None:  # words keep the channels that they had
            options["categories"] = earlier.state.layout.schema.read_options.get("categories")
        recordings = read_series(X, first_reading(self.known, **options))
        schema = Schema.of(recordings) if earlier is None else earlier.state.layout.schema
        return on_clocks(recordings, schema, ChannelRoles.of(schema, self.targets, self.known))

    def horizon_length(self, recordings: list[Recording]) -> tuple[int, float | None]:
        """The horizon in samples, and the rate that they are counted at."""
        if (source := self.source()) is not None:
            return source.horizon_, source.rate_
        schema = Schema.of(recordings)
        return horizon_of(self.horizon, recordings, schema, self.fixed_rpm), schema.rate

    def fit(self, X: Any, y: None = None) -> Self:
        """Train on a table, a file, a recording or a (channels, time) array, or on a list of them."""
        if y is not None:
            raise InputError("a Forecaster learns from the series alone; pass no y")
        from patchloom.forecasting.training import Trainer  # a model that is only loaded runs without torch

        stage, X = X if isinstance(X, Staged) else (Stage(), X)
        with self._fitting() as run:
            earlier = self.earlier()
            trainer, backbone = Trainer(self, earlier, stage, run), self._backbone(stage.scored)
            recordings = self.training_data(X)
            schema = Schema.of(recordings) if earlier is None else earlier.state.layout.schema
            roles = ChannelRoles.of(schema, self.targets, self.known)
            self.predictor_ = trainer.fit(recordings, roles, self.horizon_length(recordings)[0], backbone)
        return self

    def _backbone(self, scored: ForecastPredictor | None) -> Backbone | None:
        check_choice("precision", self.precision, ("auto", "float32"))
        if self.backbone is None:
            return None
        return (scored and scored.backbone) or open_backbone(self.backbone, self.precision, self.device)


class Staged(NamedTuple):
    """Data to fit on, for one of the two fits of `fit_and_score`."""

    stage: Stage
    recordings: list[Recording]
