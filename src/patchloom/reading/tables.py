"""From a table to a recording for each device in it."""

import re
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from patchloom.data.account import Account
from patchloom.data.labels import one_spelling
from patchloom.data.recording import Recording
from patchloom.errors import InputError, listed
from patchloom.reading.categories import with_categories
from patchloom.reading.devices import codes_of, follow_each_other, rows_of_each
from patchloom.reading.joining import side_by_side, with_chosen
from patchloom.reading.long import long_recording
from patchloom.reading.options import ReadOptions
from patchloom.reading.roles import Roles, assign_roles
from patchloom.reading.table import Table
from patchloom.reading.timing.dates import holds_dates
from patchloom.reading.wide import Rows, wide_recordings


class Part(NamedTuple):
    """The rows of one device."""

    recording: Recording
    group: Any  # its value in the group column, or else in the device column; None if there is neither
    labels: pd.Series | None  # for each of the recording's rows


def one_recording(table: Table, options: ReadOptions) -> Recording:
    return table_parts(table, options, by_device=False)[0].recording


def table_parts(
    table: Table, options: ReadOptions, label: str | None = None, group: str | None = None, by_device: bool = True
) -> list[Part]:
    """A part for each `group` and each device. Without `by_device`, devices that overlap in time are refused."""
    if blocks := _blocks(table):
        if label or group:
            raise InputError(f"{table.source} has several time columns, so its {label or group} is of no one time")
        unfiltered = replace(options, channels=None, exclude=None)
        joined = side_by_side([one_recording(block, unfiltered) for block in blocks], [""] * len(blocks), table.source)
        return [Part(with_chosen(replace(joined, account=table.account + joined.account), options), None, None)]
    table, options = with_categories(table, options)
    roles = assign_roles(table, options, label, group)
    table, devices = roles.table, roles.devices
    if not roles.variable and roles.tags:
        raise several_devices(table, roles.tags[0])
    if devices and not by_device:
        if not follow_each_other(table.cells, devices, roles.instants):
            raise several_devices(table, devices[0])
        devices = []
    account = table.account.with_fates(roles.fates[name] for name in table.names)
    account.announce(table.source)
    values, places = zip(*_split(table, [*filter(None, [group]), *devices]), strict=True)
    built = map(partial(_long, roles, options), places) if roles.variable else wide_recordings(roles, options, places)
    parts, whole = [], account.with_fates(())
    for value, (source, rows), (recording, kept) in zip(values, places, built, strict=True):
        own, skipped = whole, recording.account.skipped
        if skipped or recording.account.columns:
            recording.account.announce(source)
            own = replace(account, skipped=account.skipped + skipped).with_fates(recording.account.columns)
        labels = table.cells[label].iloc[rows].iloc[kept] if label else None
        parts.append(Part(replace(recording, account=own), value, labels))
    return parts


def _long(roles: Roles, options: ReadOptions, place: tuple[str, Rows]) -> tuple[Recording, Rows]:
    source, rows = place
    table = replace(roles.table.rows(rows), source=source)
    return long_recording(replace(roles, table=table, instants=roles.instants[rows]), options)


def several_devices(table: Table, column: str) -> InputError:
    ids = table.cells[column].dropna().unique()
    return InputError(
        f"{table.source} holds the rows of {len(ids):,} devices or people, by its column {column} ({listed(ids, 4)}). "
        f"Give the rows of one, or name {column} as group (to a forecaster as series, or as variable if it names the "
        "sensors of one machine). If the rows do belong together, give it as exclude"
    )


def _split(table: Table, keys: list[str]) -> list[tuple[Any, tuple[str, Rows]]]:
    """For each combination of the keys: the first key's value, a name for its rows, and their numbers."""
    if not keys:
        return [(None, (table.source, slice(None)))]
    cells = pd.DataFrame({name: one_spelling(table.cells[name]) for name in keys})
    used = np.arange(len(cells))
    if (blank := cells[keys[0]].isna().to_numpy()).any():
        if (lacking := blank & table.cells.notna().any(axis=1).to_numpy()).any():
            raise InputError(f"{table.source}: row {cells.index[lacking.argmax()] + 1:,} has no {keys[0]}")
        used = used[~blank]
    groups, parts = [used[rows] for rows in rows_of_each(codes_of(cells, keys)[used])], []
    for rows, values in zip(groups, cells.iloc[[rows[0] for rows in groups]].itertuples(index=False), strict=True):
        place = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] == len(rows) - 1 else rows
        which = ", ".join(f"{name} {value}" for name, value in zip(keys, values, strict=True))
        parts.append((values[0], (f"{table.source} ({which})", place)))
    return parts


def _blocks(table: Table) -> list[Table]:
    """A table for each block of columns that has its own time column; empty if the table has no such blocks."""
    names = table.names
    if len(names) < 4 or not (stem := re.search(r"time|stamp|^x_value|^t\b|^t_", names[0], re.IGNORECASE)):
        return []
    starts = [place for place, name in enumerate(names) if re.search(rf"(?<![a-z]){re.escape(stem[0])}", name, re.I)]
    widths = set(np.diff(starts).tolist())
    if len(widths) != 1 or starts[0] or not 2 <= min(widths) <= len(names) - starts[-1]:
        return []
    clocks = [table.cells[names[place]].dropna() for place in starts]
    numeric = {clock.dtype.kind in "iuf" for clock in clocks}
    is_clock = (lambda clock: clock.is_monotonic_increasing) if numeric == {True} else holds_dates
    tell_time = all(len(clock) > 1 and is_clock(clock) for clock in clocks)
    if not tell_time or all(clock.equals(clocks[0]) for clock in clocks):
        return []
    parts = (table.cells.iloc[:, first:end] for first, end in zip(starts, [*starts[1:], None], strict=True))
    return [replace(table, cells=part, account=Account()) for part in parts]
