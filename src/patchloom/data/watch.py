"""Sensors that have stopped: they give no values, or the same one for far longer than they did in training."""

import numpy as np

DEAD, STUCK = 1, 2  # and 0 for a sensor that works
STATES = (None, "dead", "stuck")
_FEW = 4096  # samples, which are checked faster than they are thinned out
_LEAST_CHANGES = 10  # a channel with fewer in training, such as a setpoint, may stay as it is for ever


def longest_pauses(samples: np.ndarray) -> tuple[list[int | None], list[int | None]]:
    """For each column of (time, channels) samples, its longest run with no value, and its longest with no change.

    None where training gives no measure of it.
    """
    missing, flat = list[int | None](), list[int | None]()
    for column in samples.T:
        present = ~np.isnan(column)
        values = column if present.all() else column[present]
        changes = _changes(values[1:], values[:-1])
        missing.append(_longest_run(~present) if len(values) else None)
        flat.append(1 + _longest_run(~changes) if np.count_nonzero(changes) >= _LEAST_CHANGES else None)
    return missing, flat


def _longest_run(flags: np.ndarray) -> int:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)) if flags.any() else np.zeros(2, np.int64)
    return int((edges[1::2] - edges[::2]).max())


def _changes(values: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Where values differ by more than the rounding error that resampling leaves on a constant."""
    return np.abs(values - before) > 1e-12 * np.abs(values)


class SensorWatch:
    """`least` is the fewest samples after which a sensor counts as stopped, whatever it did in training."""

    def __init__(self, longest_missing: list[int | None], longest_flat: list[int | None], least: int) -> None:
        self.limits = [
            np.array([[np.inf if run is None else max(factor * run, floor)] for run in runs])
            for runs, factor, floor in ((longest_missing, 3, least), (longest_flat, 5, max(least, 32)))
        ]

    def states(self, values: np.ndarray, memory: dict[str, np.ndarray], every: int = 1) -> np.ndarray | None:
        """The state of each sensor after each `every` of these (streams, channels, time) samples; None if all work.

        `memory` carries the last value and both runs to the next call.
        """
        if "pauses" not in memory:
            memory["pauses"] = np.stack([np.full((*values.shape[:2], 1), start) for start in (np.nan, 0.0, 0.0)])
        pauses = memory["pauses"]
        if values.size <= _FEW and self._all_change(values, pauses):
            return None
        latest, missing, flat = pauses
        if tail := self._tail_that_matters(values, flat):
            latest[...], missing[...], flat[...] = values[..., -tail - 1 : -tail], 0, 1
            values = values[..., -tail:]
        if self._all_change(values, pauses):
            return None
        count, both = values.shape[-1], np.concatenate([latest, values], -1)
        absent, ticks = np.isnan(values), np.arange(1, count + 1)
        if absent.any():
            last_present = np.maximum.accumulate(np.where(np.isnan(both), 0, np.arange(count + 1)), -1)
            both = np.take_along_axis(both, last_present, -1)
        seen = ticks - absent.cumsum(-1)
        without = ticks - np.maximum.accumulate(np.where(absent, -missing, ticks), -1)
        same = seen - np.maximum.accumulate(np.where(_changes(both[..., 1:], both[..., :-1]), seen - 1, -flat), -1)
        latest[...], missing[...], flat[...] = both[..., -1:], without[..., -1:], same[..., -1:]
        dead = without[..., every - 1 :: every] >= self.limits[0]
        stuck = same[..., every - 1 :: every] >= self.limits[1]
        return np.where(dead, DEAD, STUCK * stuck) if dead.any() or stuck.any() else None

    def _all_change(self, values: np.ndarray, pauses: np.ndarray) -> bool:
        """Whether every value differs from the one before it. If so, `pauses` is brought up to date."""
        if not _changes(values, np.concatenate([pauses[0], values[..., :-1]], -1)).all():
            return False
        pauses[0], pauses[1], pauses[2] = values[..., -1:], 0, 1
        return True

    def _tail_that_matters(self, values: np.ndarray, flat: np.ndarray) -> int:
        """How many of the newest samples need a full check, if a sparse one finds no long flat run; else 0."""
        hop = int(min(self.limits[1].min(), values.shape[-1], 512)) // 8
        if hop < 4 or (flat + 4 * hop >= self.limits[1]).any() or np.isnan(values.sum()):
            return 0
        sparse = values[..., ::hop]
        same = np.abs(np.diff(sparse)) <= 1e-6 * np.abs(sparse[..., 1:])
        return 0 if (same[..., 2:] & same[..., 1:-1] & same[..., :-2]).any() else 4 * hop
