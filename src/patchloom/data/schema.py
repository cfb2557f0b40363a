"""What a model expects of its input, and bringing new data to that."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from patchloom.data.grid import Signal, on_grid, same_rate
from patchloom.data.holding import Cadence, cadences, held, readings
from patchloom.data.lengths import describe_rate
from patchloom.data.opening import Opening
from patchloom.data.recording import Recording
from patchloom.data.units import name_key, required_conversion
from patchloom.data.watch import longest_pauses
from patchloom.errors import InputError, listed
from patchloom.feedback import note

_MOST_NOTES = 5


@dataclass(frozen=True)
class Schema:
    channels: list[str]
    named: bool
    rate: float | None
    read_options: dict[str, Any] = field(default_factory=dict)
    # For each channel, over the training samples:
    mean: list[float] = field(default_factory=list)
    std: list[float] = field(default_factory=list)
    causal: bool = False  # resampling may not read ahead
    units: list[str | None] = field(default_factory=list)
    slow: list[Cadence] = field(default_factory=list)  # the channels that keep their own rates
    holds: bool = False  # resampling takes the latest reading, with no delay and nothing from later
    on_change: bool = False  # rows come only when a value changes
    opening: Opening | None = None  # the hours in which there are rows
    # In training, each channel's longest run of samples with no value, and with no change:
    longest_missing: list[int | None] = field(default_factory=list)
    longest_flat: list[int | None] = field(default_factory=list)

    @classmethod
    def of(cls, recordings: Sequence[Recording], native: bool = False, lowest: bool = False) -> "Schema":
        """The channels that most recordings have, at their `common_rate`.

        With `native`, slower channels keep their own rates.
        """
        first = commonest_channels(recordings)
        if first.main.events:
            raise InputError(
                f"{first.source} holds events, which only a classifier or a regressor takes, as bins or events"
            )
        rate = common_rate(recordings, lowest)
        unknown = [recording.source for recording in recordings if not recording.rate and len(recording) > 1]
        if rate and unknown:
            raise InputError(f"{listed(unknown, 3)} has no sampling rate, though other recordings do; give rate")
        slow = cadences(recordings, first.channels, rate) if native else []
        units = list(first.units.values())
        opening = first.clock.calendar if isinstance(first.clock.calendar, Opening) else None
        habits: dict[str, Any] = {"on_change": first.on_change, "opening": opening}
        return cls(first.channels, first.named, rate, dict(first.read_options), units=units, slow=slow, **habits)

    def name_odd_ones(self, recordings: Sequence[Recording]) -> None:
        """Note the training recordings that have more channels than the model, or a lower rate."""
        known = set(map(name_key, self.channels))
        named = [recording for recording in recordings if recording.named]
        extra = {name: each.source for each in named for name in each.channels if name_key(name) not in known}
        if extra and self.named:
            note(f"{listed(extra)} is left out, since only some files have it, such as {next(iter(extra.values()))}")
        slow = [each.source for each in recordings if (each.rate or np.inf) < 0.9 * (self.rate or 0)]
        if self.rate and slow:
            note(f"{listed(slow, 5)} is slower than most files, and is brought up to {describe_rate(self.rate)}")

    @property
    def method(self) -> str:
        """How a `Gridder` meets another rate."""
        return "state" if self.on_change else "hold" if self.holds else "causal" if self.causal else "filter"

    def of_readings(self, totals: Sequence[int]) -> "Schema":
        """For values as they are read, where the statistics of these running `totals` are of their increments."""
        mean = [np.nan if place in totals else each for place, each in enumerate(self.mean)]
        return replace(self, mean=mean) if totals else self

    def part(self, places: Sequence[int]) -> "Schema":
        """The schema of some channels, with enough to match and convert them."""
        channels, units = [self.channels[place] for place in places], [self.units[place] for place in places]
        return Schema(channels, self.named, self.rate, units=units)

    def thinning(self, patch: int, stride: int) -> list[int]:
        """For each channel, the longest step that loses no reading, divides both lengths and leaves two samples."""
        steps, common = [1] * len(self.channels), math.gcd(patch, stride)
        for channel, period, _ in self.slow:
            longest = max(1, min(int(period * (self.rate or 1) + 0.01), patch // 2))
            steps[channel] = next(step for step in range(longest, 0, -1) if common % step == 0)
        return steps

    def measured(self, samples: np.ndarray, only_moments: bool = False) -> "Schema":
        """With the statistics of (time, channels) training samples."""
        mean, std = _moments(samples)
        schema = replace(self, mean=np.nan_to_num(mean).tolist(), std=np.nan_to_num(std).tolist())
        if only_moments:
            return schema
        empty = [name for name, level in zip(self.channels, mean, strict=True) if np.isnan(level)]
        if len(empty) == len(self.channels):
            raise InputError("the training data holds no values")
        if empty:
            note(f"{listed(empty)} holds no values in the training data")
        missing, flat = longest_pauses(samples)
        return replace(schema, longest_missing=missing, longest_flat=flat)

    @property
    def scale(self) -> np.ndarray:
        """The standard deviation, made safe to divide by."""
        return safe_scale(np.array(self.mean), np.array(self.std))

    def conform(self, recording: Recording, longest_gap: int) -> Signal:
        """A recording's channels in the model's order, units and rate."""
        recording = recording.with_rate(self.rate)
        names = self.match(recording)
        fast = recording
        if self.slow or names != recording.channels:
            slow = {names[cadence.channel] for cadence in self.slow}
            fast = recording.without(set(recording.channels) - set(names) | slow)
        if self.rate is None and recording.rate and self.mean:
            note(f"the model was fitted with no sampling rate, so it cannot check {describe_rate(recording.rate)}")
        signal = on_grid(fast, self.rate or recording.rate, longest_gap, self.method)
        values = signal.values
        if names != fast.channels:
            rows = dict(zip(fast.channels, values, strict=True))
            for channel, _, expiry in self.slow:
                ticks = np.arange(len(signal)) / (signal.rate or 1) if signal.times is None else signal.times
                track = next(track for track in recording.tracks if names[channel] in track.names)
                rows[names[channel]] = held(*readings(track, names[channel]), ticks, expiry, signal.rate)
            values = np.stack([rows[name] for name in names])
        if names != self.channels or recording.stated_units:
            scale, offset = self.conversions(recording)
            values = values * scale[:, None] + offset[:, None] if (scale != 1).any() or offset.any() else values
        unchanged = values is signal.values and fast is recording
        return signal if unchanged else replace(signal, values=values, recording=recording)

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
            alike.setdefault(name_key(name), []).append(name)
        matches = [[name] if name in exact else alike.pop(name_key(name), []) for name in self.channels]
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
        units, named = recording.units, zip(self.match(recording), self.units, strict=True)
        factors = [required_conversion(f"{name} of {recording.source}", units[name], wanted) for name, wanted in named]
        scale, offset = np.array(factors, np.float64).T
        return scale, offset

    def check_scale(self, samples: np.ndarray, only_units: bool = False) -> None:
        """Name channels of (time, channels) samples that are empty, or grossly unlike the training data.

        With `only_units`, as for a detector, name only those that differ from it by a constant factor.
        """
        if np.isnan(samples[0]).any() and (empty := np.isnan(samples).all(0)).any():
            note(f"{listed(np.array(self.channels)[empty])} holds no values, and is masked")
        notes = []
        mean, std = _moments(samples[:: 1 + len(samples) // 20_000])
        for index, name in enumerate(self.channels):
            now, then = np.array([mean[index], std[index]]), np.array([self.mean[index], self.std[index]])
            factor = np.hypot(*now) / (np.hypot(*then) or np.nan)
            # Another unit scales the level and its variation alike. So does a fault, in a signal with no level.
            has_level = abs(then[0]) > 2 * then[1]
            scaled = not 1 / 6 < factor < 6 and has_level and 0.5 < now[1] / (factor * then[1] or np.nan) < 2
            if scaled:
                advice = "check its unit"
            elif not only_units and np.hypot(now[0] - then[0], now[1]) > 6 * self.scale[index]:
                advice = "its unit or axis may differ, or the model has seen nothing like it"
            else:
                continue
            found, usual = f"{now[0]:.3g} ± {now[1]:.3g}", f"{then[0]:.3g} ± {then[1]:.3g}"
            notes.append(f"{name} is about {found}, but was {usual} in training: {advice}")
        for message in notes[:_MOST_NOTES]:
            note(message)
        if len(notes) > _MOST_NOTES:
            note(f"{len(notes) - _MOST_NOTES:,} more channels are unlike the training data")


def safe_scale(mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    level = np.abs(mean)
    return np.where(std > level * 1e-14, std, np.where(level > 0, level, 1.0))


def commonest_channels(recordings: Sequence[Recording]) -> Recording:
    """The first of the recordings whose channels are the commonest."""
    sets = [frozenset(map(name_key, recording.channels)) for recording in recordings[:5000]]
    return recordings[sets.index(Counter(sets).most_common(1)[0][0])]


def common_rate(recordings: Sequence[Recording], lowest: bool = False) -> float | None:
    """The lowest rate, above which bandwidth alone would tell files apart. A few slower count only if `lowest`."""
    rates = sorted(recording.rate for recording in recordings if recording.rate)
    if not rates:
        return None
    least = rates[0 if lowest else len(rates) // 4]
    return float(np.median([rate for rate in rates if same_rate(rate, least)]))


def _moments(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and standard deviation of each column in float64; NaN for one with no values."""
    moments = []
    for column in samples.T:
        values = column[~np.isnan(column)].astype(np.float64, copy=False)
        moments.append((values.mean(), values.std()) if len(values) else (np.nan, np.nan))
    mean, std = np.array(moments).T
    return mean, std
