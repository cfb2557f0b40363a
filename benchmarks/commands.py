"""Every command and public method on simulated data: small, ten times larger, and small beside a busy process."""

import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import QUIET, markdown, measure, timed

ROWS, PHOTOS = 50_000, 40
COMMANDS = [
    "inspect run.csv",
    "fit classify run.csv --window 1s --out classifier",
    "fit regress run.csv --label wear --window 1s --out regressor",
    "fit pretrain run.csv --window 1s --out start",
    "fit forecast run.csv --horizon 1s --out forecaster",
    "fit detect normal.csv --out detector",
    "predict classifier run.csv",
    "predict forecaster run.csv --quantiles 0.1,0.9",
    "predict detector run.csv --per step",
    "evaluate classifier run.csv --report report.html",
    "evaluate forecaster run.csv",
    "embed classifier run.csv --out index.parquet",
    "similar classifier normal.csv --index index.parquet",
    "explain classifier run.csv --out why",
    "stream detector",
    "sweep run.csv --window 1s --patch 10,25 --seeds 1",
    "export classifier --out classifier.onnx",
    "predict classifier.onnx run.csv",
    "calibrate detector normal.csv --out calibrated",
    "fit detect photos/0 --out finder",
    "predict finder photos",
    "explain finder photos/1/1.jpg --out why",
    "fit classify photos --out inspector",
    "predict inspector photos",
    "explain inspector photos/0/0.jpg --out why",
]


def write_inputs(folder: Path, scale: int) -> None:
    """Eight machines at 100 Hz that run in three states, and photos of three textures."""
    from PIL import Image

    random, rows = np.random.default_rng(scale), np.arange(ROWS * scale)
    state = rows // 1000 % 3
    angle = np.cumsum(0.2 + 0.15 * state)
    signals = {f"sensor {n}": np.sin(angle * (1 + n % 2) + n) + random.normal(0, 0.5, len(rows)) for n in range(4)}
    table = pd.DataFrame({"time": pd.Timestamp("2024-01-01") + pd.to_timedelta(10 * rows, "ms"), **signals}).round(
        dict.fromkeys(signals, 4)
    )
    (folder / "photos").mkdir(parents=True)
    table.to_csv(folder / "normal.csv", index=False)
    table.assign(label=state, wear=state / 2, group=rows * 8 // len(rows)).to_csv(folder / "run.csv", index=False)
    for number in range(PHOTOS * scale):
        noise = Image.fromarray(random.integers(256, size=(6 * 3 ** (number % 3), 64, 3), dtype=np.uint8))
        (folder / "photos" / str(number % 3)).mkdir(exist_ok=True)
        noise.resize((640, 480)).save(folder / "photos" / str(number % 3) / f"{number}.jpg")


def run(line: str, folder: Path) -> tuple[float, float]:
    """Seconds, and the peak memory in GB."""
    words = line.split() + (["--channels", "sensor*"] if line.startswith(("fit", "sweep")) and ".csv" in line else [])
    with (folder / "normal.csv").open("rb") as rows, (folder / "errors").open("w") as errors:
        streams = {"stdin": rows, "stdout": subprocess.DEVNULL, "stderr": errors}
        process = subprocess.Popen(
            [sys.executable, "-m", "patchloom", *words], cwd=folder, env=os.environ | QUIET, **streams
        )
        (_, status, usage), seconds = timed(lambda: os.wait4(process.pid, 0))
    if status:
        raise SystemExit(f"{line} failed:\n{(folder / 'errors').read_text()}")
    print(line, f"{seconds:.1f} s", file=sys.stderr, flush=True)
    return seconds, usage.ru_maxrss / 1e6


def warm(line: str, folder: Path) -> tuple[float, float]:
    """A sensor model is compiled when it first answers, which docs/benchmarks.md times elsewhere."""
    if line.startswith(("predict", "stream")) and "photos" not in line:
        run(line, folder)
    return run(line, folder)


def methods(folder: str) -> dict[str, Any]:
    """On the models that the commands saved, each after a call that warms it."""
    import patchloom

    logging.disable()
    os.chdir(folder)
    labels, forecasts, alarms, photos = map(patchloom.load, ("classifier", "forecaster", "detector", "inspector"))
    finder, table = patchloom.load("finder"), pd.read_csv("normal.csv", parse_dates=["time"])
    X = table.iloc[:, 1:].to_numpy().reshape(-1, 100, 4).transpose(0, 2, 1)
    contexts = X.transpose(1, 0, 2).reshape(4, -1, 1000).transpose(1, 0, 2)
    calls = {
        "read": lambda: patchloom.read("normal.csv"),
        "read_dataset": lambda: patchloom.read_dataset("run.csv"),
        "patchify": lambda: patchloom.patchify(X, 16, pad="left"),
        "load, save": lambda: patchloom.load("classifier").save("copy"),
        "Classifier.predict_proba": lambda: labels.predict_proba(X),
        "Classifier.embed": lambda: labels.embed(list(X)),
        "Classifier.annotate": lambda: labels.annotate(table),
        "Classifier.explain": lambda: labels.explain(table),
        "Forecaster.predict": lambda: forecasts.predict(table),
        "Forecaster.predict_quantiles": lambda: forecasts.predict_quantiles(contexts),
        "Forecaster.backtest": lambda: forecasts.backtest(table, len(table) * 9 // 10),
        "AnomalyDetector.anomaly_score": lambda: alarms.anomaly_score(table),
        "AnomalyDetector.alarms": lambda: alarms.alarms(table),
        "AnomalyDetector.calibrate": lambda: alarms.calibrate(table),
        "stream().push": lambda: alarms.stream().push(table),
        "embed, of photos": lambda: photos.embed("photos"),
        "anomaly_score, of photos": lambda: finder.anomaly_score("photos"),
    }
    return {name: [timed(call)[1] for _ in range(2)][1] for name, call in calls.items()}


@contextmanager
def busy_core() -> Iterator[None]:
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        process.kill()


def report(data: Path, scratch: Path) -> str:
    def column(folder: Path) -> tuple[list[tuple[float, float]], dict[str, float]]:
        return [warm(line, folder) for line in COMMANDS], measure(methods, folder)

    for scale in 1, 10:
        write_inputs(scratch / str(scale), scale)
    for scale, line in product(
        ("1", "10"), [COMMANDS[-3], "fit detect photos/0 --out finder"]
    ):  # graphs are compiled once, and that is not timed
        run(line, scratch / scale)
    small, large = column(scratch / "1"), column(scratch / "10")
    with busy_core():
        busy = column(scratch / "1")
    rows = [
        [f"`{line.partition(' --')[0]}`", *(f"{seconds:.1f} s" for seconds, _ in runs), f"{runs[1][1]:.2f} GB"]
        for line, *runs in zip(COMMANDS, small[0], large[0], busy[0], strict=True)
    ]
    calls = [[f"`{name}`", *(f"{1000 * own[1][name]:,.0f} ms" for own in (small, large, busy))] for name in small[1]]
    header = ["small", "ten times larger", "small, one core busy"]
    return f"{markdown(['command', *header, 'memory, larger'], rows)}\n\n{markdown(['method', *header], calls)}"
