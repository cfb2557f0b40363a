"""The next samples of every channel."""

import os
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from patchloom.data.dataset import segments_of
from patchloom.data.lengths import Length, to_samples
from patchloom.data.readers.options import ReadOptions
from patchloom.data.readers.recordings import as_recording, as_recordings
from patchloom.data.readers.tables import is_table
from patchloom.data.recording import Recording, as_floats
from patchloom.data.schema import Schema
from patchloom.data.windows import Corpus, Windows
from patchloom.errors import InputError, check_memory, listed
from patchloom.feedback import note
from patchloom.nn.norms import RevIN
from patchloom.nn.patchtst import BlendedForecast, PatchTST
from patchloom.runtime.live import LiveStream
from patchloom.runtime.steps import Columns, Memory, Steps
from patchloom.tasks.base import SensorModel, TorchFunction, fingerprint
from patchloom.tasks.scores import Evaluation, score_forecasts
from patchloom.training.devices import resolve_device
from patchloom.training.forecasting import BATCH_SERIES, ForecastTrainer, best_season, seasonal_naive
from patchloom.training.intervals import Intervals
from patchloom.training.loop import Run

_LINEAR_CONTEXT = 2048  # the linear map's solve is cubic in its inputs
_MOST_WINDOWS = 2_000_000  # places to draw from; longer data is stepped through


