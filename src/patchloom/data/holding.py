"""Slow and irregular channels beside a fast clock. Each reading is held, unchanged, until the next or until it expires.

Windows, splits and live streams then need only one clock, and a tokenizer recovers the readings by thinning.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from patchloom.data.recording import Recording, Track

_SLOW = 1.5  # a channel is slow if its period is at least this many periods of the fast clock
_OVERDUE = 1.6  # a regular channel's reading expires after this many of its periods
_EARLY = 0.25  # a reading up to this share of a period after a tick still counts for that tick
_PATIENCE = 1.0  # seconds for which live ticks wait for a reading that is due


class Cadence(NamedTuple):
    channel: int
    period: float  # seconds; with no rate, rows
    expiry: float


def readings(track: Track, name: str) -> tuple[np.ndarray, np.ndarray]:
    """A channel's times and values, where it has one."""
    values = track.values[track.names.index(name)]
    rows = np.flatnonzero(~np.isnan(values))
    return track.seconds(rows), values[rows]


def cadences(recordings: Sequence[Recording], channels: list[str], rate: float | None) -> list[Cadence]:
    """The cadence of each channel slower than `rate`, be it in a separate track or a column with regular blanks."""
    found = []
    for index, name in enumerate(channels):
        homes = [(track, track is part.main) for part in recordings[:8] for track in part.tracks if name in track.names]
        if all(main and not np.isnan(track.values[track.names.index(name), :1000]).any() for track, main in homes):
            continue
        intervals = np.concatenate([np.diff(readings(track, name)[0][:100_000]) for track, _ in homes])
        if not len(intervals) or (period := float(np.median(intervals))) * (rate or 1) < _SLOW:
            continue
        regular = np.mean(np.abs(intervals / period - 1) < 0.1) > 0.8
        if regular or not any(main for _, main in homes):
            expiry = max(_OVERDUE * period, 0 if regular else float(np.quantile(intervals, 0.99)))
            found.append(Cadence(index, period, expiry))
    return found if len(found) < len(channels) else []


def held(times: np.ndarray, values: np.ndarray, ticks: np.ndarray, expiry: float, rate: float | None) -> np.ndarray:
    """The latest reading at each tick; NaN before the first, and once one has expired."""
    latest = np.searchsorted(times, ticks + _EARLY / (rate or 1), "right")
    fresh = ticks - np.append(-np.inf, times)[latest] < expiry
    return np.where(fresh, np.append(np.nan, values)[latest], np.nan)


class Holder:
    """`held` for a live source, whose slow readings come apart from the ticks."""

    def __init__(self, slow: Sequence[Cadence], streams: int, channels: int) -> None:
        self.slow, self.rows = slow, [cadence.channel for cadence in slow]
        self.kept = {f"{stream}/{row}": np.empty((2, 0)) for stream in range(streams) for row in self.rows}
        self.kept |= {"values": np.empty((streams, channels, 0)), "ticks": np.empty(0)}

    def note(self, values: np.ndarray, times: np.ndarray) -> None:
        """Keep the slow readings in (streams, channels, time) values."""
        for stream, samples in enumerate(values):
            for row in self.rows:
                present = ~np.isnan(samples[row])
                both = np.concatenate([self.kept[f"{stream}/{row}"], [times[present], samples[row, present]]], 1)
                self.kept[f"{stream}/{row}"] = both[:, np.unique(both[0], return_index=True)[1]]

    def are_slow_alone(self, values: np.ndarray) -> np.ndarray:
        """The instants of (channels, time) values that hold slow readings and nothing else."""
        empty = np.isnan(values)
        return np.delete(empty, self.rows, 0).all(0) & ~empty[self.rows].all(0)

    def fill(
        self, values: np.ndarray, ticks: np.ndarray, rate: float | None, wait: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ticks with their slow channels filled in. `wait` keeps back those that a due reading may change."""
        values, ticks = np.concatenate([self.kept["values"], values], -1), np.concatenate([self.kept["ticks"], ticks])
        ready = len(ticks)
        if wait and ready:
            due = min(
                self.kept[f"0/{row}"][0].max(initial=-np.inf) + 0.9 * period * (expiry <= _OVERDUE * period)
                for row, period, expiry in self.slow
            )
            ready = int(np.searchsorted(ticks, max(due - _EARLY / (rate or 1), ticks[-1] - _PATIENCE)))
        self.kept |= {"values": values[..., ready:].copy(), "ticks": ticks[ready:]}
        values, ticks = values[..., :ready], ticks[:ready]
        for stream, samples in enumerate(values if ready else ()):
            for row, _, expiry in self.slow:
                pending = self.kept[f"{stream}/{row}"]
                samples[row] = held(pending[0], pending[1], ticks, expiry, rate)
                self.kept[f"{stream}/{row}"] = pending[:, max(0, np.searchsorted(pending[0], ticks[-1]) - 1) :]
        return values, ticks

    def state(self) -> dict[str, np.ndarray]:
        return self.kept

    def restore(self, state: dict[str, np.ndarray]) -> None:
        self.kept = dict(state)
