"""Naming a bearing's fault from its vibration and its geometry, with no training."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from patchloom.data.recording import Recording
from patchloom.data.shaft import FAULTS, SPEED_ERROR, Shaft
from patchloom.errors import InputError
from patchloom.features import spectra
from patchloom.reading.speed import find_speed_channel, speed_in_rpm

_TURNS, _LEAST_TURNS = 128, 4  # in a stretch
_MOST_STRETCHES = 32
_SPEED_ERRORS = torch.linspace(-SPEED_ERROR, SPEED_ERROR, 71)


@dataclass(frozen=True)
class Diagnosis:
    """Of one channel."""

    envelope: pd.Series  # the whitened envelope's spectrum by order, as multiples of its noise floor
    strengths: dict[str, float]  # for each fault frequency, the mean height of its first peaks above the noise
    clear: float  # the strength that noise alone stays below

    @property
    def likely(self) -> str | None:
        strongest = max(self.strengths, key=self.strengths.__getitem__, default=None)
        return strongest if strongest and self.strengths[strongest] >= self.clear else None

    def __str__(self) -> str:
        verdict = "no fault stands out" if self.likely is None else f"likely a fault of the {FAULTS[self.likely]}"
        return f"{verdict} ({', '.join(f'{name} {value:.1f}' for name, value in self.strengths.items())} × the noise)"


def diagnose(recording: Recording, shaft: Shaft, speed_channel: str | None) -> dict[str, Diagnosis]:
    """For each channel on the fastest clock. The spectra of several stretches are averaged."""
    track, rate = recording.main, recording.rate
    if rate is None:
        raise InputError(f"{recording.source} has no sampling rate, so rpm says nothing of its samples; give rate")
    speed: Any = np.full(1, shaft.rpm)
    if speed_channel is not None:
        speed, speed_channel = speed_in_rpm(recording, speed_channel), find_speed_channel(recording, speed_channel)[0]
    turn = 60 * rate / np.mean(speed)
    if len(track) < _LEAST_TURNS * turn or turn < 8:
        held = f"{len(track) / turn:.3g} revolutions of {turn:.3g} samples each"
        raise InputError(f"{recording.source} holds {held}; fault frequencies need {_LEAST_TURNS}, of at least 8")
    length = min(len(track), 2 ** int(np.ceil(np.log2(_TURNS * turn))), 2**20)
    count = min(_MOST_STRETCHES, 2**22 // length, -(-2 * (len(track) - length) // length) + 1)
    rows = np.linspace(0, len(track) - length, count).astype(np.int64)[:, None] + np.arange(length)
    speeds = torch.from_numpy(speed[rows] if len(speed) > 1 else np.tile(speed, (count, 1))) / (60 * rate)
    frequencies, orders = torch.tensor([shaft[1:]]), torch.arange(0.1, 4 * max(5, *shaft[1:]), 0.01)[None]
    # Each stretch is brought to one grid of orders first, since their speeds may differ.
    grid, per_order = torch.arange(0, float(orders.max()) + 2, 0.005)[None], torch.full((1, 1), 200.0)
    diagnoses = {}
    for name in (name for name in track.names if name != speed_channel and recording.units[name] != "rpm"):
        x = spectra.centred(torch.from_numpy(recording[name][rows].astype(np.float64))[:, None])
        found, bins = spectra.order_spectra(x, speeds, spectra.WHITENED + 1)
        mean = spectra.interpolate(found[:, :, -1:], grid * bins).square().mean(0, keepdim=True).sqrt()
        # A stated speed is often a nameplate's, so each fault's harmonics are sought together at speeds near it.
        nearby = mean.expand(len(_SPEED_ERRORS), -1, -1, -1), per_order * (1 + _SPEED_ERRORS[:, None])
        peaks = spectra.fault_peaks(*nearby, frequencies, slip=0.002)[:, 0, 0].mean(-1).amax(0)
        shown = spectra.at_orders(mean, per_order, orders, 0.005, 3) / spectra.noise_floor(mean, per_order, 20.0)
        strengths = {fault: float(peak) for fault, peak in zip(FAULTS, peaks, strict=True) if getattr(shaft, fault)}
        diagnoses[name] = Diagnosis(
            pd.Series(shown.flatten().numpy(), orders[0].numpy()), strengths, 1.5 + 1.7 / count**0.5
        )
    return diagnoses
