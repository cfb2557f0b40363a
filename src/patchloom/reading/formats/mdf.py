"""ASAM's Measurement Data Format, in which each group of channels has its own clock."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.account import Account, Fate
from patchloom.errors import import_extra
from patchloom.reading.traces import Trace, Traces, with_times


def read_mdf(path: Path) -> Traces:
    file = import_extra("asammdf", "mdf", str(path)).MDF(path)  # it stays open for as long as its traces live
    start = pd.Timestamp(file.start_time) if file.start_time.year > 1980 else None
    traces, fates, account = [], [], Account()
    for number, group in enumerate(file.groups):
        master, count = file.masters_db.get(number), group.channel_group.cycles_nr
        if not count or master is None or getattr(group.channels[master], "sync_type", 1) != 1:
            why = "it does not run along time" if count else "it is empty"
            fates += [Fate(channel.name, "ignored", why, not count) for channel in group.channels]
            continue
        seconds = file.get_master(number).astype(np.float64)
        for index, channel in enumerate(group.channels):
            load = partial(_load, file, number, index)
            if index == master:
                fates.append(Fate(channel.name, "time", "it is the clock of its group"))
            elif (first := load(0, 1)).ndim != 1 or first.dtype.kind not in "biuf":
                fates.append(Fate(channel.name, "ignored", "it holds no single numbers", False))
            else:
                unit = file.get_channel_unit(group=number, index=index) or None
                trace, skipped = with_times(Trace([channel.name], count, load, None, unit, start), seconds, str(path))
                traces.append(trace)
                account += skipped
    return Traces(traces, account=account.with_fates(fates))


def _load(file: Any, group: int, index: int, first: int, last: int) -> np.ndarray:
    channels = [(None, group, index)]
    (signal,) = file.select(channels, first, ignore_value2text_conversions=True, record_count=last - first)
    if signal.invalidation_bits is None or signal.samples.dtype.kind not in "biuf":
        return signal.samples
    return np.where(signal.invalidation_bits, np.nan, signal.samples)
