"""Training windows, varied the way that sensors, mountings and people vary."""

from dataclasses import dataclass

import numpy as np

from patchloom.data.windows import Windows

_MOST_MIXED = 32  # channels; mixing costs their square


@dataclass(frozen=True)
class Augmentation:
    """Sizes are in spreads of the training data, or in shares of the window."""

    share: float = 0.0  # of the windows. The rest stay exact, so that a small but real difference is still learned.
    shift: float = 0.0
    stretch: float = 0.0
    gain: float = 0.0
    offset: float = 0.0
    crosstalk: float = 0.0  # a little of each channel in the others, as when a sensor is mounted askew


def draw(
    windows: Windows,
    index: np.ndarray,
    mean: np.ndarray,
    scale: np.ndarray,
    augmentation: Augmentation,
    random: np.random.Generator,
) -> np.ndarray:
    """Scaled (B, C, L) windows, each from a random place in the segment of one in `index`."""
    count, length, channels = len(index), windows.length, windows.samples.shape[1]
    low, high = windows.low[index, None], windows.high[index, None]
    start = np.where(
        high - low > length, random.integers(low, np.maximum(high - length, low) + 1), windows.start[index, None]
    )
    varied = random.random((count, 1)) < augmentation.share
    shift, stretch = varied * random.uniform(-1, 1, (2, count, 1))
    offsets = np.arange(length)
    exact = start + offsets
    from_centre = exact - (np.maximum(start, low) + np.minimum(start + length, high) - 1) / 2
    moved = (
        exact
        + shift * augmentation.shift * np.minimum(length, high - low)
        + stretch * augmentation.stretch * from_centre
    )
    moved = moved.clip(low, high - 1)
    before = moved.astype(np.int64)
    fraction = moved - before
    batch = windows.samples.take(before, axis=0).astype(np.float64, copy=False)  # (B, L, C)
    batch += (windows.samples.take(before + (fraction > 0), axis=0) - batch) * fraction[..., None]
    batch = (np.ascontiguousarray(batch.transpose(0, 2, 1)) - mean[:, None]) / scale[:, None]

    varied = varied[..., None]
    gain, offset = varied * random.standard_normal((2, count, channels, 1))
    batch *= 1 + augmentation.gain * gain
    batch += augmentation.offset * offset
    if augmentation.crosstalk and channels <= _MOST_MIXED:
        mixing = varied * random.normal(0, augmentation.crosstalk / channels**0.5, (count, channels, channels))
        batch += mixing @ (np.nan_to_num(batch) if np.isnan(batch.sum()) else batch)
    outside = (exact < low) | (exact >= high)
    return np.where(outside[:, None], np.nan, batch) if outside.any() else batch
