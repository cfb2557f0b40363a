"""Scoring a forecaster at every position of a series, beside seasonal naive."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from patchloom.data.recording import Recording
from patchloom.data.windows import Corpus, Windows
from patchloom.errors import InputError
from patchloom.forecasting.covariates import Prepared
from patchloom.forecasting.training import seasonal_naive
from patchloom.models.sensor import fingerprint
from patchloom.scoring.evaluation import Evaluation, score_forecasts

if TYPE_CHECKING:
    from patchloom.forecasting.forecaster import Forecaster

_MOST_FORECASTS = 20_000


def backtest(model: "Forecaster", corpus: Corpus, starts: list[int] | None) -> Evaluation:
    """`starts` are rows of the recordings. By default each starts where its training data ended."""
    lengths, context = np.diff(corpus.offsets), model.context_
    earliest = np.minimum(context, lengths // 2).clip(min=1)
    begin = trained = np.array([model.seen_.get(fingerprint(own.values, context), 0) for own in corpus.signals])
    caveat = "only the samples after those trained on are scored" if trained.any() else None
    if starts is not None:
        rows = np.c_[starts]
        begin = np.concatenate([own.columns(row, row)[0] for own, row in zip(corpus.signals, rows, strict=True)])
        flatters = (begin < trained).any()
        caveat = "the model was trained on some of this data, so this score flatters" if flatters else None
    begin = np.where(begin > 0, begin, earliest)
    windows = model.forecast_windows(corpus, begin, lengths, _MOST_FORECASTS)
    if starts is None and caveat and not len(windows):
        windows = model.forecast_windows(corpus, begin := earliest, lengths, _MOST_FORECASTS)
        caveat = "the model was trained on this data, so this score flatters"
    if not len(windows):
        raise InputError(f"{lengths.max():,} samples are too few to score a horizon of {model.horizon_:,}")

    prepared = model.roles.prepare(model.schema_, corpus, begin)
    scales = prepared.gains[..., 0] * model.schema_.scale[model.roles.targets]
    baseline = "last value" if model.season_ == 1 else f"seasonal naive ({model.season_})"
    names = _series([own.recording for own in corpus.signals])
    result = score_forecasts(_beside_truth(model, prepared, windows), model.targets_, scales, baseline, names)
    result.notes += [caveat] if caveat else []
    if model.roles.known:
        result.notes.append("the covariates known ahead were given their true values")
    result.details = _listed(model, corpus, prepared, windows)
    return result


def _series(recordings: list[Recording]) -> pd.Index | None:
    return None if recordings[0].series is None else pd.Index([own.series for own in recordings], name="series")


def _beside_truth(model: "Forecaster", prepared: Prepared, windows: Windows) -> Iterator[tuple[np.ndarray, ...]]:
    """In batches: the signal's number, the truth, the forecast, seasonal naive, and the ends of the 80% interval."""
    for some in windows.in_batches(2**20):
        cases, truth = prepared.cases(some, model.context_)
        forecast, low, high = np.moveaxis(model.answer(cases, np.array([0.5, 0.1, 0.9])), -1, 0)
        past = some.take()[:, model.roles.targets, : model.context_]
        yield some.case, truth, forecast, seasonal_naive(past, model.season_, model.horizon_), low, high


def _listed(model: "Forecaster", corpus: Corpus, prepared: Prepared, windows: Windows) -> pd.DataFrame:
    """A row for each channel and step of forecasts that do not overlap, in the model's units: the last million."""
    horizon, channels, tables = model.horizon_, np.array(model.targets_), []
    step = (windows.start[-1] - windows.start) // horizon  # counted back, so that the last forecast is among them
    apart = windows[np.flatnonzero(np.diff(step, append=-1))[-max(1, 10**6 // (horizon * len(channels))) :]]
    cases, *figures = map(np.concatenate, zip(*_beside_truth(model, prepared, apart), strict=True))
    for case, rows in pd.Series(cases).groupby(cases).indices.items():
        signal = corpus.signals[case]
        window, channel, ahead = np.indices(figures[0][rows].shape).reshape(3, -1)
        last = (apart.start[rows] + model.context_ - 1 - corpus.offsets[case])[window]
        which = {"path": signal.recording.source} | ({"series": signal.recording.series} if model.series else {})
        when = {"origin": signal.timeline.stamps(last), "time": signal.timeline.stamps(last, ahead + 1)}
        names = ("truth", "forecast", "baseline", "low", "high")
        columns = {name: figure[rows].ravel() for name, figure in zip(names, figures, strict=True)}
        tables.append(pd.DataFrame({**which, **when, "channel": channels[channel], **columns}))
    return pd.concat(tables, ignore_index=True)
