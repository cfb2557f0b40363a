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

LEAST_RUN = 8  # rows that must follow a jump back, for it to be the clock's and not theirs
BREAK_STEPS = 2  # from the last row before a restart to the first after it, so that a masked sample parts them
CLASH = "they repeat a timestamp with other values, and the first is kept"
_COUNTER_BITS = (16, 24, 31, 32)
_SURELY_COARSE = 5  # rows with one timestamp; fewer may as well be of a few machines


class Ticking(NamedTuple):
    """What is known of a clock before its rows are looked at."""

    clock: Clock
    daily: bool = False  # it gives times of day
    rate: float | None = None


class Ordered(NamedTuple):
    rows: Any  # those that are kept, in order: an array or a slice
    seconds: Any  # rising
    values: np.ndarray
    account: Account
    retimed: bool = False  # some seconds are not those written
    setbacks: tuple[tuple[float, float], ...] = ()  # as in a `Clock`
    tick: float | None = None  # of timestamps that are coarser than the rows
    rate: float | None = None  # and then the rate of the rows


def put_in_order(
    seconds: np.ndarray, values: np.ndarray, ticking: Ticking, source: str, most_clashes: float = 0.1
) -> Ordered:
    """Rows in the order they were taken. `most_clashes` is the share that may give other values for one time."""
    if (seconds[1:] > seconds[:-1]).all():
        return Ordered(slice(None), seconds, values, Account())
    rows, steps, account = np.arange(len(seconds)), np.diff(seconds), Account()
    if (steps < 0).sum() > 9 * (steps > 0).sum():
        note(f"{source}: the newest row is first, so the rows are sorted")
        rows, seconds, values, steps = rows[::-1], seconds[::-1], values[:, ::-1], -steps[::-1]
    written, hidden = seconds, np.zeros(len(seconds))  # what is added to the seconds, but not to the times shown
    # In rows that are shuffled, a step back says nothing of the clock.
    if (steps > 0).any() and (steps < 0).sum() <= max(1, len(steps) / LEAST_RUN):
        step = float(np.median(steps[steps > 0]))
        seconds, wild = _without_glitches(seconds, step, source)
        if wild.any():
            account = account.skipping(wild.sum(), "a timestamp far from all the others", f"row {rows[wild][0] + 1:,}")
            rows, seconds, written, values = rows[~wild], seconds[~wild], written[~wild], values[:, ~wild]
        leads = known_leads(seconds, values, step, ticking)
        if leads.any():
            cause = "repeats the hour in which summer time ends" if ticking.clock.origin else "wraps around"
            note(f"{source}: its clock {cause}, and is counted on", cause)
        restarts, set_back = _restart_leads(seconds + leads, values, step, ticking.clock, source)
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


def known_leads(seconds: np.ndarray, values: np.ndarray, step: float, ticking: Ticking) -> np.ndarray:
    """What to add to each row's time for the jumps of a known size: midnight, a counter's end, and summer time's."""
    steps, jumps, clock = np.diff(seconds), np.zeros(len(seconds)), ticking.clock
    if clock.origin is None:
        periods = [SECONDS["d"]] if ticking.daily else [2.0**bits * clock.unit for bits in _COUNTER_BITS]
        for period in (period for period in periods if period > 20 * step):
            # A late row from before the wrap jumps forward again.
            turns = -np.round(steps / period)
            jumps[1:] += period * turns * ((np.abs(steps + turns * period) < 4 * step) & (np.abs(turns) == 1))
        if ticking.daily:  # a log that stops in the evening goes on next morning
            jumps[1:] += np.where(
                (jumps[1:] == 0) & (steps < -2 * SECONDS["h"]), np.ceil(-steps / SECONDS["d"]) * SECONDS["d"], 0
            )
    elif clock.origin.tz is None and step < 1.01 * SECONDS["h"]:
        for row in np.flatnonzero((steps <= 0) & (np.abs(steps + SECONDS["h"] - step) < max(2 * step, 60))) + 1:
            again = steps[row - 1] == 0 and (step < 0.99 * SECONDS["h"] or _agree(values[:, row - 1], values[:, row]))
            late = steps[row - 1] > -SECONDS["h"] / 2 + step
            if not again and not late and ends_summer_time(clock.origin + pd.Timedelta(seconds=seconds[row])):
                jumps[row] = SECONDS["h"]
    return jumps.cumsum()


