"""From the signals that a binary file lists to a recording, whole or in pieces."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd

from patchloom.data.clock import Clock, nominal_rate
from patchloom.data.readers.options import ReadOptions
from patchloom.data.readers.tables import mark_missing
from patchloom.data.recording import Recording, Stream, as_samples
from patchloom.errors import InputError, check_memory, listed
from patchloom.feedback import note

_CLOCK_NAME = re.compile(r"t|ts|tt|t_.*|.*_t|.*(time|stamp|zeit).*|(?-i:t[A-Z].*|T[a-z]*)", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Trace:
    """Channels that are loaded together."""

    names: list[str]
    length: int
    load: Callable[[int, int], np.ndarray]  # samples from first to last: (time,) or (channels, time)
    rate: float | None = None
    unit: str | None = None
    start: pd.Timestamp | None = None
    times: np.ndarray | None = None  # seconds from the start, where the rate does not give them
    aside: bool = False  # read only when it is asked for by name


def loader_of(samples: np.ndarray) -> Callable[[int, int], np.ndarray]:
    """The `load` of a trace whose samples, (channels, time), are already in memory."""
    return lambda first, last: samples[:, first:last]


@dataclass(frozen=True)
class Traces:
    traces: list[Trace]
    marks: Sequence[tuple[float, float, str]] = ()  # annotations: seconds from and to, and their text
    named: bool = True

    def whole(self, options: ReadOptions, source: str) -> Recording:
        size = 16.0 * sum(trace.length * len(trace.names) for trace in self.traces)
        check_memory(f"reading {source} whole", size, "inspect, predict and fit take it in pieces")
        recording = next(self.pieces(options, source, None))
        marks = pd.DataFrame(self.marks, columns=["start", "end", "label"])
        return replace(recording, annotations=marks if len(marks) else None)

    def pieces(self, options: ReadOptions, source: str, samples: int | None) -> Iterator[Recording]:
        """Stretches of equal duration, with about so many `samples` each."""
        traces = _distinct(self.traces)
        names, usual = (
            [name for own in traces if every or not own.aside for name in own.names] for every in (True, False)
        )
        chosen = options.choose(names, usual, source)
        if options.channels is None and (aside := [name for name in names if name not in chosen and name not in usual]):
            note(f"{source}: the short arrays {listed(aside, 3)} are left out; channels names any")
        traces = [trace for trace in traces if trace.length and set(trace.names) & set(chosen)]
        if not traces:
            raise InputError(f"{source} holds no signals")
        origin = min((trace.start for trace in traces if trace.start is not None), default=None)
        traces = [replace(trace, rate=trace.rate or options.rate or options.assumed_rate) for trace in traces]
        delays = [0.0 if trace.start is None else (trace.start - origin).total_seconds() for trace in traces]
        ends = [
            delay + (own.length / (own.rate or 1) if own.times is None else own.times[-1])
            for own, delay in zip(traces, delays, strict=True)
        ]
        begin = min(0.0 if own.times is None else own.times[0] for own in traces)
        count = 1 if samples is None else -(-sum(trace.length * len(trace.names) for trace in traces) // samples)
        units = {chosen[name]: own.unit for own in traces for name in own.names if own.unit and name in chosen}
        timed = count > 1 and (origin is not None or len({trace.rate for trace in traces}) > 1)

        for span in pairwise([-np.inf, *np.linspace(begin, max(ends), count + 1)[1:-1], np.inf]):
            clocks: dict[object, list[Stream]] = {}
            for trace, delay in zip(traces, delays, strict=True):
                if stream := _stream(trace, delay, span, chosen, timed, options, source):
                    clocks.setdefault((trace.rate, trace.length, delay, id(trace.times)), []).append(stream)
            streams = tuple(
                replace(
                    own[0],
                    names=sum((each.names for each in own), ()),
                    values=np.concatenate([each.values for each in own]) if own[1:] else own[0].values,
                )
                for own in clocks.values()
            )
            named = self.named or isinstance(options.channels, dict)
            yield from (
                [Recording(streams, Clock(origin=origin), source, named, options.lasting(), units)] if streams else []
            )


def _stream(
    trace: Trace,
    delay: float,
    span: tuple[float, float],
    chosen: dict[str, str],
    timed: bool,
    options: ReadOptions,
    source: str,
) -> Stream | None:
    bounds, rate = np.array(span) - delay, trace.rate or 1.0
    first, last = (
        np.ceil(bounds * rate).clip(0, trace.length).astype(int).tolist()
        if trace.times is None
        else np.searchsorted(trace.times, bounds).tolist()
    )
    if first == last:
        return None
    rows = [row for row, name in enumerate(trace.names) if name in chosen]
    values = as_samples(np.atleast_2d(trace.load(first, last))[rows], source)
    names = [chosen[trace.names[row]] for row in rows]
    mark_missing(values, names, options, source, from_file=False)
    if trace.times is not None:
        return Stream(tuple(names), values, trace.rate, trace.times[first:last] + delay)
    return Stream(tuple(names), values, trace.rate, delay + np.arange(first, last) / rate if delay or timed else None)


def _distinct(traces: list[Trace]) -> list[Trace]:
    """These formats allow one name twice, and their files cannot be edited by hand."""
    seen = Counter[str]()

    def numbered(name: str) -> str:
        seen[name] += 1
        return name if seen[name] == 1 else f"{name} #{seen[name]}"

    return [replace(trace, names=list(map(numbered, trace.names))) for trace in traces]


def with_clocks(traces: list[Trace]) -> list[Trace]:
    """A rising vector that is called a time is no signal, but the clock of those beside it that are as long.

    With one entry more, it holds the edges of their intervals.
    """
    clocks: dict[Trace, tuple[np.ndarray, pd.Timestamp | None]] = {}
    for trace in traces:
        if len(trace.names) == 1 and _CLOCK_NAME.fullmatch(trace.names[0].rpartition("/")[2]):
            ticks = np.ravel(trace.load(0, trace.length))
            if ticks.dtype.kind == "M":
                clocks[trace] = (ticks - ticks[0]) / np.timedelta64(1, "s"), pd.Timestamp(ticks[0])
            elif (ticks[1:] > ticks[:-1]).all():
                clocks[trace] = ticks.astype(np.float64), None
    signals, shared = [], dict[tuple[Trace, int], np.ndarray]()
    for trace in (trace for trace in traces if trace not in clocks and trace.load(0, 1).dtype.kind != "M"):
        folder = trace.names[0].rpartition("/")[0]
        fits = [
            own
            for own in clocks
            if own.names[0].rpartition("/")[0] in (folder, "") and own.length - trace.length in (0, 1)
        ]
        if fits:
            clock = min(fits, key=lambda own: (own.length, trace.names[0].rpartition("/")[2] not in own.names[0]))
            times = shared.setdefault((clock, trace.length), clocks[clock][0][-trace.length :])
            trace = replace(trace, times=times, rate=nominal_rate(times), start=clocks[clock][1])
        signals.append(trace)
    return signals
