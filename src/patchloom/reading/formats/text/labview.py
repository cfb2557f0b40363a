"""LabVIEW's text files, in which each segment of rows may state when it began."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from patchloom.reading.table import Table

_SEGMENT = re.compile(rb"(?ms)^Channels[\t,].*?^\*\*\*End_of_Header[^\n]*\n(?:X_Value[^\n]*\n)?")
_ROW = re.compile(rb"(?m)^[\t,]*[-+\dNI]")


def with_segment_times(table: Table, content: bytes) -> Table:
    """With each row's seconds from the start of the first segment. `content` is the whole file."""
    headers, rate = list(_SEGMENT.finditer(content)), table.stated.rate
    clocks = [name for name in table.names if name.startswith("X_Value")]
    if len(headers) < 2 or not rate or not clocks:
        return table
    ends = [*(header.start() for header in headers[1:]), len(content)]
    counts = np.array([len(_ROW.findall(content, own.end(), end)) for own, end in zip(headers, ends, strict=True)])
    if counts.sum() != len(table) or not counts.all():
        return table

    def setting(header: re.Match[bytes], name: bytes) -> str:
        found = re.search(rb"(?m)^%b[\t,]([^\t\r\n]*)" % name, header[0])
        return "" if found is None else re.sub(r",(?=\d+(E[-+]\d+)?$)|,.*", ".", found[1].decode("latin-1")).rstrip(".")

    stamps = pd.to_datetime(
        [f"{setting(own, b'Date')} {setting(own, b'Time')[:15]}" for own in headers], format="mixed", errors="coerce"
    )
    starts = np.asarray((stamps - stamps[0]).total_seconds())
    if not (np.diff(starts) > 0).all():  # all may count from one instant
        starts = pd.to_numeric([setting(own, b"X0") for own in headers], errors="coerce")
    if not (np.diff(starts) > 0).all():
        return table
    firsts, columns = counts.cumsum() - counts, {}
    for name in clocks:
        written = table.cells[name].to_numpy(np.float64, na_value=np.nan)
        if (np.diff(written) > 0).all():  # it counts on across the segments
            continue
        within = (
            (np.arange(len(table)) - firsts.repeat(counts)) / rate
            if np.isnan(written).any()
            else written - written[firsts].repeat(counts)
        )
        # The stated times are a little off, so a segment that follows on within a step has no gap before it.
        lengths, own = within[firsts + counts - 1] + 1 / rate, starts.astype(np.float64)
        for index in range(1, len(own)):
            if starts[index] - starts[index - 1] < lengths[index - 1] + 1 / rate:
                own[index] = own[index - 1] + lengths[index - 1]
        columns[name] = own.repeat(counts) + within
    return replace(table, cells=table.cells.assign(**columns))