def _agree(first: np.ndarray, second: np.ndarray) -> Any:
    """For each instant, whether no channel has two different values."""
    return ((first == second) | np.isnan(first) | np.isnan(second)).all(0)


def _without_glitches(seconds: np.ndarray, step: float, source: str) -> tuple[np.ndarray, np.ndarray]:
    """A few rows that leave for a time of their own and come back go in the hole that they left, if there is one.

    Also which of them had none.
    """
    far, wild = np.flatnonzero(np.abs(np.diff(seconds)) > 100 * step), np.zeros(len(seconds), bool)
    for before, last in pairwise(far) if len(far) < 1000 else ():
        away, count, hole = slice(before + 1, last + 1), last - before, seconds[last + 1] - seconds[before]
        if not 0 < hole < 1.5 * (count + 1) * step or count > len(seconds) / 4:
            continue
        if seconds[0] - 100 * step < seconds[last] < seconds[-1] + 100 * step:  # they may just be out of place
            continue
        if hole < 0.75 * (count + 1) * step:
            wild[away] = True
        else:
            seconds = seconds.copy()
            seconds[away] = np.linspace(seconds[before], seconds[last + 1], count + 2)[1:-1]
            note(f"{source}: {count:,} rows have a timestamp far from all others, and are timed by their neighbours")
    return seconds, wild


def _restart_leads(seconds: np.ndarray, values: np.ndarray, step: float, clock: Clock, source: str) -> np.ndarray:
    """What to add to each row's time so that the clock goes on: where it started again, and where it was set back."""
    edges = np.concatenate([[0], np.flatnonzero(np.diff(seconds) < -4 * step) + 1, [len(seconds)]])
    jumps, starts = np.zeros((2, len(seconds))), np.sort(seconds[edges[:-1]])
    for earlier, first, end in zip(edges[:-2], edges[1:-1], edges[2:], strict=True):
        if min(first - earlier, end - first) < LEAST_RUN:
            continue
        before, after = seconds[earlier:first], seconds[first:end]
        nearest = np.searchsorted(before, after - 0.5 * step).clip(max=len(before) - 1)
        taken = np.abs(before[nearest] - after) <= 0.5 * step  # these times have had their rows
        if taken.sum() >= 4:
            if _agree(values[:, earlier + nearest[taken]], values[:, first:end][:, taken]).mean() > 0.9:
                continue  # the same rows were sent again
            # Dates that all come again are those of another machine.
            restarted = clock.origin is None or after[0] > before[0] + 0.1 * (before[-1] - before[0])
        else:  # the parts of one log, in the wrong order, fit end to end
            joins = np.abs(starts - after[-1] - step).min() < step
            restarted = clock.origin is None and after[0] <= starts[0] + 4 * step and not joins
        if restarted or _is_factory_date(clock, after[0]):
            jumps[int(not starts_again(clock, after[0], before[-1], seconds[0])), first] = (
                before[-1] + BREAK_STEPS * step - after[0]
            )
    if count := np.count_nonzero(jumps):
        times = "once" if count == 1 else f"{count:,} times"
        back = describe_duration(jumps.max())
        note(f"{source}: its clock goes back {times}, by up to {back}; the rows keep their order, with a gap there")
    return jumps.cumsum(1)


def starts_again(clock: Clock, new: float, before: float, first: float) -> bool:
    """Whether a jump back is that of a clock which counts from the logger's start. Its times are then counted on."""
    return clock.origin is None and new <= first + min(0.05 * (before - first), 10)


