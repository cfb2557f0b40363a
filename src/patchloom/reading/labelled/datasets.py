"""`read_dataset`: labelled data in each of the layouts that it comes in."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from patchloom.data.labels import label_runs, one_per_case, one_spelling, typed
from patchloom.data.recording import Recording, as_floats, check_channels
from patchloom.data.shaft import Shaft
from patchloom.data.units import split_unit
from patchloom.errors import InputError, check_positive, listed
from patchloom.feedback import few_notes, note
from patchloom.reading.files import find_recordings, holds_traces, naming, open_traces, read_table
from patchloom.reading.formats.archives import is_archive, read_archive
from patchloom.reading.labelled.dataset import Dataset, annotated_segments
from patchloom.reading.numbers import parse_numbers
from patchloom.reading.options import ReadOptions, find_column, require_column
from patchloom.reading.pieces import training_pieces
from patchloom.reading.recordings import as_recording
from patchloom.reading.roles import find_label
from patchloom.reading.table import Table, as_table, is_table
from patchloom.reading.tables import table_parts
from patchloom.store.paths import PathLike, are_paths, class_folders, is_path

Source: TypeAlias = PathLike | Sequence[PathLike] | pd.DataFrame
_MANIFEST_COLUMNS = ("path", "start", "end", "at", "rate", *Shaft._fields)

_alone = ContextVar("alone", default=False)


class _Wanted(NamedTuple):
    """Where the labels and the groups are to come from."""

    label: str | None
    group: str | None
    purpose: str = "classes"  # "faults": a file may lack the labels. "answers": none are read, and it may lack groups
    classes: Any = None

    def columns(self, table: Table) -> tuple[str | None, str | None]:
        names, label = table.names, None
        lacks_label = self.label and not find_column(self.label, names)
        if self.purpose == "classes" or (self.purpose == "faults" and not lacks_label):
            label = find_label(table, self.label)
        if self.group and self.purpose != "answers":
            return label, require_column("group", self.group, names, table.source)
        return label, find_column(self.group or "group", names)

    def as_text(self, options: ReadOptions) -> list[str]:
        return [name.casefold() for name in (self.label or "label", self.group or "group", *options.named_columns())]


def read_dataset(
    source: Source,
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
    data = _read(source, _Wanted(label, group, classes=classes), ReadOptions(**options))
    labels = data.segments["label"] if classes is not None else one_spelling(data.segments["label"])
    data.segments = data.segments.assign(label=typed(labels), group=typed(one_spelling(data.segments["group"])))
    if not data.segments["label"].isna().all():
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


@contextmanager
def without_manifests() -> Iterator[None]:
    """For files from others, which must not lead to the files of this machine."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def read_cases(source: Source, group: str | None, **options: Any) -> Dataset:
    """Read data to predict: the cases of a manifest or an archive, else each file, and each device in it."""
    return _read(source, _Wanted(None, group, "answers"), ReadOptions(**options))


def read_faults(
    source: Source, label: str | None = None, group: str | None = None, *, labelled: bool = True, **options: Any
) -> Dataset:
    """Read data for a detector. Time with no label is normal, and so is a whole file that lacks the label column.

    With `labelled`, some file must have the column that `label` names.
    """
    data = _read(source, _Wanted(label, group, "faults"), ReadOptions(**options))
    if label and labelled and data.segments["label"].isna().all():
        raise InputError(f"no file has a column {label} with labels; there is {listed(data.recordings[0].channels)}")
    data.segments = data.segments.assign(group=one_spelling(data.segments["group"]))
    data.read_options = {key: value for key, value in {"label": label, "group": group}.items() if value}
    return data


