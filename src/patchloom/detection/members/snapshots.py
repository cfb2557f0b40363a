"""Short bursts of vibration that are taken minutes apart. Each is one step, and is scored whole."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import numpy as np

from patchloom.data.recording import Recording
from patchloom.data.shaft import FORMS
from patchloom.detection.members.base import Evidence, Scale, Steps, blocks
from patchloom.runtime.memory import Memory

if TYPE_CHECKING:
    from torch import Tensor

LEAST_BURSTS = 12
_SHORTEST, _LONGEST = 128, 2**18  # samples
_LONGEST_FILE = 15.0  # seconds
_LEAST_RATE = 500.0  # Hz: a short file of slower data is a short recording
_BANDS = 32
_FALL = 0.4  # how much a fall counts beside a rise, since a new bearing grows quieter as it runs in
_LEAST_EDGE = 0.04  # of the logarithms


def find_bursts(recordings: Sequence[Recording], always: bool) -> tuple[int, float | None] | None:
    """The samples in a burst and the seconds from one to the next, if known. None unless these are snapshots."""
    lengths, starts, pauses = list[int](), dict[object, list[float]](), 0  # the starts of each machine
    for recording in recordings:
        times, rate = recording.main.times, recording.rate
        firsts = np.zeros(1, np.int64)
        if times is not None and rate:
            firsts = np.flatnonzero(np.diff(times, prepend=-np.inf) * rate > _SHORTEST)
        lengths, pauses = lengths + np.diff(firsts, append=len(recording)).tolist(), pauses + len(firsts) - 1
        if times is not None:
            origin = recording.clock.origin.timestamp() if recording.clock.origin else 0
            starts.setdefault(recording.series, []).extend(times[firsts] + origin)
    typical, rate = float(np.median(lengths)), recordings[0].rate
    alike = [length for length in lengths if abs(length / typical - 1) < 0.1]
    intervals = [each for own in starts.values() for each in np.diff(np.sort(own))]
    interval = float(np.median(intervals)) if len(intervals) + len(starts) == len(lengths) > len(starts) else 0.0
    apart = bool(rate and interval > 2 * typical / rate)
    if not always:
        if len(alike) < max(LEAST_BURSTS, 0.8 * len(lengths)) or not _SHORTEST <= typical <= _LONGEST:
            return None
        is_fast = (
            rate >= _LEAST_RATE and typical / rate <= _LONGEST_FILE if rate else typical >= 1024 and len(lengths) >= 32
        )
        if not (apart and (rate or 0) >= 10 if 2 * pauses >= len(lengths) else is_fast):
            return None
    return min(alike or lengths), interval if apart else None


@dataclass(frozen=True)
class Snapshot:
    """How far each measure of a burst's loudness, impulsiveness, spectrum and envelopes is from its usual value."""

    usual: np.ndarray  # (channels, measures); the first two are the mean, and the logarithm of the RMS

    @property
    def about(self) -> np.ndarray:
        channels, measures = self.usual.shape
        return (np.arange(channels)[:, None] + channels * (np.arange(measures) > 0)).ravel()

    @classmethod
    def fit(cls, parts: Sequence[Steps]) -> tuple[Self, Scale, np.ndarray]:
        measures = np.concatenate([_measures(part)[0] for part in parts], -1)
        folds = np.concatenate(blocks(parts))
        sizes = np.empty_like(measures)
        with warnings.catch_warnings(action="ignore"):  # an empty channel gives NaN, and is not watched
            for fold in np.unique(folds):
                others = cls(np.nanmedian(measures[..., folds != fold], -1))
                sizes[..., folds == fold] = others._sizes(measures[None][..., folds == fold])[0]
            method, sizes = cls(np.nanmedian(measures, -1)), sizes.reshape(-1, len(folds))
        return method, Scale.of(sizes, 1, _LEAST_EDGE), sizes

    def _sizes(self, measures: np.ndarray) -> np.ndarray:
        change = measures - self.usual[..., None]
        return np.maximum(change, -change * np.where(np.arange(self.usual.shape[1]) > 0, _FALL, 1)[:, None])

    def evidence(self, steps: Steps, memory: Memory) -> Evidence:
        measures, (channels, count) = _measures(steps), self.usual.shape
        expected = measures - self.usual[..., None]
        expected[:, :, 0], expected[:, :, 1] = self.usual[:, :1], np.exp(self.usual[:, 1:2])
        sizes, expected = (each.reshape(len(each), -1, len(steps)) for each in (self._sizes(measures), expected))
        return Evidence(sizes, expected, np.tile(np.arange(count), channels))


def measure_names(length: int, rate: float | None) -> list[str]:
    """Of a burst of this length. Any other step has only the first two."""
    bins, unit = length // 2, "Hz" if rate else "a sample"
    edges = np.append(np.arange(0, bins, -(-bins // _band_count(length))), bins) * (rate or 1) / length
    bands = [f"{low:.5g} to {high:.5g} {unit}" for low, high in pairwise(edges)]
    return ["mean", "std", "impulsiveness", *(f"peak of the {form}" for form in FORMS[1:]), *bands]


def _band_count(length: int) -> int:
    return int(np.clip(length // 32, 1, _BANDS))


def burst_measures(bursts: Tensor) -> tuple[Tensor]:
    """From (bursts, 1, length) to (bursts, 1, measures): logarithms of amplitudes."""
    import torch

    from patchloom.features.spectra import band_powers, centred, order_spectra

    x = centred(bursts).double()
    power = x.square().mean(-1, keepdim=True) + 1e-12
    kurtosis = x.pow(4).mean(-1, keepdim=True) / power.square()
    # A fault's impacts come at one rate, which shows as a peak in an envelope's spectrum.
    envelopes = order_spectra(x.float(), torch.ones_like(x[:, 0, :1]))[0][:, :, 1:]
    envelopes = envelopes[..., 4 : int(envelopes.shape[-1]) // 4]
    median = envelopes.topk(int(envelopes.shape[-1]) // 2 + 1, sorted=False).values.amin(-1)  # ONNX has no median
    peaks = envelopes.topk(3).values.mean(-1) / (median + 1e-12)
    bands = band_powers(x.float(), _band_count(int(x.shape[-1])))
    return (torch.cat([power.log() / 2, (kurtosis + 1).log() / 2, (peaks + 1).log().double(), bands.double() / 2], -1),)


def _measures(steps: Steps) -> np.ndarray:
    """(streams, channels, measures, steps): the mean, and then the `burst_measures`."""

    def measured(bursts: np.ndarray) -> np.ndarray:
        if steps.graph is not None:
            return steps.graph({"samples": bursts})[0]
        import torch

        return burst_measures(torch.from_numpy(bursts))[0].numpy()

    (streams, channels, _), size = steps.samples.shape, max(1, 2**19 // steps.stride)
    bursts = steps.samples.reshape(-1, 1, steps.stride)
    measures = np.concatenate([measured(bursts[first : first + size]) for first in range(0, len(bursts), size)])
    measures = measures.reshape(streams, channels, len(steps), -1).transpose(0, 1, 3, 2)
    mean = steps.features[:, :channels, None]
    is_whole = (~np.isnan(steps.samples)).reshape(streams, channels, 1, len(steps), -1).mean(-1) > 0.9
    return np.where(is_whole, np.concatenate([mean, measures], 2), np.nan)
