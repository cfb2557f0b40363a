"""Putting the rows of a live source in time order, without waiting when they already are."""

from dataclasses import replace

import numpy as np

from patchloom.data.grid import GAP_STEPS
from patchloom.feedback import Tally
from patchloom.reading.timing.ordering import BREAK_STEPS, LEAST_RUN, Ticking, known_leads, spread_out, starts_again
from patchloom.store.state import State

_REMEMBERED = 2048  # rows kept in the history, to recognise those that are sent again
_SETBACKS = 16  # how many of the latest are kept, since waiting rows may still need them
_SAVED_ARRAYS = ("previous", "open_tick", "waiting", "behind", "history")


class Reorderer:
    """Rows that follow on from the last one sent pass at once. Those after a hole wait for it to be filled, until
    more than a second's worth (at least four) are waiting.

    Rows from the past are dropped if they were sent before. If they are new and keep coming, the clock was set back,
    and they are followed. Here a row is a column of one array: its second, and then its values.
    """

    def __init__(self, ticking: Ticking, tick: float | None, channels: int, tally: Tally) -> None:
        self.ticking, self.tick, self.tally = ticking, tick, tally
        self.rate = ticking.rate or 1.0
        self.allowance = max(4, round(self.rate))  # rows
        self.last: float | None = None  # the second of the last row sent
        self.lead = 0.0  # what is added to the seconds as written
        self.sent, self.replaying = 0, False
        self.clock = ticking.clock
        empty = np.empty((1 + channels, 0))
        self.previous = empty  # the last row that came, as written
        self.open_tick, self.tick_before = empty, np.nan  # rows under a coarse timestamp that more may share
        self.waiting = empty  # rows after a hole, in order of arrival
        self.behind = empty  # rows older than the last one sent
        self.history = np.empty((2, 0))  # seconds and checksums of rows sent, sparser for older ones

    def __len__(self) -> int:
        """The rows that are held back and will be sent."""
        return self.waiting.shape[1] + self.open_tick.shape[1]

    def push(self, seconds: np.ndarray, values: np.ndarray, last: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The rows that are now settled, in order. `last` settles them all."""
        rows = self._unwrapped(np.vstack([seconds, values]))
        rows = rows if self.tick is None else self._spaced_out(rows, last)
        parts, lead = [], self.lead
        for run in np.split(rows, np.flatnonzero(np.diff(rows[0]) < -self.allowance / self.rate) + 1, 1):
            run[0] += self.lead - lead
            parts.append(self._in_order(self._without_past(run)))
        self.open_tick[0] += self.lead - lead
        if last:
            self._drop_behind()
            parts.append(self._send(self.waiting[:, np.argsort(self.waiting[0])]))
            self.waiting = self.waiting[:, :0]
        rows = np.concatenate(parts, 1) if parts[1:] else parts[0]
        return rows[0], rows[1:]

    def _unwrapped(self, rows: np.ndarray) -> np.ndarray:
        if not rows.size:
            return rows
        both, period = np.concatenate([self.previous, rows], 1), self.tick or 1 / self.rate
        self.previous, intervals = rows[:, -1:].copy(), np.diff(both[0])
        if ((intervals > 0) & (intervals < 10 * period)).all():
            rows[0] += self.lead
            return rows
        leads = known_leads(both[0], both[1:], period, self.ticking)[-rows.shape[1] :]
        rows[0] += self.lead + leads
        jumps, self.lead = np.diff(leads, prepend=0), self.lead + leads[-1]
        for row in np.flatnonzero(jumps) if self.clock.origin is not None else ():
            self._show_as_written(rows[0, row], jumps[row])
        return rows

    def _show_as_written(self, second: float, jump: float) -> None:
        earlier = self.clock.setbacks[-_SETBACKS:]
        self.clock = replace(self.clock, setbacks=(*earlier, (second, jump + (earlier[-1][1] if earlier else 0))))

    def _spaced_out(self, rows: np.ndarray, last: bool) -> np.ndarray:
        assert self.tick is not None
        rows = np.concatenate([self.open_tick, rows], 1)
        closed = rows.shape[1] if last else 1 + int(np.flatnonzero(np.diff(rows[0])).max(initial=-1))
        rows, self.open_tick = rows[:, :closed], rows[:, closed:].copy()
        if (surplus := self.open_tick.shape[1] - round(3 * self.tick * self.rate) - LEAST_RUN) > 0:  # a stuck clock
            self.tally.add("late", surplus)
            self.open_tick = self.open_tick[:, :-surplus]
        if closed:
            before = None if np.isnan(self.tick_before) else self.tick_before
            after = next(iter(self.open_tick[0]), None)
            self.tick_before, rows[0] = rows[0, -1], spread_out(rows[0], self.tick, self.rate, before, after)
        return rows

    def _without_past(self, run: np.ndarray) -> np.ndarray:
        """Hold back the leading rows that are older than the last one sent, or shift them if the clock was set back."""
        if self.last is None or not run.size:
            return run
        ahead = run[0] > self.last + 1e-3 / self.rate
        count = int(ahead.argmax()) if ahead.any() else len(ahead)
        if self.behind.size and run[0, 0] < self.behind[0, -1] - self.allowance / self.rate:
            self._drop_behind()
        if count:
            self.behind = np.concatenate([self.behind, run[:, :count]], 1)
            if self._was_set_back():
                return self._follow(np.concatenate([self.behind, run[:, count:]], 1))
            if self.replaying:  # the last row is kept, to show how far the replay has come
                self.tally.add("late", self.behind.shape[1] - 1)
                self.behind = self.behind[:, -1:]
        if count < len(ahead):
            self._drop_behind()
        return run[:, count:]

    def _drop_behind(self) -> None:
        self.tally.add("late", self.behind.shape[1])
        self.behind, self.replaying = self.behind[:, :0], False

    def _was_set_back(self) -> bool:
        """Decide after 3 seconds of new values at times already sent, or after 10 seconds of other old rows."""
        if self.replaying:
            return False
        rows = self.behind[:, : max(LEAST_RUN, round(10 * self.rate))]
        places = np.searchsorted(self.history[0], rows[0] - 0.5 / self.rate)
        known = np.append(self.history, [[np.inf], [0]], 1)[:, places]
        taken = np.abs(known[0] - rows[0]) <= 0.5 / self.rate
        self.replaying = 2 * (known[1] == _checksums(rows))[taken].sum() > taken.sum()
        least = max(4, round(3 * self.rate)) if taken.any() else max(LEAST_RUN, round(10 * self.rate))
        if self.replaying or rows.shape[1] < least:
            return False
        self.replaying = np.mean(np.diff(rows[0]) > 0) < 0.8  # a clock that stands or jumps about cannot be followed
        return not self.replaying

    def _follow(self, rows: np.ndarray) -> np.ndarray:
        assert self.last is not None
        jump, first = self.last + BREAK_STEPS / self.rate - rows[0, 0], next(iter(self.history[0]), 0.0)
        if not starts_again(self.clock, rows[0, 0] - self.lead, self.last - self.lead, first):
            self._show_as_written(rows[0, 0] + jump, jump)
        self.tally.add("setbacks")
        self.tally.add("wild", self.waiting.shape[1])
        self.lead, self.tick_before = self.lead + jump, self.tick_before + jump
        self.behind = self.waiting = rows[:, :0]
        rows[0] += jump
        return rows

    def _in_order(self, rows: np.ndarray) -> np.ndarray:
        rows = np.concatenate([self.waiting, rows], 1)
        times, patience = rows[0], self.allowance / self.rate
        if not len(times):
            return rows
        if self.last is None:  # the median of three is safe from one wild timestamp
            usable = times >= np.sort(times[:3])[(len(times[:3]) - 1) // 2] - patience
        else:
            usable = times > self.last + 1e-3 / self.rate
        places = np.flatnonzero(usable)
        ordered, firsts = np.unique(times[places], return_index=True)
        self.tally.add("late", len(times) - len(ordered))
        places = places[firsts]

        intervals = np.diff(ordered, prepend=ordered[:1] if self.last is None else self.last)
        holes = np.flatnonzero(intervals * self.rate > GAP_STEPS)
        holes = holes[holes >= len(places) - self.allowance]
        sent, waiting = np.split(places, [holes[0] if len(holes) else len(places)])
        if len(sent):  # a row far ahead of the rows that came after it has a wild timestamp
            wild = (waiting < sent[-1]) & (times[waiting] > times[sent[-1]] + patience)
            self.tally.add("wild", int(wild.sum()))
            waiting = waiting[~wild]
        self.waiting = rows[:, np.sort(waiting)]
        return self._send(rows[:, sent])

    def _send(self, rows: np.ndarray) -> np.ndarray:
        if not rows.size:
            return rows
        every = max(1, round(self.rate / 2))
        if (sample := rows[:, -self.sent % every :: every]).size:
            self.history = np.concatenate([self.history, [sample[0], _checksums(sample)]], 1)
            while (older := self.history.shape[1] - _REMEMBERED // 2) > _REMEMBERED // 2:
                self.history = np.delete(self.history, slice(1, older, 2), 1)
        self.last, self.sent = float(rows[0, -1]), self.sent + rows.shape[1]
        return rows

    def state(self) -> State:
        last = np.nan if self.last is None else self.last
        numbers = np.array([last, self.lead, self.sent, self.replaying, self.tick_before])
        arrays = {name: getattr(self, name) for name in _SAVED_ARRAYS}
        return {"numbers": numbers, "setbacks": np.array(self.clock.setbacks).reshape(-1, 2), **arrays}

    def restore(self, state: State) -> None:
        last, self.lead, sent, replaying, self.tick_before = state["numbers"].tolist()
        self.last, self.sent, self.replaying = None if np.isnan(last) else last, int(sent), bool(replaying)
        self.clock = replace(self.clock, setbacks=tuple(map(tuple, state["setbacks"].tolist())))
        for name in _SAVED_ARRAYS:
            setattr(self, name, state[name].copy())


def _checksums(rows: np.ndarray) -> np.ndarray:
    """A checksum of each row's values, taken in float32 so that it does not depend on how they were written."""
    with np.errstate(over="ignore"):
        bits = np.where(np.isnan(rows[1:]), np.inf, rows[1:]).astype(np.float32).view(np.uint32).astype(np.uint64)
    return (bits * np.arange(1, 2 * len(bits), 2, dtype=np.uint64)[:, None]).sum(0).astype(np.float64)