def _is_factory_date(clock: Clock, seconds: float) -> bool:
    """Where a logger starts once its battery is flat."""
    stamp = clock.origin and clock.origin + pd.Timedelta(seconds=seconds)
    return bool(stamp and stamp.day_of_year == 1 and stamp.year in (1970, 1980, 2000) and stamp.hour == 0)


def _without_repeats(ordered: Ordered, ticking: Ticking, source: str, most_clashes: float) -> Ordered:
    """Rows of one time are the same row again, or its other cells, or samples under a timestamp that is too coarse."""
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
    for left_out, reason in (
        (clashes, CLASH),
        (~new & ~clashes, "they repeat a timestamp, and are merged with its first row"),
    ):
        account = account.skipping(left_out.sum(), reason, f"row {rows[left_out.argmax()] + 1:,}")
    return ordered._replace(rows=rows[new], seconds=seconds[new], values=merged, account=account)


def _as_coarse(ordered: Ordered, new: np.ndarray, ticking: Ticking, source: str) -> Ordered | None:
    """None unless the rows of each timestamp are consecutive samples."""
    seconds, values, stamps = ordered.seconds, ordered.values, ordered.seconds[new]
    counts, steps = np.diff(np.append(np.flatnonzero(new), len(new))), np.diff(stamps)
    if np.mean(np.abs(np.diff(ordered.rows)) == 1) < 0.9:  # they were not written one after another
        return None
    tick = float(np.median(steps)) if len(steps) else len(seconds) / (ticking.rate or 1)
    inner = np.flatnonzero((steps[:-1] < 1.5 * tick) & (steps[1:] < 1.5 * tick)) + 1  # these lack no rows at an edge
    inner = inner[counts[inner] > 0.5 * np.median(counts[inner])] if len(inner) else inner
    rate = counts[inner].sum() / steps[inner].sum() if len(inner) else counts.max() / tick
    if ticking.rate and same_rate(1 / tick, ticking.rate):  # the timestamps alone give the rate
        return None
    expected = ticking.rate and (same_rate(rate, ticking.rate, 0.05 + 2 / len(seconds)) or len(steps) < 2)
    if not expected and (
        not len(inner) or rate * tick < _SURELY_COARSE or _are_interleaved(values, round(rate * tick))
    ):
        return None
    rate = ticking.rate if ticking.rate and expected else float(f"{rate:.12g}")
    note(f"{source}: its timestamps are coarser than the samples, which are taken at {describe_rate(rate)}")
    return ordered._replace(seconds=spread_out(seconds, tick, rate, None), retimed=True, tick=tick, rate=rate)


def _are_interleaved(values: np.ndarray, count: int) -> bool:
    """Whether some channel is far more like itself `count` rows before than like the row before, as in a fleet."""
    some = values[:, :20_000]
    if count < 2 or some.shape[1] < 4 * count:
        return False
    near, far = (pd.DataFrame(np.abs(some[:, lag:] - some[:, :-lag]).T).mean().to_numpy() for lag in (1, count))
    return bool((near > 3 * far).any())


def spread_out(
    stamps: np.ndarray, tick: float, rate: float, before: float | None, after: float | None = None
) -> np.ndarray:
    """A time for each row, from timestamps that several share. `before` and `after` are the timestamps around them."""
    firsts = np.flatnonzero(np.diff(stamps, prepend=-np.inf))
    counts, own = np.diff(np.append(firsts, len(stamps))), stamps[firsts]
    spans = np.diff(own, prepend=-np.inf if before is None else before, append=np.inf if after is None else after)
    breaks = (spans > 1.5 * tick) | (spans <= 0)
    opens, closes = breaks[:-1], breaks[1:]
    span = np.where(closes, tick, spans[1:])
    # Rows are lacking before the first of a stretch, after its last, and wherever there are clearly too few.
    short = counts < span * rate - np.where(opens | closes, 0.5, 1.5)
    step = np.where(short, 1 / rate, span / counts)
    start = own + np.where(short & opens & ~closes, span - counts * step, 0)
    return start.repeat(counts) + (np.arange(len(stamps)) - firsts.repeat(counts)) * step.repeat(counts)
