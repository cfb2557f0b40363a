"""The next samples of a series."""

import os
from collections.abc import Sequence
from concurrent.futures import Executor
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from patchloom.data.lengths import Length, to_samples
from patchloom.data.recording import Recording
from patchloom.data.schema import Schema
from patchloom.data.windows import Corpus, Windows
from patchloom.devices import resolve_device
from patchloom.errors import InputError, check_memory
from patchloom.features.periods import dominant_periods, patch_for
from patchloom.forecasting.backtests import backtest
from patchloom.forecasting.covariates import Cases, Roles
from patchloom.forecasting.forecasts import as_levels, forecast
from patchloom.forecasting.intervals import Intervals
from patchloom.forecasting.training import BATCH_SERIES, CrossTrainer, ForecastTrainer, best_season, trust_in
from patchloom.models.sensor import SensorModel, TorchFunction
from patchloom.nn.patchtst import BlendedForecast, CovariateForecast, PatchTST
from patchloom.reading.labelled.dataset import segments_of
from patchloom.reading.options import ReadOptions
from patchloom.reading.recordings import as_recordings
from patchloom.runtime.scanning import Columns, Memory, ScanPlan
from patchloom.scoring.evaluation import Evaluation
from patchloom.store.configs import TokenizerChoice
from patchloom.streaming.live import LiveStream
from patchloom.training.loop import Run

_LINEAR_INPUTS = 2048  # a linear map's solve is cubic in its inputs
_TOKENS = 16  # in a context, about
_MOST_WINDOWS = 2_000_000  # places to draw from; longer data is stepped through


