"""The next samples of a series."""

import os
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from msgspec import structs

from patchloom.data.lengths import Length, to_samples
from patchloom.data.recording import Recording
from patchloom.data.schema import Schema
from patchloom.data.windows import Corpus, Windows
from patchloom.devices import resolve_device
from patchloom.errors import InputError
from patchloom.feedback import few_notes
from patchloom.forecasting.backtests import backtest, best_season
from patchloom.forecasting.covariates import ChannelRoles
from patchloom.forecasting.forecasts import forecast
from patchloom.forecasting.intervals import Intervals
from patchloom.forecasting.layout import ForecastLayout, check_room
from patchloom.forecasting.member import ForecastTask
from patchloom.forecasting.network import ForecastNetwork, network_for
from patchloom.forecasting.predictor import MEMBERS, ForecastPredictor, ForecastState
from patchloom.members.blend import fit_blend, refit_blend
from patchloom.members.member import choose_members
from patchloom.models.fitted import as_levels
from patchloom.models.parallel import on_workers
from patchloom.models.predictor import remember
from patchloom.models.sensor import Learned, SensorModel
from patchloom.reading.labelled.dataset import segments_of
from patchloom.reading.options import ReadOptions
from patchloom.reading.recordings import as_recordings
from patchloom.scoring.evaluation import Evaluation
from patchloom.streaming.live import LiveStream
from patchloom.training.loop import Run


