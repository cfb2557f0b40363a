"""From a forecaster's channels to what its network reads: roles, the scale of each series, and known effects."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from patchloom.data.grid import Signal
from patchloom.data.labels import label_key
from patchloom.data.recording import Recording
from patchloom.data.schema import Schema
from patchloom.data.windows import Corpus, Windows, columns_of
from patchloom.errors import InputError, check_limit, check_memory, listed
from patchloom.feedback import note
from patchloom.forecasting.calendars import calendar_features, cycles_within
from patchloom.forecasting.effects import Effects
from patchloom.reading.options import as_list, require_channels

_MOST_KNOWN, _MOST_INPUTS = 128, 2048  # the linear solves are cubic in these


class Cases(NamedTuple):
    """The network's input. A forecast is (the network's output + `effect`) · `gain`."""

    contexts: np.ndarray  # (B, targets + past covariates, context)
    effect: Any = 0.0  # (B, targets, horizon)
    gain: Any = 1.0  # (B, targets, 1)


class Prepared(NamedTuple):
    """A corpus as the network reads it."""

    samples: np.ndarray  # (time, targets + past covariates)
    effects: np.ndarray | None  # (time, targets)
    gains: np.ndarray  # (signals, targets, 1)

    def cases(self, windows: Windows, context: int) -> tuple[Cases, np.ndarray]:
        """The cases and the truth for windows that hold a context and a horizon."""
        contexts, rest = np.split(replace(windows, samples=self.samples).take(), [context], axis=-1)
        effect = 0.0 if self.effects is None else replace(windows.with_lead(-context), samples=self.effects).take()
        gain = self.gains[windows.case]
        return Cases(contexts, effect, gain), (rest[:, : gain.shape[1]] + effect) * gain


@dataclass(frozen=True)
class ChannelRoles:
    """Channels are given by their places in the schema."""

    targets: list[int]
    past: list[int]
    known: list[int]
    effects: Effects | None = None
    stds: dict[str, list[float]] = field(default_factory=dict)  # of the `inputs`, for each series of a long table

    @classmethod
    def of(cls, channels: list[str], targets: Any, known: Any) -> "ChannelRoles":
        ahead = _places("known", known, channels)
        wanted = _places("targets", targets, channels)
        if both := set(wanted) & set(ahead):
            raise InputError(f"{listed(channels[place] for place in both)} cannot be both a target and known ahead")
        rest = [place for place in range(len(channels)) if place not in wanted + ahead]
        if not wanted and not rest:
            raise InputError("every channel is known ahead, so there is nothing to forecast")
        check_limit("channels known ahead", len(ahead), _MOST_KNOWN, "leave some out")
        if wanted and rest:
            check_limit("targets and covariates", len(wanted + rest), _MOST_INPUTS, "choose fewer with channels")
        return cls(wanted, rest, ahead) if wanted else cls(rest, [], ahead)

    @property
    def inputs(self) -> list[int]:
        """What the network reads."""
        return self.targets + self.past

    @property
    def cycles(self) -> list[str]:
        return self.effects.cycles if self.effects else []

    def history(self, schema: Schema, recording: Recording) -> Recording:
        """The recording up to its last value of a target."""
        names, end = schema.match(recording), -np.inf
        for track in recording.tracks:
            rows = [track.names.index(names[place]) for place in self.targets if names[place] in track.names]
            if len(filled := np.flatnonzero(~np.isnan(track.values[rows]).all(0))):
                end = max(end, float(track.seconds(filled[-1])))
        return recording.head(max(1, recording.main.row(end) + 1)) if np.isfinite(end) else recording

    def with_stds(self, schema: Schema, corpus: Corpus, ends: np.ndarray) -> "ChannelRoles":
        """Series may differ in size a thousandfold, yet should count alike."""
        pairs = zip(corpus.signals, ends, strict=True)
        stds = {label_key(signal.recording.series): self._std(schema, signal.values[:, :end]) for signal, end in pairs}
        return replace(self, stds={name: std.tolist() for name, std in stds.items()})

    def _std(self, schema: Schema, values: np.ndarray) -> np.ndarray:
        return schema.measured(values.T, only_moments=True).scale[self.inputs]

    def gain(self, schema: Schema, values: np.ndarray, series: Any = None) -> np.ndarray:
        """(inputs, 1): how much larger a series is than the model's usual. A new one is measured by its `values`."""
        if not self.stds:
            return np.ones((len(self.inputs), 1))
        std = self.stds.get(label_key(series)) or self._std(schema, values)
        return (std / schema.scale[self.inputs])[:, None]

    def with_effects(
        self, schema: Schema, corpus: Corpus, parts: Sequence[Windows], context: int, calendar: bool, refit: bool
    ) -> "ChannelRoles":
        """`parts` are the training and the validation windows."""
        cycles = []
        if calendar:
            _check_dated([signal.recording for signal in corpus.signals])
            cycles = cycles_within(1 / (schema.rate or 1), max(map(len, corpus.signals)) / (schema.rate or 1))
            if not cycles:
                note("the data shows no day, week or year one and a half times, so the calendar is not used")
        if not cycles and not self.known:
            return self
        check_memory("the covariates", 12.0 * len(corpus.samples) * (9 * len(self.known) + 35), "give less data")
        effects = Effects.untrained(self._standard(schema, parts[0].covered().T[self.known]), cycles)
        features = np.concatenate([self._features_of(schema, effects, signal).T for signal in corpus.signals])
        count = len(self.targets)
        samples = np.hstack([self.prepare(schema, corpus).samples[:, :count] / schema.scale[self.targets], features])
        training, validation = (replace(part, samples=samples) for part in parts)
        return replace(self, effects=effects.fitted(training, validation, context, count, refit))

    def _standard(self, schema: Schema, known: np.ndarray) -> np.ndarray:
        return (known - np.array(schema.mean)[self.known, None]) / schema.scale[self.known, None]

    def _features_of(self, schema: Schema, effects: Effects, signal: Signal) -> np.ndarray:
        calendar = calendar_of(signal, np.arange(len(signal)), effects.cycles)
        return effects.features(self._standard(schema, signal.values[self.known]), calendar)

    def prepare(self, schema: Schema, corpus: Corpus, ends: np.ndarray | None = None) -> Prepared:
        """A new series is measured up to its place in `ends`, where the forecasts begin."""
        count, lengths = len(self.targets), np.diff(corpus.offsets)
        pairs = zip(corpus.signals, lengths if ends is None else ends, strict=True)
        gains = np.stack([self.gain(schema, signal.values[:, :end], signal.recording.series) for signal, end in pairs])
        samples, effects = columns_of(corpus.samples, self.inputs), None
        if self.stds or self.effects:
            samples = samples / gains[..., 0].repeat(lengths, 0)
        if self.effects:
            features = (self._features_of(schema, self.effects, signal) for signal in corpus.signals)
            effects = np.concatenate([self.effects.of(part).T for part in features])
            effects *= schema.scale[self.targets]
            samples[:, :count] -= effects
        return Prepared(samples, effects, gains[:, :count])

    def cases(self, schema: Schema, contexts: np.ndarray, gain: np.ndarray, future: Any, calendar: Any) -> Cases:
        """From (B, channels, context) samples, the known channels' `future` and the `calendar` of both."""
        count, context = len(self.targets), contexts.shape[-1]
        inputs = columns_of(contexts, self.inputs)
        if not self.stds and not self.effects:
            return Cases(inputs)
        inputs = inputs / gain
        if not self.effects:
            return Cases(inputs, gain=gain[:, :count])
        model, known = self.effects, np.concatenate([contexts[:, self.known], future], -1)
        effect = model.of(model.features(self._standard(schema, known), calendar)) * schema.scale[self.targets, None]
        inputs[:, :count] -= effect[..., :context]
        return Cases(inputs, effect[..., context:], gain[:, :count])


