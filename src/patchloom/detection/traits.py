"""Traits are what the detector watches in each step of each channel: level, amplitude and prediction errors."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from patchloom.members.names import TRANSFORMER
from patchloom.runtime.memory import Memory
from patchloom.runtime.scanning import moving_count
from patchloom.runtime.steps import Step, torch_step

if TYPE_CHECKING:
    from torch import Tensor

    from patchloom.nn.cache import Cache
    from patchloom.nn.networks.next_patch import NextPatchTransformer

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


def trait_values(network: NextPatchTransformer, samples: Tensor, cache: Cache) -> Tensor:
    """(streams, channels, steps, traits + 1); the last is the share of the patch that is present.

    Amplitudes enter as square roots, which makes a fall to nothing as plain as a rise.
    """
    import torch

    error, (share, mean, variance) = network(samples, cache)
    wave = error[..., : network.shape.patch].square()
    errors = wave.amax(-1, keepdim=True).sqrt(), wave.mean(-1, keepdim=True) ** 0.25, error[..., network.shape.patch :]
    return torch.cat([mean, variance**0.25, torch.cat(errors, -1).to(mean.dtype), share], -1)


def in_torch(network: NextPatchTransformer) -> Step:
    config = network.encoder.config
    small = config.width <= 64 and (config.band or 0) <= 256  # then more threads gain nothing, and stall on a busy core
    return torch_step(partial(trait_values, network), str(network.taper.device), 1 if small else None)


def traits_of(step: Step, samples: np.ndarray, memory: Memory) -> Traits:
    """`step` gives the `trait_values`."""
    found = step(samples, memory)
    share, weighted = found[..., -1], np.empty((2, *found.shape[:-1], found.shape[-1] - 1))
    value, weight = weighted[0], weighted[1]
    value[...] = found[..., :-1]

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


class Smoothing:
    """Each trait's mean over its last `span` (channels, traits) steps, and the share of them that are unknown."""

    def __init__(self, span: np.ndarray) -> None:
        self._span, self._keep = span[:, None].astype(np.float64), int(span.max())
        # For a single step: (channels, steps, traits), 1 where a step counts.
        self._counted = (np.arange(self._keep, -1, -1)[:, None] < self._span).astype(np.float64)

    def __call__(self, weighted: np.ndarray, memory: Memory) -> tuple[np.ndarray, np.ndarray]:
        (_, streams, channels, steps, traits), keep = weighted.shape, self._keep
        recent = memory.with_past("traits", weighted, keep, axis=3)
        if steps == 1:
            sums = np.einsum("wsckt,ckt->wsct", recent, self._counted)[:, :, :, None]
        else:
            totals = recent.cumsum(3)
            places = np.arange(totals[0, 0].size).reshape(channels, -1, traits)[:, keep:]
            sums = totals[:, :, :, keep:] - totals.reshape(2, streams, -1).take(
                places - self._span.astype(int) * traits, -1
            )
        weight = sums[1]
        weight[weight < 1e-7] = np.nan
        return sums[0] / weight, 1 - weight / self._span
