"""A recording from a long table: a row for each reading, with the name of its variable."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from patchloom.data.account import Account, Fate
from patchloom.data.clock import Clock, from_timestamps, nominal_rate, seconds_since
from patchloom.data.labels import note_joined, spelling_key
from patchloom.data.recording import Recording, Track, as_floats
from patchloom.errors import MAX_CHANNELS, InputError, check_limit
from patchloom.feedback import note
from patchloom.reading.devices import codes_of, rows_of_each
from patchloom.reading.numbers import mark_missing, not_a_number
from patchloom.reading.options import ReadOptions
from patchloom.reading.roles import Roles, is_identifier
from patchloom.reading.table import Table, distinct_names
from patchloom.reading.timing.clocks import Instants
from patchloom.reading.timing.ordering import CLASH, Ordered, Ticking, put_in_order
from patchloom.reading.wide import readings_in


class _Channel(NamedTuple):
    rows: np.ndarray  # of the table
    values: np.ndarray
    unit: str | None


def long_recording(
    table: Table, roles: Roles, instants: Instants, options: ReadOptions
) -> tuple[Recording, np.ndarray]:
    """A stream for each variable, or for those that share their times. Also the table's rows of the fastest."""
    assert roles.times is not None
    source, (variables, account) = table.source, _variables(table, roles)
    clock = roles.times.clock(instants.sort_values() if isinstance(instants, pd.DatetimeIndex) else instants)
    seconds = instants if clock.origin is None else seconds_since(clock.origin, instants)
    variables = _spellings_joined(variables, seconds)
    channels = _readings(table, roles, variables, options)
    for column in roles.channels:
        values = readings_in(table.cells, column, roles, options).values
        if (rows := _of_each_instant(values, seconds, len(variables))) is None:
            account = account.with_fates([Fate(column, "ignored", "it is of each reading, not of each instant", False)])
        else:
            channels[column] = _Channel(rows, values[rows], table.stated.units.get(column))

    usable = [name for name, own in channels.items() if not is_identifier(name) and not np.isnan(own.values).all()]
    chosen = options.choose(list(channels), usable, source, required=False)
    if not chosen:
        raise InputError(f"{source} holds no samples")
    for name in variables.keys() & channels.keys() - chosen.keys():
        asked = name in usable or options.channels is not None
        reason = (
            "channels or exclude leave their variable out" if asked else "their variable is an id, or has no numbers"
        )
        account = account.skipping(len(variables[name]), reason, name, expected=asked or is_identifier(name))
    ordered, repeats = _in_order(
        {name: channels[name] for name in chosen}, seconds, Ticking(clock, roles.times.daily), source
    )
    clock, times = _one_clock(clock, instants, ordered)

    together: dict[bytes, list[str]] = {}
    for name in ordered:
        together.setdefault(times[name].tobytes(), []).append(name)
    tracks = []
    for names in together.values():
        values = np.concatenate([ordered[name].values for name in names])
        mark_missing(values, names, options, source, from_file=True)
        tracks.append(
            Track(tuple(map(chosen.__getitem__, names)), values, nominal_rate(times[names[0]]), times[names[0]])
        )
    units = {new: unit for name, new in chosen.items() if (unit := channels[name].unit)}
    recording = Recording(
        tuple(tracks), clock, source, True, options.lasting(), units, account=(account + repeats).summed()
    )
    return recording, ordered[list(together.values())[tracks.index(recording.main)][0]].rows


def _readings(
    table: Table, roles: Roles, variables: dict[str, np.ndarray], options: ReadOptions
) -> dict[str, _Channel]:
    channels = {}
    for column in roles.readings:
        numbers, words = readings_in(table.cells, column, roles, options), np.zeros(len(table), bool)
        numbers = numbers._replace(values=as_floats(numbers.values, table.source))
        for variable, rows in variables.items():
            own, unit = numbers.at(rows).in_one_unit()
            channels[f"{variable}.{column}" if roles.readings[1:] else variable] = _Channel(rows, own.values, unit)
            if own.unread is not None and not np.isnan(own.values).all():  # else the variable is one of words
                words[rows] = own.unread
        _check_words(table.cells[column], words, table.source)
    return channels


