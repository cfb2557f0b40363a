"""Summary statistics of each channel of a window, and its recent means and slopes."""

import torch
from torch import Tensor

from patchloom.nn.norms import LIMIT, hold_last, present

SUMMARY = ("present", "std", "min", "max", "roughness", "kurtosis", "first", "last")
_SPANS = (1, 1 / 2, 1 / 6)  # the newest shares of a window that get a mean and a slope


def summarise(x: Tensor) -> Tensor:
    """From scaled (B, C, L) samples to (B, C, features): those of SUMMARY, then a mean and a slope for each span.

    A missing sample takes the value before it.
    """
    mask, length = present(x), int(x.shape[-1])
    x = hold_last(x, mask).clamp(-LIMIT, LIMIT).float()
    share = torch.ones_like(x[..., 0]) if mask is None else mask.float().mean(-1)
    weights = []
    for span in (max(min(2, length), round(length * part)) for part in _SPANS):
        ramp = torch.linspace(-1, 1, span, device=x.device)
        rows = torch.stack([torch.ones_like(ramp) / span, ramp / ramp.square().sum()])
        weights.append(torch.nn.functional.pad(rows, (length - span, 0)))
    trends = x @ torch.cat(weights).T
    squares = (x - trends[..., :1]).square()
    variance = squares.mean(-1)
    roughness = (x[..., 1:] - x[..., :-1]).abs().sum(-1) / max(1, length - 1)
    kurtosis = squares.square().mean(-1) / (variance.square() + 1e-12)
    columns = share, variance.sqrt(), x.amin(-1), x.amax(-1), roughness, kurtosis, x[..., 0], x[..., -1]
    return torch.cat([torch.stack(columns, -1), trends], -1)
