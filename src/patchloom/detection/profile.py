"""How each trait varies in normal running, and how unusual a new value of it is."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from patchloom.detection.members.base import EDGE_SCORE, GAUSSIAN_EDGE, GAUSSIAN_TAIL, UNWATCHED, tail_score
from patchloom.detection.traits import AMPLITUDE, LEVEL, PEAK_ERROR, SHAPE, Smoothing
from patchloom.runtime.memory import Memory

_SPANS = (8, 16, 32, 64)  # steps. The longer ones are for a level or amplitude that swings in a slow cycle.
_LASTING = 32  # steps. Each error is also averaged over this many, for faint faults, if the data holds 8 such spans.
# The least edges of the level, the amplitude, the peak error, the wave error and a band, however clean the signal.
_LEAST_EDGES = (0.05, 0.02, 0.2, 0.02, 0.05)
_FOLLOW_EVERY = 16  # steps


@dataclass(frozen=True)
class Profile:
    """A score is about -ln of the chance of so large a deviation in normal running, so all traits compare."""

    # (channels, traits)
    span: np.ndarray  # the steps that a trait is averaged over
    centre: np.ndarray
    edge: np.ndarray  # the deviation that 95% of normal values stay within
    tail: np.ndarray  # the mean excess of the others
    looseness: np.ndarray  # how much wider single steps scatter than their mean does
    # (channels,), zero unless the level drifted in normal running
    slew: np.ndarray  # the most that the baseline moves in a step
    reach: np.ndarray  # the furthest that it ever moves
    leeway: np.ndarray  # how far off the baseline may be at the start, or after a gap

    @classmethod
    def measure(cls, recordings: Sequence[np.ndarray], std_with_trained: np.ndarray) -> "Profile":
        """From the weighted traits of normal recordings, each (2, 1, channels, steps, traits).

        Their errors are those on held-out steps. `std_with_trained` is the `std_of_steps` with the trained steps too.
        It flatters the network, but covers behaviour that the held-out part happens to lack.
        """
        plain = recordings[0].shape[-1]
        lasting = np.sum([recording[1, 0, :, :, SHAPE].sum(1) for recording in recordings], 0).max() >= 8 * _LASTING
        recordings = [_with_errors_twice(recording) for recording in recordings] if lasting else recordings
        value, weight = np.concatenate(recordings, 3)[:, 0]
        channels, _, traits = value.shape
        floor = np.array(_LEAST_EDGES)[np.minimum(np.arange(plain), len(_LEAST_EDGES) - 1)]
        floor = _with_errors_twice(floor)[:traits]

        def means(span: np.ndarray, upto: int | None = None) -> tuple[np.ndarray, np.ndarray]:
            parts = [Smoothing(span)(recording[..., :upto], Memory()) for recording in recordings]
            mean, unknown = np.concatenate(parts, 3)[:, 0]
            return mean, unknown

        def std_of(mean: np.ndarray, unknown: np.ndarray) -> np.ndarray:
            """Only means with no more missing steps than usual count."""
            return np.nanstd(np.where(unknown <= np.nanmedian(unknown, 1, keepdims=True) + 1e-6, mean, np.nan), 1)

        with warnings.catch_warnings(action="ignore"):  # a trait with no values gives NaN, and is not watched
            known = (weight > 0).sum(1)
            centre = value.sum(1) / weight.sum(1)
            step_std = np.fmax(std_of_steps(recordings), _with_errors_twice(std_with_trained)[:, :traits])
            span = np.full((channels, traits), _SPANS[0])
            span[:, PEAK_ERROR], span[:, plain:] = 1, _LASTING
            cost = np.stack([std_of(*means(np.full((channels, SHAPE), length), SHAPE)) for length in _SPANS])
            for index, length in enumerate(_SPANS):  # averaging noise alone gains the root of the span
                cost[index] = np.fmax(cost[index], floor[:SHAPE] / GAUSSIAN_EDGE) * length**0.5 * 1.3**index
                cost[index][(known[:, :SHAPE] < 30 * length) & (index > 0)] = np.inf
            span[:, : AMPLITUDE + 1] = np.array(_SPANS)[cost.argmin(0)]

            mean, unknown = means(span)
            std = np.fmax(std_of(mean, unknown), floor / GAUSSIAN_EDGE)
            looseness = np.fmax(step_std / std - 1, 0)
            deviation = np.abs(mean - centre[:, None]) / (1 + looseness[:, None] * unknown)
            edge = np.fmax(np.nanquantile(deviation, 0.95, axis=1), floor)
            # Errors are measured on the held-out part alone, whose few means may by chance lie close together.
            edge[:, SHAPE:] = np.fmax(edge, GAUSSIAN_EDGE * step_std / span**0.5 * (known < 30 * span))[:, SHAPE:]
            excess = deviation - edge[:, None]
            tail = np.fmax(np.nanmean(np.where(excess > 0, excess, np.nan), 1), edge * GAUSSIAN_TAIL)
            inflation = np.sqrt(1 + 4 * span / known)
            edge, tail = (np.where(known >= 8, bound * inflation, UNWATCHED) for bound in (edge, tail))
            slew, leeway, certain = _drift(max(recordings, key=lambda recording: recording.shape[3])[:, 0, :, :, LEVEL])
            smooth = np.nan_to_num(np.minimum(std / step_std, 1)[:, LEVEL] ** 2)
        # A smooth, drifting level shows only a few of its swings in training, so it gets more room. A noisy one is
        # followed more slowly, since much of what looks like its drift is noise.
        tail[:, LEVEL] *= 1 + 2 * smooth**6 * certain
        slew *= smooth
        # Where the drift may be chance, following it for ever would hide slow wear.
        reach = np.where(certain, UNWATCHED, 3 * edge[:, LEVEL])
        return cls(span, np.nan_to_num(centre), edge, tail, looseness, slew, reach, leeway)

    def __post_init__(self) -> None:
        per_trait = {array.shape for array in (self.centre, self.edge, self.tail, self.looseness)}
        per_channel = {array.shape for array in (self.slew, self.reach, self.leeway)}
        if (per_trait, per_channel) != ({self.span.shape}, {self.span.shape[:1]}) or self.span.dtype.kind != "i":
            raise ValueError("the parts of its profile differ in shape")
        if not 1 <= self.span.min() <= self.span.max() <= _SPANS[-1]:
            raise ValueError("its profile has an impossible span")

    @property
    def drifts(self) -> np.ndarray:
        """The channels whose level drifted beyond chance."""
        return (self.reach >= UNWATCHED) & (self.slew > 0)


class Scorer:
    """A profile's scores along a stream. Constants are worked out once, since a live step is mostly overhead."""

    def __init__(self, profile: Profile, plain: int) -> None:
        """`plain` is the number of traits, before any errors come twice."""
        self.profile, self._smoothed, self._drifts = profile, Smoothing(profile.span), bool(profile.slew.any())
        self._columns = _with_errors_twice(np.arange(plain))[: profile.span.shape[1]]
        self._centre, self._edge, self._tail, self._looseness = (
            array[:, None] for array in (profile.centre, profile.edge, profile.tail, profile.looseness)
        )
        of_one_step = profile.edge * (1 + profile.looseness * (np.arange(len(self._columns)) < SHAPE))
        self._scatter = of_one_step[:, None, self._columns] / GAUSSIAN_EDGE

    def __call__(
        self, weighted: np.ndarray, memory: Memory, threshold: float, baselines: list[np.ndarray] | None = None
    ) -> np.ndarray:
        """(streams, channels, steps, traits); 0 where a trait is unknown. `baselines` is given any that drift."""
        mean, unknown = self._smoothed(weighted.take(self._columns, -1), memory)
        offset, widening = mean - self._centre, 1 + self._looseness * unknown
        stale = self._stale(weighted, offset)
        if self._drifts:
            offset[..., LEVEL], followed = self._from_baseline(
                offset[..., LEVEL], widening[..., LEVEL], memory, threshold
            )
            if baselines is not None:
                baselines.append(followed)
        return tail_score(np.fmax((np.abs(offset) - stale) / widening, 0), self._edge, self._tail)

    def _stale(self, weighted: np.ndarray, offset: np.ndarray) -> np.ndarray:
        """The part of a mean's offset that newer steps no longer show, so that an alarm ends with its cause.

        A level or an amplitude is checked against its newest step, and a lasting error against its short mean. Short
        means of errors stand, since knocks come and go from step to step.
        """
        newer, weight = offset.take(self._columns, -1), weighted[1, ..., :SHAPE]
        newest = weighted[0, ..., :SHAPE] / (weight if weight.all() else np.where(weight > 0, weight, np.nan))
        newer[..., :SHAPE] = newest - self._centre[..., :SHAPE]
        return np.fmax((offset - newer) * np.sign(offset) - self._scatter, 0)

    def _from_baseline(
        self, level: np.ndarray, widening: np.ndarray, memory: Memory, threshold: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The distance from a baseline, and that baseline. It follows a drift slowly, and never during an alarm."""
        profile, shape, arrays = self.profile, level.shape[:2], memory.arrays
        baseline, calm = arrays.get("baseline", np.zeros(shape)), arrays.get("calm", np.ones(shape, bool))
        leeway, done = arrays.get("leeway", profile.leeway + np.zeros(shape)), int(arrays.get("phase", 0))
        limit = profile.edge[:, LEVEL] + (threshold - EDGE_SCORE) * profile.tail[:, LEVEL]
        distance, followed = np.empty((2, *level.shape))
        for end in range(_FOLLOW_EVERY - done, level.shape[-1] + _FOLLOW_EVERY, _FOLLOW_EVERY):
            block = slice(max(0, end - _FOLLOW_EVERY), end)
            distance[..., block] = np.maximum(np.abs(level[..., block] - baseline[..., None]) - leeway[..., None], 0)
            followed[..., block] = baseline[..., None]
            if end <= level.shape[-1]:
                known = ~np.isnan(level[..., end - 1])
                calm = np.where(known, distance[..., end - 1] <= limit * widening[..., end - 1], calm)
                stride = leeway + profile.slew * _FOLLOW_EVERY
                baseline = baseline + np.where(known & calm, (level[..., end - 1] - baseline).clip(-stride, stride), 0)
                baseline = baseline.clip(-profile.reach, profile.reach)
                leeway = np.where(calm, profile.leeway * ~known, leeway)
        phase = np.array((done + level.shape[-1]) % _FOLLOW_EVERY)
        arrays |= {"baseline": baseline, "calm": calm, "leeway": leeway, "phase": phase}
        return distance, followed


def std_of_steps(recordings: Sequence[np.ndarray]) -> np.ndarray:
    """The standard deviation of each channel's traits; NaN for one with no values."""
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
