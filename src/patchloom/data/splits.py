"""Splits that never leak: by group, else by recording, else by time with a gap. Never at random."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.dataset import Dataset, label_key, subtract
from patchloom.errors import InputError, listed


@dataclass(frozen=True)
class Split:
    """Two tables of segments, numbered as the dataset's recordings are."""

    train: pd.DataFrame
    test: pd.DataFrame
    by: str  # "group", "recording" or "time"


def folds(data: Dataset, count: int, window: int, rate: float | None, stratify: bool) -> list[Split]:
    """Up to `count` splits whose test parts do not overlap. No window of one side touches one of the other."""
    segments = data.segments
    classes = pd.factorize(segments["label"])[0] if stratify else np.zeros(len(segments), np.int64)
    confined = segments.groupby(classes)["recording"].nunique() == 1
    if segments["group"].nunique() > 1:
        by, tests = "group", _by_unit(segments, segments["group"], classes, count)
    elif confined.mean() < 0.5:
        by, tests = "recording", _by_unit(segments, segments["recording"], classes, count)
    else:
        by, tests = "time", _by_time(segments, classes, count)
    splits = [_apart(data, test, window, rate, by) for test in tests if len(test)]
    return [split for split in splits if len(split.train)]


def hold_out(data: Dataset, parts: int, window: int, rate: float | None, stratify: bool) -> Split | None:
    """About one part in `parts`: the last fold among those that leave the most classes on both sides."""

    def classes_kept(split: Split) -> tuple[int, int]:
        return (split.train["label"].nunique(), split.test["label"].nunique()) if stratify else (0, 0)

    return max(reversed(folds(data, parts, window, rate, stratify)), key=classes_kept, default=None)


def hold_out_groups(data: Dataset, groups: Sequence[Any], window: int, rate: float | None) -> Split:
    return _apart(data, data.segments[in_groups(data.segments["group"], groups)], window, rate, "group")


def in_groups(column: pd.Series, groups: Sequence[Any]) -> np.ndarray:
    if column.isna().all():
        raise InputError("test groups are named, but the data has no groups; name their column with group")
    keys, wanted = column.map(label_key), set(map(label_key, groups))
    if unknown := sorted(wanted - set(keys)):
        raise InputError(f"there is no group {listed(unknown)}; the groups are {listed(keys.unique(), 40)}")
    if keys.isin(wanted).all():
        raise InputError("every group is a test group, which leaves nothing to train on")
    return keys.isin(wanted).to_numpy()


def _apart(data: Dataset, test: pd.DataFrame, window: int, rate: float | None, by: str) -> Split:
    margins = np.ceil(window * data.rows_per_sample(rate)[test["recording"]]).astype(np.int64)
    return Split(subtract(data.segments, test, margins), test, by)


def _by_unit(segments: pd.DataFrame, units: pd.Series, classes: np.ndarray, count: int) -> list[pd.DataFrame]:
    fold = deal(units, classes, count)
    return [segments[fold == index] for index in range(count)]


def deal(units: pd.Series, classes: np.ndarray, count: int) -> np.ndarray:
    """A fold for each case. Whole units go evenly within each one's rarest class, in runs: neighbours are alike."""
    unit = pd.factorize(units)[0]
    units_per_class = pd.Series(unit).groupby(classes).nunique().to_numpy()
    rarity = np.argsort(np.argsort(units_per_class, kind="stable"))
    stratum = pd.Series(rarity[classes]).groupby(unit).min().to_numpy()
    order = np.argsort(stratum, kind="stable")
    dealt = np.arange(len(order)) % count
    fold = np.empty_like(dealt)
    fold[order] = dealt[np.lexsort((dealt, stratum[order]))]
    return fold[unit]


def _by_time(segments: pd.DataFrame, classes: np.ndarray, count: int) -> list[pd.DataFrame]:
    """Cut the time of each class into equal stretches."""
    order = np.lexsort((segments["start"], segments["recording"]))
    segments, classes = segments.iloc[order], classes[order]
    span = segments["end"] - segments["start"]
    weight = span.clip(lower=1)  # a point counts as one sample
    before, total = weight.groupby(classes).cumsum() - weight, weight.groupby(classes).transform("sum")
    tests = []
    for index in range(count):
        low, high = ((total * edge // count - before).clip(0, weight) for edge in (index, index + 1))
        part = segments.assign(start=segments["start"] + low, end=segments["start"] + np.minimum(high, span))
        tests.append(part[high > low])
    return tests
