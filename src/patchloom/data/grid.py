"""Putting a recording on one regular clock, as models need it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from patchloom.data.clock import Clock
from patchloom.data.lengths import describe_duration, describe_rate
from patchloom.data.recording import Recording, Stream
from patchloom.data.resampling import Resampler
from patchloom.errors import check_memory
from patchloom.feedback import note

# Clocks drift and timestamps are rounded: rates this close count as the same.
RATE_TOLERANCE = 0.005
GAP_STEPS = 1.6  # rows further apart than this many steps have a gap between them


class Timeline(NamedTuple):
    """When the columns of evenly spaced samples were taken."""

    clock: Clock
    rate: float | None
    times: np.ndarray | None = None  # seconds; None for (first + column) / rate
    first: int = 0

    def stamps(self, columns: np.ndarray, later: np.ndarray | int = 0) -> Any:
        """The user's timestamps `later` samples after columns; sample numbers where there is no rate."""
        if self.rate is None:
            return columns + (self.first + later)
        if self.times is None:
            return self.clock.stamps((columns + (self.first + later)) / self.rate)
        nearest = columns.clip(0, len(self.times) - 1)
        return self.clock.stamps(self.times[nearest] + (columns + later - nearest) / self.rate)

    def bounds(self, values: np.ndarray, start: np.ndarray, end: np.ndarray) -> dict[str, Any]:
        """The `start` and `end` of spans of the (channels, time) `values`."""
        if self.times is None:
            return {"start": self.stamps(start), "end": self.stamps(end)}
        # A long gap is stored cut down, so a start inside one is counted back from the samples after it.
        low, high = start.min(), end.max()
        filled = np.append(low + np.flatnonzero(~np.isnan(values[:, low:high]).all(0)), high)
        anchor = np.minimum(filled[np.searchsorted(filled, start)], end - 1)
        return {"start": self.stamps(anchor, start - anchor), "end": self.stamps(end - 1, 1)}


@dataclass(frozen=True, eq=False)
class Signal:
    """Evenly spaced samples, with NaN in the gaps."""

    values: np.ndarray  # (channels, time)
    rate: float | None
    times: np.ndarray | None  # seconds; None for column / rate
    recording: Recording
    events: np.ndarray | None = None  # where the columns are bins: each event's place among them, source and features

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
        if self.events is not None:  # other variables may begin before the main one, or end after it
            first, last = np.where(start > 0, first, 0), np.where(end < len(main), last, len(self))
        return np.minimum(first, len(self) - 1), np.minimum(last, len(self))

    @property
    def timeline(self) -> Timeline:
        return Timeline(self.recording.clock, self.rate, self.times)


def same_rate(first: float, second: float, doubt: float = 0.0) -> bool:
    return abs(first / second - 1) <= RATE_TOLERANCE + doubt


def skips_of(steps: np.ndarray) -> np.ndarray:
    """Steps between rows, in samples, each rounded alone: a drifting clock neither drops nor invents a sample."""
    return np.where(steps > GAP_STEPS, np.round(steps.clip(max=2**53)), 1).astype(np.int64)


def own_gap(longest_gap: int, own: float, rate: float) -> int:
    """The samples at the rate `own` that make `longest_gap` at `rate`."""
    return (longest_gap if same_rate(own, rate) else int(np.ceil(longest_gap * own / rate))) + 1


def on_grid(recording: Recording, rate: float | None, longest_gap: int, causal: bool = False) -> Signal:
    """All channels at `rate`. A gap is cut down to `longest_gap` samples, which no window can see across."""
    streams = recording.streams
    if rate is None or recording.rate is None:
        return Signal(_stack([stream.values for stream in streams]), recording.rate, None, recording)
    if same_rate(recording.rate, rate):
        rate = recording.rate
    for other in sorted({stream.rate for stream in streams if stream.rate and not same_rate(stream.rate, rate)}):
        note(f"{recording.source}: resampled from {describe_rate(other)} to {describe_rate(rate)}")
    parts = [_regular(stream, rate, longest_gap, causal, recording.source) for stream in streams]
    if len(parts) == 1 or all(times is None for _, times in parts):
        return Signal(_stack([values for values, _ in parts]), rate, parts[0][1], recording)

    clocks = [np.arange(values.shape[1]) / rate if times is None else times for values, times in parts]
    origin = min(times[0] for times in clocks)
    placed = [np.round((times - origin) * rate).astype(np.int64) for times in clocks]
    ticks = np.unique(np.concatenate(placed))
    aligned = [np.full((len(values), len(ticks)), np.nan) for values, _ in parts]
    for target, (values, _), own in zip(aligned, parts, placed, strict=True):
        target[:, np.searchsorted(ticks, own)] = values
    values, times = open_gaps(np.concatenate(aligned), origin + ticks / rate, np.diff(ticks), rate, longest_gap)
    return Signal(values, rate, times, recording)


def _stack(blocks: list[np.ndarray]) -> np.ndarray:
    """Streams that start together; the shorter ones end in NaN."""
    if len(blocks) == 1:
        return blocks[0]
    length = max(block.shape[1] for block in blocks)
    return np.concatenate([np.pad(b, ((0, 0), (0, length - b.shape[1])), constant_values=np.nan) for b in blocks])


def _regular(
    stream: Stream, rate: float, longest_gap: int, causal: bool, source: str
) -> tuple[np.ndarray, np.ndarray | None]:
    values, times, own = stream.values, stream.times, stream.rate or rate
    if times is not None and len(times) > 1:
        steps = np.diff(times) * own
        if (gaps := steps > GAP_STEPS).any():
            longest = describe_duration(steps.max() / own)
            note(f"{source}: {gaps.sum():,} gaps in time (the longest {longest}) are masked")
        if np.mean(steps < 0.5) > 0.02:
            note(f"{source}: the clock is irregular; samples are interpolated to {describe_rate(own)}")
            values, times = _interpolate(values, times, own)
            steps = np.diff(times) * own
        values, times = open_gaps(values, times, skips_of(steps), own, own_gap(longest_gap, own, rate))
    if same_rate(own, rate):
        return values, times
    check_memory(f"resampling {source}", 3 * values.nbytes * rate / own, "check the rate of the data")
    return Resampler(own, rate, causal).push(values, times, last=True)


def _interpolate(values: np.ndarray, times: np.ndarray, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Values at the ticks that lie within two steps of a sample; ticks further away are gaps."""
    near = np.round((times - times[0]) * rate)[:, None] + np.arange(-2, 3)
    wanted = times[0] + np.unique(near.clip(0, near[-1, 2])) / rate
    return np.stack([np.interp(wanted, times, channel) for channel in values]), wanted


def open_gaps(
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
