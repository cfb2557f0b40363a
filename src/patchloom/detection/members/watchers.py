"""The members that a normal has beside level and shape, and their verdict on each channel."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from patchloom.detection.members.base import Method, Scale, Steps
from patchloom.detection.members.cycles import Calendar, Rhythm
from patchloom.detection.members.relations import MOST_FEATURES, Relations
from patchloom.detection.members.snapshots import Snapshot
from patchloom.errors import InputError
from patchloom.runtime.memory import Memory

RELATION, CYCLE, SNAPSHOT = "relation", "cycle", "snapshot"


class Verdict(NamedTuple):
    """Each is (streams, channels, steps)."""

    score: np.ndarray
    measure: np.ndarray  # what the score is about: 0 for the channel's mean, 1 for its spread, or as in `Evidence`
    expected: np.ndarray  # the value of that, scaled as the network's input is


@dataclass(frozen=True)
class Watchers:
    relations: tuple[Relations, Scale] | None = None
    calendar: tuple[Calendar, Scale] | None = None
    rhythm: tuple[Rhythm, Scale] | None = None
    snapshot: tuple[Snapshot, Scale] | None = None

    @classmethod
    def fit(
        cls,
        parts: Sequence[Steps],
        wanted: Collection[str],
        named: bool,
        drifts: np.ndarray,
        step_seconds: float | None,
    ) -> tuple["Watchers", dict[str, np.ndarray]]:
        """Also each member's (statistics, steps) scores on steps left out. Members that are `named` must apply."""
        found: dict[str, Any] = {}
        if SNAPSHOT in wanted:
            found["snapshot"] = Snapshot.fit(parts)
        if RELATION in wanted and 2 <= len(drifts) <= MOST_FEATURES:
            found["relations"] = Relations.fit(parts, drifts, named)
        if CYCLE in wanted:
            found["calendar"] = Calendar.fit(parts, step_seconds)
            found["rhythm"] = None if found["calendar"] else Rhythm.fit(parts, step_seconds)
        found = {field: fitted for field, fitted in found.items() if fitted is not None}
        scores = {_NAMES[field]: scale.scores(sizes) for field, (_, scale, sizes) in found.items()}
        for name, need in _NEEDS.items():
            if named and name in wanted and name not in scores:
                raise InputError(f"the member {name} needs {need}; leave it out of members")
        return cls(**{field: fitted[:2] for field, fitted in found.items()}), scores

    def __iter__(self) -> Iterator[tuple[str, Method, Scale]]:
        return (
            (name, pair[0], pair[1]) for field, name in _NAMES.items() if (pair := getattr(self, field)) is not None
        )

    def verdicts(self, steps: Steps, memory: Memory) -> dict[str, Verdict]:
        return {name: _verdict(method, scale, steps, memory) for name, method, scale in self}


_NAMES = {"relations": RELATION, "calendar": CYCLE, "rhythm": CYCLE, "snapshot": SNAPSHOT}
_NEEDS = {RELATION: f"2 to {MOST_FEATURES:,} channels that vary", CYCLE: "a cycle that the normal data shows twice"}


def _verdict(method: Method, scale: Scale, steps: Steps, memory: Memory) -> Verdict:
    (sizes, expected, measures), about, channels = method.evidence(steps, memory), method.about, steps.samples.shape[1]
    scores = scale.scores(sizes)
    if about[-1] < 0:  # a joint score goes to the features that stand out most
        joint, scores, expected, about = scores[:, -1:], scores[:, :-1], expected[:, :-1], about[:-1]
        scores = np.maximum(scores, joint * (scores + 1e-9) / (scores.max(1, keepdims=True) + 1e-9))
    # Each channel takes its highest statistic. They are laid out as (channels, the most that one has).
    order = np.argsort(about % channels, kind="stable")
    owner = about[order] % channels
    rank = np.arange(len(about)) - np.searchsorted(owner, owner)
    table = np.full((channels, rank.max() + 1), len(about))
    table[owner, rank] = order
    scores, expected = (np.concatenate([each, each[:, :1] * 0], 1) for each in (scores, expected))
    best = table[np.arange(channels)[:, None], scores[:, table].argmax(2)]
    score, value = (np.take_along_axis(each, best, 1) for each in (scores, expected))
    return Verdict(score, np.append(about // channels if measures is None else measures, 0)[best], value)
