"""Splits that never leak: by group, else by recording, else by time with a gap. Never at random."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.labels import spelling_key, subtract
from patchloom.data.recording import Recording
from patchloom.errors import InputError, listed
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.photos import Photos

_OPENING = 64  # samples by which copies are looked for


@dataclass(frozen=True)
class Split:
    """Two tables of segments, numbered as the dataset's recordings are."""

    train: pd.DataFrame
    test: pd.DataFrame
    by: str  # "group", "recording" or "time"


def folds(data: Dataset, count: int, window: int, rate: float | None, stratify: bool) -> list[Split]:
    """Up to `count` splits whose test parts do not overlap. No window of one side touches one of the other."""
    segments = _without_copies(data)
    classes = pd.factorize(segments["label"])[0] if stratify else np.zeros(len(segments), np.int64)
    confined = segments.groupby(classes)["recording"].nunique() == 1
    groups = segments["group"].map({group: spelling_key(group) for group in segments["group"].unique()})
    if groups.nunique() > 1:
        # Groups that hold copies of one case stay together, if that leaves any to hold out.
        units = joined_units(groups, segments["recording"].astype(str) + "/" + segments["start"].astype(str))
        units = units if units.nunique() > 1 else groups
        by, tests = "group", _by_unit(segments, units, classes, count)
    elif confined.mean() < 0.5:
        by, tests = "recording", _by_unit(segments, segments["recording"], classes, count)
    else:
        by, tests = "time", _by_time(segments, classes, count)
    splits = [_apart(data, segments, test, window, rate, by) for test in tests if len(test)]
    return [split for split in splits if len(split.train)]


def hold_out(data: Dataset, parts: int, window: int, rate: float | None, stratify: bool) -> Split | None:
    """About one part in `parts`: the last fold among those that leave the most classes on both sides."""

    def classes_kept(split: Split) -> tuple[int, int]:
        return (split.train["label"].nunique(), split.test["label"].nunique()) if stratify else (0, 0)

    return max(reversed(folds(data, parts, window, rate, stratify)), key=classes_kept, default=None)


def hold_out_groups(data: Dataset, groups: Sequence[Any], window: int, rate: float | None) -> Split:
    segments = _without_copies(data)
    return _apart(data, segments, segments[in_groups(segments["group"], groups)], window, rate, "group")


def _without_copies(data: Dataset) -> pd.DataFrame:
    """The segments, with those of a copy moved to the recording that it copies. A split then cannot part the two."""
    alike: dict[bytes, list[int]] = {}
    originals = np.arange(len(data.recordings))
    for index in np.argsort([-len(recording) for recording in data.recordings], kind="stable"):
        recording = data.recordings[index]
        opening = recording.main.values[:, :_OPENING].tobytes()
        earlier = alike.setdefault(opening, [])
        originals[index] = next((other for other in earlier[:20] if _copies(recording, data.recordings[other])), index)
        earlier += [index] if originals[index] == index else []
    if (originals == np.arange(len(originals))).all():
        return data.segments
    return data.segments.assign(recording=originals[data.segments["recording"]]).drop_duplicates()


def _copies(recording: Recording, longer: Recording) -> bool:
    """Whether it is the other one, or its start. A sensor that reads one value throughout is like any other such."""
    if len(recording.tracks) != len(longer.tracks) or not (np.diff(recording.main.values[:, :10_000]) != 0).any():
        return False
    pairs = zip(recording.tracks, longer.tracks, strict=True)
    return all(np.array_equal(track.values, other.values[:, : len(track)], equal_nan=True) for track, other in pairs)


def joined_units(units: pd.Series, contents: pd.Series) -> pd.Series:
    """A number for each unit, which is the same for units that share any of their contents."""
    unit, content = pd.factorize(units)[0], pd.factorize(contents)[0]
    while not np.array_equal(
        least := pd.Series(unit).groupby(content).transform("min").groupby(unit).transform("min"), unit
    ):
        unit = least.to_numpy()
    return pd.Series(unit, units.index)


def in_groups(column: pd.Series, groups: Sequence[Any]) -> np.ndarray:
    if column.isna().all():
        raise InputError("test groups are named, but the data has no groups; name their column with group")
    keys, wanted = column.map(spelling_key), set(map(spelling_key, groups))
    if unknown := sorted(wanted - set(keys)):
        raise InputError(f"there is no group {listed(unknown)}; the groups are {listed(column.unique(), 40)}")
    if keys.isin(wanted).all():
        raise InputError("every group is a test group, which leaves nothing to train on")
    return keys.isin(wanted).to_numpy()


def _apart(
    data: Dataset, segments: pd.DataFrame, test: pd.DataFrame, window: int, rate: float | None, by: str
) -> Split:
    margins = np.ceil(window * data.rows_per_sample(rate)[test["recording"]]).astype(np.int64)
    return Split(subtract(segments, test, margins), test, by)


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


def photo_units(photos: Photos) -> pd.Series:
    """A number for each photo, which is the same within a group and for copies."""
    return joined_units(photos.table["group" if photos.grouped else "digest"], photos.table["digest"])


def photo_folds(photos: Photos, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training and test rows of up to `count` folds. A group, or the copies of a photo, stay together."""
    table = photos.table
    fold = deal(photo_units(photos), pd.factorize(table["label"])[0], count)
    splits = [(np.flatnonzero(fold != index), np.flatnonzero(fold == index)) for index in range(count)]
    return [(train, test) for train, test in splits if len(test) and table["label"].iloc[train].nunique() > 1]
