"""Cutting a signal that comes in bursts into one step for each, with the same result however it comes in pieces."""

import numpy as np

from patchloom.data.resampling import Samples
from patchloom.store.state import State


def whole_bursts(
    values: np.ndarray, times: np.ndarray | None, rate: float | None, length: int, kept: State, last: bool = False
) -> Samples:
    """The runs of `length` that (..., time) samples complete. `kept` holds the rest until the next call.

    A pause of more than a quarter of that ends a burst. What is left of it is padded if it is nearly whole, and
    otherwise dropped. `last` ends the newest burst too.
    """
    if times is not None:  # a gap is marked by a masked sample, which is no part of a burst
        present = ~np.isnan(values).all(tuple(range(values.ndim - 1)))
        values, times = values[..., present], times[present]
    if "burst" in kept:
        values = np.concatenate([kept["burst"], values], -1)
        times = None if times is None else np.append(kept["burst times"], times)
    count = values.shape[-1]
    firsts = np.zeros(1, np.int64)
    if times is not None and count:
        firsts = np.flatnonzero(np.diff(times, prepend=-np.inf) * (rate or 1) > length / 4)
    ends = np.append(firsts[1:], count)
    steps = (ends - firsts + length // 11) // length
    if not last:
        steps[-1] = (count - firsts[-1]) // length
    rest = slice(count if last else firsts[-1] + steps[-1] * length, None)
    kept |= {"burst": values[..., rest].copy()} | ({} if times is None else {"burst times": times[rest].copy()})
    burst = np.arange(len(firsts)).repeat(steps * length)
    columns = firsts[burst] + np.arange(len(burst)) - ((steps.cumsum() - steps) * length)[burst]
    inside = np.minimum(columns, ends[burst] - 1)
    whole = np.where(columns == inside, values[..., inside], np.nan)
    return whole, None if times is None else times[inside] + (columns - inside) / (rate or 1)
