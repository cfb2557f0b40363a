"""The rules for clocks that wrap, restart, repeat or run backwards. A file and a live stream follow the same ones."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from patchloom.data.account import Account
from patchloom.data.clock import Clock
from patchloom.data.grid import same_rate
from patchloom.data.lengths import SECONDS, describe_duration, describe_rate
from patchloom.errors import InputError
from patchloom.feedback import note
from patchloom.reading.timing.dates import ends_summer_time

LEAST_RUN = 8  # rows that must follow a jump back for it to count as a clock change, not as late rows
BREAK_STEPS = 2  # sample intervals put across a restart, so that a masked sample separates the two sides
CLASH = "they repeat a timestamp with other values, and the first is kept"
_COUNTER_BITS = (16, 24, 31, 32)
_SURELY_COARSE = 5  # rows per timestamp; fewer could also be a few machines that report together


class Ticking(NamedTuple):
    """What is known of a clock before its rows are looked at."""

    clock: Clock
    daily: bool = False  # it gives times of day
    rate: float | None = None


class Ordered(NamedTuple):
    rows: Any  # the rows that are kept, in order: an array or a slice
    seconds: Any  # rising
    values: np.ndarray
    account: Account
    retimed: bool = False  # some seconds differ from those in the file
    setbacks: tuple[tuple[float, float], ...] = ()  # as in a `Clock`
    tick: float | None = None  # the resolution of timestamps that are coarser than the rows
    rate: float | None = None  # the rate of the rows, if there is a `tick`


def put_in_order(
    seconds: np.ndarray, values: np.ndarray, ticking: Ticking, source: str, most_clashes: float = 0.1
) -> Ordered:
    """Put rows in the order they were taken. `most_clashes` is the share that may repeat a time with other values."""
    if (seconds[1:] > seconds[:-1]).all():
        return Ordered(slice(None), seconds, values, Account())
    rows, intervals, account = np.arange(len(seconds)), np.diff(seconds), Account()
    if (intervals < 0).sum() > 9 * (intervals > 0).sum():
        note(f"{source}: the newest row is first, so the rows are sorted")
        rows, seconds, values, intervals = rows[::-1], seconds[::-1], values[:, ::-1], -intervals[::-1]
    written, hidden = seconds, np.zeros(len(seconds))  # `hidden` is added to the seconds, but not to the times shown
    # In shuffled rows, a jump back says nothing about the clock.
    if (intervals > 0).any() and (intervals < 0).sum() <= max(1, len(intervals) / LEAST_RUN):
        period = float(np.median(intervals[intervals > 0]))
        seconds, wild = _without_glitches(seconds, period, source)
        if wild.any():
            account = account.skipping(wild.sum(), "a timestamp far from all the others", f"row {rows[wild][0] + 1:,}")
            rows, seconds, written, values = rows[~wild], seconds[~wild], written[~wild], values[:, ~wild]
        leads = known_leads(seconds, values, period, ticking)
        if leads.any():
            cause = "repeats the hour in which summer time ends" if ticking.clock.origin else "wraps around"
            note(f"{source}: its clock {cause}, and is counted on", cause)
        restarts, set_back = _restart_leads(seconds + leads, values, period, ticking.clock, source)
        seconds, hidden = seconds + leads + restarts + set_back, set_back + (leads if ticking.clock.origin else 0)
    setbacks = tuple((float(seconds[row]), float(hidden[row])) for row in np.flatnonzero(np.diff(hidden)) + 1)
    retimed = bool((seconds != written).any())
    if (np.diff(seconds) < 0).any():
        order = np.argsort(seconds, kind="stable")
        rows, seconds, values = rows[order], seconds[order], values[:, order]
        if (np.diff(rows[np.diff(seconds, prepend=-np.inf) > 0]) < 0).any():
            note(f"{source}: rows were out of time order, and are sorted")
    ordered = Ordered(rows, seconds, values, account, retimed, setbacks)
    return ordered if (np.diff(seconds) > 0).all() else _without_repeats(ordered, ticking, source, most_clashes)


def known_leads(seconds: np.ndarray, values: np.ndarray, period: float, ticking: Ticking) -> np.ndarray:
    """The seconds to add to each row for jumps of known size: midnight, counter overflow, the end of summer time."""
    intervals, jumps, clock = np.diff(seconds), np.zeros(len(seconds)), ticking.clock
    if clock.origin is None:
        cycles = [SECONDS["d"]] if ticking.daily else [2.0**bits * clock.unit for bits in _COUNTER_BITS]
        for cycle in (cycle for cycle in cycles if cycle > 20 * period):
            # A late row from before the wrap jumps forward again.
            turns = -np.round(intervals / cycle)
            jumps[1:] += cycle * turns * ((np.abs(intervals + turns * cycle) < 4 * period) & (np.abs(turns) == 1))
        if ticking.daily:  # a log that stops in the evening goes on next morning
            overnight = (jumps[1:] == 0) & (intervals < -2 * SECONDS["h"])
            jumps[1:] += np.where(overnight, np.ceil(-intervals / SECONDS["d"]) * SECONDS["d"], 0)
    elif clock.origin.tz is None and period < 1.01 * SECONDS["h"]:
        near_an_hour = np.abs(intervals + SECONDS["h"] - period) < max(2 * period, 60)
        for row in np.flatnonzero((intervals <= 0) & near_an_hour) + 1:
            back = intervals[row - 1]
            again = back == 0 and (period < 0.99 * SECONDS["h"] or _agree(values[:, row - 1], values[:, row]))
            late = back > -SECONDS["h"] / 2 + period
            if not again and not late and ends_summer_time(clock.origin + pd.Timedelta(seconds=seconds[row])):
                jumps[row] = SECONDS["h"]
    return jumps.cumsum()


def _agree(first: np.ndarray, second: np.ndarray) -> Any:
    """For each instant, whether no channel has two different values."""
    return ((first == second) | np.isnan(first) | np.isnan(second)).all(0)


def _without_glitches(seconds: np.ndarray, period: float, source: str) -> tuple[np.ndarray, np.ndarray]:
    """Retime short runs of rows with outlying timestamps into the gap that they leave.

    Returns the seconds, and a mask of the outlying rows that left no gap.
    """
    far, wild = np.flatnonzero(np.abs(np.diff(seconds)) > 100 * period), np.zeros(len(seconds), bool)
    for before, last in pairwise(far) if len(far) < 1000 else ():
        away, count, hole = slice(before + 1, last + 1), last - before, seconds[last + 1] - seconds[before]
        if not 0 < hole < 1.5 * (count + 1) * period or count > len(seconds) / 4:
            continue
        if seconds[0] - 100 * period < seconds[last] < seconds[-1] + 100 * period:  # they may just be out of place
            continue
        if hole < 0.75 * (count + 1) * period:
            wild[away] = True
        else:
            seconds = seconds.copy()
            seconds[away] = np.linspace(seconds[before], seconds[last + 1], count + 2)[1:-1]
            note(f"{source}: {count:,} rows have a timestamp far from all others, and are timed by their neighbours")
    return seconds, wild


def _restart_leads(seconds: np.ndarray, values: np.ndarray, period: float, clock: Clock, source: str) -> np.ndarray:
    """The seconds to add to each row to keep time rising: row 0 for clock restarts, row 1 for setbacks."""
    edges = np.concatenate([[0], np.flatnonzero(np.diff(seconds) < -4 * period) + 1, [len(seconds)]])
    jumps, starts = np.zeros((2, len(seconds))), np.sort(seconds[edges[:-1]])
    for earlier, first, end in zip(edges[:-2], edges[1:-1], edges[2:], strict=True):
        if min(first - earlier, end - first) < LEAST_RUN:
            continue
        before, after = seconds[earlier:first], seconds[first:end]
        nearest = np.searchsorted(before, after - 0.5 * period).clip(max=len(before) - 1)
        taken = np.abs(before[nearest] - after) <= 0.5 * period  # these times already have rows
        if taken.sum() >= 4:
            if _agree(values[:, earlier + nearest[taken]], values[:, first:end][:, taken]).mean() > 0.9:
                continue  # the same rows were sent again
            # If all the dates come again, they are another machine's.
            restarted = clock.origin is None or after[0] > before[0] + 0.1 * (before[-1] - before[0])
        else:  # the parts of one log, in the wrong order, fit end to end
            joins = np.abs(starts - after[-1] - period).min() < period
            restarted = clock.origin is None and after[0] <= starts[0] + 4 * period and not joins
        if restarted or _is_factory_date(clock, after[0]):
            is_setback = not starts_again(clock, after[0], before[-1], seconds[0])
            jumps[int(is_setback), first] = before[-1] + BREAK_STEPS * period - after[0]
    if count := np.count_nonzero(jumps):
        times = "once" if count == 1 else f"{count:,} times"
        back = describe_duration(jumps.max())
        note(f"{source}: its clock goes back {times}, by up to {back}; the rows keep their order, with a gap there")
    return jumps.cumsum(1)


def starts_again(clock: Clock, new: float, before: float, first: float) -> bool:
    """Whether a jump back is the restart of a clock that counts from the logger's start."""
    return clock.origin is None and new <= first + min(0.05 * (before - first), 10)