@dataclass(eq=False, repr=False)
class Forecaster(SensorModel[ForecastPredictor]):
    """A PatchTST blended with a ridge regression, with the weights that validation favours.

    `targets` are forecast, and the other channels are then covariates: `known` ahead, or else only up to now. With
    `calendar`, so are the hour, the weekday and the season. `series` is the id column of a table of many series.

    `validation` is the share (0.15) or the length (2880, "120d") at the end that chooses the penalty, the checkpoint
    and the blend. With `refit` it is then trained on too.

    >>> hours = pd.date_range("2024-01-01", periods=600, freq="h")
    >>> table = pd.DataFrame({"load": np.sin(np.arange(600) * np.pi / 12)}, hours)
    >>> Forecaster(horizon="1d", steps=20).fit(table).predict(table).index[0]
    Timestamp('2024-01-26 00:00:00')
    """

    kind, _starts_from = "forecaster", ("forecaster",)
    _predictor_type, _state_type = ForecastPredictor, ForecastState

    horizon: Length = "auto"
    _: KW_ONLY
    targets: Any = None
    known: Any = None
    calendar: bool = False
    series: str | None = None
    context: Length = "auto"
    members: str | Sequence[str] = "auto"
    validation: float | Length = 0.15
    refit: bool = True

    horizon_ = Learned[int]("layout.horizon")
    context_ = Learned[int]("layout.context")
    targets_ = Learned[list[str]]("layout.targets")
    season_ = Learned[int]("season")  # the period that the seasonal naive baseline repeats

    def training_data(self, X: Any, **options: Any) -> list[Recording]:
        """The series to train on, less any last rows that hold only what is known ahead."""
        recordings = as_recordings(X, replace(ReadOptions(rate=self.rate, series=self.series), **options))
        if not self.known:
            return recordings
        schema = Schema.of(recordings)
        roles = ChannelRoles.of(schema.channels, self.targets, self.known)
        return [roles.history(schema, recording) for recording in recordings]

    def horizon_length(self, recordings: list[Recording]) -> tuple[int, float | None]:
        """The horizon in samples, and the rate that they are counted at."""
        if (source := self.source()) is not None:
            return source.horizon_, source.rate_
        rate = Schema.of(recordings).rate
        return self.samples("horizon", int(np.clip(max(map(len, recordings)) // 20, 1, 96)), rate), rate

    def fit(self, X: Any, y: None = None) -> Self:
        """Train on a table, a file, a recording or a (channels, time) array, or on a list of them."""
        if y is not None:
            raise InputError("a Forecaster learns from the series alone; pass no y")
        with self._fitting() as run:
            recordings, earlier = self.training_data(X), self.earlier()
            self.predictor_ = self._train(*self._lay_out(recordings, earlier), earlier, run)
        return self

    def _lay_out(
        self, recordings: list[Recording], earlier: ForecastPredictor | None
    ) -> tuple[ForecastLayout, Corpus, np.ndarray]:
        """The layout, the data, and the length of each signal's training part."""
        horizon, rate = self.horizon_length(recordings)
        if earlier is None:
            schema = replace(Schema.of(recordings), holds=True)
            schema.name_odd_ones(recordings)
            longest_context = self.samples("context", max(512, min(2 * horizon // 3, 4096)), rate)
        else:
            layout = self.inherit(
                earlier.state.layout, recordings, horizon=horizon, context=earlier.state.layout.context
            )
            schema, longest_context = layout.schema, layout.context
        roles = ChannelRoles.of(schema.channels, self.targets, self.known)
        with few_notes():
            corpus = Corpus([schema.conform(recording, longest_context + horizon) for recording in recordings])
        cuts = np.diff(corpus.offsets) - self._validation_lengths(np.diff(corpus.offsets), horizon, rate)
        if earlier is None:
            layout = ForecastLayout.choose(self, schema, roles, corpus, cuts, horizon, longest_context)
        elif (roles.targets, roles.past) != (layout.roles.targets, layout.roles.past):
            raise InputError("give the same targets and known as the model given as init was fitted with")
        else:
            layout.check_scale(corpus.samples)
            check_room(corpus, cuts, layout.context, horizon)
        return structs.replace(layout, roles=roles, series=self.series), corpus, cuts

    def _validation_lengths(self, lengths: np.ndarray, horizon: int, rate: float | None) -> np.ndarray:
        if 0 < (share := pd.to_numeric(self.validation, errors="coerce")) < 1:
            return np.maximum(np.round(lengths * share).astype(np.int64), horizon)
        if (length := to_samples("validation", self.validation, rate, self.fixed_rpm)) < horizon:
            raise InputError(f"the validation part of {length:,} samples is shorter than the horizon of {horizon:,}")
        return np.full(len(lengths), length)

    def _train(
        self, layout: ForecastLayout, corpus: Corpus, cuts: np.ndarray, earlier: ForecastPredictor | None, run: Run
    ) -> ForecastPredictor:
        lengths, context, roles = np.diff(corpus.offsets), layout.context, layout.roles
        first = np.where(cuts >= context + layout.horizon, context, cuts // 4 + 1)
        parts = [layout.windows(corpus, first, cuts), layout.windows(corpus, cuts.clip(min=1), lengths)]
        if not all(map(len, parts)):
            part = "validation part" if len(parts[0]) else "training part"
            raise InputError(f"the {part} has no values to forecast; check for empty rows, or change validation")
        schema = layout.schema.measured(parts[0].covered())
        if self.series is not None:
            roles = roles.with_stds(schema, corpus, np.where(cuts > 1, cuts, lengths))
        samples = roles.prepare(schema, corpus).samples
        targets = replace(parts[1], samples=samples).of_columns(range(len(roles.targets)))
        season = best_season(targets, context, schema.scale[roles.targets])
        if (roles := roles.with_effects(schema, corpus, parts, context, self.calendar, self.refit)).effects:
            samples = roles.prepare(schema, corpus).samples
        layout = structs.replace(layout, schema=schema, roles=roles)
        training, validation = (replace(part, samples=samples) for part in parts)
        everything = replace(layout.windows(corpus, first, lengths), samples=samples) if self.refit else None

        device, inherited = resolve_device(self.device), earlier.network.blend.members if earlier else {}
        task = ForecastTask(self, layout, training, validation, everything, inherited, run, device)
        members = [kind(layout).to(device) for kind in choose_members(self.members, MEMBERS, task)]
        blend, _ = fit_blend(members, task, earlier.state.members if earlier else None)
        network = network_for(blend, layout).to(device)
        network.fit(training, validation)
        # Before the refit, after which there would be no errors on unseen data.
        intervals = _intervals(network, task, season)
        if everything is not None and run.stopped != "interrupted":
            refit_blend(blend, task)
            network.refit(everything)
        seen = remember(layout, corpus.signals, earlier)
        state = ForecastState(blend.contributions, seen, {}, layout=layout, season=season, intervals=intervals)
        return ForecastPredictor(state, network.eval())

    def predict(self, X: Any, future: Any = None, executor: Executor | None = None) -> Any:
        """The targets' next `horizon_` samples after the end of `X`, in its units.

        A table, a file or a recording gives a table with the coming timestamps. (channels, time) gives
        (targets, horizon), and (cases, channels, time) gives (cases, targets, horizon).

        `future` holds the coming values of the `known` channels, laid out like `X`. Without it, they are taken from
        last rows of `X` whose targets are empty.
        """
        if executor is None:
            return forecast(self._fitted, X, future, None)
        if future is not None:
            raise InputError("with an executor, give what is known ahead as last rows of each case, not as future")
        return on_workers(self, "predict", X, executor, folders_are_recordings=True)

    def predict_quantiles(self, X: Any, quantiles: Sequence[float] = (0.1, 0.5, 0.9), future: Any = None) -> Any:
        """`predict` at each of these levels, from its past errors. The 0.5 level is `predict` itself.

        An array gains a last axis. A table comes back long, with a `quantile` column after its time.
        """
        return forecast(self._fitted, X, future, as_levels(quantiles))

    def backtest(self, data: Any, start: Any = None) -> Evaluation:
        """Forecast from every position after `start` (a row, a duration or a timestamp), with no refit in between.

        The result has errors and coverage beside seasonal naive, and in `details` a forecast for every horizon. By
        default it starts where the training data ended.
        """
        recordings = as_recordings(data, self._fitted.read_options())
        bounds = pd.DataFrame({"start": [start], "label": None})
        starts = None if start is None else [int(segments_of(each, bounds)["start"].iloc[0]) for each in recordings]
        return backtest(self.predictor_, recordings, starts)

    def stream(
        self, count: int | None = None, *, state: str | os.PathLike[str] | None = None, hop: Length = 1, **options: Any
    ) -> LiveStream:
        """A forecast every `hop`, once a context has come: `horizon_` rows, with the last sample seen as `origin`."""
        plan = replace(self._fitted.scan_plan(), hop=to_samples("hop", hop, self.rate_, self.fixed_rpm))
        return self._open_stream(plan, count, state, **options)


def _intervals(network: ForecastNetwork, task: ForecastTask, season: int) -> Intervals:
    layout, scale = task.layout, task.layout.target_scale
    intervals = Intervals.unmeasured(layout.context, layout.horizon, season)

    def errors(windows: Windows) -> np.ndarray:
        windows = windows.evenly(max(8, max(2048, 2**21 // windows.length) // windows.samples.shape[1]))
        contexts, truth = np.split(windows.take(), [layout.context], axis=-1)
        residuals = truth[:, : len(scale)] - layout.apply(network, Windows.of_cases(contexts), task.device)
        volatility = intervals.volatility(contexts[:, : len(scale)], scale)
        return residuals / (scale[:, None] * np.where(volatility > 0, volatility, np.nan))

    horizons = (len(task.training) + len(task.validation)) / layout.horizon
    return intervals.measured(errors(task.training), errors(task.validation), task.trust, horizons)
