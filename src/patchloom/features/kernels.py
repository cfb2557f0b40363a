"""Features from random convolutions, after Dempster et al., "MiniRocket" (2021)."""

import math
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchloom.nn.norms import LIMIT, hold_last, present

_TAPS, _KERNELS, _LEVELS, _MOST_DILATIONS = 9, 64, 4, 10
_HUGE = 2.0**60  # a power of two, so that scaling by it is exact
_MOST_PLACES = 700  # at which a kernel is applied; more would hardly change the share above a level


class RandomKernels(nn.Module):
    """(B, C, L) to (B, `count`): how often each of many random dilated kernels exceeds each of a few levels.

    The kernels run over the signal and over its differences. They are not trained: `draw` sets them.
    """

    kernels: Tensor
    levels: Tensor

    def __init__(self, channels: int, length: int) -> None:
        super().__init__()
        widest = max(1.0, (length - 1) / (_TAPS - 1))
        self.dilations = [int(widest ** (step / (_MOST_DILATIONS - 1))) for step in range(_MOST_DILATIONS)]
        self.register_buffer("kernels", torch.zeros(2 * _MOST_DILATIONS, _KERNELS, channels, _TAPS))
        self.register_buffer("levels", torch.zeros(2 * _MOST_DILATIONS, _KERNELS, _LEVELS))
        self.count = self.levels.numel()

    def _responses(self, x: Tensor, gain: float = 1.0) -> Iterator[Tensor]:
        x = hold_last(x, present(x)).clamp(-LIMIT, LIMIT) * gain
        forms = x.to(self.kernels.dtype), functional.pad(x[..., 1:] - x[..., :-1], (1, 0)).to(self.kernels.dtype)
        length = int(x.shape[-1])
        stride = 1 + length // _MOST_PLACES
        for index in range(len(self.kernels)):
            dilation = self.dilations[index // 2]
            # Half of the kernels are padded with zeros, which lets them see the signal's mean level.
            padded = (index + index // 2) % 2 == 0 or dilation * (_TAPS - 1) > length // 2
            # cuDNN would round to TF32, which moves responses across their levels.
            with torch.backends.cudnn.flags(enabled=False) if x.is_cuda else nullcontext():
                padding = padded * dilation * (_TAPS // 2)
                response = functional.conv1d(forms[index % 2], self.kernels[index], None, stride, padding, dilation)
            yield response

    @torch.no_grad()
    def draw(self, examples: Tensor) -> None:
        """Random kernels that sum to zero, each on a few channels, and levels from their responses to the examples."""
        banks, count, channels, _ = self.kernels.shape
        taps = (torch.rand(banks, count, 1, _TAPS).argsort(-1) < 3) * 3.0 - 1
        used = 2 ** (torch.rand(banks, count, 1) * math.log2(min(channels, 8) + 1))
        self.kernels.copy_(taps * (torch.rand(banks, count, channels).argsort(-1) < used.floor()).unsqueeze(-1))
        for levels, response in zip(self.levels, self._responses(examples), strict=True):
            case, moment = (torch.randint(size, levels.shape) for size in response.shape[::2])
            # Nudged, since a flat or a quantised signal would otherwise sit right on a level.
            levels.copy_(response[case, torch.arange(count).unsqueeze(1), moment] + 1e-4)

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_tracing() or x.is_cuda:
            return self._shares(x)
        # A few cases at a time, so that each response stays in the processor's cache while it meets every level.
        return torch.cat([self._shares(some) for some in x.split(2**13 // min(x.shape[-1], _MOST_PLACES))])

    def _shares(self, x: Tensor) -> Tensor:
        # In floats, which torch sums several times faster than flags.
        # Clamping a hugely scaled difference gives its sign, which a graph's own operation does far more slowly.
        shares = [
            torch.stack([(response - level).clamp_(-1, 1).mean(-1) for level in levels.T.unsqueeze(-1)], -1)
            for response, levels in zip(self._responses(x, _HUGE), self.levels * _HUGE, strict=True)
        ]
        return torch.cat(shares, 1).flatten(1) / 2
