"""Draws the pictures in docs/pictures with patchloom itself, from simulated data."""

import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import patchloom
from patchloom.scoring.plots import new_figure

OUT = Path(__file__).resolve().parent / "pictures"
GEOMETRY = "--bpfo 3.58 --bpfi 5.42"


def command(line: str, folder: str) -> None:
    subprocess.run([sys.executable, "-m", "patchloom", *line.split()], cwd=folder, check=True)


with tempfile.TemporaryDirectory() as scratch:
    command("demo --out .", scratch)
    command("inspect pump20_inner_race.parquet --rate 25600 --rpm 1500 --plot inspect.png", scratch)
    command(f"inspect pump20_inner_race.parquet --rate 25600 --rpm 1525 {GEOMETRY} --plot envelope.png", scratch)
    for name in "inspect.png", "envelope.png", "diagnosis.png":
        (OUT / name).write_bytes(Path(scratch, name).read_bytes())

random, hours = np.random.default_rng(0), pd.date_range("2024-01-01", periods=4000, freq="h")
working = (hours.day_of_week < 5) * np.cos((hours.hour - 13) * np.pi / 24) ** 4
load = 40 + 25 * working + np.convolve(random.normal(0, 0.8, 4049), 0.9 ** np.arange(50), "valid")
table = pd.DataFrame({"simulated load (kW)": load}, hours)
result = patchloom.Forecaster("2d").fit(table[:3400]).backtest(table)
with new_figure(9, 5) as figure:
    result.pictures[0].draw(figure, result.details)
    figure.savefig(OUT / "forecast.png", dpi=110)

parts = runpy.run_path(str(OUT.parents[1] / "examples" / "parts.py"))
kinds = [None] * 41 + list(parts["DEFECTS"])
photos = [np.uint8(255 * parts["washer"](seed, kind)[0]) for seed, kind in enumerate(kinds)]
detector = patchloom.ImageAnomalyDetector().fit(photos[:40])
with new_figure(9, 3.9) as figure:
    for (above, below), kind, photo in zip(figure.subplots(2, 5).T, kinds[40:], photos[40:], strict=True):
        above.imshow(photo, cmap="gray", vmin=0, vmax=255)
        below.imshow(detector.anomaly_map(photo), cmap="inferno", vmin=0, vmax=2 * detector.threshold_)
        above.set_title(f"{kind or 'good'}: {'alarm' if detector.predict([photo])[0] else 'passes'}")
        above.set_axis_off(), below.set_axis_off()
    figure.savefig(OUT / "defects.png", dpi=100)
