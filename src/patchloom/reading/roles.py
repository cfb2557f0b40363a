"""The one step that gives each column of a table its role, with the reason.

What the user, the model or the file states comes first. A guess needs both a name and values that fit it.
"""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.account import Fate
from patchloom.data.units import is_known, name_key, split_unit
from patchloom.errors import InputError, listed
from patchloom.reading.devices import codes_of, follow_each_other, is_device_name, names_devices, unnamed_devices
from patchloom.reading.numbers import is_numeric, quality_scheme
from patchloom.reading.options import ReadOptions, find_column, require_column
from patchloom.reading.table import Table
from patchloom.reading.timing.clocks import Times
from patchloom.reading.timing.time_columns import find_time_columns

HEAD_ROWS = 1000  # guesses look at this many rows
_EMPTY, _ROW_NUMBERS, _LIKE_A_LABEL = "it is empty", "it numbers the rows", "it is named like a label"
_UNIT_NAMES = ("unit", "units", "uom", "unit_of_measurement")
_LABEL = re.compile(r"labels?|class")
_ID = re.compile(r"id|.*[ _.-]id|subject|person|participant|patient|user|group|(?-i:.*[a-z](Id|ID))", re.IGNORECASE)
_INDEX = re.compile(r"(#\d+)?|unnamed: \d+|index|idx|#|row")
_SERIAL = re.compile(r".*\b(serial|s/n|sn|imei|firmware|version)([ _.-]?(no|nr|num|number))?\.?|serial_?n\w*")
_ANOMALY = re.compile(r"(is[ _]?)?(anomaly|anomalous|outlier|attack|change[ _]?point)")
_COUNTER = re.compile(
    r"(sample|frame|packet|record|scan|line|seq|sequence|count|counter|step|n|no|nr|num|number)s?"
    r"([ _.#].*|count\w*|index|num\w*|no|seq)?"
)
_QUALITY = re.compile(
    r"(?:(?P<of>.+?)[ _.:/-]*)??(?P<word>quality|qual|qc|status(?: ?_?code)?|(?:is_?)?(?:valid|good)|(?<=[ _.])q)"
)
_VARIABLE = re.compile(
    r"_?(variable|var|parameter|param|entity|tag|sensor|signal|channel|metric|item|key|point|topic|field|name|type|"
    r"measurement|series|unique)([ _]?(id|name|type))?"
)
_VALUE = re.compile(r"_?(value|val|state|reading|measurement|result|y)([ _]?num)?( *[(\[].*)?")


@dataclass
class Roles:
    table: Table  # without its empty rows
    fates: dict[str, Fate] = field(default_factory=dict)
    label: str | None = None
    group: str | None = None  # as stated
    devices: list[str] = field(default_factory=list)  # further columns whose names say that they hold device ids
    tags: list[str] = field(default_factory=list)  # columns that separate devices, judging by their values alone
    times: Times | None = None
    instants: Any = None  # of each row
    variable: str | None = None  # in a long table: the column that names each reading
    readings: list[str] = field(default_factory=list)  # in a long table: the columns that hold the readings
    channels: dict[str, str] = field(default_factory=dict)  # the channel name for each other column that is a channel
    quality: dict[str, tuple[str, str]] = field(default_factory=dict)  # for a column: its quality column and scheme
    unit: str | None = None  # the column that gives each reading's unit

    @property
    def free(self) -> list[str]:
        """The columns that have no role yet."""
        return [name for name in self.table.names if name not in self.fates]

    def give(self, name: str, role: str, reason: str, expected: bool = True) -> None:
        self.fates[name] = Fate(name, role, reason, expected)


def assign_roles(
    table: Table, options: ReadOptions, label: str | None = None, group: str | None = None, live: bool = False
) -> Roles:
    """`label` and `group` are columns of the table. `live` rows are the first of a stream, and may be unreadable."""
    roles = Roles(table, label=label, group=group)
    _stated(roles, options)
    _named_devices(roles, options)
    _time(roles, options, live)
    _long(roles, options)
    _marks_and_units(roles, options)
    _tags(roles, options)
    _channels(roles, options)
    return roles


def find_label(table: Table, label: str | None) -> str | None:
    """The column that is named, or one called label, or one such as anomaly that holds only 0 and 1."""
    if label:
        return require_column("label", label, table.names, table.source)
    marks = (name for name in table.names if _marks_anomalies(table, name) and "point" not in name.casefold())
    return find_column("label", table.names) or next(marks, None)


def is_identifier(name: str) -> bool:
    return bool(_ID.fullmatch(name))


def _marks_anomalies(table: Table, name: str) -> bool:
    return bool(_ANOMALY.fullmatch(name.casefold())) and table.cells[name].dropna().isin([0, 1]).all()


def _is_wanted(name: str, options: ReadOptions) -> bool:
    return options.trained_role(name) == "channel"


def _stated(roles: Roles, options: ReadOptions) -> None:
    for name in roles.table.names:
        trained = options.trained_role(name) if options.trained_roles else None
        if name == roles.label or trained == "label":
            roles.give(name, "label", "it holds the labels")
        elif name == roles.group:
            roles.give(name, "key", "it says what each row is of")
        elif trained == "key":
            roles.give(name, "key", "it gave the groups in training")
            roles.devices.append(name)


