"""The binary files of instruments, each through its own library. Samples are loaded only when they are asked for."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.readers.traces import Trace, Traces, loader_of, with_clocks
from patchloom.errors import InputError, check_memory

_RATE_NAME = re.compile(r"f_?s|sr|(sampl(e|ing)_?)?(rate|freq(uency)?)|srate", re.IGNORECASE)


def read_sound(path: Path) -> Traces:
    import soundfile

    about = soundfile.info(path)
    kind = "float64" if about.subtype in ("DOUBLE", "PCM_32") else "float32"  # which holds 24 bits exactly

    def load(first: int, last: int) -> np.ndarray:
        return soundfile.read(path, start=first, stop=last, dtype=kind, always_2d=True)[0].T

    return Traces([Trace(list(map(str, range(about.channels))), about.frames, load, about.samplerate)], named=False)


def read_edf(path: Path) -> Traces:
    import edfio

    if path.suffix.lower() == ".bdf":  # 24 bits cannot be mapped
        check_memory(f"reading {path}", 4.0 * path.stat().st_size, "split the file")
    edf: Any = (
        edfio.read_bdf(path, header_encoding="latin-1")
        if path.suffix.lower() == ".bdf"
        else edfio.read_edf(path, header_encoding="latin-1")
    )
    if not edf.is_continuous:
        raise InputError(f"{path} is a discontinuous recording (EDF+D); save each stretch as a continuous file")
    start = None
    with suppress(ValueError):  # an anonymised file has no date
        start = pd.Timestamp.combine(edf.startdate, edf.starttime)

    def load(index: int, first: int, last: int) -> np.ndarray:
        # Opened anew, since the pages of a map stay in memory as long as it lives.
        signal = (edfio.read_edf(path, header_encoding="latin-1") if isinstance(edf, edfio.Edf) else edf).signals[index]
        return signal.get_data_slice(first / signal.sampling_frequency, last / signal.sampling_frequency)

    traces = [
        Trace(
            [own.label],
            own.samples_per_data_record * edf.num_data_records,
            partial(load, index),
            own.sampling_frequency,
            own.physical_dimension,
            start,
        )
        for index, own in enumerate(edf.signals)
    ]
    marks = [(mark.onset, mark.onset + (mark.duration or 0), mark.text) for mark in edf.annotations]
    return Traces(traces, marks)


def read_tdms(path: Path) -> Traces:
    from nptdms import TdmsFile

    def load(channel: Any, first: int, last: int) -> np.ndarray:
        with TdmsFile.open(path) as file:
            return file[channel.group_name][channel.name].read_data(first, last - first)

    traces = []
    for channel in (channel for group in TdmsFile.read_metadata(path).groups() for channel in group.channels()):
        about = channel.properties
        if len(channel) and channel.dtype.kind in "biufM":
            start = pd.Timestamp(about.get("wf_start_time", "1904"))  # LabVIEW's zero means that there is none
            start += pd.Timedelta(seconds=float(about.get("wf_start_offset", 0)))
            rate = float(f"{1 / about['wf_increment']:.12g}") if about.get("wf_increment") else None
            unit = about.get("unit_string") or about.get("NI_UnitDescription")
            name = f"{channel.group_name}/{channel.name}"
            traces.append(
                Trace([name], len(channel), partial(load, channel), rate, unit, start if start.year > 1904 else None)
            )
    return Traces(with_clocks(traces))


def read_matlab(path: Path) -> Traces:
    from pymatreader import read_mat

    check_memory(f"reading {path}", 4.0 * path.stat().st_size, "save fewer variables, or Parquet")
    arrays = dict(_numbers_in(read_mat(path)))
    rates = {name: float(value) for name, value in arrays.items() if value.ndim == 0 and value > 0}
    traces = []
    for name, array in arrays.items():
        block = np.atleast_2d(array if array.ndim < 2 or array.shape[0] < array.shape[1] else array.T)
        if block.ndim == 2 and block.shape[1] > 1 and (len(block) <= 64 or block.shape[1] > 10 * len(block)):
            names = [name] if len(block) == 1 else [f"{name}.{index}" for index in range(len(block))]
            traces.append(Trace(names, block.shape[1], loader_of(block), _rate_for(name, rates)))
    traces = with_clocks(traces)
    # Beside their signals, structs hold spectra, settings and results.
    longest = max((trace.length for trace in traces), default=0)
    minor = [trace.length < longest / 10 and ("/" in trace.names[0] or trace.length < 16) for trace in traces]
    return Traces([replace(trace, aside=aside) for trace, aside in zip(traces, minor, strict=True)])


def _numbers_in(value: Any, name: str = "") -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from () if key.startswith(("__", "#")) else _numbers_in(inner, f"{name}/{key}" if name else key)
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _numbers_in(inner, f"{name}/{index}")
    elif isinstance(value, np.ndarray | np.number | int | float) and np.asarray(value).dtype.kind in "biuf":
        yield name, np.squeeze(value)


def _rate_for(name: str, numbers: dict[str, float]) -> float | None:
    """From a number called fs or the like: the signal's own (ecg_fs), else the nearest in the structs around it."""
    own = name.rpartition("/")[2]
    for key in sorted(numbers, key=lambda key: (own not in key, -key.count("/"))):
        folder, _, word = key.rpartition("/")
        word = re.sub(rf"^{re.escape(own)}_|_{re.escape(own)}$", "", word)
        if name.startswith(f"{folder}/" if folder else "") and (_RATE_NAME.fullmatch(word) or word == "dt"):
            return 1 / numbers[key] if word == "dt" else numbers[key]
    return None


def read_wfdb(path: Path) -> Traces:
    try:
        import wfdb
    except ImportError as error:
        raise InputError(f"{path} needs wfdb: pip install 'patchloom[wfdb]'") from error

    record = path.absolute().with_suffix("")
    header = wfdb.read_header(record)
    start = wfdb.read_record(record, stop=header.n_frames and 1, layout="expanded")
    frames, date = (
        header.n_frames or start.signals.n_frames,
        header.base_datetime and pd.Timestamp(header.base_datetime),
    )

    def load(index: int, first: int, last: int) -> np.ndarray:
        each = start.signals.samples_per_frame[index]
        part = wfdb.read_record(record, start=first // each, stop=-(-last // each), channels=[index], layout="expanded")
        return part.signals.values[0][first % each :][: last - first]

    traces = [
        Trace([own.name or str(index)], frames * each, partial(load, index), header.fs * each, own.units, date)
        for index, (own, each) in enumerate(zip(start.metadata.signals, start.signals.samples_per_frame, strict=True))
    ]
    marks = []
    if path.with_suffix(".atr").exists():
        notes = wfdb.read_annotations(record, annotator="atr")
        instants = notes.sample / (notes.fs or header.fs)
        marks = list(zip(instants, instants, notes.symbol, strict=True))
    return Traces(traces, marks)


READERS: dict[str, Callable[[Path], Traces]] = {
    ".wav": read_sound,
    ".flac": read_sound,
    ".edf": read_edf,
    ".bdf": read_edf,
    ".tdms": read_tdms,
    ".mat": read_matlab,
    ".hea": read_wfdb,
}
