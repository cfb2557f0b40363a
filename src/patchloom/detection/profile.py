"""How each trait varies in normal running, and how unusual a new value of it is."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from patchloom.detection.traits import AMPLITUDE, LEVEL, PEAK_ERROR, SHAPE, smoothed
from patchloom.runtime.scanning import Memory

_SPANS = (8, 16, 32, 64)  # steps. The longer ones are for a level or amplitude that swings in a slow cycle.
_LASTING = 32  # steps. Each error is also averaged over this many, for faint faults, if the data holds 8 such spans.
_EDGE_SCORE = 3.0  # -ln of the 5% of normal values that lie beyond the edge
_GAUSSIAN_EDGE, _GAUSSIAN_TAIL = 1.96, 1 / 5.2  # the edge in spreads; the mean excess beyond it, in edges
# Of the level, the amplitude, the peak error, the wave error and a band: however clean a signal, less is no news.
_LEAST_EDGES = (0.05, 0.02, 0.2, 0.02, 0.05)
_UNWATCHED = 1e30
_FOLLOW_EVERY = 16  # steps


@dataclass(frozen=True)
class Profile:
    """A score is about -ln of the chance of so large a deviation in normal running, so all traits compare."""

    # (channels, traits)
    span: np.ndarray
    centre: np.ndarray
    edge: np.ndarray  # the deviation that 95% of normal values stay within
    tail: np.ndarray  # the mean excess of the others
    looseness: np.ndarray  # how much wider single steps scatter than their mean does
    # (channels,), zero unless the level drifted in normal running
    slew: np.ndarray  # the most that the baseline moves in a step
    reach: np.ndarray  # the furthest that it ever moves
    leeway: np.ndarray  # how far off the baseline may be at the start, or after a gap

    @classmethod
    def measure(cls, recordings: Sequence[np.ndarray], seen_spread: np.ndarray) -> "Profile":
        """From the weighted traits of normal recordings, each (2, 1, channels, steps, traits).

        Their errors are those on held-out steps. `seen_spread` is the `spread_of_steps` with the trained steps too:
        it flatters the network, but knows of behaviour that the held-out part happens to lack.
        """
        plain = recordings[0].shape[-1]
        lasting = np.sum([own[1, 0, :, :, SHAPE].sum(1) for own in recordings], 0).max() >= 8 * _LASTING
        recordings = [_with_errors_twice(own) for own in recordings] if lasting else recordings
        value, weight = np.concatenate(recordings, 3)[:, 0]
        channels, _, traits = value.shape
        least = np.array(_LEAST_EDGES)[np.minimum(np.arange(plain), len(_LEAST_EDGES) - 1)]
        least = _with_errors_twice(least)[:traits]

        def means(span: np.ndarray, upto: int | None = None) -> tuple[np.ndarray, np.ndarray]:
            parts = [smoothed(own[..., :upto], span, Memory()) for own in recordings]
            mean, unknown = np.concatenate(parts, 3)[:, 0]
            return mean, unknown

        def spread_of(mean: np.ndarray, unknown: np.ndarray) -> np.ndarray:
            """Of the means that are as full as most are."""
            return np.nanstd(np.where(unknown <= np.nanmedian(unknown, 1, keepdims=True) + 1e-6, mean, np.nan), 1)

        with warnings.catch_warnings(action="ignore"):  # a trait with no values gives NaN, and is not watched
            known = (weight > 0).sum(1)
            centre = value.sum(1) / weight.sum(1)
            single = np.fmax(spread_of_steps(recordings), _with_errors_twice(seen_spread)[:, :traits])
            span = np.full((channels, traits), _SPANS[0])
            span[:, PEAK_ERROR], span[:, plain:] = 1, _LASTING
            cost = np.stack([spread_of(*means(np.full((channels, SHAPE), each), SHAPE)) for each in _SPANS])
            for index, each in enumerate(_SPANS):  # averaging noise alone gains the root of the span
                cost[index] = np.fmax(cost[index], least[:SHAPE] / _GAUSSIAN_EDGE) * each**0.5 * 1.3**index
                cost[index][(known[:, :SHAPE] < 30 * each) & (index > 0)] = np.inf
            span[:, : AMPLITUDE + 1] = np.array(_SPANS)[cost.argmin(0)]

            mean, unknown = means(span)
            spread = np.fmax(spread_of(mean, unknown), least / _GAUSSIAN_EDGE)
            looseness = np.fmax(single / spread - 1, 0)
            deviation = np.abs(mean - centre[:, None]) / (1 + looseness[:, None] * unknown)
            edge = np.fmax(np.nanquantile(deviation, 0.95, axis=1), least)
            # Errors are measured on the held-out part alone, whose few means may by chance lie close together.
            edge[:, SHAPE:] = np.fmax(edge, _GAUSSIAN_EDGE * single / span**0.5 * (known < 30 * span))[:, SHAPE:]
            excess = deviation - edge[:, None]
            tail = np.fmax(np.nanmean(np.where(excess > 0, excess, np.nan), 1), edge * _GAUSSIAN_TAIL)
            doubt = np.sqrt(1 + 4 * span / known)
            edge, tail = (np.where(known >= 8, bound * doubt, _UNWATCHED) for bound in (edge, tail))
            slew, leeway, certain = _drift(max(recordings, key=lambda own: own.shape[3])[:, 0, :, :, LEVEL])
            smooth = np.nan_to_num(np.minimum(spread / single, 1)[:, LEVEL] ** 2)
        # A smooth, drifting level shows only a few of its swings in training, so it gets more room. A noisy one is
        # followed more slowly, since much of what looks like its drift is noise.
        tail[:, LEVEL] *= 1 + 2 * smooth**6 * certain
        slew *= smooth
        # Where the drift may be chance, following it for ever would hide slow wear.
        reach = np.where(certain, _UNWATCHED, 3 * edge[:, LEVEL])
        return cls(span, np.nan_to_num(centre), edge, tail, looseness, slew, reach, leeway)

    def to_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name).tolist() for field in fields(self)}

    @classmethod
    def from_dict(cls, lists: dict[str, Any]) -> "Profile":
        profile = cls(**{name: np.array(values, int if name == "span" else float) for name, values in lists.items()})
        shapes = {name: getattr(profile, name).shape for name in lists}
        if shapes != {name: profile.span.shape[: 1 if name in ("slew", "reach", "leeway") else 2] for name in lists}:
            raise ValueError("the parts of its profile differ in shape")
        if not 1 <= profile.span.min() <= profile.span.max() <= _SPANS[-1]:
            raise ValueError("its profile has an impossible span")
        return profile

    def scores(self, weighted: np.ndarray, memory: Memory, threshold: float) -> np.ndarray:
        """(streams, channels, steps, traits); 0 where a trait is unknown."""
        lasting = self.span.shape[1] > weighted.shape[-1]
        mean, unknown = smoothed(_with_errors_twice(weighted) if lasting else weighted, self.span, memory)
        offset, widening = mean - self.centre[:, None], 1 + self.looseness[:, None] * unknown
        stale = self._stale(weighted, offset)
        if self.slew.any():
            offset[..., LEVEL] = self._from_baseline(offset[..., LEVEL], widening[..., LEVEL], memory, threshold)
        deviation, edge = np.fmax((np.abs(offset) - stale) / widening, 0), self.edge[:, None]
        return np.where(
            deviation > edge, (deviation - edge) / self.tail[:, None] + _EDGE_SCORE, deviation * (_EDGE_SCORE / edge)
        )

    def _stale(self, weighted: np.ndarray, offset: np.ndarray) -> np.ndarray:
        """The part of a mean's offset that newer steps no longer bear out: an alarm should end with its cause.

        A level or an amplitude is checked against its newest step, and a lasting error against its short mean. Short
        means of errors stand, since knocks come and go from step to step.
        """
        value, weight = weighted[..., :SHAPE]
        newest = value / np.where(weight > 0, weight, np.nan) - self.centre[:, None, :SHAPE]
        newer = np.concatenate([newest, offset[..., SHAPE : weighted.shape[-1]]], -1)
        scatter = np.concatenate(
            [(self.edge * (1 + self.looseness))[:, :SHAPE], self.edge[:, SHAPE : newer.shape[-1]]], -1
        )
        if offset.shape != newer.shape:
            newer, scatter = _with_errors_twice(newer), _with_errors_twice(scatter)
        return np.fmax((offset - newer) * np.sign(offset) - scatter[:, None] / _GAUSSIAN_EDGE, 0)

    def _from_baseline(self, level: np.ndarray, widening: np.ndarray, memory: Memory, threshold: float) -> np.ndarray:
        """The distance from a baseline that follows a drifting level: slowly, and never while that level alarms."""
        shape, arrays = level.shape[:2], memory.arrays
        baseline, calm = arrays.get("baseline", np.zeros(shape)), arrays.get("calm", np.ones(shape, bool))
        leeway, done = arrays.get("leeway", self.leeway + np.zeros(shape)), int(arrays.get("phase", 0))
        limit = self.edge[:, LEVEL] + (threshold - _EDGE_SCORE) * self.tail[:, LEVEL]
        distance = np.empty_like(level)
        for end in range(_FOLLOW_EVERY - done, level.shape[-1] + _FOLLOW_EVERY, _FOLLOW_EVERY):
            block = slice(max(0, end - _FOLLOW_EVERY), end)
            distance[..., block] = np.maximum(np.abs(level[..., block] - baseline[..., None]) - leeway[..., None], 0)
            if end <= level.shape[-1]:
                known = ~np.isnan(level[..., end - 1])
                calm = np.where(known, distance[..., end - 1] <= limit * widening[..., end - 1], calm)
                stride = leeway + self.slew * _FOLLOW_EVERY
                baseline = baseline + np.where(known & calm, (level[..., end - 1] - baseline).clip(-stride, stride), 0)
                baseline = baseline.clip(-self.reach, self.reach)
                leeway = np.where(calm, self.leeway * ~known, leeway)
        phase = np.array((done + level.shape[-1]) % _FOLLOW_EVERY)
        arrays |= {"baseline": baseline, "calm": calm, "leeway": leeway, "phase": phase}
        return distance


def spread_of_steps(recordings: Sequence[np.ndarray]) -> np.ndarray:
    """Of each channel's traits; NaN for one with no values."""
    value, weight = np.concatenate(recordings, 3)[:, 0]
    with warnings.catch_warnings(action="ignore"):
        return np.nanstd(value / weight, 1)


def _with_errors_twice(traits: np.ndarray) -> np.ndarray:
    return np.concatenate([traits, traits[..., SHAPE:]], -1)


def _drift(weighted: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The slew and the leeway for (2, channels, steps) levels, and whether their drift is beyond chance.

    Drift is how much more the four quarters differ than noise explains.
    """
    _, channels, steps = weighted.shape
    blocks = steps // (4 * _SPANS[0])  # in a quarter
    if blocks < 3:
        return np.zeros(channels), np.zeros(channels), np.zeros(channels, bool)
    total, weight = weighted[..., : 4 * blocks * _SPANS[0]].reshape(2, channels, 4 * blocks, -1).sum(-1)
    means = total / weight
    noise = np.nanvar(np.diff(means), 1) / (2 * blocks)
    drift = np.sqrt(np.nanvar(np.nanmean(means.reshape(channels, 4, blocks), -1), 1, ddof=1) - noise)
    drift = np.where(drift > _LEAST_EDGES[LEVEL], drift, 0)
    share = np.nan_to_num(drift**2 / np.nanvar(means, 1)).clip(max=1)  # of the level's variation that is drift
    return 4 * drift / (steps / 4), 10 * drift * share, drift**2 > 5 * noise
