"""A manifest: a table with the `path` of a recording and its label on each row."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from patchloom.errors import InputError, check_positive, listed
from patchloom.reading.labelled.dataset import Dataset, annotated_segments
from patchloom.reading.numbers import parse_numbers
from patchloom.reading.options import ReadOptions, find_column
from patchloom.reading.recordings import as_recording
from patchloom.reading.table import Table

COLUMNS = ("path", "start", "end", "at", "rate", "rpm")


def is_manifest(table: Table) -> bool:
    column = find_column("path", table.names)
    return column is not None and table.cells[column].dtype.kind == "O"


def read_manifest(
    file: Path, manifest: Table, label: str | None, group: str | None, options: ReadOptions, annotated: bool
) -> Dataset:
    manifest.account.announce(str(file))
    table = manifest.cells.dropna(how="all")
    roles = {role: find_column(role, list(table)) for role in COLUMNS} | {"label": label, "group": group}
    rows = pd.DataFrame({"label": None} | {role: table[name] for role, name in roles.items() if name}, table.index)
    if (blank := rows["path"].isna()).any():
        raise InputError(f"{file}: row {blank.idxmax() + 1} has no path")
    # Another spelling of a path is still the same recording, and must stay on one side of a split.
    paths = {path: file.parent / path.replace("\\", "/") for path in rows["path"].unique()}
    same_file = rows["path"].map({path: str(full.resolve()) for path, full in paths.items()})

    recordings, labels = [], []
    for _, entries in rows.groupby(same_file, sort=False):
        path = entries["path"].iloc[0]
        rates = _numbers(entries, "rate", file)
        if len(rates) > 1:
            raise InputError(f"{file} gives {path} several rates: {listed(rates)}")
        try:
            recordings.append(as_recording(paths[path], replace(options, rate=rates[0] if rates else options.rate)))
        except InputError as error:
            raise InputError(f"{file}, row {entries.index[0] + 1}: {error}") from error
        recording, has_spans = recordings[-1], bool({"start", "at"} & set(entries))
        if label is None and annotated and recording.annotations is not None and not has_spans:
            marks = annotated_segments(recording).assign(group=entries["group"].iloc[0] if group else Path(path).stem)
            entries = marks.set_axis(entries.index[:1].repeat(len(marks)))
        labels.append(entries)
    data = Dataset(recordings, labels)
    # Cases keep the manifest's order, so that predictions line up with its rows.
    order = pd.concat(labels).index.argsort(kind="stable")
    data = data.with_segments(data.segments.iloc[order])
    speeds = _numbers(rows, "rpm", file)
    data.rpm = float(pd.Series(speeds).median()) if speeds else None
    return data


def _numbers(rows: pd.DataFrame, column: str, file: Path) -> list[float]:
    if column not in rows:
        return []
    cells = rows[column].dropna().drop_duplicates()
    numbers = parse_numbers(cells, ReadOptions())[0]
    spelled = [cell if pd.isna(number) else number for cell, number in zip(cells, numbers, strict=True)]
    return [check_positive(f"{column} in {file}", value) for value in dict.fromkeys(spelled)]
