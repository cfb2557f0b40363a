"""Windows as offsets into shared samples, so memory does not grow with their overlap."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from patchloom.data.grid import Signal


@dataclass(frozen=True, eq=False)
class Windows:
    samples: np.ndarray  # (time, channels): every signal, end to end
    length: int
    # For each window:
    start: np.ndarray
    low: np.ndarray  # the samples that it may see or be moved within, `high` excluded; others are masked
    high: np.ndarray
    case: np.ndarray  # the segment that it was cut from
    events: np.ndarray | None = None  # as in a `Signal`, placed among `samples`
    shafts: np.ndarray | None = None  # for each signal, its first sample and then its `Shaft`; None if all are unknown

    @classmethod
    def of_cases(cls, cases: np.ndarray) -> "Windows":
        """One window for each case of a (cases, channels, time) array."""
        count, channels, length = cases.shape
        start = np.arange(count) * length
        samples = np.ascontiguousarray(cases.transpose(0, 2, 1)).reshape(-1, channels)
        return cls(samples, length, start, start, start + length, np.arange(count))

    @classmethod
    def along(cls, signals: np.ndarray, length: int, count: int) -> "Windows":
        """`count` evenly spaced windows from the start to the end of each of the (signals, channels, time)."""
        whole = cls.of_cases(signals)[np.arange(len(signals)).repeat(count)]
        hop = (whole.length - length) // max(1, count - 1)
        return replace(whole, length=length, start=whole.start + np.tile(np.arange(count) * hop, len(signals)))

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, index: np.ndarray | slice) -> "Windows":
        return replace(self, start=self.start[index], low=self.low[index], high=self.high[index], case=self.case[index])

    def of_columns(self, places: Sequence[int]) -> "Windows":
        return replace(self, samples=columns_of(self.samples, places))

    def evenly(self, most: int) -> "Windows":
        """At most `most` windows, evenly spaced."""
        return self[np.linspace(0, len(self) - 1, min(most, len(self))).round().astype(np.int64)]

    def in_batches(self, samples: int) -> Iterator["Windows"]:
        """Split into batches of about `samples` values each."""
        size = max(1, samples // (self.length * self.samples.shape[1]))
        return (self[first : first + size] for first in range(0, len(self), size))

    def take(self, index: np.ndarray | slice = slice(None), channel: np.ndarray | None = None) -> np.ndarray:
        """Copy out some windows: (B, C, L), or (B, 1, L) with a `channel` for each."""
        start, low, high = self.start[index, None], self.low[index, None], self.high[index, None]
        rows = start + np.arange(self.length)
        if channel is None:
            batch = self.samples.take(rows, axis=0, mode="clip")
        else:
            batch = self.samples.take(rows * self.samples.shape[1] + channel[:, None], mode="clip")[..., None]
        if (start < low).any() or (start + self.length > high).any():
            batch[(rows < low) | (rows >= high)] = np.nan
        return batch.transpose(0, 2, 1)

    def event_counts(self) -> np.ndarray:
        return np.diff(self._event_bounds(slice(None)), axis=0)[0]

    def _event_bounds(self, index: np.ndarray | slice) -> np.ndarray:
        assert self.events is not None
        edges = np.clip([self.start[index], self.start[index] + self.length], self.low[index], self.high[index])
        return np.searchsorted(self.events[:, 0], edges)

    def take_events(
        self, index: np.ndarray | slice, most: int, random: np.random.Generator | None = None
    ) -> np.ndarray:
        """What an `EventTokenizer` takes. Of more than `most` events, one stands for each of `most` equal runs."""
        assert self.events is not None
        first, last = self._event_bounds(index)[..., None]
        count = last - first
        run, slots = np.maximum(count / most, 1), np.arange(max(1, min(most, count.max())))
        within = 0.5 if random is None else random.random((len(count), len(slots)))
        events = self.events[(first + ((slots + within) * run).astype(np.int64)).clip(max=len(self.events) - 1)]
        events[..., 0] = (events[..., 0] - self.start[index, None]) / self.length
        events = np.insert(events, 2, np.log(run), -1)
        events[slots >= count] = np.nan
        return events

    def covered(self) -> np.ndarray:
        """The samples that some window holds, each once."""
        edges = np.zeros(len(self.samples) + 1, np.int32)
        np.add.at(edges, np.maximum(self.start, self.low), 1)
        np.add.at(edges, np.minimum(self.start + self.length, self.high), -1)
        inside = edges.cumsum(dtype=np.int32)[:-1] > 0
        return self.samples if inside.all() else self.samples[inside]

    def warming_up(self) -> np.ndarray:
        """Whether the older half of each window is empty, as after a long gap."""
        return self.share_present(0, -(-self.length // 2)) == 0

    def with_lead(self, lead: int) -> "Windows":
        """The same windows, each with the samples before it that it may see."""
        return replace(self, length=self.length + lead, start=self.start - lead)

    def share_present(self, first: int = 0, last: int | None = None) -> np.ndarray:
        """For each window, the share of its instants from `first` to `last` at which some channel has a value."""
        last = self.length if last is None else last
        begin, end = ((self.start + offset).clip(self.low, self.high) for offset in (first, last))
        missing = np.isnan(self.samples)
        if not missing.any():
            return (end - begin) / (last - first)
        seen = np.concatenate([[0], (~missing.all(1)).cumsum()])
        return (seen[end] - seen[begin]) / (last - first)


def columns_of(samples: np.ndarray, places: Sequence[int]) -> np.ndarray:
    """The columns at `places`, without a copy if that is all of them."""
    return samples if list(places) == list(range(samples.shape[1])) else samples.take(places, 1)


class Corpus:
    """Signals of the same channels, laid end to end so that a batch is one gather."""

    def __init__(self, signals: Sequence[Signal]) -> None:
        self.signals = signals
        self.offsets = np.cumsum([0, *map(len, signals)])
        kind = np.result_type(*{signal.values.dtype for signal in signals})
        self.samples = np.empty((self.offsets[-1], len(signals[0].values)), kind)
        np.concatenate([signal.values.T for signal in signals], out=self.samples)
        shafts = np.array([signal.recording.shaft for signal in signals])
        self.shafts = np.c_[self.offsets[:-1], shafts] if shafts.any() else None
        self.events = None
        if tables := [signal.events for signal in signals if signal.events is not None]:
            self.events = np.asfortranarray(np.concatenate(tables))  # so that its places can be searched in place
            self.events[:, 0] += self.offsets[:-1].repeat(list(map(len, tables)))

    def spans(self, segments: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Where segments, given in rows of their recordings, lie in `samples`."""
        columns = ("recording", "start", "end")
        source, start, end = (segments[column].to_numpy(np.int64, copy=True) for column in columns)
        moved = [signal.times is not None or signal.rate != signal.recording.rate for signal in self.signals]
        if any(moved):
            for index, rows in segments.groupby("recording").indices.items():
                if moved[index]:
                    start[rows], end[rows] = self.signals[index].columns(start[rows], end[rows])
        return start + self.offsets[source], end + self.offsets[source]

    def windows(self, segments: pd.DataFrame, length: int, hop: int, reach_end: bool = False) -> Windows:
        """Windows every `hop` inside each segment; `reach_end` adds one that ends with the segment.

        A segment shorter than the window gets one centred on it, which sees the samples around it. A recording
        shorter than the window is padded before its start.
        """
        source = segments["recording"].to_numpy(np.int64)
        first, last = self.offsets[source], self.offsets[source + 1]
        start, end = self.spans(segments)
        short = end - start < length
        centred = np.where(last - first < length, last - length, (start + end - length) // 2)
        start, end = np.where(short, centred, start), np.where(short, centred + length, end)

        counts = (end - start - length + (hop - 1 if reach_end else 0)) // hop + 1
        case = np.repeat(np.arange(len(counts)), counts)
        rank = np.arange(len(case)) - (counts.cumsum() - counts)[case]
        starts = np.minimum(start[case] + rank * hop, end[case] - length)
        low, high = np.maximum(start, first)[case], np.minimum(end, last)[case]
        return Windows(self.samples, length, starts, low, high, case, self.events, self.shafts)

    def forecasts(self, begin: np.ndarray, end: np.ndarray, context: int, horizon: int, hop: int) -> Windows:
        """Windows of context and target, for the targets between `begin` and `end` of each signal."""
        first, last = self.offsets[:-1], self.offsets[:-1] + end
        starts = [np.arange(low, high - horizon + 1, hop) for low, high in zip(first + begin, last, strict=True)]
        case = np.repeat(np.arange(len(starts)), list(map(len, starts)))
        return Windows(self.samples, context + horizon, np.concatenate(starts) - context, first[case], last[case], case)

    def locate(self, source: np.ndarray, start: np.ndarray, end: np.ndarray) -> pd.DataFrame:
        """Spans of `samples` as a table of `path`, `start` and `end`, in each recording's own time."""
        parts = []
        for index, rows in pd.Series(source).groupby(source).indices.items():
            signal, offset = self.signals[index], self.offsets[index]
            bounds = signal.timeline.bounds(signal.values, start[rows] - offset, end[rows] - offset)
            parts.append((rows, np.full(len(rows), signal.recording.source, object), bounds["start"], bounds["end"]))
        places, paths, *times = zip(*parts, strict=True)
        # One table for each recording would take longer than a short one's answer.
        plain = all(isinstance(part, np.ndarray) for part in times[0])
        first, last = (np.concatenate(own) if plain else pd.concat(map(pd.Series, own)).array for own in times)
        return pd.DataFrame(
            {"path": np.concatenate(paths), "start": first, "end": last}, np.concatenate(places)
        ).sort_index()
