"""Reversible instance normalisation, and the treatment of missing samples (NaN or infinite)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Statistics(NamedTuple):
    """Of each channel of each window, (..., 1), in the input's dtype."""

    mean: Tensor  # NaN for a channel with no data
    spread: Tensor  # the standard deviation; exactly 0 for a constant


def present(x: Tensor) -> Tensor | None:
    """True where a sample holds data, or None when all do: one sum finds that out, and keeps the fast path."""
    if not torch.compiler.is_compiling() and not torch.jit.is_tracing() and x.sum().isfinite():
        return None
    return x.isfinite()


def hold_last(x: Tensor, mask: Tensor | None) -> Tensor:
    """Give each missing sample the last value before it, or 0 where there is none."""
    if mask is None:
        return x
    latest = (mask * torch.arange(x.shape[-1], device=x.device)).cummax(-1).values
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
            spread = masked_mean(deviation.square(), mask).sqrt()
        standard = deviation / spread.masked_fill(spread == 0, 1)
        if mask is None:
            return standard, Statistics(mean, spread)
        return standard.masked_fill(~mask, torch.nan), Statistics(mean.where(mean.isfinite(), torch.nan), spread)

    def restore(self, standard: Tensor, statistics: Statistics) -> Tensor:
        return standard * statistics.spread + statistics.mean
