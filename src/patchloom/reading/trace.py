"""One array of an instrument's file, whose samples are loaded only when they are asked for."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from patchloom.data.account import Account
from patchloom.data.clock import Clock, nominal_rate
from patchloom.data.recording import as_samples
from patchloom.reading.timing.ordering import Ticking, put_in_order


@dataclass(frozen=True, eq=False)
class Trace:
    """Channels that are loaded together."""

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
