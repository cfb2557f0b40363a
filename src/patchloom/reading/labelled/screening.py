"""What is taken out of labelled data before training: copies of the label, and the few files that lack a channel."""

from collections import Counter
from copy import copy

import numpy as np
import pandas as pd

from patchloom.data.labels import one_spelling
from patchloom.data.schema import commonest_channels
from patchloom.data.units import name_key
from patchloom.errors import InputError, listed
from patchloom.feedback import note
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.options import ReadOptions


def screened(data: Dataset, classes: bool) -> Dataset:
    """`classes` says that the labels are classes, and not numbers."""
    data, first = copy(data), data.recordings[0]
    data.segments = data.segments.assign(**{name: one_spelling(data.segments[name]) for name in ("label", "group")})
    if not first.named or first.main.events:
        return data
    data = _without_odd_files(data, classes)
    asked = ReadOptions(channels=first.read_options.get("channels"))
    names = [name for name in data.recordings[0].main.names if not asked.names_channel(name)]
    copies = [name for name in names if _copies_label(data, name, classes)]
    if len(copies) in (0, len(data.recordings[0].channels)):  # if all do, nothing else could be meant as the input
        return data
    note(f"{listed(copies)} only repeats the label, so it is no input; to use it all the same, name it in channels")
    data.recordings = [recording.without(copies) for recording in data.recordings]
    return data


def _without_odd_files(data: Dataset, classes: bool) -> Dataset:
    usual = set(map(name_key, commonest_channels(data.recordings).channels))
    lacking = [usual - set(map(name_key, recording.channels)) for recording in data.recordings]
    odd = np.array(list(map(bool, lacking)))
    kept = data.segments[~odd[data.segments["recording"]]]
    # Irregular readings differ from case to case, and too many odd files are no accident.
    if not odd.any() or odd.mean() > 0.25 or any(len(recording.tracks) > 1 for recording in data.recordings):
        return data
    sources = listed((recording.source for recording, is_odd in zip(data.recordings, odd, strict=True) if is_odd), 5)
    absent = listed(Counter(name for names in lacking for name in names))
    if classes and kept["label"].nunique() < data.segments["label"].nunique():
        raise InputError(f"{sources} has no channel {absent}, which the others have; give it as exclude")
    note(f"{sources} has no channel {absent}, which the others have, and is left out")
    return data.with_segments(kept)


def _copies_label(data: Dataset, channel: str, classes: bool) -> bool:
    """Whether a channel has one value for each label, and not the same for all; or is the number in another unit."""
    levels, segments = [], data.segments.iloc[:: 1 + len(data) // 2000]
    for recording, start, end in segments[["recording", "start", "end"]].to_numpy():
        if channel not in data.recordings[recording].main.names:
            return False
        values = data.recordings[recording][channel][start : max(end, start + 1)]
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        if low < high:
            return False
        levels.append(low)
    pairs = pd.DataFrame({"label": segments["label"].to_numpy(), "level": levels}).dropna()
    if pairs["level"].nunique() < 2:
        return False
    if classes or (segments["end"] - segments["start"]).median() > 1:
        return bool(pairs.groupby("label")["level"].nunique().max() == 1)
    return bool(abs(pd.to_numeric(pairs["label"], errors="coerce").corr(pairs["level"])) > 0.999999)