def has_a_case_per_row(X: Any, y: Any = None) -> bool:
    """Whether a table is scikit-learn's (cases, time), as a `Pipeline` passes it, not a row for each instant."""
    if not isinstance(X, pd.DataFrame) or X.shape[1] < 4 or not all(kind.kind in "iuf" for kind in X.dtypes):
        return False
    stem, first = re.fullmatch(r"(.*?)(\d*)", str(X.columns[0]), re.DOTALL).groups()  # type: ignore[union-attr]
    if first not in ("0", "1") or list(map(str, X.columns)) != [f"{stem}{int(first) + at}" for at in range(X.shape[1])]:
        return False
    if y is None or (stem.rpartition("__")[2], first) == ("x", "0") or len(X) < 2 * X.shape[1]:  # sklearn uses x0
        return True
    # Along time, labels rarely change and neighbouring values are close.
    labels, values = np.ravel(y), X.iloc[:2000].to_numpy(np.float64)
    if len(np.unique(labels.astype(str))) < len(labels) / 4 and np.mean(labels[1:] != labels[:-1]) > 0.25:
        return True
    along_rows, along_columns = (np.nanmean(np.abs(np.diff(values, axis=axis))) for axis in (1, 0))
    return bool(X.shape[1] >= 16 and along_rows < 0.7 * along_columns)


def as_dataset(X: Any, y: Any = None, groups: Any = None, **options: Any) -> Dataset:
    """Whatever a user may pass to `fit`. An array of two axes is (cases, time), as in scikit-learn."""
    if isinstance(X, Dataset):
        if y is not None or groups is not None:
            raise InputError("a Dataset carries its own labels and groups; pass neither y nor groups with it")
        return X
    if are_paths(X) and y is None:
        return read_dataset(X, **options)
    reading = ReadOptions(**options)
    X = X.to_numpy() if y is not None and has_a_case_per_row(X, y) else X
    if is_table(X) and y is not None:  # a row per instant, so y has a label per instant
        table = as_table(X, "X")
        columns = {"label": one_per_case("y", y, len(table)), "group": one_per_case("groups", groups, len(table))}
        cells = table.cells.assign(**columns) if groups is not None else table.cells.assign(label=columns["label"])
        return _of_table(replace(table, cells=cells), _Wanted("label", None), reading)
    if is_table(X) or is_path(X) or isinstance(X, dict | Recording):
        X = [X]
    elif not isinstance(X, list | tuple):
        if getattr(X, "ndim", 0) == 3:
            check_channels(X.shape[1], "X")
        X = as_floats(X, "X")
        if X.ndim not in (2, 3):
            raise InputError(f"X must have shape (cases, channels, time) or (cases, time), got {X.shape}")
    with few_notes():
        return Dataset([as_recording(case, reading, f"case {index}") for index, case in enumerate(X)], y, groups)


def _read(source: Any, wanted: _Wanted, options: ReadOptions) -> Dataset:
    if is_table(source):
        return _of_table(as_table(source, "the table"), wanted, options)
    files = find_recordings(source)
    if wanted.purpose != "answers":  # a file named twice would count twice
        files = list({file.resolve(): file for file in files}.values())
    folders: dict[Path, str] = {}
    # For a detector, folders may be machines or days rather than classes.
    if wanted.purpose == "classes" and wanted.label is None and not any(map(is_archive, files)):
        stand_ins = {file / "part" if file.is_dir() and not holds_traces(file) else file: file for file in files}
        found = class_folders(list(stand_ins), [source] if is_path(source) else source)
        folders = {stand_ins[file]: name for file, name in found.items()}
    with few_notes():
        if folders:
            return _of_folders(folders, wanted, options)
        return _merged([_of_file(file, wanted, options) for file in files])


def _of_folders(folders: dict[Path, str], wanted: _Wanted, options: ReadOptions) -> Dataset:
    """Each file's folder is its class, unless the files state their own in a column called label."""
    parts = [_of_file(file, wanted._replace(label="label", purpose="faults"), options) for file in folders]
    stated = [part.segments["label"].notna().any() for part in parts]
    if any(stated):
        pairs = {(name, label) for part, name in zip(parts, folders.values(), strict=True) for label in part.labels}
        if not all(stated):
            files = list(folders)
            raise InputError(
                f"{files[stated.index(True)]} has a label column, but {files[stated.index(False)]} has only its "
                "folder; give every file that column, or none"
            )
        if not len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}):  # else the two agree
            return _merged(parts)
    for part, name in zip(parts, folders.values(), strict=True):
        part.segments["label"] = name
    return _merged(parts)