class Forecaster(SensorModel):
    """A PatchTST blended with a ridge regression, in the share that validation favours.

    `validation` is the share (0.15) or the length (2880, "120d") at the end that chooses the penalty, the checkpoint
    and the blend. With `refit` it is then trained on too.

    >>> hours = pd.date_range("2024-01-01", periods=600, freq="h")
    >>> table = pd.DataFrame({"load": np.sin(np.arange(600) * np.pi / 12)}, hours)
    >>> Forecaster(horizon="1d", steps=20).fit(table).predict(table).index[0]
    Timestamp('2024-01-26 00:00:00')
    """

    kind = "forecaster"
    _state = ("season_", "intervals_")

    season_: int  # the period that the seasonal naive baseline repeats
    intervals_: dict[str, Any]

    def __init__(
        self,
        horizon: Length = "auto",
        *,
        context: Length = "auto",
        patch: Length = "auto",
        stride: Length = "auto",
        tokenizer: str = "auto",
        mix_channels: bool = False,
        size: str = "auto",
        steps: int | str = "auto",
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
        self.context = context
        self.patch = patch
        self.stride = stride
        self.tokenizer = tokenizer
        self.mix_channels = mix_channels
        self.size = size
        self.steps = steps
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

    def describe(self) -> str:
        """The resolved lengths, in words."""
        return f"{self._describe(horizon=self.horizon_, context=self.context_)}: {self._tokens(self.context_)} tokens"

    def _build(self) -> BlendedForecast:
        return BlendedForecast(PatchTST(**self.architecture_), self.horizon_, min(self.context_, _LINEAR_CONTEXT))

    def resolve_horizon(self, recordings: list[Recording]) -> tuple[int, float | None]:
        """The horizon in samples, and the rate that they are counted at."""
        rate = Schema.of(recordings).rate
        return self._length("horizon", int(np.clip(max(map(len, recordings)) // 20, 1, 96)), rate), rate

    def fit(self, X: Any, y: None = None) -> Self:
        """Train on a table, a file, a recording or a (channels, time) array, or on a list of them."""
        if y is not None:
            raise InputError("a Forecaster learns from the series alone; pass no y")
        with self._fitting() as (run, random):
            recordings = as_recordings(X, ReadOptions(rate=self.rate))
            self.schema_ = Schema.of(recordings)
            horizon, rate = self.resolve_horizon(recordings)
            longest_context = self._length("context", max(512, min(2 * horizon // 3, 4096)), rate)
            corpus = self._corpus(recordings, longest_context + horizon)
            lengths = np.diff(corpus.offsets)
            cuts = lengths - self._validation_lengths(lengths, horizon)
            # A short series cannot spare a long context: most of it is kept for targets.
            spare = (cuts.max() - horizon) * len(cuts) // (len(cuts) + 3)
            context = self._length("context", int(np.clip(spare // 16 * 16 or spare, 2, longest_context)), rate)
            if cuts.max() < context + horizon + 3:
                raise InputError(
                    f"the data has {lengths.max():,} samples: too few for a context of {context:,}, a horizon of "
                    f"{horizon:,} and a validation part of {(lengths - cuts).max():,}; shorten them or give more data"
                )
            check_memory("the forecaster", 40.0 * horizon * (4096 + len(self.channels_)), "use a shorter horizon")
            patch = max(min(4, context), -(-context // 16))
            self.architecture_ = self._layers(("context", context), patch, "tiny", "linear", None)
            self.architecture_["horizon"] = horizon
            self._train(corpus, cuts, run, random)
            self.seen_ = {fingerprint(signal.values, context): len(signal) for signal in corpus.signals}
        return self

    def _validation_lengths(self, lengths: np.ndarray, horizon: int) -> np.ndarray:
        share = pd.to_numeric(self.validation, errors="coerce")
        if 0 < share < 1:
            return np.maximum(np.round(lengths * share).astype(np.int64), horizon)
        length = to_samples("validation", self.validation, self.rate_, self.rpm)
        if length < horizon:
            raise InputError(f"the validation part of {length:,} samples is shorter than the horizon of {horizon:,}")
        return np.full(len(lengths), length)

    def _windows(self, corpus: Corpus, begin: np.ndarray, end: np.ndarray, most: int = _MOST_WINDOWS) -> Windows:
        """Context and target together, for every target that lies between `begin` and `end` of its signal."""
        hop = 1 + int((end - begin).clip(min=0).sum()) // most
        windows = corpus.forecasts(begin, end, self.context_, self.horizon_, hop)
        return windows[(windows.share_present(0, self.context_) > 0) & (windows.share_present(self.context_) > 0)]

    def _train(self, corpus: Corpus, cuts: np.ndarray, run: Run, random: np.random.Generator) -> None:
        lengths = np.diff(corpus.offsets)
        first = np.where(cuts >= self.context_ + self.horizon_, self.context_, cuts // 4 + 1)
        training, validation = self._windows(corpus, first, cuts), self._windows(corpus, cuts.clip(min=1), lengths)
        if not len(training) or not len(validation):
            part = "validation part" if len(training) else "training part"
            raise InputError(f"the {part} has no values to forecast; check for empty rows, or change validation")
        self.schema_ = self.schema_.measured(training.covered())
        network = self._build().to(resolve_device(self.device))
        trainer = ForecastTrainer(network, self.schema_.scale, run, random)
        steps = self._steps(np.clip(len(training) * len(self.channels_) / BATCH_SERIES, 300, 3000))  # one pass
        self.season_ = best_season(validation, self.context_, self.schema_.scale)
        everything = self._windows(corpus, first, lengths) if self.refit else None
        self.intervals_ = asdict(trainer.fit(training, validation, steps, everything))
        self.network_ = network.eval()

    def predict(self, X: Any) -> Any:
        """The next `horizon_` samples after the end of `X`, in its units.

        A table, a file or a recording gives a table with the coming timestamps. (channels, time) gives
        (channels, horizon), and (cases, channels, time) gives (cases, channels, horizon).
        """
        return self._predict(X, None)

    def predict_quantiles(self, X: Any, quantiles: Sequence[float] = (0.1, 0.5, 0.9)) -> Any:
        """`predict` at each of these levels, from the errors on validation data. The 0.5 level is `predict` itself.

        An array gains a last axis. A table comes back long, with a `quantile` column after its time.
        """
        levels = pd.to_numeric(pd.Series(np.ravel(quantiles)), errors="coerce").to_numpy(float)
        if not len(levels) or not ((levels > 0) & (levels < 1)).all():
            raise InputError(f"quantiles are {listed(np.ravel(quantiles))}; each must lie between 0 and 1, such as 0.9")
        return self._predict(X, levels)

    def _predict(self, X: Any, levels: np.ndarray | None) -> Any:
        self.check_fitted()
        if isinstance(X, np.ndarray) and X.ndim == 3 and len(X) and X.shape[2] >= self.context_:
            self.schema_.check_count(X.shape[1], f"X, of shape {X.shape},")
            return self._at_levels(contexts := X[..., -self.context_ :], self._forecast_cases(contexts), levels)
        if isinstance(X, list | tuple) or getattr(X, "ndim", 0) == 3:
            forecasts = [self._predict(case, levels) for case in X]
            return np.stack(forecasts) if forecasts and isinstance(forecasts[0], np.ndarray) else forecasts

        recording = as_recording(X, ReadOptions(**self.reading()))
        signal = self.schema_.conform(recording, self.context_)
        recent = signal.values[:, -self.context_ :]
        if (lacking := self.context_ - recent.shape[1]) > 0:
            note(f"{recording.source} has {len(signal):,} samples, fewer than the context of {self.context_:,}")
            recent = np.pad(recent, ((0, 0), (lacking, 0)), constant_values=np.nan)
        forecast = self._at_levels(recent[None], self._forecast_cases(recent[None]), levels)[0]
        if isinstance(X, np.ndarray):
            return forecast[0] if X.ndim == 1 else forecast
        scale, offset = self.schema_.conversions(recording)
        coming = signal.timeline.stamps(
            len(signal) + np.arange(self.horizon_).repeat(1 if levels is None else len(levels))
        )
        index = pd.Index(coming, name=recording.clock.name if signal.rate else None)
        table = pd.DataFrame(
            (forecast.reshape(len(forecast), -1).T - offset) / scale, index, self.schema_.match(recording)
        )
        if levels is not None:
            table.insert(0, "quantile", np.tile(levels, self.horizon_), allow_duplicates=True)
        # A table comes back laid out as it went in.
        has_time_column = is_table(X) and table.index.name in list(getattr(X, "columns", ()))
        return table.reset_index() if has_time_column else table

    def _at_levels(self, contexts: np.ndarray, forecasts: np.ndarray, levels: np.ndarray | None) -> np.ndarray:
        if levels is None:
            return forecasts
        scale, size = self.schema_.scale, max(1, 2**22 // contexts[0].size)
        parts = (
            torch.tensor(contexts[first : first + size], dtype=torch.float64) for first in range(0, len(contexts), size)
        )
        spread = np.concatenate([RevIN()(part)[1].spread[..., 0].numpy() for part in parts]) / scale
        return (
            forecasts[..., None]
            + Intervals(**self.intervals_).offsets(spread, self.horizon_, levels) * scale[:, None, None]
        )

    def backtest(self, data: Any, start: Any = None) -> Evaluation:
        """Forecast from every position after `start` (a row, a duration or a timestamp), with no refit in between.

        The result has errors and coverage beside seasonal naive, and in `details` a forecast for every horizon. By
        default it starts where the training data ended.
        """
        recordings = as_recordings(data, ReadOptions(**self.reading()))
        bounds = pd.DataFrame({"start": [start], "label": None})
        starts = None if start is None else [int(segments_of(each, bounds)["start"].iloc[0]) for each in recordings]
        return self.evaluate_from(recordings, starts)

    def _forecast_cases(self, contexts: np.ndarray) -> np.ndarray:
        # In pieces, since the cases are often overlapping views of one series.
        size = max(1, 2**22 // contexts[0].size)
        forecasts = []
        for first in range(0, len(contexts), size):
            windows = Windows.of_cases(as_floats(contexts[first : first + size], "X"))
            if first == 0:
                self.schema_.check_scale(windows.samples)
            forecasts.append(self._apply(self.network_, windows, self.network_))
        return np.concatenate(forecasts)

    def stream(
        self, count: int | None = None, *, state: str | os.PathLike[str] | None = None, hop: Length = 1, **options: Any
    ) -> LiveStream:
        """A forecast every `hop`, once a context has come: `horizon_` rows, with the last sample seen as `origin`."""
        self.check_fitted()
        steps = replace(self._stepping(), hop=to_samples("hop", hop, self.rate_, self.rpm))
        return self._live(steps, count, state, **options)

    def as_function(self) -> TorchFunction:
        network = deepcopy(self.network_).cpu()
        return network, lambda x: (network(x),), ["forecast"], self.context_

    def _stepping(self) -> Steps:
        context, horizon, channels = self.context_, self.horizon_, self.channels_

        def answer(samples: np.ndarray, steps: int, memory: Memory) -> Columns:
            windows = Windows.along(samples, context, steps)
            forecasts = self._apply(self.network_, windows, self.network_).transpose(1, 0, 2).reshape(len(channels), -1)
            return {**dict(zip(channels, forecasts, strict=True)), "warming_up": windows.warming_up().repeat(horizon)}

        most = max(1, 2**20 // (horizon * len(channels)))
        return Steps(answer, context, 1, context, context, most, resolve_device(self.device), ahead=horizon)

    def evaluate_from(self, recordings: list[Recording], starts: list[int] | None = None) -> Evaluation:
        """The score of forecasts from the rows `starts` on.

        By default they start where the training data ended, in a recording that begins as one in training did.
        """
        self.check_fitted()
        corpus = self._corpus(recordings, self.context_ + self.horizon_)
        lengths = np.diff(corpus.offsets)
        earliest = np.minimum(self.context_, lengths // 2).clip(min=1)
        if starts is None:
            begin = np.array([self.seen_.get(fingerprint(each.values, self.context_), 0) for each in corpus.signals])
        else:
            rows = [np.array([start]) for start in starts]
            begin = np.concatenate([each.columns(row, row)[0] for each, row in zip(corpus.signals, rows, strict=True)])
        windows = self._windows(corpus, np.where(begin > 0, begin, earliest), lengths, 20_000)
        caveat = "only the samples after those trained on are scored" if starts is None and begin.any() else None
        if caveat and not len(windows):
            windows = self._windows(corpus, earliest, lengths, 20_000)
            caveat = "the model was trained on this data, so this score flatters"
        if not len(windows):
            raise InputError(f"{lengths.max():,} samples are too few to score a horizon of {self.horizon_:,}")

        if (
            starts is not None
            and (begin < [self.seen_.get(fingerprint(each.values, self.context_), 0) for each in corpus.signals]).any()
        ):
            caveat = "the model was trained on some of this data, so this score flatters"
        baseline = "last value" if self.season_ == 1 else f"seasonal naive ({self.season_})"
        batches = (
            self._beside_truth(windows, batch)
            for batch in self._batches(len(windows), windows.length, len(self.channels_))
        )
        result = score_forecasts(batches, self.channels_, self.schema_.scale, baseline)
        result.notes += [caveat] if caveat else []
        result.details = self._listed(corpus, windows)
        return result

    def _beside_truth(self, windows: Windows, index: np.ndarray | slice) -> tuple[np.ndarray, ...]:
        """The truth, the forecast, seasonal naive, and the ends of the 80% interval."""
        context, truth = np.split(windows.take(index), [self.context_], axis=-1)
        forecast = self._apply(self.network_, Windows.of_cases(context), self.network_)
        low, high = np.moveaxis(self._at_levels(context, forecast, np.array([0.1, 0.9])), -1, 0)
        return truth, forecast, seasonal_naive(context, self.season_, self.horizon_), low, high

    def _listed(self, corpus: Corpus, windows: Windows) -> pd.DataFrame:
        """A row for each channel and step of forecasts that do not overlap, in the model's units: the last million."""
        horizon, channels, tables = self.horizon_, np.array(self.channels_), []
        step = (windows.start[-1] - windows.start) // horizon  # counted back, so that the last forecast is among them
        apart = windows[np.flatnonzero(np.diff(step, append=-1))[-max(1, 10**6 // (horizon * len(channels))) :]]
        for case in np.unique(apart.case):
            own, signal = apart[apart.case == case], corpus.signals[case]
            figures = self._beside_truth(own, slice(None))
            window, channel, ahead = np.indices(figures[0].shape).reshape(3, -1)
            last = (own.start + self.context_ - 1 - corpus.offsets[case])[window]
            when = {"origin": signal.timeline.stamps(last), "time": signal.timeline.stamps(last, ahead + 1)}
            columns = dict(zip(("truth", "forecast", "baseline", "low", "high"), map(np.ravel, figures), strict=True))
            tables.append(
                pd.DataFrame({"path": signal.recording.source, **when, "channel": channels[channel], **columns})
            )
        return pd.concat(tables, ignore_index=True)
