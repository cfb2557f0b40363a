"""Scoring a forecaster at every position of a series, beside seasonal naive."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from patchloom.data.recording import Recording
from patchloom.data.windows import Corpus, Windows
from patchloom.errors import InputError
from patchloom.forecasting.covariates import Prepared
from patchloom.forecasting.predictor import ForecastPredictor
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.plots import INK, Picture, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_FORECASTS = 20_000


def backtest(model: ForecastPredictor, recordings: list[Recording], starts: list[int] | None = None) -> Evaluation:
    """`starts` are rows of the recordings. By default each starts where its training data ended."""
    layout, seen = model.state.layout, model.state.seen
    corpus = layout.corpus(recordings, layout.context + layout.horizon)
    lengths, context = np.diff(corpus.offsets), layout.context
    earliest = np.minimum(context, lengths // 2).clip(min=1)
    begin = trained = np.array([seen.get(layout.fingerprint(signal), 0) for signal in corpus.signals])
    caveat = "only the samples after those trained on are scored" if trained.any() else None
    if starts is not None:
        pairs = zip(corpus.signals, np.c_[starts], strict=True)
        begin = np.concatenate([signal.columns(row, row)[0] for signal, row in pairs])
        flatters = (begin < trained).any()
        caveat = "the model was trained on some of this data, so this score flatters" if flatters else None
    begin = np.where(begin > 0, begin, earliest)
    windows = layout.windows(corpus, begin, lengths, _MOST_FORECASTS)
    if starts is None and caveat and not len(windows):
        windows = layout.windows(corpus, begin := earliest, lengths, _MOST_FORECASTS)
        caveat = "the model was trained on this data, so this score flatters"
    if not len(windows):
        raise InputError(f"{lengths.max():,} samples are too few to score a horizon of {layout.horizon:,}")

    prepared = layout.roles.prepare(layout.schema, corpus, begin)
    scales = prepared.gains[..., 0] * layout.target_scale
    baseline = "last value" if model.state.season == 1 else f"seasonal naive ({model.state.season})"
    names = None if recordings[0].series is None else pd.Index([each.series for each in recordings], name="series")
    result = _scored(_beside_truth(model, prepared, windows), layout.targets, scales, baseline, names)
    result.notes += [caveat] if caveat else []
    if layout.roles.known:
        result.notes.append("the covariates known ahead were given their true values")
    result.details, result.pictures = _listed(model, corpus, prepared, windows), [Picture("The last forecasts", _fan)]
    return result


def _beside_truth(model: ForecastPredictor, prepared: Prepared, windows: Windows) -> Iterator[tuple[np.ndarray, ...]]:
    """In batches: the signal's number, the truth, the forecast, seasonal naive, and the ends of the 80% interval."""
    layout = model.state.layout
    for batch in windows.in_batches(2**20):
        cases, truth = prepared.cases(batch, layout.context)
        forecast, low, high = np.moveaxis(model.answer(cases, np.array([0.5, 0.1, 0.9])), -1, 0)
        past = batch.take()[:, layout.roles.targets, : layout.context]
        yield batch.case, truth, forecast, seasonal_naive(past, model.state.season, layout.horizon), low, high