def _of_file(file: Path, wanted: _Wanted, options: ReadOptions) -> Dataset:
    if is_archive(file):
        cases, labels = read_archive(file)
        data = Dataset([_archive_case(case, options, f"{file}, case {i}") for i, case in enumerate(cases)], labels)
        data.listed = True
        return data
    as_text = wanted.as_text(options)
    if (pieces := training_pieces(file, options, as_text)) is not None:
        parts = [_of_table(part, wanted, options) if isinstance(part, Table) else Dataset([part]) for part in pieces]
        return _merged(parts)
    if holds_traces(file):
        return _of_traces(file, wanted, options)
    table = read_table(file, ["path", "start", "end", "at", *as_text])
    paths = find_column("path", table.names)
    if paths is not None and table.kinds[paths] == "O":
        if _alone.get():
            raise InputError(f"{file} is a manifest, which names other files; send each recording itself")
        return _of_manifest(file, table, wanted, options)
    return _of_table(table, wanted, options)


def _of_traces(file: Path, wanted: _Wanted, options: ReadOptions) -> Dataset:
    """Take labels from an array of labels, or else from the annotations, which makes the file one group."""
    with naming(file):
        traces = open_traces(file)
        for column in (wanted.label or "label", wanted.group or "group")[wanted.purpose == "answers" :]:
            if (table := traces.table_with(column, str(file))) is not None:
                return _of_table(table, wanted, options)
        recording = traces.whole(options, str(file))
    if wanted.purpose == "classes" and recording.annotations is not None:
        return Dataset([recording], [annotated_segments(recording, wanted.classes)], [file.stem])
    return Dataset([recording])


def _of_table(table: Table, wanted: _Wanted, options: ReadOptions) -> Dataset:
    """A recording for each group and device, and a case for each run of one label."""
    label, group = wanted.columns(table)
    parts = table_parts(table, options, label, group)
    recordings, groups = [part.recording for part in parts], [part.group if group else None for part in parts]
    if not label:
        return Dataset(recordings, None, groups)
    # Spellings are joined first, or a row in another spelling would become a separate case.
    labels = [part.labels if wanted.classes is not None else one_spelling(part.labels) for part in parts]
    return Dataset(recordings, [label_runs(column) for column in labels], groups)


def _merged(parts: list[Dataset]) -> Dataset:
    if all(part.is_bare and not part.listed for part in parts):
        return Dataset([recording for part in parts for recording in part.recordings])
    data, counts = parts[0], np.cumsum([0, *(len(part.recordings) for part in parts)])
    segments = pd.concat([part.segments for part in parts], ignore_index=True)
    segments["recording"] += counts[:-1].repeat([len(part) for part in parts])
    data.recordings, data.segments = [recording for part in parts for recording in part.recordings], segments
    return data


def _archive_case(case: np.ndarray, options: ReadOptions, source: str) -> Recording:
    plain = options.channels is None and options.exclude is None and options.missing is None
    return as_recording(case if plain else pd.DataFrame(case.T), options, source)


