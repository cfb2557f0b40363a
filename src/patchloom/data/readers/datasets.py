"""`read_dataset`: labelled data in each of the layouts that it comes in."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from patchloom.data.dataset import Dataset, annotated_segments, label_key, label_runs, one_per_case
from patchloom.data.readers.archives import is_archive, read_archive
from patchloom.data.readers.files import find_recordings, holds_traces, read_table
from patchloom.data.readers.manifests import is_manifest, read_manifest
from patchloom.data.readers.options import ReadOptions, find_column, require_column
from patchloom.data.readers.paths import (
    PathLike,
    are_paths,
    class_folders,
    is_path,
)
from patchloom.data.readers.pieces import training_pieces
from patchloom.data.readers.recordings import as_recording, from_table, sampled_recordings, split_by
from patchloom.data.readers.tables import is_table, marks_anomalies, tidy
from patchloom.data.recording import Recording, as_floats, check_channels
from patchloom.errors import InputError, listed
from patchloom.feedback import few_notes, note

Columns = tuple[str | None, str | None]  # of the label and the group


def read_dataset(
    source: PathLike | Sequence[PathLike] | pd.DataFrame,
    label: str | None = None,
    group: str | None = None,
    *,
    classes: Sequence[Any] | Mapping[Any, Any] | None = None,
    background: Any = None,
    **options: Any,
) -> Dataset:
    """Read tables with a label column, a folder per class, a manifest, or a `.ts` or UCR `.tsv` file.

    `label` and `group` name columns; columns called "label" and "group" are used by default. `classes` selects
    labels, or merges them as `{label: class}`. `background` is a class for unlabelled time. Other options are those
    of `read`.

    >>> read_dataset(pd.DataFrame({"x": [0.1, 0.2, 0.9, 0.8], "state": ["off", "off", "on", "on"]}), label="state")
    Dataset(2 cases in 1 recordings)
    """
    reading = ReadOptions(**options)
    if is_table(source):
        table = tidy(source, "the table")
        data = _labelled_table(table, *_columns(table, label, group, "the table"), reading, "the table", False)
    else:
        with few_notes():
            data = _read_labelled(source, label, group, reading)
    data.segments = data.segments.assign(label=typed(data.segments["label"]), group=typed(data.segments["group"]))
    unlabelled = data.segments["label"].isna()
    if not unlabelled.all():
        data = data.with_background(background) if background is not None else data
        data = _without_unlabelled(data, background)
    if classes is not None:
        data = data.with_classes(classes)
    asked = {"label": label, "group": group, "classes": classes, "background": background}
    data.read_options = {key: value for key, value in asked.items() if value is not None}
    return data


def _without_unlabelled(data: Dataset, background: Any) -> Dataset:
    unlabelled = data.segments["label"].isna()
    if background is not None:
        return data.with_segments(data.segments.assign(label=data.segments["label"].astype(object).fillna(background)))
    if unlabelled.any():
        note(f"{unlabelled.sum():,} stretches have no label, and are left out; background gives them a class")
    return data.with_segments(data.segments[~unlabelled].assign(label=typed(data.segments["label"][~unlabelled])))


def typed(column: pd.Series) -> pd.Series:
    """Whole numbers where all are spelled as such; otherwise exactly as written, so "007" stays "007"."""
    if column.dtype.kind != "O" or column.isna().any():
        return column
    keys = {value: label_key(value) for value in column.unique()}
    whole = all(key.lstrip("-").isdecimal() and len(key) < 19 and str(int(key)) == key for key in keys.values())
    # An accent may be spelled as a character of its own, which must not make another class.
    composed = {value: normalize("NFC", value) if isinstance(value, str) else value for value in keys}
    return column.map(keys).astype(np.int64) if whole else column.map(composed)


def as_dataset(X: Any, y: Any = None, groups: Any = None) -> Dataset:
    """Whatever a user may pass to `fit`. An array of two axes is (cases, time), as in scikit-learn."""
    if isinstance(X, Dataset):
        if y is not None or groups is not None:
            raise InputError("a Dataset carries its own labels and groups; pass neither y nor groups with it")
        return X
    if are_paths(X) and y is None:
        return read_dataset(X)
    if is_table(X) and not isinstance(X, Recording) and y is not None:  # a row per instant, and so a label
        table = tidy(X, "X")
        columns = {"label": one_per_case("y", y, len(table)), "group": one_per_case("groups", groups, len(table))}
        labelled = table.assign(**columns)
        return _labelled_table(labelled, "label", None if groups is None else "group", ReadOptions(), "X", False)
    if is_table(X) or is_path(X) or isinstance(X, dict):
        return Dataset([X], y, groups)
    if not isinstance(X, list | tuple):
        if getattr(X, "ndim", 0) == 3:
            check_channels(X.shape[1], "X")
        X = as_floats(X, "X")
        if X.ndim not in (2, 3):
            raise InputError(f"X must have shape (cases, channels, time) or (cases, time), got {X.shape}")
    with few_notes():
        return Dataset(X, y, groups)


def read_cases(source: PathLike | Sequence[PathLike], group: str | None, **options: Any) -> Dataset:
    """Read data to predict: the cases of a manifest or an archive, else each file (and `group` in it, if present)."""

    def columns(table: pd.DataFrame, source: str) -> Columns:
        return None, find_column(group or "group", list(table))

    with few_notes():
        files = find_recordings(source)
        return _merged([_read_file(file, columns, [group or "group"], ReadOptions(**options)) for file in files])


def read_faults(
    source: PathLike | Sequence[PathLike] | pd.DataFrame,
    label: str | None = None,
    group: str | None = None,
    *,
    labelled: bool = True,
    **options: Any,
) -> Dataset:
    """Read data for a detector. Time with no label is normal, and so is a whole file that lacks the label column.

    With `labelled`, some file must have the column that `label` names.
    """
    if is_table(source):
        return read_dataset(source, label, group, **options)
    with few_notes():
        data = _read_labelled(source, label, group, ReadOptions(**options), optional_label=True)
    if label and labelled and data.segments["label"].isna().all():
        raise InputError(f"no file has a column {label} with labels; there is {listed(data.recordings[0].channels)}")
    data.read_options = {key: value for key, value in {"label": label, "group": group}.items() if value}
    return data


def _read_labelled(
    source: Any, label: str | None, group: str | None, options: ReadOptions, optional_label: bool = False
) -> Dataset:
    # A file named twice would be on both sides of a split.
    files = list({file.resolve(): file for file in find_recordings(source)}.values())
    if (
        label is None
        and not optional_label  # a detector's folders may as well be machines or days
        and not any(map(is_archive, files))
        and (folders := class_folders(files, [source] if is_path(source) else source))
    ):
        if group is not None:
            raise InputError("class folders have no group column; list the files in a manifest with path, label, group")
        parts = [(each, label) for file, label in folders.items() for each in sampled_recordings(file, options)]
        return Dataset(*map(list, zip(*parts, strict=True)))

    def columns(table: pd.DataFrame, source: str) -> Columns:
        if optional_label and label and find_column(label, list(table)) is None:
            return None, _columns(table, None, group, source)[1]
        return _columns(table, label, group, source)

    return _merged(
        [_read_file(file, columns, [label or "label", group or "group"], options, not optional_label) for file in files]
    )


def _read_file(
    file: Path,
    columns: Callable[[pd.DataFrame, str], Columns],
    as_text: list[str],
    options: ReadOptions,
    annotated: bool = False,
) -> Dataset:
    """With `annotated`, an instrument's file is labelled by its own annotations, and is a group of its own."""
    if holds_traces(file):
        recordings = sampled_recordings(file, options)
        if annotated and recordings[0].annotations is not None:
            return Dataset(recordings, [annotated_segments(recordings[0])], [file.stem])
        return Dataset(recordings)
    pieces = None if is_archive(file) else training_pieces(file, options, list(map(str.casefold, as_text)))
    if pieces is not None:
        return _merged(
            [_labelled_table(own, *columns(own, str(file)), options, str(file), from_file=True) for own in pieces]
        )
    if is_archive(file):
        cases, labels = read_archive(file)
        data = Dataset([_archive_case(case, options, f"{file}, case {i}") for i, case in enumerate(cases)], labels)
    elif is_manifest(table := read_table(file, ["path", "start", "end", "at", *map(str.casefold, as_text)])):
        data = read_manifest(file, table, *columns(table, str(file)), options, annotated)
    else:
        return _labelled_table(table, *columns(table, str(file)), options, str(file), from_file=True)
    data.listed = True
    return data


