"""LabVIEW's text files, in which each segment of rows may state when it began."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from patchloom.reading.table import Table

_SEGMENT = re.compile(rb"(?ms)^Channels[\t,].*?^\*\*\*End_of_Header[^\n]*\n(?:X_Value[^\n]*\n)?")
_ROW = re.compile(rb"(?m)^[\t,]*[-+\dNI]")


def with_segment_times(table: Table, content: bytes) -> Table:
    """The table with its time columns counted from the start of the first segment. `content` is the whole file."""
    headers, rate = list(_SEGMENT.finditer(content)), table.stated.rate
    clocks = [name for name in table.names if name.startswith("X_Value")]
    if len(headers) < 2 or not rate or not clocks:
        return table
    ends = [*(header.start() for header in headers[1:]), len(content)]
    counts = np.array([len(_ROW.findall(content, head.end(), end)) for head, end in zip(headers, ends, strict=True)])
    if counts.sum() != len(table) or not counts.all():
        return table

    def setting(header: re.Match[bytes], name: bytes) -> str:
        found = re.search(rb"(?m)^%b[\t,]([^\t\r\n]*)" % name, header[0])
        return "" if found is None else re.sub(r",(?=\d+(E[-+]\d+)?$)|,.*", ".", found[1].decode("latin-1")).rstrip(".")

    stamps = [f"{setting(header, b'Date')} {setting(header, b'Time')[:15]}" for header in headers]
    dates = pd.to_datetime(stamps, format="mixed", errors="coerce")
    starts = np.asarray((dates - dates[0]).total_seconds())
    if not (np.diff(starts) > 0).all():  # every segment may state the same date, and its offset as X0
        starts = pd.to_numeric([setting(header, b"X0") for header in headers], errors="coerce")
    if not (np.diff(starts) > 0).all():
        return table
    firsts, columns = counts.cumsum() - counts, {}
    for name in clocks:
        written = table.cells[name].to_numpy(np.float64, na_value=np.nan)
        if (np.diff(written) > 0).all():  # it counts on across the segments
            continue
        if np.isnan(written).any():
            within = (np.arange(len(table)) - firsts.repeat(counts)) / rate
        else:
            within = written - written[firsts].repeat(counts)
        # Stated starts are slightly off, so a segment that begins within one sample of the last has no gap.
        lengths, begins = within[firsts + counts - 1] + 1 / rate, starts.astype(np.float64)
        for index in range(1, len(begins)):
            if starts[index] - starts[index - 1] < lengths[index - 1] + 1 / rate:
                begins[index] = begins[index - 1] + lengths[index - 1]
        columns[name] = begins.repeat(counts) + within
    return replace(table, cells=table.cells.assign(**columns))