def _named_devices(roles: Roles, options: ReadOptions) -> None:
    table = roles.table
    for name in filter(is_device_name, roles.free):
        column = table.cells[name]
        if _is_wanted(name, options) or name in (options.variable, options.value) or options.names_channel(name):
            continue
        is_text = column.dtype.kind not in "biuf"
        if (is_text and (_holds_units(column) or is_numeric(column, options))) or not names_devices(column, is_text):
            continue
        roles.give(name, "key", "it names the device or person")
        if not options.excludes(name):
            roles.devices.append(name)


def _holds_units(column: pd.Series) -> bool:
    if column.name.casefold() not in _UNIT_NAMES or column.dtype.kind in "biuf":
        return False
    units = column.dropna().unique()[:50]
    # Machines may be called A, B and C too.
    return 2 * sum(is_known(str(unit)) and str(unit) not in "ABC" for unit in units) >= len(units) or len(units) == 1


def _time(roles: Roles, options: ReadOptions, live: bool) -> None:
    table, keys = roles.table, [*filter(None, [roles.group]), *roles.devices]
    head = table.rows(slice(20 * HEAD_ROWS if keys else HEAD_ROWS)) if len(table) > HEAD_ROWS else table
    if keys:
        head = head.rows(np.flatnonzero(codes_of(head.cells, keys) == 0)[:HEAD_ROWS])
    trained = options.trained_roles or {}  # by exact name here, since T may be a channel beside the time t
    names = [name for name in roles.free if name not in trained and name not in table.stated.aside]
    # LabVIEW leaves its time column empty where the rate says it all.
    names = [name for name in names if not (table.stated.rate and head.cells[name].isna().all())]
    blank = np.asarray(pd.isna(head.cells[head.names[0]].array))
    head = head.rows(head.cells.notna().any(axis=1).to_numpy()) if blank.any() and not blank.all() else head
    columns = find_time_columns(head, names, options)
    # With a clock, an empty row is dropped. Without one it is a missing sample, unless it ends the file.
    if table.cells[columns.used[0]].hasnans if columns else table.from_file and table.cells.iloc[-1].isna().all():
        empty = table.cells.isna().all(axis=1).to_numpy()
        empty = empty if columns else np.logical_and.accumulate(empty[::-1])[::-1]
        account = table.account.skipping(empty.sum(), "they are empty", f"row {empty.argmax() + 1:,}", expected=True)
        table = roles.table = replace(table.rows(~empty), account=account)
        if not len(table):
            raise InputError(f"{table.source} holds no samples")
    if columns is None:
        return
    times = roles.times = Times.learn(table, columns, options, live)
    roles.instants = times.instants(table.cells) if live else times.all_instants(table)
    for name in columns.used:
        roles.give(name, "time", times.meaning if name == times.name else f"it adds to {times.name}")
    for name in columns.copies:
        roles.give(name, "time", f"not needed beside {times.name}")


def _long(roles: Roles, options: ReadOptions) -> None:
    """A long table has a row for each reading, with the name of its variable."""
    table, free, stated = roles.table, roles.free, options.variable or options.value
    variable, value = _variable_and_value(table, free, options)
    if variable is None:
        if stated:
            raise InputError(f"{table.source}: give both variable and value, the columns of a long table")
        return
    others = [name for name in free if name not in (variable, value) and table.cells[name].dtype.kind in "iuf"]
    others = [name for name in others if not _why_no_sensor(table, name, options)]
    others = [name for name in others if not _QUALITY.fullmatch(name.lower())]
    axes = bool(others) and not options.value and (value or "y").casefold() in ("y", "state")  # as y beside x and z
    # Beside other measurements, a value is just one more channel, unless the variables take turns.
    measured = any(table.cells[name].dtype.kind == "f" for name in others)
    if not stated and (axes or (measured and follow_each_other(table.cells, [variable], roles.instants))):
        return
    roles.variable, roles.readings = variable, [name for name in free if name == value or (axes and name in others)]
    if not roles.readings:
        raise InputError(f"{table.source}: give both variable and value, the columns of a long table")
    if roles.times is None:
        raise InputError(
            f"{table.source} has a row for each reading of {variable}, but no time column; name it with time"
        )
    roles.give(variable, "key", "it names the variable of each reading")
    for name in roles.readings:
        roles.give(name, "channel", f"it holds the readings of each {variable}")


def _variable_and_value(table: Table, free: list[str], options: ReadOptions) -> tuple[str | None, str | None]:
    cells = table.cells
    value = options.value and require_column("value", options.value, table.names, table.source)
    variable = options.variable and require_column("variable", options.variable, table.names, table.source)
    if not value:
        named = [name for name in free if _VALUE.fullmatch(name.casefold()) and name != variable]
        named = [name for name in named if cells[name].notna().any()]
        value = min(named, key=lambda name: not is_numeric(cells[name], options), default=None)
    if value and not variable:
        named = [name for name in free if name != value and _VARIABLE.fullmatch(name.casefold())]
        named = [name for name in named if options.value or not is_numeric(cells[name], options)]
        variable = max(named, key=lambda name: (cells[name].iloc[:200_000].nunique(), "field" in name), default=None)
    return variable or None, value or None