def _is_factory_date(clock: Clock, seconds: float) -> bool:
    """Whether this is a date that loggers reset to when their battery is flat."""
    stamp = clock.origin and clock.origin + pd.Timedelta(seconds=seconds)
    return bool(stamp and stamp.day_of_year == 1 and stamp.year in (1970, 1980, 2000) and stamp.hour == 0)


def _without_repeats(ordered: Ordered, ticking: Ticking, source: str, most_clashes: float) -> Ordered:
    """Resolve rows that share a time: duplicates, parts of one row, or samples under a coarse timestamp."""
    rows, seconds, values = ordered[:3]
    new = np.diff(seconds, prepend=-np.inf) > 0
    group = new.cumsum() - 1
    merged = values[:, new]
    if np.isnan(merged).any():
        merged = pd.DataFrame(values.T).groupby(group).first().to_numpy(values.dtype).T.copy()
    clashes = ~_agree(merged[:, group], values)
    if clashes.sum() > 0.1 * max((~new).sum(), len(rows)) and (coarse := _as_coarse(ordered, new, ticking, source)):
        return coarse
    if clashes.sum() > max(3, most_clashes * len(rows)):
        rate = len(rows) / (seconds[-1] - seconds[0] + np.median(np.diff(seconds[new]))) if new.sum() > 1 else None
        raise InputError(
            f"{source}: {clashes.sum():,} of {len(rows):,} rows repeat a timestamp. If they are of several machines "
            "or people, give group or split the file; if they are of several sensors, give variable and value; "
            "if the timestamps are coarser than the samples, give rate" + (f" ({rate:.3g} Hz?)" if rate else "")
        )
    account = ordered.account
    repeat = "they repeat a timestamp, and are merged with its first row"
    for left_out, reason in (clashes, CLASH), (~new & ~clashes, repeat):
        account = account.skipping(left_out.sum(), reason, f"row {rows[left_out.argmax()] + 1:,}")
    return ordered._replace(rows=rows[new], seconds=seconds[new], values=merged, account=account)


