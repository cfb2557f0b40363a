"""Putting a recording on one regular clock, as models need it."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pandas as pd

from patchloom.data.lengths import describe_duration, describe_rate
from patchloom.data.recording import Recording, Stream
from patchloom.errors import check_memory
from patchloom.feedback import note

# Clocks drift and timestamps are rounded: rates this close count as the same.
RATE_TOLERANCE = 0.005


@dataclass(frozen=True, eq=False)
class Signal:
    """Evenly spaced samples, with NaN in the gaps."""

    values: np.ndarray  # (channels, time)
    rate: float | None
    times: np.ndarray | None  # seconds; None for column / rate
    recording: Recording

    def __len__(self) -> int:
        return self.values.shape[1]

    def columns(self, start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where spans of the recording's rows lie here. Ends are excluded."""
        main, rate = self.recording.main, self.rate or 1.0
        bounds = main.seconds(start), main.seconds(np.maximum(start, end - 1)) + (end > start) / (main.rate or 1.0)
        if self.times is None:
            first, last = (np.round(seconds * rate).astype(np.int64) for seconds in bounds)
        else:
            first, last = (np.searchsorted(self.times, seconds - 0.5 / rate) for seconds in bounds)
        return np.minimum(first, len(self) - 1), np.minimum(last, len(self))

    def stamps(self, columns: np.ndarray, later: np.ndarray | int = 0) -> pd.Index:
        """The user's timestamps `later` samples after columns; sample numbers where there is no rate."""
        if self.rate is None:
            return pd.Index(columns + later)
        if self.times is None:
            return self.recording.clock.stamps((columns + later) / self.rate)
        nearest = columns.clip(0, len(self) - 1)
        return self.recording.clock.stamps(self.times[nearest] + (columns + later - nearest) / self.rate)


def same_rate(first: float, second: float) -> bool:
    return abs(first / second - 1) <= RATE_TOLERANCE


def on_grid(recording: Recording, rate: float | None, longest_gap: int) -> Signal:
    """All channels at `rate`. A gap is cut down to `longest_gap` samples, which no window can see across."""
    streams = recording.streams
    if rate is None or recording.rate is None:
        return Signal(_stack([stream.values for stream in streams]), recording.rate, None, recording)
    if same_rate(recording.rate, rate):
        rate = recording.rate
    for other in sorted({stream.rate for stream in streams if stream.rate and not same_rate(stream.rate, rate)}):
        note(f"{recording.source}: resampled from {describe_rate(other)} to {describe_rate(rate)}")
    parts = [_regular(stream, rate, longest_gap, recording.source) for stream in streams]
    if len(parts) == 1 or all(times is None for _, times in parts):
        return Signal(_stack([values for values, _ in parts]), rate, parts[0][1], recording)

    clocks = [np.arange(values.shape[1]) / rate if times is None else times for values, times in parts]
    origin = min(times[0] for times in clocks)
    placed = [np.round((times - origin) * rate).astype(np.int64) for times in clocks]
    ticks = np.unique(np.concatenate(placed))
    aligned = [np.full((len(values), len(ticks)), np.nan) for values, _ in parts]
    for target, (values, _), own in zip(aligned, parts, placed, strict=True):
        target[:, np.searchsorted(ticks, own)] = values
    values, times = _open_gaps(np.concatenate(aligned), origin + ticks / rate, np.diff(ticks), rate, longest_gap)
    return Signal(values, rate, times, recording)


def _stack(blocks: list[np.ndarray]) -> np.ndarray:
    """Streams that start together; the shorter ones end in NaN."""
    if len(blocks) == 1:
        return blocks[0]
    length = max(block.shape[1] for block in blocks)
    return np.concatenate([np.pad(b, ((0, 0), (0, length - b.shape[1])), constant_values=np.nan) for b in blocks])


def _regular(stream: Stream, rate: float, longest_gap: int, source: str) -> tuple[np.ndarray, np.ndarray | None]:
    values, times, own = stream.values, stream.times, stream.rate or rate
    if times is not None and len(times) > 1:
        steps = np.diff(times) * own
        if (gaps := steps > 1.6).any():
            longest = describe_duration(steps.max() / own)
            note(f"{source}: {gaps.sum():,} gaps in time (the longest {longest}) are masked")
        if np.mean(steps < 0.5) > 0.02:
            note(f"{source}: the clock is irregular; samples are interpolated to {describe_rate(own)}")
            values, times = _interpolate(values, times, own)
            steps = np.diff(times) * own
        # Steps are rounded one by one, so that a drifting clock neither drops nor invents a sample.
        skips = np.where(steps > 1.6, np.round(steps), 1).astype(np.int64)
        values, times = _open_gaps(values, times, skips, own, int(np.ceil(longest_gap * own / rate)) + 1)
    if same_rate(own, rate):
        return values, times
    check_memory(f"resampling {source}", 3 * values.nbytes * rate / own, "check the rate of the data")
    resampled = resample(values, own, rate)
    if times is None:
        return resampled, None
    position = np.arange(resampled.shape[1]) * own / rate
    before = position.astype(np.int64).clip(max=len(times) - 1)
    return resampled, times[before] + (position - before) / own


def _interpolate(values: np.ndarray, times: np.ndarray, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Values at the ticks that lie within two steps of a sample; ticks further away are gaps."""
    near = np.round((times - times[0]) * rate)[:, None] + np.arange(-2, 3)
    wanted = times[0] + np.unique(near.clip(0, near[-1, 2])) / rate
    return np.stack([np.interp(wanted, times, channel) for channel in values]), wanted


def _open_gaps(
    values: np.ndarray, times: np.ndarray, steps: np.ndarray, rate: float, longest_gap: int
) -> tuple[np.ndarray, np.ndarray]:
    if (steps == 1).all():
        return values, times
    columns = np.concatenate([[0], np.minimum(steps, longest_gap + 1).cumsum()])
    check_memory("masking the gaps", 8.0 * (len(values) + 3) * columns[-1], "split the recording at its gaps")
    opened = np.full((len(values), columns[-1] + 1), np.nan, values.dtype)
    opened[:, columns] = values
    everywhere = np.arange(columns[-1] + 1)
    before = np.searchsorted(columns, everywhere, side="right") - 1
    return opened, times[before] + (everywhere - columns[before]) / rate


def resample(values: np.ndarray, rate: float, wanted: float) -> np.ndarray:
    """Resample the last axis with an anti-alias filter. What was missing stays missing."""
    from scipy.signal import resample_poly

    ratio = Fraction(min(rate, wanted) / max(rate, wanted)).limit_denominator(
        max(1000, int(4 * max(rate / wanted, wanted / rate)))
    )
    up, down = (ratio.numerator, ratio.denominator) if wanted < rate else (ratio.denominator, ratio.numerator)
    rows, missing = values.astype(np.float64), np.isnan(values)
    columns = np.arange(rows.shape[-1])
    for row, absent in zip(rows, missing, strict=True):
        if absent.any() and not absent.all():  # bridged for the filter only
            row[absent] = np.interp(columns[absent], columns[~absent], row[~absent])
    level = rows.mean(-1, keepdims=True)  # the filter's ripple would otherwise be a share of the level
    resampled = resample_poly(rows - level, up, down, axis=-1, padtype="edge") + level
    nearest = np.round(np.arange(resampled.shape[-1]) * down / up).astype(np.int64).clip(max=columns[-1])
    return np.where(missing[:, nearest], np.nan, resampled)
