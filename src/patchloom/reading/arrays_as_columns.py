"""Arrays of MATLAB, HDF5 and TDMS files as the columns of tables, so that they get their roles and clocks alike."""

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
    """Of arrays of one length, under their names within their folder."""
    names = distinct_names(name.rpartition("/")[2] for trace in traces for name in trace.names)
    owners = [trace for trace in traces for _ in trace.names]
    columns = [row for own in traces for row in np.atleast_2d(own.load(0, min(own.length, rows or own.length)))]
    units = {name: trace.unit for name, trace in zip(names, owners, strict=True) if trace.unit}
    rate = next((trace.rate for trace in traces if trace.rate), None)
    stated = Stated(units, rate, traces[0].start, datenums=traces[0].datenums)
    return Table(pd.DataFrame(dict(zip(names, columns, strict=True)), copy=False), source, stated=stated)


def labelled_table(traces: list[Trace], column: str, source: str) -> Table | None:
    """The longest arrays, if one of them has this name and so gives each sample its label or its group."""
    longest = max((trace.length for trace in traces if not trace.aside), default=0)
    own = [trace for trace in traces if trace.length == longest]
    if (found := find_column(column, [trace.leaf for trace in own])) is None:
        return None
    table = _table(own, source, None)
    fates = assign_roles(table.rows(slice(HEAD_ROWS)), ReadOptions(), found).fates
    # Channels keep their whole names, as when the file is read with no labels.
    whole = zip(table.names, (name for trace in own for name in trace.names), strict=True)
    names = {name: full for name, full in whole if fates[name].role == "channel"}
    units = {names.get(name, name): unit for name, unit in table.stated.units.items()}
    others = (name for trace in traces if trace.length != longest for name in trace.names)
    account = Account(tuple(Fate(name, "ignored", f"it is not as long as {found}", False) for name in others))
    return replace(
        table, cells=table.cells.rename(columns=names), stated=replace(table.stated, units=units), account=account
    )


def signals_among(traces: list[Trace], options: ReadOptions, source: str) -> tuple[list[Trace], Account]:
    """The arrays that are no clocks, each on the clock beside it."""
    fates, clocks = _roles(traces, options, source)
    signals, account, known = [], Account(tuple(fates.values())), dict[tuple[Trace, int], Trace]()
    for trace in traces:
        if (fate := fates.get(trace)) is not None and fate.role != "channel":
            if fate.role == "time" or trace.load(0, 1).dtype.kind not in "biuf":
                continue
            trace = replace(trace, aside=trace.aside or fate.reason)
        # A clock with one entry more holds the edges of the samples' intervals.
        if fits := [own for own in clocks if own.folder in (trace.folder, "") and own.length - trace.length in (0, 1)]:
            clock = min(fits, key=lambda own: (own.length, trace.leaf not in own.leaf))
            if (like := known.get((clock, trace.length))) is not None:
                trace = replace(trace, times=like.times, rate=like.rate, start=like.start)
            else:
                trace, skipped = _on_clock(trace, clock, options, source)
                known |= {(clock, trace.length): trace} if skipped is None else {}
                account += skipped or Account()
        signals.append(trace)
    return signals, account


def _roles(traces: list[Trace], options: ReadOptions, source: str) -> tuple[dict[Trace, Fate], list[Trace]]:
    """The fate of each array of one channel, among those of its folder and length; and the clocks."""
    groups: dict[tuple[str, int], list[Trace]] = {}
    for trace in traces:
        if len(trace.names) == 1:
            groups.setdefault((trace.folder, trace.length), []).append(trace)
    trained = {name.rpartition("/")[2]: role for name, role in (options.trained_roles or {}).items()}
    fates, clocks = {}, list[Trace]()
    for group in groups.values():
        head = _table(group, source, HEAD_ROWS)
        time = options.time and find_column(options.time.rpartition("/")[2], head.names)
        roles = assign_roles(
            head, ReadOptions(time=time, rate=options.rate, dayfirst=options.dayfirst, trained_roles=trained)
        )
        for trace, name in zip(group, head.names, strict=True):
            fates[trace] = roles.fates[name]._replace(name=trace.names[0])
            clocks += [trace] if roles.times and name in (roles.times.name, *roles.times.columns.copies) else []
    return fates, clocks


def _on_clock(trace: Trace, clock: Trace, options: ReadOptions, source: str) -> tuple[Trace, Account | None]:
    """Also the samples that were left out; None where the clock was simply in order."""
    table = _table([replace(clock, rate=clock.rate or trace.rate)], source, None).rows(slice(-trace.length, None))
    times = Times.learn(table, TimeColumns({"time": table.names[0]}, {}), options)
    instants = times.all_instants(table)
    in_order = bool((instants[1:] > instants[:-1]).all())
    values = np.empty((0, trace.length)) if in_order else as_samples(trace.load(0, trace.length), source)
    (own, order, rate), load = read_clock(table, times, instants, values, options), trace.load
    seconds = order.seconds
    if own.calendar is not None:  # arrays of several rates share one clock, which counts plain seconds
        rate = nominal_rate(seconds := replace(own, calendar=None).seconds_of(instants[order.rows]))
    load = load if in_order else loader_of(order.values)
    timed = replace(trace, length=len(seconds), load=load, times=seconds, rate=rate, start=own.origin)
    return timed, None if in_order else order.account
