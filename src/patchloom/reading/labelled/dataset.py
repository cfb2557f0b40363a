"""Labelled recordings."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.grid import same_rate
from patchloom.data.labels import label_key, one_per_case, spelled_as, subtract
from patchloom.data.lengths import duration_seconds
from patchloom.data.recording import Recording
from patchloom.errors import InputError, listed
from patchloom.reading.recordings import as_recording

COLUMNS = ["recording", "start", "end", "label", "group"]


class Dataset:
    """Recordings with a label for each, or with a table of `start`, `end` (or `at`) and `label` for each.

    Bounds are 0-based samples with `end` excluded, durations ("2.5s") or timestamps. A group (a machine, a person)
    is never on both sides of a split. Each labelled segment is a case: a row of `segments`.

    >>> Dataset([np.zeros((3, 500))], [pd.DataFrame({"start": [0, 300], "end": [200, 500], "label": ["a", "b"]})])
    Dataset(2 cases in 1 recordings)
    """

    def __init__(self, recordings: Sequence[Any], labels: Any = None, groups: Any = None) -> None:
        self.recordings = [as_recording(item, source=f"case {index}") for index, item in enumerate(recordings)]
        self.rpm: float | None = None
        self.listed = False  # whether a manifest or an archive set out the cases
        self.read_options: dict[str, Any] = {}  # how `read_dataset` found the labels
        self.whole: Dataset | None = None  # where this is the training part of a split: all the data
        count = len(self.recordings)
        if not count:
            raise InputError("there are no recordings")
        groups = one_per_case("groups", groups, count)
        if isinstance(labels, list | tuple) and labels and all(isinstance(item, pd.DataFrame) for item in labels):
            if len(labels) != count:
                raise InputError(f"there are {count} recordings but {len(labels)} tables of labels")
            tables = [
                segments_of(recording, table).assign(recording=index, group=table.get("group", groups[index]))
                for index, (recording, table) in enumerate(zip(self.recordings, labels, strict=True))
            ]
            self.segments = pd.concat(tables, ignore_index=True)[COLUMNS]
        else:
            ends = [len(recording) for recording in self.recordings]
            labels = one_per_case("labels", labels, count)
            cases = {"recording": np.arange(count), "start": 0, "end": ends, "label": labels, "group": groups}
            self._cases = cases

    @cached_property
    def segments(self) -> pd.DataFrame:
        """Made on first use, since the datasets of many small files are merged without it."""
        return pd.DataFrame(self._cases)

    @property
    def is_bare(self) -> bool:
        """Whether each case is a whole recording, with no label and no group."""
        cases = None if "segments" in vars(self) else self._cases
        return cases is not None and all(cell is None for name in ("label", "group") for cell in cases[name])

    def __len__(self) -> int:
        return len(self.segments)

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} cases in {self.segments['recording'].nunique():,} recordings)"

    @property
    def labels(self) -> np.ndarray:
        return self.segments["label"].to_numpy()

    @property
    def groups(self) -> np.ndarray | None:
        return self.segments["group"].to_numpy() if self.segments["group"].notna().any() else None

    def rows_per_sample(self, rate: float | None) -> np.ndarray:
        """For each recording, how many of its rows make one sample at `rate`."""
        rates = [recording.rate for recording in self.recordings]
        return np.array([each / rate if each and rate and not same_rate(each, rate) else 1.0 for each in rates])

    def with_segments(self, segments: pd.DataFrame) -> "Dataset":
        """Other cases in the same recordings, which are shared. Recordings with no case are left out."""
        other = copy(self)
        used, numbers = np.unique(segments["recording"].to_numpy(np.int64), return_inverse=True)
        other.recordings = [self.recordings[index] for index in used]
        other.segments = segments.assign(recording=numbers).reset_index(drop=True)
        return other

    def part(self, segments: pd.DataFrame) -> "Dataset":
        """The training part of a split. A model fitted on it follows the recipe that all the data calls for."""
        other = self.with_segments(segments)
        other.whole = self
        return other

    def with_rate(self, rate: float | None) -> "Dataset":
        other = copy(self)
        other.recordings = [recording.with_rate(rate) for recording in self.recordings]
        return other

    def with_classes(self, classes: Sequence[Any] | Mapping[Any, Any]) -> "Dataset":
        """Keep the listed labels, or keep and rename them with `{label: class}`."""
        names = {label_key(label): classes[label] if isinstance(classes, Mapping) else None for label in classes}
        labels = spelled_as(self.segments["label"], classes)
        keys = labels.map(label_key)
        if not keys.isin(names).any():
            raise InputError(f"no case is labelled {listed(names)}; the labels are {listed(keys.unique())}")
        kept = self.segments.assign(label=labels)[keys.isin(names)]
        return self.with_segments(kept.assign(label=keys.map(names)) if isinstance(classes, Mapping) else kept)

    def with_background(self, label: Any) -> "Dataset":
        """Give all unlabelled time this label."""
        ends = [len(recording) for recording in self.recordings]
        first = self.segments.drop_duplicates("recording")
        whole = first.assign(start=0, end=np.array(ends)[first["recording"]], label=label)
        return self.with_segments(pd.concat([self.segments, subtract(whole, self.segments, 0)]))

    def check_labelled(self) -> None:
        unlabelled = self.segments["label"].isna()
        if unlabelled.all():
            raise InputError("the data has no labels: pass y, or name the label column with label")
        if unlabelled.any():
            raise InputError(f"these cases have no label: {listed(np.flatnonzero(unlabelled))}")
        ungrouped = self.segments["group"].isna()
        if ungrouped.any() and not ungrouped.all():
            sources = [self.recordings[index].source for index in self.segments["recording"][ungrouped].unique()]
            raise InputError(f"other cases have a group, but some in {listed(sources, 3)} have none")


def segments_of(recording: Recording, table: pd.DataFrame) -> pd.DataFrame:
    """A table of labelled spans or points, with its bounds as rows of the recording."""
    if "label" not in table:
        raise InputError(f"the labels of {recording.source} need a label column; they have {listed(table.columns)}")
    length = len(recording)
    if "at" in table:
        start = end = _rows(recording, table["at"], -1)
    else:
        blank = pd.Series(None, table.index, object)
        start, end = _rows(recording, table.get("start", blank), 0), _rows(recording, table.get("end", blank), length)
    # An end counted from 1, or a rounded time, may lie one sample too far.
    outside = (start < 0) | (start >= length) | (end > length + 1) | ((end <= start) & ("at" not in table))
    if outside.any():
        row = outside.argmax()
        raise InputError(
            f"a label covers samples {start[row]:,} to {end[row]:,} of {recording.source}, which has {length:,}. "
            "Bounds are 0-based samples with the end excluded, durations such as '2.5s', or timestamps"
        )
    return pd.DataFrame({"start": start, "end": end.clip(max=length), "label": table["label"]}, table.index)


def _rows(recording: Recording, bounds: pd.Series, default: int) -> np.ndarray:
    if bounds.dtype.kind in "iu" and not bounds.hasnans:
        return bounds.to_numpy(np.int64)
    rows = [default if pd.isna(bound) else _row(recording, bound) for bound in bounds.tolist()]
    return np.array([min(max(row, -(2**62)), 2**62) for row in rows], np.int64)  # which is outside any recording


def _row(recording: Recording, bound: Any) -> int:
    if isinstance(bound, str) and re.fullmatch(r"[1-9]\d{0,2}([.,' ]\d{3})+", bound):
        if bound.count(".") == 1:
            raise InputError(f"the bound {bound} in {recording.source} may be thousands or seconds; write it in full")
        return int(re.sub(r"\D", "", bound))
    if isinstance(bound, int | float) or re.fullmatch(r"\s*-?[\d.]+\s*", str(bound)):
        if not re.fullmatch(r"-?\d+", label_key(bound)):
            raise InputError(f"the bound {bound} in {recording.source} is not a sample; for seconds write '{bound}s'")
        return int(label_key(bound))
    seconds = bound.total_seconds() if isinstance(bound, pd.Timedelta) else duration_seconds(str(bound))
    if seconds is not None:
        if recording.rate is None:
            raise InputError(f"the bound {bound} needs the sampling rate of {recording.source}: give rate")
        return recording.main.row(seconds + float(recording.main.seconds(np.array(0))))
    stamp = pd.to_datetime(bound, format="ISO8601", errors="coerce")
    if pd.isna(stamp):
        raise InputError(f"the bound {bound!r} is not a sample, a duration ('2.5s') or a timestamp (2024-01-31 12:00)")
    if recording.clock.origin is None:
        raise InputError(f"the bound {bound} is a timestamp, but {recording.source} has no dates")
    return recording.main.row(recording.clock.seconds(stamp))


def annotated_segments(recording: Recording, classes: Any = None) -> pd.DataFrame:
    """A file's own annotations as a table of labels: its spans or its points, whichever `classes` names more of.

    By default they are the spans, unless they are the rhythms beside a record's beats.
    """
    marks, last = recording.annotations, len(recording) - 1
    assert marks is not None
    start, end = (np.array([recording.main.row(seconds) for seconds in marks[name]]) for name in ("start", "end"))
    spans, points = (end > start) & (end > 0) & (start <= last), (end == start) & (start >= 0) & (start <= last)
    if beats := points.any() and recording.source.lower().endswith(".hea"):
        marks = marks.assign(label=marks["label"].mask(spans, marks["label"].str.removeprefix("(")))
    named = [len(set(marks["label"][kind]) & set(map(label_key, classes or ()))) for kind in (spans, points)]
    if named[0] > named[1] or (named[0] == named[1] and spans.any() and not beats):
        return pd.DataFrame({"start": start.clip(0), "end": end.clip(max=last + 1), "label": marks["label"]})[spans]
    return pd.DataFrame({"at": start, "label": marks["label"]})[points]
