"""A simulated pump rig, so that the demo and the tests need no download."""

import numpy as np
from scipy.signal import fftconvolve

RATE = 25_600.0
RPM = 1_500.0
CHANNELS = ("radial (g)", "axial (g)")
CONDITIONS = ("healthy", "outer_race", "inner_race")

# Impacts in one revolution, for a bearing of nine balls.
BEARING = {"bpfo": 3.58, "bpfi": 5.42, "bsf": 2.35, "ftf": 0.398}
_IMPACTS = {"outer_race": BEARING["bpfo"], "inner_race": BEARING["bpfi"]}
_VANES = 7


def speed(machine: int, seconds: float, seed: int = 0, sweep: float = 0.0) -> np.ndarray:
    """In rpm at each sample. With a `sweep` it swings by that share of the usual speed every two seconds."""
    time = np.arange(round(seconds * RATE)) / RATE
    usual = RPM * np.random.default_rng([seed, machine]).uniform(0.97, 1.03)
    return usual * (1 + sweep / 2 * np.sin(np.pi * time + machine))


def pump(
    machine: int,
    condition: str,
    seconds: float,
    seed: int = 0,
    onset: float | None = None,
    sweep: float = 0.0,
    balls: int = 9,
) -> np.ndarray:
    """Vibration, (2, time). Each machine has its own speed, unbalance, resonance, noise and sensor gain.

    With an `onset` in seconds, the fault starts from nothing then, and is fully grown at the end.
    """
    build = np.random.default_rng([seed, machine])
    build.random()  # which `speed` drew
    resonance, noise, gain = build.uniform(2800, 4200), build.uniform(0.12, 0.2), build.uniform(0.8, 1.25)
    orders = np.array([1, 2, 3, _VANES, 2 * _VANES])
    amplitudes = build.uniform(0.5, 1.5, (2, len(orders))) * [0.3, 0.12, 0.05, 0.2, 0.06]
    phases = build.random((len(orders), 1))

    random = np.random.default_rng([seed, machine, CONDITIONS.index(condition)])
    time, rpm = np.arange(round(seconds * RATE)) / RATE, speed(machine, seconds, seed, sweep)
    turns = (rpm.cumsum() - rpm[0]) / (60 * RATE) + 0.05 * np.sin(2 * np.pi * 0.3 * time) + random.random()
    signal = amplitudes @ np.sin(2 * np.pi * (orders[:, None] * turns + phases))
    signal += noise * random.standard_normal(signal.shape)
    if condition in _IMPACTS:
        impacts = np.floor(turns * _IMPACTS[condition] * balls / 9)
        hits = np.diff(impacts, prepend=impacts[0])
        # A fault on the inner race turns with the shaft, in and out of the loaded zone.
        load = 1 + 0.7 * np.cos(2 * np.pi * turns) if condition == "inner_race" else 1
        ring = np.exp(-900 * time[:256]) * np.sin(2 * np.pi * resonance * time[:256])
        knocks = fftconvolve(hits * load * random.uniform(0.7, 1.3, len(time)), ring)[: len(time)]
        knocks *= 1 if onset is None else ((time - onset) / (seconds - onset)).clip(0)
        signal += random.uniform(0.7, 1.1) * np.array([[1.0], [0.5]]) * knocks
    return (gain * signal).astype(np.float32)
