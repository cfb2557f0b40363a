"""A forecaster's answer, laid out like what it was given: arrays, tables, or a table of many series."""

from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from patchloom.data.grid import Signal
from patchloom.data.labels import label_key
from patchloom.data.recording import Recording, as_floats
from patchloom.errors import InputError, listed
from patchloom.feedback import few_notes, note
from patchloom.forecasting.covariates import calendar_of, known_future
from patchloom.forecasting.predictor import ForecastPredictor
from patchloom.reading.options import ReadOptions, find_column
from patchloom.reading.recordings import as_recording, as_recordings
from patchloom.reading.table import is_table
from patchloom.store.paths import is_path

_BATCH_SAMPLES = 2**22  # cases are often overlapping views of one series, which must not be copied all at once


class _Origin(NamedTuple):
    """What a forecast past the end of one recording needs."""

    signal: Signal
    coming: Any  # the times
    context: np.ndarray
    gain: np.ndarray
    future: np.ndarray
    calendar: np.ndarray


def forecast(model: ForecastPredictor, X: Any, future: Any, levels: np.ndarray | None) -> Any:
    layout = model.state.layout
    if (
        isinstance(X, np.ndarray)
        and X.ndim == 3
        and len(X)
        and X.shape[2] >= layout.context
        and not layout.roles.cycles
    ):
        return _of_arrays(model, X, future, levels)
    if isinstance(X, list | tuple) or getattr(X, "ndim", 0) == 3:
        futures = [None] * len(X) if future is None else future
        if not isinstance(futures, list | tuple | np.ndarray) or len(futures) != len(X):
            raise InputError(f"X holds {len(X):,} cases, so future must be a list or an array of as many")
        forecasts = [forecast(model, case, known, levels) for case, known in zip(X, futures, strict=True)]
        return np.stack(forecasts) if forecasts and isinstance(forecasts[0], np.ndarray) else forecasts

    reading = model.read_options()
    if isinstance(X, np.ndarray):
        answer = _answers(model, [as_recording(X, reading)], future, levels)[0][1]
        return answer[0] if X.ndim == 1 else answer
    several = layout.series is not None and (is_path(X) or is_table(X))
    table = tabulate(model, as_recordings(X, reading) if several else [as_recording(X, reading)], future, levels)
    # A table comes back laid out as it went in.
    columns = [str(name).strip() for name in getattr(X, "columns", ())] if is_table(X) else []
    were_columns = [name for name in table.index.names if name and find_column(name, columns)]
    return table.reset_index(were_columns) if were_columns else table


def tabulate(
    model: ForecastPredictor, recordings: list[Recording], future: Any, levels: np.ndarray | None
) -> pd.DataFrame:
    """Indexed by time, and before that by series where there are ids."""
    layout = model.state.layout
    tables, wanted = [], layout.roles.targets
    for origin, answer in _answers(model, recordings, future, levels):
        recording = origin.signal.recording
        (scale, offset), names = layout.schema.conversions(recording), layout.schema.match(recording)
        index = pd.Index(origin.coming, name=recording.clock.name if origin.signal.rate else None)
        values = (answer.reshape(len(answer), -1).T - offset[wanted]) / scale[wanted]
        index = index if levels is None else index.repeat(len(levels))
        tables.append(pd.DataFrame(values, index, [names[place] for place in wanted]))
    ids = [recording.series for recording in recordings]
    table = tables[0] if ids[0] is None else pd.concat(tables, keys=ids, names=[layout.series])
    if levels is not None:
        table.insert(0, "quantile", np.resize(levels, len(table)), allow_duplicates=True)
    return table


