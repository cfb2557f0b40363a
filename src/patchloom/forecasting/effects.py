"""What covariates known ahead add to the targets. The network forecasts the rest."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from patchloom.data.windows import Windows
from patchloom.nn.norms import LIMIT, hold_last, present
from patchloom.training.ridge import PENALTIES, Ridge

_DELAYS = [(1, 1), (2, 2), (3, 6), (7, 22)]  # the nearest and the furthest sample of each delayed mean
_KNOTS = [0.15, 0.4, 0.6, 0.85]  # quantiles
_MOST_LAGS = 256
_SAMPLES = 2**24
_ROUNDS = 3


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
        values = torch.tensor(known)
        known = hold_last(values, present(values)).clamp(-LIMIT, LIMIT).numpy()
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

    def fitted(self, training: Windows, validation: Windows, context: int, targets: int, refit: bool) -> "Effects":
        """From windows whose columns are the scaled targets and then the features.

        A plain regression would credit a covariate with any trend or season that it shares with a target. So the
        weights explain only what a linear forecast misses, and that forecast is in turn fitted to what they leave.
        """
        seen, unseen = (_sample(windows, context) for windows in (training, validation))
        lags = min(context, _MOST_LAGS)
        linear = torch.zeros(lags, seen.shape[-1] - lags)
        for done in range(_ROUNDS):
            residuals, held_out = (part[..., lags:] - part[..., :lags] @ linear for part in (seen, unseen))
            # Near steps are the least noisy, and so tell the most.
            noise = residuals[:, :targets].square().nanmean((0, 1)).sqrt().nan_to_num(1).clamp(min=1e-3)
            rows, checks = ((part / noise).transpose(1, 2).flatten(0, 1) for part in (residuals, held_out))
            solutions = torch.stack([*_solutions(rows, targets), torch.zeros(rows.shape[1] - targets, targets)])
            errors = [(checks[:, targets:] @ weight - checks[:, :targets]).square().nansum(0) for weight in solutions]
            choice, each = torch.stack(errors).argmin(0), torch.arange(targets)
            weights = solutions[choice, :, each]
            if done < _ROUNDS - 1:
                rest = (seen[:, :targets] - weights @ seen[:, targets:]).flatten(0, 1)
                ridge = Ridge(lags, linear.shape[1], linear.device)
                ridge.add(rest[:, :lags], rest[:, lags:])
                linear = next(ridge.solutions([0.01]))
        if refit:
            share = len(validation) / len(training) * len(rows) / len(checks)  # each was sampled to its own budget
            solutions[:-1] = torch.stack(_solutions(torch.cat([rows, checks * share**0.5]), targets))
        return replace(self, weights=solutions[choice, :, each].tolist())


def _solutions(rows: Tensor, targets: int) -> list[Tensor]:
    ridge = Ridge(rows.shape[1] - targets, targets, rows.device)
    ridge.add(rows[:, targets:], rows[:, :targets])
    return list(ridge.solutions(PENALTIES))


def _sample(windows: Windows, context: int) -> Tensor:
    """(windows, columns, lags + a few steps ahead), less the mean of the lags. Only the steps ahead may be NaN."""
    lags, horizon = min(context, _MOST_LAGS), windows.length - context
    kept = np.append(np.arange(lags), lags - 1 + np.unique(np.geomspace(1, horizon, 6).round().astype(int)))
    windows, columns = windows.with_lead(lags - context), windows.samples.shape[1]
    parts = []
    for batch in windows.evenly(max(256, _SAMPLES // (len(kept) * columns))).in_batches(2**22):
        x = torch.from_numpy(batch.take()[..., kept])
        x = (x - x[..., :lags].nanmean(-1, keepdim=True)).float()
        parts.append(torch.cat([x[..., :lags].nan_to_num(), x[..., lags:]], -1))
    return torch.cat(parts)