class Forecaster(SensorModel):
    """A PatchTST blended with a ridge regression, in the share that validation favours.

    `targets` are forecast, and the other channels are then covariates: `known` ahead, or else only up to now. With
    `calendar`, so are the hour, the weekday and the season. `series` is the id column of a table of many series.

    `validation` is the share (0.15) or the length (2880, "120d") at the end that chooses the penalty, the checkpoint
    and the blend. With `refit` it is then trained on too.

    >>> hours = pd.date_range("2024-01-01", periods=600, freq="h")
    >>> table = pd.DataFrame({"load": np.sin(np.arange(600) * np.pi / 12)}, hours)
    >>> Forecaster(horizon="1d", steps=20).fit(table).predict(table).index[0]
    Timestamp('2024-01-26 00:00:00')
    """

    kind = "forecaster"
    _starts_from = ("forecaster",)
    _state = ("season_", "intervals_", "roles_")

    season_: int  # the period that the seasonal naive baseline repeats
    intervals_: dict[str, Any]
    roles_: dict[str, Any]

    def __init__(
        self,
        horizon: Length = "auto",
        *,
        targets: Any = None,
        known: Any = None,
        calendar: bool = False,
        series: str | None = None,
        context: Length = "auto",
        patch: Length = "auto",
        stride: Length = "auto",
        tokenizer: TokenizerChoice = "auto",
        mix_channels: bool = False,
        size: str = "auto",
        steps: int | str = "auto",
        init: Any = None,
        validation: float | Length = 0.15,
        refit: bool = True,
        rate: float | None = None,
        rpm: float | None = None,
        random_state: int | None = 0,
        time_limit: float | None = None,
        device: str = "auto",
        progress: bool | None = None,
    ) -> None:
        self.horizon = horizon
        self.targets = targets
        self.known = known
        self.calendar = calendar
        self.series = series
        self.context = context
        self.patch = patch
        self.stride = stride
        self.tokenizer = tokenizer
        self.mix_channels = mix_channels
        self.size = size
        self.steps = steps
        self.init = init
        self.validation = validation
        self.refit = refit
        self.rate = rate
        self.rpm = rpm
        self.random_state = random_state
        self.time_limit = time_limit
        self.device = device
        self.progress = progress

    @property
    def horizon_(self) -> int:
        return self.architecture_["horizon"]

    @property
    def context_(self) -> int:
        return self.architecture_["context"]

    @property
    def _span(self) -> int:
        return self.context_

    @property
    def roles(self) -> Roles:
        return Roles(**self.roles_)

    @property
    def targets_(self) -> list[str]:
        return [self.channels_[place] for place in self.roles.targets]

    def describe(self) -> str:
        """The resolved lengths, in words."""
        return f"{self._describe(horizon=self.horizon_, context=self.context_)}: {self._tokens(self.context_)} tokens"

    def _build(self) -> BlendedForecast | CovariateForecast:
        roles, context = self.roles, self.context_
        own = len(roles.read if self.architecture_["mix_channels"] else roles.targets)
        arguments: dict[str, Any] = self.architecture_ | {"channels": own}
        transformer = PatchTST(**arguments)
        network = BlendedForecast(transformer, self.horizon_, min(context, _LINEAR_INPUTS))
        if not roles.past:
            return network
        lags = min(context, max(2 * self.horizon_, 32), _LINEAR_INPUTS // len(roles.read))
        return CovariateForecast(network, len(roles.read), len(roles.targets), lags)

    def _check_restored(self) -> None:
        super()._check_restored()
        if sorted(self.roles.read + self.roles.known) != list(range(len(self.channels_))):
            raise ValueError("its targets and covariates do not match its channels")

    def history_in(self, X: Any, **options: Any) -> list[Recording]:
        """The series to train on, less last rows that hold only what is known ahead."""
        recordings = as_recordings(X, replace(ReadOptions(rate=self.rate, series=self.series), **options))
        if not self.known:
            return recordings
        schema = Schema.of(recordings)
        roles = Roles.of(schema.channels, self.targets, self.known)
        return [roles.history(schema, recording) for recording in recordings]

    def resolve_horizon(self, recordings: list[Recording]) -> tuple[int, float | None]:
        """The horizon in samples, and the rate that they are counted at."""
        if (source := self.source()) is not None:
            return source.horizon_, source.rate_
        rate = Schema.of(recordings).rate
        return self._length("horizon", int(np.clip(max(map(len, recordings)) // 20, 1, 96)), rate), rate

    def fit(self, X: Any, y: None = None) -> Self:
        """Train on a table, a file, a recording or a (channels, time) array, or on a list of them."""
        if y is not None:
            raise InputError("a Forecaster learns from the series alone; pass no y")
        with self._fitting() as (run, random):
            recordings, source = self.history_in(X), self.source()
            if source is None:
                self.schema_ = replace(Schema.of(recordings), holds=True)
                self.schema_.name_odd_ones(recordings)
            else:
                self._inherit(source, recordings, "horizon", "context")
            roles = Roles.of(self.channels_, self.targets, self.known)
            if source is not None and (roles.targets, roles.past) != (source.roles.targets, source.roles.past):
                raise InputError("give the same targets and known as the model given as init was fitted with")
            self.roles_ = asdict(roles)
            horizon, rate = self.resolve_horizon(recordings)
            most = source.context_ if source else self._length("context", max(512, min(2 * horizon // 3, 4096)), rate)
            corpus = self._corpus(recordings, most + horizon)
            lengths = np.diff(corpus.offsets)
            cuts = lengths - self._validation_lengths(lengths, horizon)
            if source is None:
                self._lay_out(corpus, cuts, horizon, most)
            else:
                _check_room(lengths, cuts, most, horizon)
            self._train(corpus, cuts, source, run, random)
            self._remember(corpus.signals, source)
        return self

    def _lay_out(self, corpus: Corpus, cuts: np.ndarray, horizon: int, longest_context: int) -> None:
        # A short series cannot spare a long context: most of it is kept for targets.
        spare = (cuts.max() - horizon) * len(cuts) // (len(cuts) + 3)
        automatic = int(np.clip(spare // 16 * 16 or spare, 2, longest_context))
        context = self._length("context", automatic, self.rate_)
        patch = max(min(4, context), -(-context // _TOKENS))
        longest = np.argsort(-cuts, kind="stable")[:64]
        longest = longest[cuts[longest] >= cuts.max() // 2]
        rows = [corpus.signals[index].values[self.roles.targets, : max(0, cuts[longest].min())] for index in longest]
        if self.patch == "auto" and len(rows) and (periods := dominant_periods(np.concatenate(rows), 1)):
            patch = min(patch_for(periods[0], patch), context)
            tokens = min(round(context / patch), max(spare, context) // patch)
            context = self._length("context", tokens * patch, self.rate_)
        _check_room(np.diff(corpus.offsets), cuts, context, horizon)
        maps = 1 + len(self.targets_) * bool(self.roles.past)
        check_memory("the forecaster", 40.0 * horizon * (4096 * maps + len(self.channels_)), "shorten the horizon")
        self.architecture_ = self._layers(("context", context), patch, "tiny", "linear", None)
        self.architecture_["horizon"] = horizon

    def _validation_lengths(self, lengths: np.ndarray, horizon: int) -> np.ndarray:
        share = pd.to_numeric(self.validation, errors="coerce")
        if 0 < share < 1:
            return np.maximum(np.round(lengths * share).astype(np.int64), horizon)
        length = to_samples("validation", self.validation, self.rate_, self.rpm)
        if length < horizon:
            raise InputError(f"the validation part of {length:,} samples is shorter than the horizon of {horizon:,}")
        return np.full(len(lengths), length)

    def forecast_windows(
        self, corpus: Corpus, begin: np.ndarray, end: np.ndarray, most: int = _MOST_WINDOWS
    ) -> Windows:
        """Context and target together, for every target that lies between `begin` and `end` of its signal."""
        hop = 1 + int((end - begin).clip(min=0).sum()) // most
        windows = corpus.forecasts(begin, end, self.context_, self.horizon_, hop)
        own = windows.of_columns(self.roles.targets)
        return windows[(own.share_present(0, self.context_) > 0) & (own.share_present(self.context_) > 0)]

    def _train(self, corpus: Corpus, cuts: np.ndarray, source: Any, run: Run, random: np.random.Generator) -> None:
        network = self._build().to(resolve_device(self.device))
        lengths, context, roles = np.diff(corpus.offsets), self.context_, self.roles
        first = np.where(cuts >= context + self.horizon_, context, cuts // 4 + 1)
        parts = [self.forecast_windows(corpus, first, cuts), self.forecast_windows(corpus, cuts.clip(min=1), lengths)]
        if not all(map(len, parts)):
            part = "validation part" if len(parts[0]) else "training part"
            raise InputError(f"the {part} has no values to forecast; check for empty rows, or change validation")
        schema = self.schema_ = self.schema_.measured(parts[0].covered())
        if self.series is not None:
            roles = roles.with_spreads(schema, corpus, np.where(cuts > 1, cuts, lengths))
        scale, targets = schema.scale[roles.read], range(len(roles.targets))
        scaled = replace(parts[1], samples=roles.prepare(schema, corpus).samples)
        self.season_ = best_season(scaled.of_columns(targets), context, scale[targets])
        roles = roles.with_effects(schema, corpus, parts, context, self.calendar, self.refit)
        self.roles_, samples = asdict(roles), roles.prepare(schema, corpus).samples
        training, validation = (replace(part, samples=samples) for part in parts)

        own = network.own if isinstance(network, CovariateForecast) else network
        columns = range(own.transformer.channels)
        if source is not None:
            own.load_state_dict(getattr(source.network_, "own", source.network_).state_dict())
        trainer = ForecastTrainer(own, scale[columns], run, random, trained=source is not None)
        steps = self._steps(np.clip(len(training) * len(columns) / BATCH_SERIES, 300, 3000))  # one pass
        trainer.fit(training.of_columns(columns), validation.of_columns(columns), steps, self.refit)
        if isinstance(network, CovariateForecast):
            network.scale.copy_(torch.from_numpy(scale[:, None]))
            (cross := CrossTrainer(network)).fit(training, validation)
        # Before the refit, after which there would be no errors on unseen data.
        self.intervals_ = asdict(self._intervals(network.eval(), training, validation))
        if self.refit and run.stopped != "interrupted":
            everything = replace(self.forecast_windows(corpus, first, lengths), samples=samples)
            trainer.refit(everything.of_columns(columns))
            if isinstance(network, CovariateForecast):
                cross.refit(everything)
        self.network_ = network.eval()

    def _intervals(self, network: torch.nn.Module, training: Windows, validation: Windows) -> Intervals:
        intervals = Intervals.unmeasured(self.context_, self.horizon_, self.season_)
        scale = self.schema_.scale[self.roles.targets]

        def errors(windows: Windows) -> np.ndarray:
            series = max(2048, 2**21 // windows.length)
            windows = windows.evenly(max(8, series // windows.samples.shape[1]))
            contexts, truth = np.split(windows.take(), [self.context_], axis=-1)
            missed = truth[:, : len(scale)] - self._apply(network, Windows.of_cases(contexts), network)
            unrest = intervals.unrest(contexts[:, : len(scale)], scale)
            return missed / (scale[:, None] * np.where(unrest > 0, unrest, np.nan))

        horizons = (len(training) + len(validation)) / self.horizon_
        return intervals.measured(errors(training), errors(validation), trust_in(validation, self.horizon_), horizons)

    def predict(self, X: Any, future: Any = None, executor: Executor | None = None) -> Any:
        """The targets' next `horizon_` samples after the end of `X`, in its units.

        A table, a file or a recording gives a table with the coming timestamps. (channels, time) gives
        (targets, horizon), and (cases, channels, time) gives (cases, targets, horizon).

        `future` holds the coming values of the `known` channels, laid out like `X`. Without it, they are taken from
        last rows of `X` whose targets are empty.
        """
        if executor is not None and future is not None:
            raise InputError("with an executor, give what is known ahead as last rows of each case, not as future")
        return self._on_workers("predict", X, executor) if executor else forecast(self, X, future, None)

    def predict_quantiles(self, X: Any, quantiles: Sequence[float] = (0.1, 0.5, 0.9), future: Any = None) -> Any:
        """`predict` at each of these levels, from its past errors. The 0.5 level is `predict` itself.

        An array gains a last axis. A table comes back long, with a `quantile` column after its time.
        """
        return forecast(self, X, future, as_levels(quantiles))

    def answer(self, cases: Cases, levels: np.ndarray | None = None) -> np.ndarray:
        """(B, targets, horizon), with a last axis for the `levels` of quantiles."""
        answers = self._apply(self.network_, Windows.of_cases(cases.contexts), self.network_)
        answers = (answers + cases.effect) * cases.gain
        if levels is None:
            return answers
        intervals, scale = Intervals(**self.intervals_), self.schema_.scale[self.roles.targets]
        unrest = intervals.unrest(cases.contexts[:, : len(scale)], scale) * scale[:, None] * cases.gain
        return answers[..., None] + intervals.offsets(unrest, self.horizon_, levels)

    def backtest(self, data: Any, start: Any = None) -> Evaluation:
        """Forecast from every position after `start` (a row, a duration or a timestamp), with no refit in between.

        The result has errors and coverage beside seasonal naive, and in `details` a forecast for every horizon. By
        default it starts where the training data ended.
        """
        self.check_fitted()
        recordings = as_recordings(data, ReadOptions(**self.reading()))
        bounds = pd.DataFrame({"start": [start], "label": None})
        starts = None if start is None else [int(segments_of(each, bounds)["start"].iloc[0]) for each in recordings]
        return self.evaluate_from(recordings, starts)

    def evaluate_from(self, recordings: list[Recording], starts: list[int] | None = None) -> Evaluation:
        """`backtest`, from a row of each recording."""
        self.check_fitted()
        return backtest(self, self._corpus(recordings, self.context_ + self.horizon_), starts)

    def check_scale(self, samples: np.ndarray) -> None:
        if self.series is None:  # many series may well differ in size
            super().check_scale(samples)

    def _check_self_contained(self, doing: str) -> None:
        roles = self.roles
        if roles.effects or (roles.spreads and roles.past):
            raise InputError(
                f"a forecaster with covariates known ahead, a calendar, or covariates in many series cannot {doing}; "
                "use predict"
            )

    def stream(
        self, count: int | None = None, *, state: str | os.PathLike[str] | None = None, hop: Length = 1, **options: Any
    ) -> LiveStream:
        """A forecast every `hop`, once a context has come: `horizon_` rows, with the last sample seen as `origin`."""
        self.check_fitted()
        steps = replace(self._stepping(), hop=to_samples("hop", hop, self.rate_, self.rpm))
        return self._live(steps, count, state, **options)

    def as_function(self) -> TorchFunction:
        self._check_self_contained("be exported")
        network, read = deepcopy(self.network_).cpu(), self.roles.read
        return network, lambda x: (network(x[:, read]),), ["forecast"], self.context_

    def _stepping(self) -> ScanPlan:
        self._check_self_contained("run on a stream")
        context, horizon, targets, read = self.context_, self.horizon_, self.targets_, self.roles.read

        def answer(samples: np.ndarray, steps: int, memory: Memory) -> Columns:
            windows = Windows.along(samples, context, steps).of_columns(read)
            forecasts = self._apply(self.network_, windows, self.network_).transpose(1, 0, 2).reshape(len(targets), -1)
            return {**dict(zip(targets, forecasts, strict=True)), "warming_up": windows.warming_up().repeat(horizon)}

        most = max(1, 2**20 // (horizon * len(targets)))
        return ScanPlan(answer, context, 1, context, context, most, resolve_device(self.device), ahead=horizon)


def _check_room(lengths: np.ndarray, cuts: np.ndarray, context: int, horizon: int) -> None:
    if cuts.max() < context + horizon + 3:
        raise InputError(
            f"the data has {lengths.max():,} samples: too few for a context of {context:,}, a horizon of "
            f"{horizon:,} and a validation part of {(lengths - cuts).max():,}; shorten them or give more data"
        )
