"""Putting a recording on one regular clock, as models need it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from patchloom.data.clock import Clock
from patchloom.data.lengths import describe_duration, describe_rate
from patchloom.data.recording import Recording, Track
from patchloom.data.resampling import Interpolator, Resampler, Samples
from patchloom.errors import check_memory
from patchloom.feedback import note
from patchloom.store.state import State, nested, part

# Clocks drift and timestamps are rounded: rates this close count as the same.
RATE_TOLERANCE = 0.005
_LEAST_STEP = 0.55  # sample periods: closer rows are of a faster source
GAP_STEPS = 1.6  # rows more than this many sample periods apart have a gap between them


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
            both = self.stamps(np.concatenate([start, end]))
            return {"start": both[: len(start)], "end": both[len(start) :]}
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
        if self.events is not None:  # other variables may begin before the main one
            first = np.where(start > 0, first, 0)
        last = np.where((end < len(main)) | (end == start), last, len(self))
        return np.minimum(first, len(self) - 1), np.minimum(last, len(self))

    @property
    def timeline(self) -> Timeline:
        return Timeline(self.recording.clock, self.rate, self.times)


def first_tick(clock: Clock, rate: float) -> float:
    """The second of the last round time before the clock's origin, for ticks at this rate."""
    origin = clock.origin
    return 0.0 if origin is None else -((origin - origin.normalize()).total_seconds() % (1 / rate))


def same_rate(first: float, second: float, doubt: float = 0.0) -> bool:
    return abs(first / second - 1) <= RATE_TOLERANCE + doubt


def _is_even(times: np.ndarray, rate: float) -> bool:
    steps = (times[1:] - times[:-1]) * rate
    return len(steps) > 0 and steps.min() > _LEAST_STEP and steps.max() <= GAP_STEPS


def is_irregular(times: np.ndarray | None, rate: float | None) -> bool:
    """Whether samples come too close together for each to stand for one tick."""
    if times is None or rate is None or len(times) < 2:
        return False
    return bool(np.mean(np.diff(times) * rate < 0.5) > 0.02)


