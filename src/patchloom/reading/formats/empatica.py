"""The folder that an Empatica E4 wristband exports: a file for each sensor."""

from pathlib import Path

import pandas as pd

from patchloom.data.clock import nominal_rate
from patchloom.reading.traces import Trace, Traces, loader_of

_UNITS = {"ACC": "g", "BVP": None, "EDA": "µS", "TEMP": "°C", "HR": "bpm", "IBI": "s"}


def is_export(folder: Path) -> bool:
    if not all((folder / f"{sensor}.csv").is_file() for sensor in ("EDA", "BVP")):
        return False
    with (folder / "EDA.csv").open("rb") as file:
        return file.read(10).isdigit()


def read_export(folder: Path) -> Traces:
    """Each file begins with its start in Unix time. Then comes the rate, or in IBI.csv the offset of each beat."""
    traces = []
    for sensor, unit in _UNITS.items():
        path = folder / f"{sensor}.csv"
        if not path.is_file() or path.stat().st_size < 2:
            continue
        start = pd.Timestamp(float(pd.read_csv(path, header=None, nrows=1).iloc[0, 0]), unit="s")
        width = {"ACC": 3, "IBI": 2}.get(sensor, 1)
        rows = pd.read_csv(path, header=None, skiprows=1, names=range(width)).to_numpy(float).T
        if sensor == "IBI":
            times = rows[0]
            traces.append(Trace([sensor], len(times), loader_of(rows[1:]), nominal_rate(times), unit, start, times))
        else:
            names = [f"ACC.{axis}" for axis in "xyz"] if sensor == "ACC" else [sensor]
            samples = rows[:, 1:] / 64 if sensor == "ACC" else rows[:, 1:]
            traces.append(Trace(names, samples.shape[1], loader_of(samples), float(rows[0, 0]), unit, start))
    origin = min(trace.start for trace in traces if trace.start is not None).timestamp()
    tags = [float(tag) - origin for path in folder.glob("tags*.csv") for tag in path.read_text().split()]
    return Traces(traces, [(tag, tag, "tag") for tag in tags])
