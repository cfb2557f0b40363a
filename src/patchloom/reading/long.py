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


def long_recording(roles: Roles, options: ReadOptions) -> tuple[Recording, np.ndarray]:
    """A recording with a track for each set of variables that share their times, and the main track's table rows."""
    assert roles.times is not None
    table, source, instants = roles.table, roles.table.source, roles.instants
    variables, account = _variables(table, roles)
    clock = roles.times.clock(instants.sort_values() if isinstance(instants, pd.DatetimeIndex) else instants)
    seconds = instants if clock.origin is None else seconds_since(clock.origin, instants)
    variables = _spellings_joined(variables, seconds)
    channels = _readings(roles, variables, options)
    for column in roles.channels:
        values = readings_in(table.cells, column, roles, options).values
        if (rows := _of_each_instant(values, seconds, len(variables))) is None:
            account = account.with_fates([Fate(column, "ignored", "it is of each reading, not of each instant", False)])
        else:
            channels[column] = _Channel(rows, values[rows], table.stated.units.get(column))

    usable = [name for name in channels if not is_identifier(name) and not np.isnan(channels[name].values).all()]
    chosen = options.choose(list(channels), usable, source, required=False)
    if not chosen:
        raise InputError(f"{source} holds no samples")
    left_out = [name for name in variables if name in channels and name not in chosen]
    for name in sorted(left_out, key=is_identifier):  # ids last, since the first decides whether there is a note
        asked = name in usable or options.channels is not None
        why = "channels or exclude leave their variable out" if asked else "their variable is an id, or has no numbers"
        account = account.skipping(len(variables[name]), why, name, expected=asked or is_identifier(name))
    ticking = Ticking(clock, roles.times.daily)
    ordered, repeats = _in_order({name: channels[name] for name in chosen}, seconds, ticking, source)
    clock, times = _one_clock(clock, instants, ordered)

    together: dict[bytes, list[str]] = {}
    for name in ordered:
        together.setdefault(times[name].tobytes(), []).append(name)
    tracks = []
    for names in together.values():
        values = np.concatenate([ordered[name].values for name in names])
        mark_missing(values, names, options, source, from_file=True)
        shared = times[names[0]]
        tracks.append(Track(tuple(chosen[name] for name in names), values, nominal_rate(shared), shared))
    units = {new: unit for name, new in chosen.items() if (unit := channels[name].unit)}
    account = (account + repeats).summed()
    recording = Recording(tuple(tracks), clock, source, True, options.lasting(), units, account=account)
    return recording, ordered[list(together.values())[tracks.index(recording.main)][0]].rows


def _readings(roles: Roles, variables: dict[str, np.ndarray], options: ReadOptions) -> dict[str, _Channel]:
    table, channels = roles.table, {}
    for column in roles.readings:
        numbers, words = readings_in(table.cells, column, roles, options), np.zeros(len(table), bool)
        numbers = numbers._replace(values=as_floats(numbers.values, table.source))
        for variable, rows in variables.items():
            part, unit = numbers.at(rows).in_one_unit()
            channels[f"{variable}.{column}" if roles.readings[1:] else variable] = _Channel(rows, part.values, unit)
            if part.unread is not None and not np.isnan(part.values).all():  # otherwise the variable holds only text
                words[rows] = part.unread
        _check_words(table.cells[column], words, table.source)
    return channels


def _in_order(
    channels: dict[str, _Channel], seconds: np.ndarray, ticking: Ticking, source: str
) -> tuple[dict[str, Ordered], Account]:
    """Each channel in time order, with the table rows that it keeps, and an account of the rows dropped."""
    ordered, account = {}, Account()
    for name, (rows, values, _) in channels.items():
        order = put_in_order(seconds[rows], np.array(values, ndmin=2), ticking, f"{source} ({name})", most_clashes=1)
        ordered[name], account = order._replace(rows=rows[order.rows]), account + order.account
    if (clashes := sum(skip.rows for skip in account.skipped if skip.reason == CLASH)) > len(seconds) / 4:
        raise InputError(
            f"{source}: {clashes:,} of {len(seconds):,} readings repeat a variable and a time. "
            "If they are of several machines or people, give group"
        )
    return ordered, account


def _variables(table: Table, roles: Roles) -> tuple[dict[str, np.ndarray], Account]:
    """The rows of each variable. If tag columns split a variable, their values are prefixed to its name."""
    keys, nameless = [*roles.tags, str(roles.variable)], table.cells[roles.variable].isna().to_numpy()
    if nameless.all():
        raise InputError(f"{table.source}: {roles.variable} is empty, so the readings have no names")
    codes = codes_of(table.cells, keys)
    check_limit(f"variables in {table.source}", int(codes.max()) + 1, MAX_CHANNELS, "is variable the right column?")
    groups = [rows for rows in rows_of_each(codes) if not nameless[rows[0]]]
    names = zip(*(table.cells[key].iloc[[rows[0] for rows in groups]].tolist() for key in keys), strict=True)
    first = f"row {table.cells.index[nameless.argmax()] + 1:,}"
    account = Account().skipping(nameless.sum(), f"they have no {roles.variable}", first)
    return {".".join(map(str, name)): rows for name, rows in zip(names, groups, strict=True)}, account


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
    """Take a word such as "unavailable" as missing, but refuse an oddly spelled number rather than lose it."""
    if not words.any():
        return
    if (misspelled := words & column.astype("str").str.match(r"[-+(]?[.,]?\d").to_numpy(bool)).any():
        raise not_a_number(column, misspelled, source)
    note(f"{source}: {words.sum():,} readings such as {column.iloc[words.argmax()]!r} are taken as missing")


def _of_each_instant(values: np.ndarray, seconds: np.ndarray, variables: int) -> np.ndarray | None:
    """One row per instant, if the column is a channel whose value all variables' rows repeat; else None."""
    rows = np.flatnonzero(~np.isnan(values))
    _, firsts, places = np.unique(seconds[rows], return_index=True, return_inverse=True)
    shared = variables == 1 or len(firsts) < 0.75 * len(rows)
    if not len(rows) or not shared or np.mean(values[rows] != values[rows[firsts]][places]) > 0.01:
        return None
    return rows[np.sort(firsts)]


def _one_clock(clock: Clock, instants: Instants, ordered: dict[str, Ordered]) -> tuple[Clock, dict[str, np.ndarray]]:
    """One clock, and each variable's seconds on it. All take the setbacks of the variable with the most readings."""
    if clock.origin is not None and not any(order.retimed for order in ordered.values()):
        distinct = instants.unique().sort_values()
        clock, seconds = from_timestamps(distinct, clock.name)
        if clock.calendar is not None:
            places = {name: distinct.searchsorted(instants[order.rows]) for name, order in ordered.items()}
            return clock, {name: seconds[rows] for name, rows in places.items()}
    setbacks, times = max(ordered.values(), key=lambda order: len(order.seconds)).setbacks, {}
    for name, order in ordered.items():
        times[name] = order.seconds
        if setbacks and len(order.setbacks) == len(setbacks):
            (starts, leads), wanted = np.transpose(order.setbacks), np.transpose(setbacks)[1]
            moved = order.seconds + np.append(0, wanted - leads)[np.searchsorted(starts, order.seconds, "right")]
            times[name] = moved if (np.diff(moved) > 0).all() else order.seconds
        elif setbacks and not order.setbacks and clock.origin is not None:
            times[name] = replace(clock, setbacks=setbacks).with_setbacks(order.seconds)
    return replace(clock, setbacks=setbacks), times
