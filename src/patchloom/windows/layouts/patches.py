"""The layout for evenly spaced samples, whose tokens are patches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
from msgspec import structs

from patchloom.data.schema import Schema, common_rate, commonest_channels
from patchloom.data.windows import Windows
from patchloom.errors import InputError, check_memory
from patchloom.features.periods import dominant_periods, patch_for
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.speed import find_speed_channel
from patchloom.training.augment import Augmentation, draw
from patchloom.windows.layouts.base import WindowLayout, WindowLength, WindowOptions

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from patchloom.nn.networks.window_model import WindowTransformer
    from patchloom.training.loop import Plan

_LEARNING_RATE = 6e-3  # at a width of 64
_TURNS = 20  # of the shaft, in an automatic window


class PatchLayout(WindowLayout, frozen=True, kw_only=True, tag="patches"):
    regular = True

    thinning: tuple[int, ...] = ()  # for several rates: each channel's step on the fastest clock

    @classmethod
    def window_length(cls, options: WindowOptions, data: Dataset) -> WindowLength:
        rate = _schema(options, data).rate
        lengths, scale = _sizes(data, rate)
        spans = ((data.segments["end"] - data.segments["start"]) * scale).to_numpy()
        if (spans == lengths * scale).all() and spans.max() <= (16_384 if len(spans) >= 50 else 2048):
            automatic = round(spans.max())
        else:
            # A typical segment should hold several windows. Labels of points or single samples give no such length.
            typical = np.median(spans) / 4 if np.median(spans) >= 16 else min(128, lengths.sum() / 50)
            automatic = int(2 ** np.floor(np.log2(np.clip(typical, 16, 2048))))
            if rate and (rpm := options.fixed_rpm or data.rpm) and (turn := 60 * rate / rpm) >= 8:
                # Fault frequencies are told apart by their number in a window. A segment must still hold two.
                by_speed = min(
                    2 ** round(np.log2(_TURNS * turn)), 2 ** int(np.log2(max(1, np.median(spans) / 2))), 2**15
                )
                automatic = max(automatic if automatic < 64 * turn else 0, by_speed)
        window = options.samples("window", automatic, rate, data.rpm)
        # Whole cases keep their automatic window, since a split needs no gap between them.
        is_cut = options.window == "auto" and window < max(map(len, data.recordings))
        return WindowLength(window, rate, window if is_cut else options.window)

    @classmethod
    def choose(cls, options: WindowOptions, data: Dataset) -> Self:
        schema = replace(_schema(options, data, options.align == "native"), causal=bool(options.causal))
        schema.name_odd_ones(data.recordings)
        window, rate, _ = cls.window_length(options, data)
        if window > 4 * (longest := _longest(data, rate)):
            raise InputError(f"the window of {window:,} samples is far longer than the longest recording, {longest:,}")
        check_memory("a batch of windows", 200.0 * window * len(schema.channels) * 8, "use a shorter window")
        patch = max(min(8, max(2, window // 3)), -(-window // 32) * 4)  # about eight tokens
        if options.patch == "auto" and not schema.slow and (period := _strongest_period(data, window, rate)):
            patch = patch_for(period, patch)
        sizes = options.architecture(("window", window), patch, "small", "conv", schema.rate, data.rpm)
        thinning = tuple(schema.thinning(sizes.patch, sizes.stride) if schema.slow else ())
        layout = cls(schema=schema, architecture=sizes, window=window, thinning=thinning)
        if isinstance(options.rpm, str):
            channel, factor = find_speed_channel(commonest_channels(data.recordings), options.rpm)
            return structs.replace(layout, speed_channel=schema.channels.index(channel), speed_factor=factor)
        return layout

    def measured(self, options: WindowOptions, windows: Windows, rpm: float | None) -> Self:
        sizes = self.architecture
        if options.causal:
            # With a history of half a window, every window has tokens that see all that they will see in a stream.
            half, longest = -(-sizes.tokens(self.window) // 2), int((windows.high - windows.low).max())
            sizes = replace(sizes, band=options.band(half, longest, sizes.stride, self.schema.rate, rpm))
        return structs.replace(self, schema=self.schema.measured(windows.covered()), architecture=sizes)

    def holds_whole(self, data: Dataset) -> bool:
        return _longest(data, self.schema.rate) <= self.window

    def describe(self) -> str:
        return f"{self.describe_lengths(window=self.window, hop=self.hop)}: {self.tokens} tokens"

    def build(self, outputs: int) -> WindowTransformer:
        from patchloom.nn.networks.window_model import WindowTransformer

        channels, arguments = len(self.schema.channels), self.architecture.arguments()
        return WindowTransformer(channels, self.window, outputs, thinning=self.thinning, **arguments)

    def schedule(self, options: WindowOptions, count: int) -> tuple[Plan, int]:
        from patchloom.training.loop import Plan

        sizes, channels = self.architecture, len(self.schema.channels)
        tokens = sizes.tokens(self.window) * (1 if sizes.mix_channels else channels)
        batch = int(np.clip(min(2**17 // (self.window * channels), 2**13 // tokens), 8, 96 if count > 1000 else 32))
        independent = count * min(1, 2 * self.hop / self.window)  # a small hop adds windows, but no data
        steps = options.training_steps(np.clip(16 * independent**0.5, 300, 3000))
        return Plan(steps, _LEARNING_RATE * (64 / sizes.width) ** 0.5), batch

    def draw(
        self, windows: Windows, index: np.ndarray, augmentation: Augmentation, random: np.random.Generator
    ) -> Tensor:
        import torch

        # A causal model learns to answer both from a cold start and with earlier samples in view.
        if self.history and random.random() >= 0.3:
            lead = max(0, min(self.history, int((windows.high - windows.low).max()) - self.window))
            windows = windows.with_lead(lead + -(self.window + lead) % self.architecture.stride)
        mean = np.array(self.schema.mean)
        return torch.from_numpy(draw(windows, index, mean, self.schema.scale, augmentation, random))

    @property
    def lead(self) -> int:
        """The samples before its window that a causal model is shown. It is fixed, so no case depends on its batch."""
        return self.history and self.history + -(self.window + self.history) % self.architecture.stride

    def run(
        self, function: Callable[..., Tensor], windows: Windows, device: torch.device | str, *extras: np.ndarray
    ) -> np.ndarray:
        return super().run(function, windows.with_lead(self.lead) if self.lead else windows, device, *extras)


def _schema(options: WindowOptions, data: Dataset, native: bool = False) -> Schema:
    data = data.whole or data
    rates = np.array([recording.rate or np.inf for recording in data.recordings])[data.segments["recording"]]
    slow = pd.Series(rates < 0.9 * (common_rate(data.recordings) or 0))
    # If the few slower files are most of a class, their bandwidth would give that class away.
    lowest = options.has_classes and slow.any() and slow.groupby(data.labels).mean().max() > 0.5
    return Schema.of(data.recordings, native, lowest)


def _sizes(data: Dataset, rate: float | None) -> tuple[np.ndarray, np.ndarray]:
    """For each case, the rows in its recording, and how many samples at `rate` one row makes."""
    source = data.segments["recording"].to_numpy()
    return np.array([len(recording) for recording in data.recordings])[source], 1 / data.rows_per_sample(rate)[source]


def _longest(data: Dataset, rate: float | None) -> int:
    return round(np.multiply(*_sizes(data, rate)).max())


def _strongest_period(data: Dataset, window: int, rate: float | None) -> float | None:
    """In samples, measured on the starts of some of the cases."""
    cases = data.segments[(data.rows_per_sample(rate) == 1)[data.segments["recording"]]]
    spans = cases["end"] - cases["start"]
    length = int(min(window, spans.median())) if len(cases) else 0
    cases = cases[spans >= max(1, length)][["recording", "start"]].to_numpy()
    cases = cases[:: 1 + len(cases) // 64]
    rows = [data.recordings[index].main.values[:16, start : start + length] for index, start in cases]
    return next(iter(dominant_periods(np.concatenate(rows), 1) if rows else ()), None)