class Gridder:
    """Puts samples at `source_rate` on an even clock at `rate`, with the same result however they are cut in pieces.

    `method` is how the rate is changed: by a "filter", by a "causal" one, or by a "hold" of the latest sample.
    A "state" is held for as long as no other comes.
    A gap is cut down to `longest_gap` samples, which no window can see across.
    """

    def __init__(
        self,
        source_rate: float,
        rate: float,
        longest_gap: int,
        method: str,
        irregular: bool = False,
        origin: float | None = None,
    ) -> None:
        self.source_rate, self.interpolator, self.resampler = source_rate, None, None
        self.thins, self.latest = method == "hold", -np.inf  # the time of the last sample, kept or not
        if method == "state":
            self.interpolator = Interpolator(rate, np.inf, origin)
        elif method == "hold" and (irregular or origin is not None or not same_rate(source_rate, rate)):
            self.interpolator = Interpolator(rate, (2.5 if irregular else GAP_STEPS) / source_rate, origin)
        elif irregular:  # the source rate is only rough, so the model's is used if it is near
            self.interpolator = Interpolator(rate if same_rate(source_rate, rate, 0.25) else source_rate)
        self.rate = source_rate if self.interpolator is None else self.interpolator.rate  # gaps are filled at this rate
        if not same_rate(self.rate, rate):
            self.resampler = Resampler(self.rate, rate, method == "causal")
        self.longest_gap = 1 + (longest_gap if self.resampler is None else int(np.ceil(longest_gap * self.rate / rate)))
        self.last: float | None = None  # the time of the last sample
        self.count, self.gaps = 0, np.empty(0)  # the samples so far, and the seconds of each gap in the last ones

    def push(self, values: np.ndarray, times: np.ndarray | None, last: bool = False) -> Samples:
        """The (..., time) values that these complete, with their seconds if they carry any."""
        first, self.count, self.gaps = self.count, self.count + values.shape[-1], self.gaps[:0]
        if self.interpolator is not None:
            seconds = np.arange(first, self.count) / self.source_rate if times is None else times
            values, ticks = self.interpolator.push(values, seconds, last)
            times = None if times is None else ticks
        elif self.thins and times is not None and len(times):
            values, times = self._thinned(values, times)
        if times is not None and len(times):
            values, times = self._with_gaps(values, times)
        if self.resampler is None or not (values.shape[-1] or (last and self.resampler.kept)):
            return values, times
        size = 3 * values.nbytes * self.resampler.up / self.resampler.down
        check_memory("resampling", size, "check the rate of the data")
        return self.resampler.push(values, times, last)

    def _thinned(self, values: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the source has turned faster, keep only the first sample of each period."""
        places = np.append(self.latest, times) * self.rate
        self.latest, kept = float(times[-1]), (np.diff(places) > _LEAST_STEP) | (np.diff(np.floor(places + 0.03)) > 0)
        return (values, times) if kept.all() else (values[..., kept], times[kept])

    def _with_gaps(self, values: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        intervals = np.diff(times, prepend=times[0] if self.last is None else self.last)
        before, self.last, self.gaps = self.last, float(times[-1]), intervals[intervals * self.rate > GAP_STEPS]
        if not len(self.gaps):
            return values, times
        # The previous sample is put in front, since a gap may follow it.
        values = np.concatenate([values[..., :1], values], -1)
        times = np.append(times[0] if before is None else before, times)
        # Intervals are rounded one by one, so that a drifting clock neither drops nor invents a sample.
        steps = intervals * self.rate
        skips = np.where(steps > GAP_STEPS, np.round(steps.clip(max=2**53)), 1).astype(np.int64)
        values, times = open_gaps(values, times, skips, self.rate, self.longest_gap)
        return values[..., 1:], times[1:]

    def state(self) -> State:
        state = {"grid": np.array([self.count, np.nan if self.last is None else self.last])}
        state["latest"] = np.array(self.latest)
        for name, stage in ("interpolator", self.interpolator), ("resampler", self.resampler):
            state |= {} if stage is None else nested(name, stage.state())
        return state

    def restore(self, state: State) -> None:
        self.count, self.last = int(state["grid"][0]), None if np.isnan(state["grid"][1]) else float(state["grid"][1])
        self.latest = float(state.get("latest", -np.inf))
        for name, stage in ("interpolator", self.interpolator), ("resampler", self.resampler):
            if stage is not None and (saved := part(name, state)):
                stage.restore(saved)


def on_grid(recording: Recording, rate: float | None, longest_gap: int, method: str = "filter") -> Signal:
    """All channels at `rate`, as a `Gridder` puts them."""
    tracks, main = recording.tracks, recording.main
    if rate is None or recording.rate is None:
        return Signal(_stack([track.values for track in tracks]), recording.rate, None, recording)
    if method != "state" and same_rate(recording.rate, rate) and not is_irregular(main.times, main.rate):
        rate = recording.rate
        if len(tracks) == 1 and (main.times is None or _is_even(main.times, rate)):
            return Signal(main.values, rate, main.times, recording)
    parts = [_regular(recording, track, rate, longest_gap, method) for track in tracks]
    if len(parts) == 1 or all(times is None for _, times in parts):
        return Signal(_stack([values for values, _ in parts]), rate, parts[0][1], recording)

    clocks = [np.arange(values.shape[1]) / rate if times is None else times for values, times in parts]
    origin = min(times[0] for times in clocks if len(times))
    placed = [np.round((times - origin) * rate).astype(np.int64) for times in clocks]
    ticks = np.unique(np.concatenate(placed))
    aligned = [np.full((len(values), len(ticks)), np.nan) for values, _ in parts]
    for target, (values, _), track_ticks in zip(aligned, parts, placed, strict=True):
        target[:, np.searchsorted(ticks, track_ticks)] = values
    values, times = open_gaps(np.concatenate(aligned), origin + ticks / rate, np.diff(ticks), rate, longest_gap)
    return Signal(values, rate, times, recording)


def _stack(blocks: list[np.ndarray]) -> np.ndarray:
    """Stack tracks that start together. The shorter ones are padded with NaN."""
    if len(blocks) == 1:
        return blocks[0]
    length = max(block.shape[1] for block in blocks)
    return np.concatenate([np.pad(b, ((0, 0), (0, length - b.shape[1])), constant_values=np.nan) for b in blocks])


def _regular(recording: Recording, track: Track, rate: float, longest_gap: int, method: str) -> Samples:
    values, times, source_rate, origin = track.values, track.times, track.rate or rate, None
    irregular, source = is_irregular(times, source_rate), recording.source
    if method == "hold" and track is not recording.main:  # its last reading stands until the recording ends
        origin = float(recording.main.seconds(np.array(0)))
        end = max(float(other.seconds(np.array(len(other) - 1))) for other in recording.tracks) + 0.5 / rate
        values = np.pad(values, ((0, 0), (0, 1)), constant_values=np.nan)
        times = np.append(track.seconds(np.arange(len(track))), end)
    if method == "state" and times is not None:  # the newest state stands until the tick after the last change
        origin, end = (
            first_tick(recording.clock, rate),
            max(float(other.seconds(np.array(-1))) for other in recording.tracks),
        )
        values, times = np.pad(values, ((0, 0), (0, 1)), "edge"), np.append(times, end + 0.96 / rate)
    grid = Gridder(source_rate, rate, longest_gap, method, irregular, origin)
    values, times = grid.push(values, times, last=True)
    if method == "state":
        return values, times
    if irregular:
        note(f"{source}: the clock is irregular, so its samples are brought to {describe_rate(rate)}")
    elif not same_rate(source_rate, rate):
        how = ", by taking the latest reading" if method == "hold" else ""
        note(f"{source}: resampled from {describe_rate(source_rate)} to {describe_rate(rate)}{how}")
    if len(grid.gaps):
        note(f"{source}: {len(grid.gaps):,} gaps in time (the longest {describe_duration(grid.gaps.max())}) are masked")
    return values, times if track.times is not None or recording.main.times is not None else None


def open_gaps(
    values: np.ndarray, times: np.ndarray, skips: np.ndarray, rate: float, longest_gap: int
) -> tuple[np.ndarray, np.ndarray]:
    if (skips == 1).all():
        return values, times
    columns = np.concatenate([[0], np.minimum(skips, longest_gap + 1).cumsum()])
    check_memory("masking the gaps", 8.0 * (values[..., 0].size + 3) * columns[-1], "split the recording at its gaps")
    opened = np.full((*values.shape[:-1], columns[-1] + 1), np.nan, values.dtype)
    opened[..., columns] = values
    everywhere = np.arange(columns[-1] + 1)
    before = np.searchsorted(columns, everywhere, side="right") - 1
    return opened, times[before] + (everywhere - columns[before]) / rate
