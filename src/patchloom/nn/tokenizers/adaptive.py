"""Patches whose boundaries follow the signal."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchloom.nn.norms import LIMIT, RevIN, hold_last, masked_mean, present
from patchloom.nn.tokens import Tokens
from patchloom.patches import patch_grid


class AdaptiveTokenizer(nn.Module):
    """(B, C, L) to ⌈L / patch⌉ tokens that hold equal shares of the signal's activity: short ones where it is busy.

    Activity is the change from sample to sample, which a small convolution reweights if `learned`. Each span is
    resampled to `patch` points for the tokenizer `inner`, and its token is told where it starts and how long it is.
    The share `even` of the budget is spread evenly, so no span is longer than about `patch / even`. With `fused`, all
    channels share their boundaries.

    >>> from patchloom.nn import LinearTokenizer
    >>> burst = torch.cat([torch.zeros(48), torch.arange(16) % 2]).view(1, 1, 64)
    >>> AdaptiveTokenizer(LinearTokenizer(16, 8), patch=16, width=8).boundaries(burst).round().tolist()
    [[[0.0, 32.0, 52.0, 58.0, 64.0]]]
    """

    def __init__(
        self, inner: nn.Module, patch: int, width: int, learned: bool = False, even: float = 0.5, fused: bool = False
    ) -> None:
        super().__init__()
        self.inner, self.patch, self.even, self.fused = inner, patch, even, fused
        self.geometry = nn.Linear(2, width, bias=False)
        self.scorer = None
        if learned:
            last = nn.Conv1d(8, 1, 1, bias=False)
            nn.init.zeros_(last.weight)  # it starts out equal to the fixed rule
            self.scorer = nn.Sequential(nn.Conv1d(3, 8, 5, padding=2), nn.ReLU(), last)

    def count(self, length: int) -> int:
        return patch_grid(length, self.patch, self.patch, "left")[0]

    def boundaries(self, x: Tensor) -> Tensor:
        """(B, C or 1, tokens + 1), in samples, from 0 to L."""
        length, count, mask = int(x.shape[-1]), self.count(int(x.shape[-1])), present(x)
        standard = hold_last(RevIN()(x)[0], mask).clamp(-LIMIT, LIMIT).to(self.geometry.weight.dtype)
        change = functional.pad((standard[..., 1:] - standard[..., :-1]).abs(), (1, 0))
        busy = change / (masked_mean(change, mask) + 1e-6) + 1e-3
        if self.scorer is not None:
            place = torch.linspace(-1, 1, length, device=x.device).expand_as(standard)
            scores = self.scorer(torch.stack([standard, busy.log1p(), place], -2).flatten(0, 1))
            busy = busy * (4 * scores.tanh()).exp().view_as(busy)
        busy = busy.mean(1, keepdim=True) if self.fused else busy
        density = (1 - self.even) * busy / busy.sum(-1, keepdim=True) + self.even / length
        # The inverse of the running sum, in a form that has a gradient: how much of each sample lies before a level.
        levels = torch.arange(1, count, device=x.device).unsqueeze(-1) / count
        before = (density.cumsum(-1) - density).unsqueeze(-2)
        inside = ((levels - before) / density.unsqueeze(-2)).clamp(0, 1).sum(-1)
        return functional.pad(functional.pad(inside, (1, 0)), (0, 1), value=length)

    def forward(self, x: Tensor, cache: None = None) -> Tokens:
        bounds, mask, last = self.boundaries(x), present(x), int(x.shape[-1]) - 1
        start, size = bounds[..., :-1], bounds[..., 1:] - bounds[..., :-1]
        steps = (torch.arange(self.patch, device=x.device) + 0.5) / self.patch
        places = (start.unsqueeze(-1) + size.unsqueeze(-1) * steps - 0.5).flatten(-2).clamp(0, last)
        places, filled = places.expand(-1, x.shape[1], -1), hold_last(x, mask)
        below = places.detach().long()
        low, high = filled.gather(-1, below), filled.gather(-1, (below + 1).clamp(max=last))
        warped = low + (high - low) * (places - below)
        tokens = self.inner(warped if mask is None else warped.masked_fill(~mask.gather(-1, below), torch.nan))
        moved = start / self.patch - torch.arange(start.shape[-1], device=x.device)
        where = self.geometry(torch.stack([moved / 2, (size / self.patch + 1e-3).log()], -1))
        return tokens._replace(values=tokens.values + where, time=bounds[..., 1:])
