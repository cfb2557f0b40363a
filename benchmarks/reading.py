"""A 1 GB CSV file beside pyarrow, and a 10 GB one in bounded memory."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.harness import markdown, measure, timed

RATE, NAMES = 25_600, ["time", "a", "b", "c", "d"]


def write(path: Path, size: float) -> None:
    from patchloom.data import simulate

    pumps = np.vstack([simulate.pump(machine, "healthy", 40) for machine in (1, 2)]).astype(float).round(6)
    with path.open("wb") as file:
        file.write(b"Pump rig\ntime,a,b,c,d\ns,g,g,g,g\n")
        for first in range(0, 2**62, pumps.shape[1]):
            table = pa.table([(first + np.arange(pumps.shape[1])) / RATE, *pumps], NAMES)
            csv.write_csv(table, file, csv.WriteOptions(include_header=False))
            if file.tell() >= size:
                return


def by_hand(path: str) -> dict[str, Any]:
    options = (
        csv.ReadOptions(skip_rows=3, column_names=NAMES),
        None,
        csv.ConvertOptions(column_types=dict.fromkeys(NAMES, pa.float64())),
    )
    table, seconds = timed(lambda: csv.read_csv(path, *options))
    return {"seconds": seconds, "rows": len(table)}


def patchloom(path: str) -> dict[str, Any]:
    from patchloom import read

    recording, seconds = timed(lambda: read(path))
    return {"seconds": seconds, "rows": len(recording)}


def command(*arguments: object) -> list[str]:
    """Its time and its peak memory."""

    def run() -> float:
        child = subprocess.Popen([sys.executable, "-m", "patchloom", *map(str, arguments)], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        return usage.ru_maxrss * 1024 / 1e9

    memory, seconds = timed(run)
    return [f"{seconds:.0f} s", f"{memory:.2f} GB"]


def report(data: Path, scratch: Path) -> str:
    write(path := scratch / "rig.csv", 1e9)
    runs = list(zip(*([measure(reader, path) for _ in range(6)] for reader in (by_hand, patchloom)), strict=True))
    assert all(theirs["rows"] == ours["rows"] for theirs, ours in runs)
    theirs, ours = np.min([[run["seconds"] for run in pair] for pair in runs], 0)
    write(path, 1e10)
    model = scratch / "model"
    commands = {
        "inspect": ["inspect", path],
        "fit detect": ["fit", "detect", path, "--out", model],
        "predict": ["predict", model, path, "--per", "step", "--out", scratch / "rows.parquet"],
    }
    rows = [[f"`{name}`", *command(*arguments)] for name, arguments in commands.items()]
    return (
        f"`read` takes {ours:.2f} s for 1 GB, and pyarrow {theirs:.2f} s: a ratio of {ours / theirs:.2f}.\n\n"
        + markdown(["10 GB", "time", "peak memory"], rows)
    )
