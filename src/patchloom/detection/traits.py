"""Traits are what the detector watches in each step of each channel: level, amplitude and prediction errors."""

from typing import NamedTuple

import numpy as np
import torch

from patchloom.devices import few_threads
from patchloom.members.member import TRANSFORMER
from patchloom.nn.networks.next_patch import NextPatchTransformer
from patchloom.runtime.scanning import Memory, moving_count

# The last axis of traits. The network's error in each frequency band follows these.
LEVEL, AMPLITUDE, PEAK_ERROR, WAVE_ERROR = range(4)
SHAPE = PEAK_ERROR  # from here on they need the network
MEMBERS = {TRANSFORMER: slice(SHAPE, None), "level": slice(SHAPE)}  # the traits that each member watches

WARM_UP = 8  # steps
_CONTEXT = 4  # whole patches in a row, before a prediction counts


class Traits(NamedTuple):
    weighted: np.ndarray  # (2, streams, channels, steps, traits): weight · value, and weight; 0 where unknown
    share: np.ndarray  # (streams, channels, steps): of each patch's samples that are present
    warming_up: np.ndarray  # (streams, steps)


def traits_of(network: NextPatchTransformer, samples: np.ndarray, memory: Memory) -> Traits:
    """Amplitudes enter as square roots, which makes a fall to nothing as plain as a rise."""
    config, patch = network.encoder.config, network.shape.patch
    small = config.width <= 64 and (config.band or 0) <= 256  # then more threads gain nothing, and stall on a busy core
    with torch.inference_mode(), few_threads(1 if small else None):
        surprise = network(torch.from_numpy(samples).to(network.taper.device), memory.cache)
    error = surprise.error.cpu().numpy()
    share, mean, variance = (moment.cpu().numpy()[..., 0] for moment in surprise.moments)
    weighted = np.empty((2, *share.shape, WAVE_ERROR + 1 + error.shape[-1] - patch))
    value, weight = weighted
    wave = np.square(error[..., :patch])
    value[..., LEVEL], value[..., AMPLITUDE] = mean, variance**0.25
    value[..., PEAK_ERROR], value[..., WAVE_ERROR] = wave.max(-1) ** 0.5, (wave.sum(-1) / patch) ** 0.25
    value[..., WAVE_ERROR + 1 :] = error[..., patch:]

    recent = memory.with_past("share", share, 2 * WARM_UP - 1)
    if recent.min() == 1:
        weight.fill(1)
        return Traits(weighted, share, np.zeros(share.shape[::2], bool))
    warming_up = moving_count((recent > 0).max(1), 2 * WARM_UP) <= WARM_UP
    whole = moving_count(recent == 1, _CONTEXT)[..., -share.shape[-1] :] == _CONTEXT
    weight[..., LEVEL], weight[..., AMPLITUDE] = share, share * (share >= 0.75)
    weight[..., SHAPE:] = (whole & ~warming_up[:, None])[..., None]
    value *= weight
    return Traits(weighted, share, warming_up)


def smoothed(weighted: np.ndarray, span: np.ndarray, memory: Memory) -> tuple[np.ndarray, np.ndarray]:
    """Each trait's mean over its last `span` (channels, traits) steps, and the share of them that are unknown."""
    _, streams, channels, _, traits = weighted.shape
    keep = int(span.max())
    totals = memory.with_past("traits", weighted, keep, axis=3).cumsum(3)
    before = np.arange(totals[0, 0].size).reshape(channels, -1, traits)[:, keep:] - span[:, None] * traits
    total, weight = totals[:, :, :, keep:] - totals.reshape(2, streams, -1).take(before, -1)
    weight[weight < 1e-7] = np.nan
    return total / weight, 1 - weight / span[:, None]
