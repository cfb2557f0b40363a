"""Events and irregular readings as a model takes them: summed up in bins of time, and one by one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from patchloom.data.grid import Signal
from patchloom.data.recording import Recording
from patchloom.data.units import name_key, required_conversion
from patchloom.errors import InputError, check_memory, listed
from patchloom.features.normal import ndtr, ndtri
from patchloom.feedback import note

_SCORES = np.linspace(-2.5, 2.5, 21)  # the normal scores at a feature's knots
_MOST_CELLS = 512
_MOST_SIDE = 16


@dataclass(frozen=True)
class Source:
    """A track of events, or one channel's readings. Each list has an entry for each of its features."""

    names: list[str]
    units: list[str | None]
    knots: list[list[float]] = field(default_factory=list)  # values of the feature
    scores: list[list[float]] = field(default_factory=list)  # the normal scores at those knots
    edges: list[list[float]] = field(default_factory=list)  # of the cells in which events are counted, if they are


def are_sparse(recordings: Sequence[Recording]) -> bool:
    """Whether the data has no clock that is regular enough for patches."""

    def is_sparse(recording: Recording) -> bool:
        main = recording.main
        if main.events or main.times is None or len(main) < 3:
            return main.events or (main.times is not None and len(recording.tracks) > 1)
        steps = np.diff(main.times[:10_000])
        scattered = np.mean(np.abs(steps / np.median(steps) - 1) > 0.5) > 0.4
        return bool(scattered) or (len(main) < 200 and sum(track.irregular for track in recording.tracks) > 1)

    some = recordings[:: 1 + len(recordings) // 32]
    return any(each.main.events for each in some) or 2 * sum(map(is_sparse, some)) > len(some)


def extent(recording: Recording) -> tuple[float, float]:
    """The seconds of its first and its last reading."""
    ends = np.array([track.seconds(np.array([0, len(track) - 1])) for track in recording.tracks])
    return float(ends[:, 0].min()), float(ends[:, 1].max())


def _parts(recording: Recording) -> list[tuple[tuple[str, ...], np.ndarray, np.ndarray]]:
    """The names, times and (features, events) values of each source: a track of events, or one channel's readings."""
    parts = []
    for track in recording.tracks:
        times = track.seconds(np.arange(len(track)))
        if track.events:
            parts.append((track.names, times, track.values))
        else:
            for name, row in zip(track.names, track.values, strict=True):
                parts.append(((name,), times[~np.isnan(row)], row[None, ~np.isnan(row)]))
    return parts


@dataclass(frozen=True)
class EventEncoding:
    """Values become normal scores by their rank in the training data, so units and wild readings do not matter."""

    sources: list[Source]
    least_bins: int  # a shorter recording is followed by empty ones

    @classmethod
    def learn(cls, recordings: Sequence[Recording], least_bins: int) -> "EventEncoding":
        seen: dict[frozenset[str], tuple[Source, bool, list[np.ndarray]]] = {}
        for recording in recordings:
            units = recording.units
            for names, _, values in _parts(recording):
                new = Source(list(names), [units[name] for name in names]), recording.main.events, list[np.ndarray]()
                source, _, samples = seen.setdefault(frozenset(map(name_key, names)), new)
                some = values[:, :: 1 + values.shape[1] * len(recordings) // 10**6]
                samples.append(_as_trained(source, names, some, units))
        sources = []
        for source, are_events, samples in seen.values():
            features = [row[~np.isnan(row)] for row in np.concatenate(samples, 1)]
            if all(map(len, features)):
                knots, scores = zip(*map(_ranks, features), strict=True)
                edges = _cell_edges(features) if are_events and len(features) <= 4 else []
                sources.append(replace(source, knots=list(knots), scores=list(scores), edges=edges))
        if not sources:
            raise InputError("the data holds no values")
        return cls(sources, least_bins)

    @property
    def channels(self) -> list[str]:
        """For each source a bin has its count, its features' means, and its count in each cell of their grid."""
        channels = []
        for source in self.sources:
            cells = [f"{source.names[0]}: cell {cell}" for cell in range(_cells(source))]
            channels += [f"{source.names[0]}: count", *source.names, *cells]
        return channels

    @property
    def most_features(self) -> int:
        return max(len(source.names) for source in self.sources)

    def signal(self, recording: Recording, rate: float) -> Signal:
        """Bins at `rate` from the first event on. A variable that the recording lacks was simply never measured."""
        first, last = extent(recording)
        count = max(self.least_bins, int(np.ceil((last - first) * rate - 1e-6)))
        widths = [1 + len(source.names) + _cells(source) for source in self.sources]
        check_memory(f"binning {recording.source}", 16.0 * count * sum(widths), "use a longer patch")
        parts, units = {frozenset(map(name_key, part[0])): part for part in _parts(recording)}, recording.units
        values, events, row = np.zeros((sum(widths), count), np.float32), [], 0
        for index, (source, width) in enumerate(zip(self.sources, widths, strict=True)):
            rows, features, row = values[row : row + width], len(source.names), row + width
            rows[1 : 1 + features] = np.nan
            if (part := parts.pop(frozenset(map(name_key, source.names)), None)) is None:
                continue
            raw = _as_trained(source, part[0], part[2], units)
            places = ((part[1] - first) * rate).clip(max=count - 1e-6)
            scores, bins = np.array(list(map(np.interp, raw, source.knots, source.scores))), places.astype(np.int64)
            rows[0] = np.sqrt(np.bincount(bins, minlength=count))
            for mean, score in zip(rows[1:], scores, strict=False):
                known = np.bincount(bins, ~np.isnan(score), count)
                np.divide(np.bincount(bins, np.nan_to_num(score), count), known, out=mean, where=known > 0)
            if source.edges:
                sides = [len(edges) + 1 for edges in source.edges]
                cells = np.ravel_multi_index(tuple(map(np.searchsorted, source.edges, raw)), sides)
                counts = np.bincount(cells * count + bins, minlength=_cells(source) * count)
                rows[1 + features :] = np.sqrt(counts).reshape(-1, count)
            table = np.zeros((len(places), 2 + self.most_features))
            table[:, 0], table[:, 1], table[:, 2 : 2 + features] = places, index, np.nan_to_num(scores.T)
            events.append(table)
        if not events:
            trained = [name for source in self.sources for name in source.names]
            raise InputError(
                f"{recording.source} has {listed(recording.channels)}, but the model takes {listed(trained)}"
            )
        if parts:
            unknown = listed(name for part in parts.values() for name in part[0])
            note(f"{unknown} was not in the training data, and is left out")
        table = np.concatenate(events)
        in_order = table[np.argsort(table[:, 0], kind="stable")]
        return Signal(values, rate, first + np.arange(count) / rate, recording, in_order)


def _as_trained(source: Source, names: tuple[str, ...], values: np.ndarray, units: dict[str, str | None]) -> np.ndarray:
    """In the source's order and units."""
    if list(names) == source.names and [units[name] for name in names] == source.units:
        return values
    rows = []
    for name, wanted in zip(source.names, source.units, strict=True):
        row = list(map(name_key, names)).index(name_key(name))
        factor = required_conversion(names[row], units[names[row]], wanted)
        rows.append(values[row] * factor[0] + factor[1])
    return np.array(rows)


def _ranks(values: np.ndarray) -> tuple[list[float], list[float]]:
    """Knots and their scores. A value that many readings share gets the score of their middle."""
    ordered = np.sort(values)
    knots = np.unique(np.quantile(ordered, ndtr(_SCORES), method="nearest"))
    middles = (np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, "right")) / (2 * len(ordered))
    return knots.tolist(), ndtri(middles).tolist()


def _cell_edges(features: list[np.ndarray]) -> list[list[float]]:
    """An even grid over the features, such as a camera's pixels and polarity. One with few values keeps them all."""
    levels = [np.unique(feature) for feature in features]
    counts = [len(distinct) for distinct in levels]
    side = next(side for side in range(_MOST_SIDE, 1, -1) if np.minimum(counts, side).prod() <= _MOST_CELLS)
    edges = []
    for distinct, feature in zip(levels, features, strict=True):
        even = np.linspace(np.quantile(feature, 0.002), np.quantile(feature, 0.998), side + 1)[1:-1]
        edges.append(((distinct[1:] + distinct[:-1]) / 2 if len(distinct) <= side else even).tolist())
    return edges


def _cells(source: Source) -> int:
    return int(np.prod([len(edges) + 1 for edges in source.edges])) if source.edges else 0
