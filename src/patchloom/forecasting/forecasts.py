"""Forecasts laid out like what they were asked for with: arrays, tables, or a table of many series."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from patchloom.data.grid import Signal
from patchloom.data.labels import label_key
from patchloom.data.recording import Recording, as_floats
from patchloom.data.schema import Schema
from patchloom.data.windows import Corpus
from patchloom.errors import InputError, listed
from patchloom.feedback import few_notes, note
from patchloom.forecasting.backtests import backtest
from patchloom.forecasting.clocks import on_own_clock
from patchloom.forecasting.covariates.calendars import calendar_of
from patchloom.forecasting.covariates.roles import ChannelRoles, known_future
from patchloom.forecasting.engine import Cases, Engine
from patchloom.forecasting.layout import screened
from patchloom.models.parallel import on_workers
from patchloom.reading.categories import all_words
from patchloom.reading.labelled.dataset import segments_of
from patchloom.reading.options import ReadOptions, as_list, find_column
from patchloom.reading.recordings import as_recording, as_recordings
from patchloom.reading.table import is_table
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.levels import as_levels
from patchloom.store.paths import is_path

_BATCH_SAMPLES = 2**22  # cases are often overlapping views of one series, which must not be copied all at once


class Forecast(NamedTuple):
    signal: Signal  # what it goes on from
    coming: Any  # the times
    values: np.ndarray  # (targets, horizon), or with a last axis for levels


class Forecasts:
    """What a fitted forecaster and a pretrained one both do."""

    series: str | None

    def read_options(self, **options: Any) -> ReadOptions:
        raise NotImplementedError

    def engine_for(self, recordings: list[Recording], scoring: bool = False) -> tuple[Engine, list[Recording]]:
        """The engine that answers for these series, and each of them `on_clocks`."""
        raise NotImplementedError

    def predict(self, X: Any, future: Any = None, executor: Executor | None = None) -> Any:
        """The targets' next `horizon` samples after the end of `X`, in its units.

        A table, a file or a recording gives a table with the coming timestamps. (channels, time) gives
        (targets, horizon), and (cases, channels, time) gives (cases, targets, horizon).

        `future` holds the coming values of the `known` channels, laid out like `X`. Without it, they are taken from
        last rows of `X` whose targets are empty.
        """
        if executor is None:
            return self._forecast(X, future, None)
        if future is not None:
            raise InputError("with an executor, give what is known ahead as last rows of each case, not as future")
        return on_workers(self, "predict", X, executor, folders_are_recordings=True)

    def predict_quantiles(self, X: Any, quantiles: Sequence[float] = (0.1, 0.5, 0.9), future: Any = None) -> Any:
        """`predict` at each of these levels. The 0.5 level is `predict` itself.

        An array gains a last axis. A table comes back long, with a `quantile` column after its time.
        """
        return self._forecast(X, future, as_levels(quantiles))

    def backtest(self, data: Any, start: Any = None, **options: Any) -> Evaluation:
        """Forecast from every position after `start` (a row, a duration or a timestamp), with no refit in between.

        The result has errors and coverage beside seasonal naive, and in `details` a forecast for every horizon. By
        default it starts where the training data ended. `options` are those of `read`.
        """
        given = read_series(data, self.read_options(**options))
        engine, recordings = self.engine_for(given, scoring=True)
        if start is None:
            return backtest(engine, recordings)
        bounds, starts = pd.DataFrame({"start": [start], "label": None}), []
        for before, after in zip(given, recordings, strict=True):
            row = int(segments_of(before, bounds)["start"].iloc[0])
            if after.main is not before.main:  # rows are counted as they were given
                seconds = before.main.seconds(np.array([min(row, len(before) - 1)]))
                dated = before.clock.origin is not None
                row = after.main.row(after.clock.seconds(before.clock.stamps(seconds)[0]) if dated else seconds[0])
            starts.append(row)
        return backtest(engine, recordings, starts)

    def _forecast(self, X: Any, future: Any, levels: np.ndarray | None) -> Any:
        reading = self.read_options()
        if isinstance(X, np.ndarray) and X.ndim == 3 and X.size:
            engine = self.engine_for([Recording.from_array(X[0], reading.rate)])[0]
            if not engine.cycles and not (engine.layout.roles.effects and engine.layout.roles.effects.cycles):
                return _of_arrays(engine, X, future, levels)
        many = isinstance(X, list | tuple) or getattr(X, "ndim", 0) == 3
        if many and future is not None and (not isinstance(future, list | tuple | np.ndarray) or len(future) != len(X)):
            raise InputError(f"X holds {len(X):,} cases, so future must be a list or an array of as many")
        items, futures = (list(X), [None] * len(X) if future is None else future) if many else ([X], [future])
        if not items:
            return []
        with few_notes():
            groups = [self._series_in(item, reading) for item in items]
            given = [recording for group in groups for recording in group]
            engine, recordings = self.engine_for(given)
            ahead = [each for pair in zip(groups, futures, strict=True) for each in _futures(engine, reading, *pair)]
            forecasts = _past_the_ends(engine, recordings, given, ahead, levels)
            parts = [[next(forecasts) for _ in group] for group in groups]
        answers = [_laid_out(engine, item, part, levels) for item, part in zip(items, parts, strict=True)]
        if not many:
            return answers[0]
        return np.stack(answers) if isinstance(answers[0], np.ndarray) else answers

    def _series_in(self, item: Any, reading: ReadOptions) -> list[Recording]:
        several = reading.series is not None and (is_path(item) or is_table(item))
        return read_series(item, reading) if several else [as_recording(item, reading)]

    def tabulate(self, given: list[Recording], future: Any, levels: np.ndarray | None, **options: Any) -> pd.DataFrame:
        """Indexed by time, and before that by series where there are ids."""
        engine, recordings = self.engine_for(given)
        ahead = _futures(engine, self.read_options(**options), given, future)
        with few_notes():
            return _table(engine, list(_past_the_ends(engine, recordings, given, ahead, levels)), levels)


def first_reading(known: Any, **options: Any) -> ReadOptions:
    """How series are read before anything is learned: a covariate that is `known` may be a column of words."""
    categories = {name: () for name in as_list(known) if isinstance(name, str)}
    return replace(ReadOptions(categories=categories or None), **options)


def read_series(data: Any, options: ReadOptions) -> list[Recording]:
    recordings = as_recordings(data, options)
    found = [each.read_options.get("categories", {}) for each in recordings]
    if any(words != found[0] for words in found):  # every file must have a channel for each word of any
        return as_recordings(data, replace(options, categories=all_words(found)))
    return recordings


def on_clocks(recordings: list[Recording], schema: Schema, roles: ChannelRoles) -> list[Recording]:
    """Each series on its own calendar. With covariates it ends on its last target, whatever they say after that."""
    histories = [roles.history(schema, each) for each in recordings] if roles.past or roles.known else recordings
    return on_own_clock(histories, schema, roles)


def _laid_out(engine: Engine, item: Any, forecasts: list[Forecast], levels: np.ndarray | None) -> Any:
    if isinstance(item, np.ndarray):
        return forecasts[0].values[0] if item.ndim == 1 else forecasts[0].values
    table = _table(engine, forecasts, levels)
    # A table comes back laid out as it went in.
    columns = [str(name).strip() for name in getattr(item, "columns", ())] if is_table(item) else []
    were_columns = [name for name in table.index.names if name and find_column(name, columns)]
    return table.reset_index(were_columns) if were_columns else table


def _table(engine: Engine, forecasts: list[Forecast], levels: np.ndarray | None) -> pd.DataFrame:
    layout, blocks, factors = engine.layout, [], dict[object, tuple[np.ndarray, np.ndarray]]()
    wanted, first = layout.roles.targets, forecasts[0].signal
    for signal, _, values in forecasts:
        recording = signal.recording
        if (key := (*recording.channels, *recording.stated_units.items())) not in factors:
            factors[key] = layout.schema.conversions(recording)
        scale, offset = factors[key]
        blocks.append((values.reshape(len(values), -1).T - offset[wanted]) / scale[wanted])
    # Many series share their coming times, and joining arrays of dates is slow.
    codes, _ = pd.factorize(np.array([id(forecast.coming) for forecast in forecasts]))
    distinct = [pd.Index(forecasts[place].coming) for place in np.unique(codes, return_index=True)[1]]
    steps = np.arange(layout.horizon).repeat(1 if levels is None else len(levels))
    index = distinct[0].append(distinct[1:]).take((codes[:, None] * layout.horizon + steps).ravel())
    index = index.rename(first.recording.clock.name if first.rate else None)
    if first.recording.series is not None:
        ids = pd.Index([forecast.signal.recording.series for forecast in forecasts]).repeat(len(steps))
        index = pd.MultiIndex.from_arrays([ids, index], names=[layout.series, index.name])
    names = layout.schema.match(first.recording)
    table = pd.DataFrame(np.concatenate(blocks), index, [names[place] for place in wanted])
    if levels is not None:
        table.insert(0, "quantile", np.resize(levels, len(table)), allow_duplicates=True)
    return table


def _of_arrays(engine: Engine, X: np.ndarray, future: Any, levels: np.ndarray | None) -> np.ndarray:
    layout = engine.layout
    schema, roles, horizon = layout.schema, layout.roles, layout.horizon
    schema.check_count(X.shape[1], f"X, of shape {X.shape},")
    if future is not None:
        _check_takes_future(engine)
    shape, length = (len(X), len(roles.known), horizon), max(layout.context, min(engine.reach, X.shape[2]))
    future = np.empty((len(X), 0, horizon)) if future is None else as_floats(future, "future")
    if future.shape != shape or np.isnan(future).any():
        known = listed(layout.schema.channels[place] for place in roles.known)
        raise InputError(f"future must have shape {shape}, with every coming value of {known}")
    _note_if_short(engine, "X", X.shape[2])
    size, answers = max(1, _BATCH_SAMPLES // (X.shape[1] * (X.shape[2] if roles.many else length))), list[np.ndarray]()
    for part in (slice(first, first + size) for first in range(0, len(X), size)):
        contexts = _newest(as_floats(X[part, :, -length:], "X"), length)
        count = len(contexts)
        if not answers:
            layout.check_scale(contexts[:: 1 + count // 64].transpose(0, 2, 1).reshape(-1, X.shape[1]))
        gain = np.ones((count, len(roles.inputs), 1))
        if roles.many and engine.trained:
            samples = layout.traits.screen(as_floats(X[part], "X"), roles.known)[1].transpose(0, 2, 1)
            starts, lengths = np.arange(count) * X.shape[2], np.full(count, X.shape[2])
            gain = roles.gains(schema, samples.reshape(-1, X.shape[1]), starts, lengths, [None] * count)
        both = np.dstack([contexts[:, roles.known, -layout.context :], future[part]])
        effect = roles.effects_of(schema, both, np.empty((count, 0, both.shape[-1])))
        answers.append(engine.answer(Cases(contexts, future[part], gain, effect), levels))
    return np.concatenate(answers)


def _newest(samples: np.ndarray, length: int) -> np.ndarray:
    """The last `length` of (..., time) samples, with NaN before the first."""
    if samples.shape[-1] >= length:
        return samples[..., -length:]
    padded = np.full((*samples.shape[:-1], length), np.nan)
    padded[..., -samples.shape[-1] :] = samples
    return padded


def _note_if_short(engine: Engine, source: str, length: int) -> None:
    """A model needs two seasons, and as much as the shortest series that it has learned from."""
    if engine.trained and length < max(
        engine.layout.fingerprinted, min(2 * engine.layout.cycle, engine.layout.context)
    ):
        note(f"{source} has {length:,} samples, fewer than the context of {engine.layout.context:,}")


def _futures(engine: Engine, reading: ReadOptions, recordings: list[Recording], future: Any) -> list[Recording | None]:
    if future is None:
        return [None] * len(recordings)
    _check_takes_future(engine)
    # It holds only the known channels, under the model's names for them.
    words = engine.layout.schema.read_options.get("categories")
    options = replace(reading, channels=None, exclude=None, categories=words, assumed_rate=engine.layout.schema.rate)
    if recordings[0].series is None:
        return [as_recording(future, replace(options, series=None), "future")]
    by_id = {label_key(part.series): part for part in as_recordings(future, options)}
    if absent := [recording.series for recording in recordings if label_key(recording.series) not in by_id]:
        raise InputError(f"future has no rows for {engine.layout.series} {listed(absent)}")
    return [by_id[label_key(recording.series)] for recording in recordings]


def _past_the_ends(
    engine: Engine,
    recordings: list[Recording],
    given: list[Recording],
    futures: list[Recording | None],
    levels: np.ndarray | None,
) -> Iterator[Forecast]:
    """`given` are the recordings as they were read, with any last rows of what is known ahead."""
    layout, times = engine.layout, dict[object, Any]()
    schema, roles, horizon = layout.schema, layout.roles, layout.horizon
    longest = max(layout.context, min(engine.reach, max(map(len, recordings))))
    for first in range(0, len(recordings), size := max(1, _BATCH_SAMPLES // (4 * len(schema.channels) * longest))):
        signals = [schema.conform(each, engine.reach) for each in recordings[first : first + size]]
        length = max(layout.context, min(engine.reach, max(map(len, signals))))
        comings, future = [_coming(signal, horizon, times) for signal in signals], np.empty((len(signals), 0, horizon))
        for signal in signals:
            _note_if_short(engine, signal.recording.source, len(signal))
        if roles.known:
            each = zip(signals, comings, given[first:], futures[first:], strict=False)
            ahead = (
                known_future(schema, roles.known, signal, coming, after or own, after is None)
                for signal, coming, own, after in each
            )
            future = np.stack(list(ahead))
        contexts = np.stack([_newest(signal.values, length) for signal in signals])
        layout.check_scale(signals[0].values[:, -length:].T)
        gain = np.ones((len(signals), len(roles.inputs), 1))
        if roles.many and engine.trained:
            corpus = Corpus(signals)
            corpus = screened(corpus, layout.traits, roles.known) if layout.traits.totals else corpus
            gain = roles.gains_in(schema, corpus, np.diff(corpus.offsets))
        effect = calendar = None
        if roles.effects:
            known = np.dstack([contexts[:, roles.known, -layout.context :], future])
            effect = roles.effects_of(schema, known, _calendars(signals, layout.context, horizon, roles.effects.cycles))
        if engine.cycles:
            calendar = _calendars(signals, length, horizon, engine.cycles, brief=True)
        answers = engine.answer(Cases(contexts, future, gain, effect, calendar), levels)
        yield from map(Forecast, signals, comings, answers)


def _calendars(signals: list[Signal], context: int, horizon: int, cycles: Sequence[str], brief: bool = False) -> Any:
    return np.stack([calendar_of(each, len(each) + np.arange(-context, horizon), cycles, brief) for each in signals])


def _coming(signal: Signal, horizon: int, known: dict[object, Any]) -> Any:
    """The times of the next rows. Series that end together share them, since dates are slow to count."""
    key = signal.recording.clock, signal.rate, len(signal) if signal.times is None else float(signal.times[-1])
    if key not in known:
        known[key] = signal.timeline.stamps(len(signal) + np.arange(horizon))
    return known[key]


def _check_takes_future(engine: Engine) -> None:
    if not engine.layout.roles.known:
        raise InputError("future is for a model fitted with known, the channels that are known ahead")
