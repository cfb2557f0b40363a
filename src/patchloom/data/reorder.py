"""Putting the rows of a live source in time order, without waiting when they already are."""

import numpy as np

from patchloom.data.grid import GAP_STEPS
from patchloom.feedback import Tally


class Reorderer:
    """Rows that follow on from the last one sent pass at once. Those after a hole wait for it to be filled, until
    more than a second's worth (at least four) are waiting.
    """

    def __init__(self, rate: float, channels: int, tally: Tally) -> None:
        self.rate, self.tally = rate, tally
        self.allowance = max(4, round(rate))  # rows
        self.last: float | None = None  # the time of the last row sent
        self.times, self.values = np.empty(0), np.empty((channels, 0))  # waiting, in order of arrival

    def push(self, times: np.ndarray, values: np.ndarray, last: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The rows that are now settled, in order. `last` settles them all."""
        times, values = np.concatenate([self.times, times]), np.concatenate([self.values, values], 1)
        if not len(times):
            return times, values
        patience = self.allowance / self.rate
        if self.last is None:  # the middle of three survives one wild timestamp
            usable = times >= np.sort(times[:3])[(len(times[:3]) - 1) // 2] - patience
        else:
            usable = times > self.last + 1e-3 / self.rate
        self.tally.add("late", int((~usable).sum()))
        rows = np.flatnonzero(usable)
        ordered, firsts = np.unique(times[rows], return_index=True)
        self.tally.add("late", len(rows) - len(ordered))
        rows = rows[firsts]

        holes = np.flatnonzero(
            np.diff(ordered, prepend=ordered[:1] if self.last is None else self.last) * self.rate > GAP_STEPS
        )
        holes = holes[holes >= len(rows) - self.allowance]
        sent, waiting = np.split(rows, [holes[0] if len(holes) else len(rows)])
        if len(sent):
            self.last = float(times[sent[-1]])
            # A row far ahead of the rows that came after it has a wild timestamp.
            wild = (waiting < sent[-1]) & (times[waiting] > self.last + patience)
            self.tally.add("wild", int(wild.sum()))
            waiting = waiting[~wild]
        if last and len(waiting):
            sent, waiting, self.last = np.concatenate([sent, waiting]), waiting[:0], float(times[waiting[-1]])
        waiting = np.sort(waiting)
        self.times, self.values = times[waiting], values[:, waiting]
        return times[sent], values[:, sent]

    def state(self) -> dict[str, np.ndarray]:
        return {"last": np.array([] if self.last is None else [self.last]), "times": self.times, "values": self.values}

    def restore(self, state: dict[str, np.ndarray]) -> None:
        self.last, self.times, self.values = next(iter(state["last"].tolist()), None), state["times"], state["values"]
