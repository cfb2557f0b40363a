"""The anomaly detector on real faults: SKAB's water loop, and CWRU's bearings with their loudness taken away."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import markdown, mean, measure, timed

TRAINING_ROWS = 400
BEARING_RATE = 8000  # below both files' own rates, so that both pass through the same kind of filter


def counted(truth: np.ndarray, alarm: np.ndarray) -> dict[str, float]:
    f1 = 2 * (truth & alarm).sum() / (truth.sum() + alarm.sum())
    return {"f1": f1, "false": alarm[~truth].mean(), "missed": 1 - alarm[truth].mean()}


def water_loop(folder: str, seed: int) -> dict[str, Any]:
    from patchloom import AnomalyDetector

    logging.disable()
    parts, seconds = [], 0.0
    for path in sorted([*Path(folder).glob("valve*/*.csv"), *Path(folder).glob("other/*.csv")]):
        table = pd.read_csv(path, sep=";", parse_dates=["datetime"])
        sensors = table.drop(columns=["anomaly", "changepoint"])
        model, took = timed(lambda sensors=sensors: AnomalyDetector(random_state=seed).fit(sensors[:TRAINING_ROWS]))
        steps = model.annotate(sensors)
        level = steps["level"].to_numpy()[np.searchsorted(steps["start"], table["datetime"], "right") - 1]
        rows = {"truth": table["anomaly"] == 1, "patchloom": model.predict(sensors), "level": level > model.threshold_}
        parts.append(pd.DataFrame(rows)[TRAINING_ROWS:])
        seconds += took
    rows = pd.concat(parts).assign(always=True)
    scores = {name: counted(rows["truth"].to_numpy(), rows[name].to_numpy()) for name in rows.columns[1:]}
    return scores | {"fit": seconds / len(parts), "runs": len(parts)}


def bearings(folder: str) -> dict[str, Any]:
    from scipy.io import loadmat
    from scipy.signal import resample_poly

    from patchloom import AnomalyDetector

    def drive_end(path: Path, rate: int) -> np.ndarray:
        signal = next(values for name, values in loadmat(path).items() if name.endswith("DE_time"))
        return resample_poly(signal[:, 0], BEARING_RATE, rate)[100:-100]

    normal, later = np.array_split(drive_end(Path(folder, "Normal", "Normal_0.mat"), 48_000), 2)
    model, signals = AnomalyDetector(rate=BEARING_RATE).fit(normal), {"healthy, not trained on": [later]}
    for name, prefix in {"ball": "B", "inner race": "IR", "outer race": "OR"}.items():
        faults = [drive_end(path, 12_000) for path in sorted(Path(folder, "12k_DE").glob(f"{prefix}*_0.mat"))]
        signals[name] = [(fault - fault.mean()) / fault.std() * normal.std() + normal.mean() for fault in faults]
    shares = {}
    for name, own in signals.items():
        rows = pd.concat(map(model.annotate, own)).query("not warming_up")
        shares[name] = (rows[["score", "level"]] > model.threshold_).mean().tolist()
    return shares


def report(data: Path, scratch: Path) -> str:
    runs = [measure(water_loop, data / "skab", seed) for seed in range(3)]
    names = {"patchloom": "patchloom", "level": "its level score alone", "always": "always alarm"}
    rows = [
        [title, f"{mean(own, 'f1'):.3f}", f"{mean(own, 'false'):.1%}", f"{mean(own, 'missed'):.1%}"]
        for name, title in names.items()
        for own in [[run[name] for run in runs]]
    ]
    shares = [[name, *(f"{share:.1%}" for share in own)] for name, own in measure(bearings, data / "cwru").items()]
    return "\n\n".join(
        [
            markdown([f"SKAB, {runs[0]['runs']} runs", "F1", "false alarms", "missed alarms"], rows),
            f"A fit takes {mean(runs, 'fit'):.1f} s.",
            markdown(["CWRU, steps that alarm", "patchloom", "its level score alone"], shares),
        ]
    )
