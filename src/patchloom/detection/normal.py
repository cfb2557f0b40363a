"""The (time, channels) samples of normal running that a detector learns from."""

import warnings

import numpy as np

from patchloom.data.schema import Schema
from patchloom.feedback import note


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


def short_term_spread(samples: np.ndarray, block: int, schema: Schema) -> np.ndarray:
    blocks = samples[: len(samples) // block * block].reshape(-1, block, samples.shape[1])
    with warnings.catch_warnings(action="ignore"):  # an empty block or channel gives NaN
        spread = np.sqrt(np.nanmean(np.nanvar(blocks[:: 1 + blocks.size // 2**23], 1, np.float64), 0))
    # For a channel that never moved, any move is news.
    return np.fmax(spread, schema.scale * np.where(schema.scale == schema.spread, 1e-3, 1e-6))
