"""From the arrays that an instrument's file lists to a recording, whole or in pieces.

The arrays of MATLAB, HDF5 and TDMS files are treated as table columns, to find their roles and clocks the same way.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise

import numpy as np
import pandas as pd

from patchloom.data.account import Account, Fate
from patchloom.data.clock import Clock, nominal_rate
from patchloom.data.recording import Recording, Track, as_samples
from patchloom.errors import InputError, check_memory
from patchloom.reading.numbers import mark_missing
from patchloom.reading.options import ReadOptions, find_column
from patchloom.reading.roles import HEAD_ROWS, assign_roles
from patchloom.reading.table import Stated, Table, distinct_names
from patchloom.reading.timing.clocks import Times, read_clock
from patchloom.reading.timing.ordering import Ticking, put_in_order
from patchloom.reading.timing.time_columns import TimeColumns


@dataclass(frozen=True, eq=False)
class Trace:
    """One array of a file: channels that are loaded together, and only when they are asked for."""

    names: list[str]
    length: int
    load: Callable[[int, int], np.ndarray]  # samples from first to last: (time,) or (channels, time)
    rate: float | None = None
    unit: str | None = None
    start: pd.Timestamp | None = None
    times: np.ndarray | None = None  # seconds from the start, if the rate does not give them
    delay: float = 0.0  # seconds from the start to the first sample, if there are no `times`
    aside: str | None = None  # if set, the reason why it is read only when asked for by name
    datenums: bool = False  # as in `Stated`

    @property
    def folder(self) -> str:
        return self.names[0].rpartition("/")[0]

    @property
    def leaf(self) -> str:
        return self.names[0].rpartition("/")[2]


def loader_of(samples: np.ndarray) -> Callable[[int, int], np.ndarray]:
    """The `load` of a trace whose samples are already in memory."""
    return lambda first, last: samples[..., first:last]


def with_times(trace: Trace, seconds: np.ndarray, source: str) -> tuple[Trace, Account]:
    """The trace on the given times, put in order, and an account of the samples that were dropped."""
    if (seconds[1:] > seconds[:-1]).all():
        return replace(trace, times=seconds, rate=nominal_rate(seconds)), Account()
    order = put_in_order(seconds, as_samples(trace.load(0, trace.length), source), Ticking(Clock()), source)
    trace = replace(trace, length=len(order.seconds), load=loader_of(order.values), times=order.seconds)
    return replace(trace, rate=order.rate or nominal_rate(order.seconds)), order.account


@dataclass(frozen=True)
class Traces:
    traces: list[Trace]
    marks: Sequence[tuple[float, float, str]] = ()  # annotations: seconds from and to, and their text
    named: bool = True
    account: Account = field(default_factory=Account)  # what else the file holds
    declared: bool = True  # the format says that all are signals; otherwise one may be a clock, an id or a label

    def whole(self, options: ReadOptions, source: str) -> Recording:
        self._check_size(source)
        recording = next(self.pieces(options, source, None))
        if not self.marks:
            return recording
        return replace(recording, annotations=pd.DataFrame(self.marks, columns=["start", "end", "label"]))

    def table_with(self, column: str, source: str) -> Table | None:
        """A table of the longest arrays, if one of them is called `column` and so labels or groups each sample."""
        if self.declared or not find_column(column, [trace.leaf for trace in self.traces]):
            return None
        self._check_size(source)
        longest = max((trace.length for trace in self.traces if not trace.aside), default=0)
        full_length = [trace for trace in self.traces if trace.length == longest]
        if (found := find_column(column, [trace.leaf for trace in full_length])) is None:
            return None
        table = _table(full_length, source, None)
        fates = assign_roles(table.rows(slice(HEAD_ROWS)), ReadOptions(), found).fates
        # Channels keep their whole names, as when the file is read with no labels.
        whole = zip(table.names, (name for trace in full_length for name in trace.names), strict=True)
        names = {name: full for name, full in whole if fates[name].role == "channel"}
        units = {names.get(name, name): unit for name, unit in table.stated.units.items()}
        others = (name for trace in self.traces if trace.length != longest for name in trace.names)
        left_out = Account(tuple(Fate(name, "ignored", f"it is not as long as {found}", False) for name in others))
        stated = replace(table.stated, units=units)
        return replace(table, cells=table.cells.rename(columns=names), stated=stated, account=self.account + left_out)

    def _check_size(self, source: str) -> None:
        size = 16.0 * sum(trace.length * len(trace.names) for trace in self.traces if not trace.aside)
        check_memory(f"reading {source} whole", size, "inspect, predict and fit take it in pieces")

    def _signals(self, options: ReadOptions, source: str) -> tuple[list[Trace], Account]:
        traces = [trace for trace in self.traces if trace.length]
        names = iter(distinct_names(name for trace in traces for name in trace.names))
        traces = [replace(trace, names=list(islice(names, len(trace.names)))) for trace in traces]
        traces, account = (traces, Account()) if self.declared else _signals_among(traces, options, source)
        return traces, self.account + account

    def pieces(self, options: ReadOptions, source: str, samples: int | None) -> Iterator[Recording]:
        """Yield recordings of equal duration with about `samples` samples each, or a single one if that is None."""
        traces, account = self._signals(options, source)
        names = [name for trace in traces for name in trace.names]
        reasons = {name: trace.aside for trace in traces for name in trace.names}
        reasons = {name: why for name, why in reasons.items() if options.trained_role(name) != "channel"}
        chosen = options.choose(names, [name for name in names if not reasons.get(name)], source)
        aside = [Fate(name, "ignored", why, False) for name, why in reasons.items() if why and options.channels is None]
        used = [Fate(name, "channel", "it holds a signal") for name in chosen]
        account = account.with_fates([*options.left_out(names), *aside, *used])
        account.announce(source)
        traces = [trace for trace in traces if set(trace.names) & set(chosen)]
        if not traces:
            raise InputError(f"{source} holds no signals")
        origin = min((trace.start for trace in traces if trace.start is not None), default=None)
        traces = [replace(trace, rate=trace.rate or options.rate or options.assumed_rate) for trace in traces]
        delays, ends = [], []
        for trace in traces:
            delays.append(trace.delay + (0.0 if trace.start is None else (trace.start - origin).total_seconds()))
            ends.append(delays[-1] + (trace.length / (trace.rate or 1) if trace.times is None else trace.times[-1]))
        begin = min(trace.delay if trace.times is None else trace.times[0] for trace in traces)
        count = 1 if samples is None else -(-sum(trace.length * len(trace.names) for trace in traces) // samples)
        units = {chosen[name]: trace.unit for trace in traces for name in trace.names if trace.unit and name in chosen}
        timed = count > 1 and (origin is not None or len({trace.rate for trace in traces}) > 1 or any(delays))

        for span in pairwise([-np.inf, *np.linspace(begin, max(ends), count + 1)[1:-1], np.inf]):
            clocks: dict[object, list[Track]] = {}
            for trace, delay in zip(traces, delays, strict=True):
                if track := _track(trace, delay, span, chosen, timed, source):
                    mark_missing(track.values, track.names, options, source, from_file=False)
                    clocks.setdefault((trace.rate, trace.length, delay, id(trace.times)), []).append(track)
            if clocks:
                tracks = tuple(map(_stacked, clocks.values()))
                named = self.named or isinstance(options.channels, dict)
                yield Recording(tracks, Clock(origin=origin), source, named, options.lasting(), units, account=account)
                account = replace(account, skipped=())


def _stacked(tracks: list[Track]) -> Track:
    """One track from several that share a clock."""
    values = np.concatenate([track.values for track in tracks]) if tracks[1:] else tracks[0].values
    return replace(tracks[0], names=sum((track.names for track in tracks), ()), values=values)


def _track(
    trace: Trace, delay: float, span: tuple[float, float], chosen: dict[str, str], timed: bool, source: str
) -> Track | None:
    bounds, rate = np.array(span) - delay, trace.rate or 1.0
    if trace.times is None:
        first, last = np.ceil(bounds * rate).clip(0, trace.length).astype(int).tolist()
    else:
        first, last = np.searchsorted(trace.times, bounds).tolist()
    if first == last:
        return None
    rows = [row for row, name in enumerate(trace.names) if name in chosen]
    values = as_samples(np.atleast_2d(trace.load(first, last))[rows], source)
    names = tuple(chosen[trace.names[row]] for row in rows)
    if trace.times is not None:
        return Track(names, values, trace.rate, trace.times[first:last] + delay)
    return Track(names, values, trace.rate, delay + np.arange(first, last) / rate if delay or timed else None)


def _table(traces: list[Trace], source: str, rows: int | None) -> Table:
    """A table of the first `rows` of equally long arrays, named without their folder."""
    names = distinct_names(name.rpartition("/")[2] for trace in traces for name in trace.names)
    owners = [trace for trace in traces for _ in trace.names]
    columns = [row for trace in traces for row in np.atleast_2d(trace.load(0, min(trace.length, rows or trace.length)))]
    units = {name: trace.unit for name, trace in zip(names, owners, strict=True) if trace.unit}
    rate = next((trace.rate for trace in traces if trace.rate), None)
    stated = Stated(units, rate, traces[0].start, datenums=traces[0].datenums)
    return Table(pd.DataFrame(dict(zip(names, columns, strict=True)), copy=False), source, stated=stated)


def _signals_among(traces: list[Trace], options: ReadOptions, source: str) -> tuple[list[Trace], Account]:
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
