"""What a member reads, and how its statistics are brought to the detector's one scale by blocked cross-validation."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from patchloom.runtime.memory import Memory
from patchloom.runtime.sessions import Session

EDGE_SCORE = 3.0  # -ln of the 5% of normal values that lie beyond the edge
GAUSSIAN_EDGE, GAUSSIAN_TAIL = 1.96, 1 / 5.2  # the edge in standard deviations; the mean excess beyond it, in edges
UNWATCHED = 1e30
FOLDS = 5


@dataclass(frozen=True, eq=False)
class Steps:
    samples: np.ndarray  # (streams, channels, steps · stride), scaled as the network's input is
    stride: int
    wall: np.ndarray | None = None  # for each step, seconds since a Monday began, by the wall clock
    graph: Session | None = None  # that measures bursts, where they are not measured in torch

    def __len__(self) -> int:
        return self.samples.shape[-1] // self.stride

    @cached_property
    def features(self) -> np.ndarray:
        """(streams, 2 · channels, steps): each channel's mean, and then each one's standard deviation."""
        patches = self.samples.reshape(*self.samples.shape[:2], -1, self.stride)
        present = ~np.isnan(patches)
        count = present.sum(-1)
        mean = np.where(present, patches, 0).sum(-1) / np.where(count > 0, count, np.nan)
        squares = np.square(np.where(present, patches - mean[..., None], 0)).sum(-1)
        return np.concatenate([mean, np.sqrt(squares / np.where(count >= 0.75 * self.stride, count, np.nan))], 1)


class Evidence(NamedTuple):
    """For (streams, statistics, steps). Each statistic is about one of the `features`, or -1 for all of them."""

    size: np.ndarray  # larger is more unusual; NaN if unknown
    expected: np.ndarray  # the value that its feature should have had; NaN if there is none
    # For each statistic, its place in `measure_names`, if that is not its feature. From 2 on, `expected` is instead the
    # logarithm of that measure over its usual size.
    measures: np.ndarray | None = None


class Method(Protocol):
    @property
    def about(self) -> np.ndarray:
        """For each statistic, its row of `Steps.features`."""

    def evidence(self, steps: Steps, memory: Memory) -> Evidence: ...


AnyMethod = TypeVar("AnyMethod", bound=Method)


def tail_score(deviation: np.ndarray, edge: np.ndarray, tail: np.ndarray) -> np.ndarray:
    """About -ln of the chance of so large a deviation, for a tail that is exponential beyond the `edge`."""
    return np.where(deviation > edge, (deviation - edge) / tail + EDGE_SCORE, deviation * (EDGE_SCORE / edge))


@dataclass(frozen=True)
class Scale:
    """How each statistic varies on normal steps that its method did not learn from."""

    centre: np.ndarray
    edge: np.ndarray  # 95% of them lie less than this above the centre
    tail: np.ndarray  # the mean excess of the others

    @classmethod
    def of(cls, sizes: np.ndarray, span: int, least_edge: np.ndarray | float) -> "Scale":
        """From (statistics, steps), of which each `span` count as one."""
        with warnings.catch_warnings(action="ignore"):  # a statistic with no values gives NaN, and is not watched
            centre, high = np.nanquantile(sizes, [0.5, 0.95], axis=1)
            edge, known = np.fmax(high - centre, least_edge), (~np.isnan(sizes)).sum(1)
            excess = sizes - (centre + edge)[:, None]
            tail = np.fmax(np.nanmean(np.where(excess > 0, excess, np.nan), 1), 1.3 * GAUSSIAN_TAIL * edge)
            inflation = np.sqrt(1 + 4 * span / known)
        edge, tail = (np.where(known >= 8, bound * inflation, UNWATCHED) for bound in (edge, tail))
        return cls(np.nan_to_num(centre), edge, tail)

    def scores(self, sizes: np.ndarray) -> np.ndarray:
        """0 where a statistic is unknown."""
        return tail_score(np.fmax(sizes - self.centre[:, None], 0), self.edge[:, None], self.tail[:, None])


def blocks(parts: Sequence[Steps], count: int = FOLDS) -> list[np.ndarray]:
    """For each step of each recording, which of `count` stretches of time it lies in."""
    lengths = list(map(len, parts))
    return np.split(np.arange(sum(lengths)) * count // sum(lengths), np.cumsum(lengths)[:-1])


def cross_validated(
    learn: Callable[[list[np.ndarray]], AnyMethod], parts: Sequence[Steps], folds: list[np.ndarray]
) -> tuple[AnyMethod, np.ndarray]:
    """The method learned from all steps, and the (statistics, steps) sizes that it gives each fold left out in turn.

    `learn` is told which steps of each recording it may use.
    """
    whole, numbers = learn([fold >= 0 for fold in folds]), np.concatenate(folds)
    sizes, offsets = np.full((len(whole.about), len(numbers)), np.nan), np.cumsum([0, *map(len, folds)])
    for number in np.unique(numbers):
        method = learn([fold != number for fold in folds])
        for part, fold, offset in zip(parts, folds, offsets, strict=False):
            if len(rows := np.flatnonzero(fold == number)):
                sizes[:, offset + rows] = method.evidence(part, Memory()).size[0][:, rows]
    return whole, sizes


def recent(name: str, values: np.ndarray, keep: int, memory: Memory) -> np.ndarray:
    """(..., time) values after the `keep` before them, which are NaN at the start."""
    memory.arrays.setdefault(name, np.full((*values.shape[:-1], keep), np.nan))
    return memory.with_past(name, values, keep)


def moving_mean(name: str, values: np.ndarray, span: int, memory: Memory, of_known: bool = False) -> np.ndarray:
    """Over the last `span`; NaN where the newest is, or half of them are.

    Unless it is `of_known` values, a missing one counts as 0, so that fewer values are no likelier to alarm.
    """
    both = recent(name, values, span - 1, memory)
    present, count = ~np.isnan(both), values.shape[-1]
    # Added up anew for each step, since a running total would not forget a wild value.
    total, known = (
        sum(each[..., lag : lag + count] for lag in range(span)) for each in (np.nan_to_num(both), 1 * present)
    )
    return total / np.where((2 * known >= span) & present[..., span - 1 :], known if of_known else span, np.nan)