def _of_arrays(model: ForecastPredictor, X: np.ndarray, future: Any, levels: np.ndarray | None) -> np.ndarray:
    layout = model.state.layout
    schema, roles, context, horizon = layout.schema, layout.roles, layout.context, layout.horizon
    schema.check_count(X.shape[1], f"X, of shape {X.shape},")
    if future is not None:
        _check_takes_future(model)
    shape = len(X), len(roles.known), horizon
    future = np.empty((len(X), 0, horizon)) if future is None else as_floats(future, "future")
    if future.shape != shape or np.isnan(future).any():
        known = listed(layout.schema.channels[place] for place in roles.known)
        raise InputError(f"future must have shape {shape}, with every coming value of {known}")
    size, answers = max(1, _BATCH_SAMPLES // (X.shape[1] * context)), list[np.ndarray]()
    for part in (slice(first, first + size) for first in range(0, len(X), size)):
        contexts = as_floats(X[part, :, -context:], "X")
        if not answers:
            layout.check_scale(contexts.transpose(0, 2, 1).reshape(-1, X.shape[1]))
        gain = np.stack([roles.gain(schema, case) for case in X[part]]) if roles.stds else np.ones((1, 1, 1))
        calendar = np.empty((len(contexts), 0, context + horizon))
        answers.append(model.answer(roles.cases(schema, contexts, gain, future[part], calendar), levels))
    return np.concatenate(answers)


def _answers(
    model: ForecastPredictor, recordings: list[Recording], future: Any, levels: np.ndarray | None
) -> list[tuple[_Origin, np.ndarray]]:
    layout = model.state.layout
    futures, answers = _futures(model, recordings, future), list[tuple[_Origin, np.ndarray]]()
    origins = (_origin(model, *pair) for pair in zip(recordings, futures, strict=True))
    with few_notes():
        while batch := list(
            islice(origins, max(1, _BATCH_SAMPLES // (8 * len(layout.schema.channels) * layout.context)))
        ):
            contexts, *others = map(np.stack, list(zip(*batch, strict=True))[2:])
            layout.check_scale(contexts[0].T)
            answers += zip(
                batch, model.answer(layout.roles.cases(layout.schema, contexts, *others), levels), strict=True
            )
    return answers


def _futures(model: ForecastPredictor, recordings: list[Recording], future: Any) -> list[Recording | None]:
    if future is None:
        return [None] * len(recordings)
    _check_takes_future(model)
    # It holds only the known channels, under the model's names for them.
    options = {name: value for name, value in model.reading().items() if name not in ("channels", "exclude")}
    if recordings[0].series is None:
        return [as_recording(future, ReadOptions(**options | {"series": None}), "future")]
    by_id = {label_key(part.series): part for part in as_recordings(future, ReadOptions(**options))}
    if absent := [recording.series for recording in recordings if label_key(recording.series) not in by_id]:
        raise InputError(f"future has no rows for {model.state.layout.series} {listed(absent)}")
    return [by_id[label_key(recording.series)] for recording in recordings]


def _origin(model: ForecastPredictor, recording: Recording, future: Recording | None) -> _Origin:
    layout = model.state.layout
    schema, roles, context, horizon = layout.schema, layout.roles, layout.context, layout.horizon
    history = roles.history(schema, recording) if roles.known and future is None else recording
    signal = schema.conform(history, context)
    recent = signal.values[:, -context:]
    if (lacking := context - recent.shape[1]) > 0:
        note(f"{recording.source} has {len(signal):,} samples, fewer than the context of {context:,}")
        recent = np.pad(recent, ((0, 0), (lacking, 0)), constant_values=np.nan)
    coming, ahead = signal.timeline.stamps(len(signal) + np.arange(horizon)), np.empty((0, horizon))
    if roles.known:
        ahead = known_future(schema, roles.known, signal, coming, future or recording, continues=future is None)
    calendar = calendar_of(signal, len(signal) + np.arange(-context, horizon), roles.cycles)
    return _Origin(signal, coming, recent, roles.gain(schema, signal.values, recording.series), ahead, calendar)


def _check_takes_future(model: ForecastPredictor) -> None:
    if not model.state.layout.roles.known:
        raise InputError("future is for a model fitted with known, the channels that are known ahead")