def _of_manifest(file: Path, manifest: Table, wanted: _Wanted, options: ReadOptions) -> Dataset:
    """A manifest is a table with the `path` of a recording and its label on each row."""
    if {"label", "answer"} <= set(manifest.names):  # `evaluate` wrote it, so it has the usual column names
        own = (name and find_column(name, manifest.names) for name in (wanted.label, wanted.group))
        wanted = _Wanted(next(own), next(own), *wanted[2:])
    label, group = wanted.columns(manifest)
    manifest.account.announce(str(file))
    table = manifest.cells.dropna(how="all")
    roles = {role: find_column(role, list(table)) for role in _MANIFEST_COLUMNS} | {"label": label, "group": group}
    in_rpm = [name for name in table if (split_unit(name)[1] or "").casefold() == "rpm" and name != label]
    roles["rpm"] = roles["rpm"] or (in_rpm[0] if len(in_rpm) == 1 else None)
    rows = pd.DataFrame({"label": None} | {role: table[name] for role, name in roles.items() if name}, table.index)
    if (blank := rows["path"].isna()).any():
        raise InputError(f"{file}: row {blank.idxmax() + 1} has no path")
    # Another spelling of a path is still the same recording, and must stay on one side of a split.
    paths = {path: file.parent / path.replace("\\", "/") for path in rows["path"].unique()}
    same_file = rows["path"].map({path: str(full.resolve()) for path, full in paths.items()})

    recordings, labels, devices = [], [], dict[str, Recording]()
    for _, entries in rows.groupby(same_file, sort=False):
        path = entries["path"].iloc[0]
        rates = _numbers(entries, "rate", file)
        if len(rates) > 1:
            raise InputError(f"{file} gives {path} several rates: {listed(rates)}")
        try:
            recording = _listed(paths[path], replace(options, rate=rates[0] if rates else options.rate), devices)
        except InputError as error:
            raise InputError(f"{file}, row {entries.index[0] + 1}: {error}") from error
        recordings.append(replace(recording, shaft=_shaft(entries, file)))
        has_spans = bool({"start", "at"} & set(entries))
        if label is None and wanted.purpose == "classes" and recording.annotations is not None and not has_spans:
            marks = annotated_segments(recording).assign(group=entries["group"].iloc[0] if group else Path(path).stem)
            entries = marks.set_axis(entries.index[:1].repeat(len(marks)))
        labels.append(entries)
    data = Dataset(recordings, labels)
    # Cases keep the manifest's order, so that predictions line up with its rows.
    order = pd.concat(labels).index.argsort(kind="stable")
    data = data.with_segments(data.segments.iloc[order])
    data.listed = True
    speeds = _numbers(rows, "rpm", file)
    data.rpm = float(pd.Series(speeds).median()) if speeds else None
    return data


def _listed(path: Path, options: ReadOptions, devices: dict[str, Recording]) -> Recording:
    """A file, or one machine in a file as results name it: "runs.csv (engine 3)". `devices` are those read so far."""
    if path.exists() or not (match := re.fullmatch(r"(.+\.\w+) \((.+)\)", str(path))):
        return as_recording(path, options)
    if str(path) not in devices:
        table = read_table(Path(match[1]), options.named_columns())
        group = next((name for name in table.names if match[2].startswith(f"{name} ")), None)
        devices |= {part.recording.source: part.recording for part in table_parts(table, options, group=group)}
    if str(path) not in devices:
        raise InputError(f"{match[1]} has no {match[2]}")
    return devices[str(path)]


def _shaft(entries: pd.DataFrame, file: Path) -> Shaft:
    values = {name: found for name in Shaft._fields if (found := _numbers(entries, name, file))}
    for name, found in values.items():
        if max(found) > 1.02 * min(found):
            note(f"{file} gives {entries['path'].iloc[0]} several values of {name}, so their median is taken")
    return Shaft.of({name: float(np.median(found)) for name, found in values.items()})


def _numbers(rows: pd.DataFrame, column: str, file: Path) -> list[float]:
    if column not in rows:
        return []
    cells = rows[column].dropna().drop_duplicates()
    numbers = parse_numbers(cells, ReadOptions())[0]
    spelled = [cell if pd.isna(number) else number for cell, number in zip(cells, numbers, strict=True)]
    return [check_positive(f"{column} in {file}", value) for value in dict.fromkeys(spelled)]
