"""A recording: named channels, each with its clock and unit."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from patchloom.data.account import Account
from patchloom.data.clock import Clock, nominal_rate
from patchloom.data.shaft import Shaft
from patchloom.data.units import split_unit
from patchloom.errors import MAX_CHANNELS, MAX_EVENTS, InputError, check_limit, check_positive, listed
from patchloom.feedback import note


@dataclass(frozen=True, eq=False)
class Track:
    """Channels that were sampled together."""

    names: tuple[str, ...]
    values: np.ndarray  # (channels, time); NaN where missing
    rate: float | None = None  # Hz
    times: np.ndarray | None = None  # increasing seconds; None for row / rate
    events: bool = False  # each column is something that happened, and several may share a time

    @property
    def irregular(self) -> bool:
        """Whether over 5% of the intervals between its values differ from the median by over 10%."""
        if self.times is None or self.events:
            return self.events
        intervals = np.diff(self.times[:100_000][~np.isnan(self.values[:, :100_000]).all(0)])
        return len(intervals) > 0 and bool(np.mean(np.abs(intervals / np.median(intervals) - 1) > 0.1) > 0.05)

    def __len__(self) -> int:
        return self.values.shape[1]

    def seconds(self, rows: np.ndarray) -> np.ndarray:
        """When rows were sampled. With no rate, a row counts as a second."""
        return rows / (self.rate or 1.0) if self.times is None else self.times[rows]

    def row(self, seconds: float) -> int:
        """The row nearest to an instant, which may lie outside the track."""
        rate = self.rate or 1.0
        if self.times is None:
            return round(seconds * rate)
        if self.times[0] <= seconds <= self.times[-1]:
            return int(np.searchsorted(self.times, seconds - 0.5 / rate))
        edge = 0 if seconds < self.times[0] else len(self) - 1
        return edge + round((seconds - self.times[edge]) * rate)


@dataclass(frozen=True, eq=False, repr=False)
class Recording:
    """Named channels over time. Make one with `patchloom.read` or `Recording.from_arrays`.

    >>> Recording.from_arrays({"acc": (np.zeros((3, 100)), 50)}).channels
    ['acc.0', 'acc.1', 'acc.2']
    """

    tracks: tuple[Track, ...]
    clock: Clock = field(default_factory=Clock)
    source: str = "the data"
    named: bool = True  # False where the names are only column numbers
    read_options: Mapping[str, Any] = field(default_factory=dict)  # a model reads later files the same way
    stated_units: Mapping[str, str] = field(default_factory=dict)  # where the file gives them apart from the names
    annotations: pd.DataFrame | None = None  # the file's own: `start` and `end` in seconds, and `label`
    series: Any = None  # its id, where a table holds several
    on_change: bool = False  # it was a log of changes, and each value has been held until the next
    shaft: Shaft = Shaft()  # noqa: RUF009  its machine's speed and bearing, where a manifest gives them
    account: Account = field(default_factory=Account)  # what became of each column and row that it was read from

    def __post_init__(self) -> None:
        names = self.channels
        check_channels(len(names), self.source)
        if not names or not all(map(len, self.tracks)):
            raise InputError(f"{self.source} holds no samples")
        if len(set(names)) < len(names):
            repeated = [name for name, count in Counter(names).items() if count > 1]
            raise InputError(f"{self.source} has several channels named {listed(repeated)}; rename them")

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, tuple[ArrayLike, float | ArrayLike]], ordered: bool = True
    ) -> "Recording":
        """From `{name: (values, rate in Hz)}` or `{name: (values, times in seconds)}`.

        Values are (time,) or (channels, time). A name may end in its unit: "acc (g)". Samples are sorted by time
        unless `ordered` is False.
        """
        tracks = []
        for name, entry in arrays.items():
            if not isinstance(entry, tuple) or len(entry) != 2:
                raise InputError(f"{name} must be a pair: (values, rate in Hz) or (values, times in seconds)")
            values = as_samples(entry[0], name)
            base, unit = split_unit(name)
            suffix = f" ({unit})" if unit else ""
            names = (name,) if len(values) == 1 else tuple(f"{base}.{index}{suffix}" for index in range(len(values)))
            if np.ndim(entry[1]) == 0:
                tracks.append(Track(names, values, check_positive(f"the rate of {name}", entry[1])))
                continue
            times = np.asarray(entry[1], np.float64)
            if times.shape != values.shape[1:] or not np.isfinite(times).all():
                raise InputError(f"{name} has {values.shape[1]} samples, and needs as many finite times: {times.shape}")
            rows = _sorted_rows(times, name) if ordered else slice(None)
            tracks.append(Track(names, values[:, rows], nominal_rate(times[rows]) if ordered else None, times[rows]))
        return cls(tuple(tracks))

    @classmethod
    def from_events(cls, times: ArrayLike, features: Any = None) -> "Recording":
        """From each event's time in seconds and its features: a table, `{name: values}` or (events, features).

        >>> Recording.from_events([0.5, 0.1, 0.1], {"size": [3, 1, 2]})["size"].tolist()
        [1.0, 2.0, 3.0]
        """
        check_limit("events in a recording", np.size(times), MAX_EVENTS, "split the recording")
        seconds = real_array(times, "times").astype(np.float64, copy=False)
        if seconds.ndim != 1 or not len(seconds) or not np.isfinite(seconds).all():
            raise InputError(
                f"times must be finite seconds, one for each of at least one event; got shape {seconds.shape}"
            )
        named = hasattr(features, "keys")
        if named:
            names = tuple(map(str, features))
            values = as_samples([features[key] for key in features], "features")
        else:
            values = as_samples(np.ones(len(seconds)) if features is None else np.transpose(features), "features")
            values = values.T if len(values) == len(seconds) != values.shape[1] else values
            names = tuple(map(str, range(len(values))))
        if values.shape[1] != len(seconds):
            raise InputError(f"there are {len(seconds):,} times, but features for {values.shape[1]:,} events")
        order = np.argsort(seconds, kind="stable")
        rate = len(seconds) / (np.ptp(seconds) or 1.0)
        return cls((Track(names, values[:, order], float(rate), seconds[order], events=True),), named=named)

    @classmethod
    def from_array(cls, values: ArrayLike, rate: float | None = None, source: str = "the data") -> "Recording":
        """From one (channels, time) array, whose channels are known only by their order."""
        samples = as_samples(values, source)
        return cls((Track(tuple(map(str, range(len(samples)))), samples, rate),), source=source, named=False)

    @property
    def channels(self) -> list[str]:
        return [name for track in self.tracks for name in track.names]

    @property
    def units(self) -> dict[str, str | None]:
        return {name: self.stated_units.get(name) or split_unit(name)[1] for name in self.channels}

    @cached_property
    def main(self) -> Track:
        """The fastest track. Row numbers refer to it."""
        if len(self.tracks) == 1:
            return self.tracks[0]
        # A few readings in a burst do not make a fast track.
        longest = max(map(len, self.tracks))
        return max(self.tracks, key=lambda track: (2 * len(track) >= longest, track.rate or 0))

    @property
    def rate(self) -> float | None:
        return self.main.rate

    def __len__(self) -> int:
        return len(self.main)

    def __getitem__(self, channel: str) -> np.ndarray:
        for track in self.tracks:
            if channel in track.names:
                return track.values[track.names.index(channel)]
        raise InputError(f"{self.source} has no channel {channel!r}; it has {listed(self.channels)}")

    def __repr__(self) -> str:
        return f"Recording({listed(self.channels)}; {len(self):,} samples; rate={self.rate})"

    def with_rate(self, rate: float | None) -> "Recording":
        """Supply the rate where the data has none."""
        if rate is None or self.rate is not None:
            return self
        return replace(self, tracks=tuple(replace(track, rate=rate) for track in self.tracks))

    def without(self, channels: Collection[str]) -> "Recording":
        tracks = []
        for track in self.tracks:
            rows = [row for row, name in enumerate(track.names) if name not in channels]
            if len(rows) == len(track.names):
                tracks.append(track)
            elif rows or track is self.main:  # the main track stays, as row numbers refer to it
                tracks.append(replace(track, names=tuple(track.names[row] for row in rows), values=track.values[rows]))
        return replace(self, tracks=tuple(tracks))

    def head(self, rows: int) -> "Recording":
        """The recording up to a row, as a view."""
        end = float(self.main.seconds(np.array(rows - 1)))
        tracks = []
        for track in self.tracks:
            count = rows if track is self.main else int((track.seconds(np.arange(len(track))) <= end).sum())
            times = None if track.times is None else track.times[:count]
            tracks.append(replace(track, values=track.values[:, :count], times=times))
        return replace(self, tracks=tuple(tracks))

    def to_pandas(self) -> pd.DataFrame:
        """A row per instant, indexed by time where that is known."""
        frames = []
        for track in self.tracks:
            rows = np.arange(len(track))
            frames.append(pd.DataFrame(track.values.T, track.seconds(rows).round(9), list(track.names)))
        table = pd.concat(frames, axis=1, sort=True)
        if not self.rate:
            return table.reset_index(drop=True)
        return table.set_axis(pd.Index(self.clock.stamps(table.index.to_numpy()), name=self.clock.name))


def real_array(values: ArrayLike, source: str) -> np.ndarray:
    """Floats with NaN for what is masked. The caller's array is viewed or copied, never changed."""
    try:
        if np.iscomplexobj(values):
            raise ValueError("it holds complex numbers")
        masked = isinstance(values, np.ma.MaskedArray)
        array = np.ma.filled(np.ma.asarray(values, float), np.nan) if masked else np.asarray(values)
        return array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{source} must be a rectangular array of real numbers: {error}") from error


