"""Tokens for events: one for each bin of time, or one for each event."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchloom.nn.norms import hold_last
from patchloom.nn.positions import TimePositions
from patchloom.nn.tokens import Tokens


class BinTokenizer(nn.Module):
    """(B, C, N) summaries of N bins to (B, N, D). NaN marks a value that was not measured: the last one then stands.

    >>> BinTokenizer(channels=5, bins=12, width=8)(torch.zeros(2, 5, 12)).values.shape
    torch.Size([2, 12, 8])
    """

    def __init__(self, channels: int, bins: int, width: int, dropout: float = 0.5) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.projection = nn.Linear(channels, width)
        self.positions = TimePositions(bins, width)
        nn.init.uniform_(self.positions.table, -0.5, 0.5)  # order must stand out from the start of a short fit

    def forward(self, x: Tensor) -> Tokens:
        known = hold_last(x, x.isfinite()).transpose(1, 2).to(self.projection.weight.dtype)
        return self.positions(Tokens(self.projection(self.dropout(known))))


class EventTokenizer(nn.Module):
    """(B, N, 3 + features) to (B, N, D). Rows of NaN are padding.

    An event is its time from 0 to 1, the number of its source, the log of how many events it stands for, and its
    features. Waves of learned frequency read time and features together, so time needs no grid.

    >>> EventTokenizer(sources=3, features=2, width=8)(torch.zeros(2, 40, 5)).values.shape
    torch.Size([2, 40, 8])
    """

    def __init__(self, sources: int, features: int, width: int) -> None:
        super().__init__()
        self.own = nn.Embedding(sources, (1 + features) * width)  # a source's offset, and its vector for each feature
        self.waves = nn.Linear(2 + features, width)
        nn.init.normal_(self.own.weight, std=0.5)
        nn.init.normal_(self.waves.weight, std=1.5)
        self.mix = nn.Linear(width, width)

    def forward(self, events: Tensor) -> Tokens:
        mask = events[..., 0].isfinite()
        time, source, crowd, features = events.nan_to_num().to(self.mix.weight.dtype).tensor_split([1, 2, 3], -1)
        vectors = self.own(source[..., 0].long()).unflatten(-1, (1 + features.shape[-1], -1))
        value = (vectors * functional.pad(features, (1, 0), value=1.0).unsqueeze(-1)).sum(-2)
        waves = self.waves(torch.cat([3 * time, crowd / 10, features], -1)).sin()
        tokens = self.mix(functional.gelu(value + waves))
        return Tokens(tokens, time[..., 0], source[..., 0].long(), None if mask.all() else mask)
