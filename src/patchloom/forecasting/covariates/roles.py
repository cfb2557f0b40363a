"""From a forecaster's channels to what its network reads: roles, the scale of each series, and known effects."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.grid import Signal
from patchloom.data.labels import label_key
from patchloom.data.recording import Recording
from patchloom.data.schema import Schema, safe_scale
from patchloom.data.windows import Corpus, columns_of
from patchloom.errors import InputError, check_limit, listed
from patchloom.forecasting.covariates.calendars import calendar_of
from patchloom.forecasting.covariates.effects import Effects
from patchloom.reading.categories import channel_of
from patchloom.reading.options import as_list, find_column, require_channels

_MOST_KNOWN, _MOST_INPUTS = 128, 2048  # the linear solves are cubic in these


@dataclass(frozen=True)
class ChannelRoles:
    """Channels are given by their places in the schema."""

    targets: list[int]
    past: list[int]
    known: list[int]
    effects: Effects | None = None
    stds: dict[str, list[float]] = field(default_factory=dict)  # of the `inputs`, for each series of a long table
    many: bool = False  # the series may differ in size, so each is scaled by its own standard deviation

    @classmethod
    def of(cls, schema: Schema, targets: Any, known: Any) -> "ChannelRoles":
        channels, words = schema.channels, schema.read_options.get("categories", {})
        named = [find_column(name, list(words)) or name if isinstance(name, str) else name for name in as_list(known)]
        marks = [channel_of(name, word) for name in words for word in words[name]]
        ahead = _places("known", [*(name for name in named if name not in words), *marks], channels)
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

    def history(self, schema: Schema, recording: Recording) -> Recording:
        """The recording up to its last value of a target."""
        names, end = schema.match(recording), -np.inf
        for track in recording.tracks:
            rows = [track.names.index(names[place]) for place in self.targets if names[place] in track.names]
            if len(filled := np.flatnonzero(~np.isnan(track.values[rows]).all(0))):
                end = max(end, float(track.seconds(filled[-1])))
        last = max(float(track.seconds(np.array(len(track) - 1))) for track in recording.tracks)
        return recording.head(max(1, recording.main.row(end) + 1)) if -np.inf < end < last else recording

    def with_stds(self, corpus: Corpus, ends: np.ndarray) -> "ChannelRoles":
        """Series may differ in size a thousandfold, yet should count alike. With no ids, only if they do differ."""
        stds = self._stds(corpus.samples, corpus.offsets[:-1], ends)
        ids = [signal.recording.series for signal in corpus.signals]
        if ids[0] is None:
            small, large = np.quantile(stds[:, : len(self.targets)], [0.1, 0.9], axis=0)
            return replace(self, many=bool(np.median(large / small) > 2))
        return replace(self, stds=dict(zip(map(label_key, ids), stds.tolist(), strict=True)), many=True)

    def _stds(self, samples: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """(runs, inputs), safe to divide by, for runs of (time, channels) samples."""
        run = np.arange(len(starts)).repeat(lengths)
        rows = np.arange(len(run)) + (starts - lengths.cumsum() + lengths)[run]
        groups = pd.DataFrame(columns_of(samples, self.inputs)[rows], dtype=np.float64).groupby(run)
        mean, std = (each.reindex(range(len(starts))).fillna(0).to_numpy() for each in (groups.mean(), groups.std(0)))
        return safe_scale(mean, std)

    def gains(
        self, schema: Schema, samples: np.ndarray, starts: np.ndarray, lengths: np.ndarray, ids: Sequence[Any]
    ) -> np.ndarray:
        """(series, inputs, 1): how much larger each is than the model's usual. A new one is measured by its samples."""
        if not self.many:
            return np.ones((len(ids), len(self.inputs), 1))
        stds = np.array([self.stds.get(label_key(each)) or [np.nan] * len(self.inputs) for each in ids])
        if (new := np.isnan(stds[:, 0])).any():
            stds[new] = self._stds(samples, starts[new], lengths[new])
        return (stds / schema.scale[self.inputs])[..., None]

    def gains_in(self, schema: Schema, corpus: Corpus, ends: np.ndarray) -> np.ndarray:
        ids = [signal.recording.series for signal in corpus.signals]
        return self.gains(schema, corpus.samples, corpus.offsets[:-1], ends, ids)

    def standard_known(self, schema: Schema, known: np.ndarray) -> np.ndarray:
        return (known - np.array(schema.mean)[self.known, None]) / schema.scale[self.known, None]

    def features_of(self, schema: Schema, effects: Effects, signal: Signal) -> np.ndarray:
        calendar = calendar_of(signal, np.arange(len(signal)), effects.cycles)
        return effects.features(self.standard_known(schema, signal.values[self.known]), calendar)

    def effects_in(self, schema: Schema, corpus: Corpus) -> np.ndarray | None:
        """(time, targets): what the known covariates add, to a series of the usual size."""
        if self.effects is None:
            return None
        features = (self.features_of(schema, self.effects, signal) for signal in corpus.signals)
        return np.concatenate([self.effects.of(part).T for part in features]) * schema.scale[self.targets]

    def effects_of(self, schema: Schema, known: np.ndarray, calendar: np.ndarray) -> np.ndarray | None:
        """The same as (B, targets, time), from (B, known, time) values and the calendar's features."""
        if self.effects is None:
            return None
        features = self.effects.features(self.standard_known(schema, known), calendar)
        return self.effects.of(features) * schema.scale[self.targets, None]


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


def _places(role: str, patterns: Any, channels: list[str]) -> list[int]:
    """Names, globs, or numbers counted from 0."""
    places = []
    for pattern in as_list(patterns):
        if isinstance(pattern, int | np.integer) and 0 <= pattern < len(channels):
            places.append(int(pattern))
        else:
            places += map(channels.index, require_channels(str(pattern), channels, f"for {role}, the data"))
    return list(dict.fromkeys(places))
