"""The binary files of instruments, each through its own library. Samples are loaded only when they are asked for."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.account import Account, Fate
from patchloom.data.lengths import unit_seconds
from patchloom.data.units import is_known
from patchloom.errors import InputError, check_memory, import_extra
from patchloom.reading.traces import Trace, Traces, loader_of, with_times

_UFF_DIRECTIONS = dict(enumerate(("+X", "+Y", "+Z", "+RX", "+RY", "+RZ"), 1))
_UFF_DIRECTIONS |= {-number: axis.replace("+", "-") for number, axis in _UFF_DIRECTIONS.items()}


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
        rate = float(f"{1 / (step * seconds):.12g}") if step and seconds else None
        unit = about.get("unit_string") or about.get("NI_UnitDescription")
        aside = "it holds no numbers" if channel.dtype.kind not in "biufM" else None
        aside = f"it runs along {along}, not along time" if is_known(along) and not seconds else aside
        offset = float(about.get("wf_start_offset", 0)) * seconds
        start, delay = (start + pd.Timedelta(seconds=offset), 0.0) if start.year > 1904 else (None, offset)
        name = f"{channel.group_name}/{channel.name}"
        traces.append(Trace([name], len(channel), partial(load, channel), rate, unit, start, delay=delay, aside=aside))
    return Traces(traces, declared=False)


def read_mdf(path: Path) -> Traces:
    """ASAM's Measurement Data Format, in which each group of channels has its own clock."""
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
            load = partial(_load_mdf, file, number, index)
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


def _load_mdf(file: Any, group: int, index: int, first: int, last: int) -> np.ndarray:
    channels = [(None, group, index)]
    (signal,) = file.select(channels, first, ignore_value2text_conversions=True, record_count=last - first)
    if signal.invalidation_bits is None or signal.samples.dtype.kind not in "biuf":
        return signal.samples
    return np.where(signal.invalidation_bits, np.nan, signal.samples)


def read_universal(path: Path) -> Traces:
    """The time responses (data sets of type 58) in the Universal File Format of vibration analysers."""
    pyuff = import_extra("pyuff", "uff", str(path))
    check_memory(f"reading {path}", 8.0 * path.stat().st_size, "export fewer channels")
    file, traces, places, account = pyuff.UFF(str(path)), [], [], Account()
    for index, kind in enumerate(file.get_set_types()):
        if kind != 58:
            account = account.with_fates([Fate(f"data set {index + 1}", "ignored", f"it is of type {kind}, not 58")])
            continue
        data = file.read_sets(index)
        texts = (data[key].strip() for key in ("id1", "ordinate_axis_units_lab", "abscissa_axis_units_lab"))
        name, unit, along = (text if text.upper() != "NONE" else "" for text in texts)
        place, values = f"{data['rsp_node']}{_UFF_DIRECTIONS.get(data['rsp_dir'], '')}", data["data"][: data["num_pts"]]
        if data["func_type"] > 1 or data["abscissa_spec_data_type"] not in (0, 1, 17) or np.iscomplexobj(values):
            account = account.with_fates([Fate(f"{name} {place}".strip(), "ignored", "it is no time response", False)])
            continue
        trace = Trace([name or place], len(values), loader_of(values), unit=unit or None)
        seconds = unit_seconds(along) or 1
        if data["abscissa_spacing"]:
            rate = float(f"{1 / (data['abscissa_inc'] * seconds):.12g}")
            trace = replace(trace, rate=rate, delay=data["abscissa_min"] * seconds)
        else:
            trace, skipped = with_times(trace, data["x"] * seconds, str(path))
            account += skipped
        traces.append(trace)
        places.append(place)
    names = [trace.names[0] for trace in traces]
    if len(set(names)) < len(names):  # many programs give every channel one title
        traces = [replace(trace, names=[place]) for trace, place in zip(traces, places, strict=True)]
    return Traces(traces, account=account)
