"""Scoring a forecaster at every position of a series, beside seasonal naive."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from patchloom.data.recording import Recording
from patchloom.data.windows import Windows, columns_of
from patchloom.errors import InputError
from patchloom.features.seasons import seasonal_naive
from patchloom.forecasting.engine import Engine, Replay
from patchloom.forecasting.traits import Traits, as_totals
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.plots import INK, Picture, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_FORECASTS = 20_000
_MOST_LISTED = 2000  # series, in the details
_BACKBONE_TOKENS = 100_000  # ten to twenty seconds on two cores


def backtest(engine: Engine, recordings: list[Recording], starts: list[int] | None = None) -> Evaluation:
    """`starts` are rows of the recordings. By default each starts where its training data ended."""
    layout = engine.layout
    corpus = layout.corpus(recordings, engine.reach + layout.horizon)
    lengths, most = np.diff(corpus.offsets), _MOST_FORECASTS
    earliest = (np.minimum(layout.lags, lengths // 2) if engine.trained else lengths // 2).clip(min=1)
    begin = trained = np.array([engine.seen.get(layout.fingerprint(signal), 0) for signal in corpus.signals])
    caveat = "only the samples after those trained on are scored" if trained.any() else None
    if starts is not None:
        pairs = zip(corpus.signals, np.c_[starts], strict=True)
        begin = np.concatenate([signal.columns(row, row)[0] for signal, row in pairs])
        flatters = (begin < trained).any()
        caveat = "the model was trained on some of this data, so this score flatters" if flatters else None
    begin = np.where(begin > 0, begin, earliest)
    windows = layout.windows(corpus, begin, lengths, most)
    if starts is None and caveat and not len(windows):
        windows = layout.windows(corpus, begin := earliest, lengths, most)
        caveat = "the model was trained on this data, so this score flatters"
    if not len(windows):
        raise InputError(f"{lengths.max():,} samples are too few to score a horizon of {layout.horizon:,}")
    replay, notes = Replay(engine, corpus, begin), [caveat] if caveat else []
    shown = _apart(windows, layout.horizon, len(layout.targets))
    if engine.backbone is not None and engine.share:
        cost = engine.backbone.tokens(len(layout.schema.channels), replay.length, layout.horizon)
        if len(windows) > (most := max(8, len(recordings), _BACKBONE_TOKENS // cost)):
            notes.append(f"{most:,} of the {len(windows):,} origins are scored, evenly spaced")
            windows, shown = windows.evenly(most), shown[-max(4, most // 4) :]
        notes.append(f"if this data is public, {engine.backbone.name} may have been trained on it")

    scales = replay.gains[:, : len(layout.targets), 0] * layout.target_scale
    baseline = "last value" if engine.season == 1 else f"seasonal naive ({engine.season})"
    names = None if recordings[0].series is None else pd.Index([each.series for each in recordings], name="series")
    result = _scored(_beside_truth(replay, windows), layout.targets, scales, baseline, names)
    result.notes += notes
    if layout.roles.known:
        result.notes.append("the covariates known ahead were given their true values")
    result.details, result.pictures = _listed(replay, shown), [Picture("The last forecasts", _fan)]
    return result


def _beside_truth(replay: Replay, windows: Windows) -> Iterator[tuple[np.ndarray, ...]]:
    """In batches: the signal's number, the truth, the forecast, seasonal naive, and the ends of the 80% interval."""
    engine, layout = replay.engine, replay.engine.layout
    targets, traits = layout.roles.targets, layout.traits
    traits = traits if traits.totals or traits.by_context else Traits()  # the baseline needs it only for totals
    for batch in replay.with_contexts(windows).in_batches(2**20):
        cases, truth = replay.cases(batch)
        forecast, low, high = np.moveaxis(engine.answer(cases, np.array([0.5, 0.1, 0.9])), -1, 0)
        readings, past, totals = (
            columns_of(part, targets) for part in traits.screen(cases.contexts, layout.roles.known)
        )
        baseline = seasonal_naive(past, min(engine.season, past.shape[-1]), layout.horizon)
        if totals.any():  # no forecast foresees a reset, so the truth is counted on through it
            baseline[totals] = as_totals(baseline[totals], readings[totals])
            both = np.concatenate([as_totals(np.zeros((totals.sum(), 1)), readings[totals]), truth[totals]], -1)
            steps = pd.DataFrame(both).ffill(axis=1).diff(axis=1).to_numpy()[:, 1:]
            truth[totals] -= np.nancumsum(steps.clip(max=0), -1)
        yield batch.case, truth, forecast, baseline, low, high


def _apart(windows: Windows, horizon: int, channels: int) -> Windows:
    """Those whose horizons do not overlap: the last million values."""
    step = (windows.start[-1] - windows.start) // horizon  # counted back, so that the last forecast is among them
    return windows[np.flatnonzero(np.diff(step, append=-1))[-max(1, 10**6 // (horizon * channels)) :]]


def _listed(replay: Replay, apart: Windows) -> pd.DataFrame:
    """A row for each channel and step of these forecasts, in the model's units."""
    layout, corpus = replay.engine.layout, replay.corpus
    channels, tables = np.array(layout.targets), []
    apart = apart[apart.case >= np.unique(apart.case)[-_MOST_LISTED:][0]]
    cases, *figures = map(np.concatenate, zip(*_beside_truth(replay, apart), strict=True))
    for case, rows in pd.Series(cases).groupby(cases).indices.items():
        signal = corpus.signals[case]
        window, channel, ahead = np.indices(figures[0][rows].shape).reshape(3, -1)
        last = (apart.start[rows] + layout.lags - 1 - corpus.offsets[case])[window]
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