def _merged(parts: list[Dataset]) -> Dataset:
    data, tables, recordings = parts[0], [], list[Recording]()
    for part in parts:
        tables.append(part.segments.assign(recording=part.segments["recording"] + len(recordings)))
        recordings += part.recordings
    data.recordings, data.segments = recordings, pd.concat(tables, ignore_index=True)
    return data


def _archive_case(case: np.ndarray, options: ReadOptions, source: str) -> Recording:
    plain = options.channels is None and options.exclude is None and options.missing is None
    return as_recording(case if plain else pd.DataFrame(case.T), options, source)


def _columns(table: pd.DataFrame, label: str | None, group: str | None, source: str) -> Columns:
    names = list(table)
    marks = next((name for name in names if marks_anomalies(name, table) and "point" not in name.casefold()), None)
    return (
        require_column("label", label, names, source) if label else find_column("label", names) or marks,
        require_column("group", group, names, source) if group else find_column("group", names),
    )


def _labelled_table(
    table: pd.DataFrame, label: str | None, group: str | None, options: ReadOptions, source: str, from_file: bool
) -> Dataset:
    """A recording for each group, and a case for each run of one label."""
    reserved = list(dict.fromkeys(name for name in (label, group) if name))
    recordings, runs, groups = [], [], []
    for name, rows, part in split_by(table, group, source) if group else [(None, table, source)]:
        recording, columns = from_table(rows, options, part, reserved, from_file)
        labels = columns[label] if label else pd.Series(None, range(len(recording)), object)
        runs.append(label_runs(labels))
        recordings.append(recording)
        groups.append(name)
    return Dataset(recordings, runs, groups)
