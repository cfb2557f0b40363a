"""The lengths that a detector works with, and the scaling of its input by the normal data."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from patchloom.data.lengths import describe_length
from patchloom.data.recording import Recording
from patchloom.data.schema import Schema
from patchloom.data.windows import Corpus
from patchloom.detection.traits import WARM_UP
from patchloom.errors import InputError
from patchloom.feedback import note
from patchloom.models.layout import Layout
from patchloom.models.options import SensorOptions

HELD_OUT = 0.25  # of each normal recording, at its end, to set the threshold
_LEAST_STEPS = 48
_BAND = 32  # tokens
_WILDEST = 1e6  # standard deviations


class DetectorLayout(Layout, frozen=True, kw_only=True):
    short_term_std: list[float]  # of each channel; the network's input is divided by it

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
        return (max(sizes.band or 0, 64) + 16) * sizes.stride + sizes.patch

    @property
    def batch(self) -> int:
        """The steps to compute at once."""
        return max(1, min(2**19 // self.architecture.patch, 2**13) // len(self.schema.channels))

    def check_scale(self, samples: np.ndarray) -> None:
        """New normal running may differ in any way from the old, and other data is checked by the predictor."""

    def measured(self, recordings: Sequence[Recording]) -> tuple[Self, Corpus]:
        """The layout with the statistics of this normal running, and its samples less any glitches."""
        corpus, stride = self.corpus(recordings), self.architecture.stride
        filled = int((~np.isnan(corpus.samples).all(1)).sum())
        if filled < _LEAST_STEPS * stride or np.diff(corpus.offsets).max() < 2 * WARM_UP * stride:
            raise InputError(
                f"the normal data has {describe_length(filled, self.schema.rate)}, but a stride of {stride:,} needs "
                f"{_LEAST_STEPS * stride:,}, and {2 * WARM_UP * stride:,} in one recording; give more "
                "data or a shorter patch"
            )
        mask_glitches(corpus.samples, self.schema.channels)
        schema = self.schema.measured(corpus.samples)
        stds = short_term_std(corpus.samples, 16 * stride, schema).tolist()
        return structs.replace(self, schema=schema, short_term_std=stds), corpus

    def scaling(self, device: torch.device) -> Callable[..., Tensor]:
        """From (B, C, L) samples, of the `source` channels or of all, to the network's input."""
        mean, std = np.array(self.schema.mean)[:, None], np.array(self.short_term_std)[:, None]

        def scaled(samples: np.ndarray, source: np.ndarray | slice = slice(None)) -> Tensor:
            limit = _WILDEST * std[source]
            centred = np.minimum(np.maximum(np.subtract(samples, mean[source], order="C"), -limit), limit)
            return torch.from_numpy(centred / std[source]).to(device)

        return scaled


def mask_glitches(samples: np.ndarray, channels: list[str]) -> None:
    """A few absurd values in the normal data would stretch its statistics until nothing alarmed."""
    for name, column in zip(channels, samples.T, strict=True):
        some = column[:: 1 + len(column) // 100_000]
        if len(some := some[~np.isnan(some)]):
            low, high = np.quantile(some, [0.01, 0.99])
            wild = np.abs(column - (low + high) / 2) > 20 * (high - low)
            if high > low and 0 < wild.sum() <= max(3, len(column) / 10_000):
                column[wild] = np.nan
                note(f"{wild.sum():,} wild values of {name} are not taken as normal")


def short_term_std(samples: np.ndarray, block: int, schema: Schema) -> np.ndarray:
    blocks = samples[: len(samples) // block * block].reshape(-1, block, samples.shape[1])
    with warnings.catch_warnings(action="ignore"):  # an empty block or channel gives NaN
        std = np.sqrt(np.nanmean(np.nanvar(blocks[:: 1 + blocks.size // 2**23], 1, np.float64), 0))
    # For a channel that never moved, any change is an anomaly.
    return np.fmax(std, schema.scale * np.where(schema.scale == schema.std, 1e-3, 1e-6))
