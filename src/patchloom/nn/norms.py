"""Normalisation of a window or of a running signal, and the treatment of missing samples (NaN or infinite)."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor, nn

from patchloom.nn.cache import Cache, with_past

LIMIT = 50.0  # in standard deviations: a wild sample stays finite, and cannot swamp its neighbours


class Statistics(NamedTuple):
    """Of each channel of each window, (..., 1), in the input's dtype."""

    mean: Tensor  # NaN for a channel with no data
    spread: Tensor  # the standard deviation; exactly 0 for a constant


_complete = ContextVar("complete", default=False)


@contextmanager
def nothing_missing(known: bool) -> Iterator[None]:
    """Trace the fast path, for a caller that checks its samples itself."""
    token = _complete.set(known)
    try:
        yield
    finally:
        _complete.reset(token)


def present(x: Tensor) -> Tensor | None:
    """True where a sample holds data, or None when all do: one sum finds that out, and keeps the fast path."""
    if _complete.get():
        return None
    if not torch.compiler.is_compiling() and not torch.jit.is_tracing() and x.sum().isfinite():
        return None
    return x.isfinite()


def hold_last(x: Tensor, mask: Tensor | None) -> Tensor:
    """Give each missing sample the last value before it, or 0 where there is none."""
    if mask is None:
        return x
    latest = mask * torch.arange(x.shape[-1], device=x.device)
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # ONNX has no running maximum
        for power in range((int(x.shape[-1]) - 1).bit_length()):
            latest = latest.maximum(nn.functional.pad(latest[..., : -(2**power)], (2**power, 0)))
    else:
        latest = latest.cummax(-1).values
    return x.masked_fill(~mask, 0).gather(-1, latest)


def masked_mean(x: Tensor, mask: Tensor | None) -> Tensor:
    """Over the last axis, which is kept; 0 where nothing is present."""
    if mask is None:
        return x.mean(-1, keepdim=True)
    return x.masked_fill(~mask, 0).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)


class RevIN(nn.Module):
    """Standardises each channel of each window, and undoes that on an output.

    Missing samples count in no statistic and stay NaN. Nothing is added to the variance, so the result is the same
    at any scale. Pass float64 where the level dwarfs the ripples.

    >>> revin = RevIN()
    >>> standard, statistics = revin(torch.tensor([[1.0, 3.0]]))
    >>> standard.tolist(), revin.restore(standard, statistics).tolist()
    ([[-1.0, 1.0]], [[1.0, 3.0]])
    """

    def forward(self, x: Tensor) -> tuple[Tensor, Statistics]:
        mask = present(x)
        with torch.no_grad():
            # Measuring from one of the samples makes a constant's deviations exactly zero.
            anchor = x[..., :1] if mask is None else x.gather(-1, mask.byte().argmax(-1, keepdim=True))
            mean = anchor + masked_mean(x - anchor, mask)
        deviation = x - mean if mask is None else (x - mean).masked_fill(~mask, 0)
        with torch.no_grad():
            std = masked_mean(deviation.square(), mask).sqrt()
        standard = deviation / std.masked_fill(std == 0, 1)
        if mask is None:
            return standard, Statistics(mean, std)
        return standard.masked_fill(~mask, torch.nan), Statistics(mean.where(mean.isfinite(), torch.nan), std)

    def restore(self, standard: Tensor, statistics: Statistics) -> Tensor:
        return standard * statistics.spread + statistics.mean


class Moments(NamedTuple):
    """Of each patch, (..., N, 1), over the samples that it holds."""

    share: Tensor  # of its samples that are present
    mean: Tensor
    variance: Tensor


class RunningNorm(nn.Module):
    """Standardises each patch by the `memory` patches before it, the recent ones counting most.

    The memory is finite, so a wild sample is wholly forgotten. The standard deviation is at least `floor`, in the
    input's units, so a quiet spell does not blow up what follows. Pass float64, scaled to a standard deviation near 1.
    """

    weights: Tensor

    def __init__(self, memory: int = 16, floor: float = 0.25) -> None:
        super().__init__()
        self.floor = floor
        decay = torch.linspace(-2, 0, memory, device="cpu").exp()
        # A patch's own weight is tiny: it matters only when nothing came before.
        self.register_buffer("weights", torch.cat([decay, decay.new_full((1,), 1e-6)]).double())

    def forward(
        self, patches: Tensor, mask: Tensor | None = None, cache: Cache | None = None
    ) -> tuple[Tensor, Moments]:
        """(..., N, P) patches, standardised and with 0 where `mask` is False; and each patch's own moments."""
        mean = masked_mean(patches, mask)
        variance = masked_mean((patches - mean).square(), mask)
        share = torch.ones_like(mean) if mask is None else mask.to(mean.dtype).mean(-1, keepdim=True)
        moments = torch.cat([mean, variance + mean * mean], -1)
        sums = torch.cat([share, moments if mask is None else moments * share], -1)
        recent = with_past(cache, "moments", sums, len(self.weights) - 1, 0.0).unfold(-2, len(self.weights), 1)
        totals = (recent * self.weights.to(sums.dtype)).sum(-1)  # ONNX Runtime gets this wrong as a product
        means = totals / totals[..., :1].clamp(min=1e-20)
        level, power = means[..., 1:2], means[..., 2:]
        std = (power - level * level).clamp(min=self.floor**2).sqrt()
        standard = ((patches - level) / std).clamp(-LIMIT, LIMIT)
        return standard if mask is None else standard * mask, Moments(share, mean, variance)