def _as_coarse(ordered: Ordered, new: np.ndarray, ticking: Ticking, source: str) -> Ordered | None:
    """Space out the rows that share each timestamp; None unless they look like consecutive samples."""
    seconds, values, stamps = ordered.seconds, ordered.values, ordered.seconds[new]
    counts, intervals = np.diff(np.append(np.flatnonzero(new), len(new))), np.diff(stamps)
    if np.mean(np.abs(np.diff(ordered.rows)) == 1) < 0.9:  # they were not written one after another
        return None
    tick = float(np.median(intervals)) if len(intervals) else len(seconds) / (ticking.rate or 1)
    # Only ticks with no gap beside them are sure to have all their rows.
    inner = np.flatnonzero((intervals[:-1] < 1.5 * tick) & (intervals[1:] < 1.5 * tick)) + 1
    inner = inner[counts[inner] > 0.5 * np.median(counts[inner])] if len(inner) else inner
    rate = counts[inner].sum() / intervals[inner].sum() if len(inner) else counts.max() / tick
    if ticking.rate and same_rate(1 / tick, ticking.rate):  # the timestamps alone give the rate
        return None
    expected = ticking.rate and (same_rate(rate, ticking.rate, 0.05 + 2 / len(seconds)) or len(intervals) < 2)
    if not expected and (not len(inner) or rate * tick < _SURELY_COARSE):
        return None
    if not expected and _are_interleaved(values, round(rate * tick)):
        return None
    rate = ticking.rate if ticking.rate and expected else float(f"{rate:.12g}")
    note(f"{source}: its timestamps are coarser than the samples, which are taken at {describe_rate(rate)}")
    return ordered._replace(seconds=spread_out(seconds, tick, rate, None), retimed=True, tick=tick, rate=rate)


def _are_interleaved(values: np.ndarray, count: int) -> bool:
    """Whether a channel is far closer to its value `count` rows back than one row back, as when devices alternate."""
    head = values[:, :20_000]
    if count < 2 or head.shape[1] < 4 * count:
        return False
    near, far = (pd.DataFrame(np.abs(head[:, lag:] - head[:, :-lag]).T).mean().to_numpy() for lag in (1, count))
    return bool((near > 3 * far).any())


def spread_out(
    stamps: np.ndarray, tick: float, rate: float, before: float | None, after: float | None = None
) -> np.ndarray:
    """A time for each row, where several share a timestamp. `before` and `after` are the neighbouring timestamps."""
    firsts = np.flatnonzero(np.diff(stamps, prepend=-np.inf))
    counts, distinct = np.diff(np.append(firsts, len(stamps))), stamps[firsts]
    spans = np.diff(distinct, prepend=-np.inf if before is None else before, append=np.inf if after is None else after)
    breaks = (spans > 1.5 * tick) | (spans <= 0)
    opens, closes = breaks[:-1], breaks[1:]
    span = np.where(closes, tick, spans[1:])
    # Rows may be missing at the start or the end of a stretch, and wherever a tick has clearly too few.
    short = counts < span * rate - np.where(opens | closes, 0.5, 1.5)
    period = np.where(short, 1 / rate, span / counts)
    start = distinct + np.where(short & opens & ~closes, span - counts * period, 0)
    return start.repeat(counts) + (np.arange(len(stamps)) - firsts.repeat(counts)) * period.repeat(counts)