def _in_order(
    channels: dict[str, _Channel], seconds: np.ndarray, ticking: Ticking, source: str
) -> tuple[dict[str, Ordered], Account]:
    """Each with the table's rows that it keeps. Also those that repeat a time."""
    ordered, account = {}, Account()
    for name, (rows, values, _) in channels.items():
        own = put_in_order(seconds[rows], np.array(values, ndmin=2), ticking, f"{source} ({name})", most_clashes=1)
        ordered[name], account = own._replace(rows=rows[own.rows]), account + own.account
    if (clashes := sum(each.rows for each in account.skipped if each.reason == CLASH)) > len(seconds) / 4:
        raise InputError(
            f"{source}: {clashes:,} of {len(seconds):,} readings repeat a variable and a time. "
            "If they are of several machines or people, give group"
        )
    return ordered, account


def _variables(table: Table, roles: Roles) -> tuple[dict[str, np.ndarray], Account]:
    """The rows of each variable. Where tags part a variable's readings, its name begins with theirs."""
    keys, nameless = [*roles.tags, str(roles.variable)], table.cells[roles.variable].isna().to_numpy()
    if nameless.all():
        raise InputError(f"{table.source}: {roles.variable} is empty, so the readings have no names")
    codes = codes_of(table.cells, keys)
    check_limit(f"variables in {table.source}", int(codes.max()) + 1, MAX_CHANNELS, "is variable the right column?")
    each = [rows for rows in rows_of_each(codes) if not nameless[rows[0]]]
    names = zip(*(table.cells[key].iloc[[rows[0] for rows in each]].tolist() for key in keys), strict=True)
    first = f"row {table.cells.index[nameless.argmax()] + 1:,}"
    account = Account().skipping(nameless.sum(), f"they have no {roles.variable}", first)
    return {".".join(map(str, name)): rows for name, rows in zip(names, each, strict=True)}, account


def _spellings_joined(variables: dict[str, np.ndarray], seconds: np.ndarray) -> dict[str, np.ndarray]:
    """Names that differ only in spelling are one variable, unless they are read at the same instant."""
    usual, joined, variables = dict[str, str](), dict[str, str](), dict(variables)
    for name in sorted(variables, key=lambda name: -len(variables[name])):
        first = usual.setdefault(spelling_key(name) if len(name) > 2 else name, name)
        if first != name and not np.isin(seconds[variables[name]], seconds[variables[first]]).any():
            variables[first], joined[name] = np.union1d(variables[first], variables.pop(name)), first
    if joined:
        note_joined(joined)
    return dict(zip(distinct_names(variables), variables.values(), strict=True))


def _check_words(column: pd.Series, words: np.ndarray, source: str) -> None:
    """A reading such as "unavailable" is missing, but a number that is oddly spelled must not be lost so."""
    if not words.any():
        return
    if (misspelled := words & column.astype("str").str.match(r"[-+(]?[.,]?\d").to_numpy(bool)).any():
        raise not_a_number(column, misspelled, source)
    note(f"{source}: {words.sum():,} readings such as {column.iloc[words.argmax()]!r} are taken as missing")


def _of_each_instant(values: np.ndarray, seconds: np.ndarray, variables: int) -> np.ndarray | None:
    """A row for each instant, if a column is a channel of its own that every variable's rows repeat."""
    rows = np.flatnonzero(~np.isnan(values))
    _, firsts, places = np.unique(seconds[rows], return_index=True, return_inverse=True)
    shared = variables == 1 or len(firsts) < 0.75 * len(rows)
    if not len(rows) or not shared or np.mean(values[rows] != values[rows[firsts]][places]) > 0.01:
        return None
    return rows[np.sort(firsts)]


def _one_clock(clock: Clock, instants: Instants, ordered: dict[str, Ordered]) -> tuple[Clock, dict[str, np.ndarray]]:
    """Each variable's seconds. Where the clock went back, all go on as the one with the most readings does."""
    if clock.origin is not None and not any(own.retimed for own in ordered.values()):
        distinct = instants.unique().sort_values()
        clock, seconds = from_timestamps(distinct, clock.name)
        if clock.calendar is not None:
            return clock, {name: seconds[distinct.searchsorted(instants[own.rows])] for name, own in ordered.items()}
    setbacks, times = max(ordered.values(), key=lambda own: len(own.seconds)).setbacks, {}
    for name, own in ordered.items():
        times[name] = own.seconds
        if setbacks and len(own.setbacks) == len(setbacks):
            (starts, leads), wanted = np.transpose(own.setbacks), np.transpose(setbacks)[1]
            moved = own.seconds + np.append(0, wanted - leads)[np.searchsorted(starts, own.seconds, "right")]
            times[name] = moved if (np.diff(moved) > 0).all() else own.seconds
        elif setbacks and not own.setbacks and clock.origin is not None:
            times[name] = replace(clock, setbacks=setbacks).with_setbacks(own.seconds)
    return replace(clock, setbacks=setbacks), times
