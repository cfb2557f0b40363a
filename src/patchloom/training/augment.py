"""Training windows, varied the way that sensors, mountings and people vary."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from patchloom.data.windows import Windows

_MOST_MIXED = 32  # channels; mixing costs their square


@dataclass(frozen=True)
class Augmentation:
    """Sizes are in standard deviations of the training data, or in shares of the window."""

    share: float = 0.0  # of the windows. The rest stay exact, so that a small but real difference is still learned.
    shift: float = 0.0
    stretch: float = 0.0
    gain: float | np.ndarray = 0.0  # or (channels, 1)
    offset: float | np.ndarray = 0.0
    crosstalk: float = 0.0  # a little of each channel in the others, as when a sensor is mounted askew

    def within_classes(self, cases: np.ndarray, classes: np.ndarray) -> "Augmentation":
        """No stronger than scaled (B, C, L) cases vary inside their own classes.

        Level, amplitude or speed may be all that tells two classes apart, and must not be blurred.
        """
        with warnings.catch_warnings(action="ignore"):  # a missing or constant channel gives NaN, and is skipped
            level, std = np.nanmean(cases, -1), np.nanstd(cases, -1)
            speed = np.nanstd(np.diff(cases), -1) / std
            offset, gain, stretch = (_std_within(trait, classes) for trait in (level, np.log(std), np.log(speed)))
            # Crosstalk changes amplitudes, and moves each level by a share of the others.
            crosstalk = np.nanmin([self.crosstalk, np.median(gain), np.median(offset) / np.nanstd(level)])
        return replace(
            self,
            stretch=min(self.stretch, 3**0.5 * float(np.median(stretch))),  # it is drawn uniformly
            gain=np.minimum(self.gain, gain[:, None]),
            offset=np.minimum(self.offset, offset[:, None]),
            crosstalk=float(crosstalk),
        )


SENSOR_VARIATION = Augmentation(share=0.95, shift=0.05, stretch=0.2, gain=0.1, offset=0.3, crosstalk=0.35)


def _std_within(trait: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The pooled standard deviation of each column of (B, C) inside the classes."""
    table = pd.DataFrame(np.where(np.isfinite(trait), trait, np.nan))
    return (table - table.groupby(classes).transform("mean")).std().fillna(0).to_numpy()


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
    anywhere = random.integers(low, np.maximum(high - length, low) + 1)
    start = np.where(high - low > length, anywhere, windows.start[index, None])
    varied = random.random((count, 1)) < augmentation.share
    shift, stretch = varied * random.uniform(-1, 1, (2, count, 1))
    offsets = np.arange(length)
    exact = start + offsets
    from_centre = exact - (np.maximum(start, low) + np.minimum(start + length, high) - 1) / 2
    shifted = exact + shift * augmentation.shift * np.minimum(length, high - low)
    moved = (shifted + stretch * augmentation.stretch * from_centre).clip(low, high - 1)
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
