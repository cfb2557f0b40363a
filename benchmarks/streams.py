"""A detector with 60 s of history, live on one channel of a simulated pump at 25.6 kHz."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import markdown, measure, timed

RATE, PATCH, HISTORY = 25_600, 256, 60
CHUNK = RATE // 10
STREAMS = 40


def pump(seconds: float) -> np.ndarray:
    from patchloom.data import simulate

    return simulate.pump(1, "healthy", seconds)[:1]


def fit(folder: str) -> dict[str, Any]:
    from patchloom import AnomalyDetector

    figures = {}
    for name, history in {"long": f"{HISTORY}s", "default": "auto"}.items():
        model, signal = AnomalyDetector(history=history, patch=PATCH, rate=RATE), pump(1.5 * HISTORY)
        figures[name] = timed(lambda model=model, signal=signal: model.fit(signal))[1]
        assert history == "auto" or model.history_ == HISTORY * RATE
        model.save(Path(folder, name))
    return figures


def one_push(folder: str) -> dict[str, Any]:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    import patchloom

    model, signal = patchloom.load(folder), pump(HISTORY + 20)
    history, live, pushes, recomputes = signal[:, : HISTORY * RATE], model.stream(), [], []
    live.push(history)
    for index, patch in enumerate(np.split(signal[:, HISTORY * RATE :], 20 * RATE // PATCH, 1)):
        pushes.append(timed(lambda patch=patch: live.push(patch))[1])
        if index % 400 == 0:
            recomputes.append(timed(lambda: model.annotate(history))[1])
    return {"push": np.median(pushes), "slowest": np.quantile(pushes, 0.99), "recompute": np.median(recomputes)}


def apart(folder: str) -> dict[str, Any]:
    """How many streams are kept up with: 100 ms over the mean time that a stream's chunk takes."""
    import patchloom

    model, signal = patchloom.load(folder), pump(HISTORY + 5)
    history, chunks = signal[:, : HISTORY * RATE], np.split(signal[:, HISTORY * RATE :], 50, 1)
    lives = [model.stream() for _ in range(STREAMS)]
    for live in lives:
        live.push(history)
    return {"streams": 5 * STREAMS / timed(lambda: [live.push(chunk) for chunk in chunks for live in lives])[1]}


def together(folder: str) -> dict[str, Any]:
    import patchloom

    live, signal = patchloom.load(folder).stream(STREAMS), pump(HISTORY + 5)
    for part in np.split(signal[:, : HISTORY * RATE], HISTORY, 1):
        live.push(np.stack([part] * STREAMS))
    chunks = np.split(signal[:, HISTORY * RATE :], 50, 1) * 4  # once through is so brief that a pause would show
    return {"streams": 20 * STREAMS / timed(lambda: [live.push(np.stack([chunk] * STREAMS)) for chunk in chunks])[1]}


def endurance(folder: str) -> dict[str, Any]:
    import psutil

    import patchloom

    live, chunks, tenths = patchloom.load(folder).stream(), np.split(pump(10), 100, 1), []
    for _ in range(10):
        took = timed(lambda: sum(len(live.push(chunks[index % 100])) for index in range(10**7 // CHUNK + 1)))
        tenths.append([took[1] / took[0], psutil.Process().memory_info().rss / 2**20])
    rows, memory = zip(tenths[1], tenths[-1], strict=True)
    return {"rows": rows, "memory": memory}


def command(folder: str) -> dict[str, Any]:
    text = pd.DataFrame(pump(120).T, columns=["radial"]).to_csv(index=False).encode()
    arguments = [sys.executable, "-m", "patchloom", "stream", folder]
    done, took = timed(lambda: subprocess.run(arguments, input=text, check=True, capture_output=True))
    assert json.loads(done.stdout.splitlines()[-1])["end"] == 120
    return {"speed": 120 / took}


def report(data: Path, scratch: Path) -> str:
    fits = measure(fit, scratch)
    columns = []
    for name in fits:
        push, kept, piped = (measure(contender, scratch / name) for contender in (one_push, together, command))
        flat = measure(endurance, scratch / name)
        ratio = push["recompute"] / push["push"]
        column = {
            "fit on 90 s": f"{fits[name]:.1f} s",
            "one patch through `push`, 99th percentile": f"{push['slowest'] * 1e3:.2f} ms",
            "recomputing 60 s, one core": f"{push['recompute'] * 1e3:.0f} ms ({ratio:.0f}× a push)",
            f"streams kept up with, in batches of {STREAMS}": f"{kept['streams']:.0f}",
            "a row, after 10 and 90 million samples": ", ".join(f"{row * 1e6:.0f} µs" for row in flat["rows"]),
            "memory, at 20 and 100 million samples": ", ".join(f"{size:.0f} MiB" for size in flat["memory"]),
            "`patchloom stream` on 120 s of CSV": f"{piped['speed']:.0f}× real time",
        }
        columns.append(column)
    return markdown(
        ["history", "60 s", "default (0.32 s)"], [[name, *(own[name] for own in columns)] for name in column]
    )
