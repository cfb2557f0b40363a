"""Hotelling's T², the control chart that a detector's score stands beside."""

from dataclasses import dataclass

import numpy as np

_MOST_CHANNELS, _MOST_SAMPLES = 1024, 100_000


@dataclass(frozen=True)
class Hotelling:
    whitening: np.ndarray  # (channels, channels), for samples less their normal mean
    limit: float

    @classmethod
    def fit(cls, samples: np.ndarray, share: float) -> "Hotelling | None":
        """From centred (time, channels) samples, with the textbook limit for that `share` of false alarms."""
        from scipy.special import fdtri

        samples = samples[:: 1 + len(samples) // _MOST_SAMPLES]
        samples = np.nan_to_num(samples[~np.isnan(samples).all(1)])
        count, channels = samples.shape
        if channels > _MOST_CHANNELS or count < channels + 10:
            return None
        variances, directions = np.linalg.eigh(samples.T @ samples / (count - 1))
        if not (kept := variances > 1e-9 * variances.max()).any():
            return None
        rank = int(kept.sum())
        limit = rank * (count**2 - 1) / (count * (count - rank)) * fdtri(rank, count - rank, 1 - share)
        return cls(directions[:, kept] / np.sqrt(variances[kept]), float(limit))

    def ratios(self, samples: np.ndarray) -> np.ndarray:
        """Each sample's T² over the limit."""
        return np.square(np.nan_to_num(samples) @ self.whitening).sum(1) / self.limit