def calendar_of(signal: Signal, columns: np.ndarray, cycles: list[str]) -> np.ndarray:
    if not cycles:
        return np.empty((0, len(columns)))
    _check_dated([signal.recording])
    return calendar_features(signal.timeline.stamps(columns), cycles)


def known_future(
    schema: Schema, known: list[int], signal: Signal, coming: Any, future: Recording, continues: bool
) -> np.ndarray:
    """The known channels at the `coming` times, in the model's units. With no times, rows are taken in order.

    With `continues`, `future` is the signal's own recording with its last rows.
    """
    wanted, places = (schema, known) if continues else (schema.part(known), list(range(len(known))))
    found, (scale, offset) = wanted.match(future), wanted.conversions(future)
    names = [found[place] for place in places]
    if future.clock.name is None or signal.recording.clock.name is None:
        rows = continues * len(signal.recording) + np.arange(len(coming))
        table = pd.DataFrame({name: pd.Series(future[name]) for name in names}).reindex(rows)
    else:
        table, times = future.with_rate(signal.rate).to_pandas()[names], pd.Index(coming)
        near = 0.25 / (signal.rate or 1)
        try:
            tolerance = pd.Timedelta(seconds=near) if times.dtype.kind == "M" else near / signal.recording.clock.unit
            table = table.reindex(times, method="nearest", tolerance=tolerance)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"the times of {future.source}, such as {table.index[0]}, are not of the kind of {times[0]}"
            ) from error
    if (absent := np.argwhere(table.isna())).size:
        row, column = absent[0]
        raise InputError(
            f"{future.source} has no {names[column]} for {coming[row]}. The model needs it for each of the "
            f"{len(coming):,} steps from {coming[0]}: give them as future, or as last rows with empty targets"
        )
    return table.to_numpy(np.float64).T * scale[places, None] + offset[places, None]


def _check_dated(recordings: list[Recording]) -> None:
    if undated := [recording.source for recording in recordings if recording.clock.origin is None]:
        raise InputError(f"the calendar needs a table with dates, and {listed(undated, 3)} has none")


def _places(role: str, patterns: Any, channels: list[str]) -> list[int]:
    """Names, globs, or numbers counted from 0."""
    places = []
    for pattern in as_list(patterns):
        if isinstance(pattern, int | np.integer) and 0 <= pattern < len(channels):
            places.append(int(pattern))
        else:
            places += map(channels.index, require_channels(str(pattern), channels, f"for {role}, the data"))
    return list(dict.fromkeys(places))
