"""From the arrays that an instrument's file lists to a recording, whole or in pieces."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise

import numpy as np
import pandas as pd

from patchloom.data.account import Account, Fate
from patchloom.data.clock import Clock
from patchloom.data.recording import Recording, Track, as_samples
from patchloom.errors import InputError, check_memory
from patchloom.reading.arrays_as_columns import labelled_table, signals_among
from patchloom.reading.numbers import mark_missing
from patchloom.reading.options import ReadOptions, find_column
from patchloom.reading.table import Table, distinct_names
from patchloom.reading.trace import Trace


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
        """The arrays as a table, if one of that name has an entry for each sample."""
        if self.declared or not find_column(column, [trace.leaf for trace in self.traces]):
            return None
        self._check_size(source)
        table = labelled_table(self.traces, column, source)
        return table and replace(table, account=self.account + table.account)

    def _check_size(self, source: str) -> None:
        size = 16.0 * sum(trace.length * len(trace.names) for trace in self.traces if not trace.aside)
        check_memory(f"reading {source} whole", size, "inspect, predict and fit take it in pieces")

    def _signals(self, options: ReadOptions, source: str) -> tuple[list[Trace], Account]:
        traces = [trace for trace in self.traces if trace.length]
        names = iter(distinct_names(name for trace in traces for name in trace.names))
        traces = [replace(trace, names=list(islice(names, len(trace.names)))) for trace in traces]
        traces, account = (traces, Account()) if self.declared else signals_among(traces, options, source)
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
                if track := _track(trace, delay, span, chosen, timed, options, source):
                    clocks.setdefault((trace.rate, trace.length, delay, id(trace.times)), []).append(track)
            tracks = tuple(map(_stacked, clocks.values()))
            if tracks:
                named = self.named or isinstance(options.channels, dict)
                yield Recording(tracks, Clock(origin=origin), source, named, options.lasting(), units, account=account)
                account = replace(account, skipped=())


def _stacked(tracks: list[Track]) -> Track:
    """One track from several that share a clock."""
    values = np.concatenate([track.values for track in tracks]) if tracks[1:] else tracks[0].values
    return replace(tracks[0], names=sum((track.names for track in tracks), ()), values=values)


def _track(
    trace: Trace,
    delay: float,
    span: tuple[float, float],
    chosen: dict[str, str],
    timed: bool,
    options: ReadOptions,
    source: str,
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
    names = [chosen[trace.names[row]] for row in rows]
    mark_missing(values, names, options, source, from_file=False)
    if trace.times is not None:
        return Track(tuple(names), values, trace.rate, trace.times[first:last] + delay)
    return Track(tuple(names), values, trace.rate, delay + np.arange(first, last) / rate if delay or timed else None)
