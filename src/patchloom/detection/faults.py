"""Which parts of a detector's data are labelled as faults."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.labels import label_key, label_runs, one_per_case
from patchloom.data.recording import Recording
from patchloom.errors import InputError, listed
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.datasets import as_dataset, read_dataset, read_faults
from patchloom.reading.options import ReadOptions
from patchloom.reading.recordings import as_recordings
from patchloom.store.paths import are_paths

_NORMAL = ("0", "false", "no", "normal", "ok", "good", "healthy", "nominal", "baseline")


def with_faults(data: Any, y: Any, groups: Any, options: dict[str, Any]) -> Dataset:
    """`y` has a label for each sample of one recording or of each of several, or one for each recording."""
    if isinstance(data, Dataset):
        return as_dataset(data, y, groups)
    if y is None and (are_paths(data) or isinstance(data, pd.DataFrame)):
        return read_faults(data, **options)
    if isinstance(data, pd.DataFrame):  # the labels must be sorted with the rows
        columns = {"label": one_per_case("y", y, len(data))}
        return read_dataset(data.assign(**columns), **options | {"label": "label"})
    recordings = as_recordings(data, ReadOptions(**options))
    if y is None or (len(y) == len(recordings) and np.ndim(next(iter(y))) == 0):
        return Dataset(recordings, y, groups)
    labels = [y] if np.ndim(next(iter(y), 0)) == 0 else list(y)
    if [len(part) for part in labels] != (lengths := [len(recording) for recording in recordings]):
        raise InputError(
            f"y needs a label for each of the {listed(lengths)} samples, but has {listed(map(len, labels))}"
        )
    return Dataset(recordings, [label_runs(pd.Series(part)) for part in labels], groups)


def machines_in(data: Dataset) -> list[Recording]:
    """Its recordings, each with its group as `series`."""
    groups = data.segments.drop_duplicates("recording").set_index("recording")["group"].dropna()
    return [
        replace(each, series=groups[index]) if index in groups else each for index, each in enumerate(data.recordings)
    ]


def faulty(data: Dataset, normal: Sequence[Any] | None = None) -> np.ndarray:
    """For each case, whether its label is other than normal. A case with no label is normal."""
    labels = data.segments["label"]
    keys = labels.dropna().map(label_key).str.casefold() if labels.notna().any() else pd.Series(dtype="str")
    known = keys.isin(_NORMAL if normal is None else [label_key(label).casefold() for label in normal])
    if len(keys) and not known.any() and (normal is not None or keys.nunique() > 1) and not _leaves_time_free(data):
        raise InputError(
            f"none of the labels {listed(labels.dropna().unique())} means normal running; name it with normal"
        )
    return (~known).reindex(labels.index, fill_value=False).to_numpy(bool)


def _leaves_time_free(data: Dataset) -> bool:
    return bool((data.segments["end"] - data.segments["start"]).sum() < sum(map(len, data.recordings)))


def truths(data: Dataset, normal: Sequence[Any] | None = None) -> list[np.ndarray]:
    """For each row of each recording, whether it lies in a fault."""
    truth = [np.zeros(len(recording), bool) for recording in data.recordings]
    for recording, start, end in data.segments.loc[faulty(data, normal), ["recording", "start", "end"]].to_numpy():
        truth[recording][start : max(end, start + 1)] = True
    return truth


def normal_starts(data: Dataset, normal: Sequence[Any] | None = None) -> list[int]:
    """For each recording, the rows before its first fault."""
    lengths = [int(truth.argmax()) if truth.any() else len(truth) for truth in truths(data, normal)]
    if not any(lengths):
        raise InputError("no recording starts with normal running; name the label that means it with normal")
    return lengths