def as_floats(values: ArrayLike, source: str) -> np.ndarray:
    """Floats with NaN for what is missing, infinities included."""
    array = real_array(values, source)
    if array.size > 2**16 and np.isfinite([np.fmin.reduce(array, None), np.fmax.reduce(array, None)]).all():
        return array
    if (infinite := np.isinf(array)).any():
        note(f"{source}: {infinite.sum():,} infinite values are treated as missing")
        return np.where(infinite, np.nan, array)
    return array


def check_channels(count: int, source: str) -> None:
    check_limit(f"channels in {source}", count, MAX_CHANNELS, "arrays are (channels, time): transpose?")


def as_samples(values: ArrayLike, source: str) -> np.ndarray:
    if isinstance(values, np.ndarray) and values.ndim == 2:  # before every value is looked at
        check_channels(len(values), source)
    array = as_floats(values, source)
    if array.ndim not in (1, 2):
        raise InputError(f"{source} must have shape (channels, time) or (time,), got {array.shape}")
    return np.atleast_2d(array)


def _sorted_rows(times: np.ndarray, source: str) -> np.ndarray | slice:
    """The rows in time order, keeping the first of each repeated time."""
    if (times[1:] > times[:-1]).all():
        return slice(None)
    rows = np.unique(times, return_index=True)[1]
    if (repeats := len(times) - len(rows)) > max(3, len(times) / 10):
        raise InputError(f"{repeats:,} of the {len(times):,} times of {source} repeat; give each sample its own")
    if repeats:
        note(f"{source}: {repeats:,} samples repeat a time; the first of each is kept")
    return rows
