"""Sensor samples to tokens. A token depends on its own patch alone, and missing samples are NaN."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchloom.errors import InputError
from patchloom.nn.cache import Cache, with_past
from patchloom.nn.norms import LIMIT, hold_last, present
from patchloom.nn.tokens import Tokens
from patchloom.patches import Pad, patch_grid

_FEATURES = 8  # of one id of a `ValueTokenizer`
_REACH = math.asinh(LIMIT)


class Patches(NamedTuple):
    values: Tensor  # (..., N, P), finite: a missing sample repeats the one before it, and padding is 0
    mask: Tensor | None  # (..., N, P): True for real samples; None when all are
    time: Tensor  # (N,): where each patch ends


def cut(x: Tensor, patch: int, stride: int, pad: Pad) -> Patches:
    """`patchloom.patchify` for tensors."""
    count, padding = patch_grid(int(x.shape[-1]), patch, stride, pad)
    mask = present(x)
    x = hold_last(x, mask)
    if padding:
        mask = functional.pad(torch.ones_like(x, dtype=torch.bool) if mask is None else mask, (padding, 0))
        x = functional.pad(x, (padding, 0))
    time = torch.arange(count, device=x.device) * stride + (patch - padding)
    return Patches(x.unfold(-1, patch, stride), None if mask is None else mask.unfold(-1, patch, stride), time)


def cut_causal(x: Tensor, patch: int, stride: int, cache: Cache | None = None) -> Patches:
    """A patch for each whole stride, on a grid from the first sample. Each depends on its own samples alone."""
    count, left_over = x.shape[-1] // stride, x.shape[-1] % stride
    if not count or (left_over and cache is not None):
        raise InputError(f"a causal model takes whole strides of {stride} samples, got {x.shape[-1]} samples")
    if patch > stride:
        x = with_past(cache, "overlap", x.unsqueeze(-1), patch - stride, torch.nan).squeeze(-1)
    values = x.unflatten(-1, (count, stride)) if patch == stride and not left_over else x.unfold(-1, patch, stride)
    mask, done = present(values), 0 if cache is None else cache.steps
    time = (done + torch.arange(1, count + 1, device=x.device)) * stride
    return Patches(hold_last(values, mask), mask, time)


class SignalTokenizer(nn.Module):
    """(B, C, L) -> (B, C, N, D) with weights shared by all channels, or (B, 1, N, D) with `channels` fused.

    A subclass says how a patch becomes a vector.
    """

    def __init__(self, patch: int, stride: int | None, pad: Pad, channels: int | None) -> None:
        super().__init__()
        self.patch, self.stride, self.pad, self.channels = patch, patch if stride is None else stride, pad, channels
        self.count(patch)  # refuses a bad patch, stride or pad

    def count(self, length: int) -> int:
        """The number of patches in `length` samples."""
        return patch_grid(length, self.patch, self.stride, self.pad)[0]

    def project(self, patches: Tensor) -> Tensor:
        """(..., inputs, P) -> (..., D), where inputs is 1 or the fused channels."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tokens:
        if x.ndim != 3 or self.channels not in (None, x.shape[1]):
            raise InputError(f"expected shape (B, {self.channels or 'C'}, L), got {tuple(x.shape)}")
        values, mask, time = cut(x, self.patch, self.stride, self.pad)
        filled = None if mask is None else mask.any(-1)
        if self.channels is None:
            source = torch.arange(x.shape[1], device=x.device).unsqueeze(-1)
            return Tokens(self.project(values.unsqueeze(-2)), time, source, filled)
        filled = None if filled is None else filled.any(1, keepdim=True)
        return Tokens(self.project(values.transpose(1, 2)).unsqueeze(1), time, None, filled)


class LinearTokenizer(SignalTokenizer):
    """Each token is `patch @ W + b`.

    >>> LinearTokenizer(patch=25, width=8, stride=12)(torch.zeros(2, 3, 500)).values.shape
    torch.Size([2, 3, 41, 8])
    """

    def __init__(
        self, patch: int, width: int, stride: int | None = None, pad: Pad = "left", channels: int | None = None
    ) -> None:
        super().__init__(patch, stride, pad, channels)
        self.projection = nn.Linear((channels or 1) * patch, width)

    def project(self, patches: Tensor) -> Tensor:
        return self.projection(patches.flatten(-2))


class ConvTokenizer(SignalTokenizer):
    """Two strided convolutions inside each patch, pooled by mean and maximum, then a projection.

    Pooling lets a token describe an event wherever in the patch it falls.
    """

    def __init__(
        self, patch: int, width: int, stride: int | None = None, pad: Pad = "left", channels: int | None = None
    ) -> None:
        super().__init__(patch, stride, pad, channels)
        step = max(2, patch // 32)  # so a long patch costs little more than a short one
        kernel, narrow = max(7, 2 * step + 1), max(1, width // 2)
        # Two-dimensional convolutions take channels-last input, which is the fast layout on a CPU.
        self.first = nn.Conv2d(channels or 1, narrow, (1, kernel), (1, step), (0, kernel // 2))
        self.second = nn.Conv2d(narrow, width, (1, 5), (1, 2), (0, 2))
        self.projection = nn.Linear(2 * width, width)

    def project(self, patches: Tensor) -> Tensor:
        x = patches.reshape(-1, patches.shape[-2], 1, self.patch).contiguous(memory_format=torch.channels_last)
        x = self.second(self.first(x).relu_()).relu_()[:, :, 0].transpose(1, 2)  # (patches, steps, width)
        return self.projection(torch.cat([x.mean(1), x.max(1).values], -1)).unflatten(0, patches.shape[:-2])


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
