"""From a detector's steps to events that an operator can act on."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from patchloom.data.watch import STATES

CALM_STEPS = 8  # this many steps with no alarm end an event
_DETAILS = ("measure", "value", "expected")
_NAMED = 3  # channels of an event
STOPPED_SCORE = 2  # a step with a dead or stuck sensor scores at least this many times the threshold


def events(steps: pd.DataFrame, channels: Sequence[str], kinds: Sequence[str], threshold: float) -> pd.DataFrame:
    """From steps that are indexed by number, with a score and a state for each channel, to a row for each event.

    A sensor that stops is an event of its own, so that it hides no later fault of the machine.
    """
    scores, states = (steps[[f"{kind}_{name}" for name in channels]].to_numpy() for kind in ("score", "state"))
    working = np.where(states > 0, 0, scores)
    alarming = working.max(1, initial=0) > threshold
    table = _deviations(steps[alarming], working[alarming], channels, kinds, threshold)
    stops = []
    for place in np.flatnonzero(states.any(0)).tolist():
        for state in set(states[:, place]) - {0}:
            rows = np.flatnonzero(states[:, place] == state)
            first, last = _bounds(steps.index[rows], 1)
            peaks = np.fmax.reduceat(scores[rows, place], first).clip(min=STOPPED_SCORE * threshold)
            stop = _rows(steps.iloc[rows], first, last, peaks, STATES[state], channels, np.eye(1, len(channels), place))
            # Until a sensor is known to be stuck, it alarms as one that has gone quiet. That is the same event.
            quiet = table[table["channel"] == channels[place]]
            before = np.searchsorted(quiet["last"], stop["first"] - CALM_STEPS)
            same = np.append(quiet["first"], np.inf)[before] < stop["first"]
            same &= np.append(quiet["last"], np.inf)[before] <= stop["last"]
            for name in "start", "first":
                stop.loc[same, name] = quiet[name].array[before[same]]
            table = table.drop(quiet.index[before[same]])
            stops.append(stop)
    table = pd.concat([table, *stops] if len(table) else stops or [table]).sort_values("first", kind="stable")
    return table.drop(columns=["first", "last"]).reset_index(drop=True)


def _bounds(numbers: pd.Index, calm: int) -> tuple[np.ndarray, np.ndarray]:
    """The places of the first and the last of each run of steps that are at most `calm` apart."""
    begins = np.diff(numbers, prepend=-2 * calm) > calm
    return np.flatnonzero(begins), np.flatnonzero(np.roll(begins, -1))


def _deviations(
    steps: pd.DataFrame, scores: np.ndarray, channels: Sequence[str], kinds: Sequence[str], threshold: float
) -> pd.DataFrame:
    first, last = _bounds(steps.index, CALM_STEPS)
    members = np.maximum.reduceat(steps[kinds].to_numpy(), first)
    # A level that alarms is the plainest thing to say, though the other members see it too.
    level, shape = members[:, :2].T
    kind = np.where((level > threshold) & (level >= shape), "level", np.array(kinds)[members.argmax(1)])
    peaks = np.maximum.reduceat(scores, first)
    # Every channel scores a little all the time, so only what stands well above that is shared out.
    totals = np.add.reduceat((scores - threshold / 2).clip(min=0), first)
    return _rows(steps, first, last, peaks.max(1), kind, channels, totals / totals.sum(1, keepdims=True))


def _rows(
    steps: pd.DataFrame,
    first: np.ndarray,
    last: np.ndarray,
    score: np.ndarray,
    kind: object,
    channels: Sequence[str],
    shares: np.ndarray,
) -> pd.DataFrame:
    """`first` and `last` are places among the steps. The columns of those names hold the steps' numbers."""
    shares = np.broadcast_to(shares, (len(first), len(channels)))
    table = {"start": steps["start"].array[first], "end": steps["end"].array[last], "score": score, "kind": kind}
    ranks = np.argsort(-shares, 1, kind="stable")[:, :_NAMED]
    table |= {"channel": np.array(channels)[ranks[:, 0]]}
    table |= {f"share_{name}": share for name, share in zip(channels, shares.T, strict=True)}
    score, *details = (
        steps[[f"{column}_{name}" for name in channels]].to_numpy(float) for column in ("score", *_DETAILS)
    )
    for rank, place in enumerate(ranks.T):
        # Each channel's values are those of the step at which it scored highest.
        rows = [
            start + score[start : end + 1, own].argmax() for start, end, own in zip(first, last, place, strict=True)
        ]
        counts, suffix = shares[np.arange(len(place)), place] > 0, f"_{rank + 1}" * (rank > 0)
        table[f"channel{suffix}"] = pd.Series(np.array(channels)[place], dtype="str").where(counts).array
        for name, each in zip(_DETAILS, details, strict=True):
            table[f"{name}{suffix}"] = np.where(counts, each[np.array(rows, np.int64), place], np.nan)
    return pd.DataFrame(table | {"first": steps.index[first], "last": steps.index[last]})
