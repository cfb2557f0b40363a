"""The records of PhysioNet's WFDB format, with their annotations."""

import glob
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchloom.errors import import_extra
from patchloom.reading.trace import Trace
from patchloom.reading.traces import Traces


def segment_headers(header: Path) -> list[Path]:
    """Those of the segments that a record is made of; none for a record in one piece."""
    with header.open(encoding="latin-1") as file:
        lines = (line.split() for line in file if line.strip() and not line.startswith("#"))
        several = "/" in next(lines, [""])[0]
        return [header.parent / f"{line[0]}.hea" for line in lines if line[0] != "~"] if several else []


def record_files(header: Path) -> Iterator[Path]:
    for own in header, *segment_headers(header):
        yield from own.parent.glob(f"{glob.escape(own.stem)}.*")


def read_wfdb(path: Path) -> Traces:
    wfdb = import_extra("wfdb", "wfdb", str(path))
    record = path.absolute().with_suffix("")
    header = wfdb.read_header(record)
    start = wfdb.read_record(record, stop=header.n_frames and 1, layout="expanded")
    frames, date = (
        header.n_frames or start.signals.n_frames,
        header.base_datetime and pd.Timestamp(header.base_datetime),
    )
    signals, per_frame = list(start.metadata.signals), list(start.signals.samples_per_frame)

    def load(index: int, first: int, last: int) -> np.ndarray:
        each = per_frame[index]
        part = wfdb.read_record(record, start=first // each, stop=-(-last // each), channels=[index], layout="expanded")
        return part.signals.values[0][first % each :][: last - first]

    traces = [
        Trace([own.name or str(index)], frames * each, partial(load, index), header.fs * each, own.units, date)
        for index, (own, each) in enumerate(zip(signals, per_frame, strict=True))
    ]
    if not path.with_suffix(".atr").exists():
        return Traces(traces)
    return Traces(traces, _marks(wfdb.read_annotations(record, annotator="atr"), header.fs, frames / header.fs))


def _marks(notes: Any, rate: float, end: float) -> list[tuple[float, float, str]]:
    """Each annotation as a point, but a change of rhythm, such as "(AFIB", as a span that lasts until the next."""
    starts, labels = notes.sample / (notes.fs or rate), list(notes.symbol)
    rhythms = [row for row, text in enumerate(notes.aux_note) if text[:1] == "(" and labels[row] in '+"']
    ends, alone = starts.copy(), len(rhythms) == len(labels)
    ends[rhythms] = np.append(starts[rhythms], end)[1:]
    for row in rhythms:  # beside beats it keeps its bracket, since N is a beat too
        labels[row] = notes.aux_note[row].strip("\0 ")[alone:]
    return list(zip(starts, ends, labels, strict=True))