def _marks_and_units(roles: Roles, options: ReadOptions) -> None:
    table, free = roles.table, roles.free
    for name in free:
        if _is_wanted(name, options) or options.excludes(name) or options.names_channel(name):
            continue
        if name.casefold() in _UNIT_NAMES and _holds_units(table.cells[name]):
            roles.unit = name
        if not (match := _QUALITY.fullmatch(name.casefold())):
            continue
        judged = [other for other in free if other != name and name_key(other) == name_key(match["of"] or "")]
        # In a wide table, a status that names no channel is the machine's state, not a quality mark.
        general = (match["of"] or "data") in ("data", "opc")
        whole = general and (roles.variable or not match["word"].startswith("status"))
        if (judged or whole) and (scheme := quality_scheme(table.cells[name])):
            roles.give(name, "quality", f"where it says bad, {listed(judged) or 'the reading'} is missing")
            marked = dict.fromkeys(judged or table.names, (name, scheme))
            roles.quality = roles.quality | marked if judged else marked | roles.quality
    if roles.unit and (roles.variable or sum(table.kinds[name] in "iuf" for name in roles.free) == 1):
        roles.give(roles.unit, "unit", "it gives the unit of each reading")
    else:
        roles.unit = None


def _tags(roles: Roles, options: ReadOptions) -> None:
    """Keep the device columns that split the rows further than the other keys, and find those with other names."""
    table, keys = roles.table, [name for name in (roles.group, roles.variable) if name]
    named, roles.devices = roles.devices, []
    for name in named:
        if codes_of(table.cells, [*keys, name]).max() > codes_of(table.cells, keys).max():
            keys.append(name)
            roles.devices.append(name)
    if roles.times is None:
        return
    # With a known rate, a whole number that cycles under one timestamp counts the samples.
    kinds = "O" if table.stated.rate or options.rate or options.assumed_rate else "Oiu"
    names = [name for name in roles.free if table.kinds[name] in kinds or is_identifier(name)]
    names = [name for name in names if not _is_wanted(name, options) and not options.excludes(name)]
    if len(roles.free) == 1 and not roles.variable:  # the only column left holds the readings
        return
    ids = [name for name in names if table.kinds[name] == "O" or is_identifier(name)]
    for name in unnamed_devices(table.cells, keys, ids, [name for name in names if name not in ids], roles.instants):
        roles.give(name, "key", "its values have clocks of their own")
        roles.tags.append(name)


def _channels(roles: Roles, options: ReadOptions) -> None:
    table, free = roles.table, roles.free
    reasons = {name: _why_no_sensor(table, name, options) for name in free}
    sensors = [name for name in free if not reasons[name]]
    # In a long table, `channels` and `exclude` choose among the variables.
    roles.channels = {name: name for name in sensors} if roles.variable else options.choose(free, sensors, table.source)
    for name, reason in reasons.items():
        if name in roles.channels:
            roles.give(name, "channel", "it is named in channels" if options.channels else "it holds numbers")
        elif reason is None or (options.channels and not roles.variable) or options.excludes(name):
            roles.fates[name] = options.left_out([name])[0]
        else:
            says_nothing = reason in (_EMPTY, _ROW_NUMBERS) or (roles.variable and table.cells[name].nunique() == 1)
            roles.give(name, "label" if reason == _LIKE_A_LABEL else "ignored", reason, bool(says_nothing))


def _why_no_sensor(table: Table, name: str, options: ReadOptions) -> str | None:
    """Why a column is not a channel by default; None if it is one."""
    if _is_wanted(name, options):
        return None
    word, kind = split_unit(name)[0].casefold(), table.kinds[name]
    if name in table.stated.aside:
        return table.stated.aside[name]
    if _LABEL.fullmatch(word) or _marks_anomalies(table, name):
        return _LIKE_A_LABEL
    if kind not in "biuf" and not is_numeric(table.cells[name], options):
        return _EMPTY if table.cells[name].isna().all() else "it holds text"
    serial = _SERIAL.fullmatch(word.replace("_", " ")) and table.cells[name].iloc[:HEAD_ROWS].nunique() < 4
    if serial or is_identifier(name):
        return "it is an id or a serial number"
    may_count = (name == table.names[0] and kind in "iu") or _COUNTER.fullmatch(word) or _INDEX.fullmatch(word)
    if may_count and kind in "iuf" and len(table.names) > 1 and len(table) > 3:
        numbers = table.cells[name].iloc[:10_000].to_numpy(np.float64, na_value=np.nan)
        if np.mean(np.diff(numbers) == 1) > 0.7:
            return _ROW_NUMBERS
    if _INDEX.fullmatch(word):
        return _EMPTY if table.cells[name].isna().all() else "it has no name, or that of an index"
    return None
