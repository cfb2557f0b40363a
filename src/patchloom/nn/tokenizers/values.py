"""Tokens from a vocabulary of values."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchloom.nn.norms import LIMIT
from patchloom.nn.tokenizers.signal import SignalTokenizer
from patchloom.patches import Pad

_FEATURES = 8  # of one id
_REACH = math.asinh(LIMIT)


class ValueTokenizer(SignalTokenizer):
    """Rounds each scaled sample to one of `vocabulary` ids, looks each up in a table, and projects a patch of them.

    The levels are evenly spaced in the inverse hyperbolic sine: fine near 0, yet reaching 50 standard deviations.

    >>> tokenizer = ValueTokenizer(patch=1, width=8, vocabulary=1025)
    >>> ids = tokenizer.encode(torch.tensor([-2.0, 0.0, 0.5]))
    >>> ids.tolist(), tokenizer.decode(ids).round(decimals=1).tolist()
    ([352, 512, 565], [-2.0, 0.0, 0.5])
    """

    def __init__(
        self,
        patch: int,
        width: int,
        stride: int | None = None,
        pad: Pad = "left",
        channels: int | None = None,
        vocabulary: int = 256,
    ) -> None:
        super().__init__(patch, stride, pad, channels)
        self.vocabulary = vocabulary
        # Neighbouring ids start alike, or a short fit would be spent on learning their order.
        levels = self.decode(torch.arange(vocabulary)).unsqueeze(1)
        angles = levels.asinh() * 2.0 ** torch.arange(_FEATURES // 2 - 1)
        self.table = nn.Parameter(torch.cat([2 * levels, levels.abs(), angles.sin() / 2, angles.cos() / 2], 1))
        self.projection = nn.Linear((channels or 1) * patch * _FEATURES, width)

    def encode(self, x: Tensor) -> Tensor:
        """The ids of finite samples, given in standard deviations."""
        place = x.clamp(-LIMIT, LIMIT).asinh() / _REACH
        return ((place + 1) * ((self.vocabulary - 1) / 2)).round().long()

    def decode(self, ids: Tensor) -> Tensor:
        """The value that each id stands for."""
        return ((ids * (2 / (self.vocabulary - 1)) - 1) * _REACH).sinh()

    def project(self, patches: Tensor) -> Tensor:
        return self.projection(functional.embedding(self.encode(patches), self.table).flatten(-3))
