"""What a model expects of its input, and bringing new data to that."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from patchloom.data.grid import Signal, on_grid, same_rate
from patchloom.data.lengths import describe_rate
from patchloom.data.recording import Recording
from patchloom.data.units import conversion, split_unit
from patchloom.errors import InputError, listed
from patchloom.feedback import note


@dataclass(frozen=True)
class Schema:
    channels: list[str]
    named: bool
    rate: float | None
    read_options: dict[str, Any] = field(default_factory=dict)
    # Of the training samples, per channel:
    mean: list[float] = field(default_factory=list)
    spread: list[float] = field(default_factory=list)
    causal: bool = False  # resampling may not read ahead

    @classmethod
    def of(cls, recordings: Sequence[Recording]) -> "Schema":
        """The first recording's channels, at the lowest rate: above it, bandwidth alone would tell files apart."""
        first = recordings[0]
        rates = [recording.rate for recording in recordings if recording.rate]
        if rates and (
            unknown := [recording.source for recording in recordings if not recording.rate and len(recording) > 1]
        ):
            raise InputError(f"{listed(unknown, 3)} has no sampling rate, though other recordings do; give rate")
        if rates and (extra := {name for other in recordings for name in other.channels} - set(first.channels)):
            known = {_key(name) for name in first.channels}
            if ignored := sorted(name for name in extra if _key(name) not in known):
                note(f"{listed(ignored)} is not in {first.source}, and is left out everywhere")
        rate = float(np.median([rate for rate in rates if same_rate(rate, min(rates))])) if rates else None
        return cls(first.channels, first.named, rate, dict(first.read_options))

    def measured(self, samples: np.ndarray) -> "Schema":
        """With the statistics of (time, channels) training samples."""
        mean, spread = _moments(samples)
        if empty := [name for name, level in zip(self.channels, mean, strict=True) if np.isnan(level)]:
            note(f"{listed(empty)} holds no values in the training data")
        return replace(self, mean=np.nan_to_num(mean).tolist(), spread=np.nan_to_num(spread).tolist())

    @property
    def scale(self) -> np.ndarray:
        """The spread, made safe to divide by."""
        spread, level = np.array(self.spread), np.abs(self.mean)
        return np.where(spread > level * 1e-14, spread, np.where(level > 0, level, 1.0))

    def conform(self, recording: Recording, longest_gap: int) -> Signal:
        """A recording's channels in the model's order, units and rate."""
        recording = recording.with_rate(self.rate)
        names = self.match(recording)
        if names != recording.channels:
            recording = _select(recording, set(names))
        if self.rate is None and recording.rate and self.mean:
            note(f"the model was fitted with no sampling rate, so it cannot check {describe_rate(recording.rate)}")
        signal = on_grid(recording, self.rate or recording.rate, longest_gap, self.causal)
        values = signal.values
        if names != recording.channels:
            row = {name: index for index, name in enumerate(recording.channels)}
            values = values[[row[name] for name in names]]
        if names != self.channels:
            scale, offset = self.conversions(recording)
            values = values * scale[:, None] + offset[:, None]
        return signal if values is signal.values else replace(signal, values=values)

    def match(self, recording: Recording) -> list[str]:
        """The recording's name for each of the model's channels."""
        found = recording.channels
        if not (self.named and recording.named):
            self.check_count(len(found), recording.source)
            return found
        if found == self.channels:
            return found
        exact, alike = set(found), dict[str, list[str]]()
        for name in set(found) - set(self.channels):
            alike.setdefault(_key(name), []).append(name)
        matches = [[name] if name in exact else alike.pop(_key(name), []) for name in self.channels]
        if absent := [name for name, match in zip(self.channels, matches, strict=True) if len(match) != 1]:
            raise InputError(f"{recording.source} has no channel {listed(absent)}; it has {listed(found)}")
        return [match[0] for match in matches]

    def check_count(self, count: int, source: str) -> None:
        if count != len(self.channels):
            raise InputError(
                f"{source} has {count:,} channels, but the model takes {len(self.channels)} ({listed(self.channels)}). "
                "Arrays are (channels, time), and batches (cases, channels, time)"
            )

    def conversions(self, recording: Recording) -> tuple[np.ndarray, np.ndarray]:
        """For each channel, the scale and offset from the recording's unit to the model's."""
        factors = []
        for name, expected in zip(self.match(recording), self.channels, strict=True):
            given, wanted = split_unit(name)[1], split_unit(expected)[1]
            factor = conversion(given, wanted) if given and wanted else (1.0, 0.0)
            if factor is None:
                raise InputError(f"{recording.source} has {name}, but the model takes {expected}; convert or rename it")
            factors.append(factor)
        scale, offset = np.array(factors, np.float64).T
        return scale, offset

    def check_scale(self, samples: np.ndarray) -> None:
        """Name channels of (time, channels) samples that are empty, or grossly unlike the training data."""
        if np.isnan(samples[0]).any() and (empty := np.isnan(samples).all(0)).any():
            note(f"{listed(np.array(self.channels)[empty])} holds no values, and is masked")
        mean, spread = _moments(samples[:: 1 + len(samples) // 20_000])
        distance = np.hypot(mean - self.mean, spread) / self.scale
        for index in np.flatnonzero(distance > 6)[:5]:
            note(
                f"{self.channels[index]} is about {mean[index]:.3g} ± {spread[index]:.3g}, but was "
                f"{self.mean[index]:.3g} ± {self.spread[index]:.3g} in training: check its unit and axis"
            )


def _key(name: str) -> str:
    return re.sub(r"[\s_]+", " ", split_unit(name)[0]).casefold()


def _select(recording: Recording, names: set[str]) -> Recording:
    streams = []
    for stream in recording.streams:
        rows = [row for row, name in enumerate(stream.names) if name in names]
        if len(rows) == len(stream.names):
            streams.append(stream)
        elif rows or stream is recording.main:  # the main stream stays, as row numbers refer to it
            streams.append(replace(stream, names=tuple(stream.names[row] for row in rows), values=stream.values[rows]))
    return replace(recording, streams=tuple(streams))


def _moments(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard deviation of each column in float64; NaN for one with no values."""
    moments = []
    for column in samples.T:
        values = column[~np.isnan(column)].astype(np.float64, copy=False)
        moments.append((values.mean(), values.std()) if len(values) else (np.nan, np.nan))
    mean, spread = np.array(moments).T
    return mean, spread
