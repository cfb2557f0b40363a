"""What covariates known ahead add to the targets. The network forecasts the rest."""

from dataclasses import dataclass

import numpy as np

from patchloom.data.resampling import held

_LIMIT = 50.0  # standard deviations, so that a wild value stays finite
_DELAYS = [(1, 1), (2, 2), (3, 6), (7, 22)]  # the nearest and the furthest sample of each delayed mean
_KNOTS = [0.15, 0.4, 0.6, 0.85]  # quantiles


@dataclass(frozen=True)
class Effects:
    """For each target, a sum over covariates: a piecewise linear curve of its value, and its recent means."""

    knots: list[list[float]]  # for each covariate, in standard deviations from its mean
    cycles: list[str]  # of the calendar
    weights: list[list[float]]  # (targets, features), in the targets' standard deviations

    @classmethod
    def untrained(cls, known: np.ndarray, cycles: list[str]) -> "Effects":
        """For standardised (covariates, time) training values."""
        knots = []
        for values in (row[~np.isnan(row)] for row in known):
            places = np.unique(np.quantile(values, _KNOTS, method="lower")) if len(values) else values
            knots.append([float(place) for place in places if values.min() < place < values.max()])
        return cls(knots, cycles, [])

    def features(self, known: np.ndarray, calendar: np.ndarray) -> np.ndarray:
        """(..., features, time), from standardised (..., covariates, time) values and the calendar's features."""
        present = np.isfinite(known)
        known = held(np.where(present, known, np.nan), np.zeros((*known.shape[:-1], 1), known.dtype))
        known = known.clip(-_LIMIT, _LIMIT)
        reach, length = _DELAYS[-1][1] + 1, known.shape[-1]
        sums = np.concatenate([known[..., :1].repeat(reach, -1), known], -1).cumsum(-1)
        delayed = [
            (sums[..., reach - near :][..., :length] - sums[..., reach - far - 1 :][..., :length]) / (far - near + 1)
            for near, far in _DELAYS
        ]
        bends = [(known[..., row, None, :] - np.c_[at]).clip(min=0) for row, at in enumerate(self.knots) if at]
        return np.concatenate([known, *delayed, *bends, calendar], -2, dtype=np.float32)

    def of(self, features: np.ndarray) -> np.ndarray:
        """(..., targets, time), in the targets' standard deviations."""
        return np.einsum("tf,...fl->...tl", np.array(self.weights), features)
