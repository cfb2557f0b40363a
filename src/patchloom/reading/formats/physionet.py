"""The records of PhysioNet's WFDB format, with their annotations."""

import glob
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchloom.errors import import_extra
from patchloom.reading.traces import Trace, Traces


def segment_headers(header: Path) -> list[Path]:
    """The header files of a record's segments; empty for a record in one piece."""
    with header.open(encoding="latin-1") as file:
        lines = (line.split() for line in file if line.strip() and not line.startswith("#"))
        several = "/" in next(lines, [""])[0]
        return [header.parent / f"{line[0]}.hea" for line in lines if line[0] != "~"] if several else []


def record_files(header: Path) -> Iterator[Path]:
    for file in header, *segment_headers(header):
        yield from file.parent.glob(f"{glob.escape(file.stem)}.*")


def read_wfdb(path: Path) -> Traces:
    wfdb = import_extra("wfdb", "wfdb", str(path))
    record = path.absolute().with_suffix("")
    header = wfdb.read_header(record)
    start = wfdb.read_record(record, stop=header.n_frames and 1, layout="expanded")
    frames = header.n_frames or start.signals.n_frames
    date = header.base_datetime and pd.Timestamp(header.base_datetime)
    signals, per_frame = list(start.metadata.signals), list(start.signals.samples_per_frame)

    def load(index: int, first: int, last: int) -> np.ndarray:
        size = per_frame[index]
        part = wfdb.read_record(record, start=first // size, stop=-(-last // size), channels=[index], layout="expanded")
        return part.signals.values[0][first % size :][: last - first]

    traces = [
        Trace([signal.name or str(index)], frames * size, partial(load, index), header.fs * size, signal.units, date)
        for index, (signal, size) in enumerate(zip(signals, per_frame, strict=True))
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
    for row in rhythms:  # among beats a rhythm keeps its bracket, since N also names a beat
        labels[row] = notes.aux_note[row].strip("\0 ")[alone:]
    return list(zip(starts, ends, labels, strict=True))
