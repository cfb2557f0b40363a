"""Treat the arrays of MATLAB, HDF5 and TDMS files as table columns, to find their roles and clocks the same way."""

from dataclasses import replace

import numpy as np
import pandas as pd

from patchloom.data.account import Account, Fate
from patchloom.data.clock import nominal_rate
from patchloom.data.recording import as_samples
from patchloom.reading.options import ReadOptions, find_column
from patchloom.reading.roles import HEAD_ROWS, assign_roles
from patchloom.reading.table import Stated, Table, distinct_names
from patchloom.reading.timing.clocks import Times, read_clock
from patchloom.reading.timing.time_columns import TimeColumns
from patchloom.reading.trace import Trace, loader_of


def _table(traces: list[Trace], source: str, rows: int | None) -> Table:
    """A table of the first `rows` of equally long arrays, named without their folder."""
    names = distinct_names(name.rpartition("/")[2] for trace in traces for name in trace.names)
    owners = [trace for trace in traces for _ in trace.names]
    columns = [row for trace in traces for row in np.atleast_2d(trace.load(0, min(trace.length, rows or trace.length)))]
    units = {name: trace.unit for name, trace in zip(names, owners, strict=True) if trace.unit}
    rate = next((trace.rate for trace in traces if trace.rate), None)
    stated = Stated(units, rate, traces[0].start, datenums=traces[0].datenums)
    return Table(pd.DataFrame(dict(zip(names, columns, strict=True)), copy=False), source, stated=stated)


def labelled_table(traces: list[Trace], column: str, source: str) -> Table | None:
    """A table of the longest arrays, if one of them is called `column` and so labels or groups each sample."""
    longest = max((trace.length for trace in traces if not trace.aside), default=0)
    full_length = [trace for trace in traces if trace.length == longest]
    if (found := find_column(column, [trace.leaf for trace in full_length])) is None:
        return None
    table = _table(full_length, source, None)
    fates = assign_roles(table.rows(slice(HEAD_ROWS)), ReadOptions(), found).fates
    # Channels keep their whole names, as when the file is read with no labels.
    whole = zip(table.names, (name for trace in full_length for name in trace.names), strict=True)
    names = {name: full for name, full in whole if fates[name].role == "channel"}
    units = {names.get(name, name): unit for name, unit in table.stated.units.items()}
    others = (name for trace in traces if trace.length != longest for name in trace.names)
    account = Account(tuple(Fate(name, "ignored", f"it is not as long as {found}", False) for name in others))
    stated = replace(table.stated, units=units)
    return replace(table, cells=table.cells.rename(columns=names), stated=stated, account=account)


def signals_among(traces: list[Trace], options: ReadOptions, source: str) -> tuple[list[Trace], Account]:
    """The arrays that are not clocks, each timed by the clock beside it."""
    fates, clocks = _roles(traces, options, source)
    signals, account, known = [], Account(tuple(fates.values())), dict[tuple[Trace, int], Trace]()
    for trace in traces:
        if (fate := fates.get(trace)) is not None and fate.role != "channel":
            if fate.role == "time" or trace.load(0, 1).dtype.kind not in "biuf":
                continue
            trace = replace(trace, aside=trace.aside or fate.reason)
        # A clock with one entry more holds the edges of the samples' intervals.
        fits = [clock for clock in clocks if clock.folder in (trace.folder, "")]
        if fits := [clock for clock in fits if clock.length - trace.length in (0, 1)]:
            clock = min(fits, key=lambda clock: (clock.length, trace.leaf not in clock.leaf))
            if (like := known.get((clock, trace.length))) is not None:
                trace = replace(trace, times=like.times, rate=like.rate, start=like.start)
            else:
                trace, skipped = _on_clock(trace, clock, options, source)
                known |= {(clock, trace.length): trace} if skipped is None else {}
                account += skipped or Account()
        signals.append(trace)
    return signals, account


def _roles(traces: list[Trace], options: ReadOptions, source: str) -> tuple[dict[Trace, Fate], list[Trace]]:
    """The role of each single-channel array among those of its folder and length, and the arrays that are clocks."""
    groups: dict[tuple[str, int], list[Trace]] = {}
    for trace in traces:
        if len(trace.names) == 1:
            groups.setdefault((trace.folder, trace.length), []).append(trace)
    trained = {name.rpartition("/")[2]: role for name, role in (options.trained_roles or {}).items()}
    fates, clocks = {}, list[Trace]()
    for group in groups.values():
        head = _table(group, source, HEAD_ROWS)
        time = options.time and find_column(options.time.rpartition("/")[2], head.names)
        asked = ReadOptions(time=time, rate=options.rate, dayfirst=options.dayfirst, trained_roles=trained)
        roles = assign_roles(head, asked)
        for trace, name in zip(group, head.names, strict=True):
            fates[trace] = roles.fates[name]._replace(name=trace.names[0])
            clocks += [trace] if roles.times and name in (roles.times.name, *roles.times.columns.copies) else []
    return fates, clocks


def _on_clock(trace: Trace, clock: Trace, options: ReadOptions, source: str) -> tuple[Trace, Account | None]:
    """The trace timed by `clock`, and an account of dropped samples, which is None if the clock was in order."""
    table = _table([replace(clock, rate=clock.rate or trace.rate)], source, None).rows(slice(-trace.length, None))
    times = Times.learn(table, TimeColumns({"time": table.names[0]}, {}), options)
    instants = times.all_instants(table)
    in_order = bool((instants[1:] > instants[:-1]).all())
    values = np.empty((0, trace.length)) if in_order else as_samples(trace.load(0, trace.length), source)
    (found, order, rate), load = read_clock(table, times, instants, values, options), trace.load
    seconds = order.seconds
    if found.calendar is not None:  # arrays of several rates share one clock, which counts plain seconds
        rate = nominal_rate(seconds := replace(found, calendar=None).seconds_of(instants[order.rows]))
    load = load if in_order else loader_of(order.values)
    timed = replace(trace, length=len(seconds), load=load, times=seconds, rate=rate, start=found.origin)
    return timed, None if in_order else order.account
