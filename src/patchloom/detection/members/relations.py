"""Each sensor against what the others and the recent past predict, in whichever operating state the machine is."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from patchloom.detection.members.base import Evidence, Scale, Steps, blocks, cross_validated, moving_mean, recent
from patchloom.runtime.memory import Memory

MOST_FEATURES = 2048
_SPAN = 8  # rows that the statistics are averaged over
_ROW_STRIDE, _AMPLITUDE_STRIDE = 4, 16  # up to the first a row is a sample; from the second amplitudes count too
_MOST_STACKED = 512  # a row is stacked with the two before it, or with as many as stay within this
_LEAST_ROWS, _MOST_ROWS = 40, 20_000  # to learn from
_RIDGES = 10.0 ** np.arange(-4, 0.1, 0.5)
_MOST_STATES = 6


@dataclass(frozen=True)
class Relations:
    """A Gaussian of a few consecutive rows. Its statistics are each sensor's residual, and their joint distance."""

    features: np.ndarray  # those that it reads
    changes: np.ndarray  # 1 for a feature that drifts, and so is read as its change from row to row
    centres: np.ndarray  # (states, features)
    stds: np.ndarray  # the same
    precision: np.ndarray  # of the standardised, stacked rows; the newest comes first

    @property
    def about(self) -> np.ndarray:
        return np.append(self.features, -1)

    @classmethod
    def fit(
        cls, parts: Sequence[Steps], drifts: np.ndarray, always: bool
    ) -> "tuple[Relations, Scale, np.ndarray] | None":
        """None if there is one state and no channels move together, unless it is asked for `always`."""
        channels, stride = parts[0].samples.shape[1], parts[0].stride
        count = channels * (2 if stride >= _AMPLITUDE_STRIDE and 2 * channels <= MOST_FEATURES else 1)
        blank = cls(np.arange(count), np.zeros(count, int), *np.empty((3, 0, 0)))
        together = np.concatenate([blank._rows(part, Memory())[0][0].T for part in parts])
        with warnings.catch_warnings(action="ignore"):
            features = np.flatnonzero(np.nanstd(together, 0) > 1e-6)
        if not len(features) or (~np.isnan(together).all(1)).sum() < _LEAST_ROWS:
            return None
        centres, stds = _states(together[:, features])
        # Changes hide a lasting offset, so they are read only where drift is much of all variation. A change of state
        # looks like drift, but is none.
        with warnings.catch_warnings(action="ignore"):
            quarters = np.nanvar([np.nanmean(each, 0) for each in np.array_split(together[:, features], 4)], 0)
        drifting = np.append(drifts, np.zeros(channels, bool))[features] & (quarters > 0.2 * np.square(stds[0]))
        changes = drifting.astype(int) * (len(centres) == 1)
        blank = replace(blank, features=features, changes=changes)
        rows = [blank._rows(part, Memory())[0][0].T for part in parts]
        centres, stds = _one_state(np.concatenate(rows)) if changes.any() else (centres, stds)
        if not (always or len(centres) > 1 or _are_related(np.concatenate(rows), features % channels)):
            return None
        blank = replace(blank, centres=centres, stds=stds)
        lags = int(np.clip(_MOST_STACKED // len(features) - 1, 0, 2))
        stacked = np.concatenate([_stacked(blank._standard(each.T[None])[0], lags, Memory())[0] for each in rows])
        filled = np.flatnonzero(~np.isnan(stacked).reshape(len(stacked), lags + 1, -1).all(2).any(1))
        if len(filled) < _LEAST_ROWS:
            return None
        filled, repeat = filled[:: 1 + len(filled) // _MOST_ROWS], len(stacked) // sum(map(len, parts))
        stacked, folds = stacked[filled], blocks(parts)
        # A missing value is filled in from the others, since a zero would loosen the relation that it belongs to.
        for ridge in (0.3, 0.03, 0.01) if (missing := np.isnan(stacked)).any() else ():
            precision = _precision(np.nan_to_num(stacked), ridge)
            stacked = _filled_in(np.where(missing, np.nan, stacked), precision)
        ridge = _best_ridge(stacked)

        def learn(usable: list[np.ndarray]) -> "Relations":
            return replace(blank, precision=_precision(stacked[np.concatenate(usable)[filled // repeat]], ridge))

        method, sizes = cross_validated(learn, parts, folds)
        return method, Scale.of(sizes, max(1, _SPAN // repeat), 0.05), sizes

    def _rows(self, steps: Steps, memory: Memory) -> tuple[np.ndarray, np.ndarray]:
        """(streams, features, rows) as it reads them, and what they were counted from."""
        rows = (steps.samples if steps.stride <= _ROW_STRIDE else steps.features)[:, self.features]
        if not self.changes.any():
            return rows, np.zeros(1)
        before = np.where(self.changes[:, None], recent("relations/last", rows, 1, memory)[..., :-1], 0)
        return rows - before, before

    def _standard(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """By the nearest state; and that state's centres and standard deviations."""
        state = np.zeros(rows.shape[::2], np.int64)
        if len(self.centres) > 1:
            unit = np.hypot(self.centres.std(0), self.stds.mean(0))[:, None]
            state = np.argmin([np.nansum(np.square((rows - centre[:, None]) / unit), 1) for centre in self.centres], 0)
        centres, stds = (each[state].transpose(0, 2, 1) for each in (self.centres, self.stds))
        return (rows - centres) / stds, centres, stds

    def evidence(self, steps: Steps, memory: Memory) -> Evidence:
        (rows, before), count = self._rows(steps, memory), len(self.features)
        standard, centres, stds = self._standard(rows)
        stacked = _stacked(standard, len(self.precision) // count - 1, memory)
        complete = _filled_in(stacked.reshape(-1, stacked.shape[-1]), self.precision).reshape(stacked.shape)
        pull, diagonal, present = complete @ self.precision, np.diag(self.precision)[:count, None], ~np.isnan(stacked)
        joint = (pull * complete).sum(-1) / present.sum(-1).clip(min=1)
        residual = np.where(np.isnan(standard), np.nan, pull[..., :count].transpose(0, 2, 1) / diagonal)
        joint = np.where(present[..., :count].any(-1), joint, np.nan)[:, None]
        squares = np.concatenate([np.square(residual) * diagonal, joint.clip(min=0)], 1)
        if len(self.centres) > 1:  # the few rows on the way from one state to another are not judged
            squares = _least_of_recent(squares, memory)
        sizes = np.sqrt(moving_mean("relations/squares", squares, _SPAN, memory))
        expected = np.concatenate([(standard - residual) * stds + centres + before, joint * np.nan], 1)
        repeat = rows.shape[-1] // len(steps)
        return Evidence(sizes[..., repeat - 1 :: repeat], expected.reshape(*sizes.shape[:2], -1, repeat).mean(-1))


def _least_of_recent(squares: np.ndarray, memory: Memory) -> np.ndarray:
    both, count = recent("relations/between", squares, 6, memory), squares.shape[-1]
    return np.fmin.reduce([both[..., lag : lag + count] for lag in (0, 3, 6)]) + 0 * squares


def _stacked(standard: np.ndarray, lags: int, memory: Memory) -> np.ndarray:
    """From (streams, features, rows) to (streams, rows, (1 + lags) · features)."""
    both, count = recent("relations/rows", standard, lags, memory), standard.shape[-1]
    return np.concatenate([both[..., lags - lag :][..., :count] for lag in range(lags + 1)], 1).transpose(0, 2, 1)


def _precision(rows: np.ndarray, ridge: float) -> np.ndarray:
    return np.linalg.inv(rows.T @ rows / max(1, len(rows)) + ridge * np.eye(rows.shape[1]))


def _best_ridge(rows: np.ndarray) -> float:
    """The one with which the first three quarters make the last likeliest."""
    seen, unseen = np.split(rows, [3 * len(rows) // 4])
    variances, directions = np.linalg.eigh(seen.T @ seen / len(seen))
    loosened, energies = variances.clip(min=0) + _RIDGES[:, None], np.square(unseen @ directions).mean(0)
    return float(_RIDGES[(np.log(loosened) + energies / loosened).sum(1).argmin()])


def _filled_in(rows: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Each missing value of (rows, features) becomes what the others predict."""
    missing = np.isnan(rows)
    if not missing.any():
        return rows
    rows, patterns = np.where(missing, 0, rows), dict[bytes, list[int]]()
    for row in np.flatnonzero(missing.any(1) & ~missing.all(1)).tolist():
        patterns.setdefault(missing[row].tobytes(), []).append(row)
    for places in patterns.values():
        lacking = np.flatnonzero(missing[places[0]])
        block = precision[lacking]
        rows[np.c_[places], lacking] = -np.linalg.solve(block[:, lacking], block @ rows[places].T).T
    return rows


def _are_related(rows: np.ndarray, channel: np.ndarray) -> bool:
    rows = rows[:: 1 + len(rows) // _MOST_ROWS]
    mean, std = _one_state(rows)
    standard = np.nan_to_num((rows - mean) / std)
    correlation = standard.T @ standard / max(1, (~np.isnan(rows).all(1)).sum())
    return bool((np.abs(correlation)[channel[:, None] != channel] > 0.5).any())


def _one_state(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    with warnings.catch_warnings(action="ignore"):
        return np.nan_to_num(np.nanmean(rows, 0))[None], np.fmax(np.nanstd(rows, 0), 1e-6)[None]


def _states(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centres and standard deviations of the operating states: one, unless the rows form clear clusters."""
    from sklearn.cluster import KMeans

    rows = rows[~np.isnan(rows).all(1)].astype(np.float64)
    every = 1 + len(rows) // 2000
    (mean, std), rows, following = _one_state(rows), rows[:-1:every], rows[1::every]
    standard, labels = np.nan_to_num((rows - mean) / std), np.zeros(len(rows), np.int64)
    for count in range(2, _MOST_STATES + 1):
        with warnings.catch_warnings(action="ignore"):  # of fewer distinct rows than clusters
            found = KMeans(count, n_init=2, random_state=0).fit(standard)
        centres, sizes = found.cluster_centers_, np.bincount(found.labels_, minlength=count)
        if sizes.min() >= max(20, 0.03 * len(rows)) and _lie_apart(standard, found.labels_, centres):
            # A machine stays in a state. The means of a fast wave may cluster too, but hop from step to step.
            stays = np.mean(found.predict(np.nan_to_num((following - mean) / std)) == found.labels_) > 0.9
            labels = found.labels_ if stays else labels
    if not labels.any():
        return mean, std
    with warnings.catch_warnings(action="ignore"):
        # Quantiles, since the rows on the way between states belong to none.
        low, middle, high = np.stack(
            [np.nanquantile(rows[labels == each], [0.16, 0.5, 0.84], 0) for each in np.unique(labels)], 1
        )
    return np.where(np.isnan(middle), mean, middle), np.fmax((high - low) / 2, 0.01 * std)


def _lie_apart(rows: np.ndarray, labels: np.ndarray, centres: np.ndarray) -> bool:
    """Whether, on the line between any two centres, hardly a row of theirs lies in the middle."""
    for first, second in zip(*np.triu_indices(len(centres), 1), strict=True):
        line = centres[second] - centres[first]
        along = (rows[(labels == first) | (labels == second)] - centres[first]) @ line / (line @ line)
        if np.mean(np.abs(along - 0.5) < 0.2) > 0.03:
            return False
    return True
