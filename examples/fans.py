"""Writes the simulated files of docs/tutorial.md, fans.csv and today.csv, into the current folder."""

import numpy as np
import pandas as pd

RATE = 200  # Hz
random = np.random.default_rng(0)


def vibration(condition: str, seconds: int) -> np.ndarray:
    """An unbalanced fan shakes more at its running speed, and a loose one shakes at twice and three times that."""
    angle = 2 * np.pi * random.uniform(22, 26) * np.arange(seconds * RATE) / RATE
    amplitudes = {"healthy": [0.2, 0.04, 0.02], "unbalanced": [0.45, 0.04, 0.02], "loose": [0.2, 0.15, 0.1]}[condition]
    waves = sum(size * np.sin(order * angle + random.uniform(0, 7)) for order, size in enumerate(amplitudes, 1))
    return random.uniform(0.8, 1.2) * waves + random.normal(0, 0.15, len(angle))


def table(signal: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({"time (s)": np.arange(len(signal)) / RATE, "vibration (g)": signal.round(3)})


conditions = ["healthy", "unbalanced", "loose"]
runs = [table(np.concatenate([vibration(condition, 5) for condition in conditions])) for _ in range(8)]
runs = [
    run.assign(fan=name, condition=np.repeat(conditions, 5 * RATE)) for name, run in zip("ABCDEFGH", runs, strict=True)
]
pd.concat(runs).to_csv("fans.csv", index=False)
table(np.concatenate([vibration("healthy", 2), vibration("loose", 2)])).to_csv("today.csv", index=False)
