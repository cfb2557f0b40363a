"""Which channels and moments decided a sensor model's answer: each is blanked in turn, and the change is measured."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.grid import Signal
from patchloom.data.labels import label_key
from patchloom.data.windows import Corpus, Windows
from patchloom.errors import InputError, check_limit, listed
from patchloom.forecasting.covariates import Cases, calendar_of
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.options import ReadOptions
from patchloom.reading.recordings import as_recording
from patchloom.runtime.scanning import Scanner

_MOST_MOMENTS = 32
_MOST_CHANNELS = 256


@dataclass(frozen=True)
class SensorExplanation:
    answer: Any  # the class or the value explained; None for a forecast or for alarms
    channels: pd.Series  # how much each counted, the most first
    moments: pd.DataFrame  # the same for each stretch, by its start, and each channel
    samples: np.ndarray  # (channels, time) of the part explained

    def save(self, path: str | os.PathLike[str]) -> None:
        """Draw the channels that counted most, shaded where they did: PNG, SVG or PDF."""
        from patchloom.scoring.plots import plot_explanation

        plot_explanation(self, Path(path))


def explain_recording(model: Any, x: Any, label: Any = None) -> SensorExplanation:
    model.check_fitted()
    if model.schema_.coding:
        raise InputError("a model on bins or events cannot be explained")
    if label is not None and model.kind != "classifier":
        raise InputError(f"label is for a classifier, but this is a {model.kind}")
    cases = x if isinstance(x, Dataset) else None
    if cases is not None and len(cases.recordings) > 1:
        raise InputError(f"one recording is explained at a time, but the data has {len(cases.recordings):,}")
    x = x if cases is None else cases.recordings[0]
    if model.kind == "detector":
        return _alarms(model, model.signal_of(x))
    check_limit("channels to explain", len(model.channels_), _MOST_CHANNELS, "fit on fewer channels")
    length = model.context_ if model.kind == "forecaster" else model.window_
    recording = as_recording(x, ReadOptions(**model.reading()))
    if model.kind == "forecaster" and model.roles.known:
        recording = model.roles.history(model.schema_, recording)
    signal = model.schema_.conform(recording, length)
    segments = (cases or Dataset([signal.recording])).segments
    windows = Corpus([signal]).windows(segments, length, getattr(model, "hop_", length), reach_end=True)
    if not len(windows := windows[windows.share_present() > 0]):
        raise InputError(f"{signal.recording.source} holds no values")
    if model.kind == "forecaster":
        return _blanked(model, signal, windows[-1:], _forecast_change(model, signal, windows[-1:].take()), None)

    answers = model.answers_for(windows)
    if model.kind == "regressor":  # the window whose value is furthest from the usual
        best = int(np.abs(answers[:, 0] - model.target_mean_).argmax())
        value = float(answers[best, 0])
        return _blanked(
            model, signal, windows[best : best + 1], lambda cases: np.abs(model.predict(cases) - value), value
        )
    keys = list(map(label_key, model.classes_))
    if label is not None and label_key(label) not in keys:
        raise InputError(f"the model has no class {label}; it has {listed(model.classes_)}")
    index = int(answers.mean(0).argmax()) if label is None else keys.index(label_key(label))

    def odds(chances: np.ndarray) -> np.ndarray:
        return np.log(chances[:, index] + 1e-30) - np.log(np.delete(chances, index, 1).sum(1) + 1e-30)

    best, most = int(answers[:, index].argmax()), odds(answers).max()
    return _blanked(
        model,
        signal,
        windows[best : best + 1],
        lambda cases: most - odds(model.predict_proba(cases)),
        model.class_list_[index],
    )


def _forecast_change(model: Any, signal: Signal, context: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    roles, schema, horizon = model.roles, model.schema_, model.horizon_
    gain = roles.gain(schema, signal.values, signal.recording.series)[None]
    calendar = calendar_of(signal, len(signal) + np.arange(-model.context_, horizon), roles.cycles)[None]

    def forecast(cases: np.ndarray) -> np.ndarray:
        # What is known ahead adds the same to every case, so any values serve.
        future = np.zeros((len(cases), len(roles.known), horizon))
        prepared = roles.cases(schema, cases, gain, future, calendar.repeat(len(cases), 0))
        return model.answer(Cases(prepared.contexts)) / schema.scale[roles.targets, None]

    usual = forecast(context)
    return lambda cases: np.sqrt(np.nanmean(np.square(forecast(cases) - usual), (1, 2)))


def _blanked(
    model: Any, signal: Signal, window: Windows, change: Callable[[np.ndarray], np.ndarray], answer: Any
) -> SensorExplanation:
    """A stretch is flattened to its channel's level in the window, and a whole channel to its level in training."""
    samples = window.take()[0].astype(np.float64)
    step = model.patch_ * -(-window.length // (model.patch_ * _MOST_MOMENTS))
    starts = np.arange(window.length - step, -step, -step)[::-1].clip(0)  # patches are counted back from the end
    effects = []
    for row, (values, usual) in enumerate(zip(samples, model.schema_.mean, strict=True)):
        cases, present = np.repeat(samples[None], len(starts) + 1, 0), ~np.isnan(values)
        for case, first, last in zip(cases, starts, [*starts[1:], window.length], strict=False):
            case[row, first:last] = np.where(present[first:last], values[present].sum() / max(1, present.sum()), np.nan)
        cases[-1, row, present] = usual
        effects.append(change(cases))
    table = pd.DataFrame(np.transpose(effects), columns=model.channels_)
    moments = table[:-1].set_axis(pd.Index(signal.timeline.stamps(window.start[0] + starts), name="start"))
    return SensorExplanation(answer, table.iloc[-1].rename(None).sort_values(ascending=False), moments, samples)


def _alarms(model: Any, signal: Signal) -> SensorExplanation:
    """A detector scores each channel anyway."""
    rows = Scanner(model.stepping_by_channel()).whole(signal).set_index("start")
    moments = rows[[f"score_{name}" for name in model.channels_]].set_axis(model.channels_, axis=1)
    samples = signal.values[:, : len(rows) * model.stride_]
    # Of the highest twentieth, so that a lasting deviation outranks a blip.
    weights = moments[moments >= moments.quantile(0.95)].mean()
    return SensorExplanation(None, weights.sort_values(ascending=False), moments, samples)
