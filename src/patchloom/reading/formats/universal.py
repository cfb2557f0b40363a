"""The Universal File Format of vibration analysers."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from patchloom.data.account import Account, Fate
from patchloom.data.lengths import unit_seconds
from patchloom.errors import check_memory, import_extra
from patchloom.reading.traces import Trace, Traces, loader_of, with_times

_DIRECTIONS = {
    sign * number: f"{'+' if sign > 0 else '-'}{axis}"
    for number, axis in enumerate(("X", "Y", "Z", "RX", "RY", "RZ"), 1)
    for sign in (1, -1)
}


def read_universal(path: Path) -> Traces:
    """Read the time responses, which are the data sets of type 58."""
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
        place, values = f"{data['rsp_node']}{_DIRECTIONS.get(data['rsp_dir'], '')}", data["data"][: data["num_pts"]]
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
