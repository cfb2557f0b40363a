"""The binary files of instruments, each through its own library. Samples are loaded only when they are asked for."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.lengths import unit_seconds
from patchloom.data.units import is_known
from patchloom.errors import InputError, check_memory
from patchloom.reading.traces import Trace, Traces


def read_sound(path: Path) -> Traces:
    import soundfile

    about = soundfile.info(path)
    kind = "float64" if about.subtype in ("DOUBLE", "PCM_32") else "float32"  # float32 holds 24 bits exactly

    def load(first: int, last: int) -> np.ndarray:
        return soundfile.read(path, start=first, stop=last, dtype=kind, always_2d=True)[0].T

    return Traces([Trace(list(map(str, range(about.channels))), about.frames, load, about.samplerate)], named=False)


def read_edf(path: Path) -> Traces:
    import edfio

    is_bdf = path.suffix.lower() == ".bdf"
    if is_bdf:  # 24-bit samples cannot be memory-mapped
        check_memory(f"reading {path}", 4.0 * path.stat().st_size, "split the file")
    edf: Any = (edfio.read_bdf if is_bdf else edfio.read_edf)(path, header_encoding="latin-1")
    marks = _latin_marks(edf)
    marks = marks or [(mark.onset, mark.onset + (mark.duration or 0), mark.text) for mark in edf.annotations]
    if not edf.is_continuous:
        raise InputError(f"{path} is a discontinuous recording (EDF+D); save each stretch as a continuous file")
    start = None
    with suppress(ValueError):  # an anonymised file has no date
        start = pd.Timestamp.combine(edf.startdate, edf.starttime)

    def load(index: int, first: int, last: int) -> np.ndarray:
        # The file is opened again for each load, since mapped pages stay in memory while the map lives.
        signal = (edfio.read_edf(path, header_encoding="latin-1") if isinstance(edf, edfio.Edf) else edf).signals[index]
        return signal.get_data_slice(first / signal.sampling_frequency, last / signal.sampling_frequency)

    traces = []
    for index, signal in enumerate(edf.signals):
        length, unit = signal.samples_per_data_record * edf.num_data_records, signal.physical_dimension
        aside = "it holds BioSemi's trigger codes" if is_bdf and signal.label == "Status" else None
        trace = Trace([signal.label], length, partial(load, index), signal.sampling_frequency, unit, start, aside=aside)
        traces.append(trace)
    return Traces(traces, marks)


def _latin_marks(edf: Any) -> list[tuple[float, float, str]] | None:
    """Annotations that are in Latin-1, as many recorders write them. None if they are in UTF-8, which edfio reads."""
    signals = [signal.digital.view(np.uint8) for signal in edf._annotation_signals]
    content = b"".join(signal.tobytes() for signal in signals)
    if "\ufffd" not in content.decode(errors="replace"):
        return None
    for signal in signals:  # so that edfio can still read the times among them
        signal[signal > 127] = ord("?")
    found = re.findall(r"([-+][\d.]+)(?:\x15([\d.]+))?\x14([^\0]*)\0", content.decode("latin-1"))
    spans = [(float(onset) - float(found[0][0]), float(duration or 0), texts) for onset, duration, texts in found]
    return sorted((at, at + length, text) for at, length, texts in spans for text in texts.split("\x14") if text)


def read_tdms(path: Path) -> Traces:
    from nptdms import TdmsFile

    def load(channel: Any, first: int, last: int) -> np.ndarray:
        with TdmsFile.open(path) as file:
            return file[channel.group_name][channel.name].read_data(first, last - first)

    traces = []
    for channel in (channel for group in TdmsFile.read_metadata(path).groups() for channel in group.channels()):
        about = channel.properties
        start = pd.Timestamp(about.get("wf_start_time", "1904"))  # LabVIEW's zero means that there is none
        along = about.get("wf_xunit_string") or "s"
        seconds, step = unit_seconds(along) or 0, about.get("wf_increment")
        aside = "it holds no numbers" if channel.dtype.kind not in "biufM" else None
        trace = Trace(
            [f"{channel.group_name}/{channel.name}"],
            len(channel),
            partial(load, channel),
            float(f"{1 / (step * seconds):.12g}") if step and seconds else None,
            about.get("unit_string") or about.get("NI_UnitDescription"),
            start if start.year > 1904 else None,
            aside=f"it runs along {along}, not along time" if is_known(along) and not seconds else aside,
        )
        offset = float(about.get("wf_start_offset", 0)) * seconds
        traces.append(
            replace(trace, start=start + pd.Timedelta(seconds=offset)) if trace.start else replace(trace, delay=offset)
        )
    return Traces(traces, declared=False)
