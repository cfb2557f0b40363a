"""The lengths that a detector works with, and the scaling of its input by the normal data."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timezone
from typing import Self
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from msgspec import structs

from patchloom.data.grid import Signal, Timeline
from patchloom.data.lengths import describe_duration, describe_length
from patchloom.data.opening import seconds_since_monday
from patchloom.data.recording import Recording
from patchloom.data.schema import Schema
from patchloom.data.watch import SensorWatch
from patchloom.data.windows import Corpus
from patchloom.detection.members.base import Steps, recent
from patchloom.detection.members.snapshots import LEAST_BURSTS
from patchloom.detection.traits import WARM_UP
from patchloom.errors import InputError, listed
from patchloom.features.readings import increments, is_total, without_glitches
from patchloom.feedback import note
from patchloom.models.layout import Architecture, Layout
from patchloom.models.options import SensorOptions
from patchloom.runtime.bursts import whole_bursts
from patchloom.runtime.memory import Memory

HELD_OUT = 0.25  # of each normal recording, at its end, to set the threshold
_LEAST_STEPS = 48
_BAND = 32  # tokens
_WILDEST = 1e6  # standard deviations


class DetectorLayout(Layout, frozen=True, kw_only=True):
    short_term_std: list[float]  # of each channel; the network's input is divided by it
    totals: list[int] = []  # noqa: RUF012  the channels that are watched by their increments
    snapshots: bool = False  # each step is one burst
    interval: float | None = None  # the seconds from one burst to the next, if known
    zone: str | None = None  # of the normal data's dates: its hours of the day are those of this zone

    @classmethod
    def of_snapshots(cls, schema: Schema, length: int, interval: float | None) -> Self:
        sizes = Architecture(length, length, 32, 0, 2, "linear", False, 1)
        return cls(schema=schema, architecture=sizes, short_term_std=[], snapshots=True, interval=interval)

    @classmethod
    def choose(cls, options: SensorOptions, schema: Schema, recordings: Sequence[Recording], rpm: float | None) -> Self:
        rate = schema.rate
        lengths = [len(each) * (rate / each.rate if rate and each.rate else 1) for each in recordings]
        total, longest = round(sum(lengths)), round(max(lengths))
        # With nothing known of the machine, a patch balances the samples in a token against the tokens in a second.
        patch = 2 * rate**0.5 if rate else min(total**0.5 / 8, 256)
        patch = round(15 * rate / rpm) if rpm and rate else 2 ** round(np.log2(max(patch, 1)))
        patch = max(2, min(patch, total // 128, longest // 32))
        sizes = options.architecture(("recording", longest), patch, "tiny", "linear", rate, rpm)
        if sizes.patch < 2:
            raise InputError("a patch needs at least 2 samples to have a shape")
        band = options.band(_BAND, int(longest * (1 - HELD_OUT)), sizes.stride, rate, rpm)
        return cls(schema=schema, architecture=replace(sizes, band=band), short_term_std=[])

    @property
    def span(self) -> int:
        return self.history

    @property
    def longest_gap(self) -> int:
        """It is longer than every layer's band, the running statistics and the longest mean."""
        sizes = self.architecture
        return 0 if self.snapshots else (max(sizes.band or 0, 64) + 16) * sizes.stride + sizes.patch

    @property
    def step_seconds(self) -> float | None:
        """The time that passes from one step to the next."""
        rate = self.schema.rate
        return self.interval if self.snapshots else self.architecture.stride / rate if rate else None

    @property
    def level_schema(self) -> Schema:
        return self.schema.of_readings(self.totals)

    def describe(self) -> str:
        if not self.snapshots:
            return self.describe_lengths()
        every = f", one every {describe_duration(self.interval)}" if self.interval else ""
        return f"snapshots of {describe_length(self.architecture.stride, self.schema.rate)}{every}"

    def watch(self) -> SensorWatch:
        least = self.architecture.stride // 2
        return (
            SensorWatch(self.schema.longest_missing, self.schema.longest_flat, least)
            if self.snapshots
            else super().watch()
        )

    def readings(self, samples: np.ndarray, memory: Memory) -> np.ndarray:
        """(streams, channels, time) samples, with increments for the running totals."""
        if self.totals:
            samples = samples.astype(np.float64)
            samples[:, self.totals] = increments(recent("totals", samples[:, self.totals], 1, memory))[..., 1:]
        return samples

    def wall_seconds(self, timeline: Timeline, ends: np.ndarray) -> np.ndarray | None:
        """For the middle of the steps that end at these columns; None where there are no dates."""
        if timeline.clock.origin is None or timeline.rate is None:
            return None
        stamps = pd.DatetimeIndex(timeline.stamps(ends - 1))
        stamps = stamps.tz_convert(self.zone) if stamps.tz and self.zone else stamps
        return seconds_since_monday(stamps) - (self.architecture.stride - 1) / (2 * timeline.rate)

    def steps_in(self, corpus: Corpus) -> list[Steps]:
        """Of each signal that has a whole one."""
        stride, scaled, parts = self.architecture.stride, self.scaling(), []
        for signal, first in zip(corpus.signals, corpus.offsets, strict=False):
            if count := len(signal) // stride:
                wall = self.wall_seconds(signal.timeline, stride * np.arange(1, count + 1))
                parts.append(Steps(scaled(corpus.samples[first : first + count * stride].T[None]), stride, wall))
        return parts

    @property
    def batch(self) -> int:
        """The steps to compute at once."""
        return max(1, min(2**19 // self.architecture.patch, 2**13) // len(self.schema.channels))

    def check_scale(self, samples: np.ndarray) -> None:
        """New normal running may differ in any way from the old, and other data is checked by the predictor."""

    def measured(self, recordings: Sequence[Recording]) -> tuple[Self, Corpus]:
        """The layout with the statistics of this normal running, and its samples as they are watched, less glitches."""
        layout, corpus, stride = self, self.corpus(recordings), self.architecture.stride
        if self.snapshots:
            corpus = Corpus([_in_bursts(signal, stride) for signal in corpus.signals])
        filled, least = int((~np.isnan(corpus.samples).all(1)).sum()), _LEAST_STEPS * stride
        if self.snapshots and len(corpus.samples) < LEAST_BURSTS * stride:
            raise InputError(
                f"the normal data has {len(corpus.samples) // stride} snapshots, but {LEAST_BURSTS} are needed"
            )
        if not self.snapshots and (filled < least or np.diff(corpus.offsets).max() < 2 * WARM_UP * stride):
            raise InputError(
                f"the normal data has {describe_length(filled, self.schema.rate)}, but a stride of {stride:,} needs "
                f"{least:,}, and {2 * WARM_UP * stride:,} in one recording; give more data or a shorter patch"
            )
        if not self.snapshots and not self.short_term_std:
            longest = max(corpus.signals, key=len).values[:, :100_000]
            layout = structs.replace(
                self, totals=np.flatnonzero(is_total(without_glitches(longest[None], [])[0])).tolist()
            )
            if layout.totals:
                note(
                    f"{listed(np.array(self.schema.channels)[layout.totals])} only rises, so its increments are watched"
                )
        if layout.totals:
            corpus.samples = np.concatenate(
                [layout.readings(each.values[None], Memory())[0].T for each in corpus.signals]
            )
        mask_glitches(corpus.samples, self.schema.channels)
        schema = self.schema.measured(corpus.samples)
        stds = short_term_std(corpus.samples, stride * (1 if self.snapshots else 16), schema).tolist()
        zone = getattr(recordings[0].clock.origin, "tzinfo", None)
        name = str(zone) if isinstance(zone, ZoneInfo | timezone) else None
        return structs.replace(layout, schema=schema, short_term_std=stds, zone=name), corpus

    def scaling(self) -> Callable[[np.ndarray], np.ndarray]:
        """From (B, C, L) samples to the network's input."""
        mean, std = np.array(self.schema.mean)[:, None], np.array(self.short_term_std)[:, None]

        limit = _WILDEST * std
        return lambda samples: np.minimum(np.maximum(np.subtract(samples, mean, order="C"), -limit), limit) / std


def _in_bursts(signal: Signal, length: int) -> Signal:
    values, times = whole_bursts(signal.values, signal.times, signal.rate, length, {}, last=True)
    return replace(signal, values=values, times=times)


def mask_glitches(samples: np.ndarray, channels: list[str]) -> None:
    """A few absurd values in the normal data would stretch its statistics until nothing alarmed.

    A knock may be normal, so only values count that come again exactly, as an error code does, or lie very far out.
    """
    for name, column in zip(channels, samples.T, strict=True):
        if not (wild := np.isnan(without_glitches(column[None, None], [])[0, 0]) & ~np.isnan(column)).any():
            continue
        low, high = np.nanquantile(column[~wild][:: 1 + len(column) // 100_000], [0.01, 0.99])
        _, which, counts = np.unique(column[wild], return_inverse=True, return_counts=True)
        is_code = (counts[which] >= 2) & (counts[which] >= 0.3 * wild.sum())
        wild[wild] = is_code | (np.abs(column[wild] - (low + high) / 2) > 20 * (high - low))
        if wild.any():
            column[wild] = np.nan
            note(f"{wild.sum():,} wild values of {name} are not taken as normal")


def short_term_std(samples: np.ndarray, block: int, schema: Schema) -> np.ndarray:
    blocks = samples[: len(samples) // block * block].reshape(-1, block, samples.shape[1])
    with warnings.catch_warnings(action="ignore"):  # an empty block or channel gives NaN
        std = np.sqrt(np.nanmean(np.nanvar(blocks[:: 1 + blocks.size // 2**23], 1, np.float64), 0))
    # For a channel that never moved, any change is an anomaly.
    return np.fmax(std, schema.scale * np.where(schema.scale == schema.std, 1e-3, 1e-6))