def _listed(model: ForecastPredictor, corpus: Corpus, prepared: Prepared, windows: Windows) -> pd.DataFrame:
    """A row for each channel and step of forecasts that do not overlap, in the model's units: the last million."""
    layout = model.state.layout
    horizon, channels, tables = layout.horizon, np.array(layout.targets), []
    step = (windows.start[-1] - windows.start) // horizon  # counted back, so that the last forecast is among them
    apart = windows[np.flatnonzero(np.diff(step, append=-1))[-max(1, 10**6 // (horizon * len(channels))) :]]
    cases, *figures = map(np.concatenate, zip(*_beside_truth(model, prepared, apart), strict=True))
    for case, rows in pd.Series(cases).groupby(cases).indices.items():
        signal = corpus.signals[case]
        window, channel, ahead = np.indices(figures[0][rows].shape).reshape(3, -1)
        last = (apart.start[rows] + layout.context - 1 - corpus.offsets[case])[window]
        which = {"path": signal.recording.source} | ({"series": signal.recording.series} if layout.series else {})
        when = {"origin": signal.timeline.stamps(last), "time": signal.timeline.stamps(last, ahead + 1)}
        names = ("truth", "forecast", "baseline", "low", "high")
        columns = {name: figure[rows].ravel() for name, figure in zip(names, figures, strict=True)}
        tables.append(pd.DataFrame({**which, **when, "channel": channels[channel], **columns}))
    return pd.concat(tables, ignore_index=True)


def _scored(
    batches: Iterable[tuple[np.ndarray, ...]],
    channels: Sequence[str],
    scales: np.ndarray,
    baseline_name: str,
    series: pd.Index | None,
) -> Evaluation:
    """Score batches of truth, forecast, baseline and an 80% interval's ends, each (B, C, horizon), where known.

    A batch begins with the number of each forecast's signal, which is its row of `scales`, (signals, C).
    """
    sums, count = np.zeros((len(scales), 6, len(channels))), 0
    for signals, truth, *forecasts, low, high in batches:
        errors = np.stack(forecasts) - truth
        usable = ~np.isnan(errors).any(0)
        errors = np.where(usable, errors, 0)
        parts = *np.abs(errors), *np.square(errors), usable & (low <= truth) & (truth <= high), usable
        np.add.at(sums, signals, np.stack([part.sum(-1) for part in parts], 1))
        count += len(truth)

    def means(totals: np.ndarray) -> pd.DataFrame:
        table = pd.DataFrame(totals.T, columns=["mae", "baseline_mae", "mse", "baseline_mse", "coverage_80", "known"])
        return table.div(table.pop("known"), axis=0)

    scaled = sums / scales[:, None] ** np.c_[[1, 1, 2, 2, 0, 0]]
    overall, table = means(scaled.sum(0)).mean(), means(sums.sum(0)).set_axis(pd.Index(channels, name="channel"))
    model, baseline = ({name: float(overall[whose + name]) for name in ("mse", "mae")} for whose in ("", "baseline_"))
    model["coverage_80"] = float(sums[:, 4].sum() / sums[:, 5].sum())
    result = Evaluation(model, baseline_name, baseline, count, "forecasts")
    result.per_channel = table.assign(rmse=table["mse"] ** 0.5)[["mae", "rmse", "baseline_mae", "coverage_80"]]
    if series is not None:
        result.per_group = means(scaled.sum(2).T).set_axis(series)[["mse", "mae", "baseline_mae", "coverage_80"]]
    whose = "the training data" if series is None else "each series"
    result.notes.append(f"mse and mae are in standard deviations of {whose}; each channel's errors are in its own unit")
    return result


def _fan(figure: "Figure", forecasts: pd.DataFrame) -> None:
    recording = forecasts[forecasts["path"] == forecasts["path"].iloc[-1]]
    last = recording[recording["origin"].isin(recording["origin"].unique()[-4:])]
    for axes, rows in panels(figure, last, "channel"):
        for number, (_, one) in enumerate(rows.groupby("origin")):
            names = ["80% interval", "truth", "forecast"] if number == 0 else [None] * 3
            axes.fill_between(one["time"], one["low"], one["high"], color="C0", alpha=0.25, linewidth=0, label=names[0])
            axes.plot(one["time"], one["truth"], color=INK, linewidth=0.8, marker=".", markersize=2, label=names[1])
            axes.plot(one["time"], one["forecast"], color="C0", marker=".", markersize=2, label=names[2])
        axes.tick_params(labelsize=8)


def seasonal_naive(context: np.ndarray, season: int, horizon: int) -> np.ndarray:
    """Repeat the last `season` samples of (..., context); where one is missing, the context's mean."""
    repeated = context[..., np.arange(horizon) % season - season]
    if not np.isnan(repeated).any():
        return repeated
    mean = np.nansum(context, -1, keepdims=True) / (~np.isnan(context)).sum(-1, keepdims=True).clip(min=1)
    return np.where(np.isnan(repeated), mean, repeated)


def best_season(windows: Windows, context: int, scale: np.ndarray) -> int:
    """The period whose repetition best forecasts these windows; 1 repeats the last value."""
    horizon, channels = windows.length - context, len(scale)
    count = len(windows) * channels
    series = np.linspace(0, count - 1, int(np.clip(2**25 // (context * horizon), 8, 400))).astype(np.int64)
    series = series // channels * channels + np.arange(len(series)) % channels
    values = windows.take(series // channels, series % channels)[:, 0] / scale[series % channels, None]
    past, future = values[:, :context], values[:, context : context + 1024]
    errors = []
    for season in range(1, min(context, 2048) + 1):
        squared = np.square(seasonal_naive(past, season, future.shape[1]) - future)
        known = squared[~np.isnan(squared)]
        errors.append(known.mean() if len(known) else np.inf)
    # The shortest period that is about as good: its multiples differ only by chance.
    return int(np.argmax(np.array(errors) <= 1.02 * min(errors) + 1e-12)) + 1
