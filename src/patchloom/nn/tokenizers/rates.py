"""Tokens for channels of several rates."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from patchloom.nn.cache import Cache
from patchloom.nn.tokenizers.features import feature_tokenizer
from patchloom.nn.tokens import Tokens
from patchloom.store.configs import TokenizerChoice


class MultiRateTokenizer(nn.Module):
    """(B, C, L) on the fastest clock to (B, rates, N, D): each rate in patches of its own samples, all of one duration.

    A channel that is `thinning[c]` times slower holds each reading for that many ticks. Each thinning must divide the
    patch and the stride.

    >>> MultiRateTokenizer("linear", [1, 1, 8], patch=32, width=8)(torch.zeros(2, 3, 128)).values.shape
    torch.Size([2, 2, 4, 8])
    """

    def __init__(
        self,
        kind: TokenizerChoice,
        thinning: Sequence[int],
        patch: int,
        width: int,
        stride: int | None = None,
        memory: int | None = None,
    ) -> None:
        super().__init__()
        steps = sorted(set(thinning))
        self.rows = {step: [row for row, factor in enumerate(thinning) if factor == step] for step in steps}
        self.rates = nn.ModuleList(
            feature_tokenizer(kind, patch // step, width, (stride or patch) // step, len(rows), memory)
            for step, rows in self.rows.items()
        )

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tokens:
        parts = [
            tokenizer(x[..., (x.shape[-1] - 1) % step :: step][:, rows], cache and cache.part(f"{step}"))
            for tokenizer, (step, rows) in zip(self.rates, self.rows.items(), strict=True)
        ]
        values = torch.cat([part.values for part in parts], 1)
        whole = torch.ones_like(values[:, :1, :, 0], dtype=torch.bool)
        masks = [whole if part.mask is None else part.mask for part in parts]
        mask = None if all(part.mask is None for part in parts) else torch.cat(masks, 1)
        return Tokens(values, parts[0].time, torch.arange(len(parts), device=x.device).unsqueeze(-1), mask)
