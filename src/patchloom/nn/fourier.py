"""Fourier transforms with the real and imaginary parts on a last axis, since a traced graph has no complex numbers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_LONGEST_PRODUCT = 512  # up to here a matrix product is faster in a graph than its transform, and more exact


class _Transform(torch.autograd.Function):
    """Along the last axis but one of (cases, length, 1 or 2)."""

    @staticmethod
    def forward(context: Any, x: Tensor, inverse: bool) -> Tensor:
        return inverse_fft(x, False) if inverse else rfft(x[..., 0], False)

    @staticmethod
    def symbolic(graph: Any, x: Any, inverse: bool) -> Any:
        return graph.op("DFT", x, axis_i=1, inverse_i=int(inverse), onesided_i=int(not inverse))


def rfft(x: Tensor, traceable: bool = True) -> Tensor:
    """(..., L) to (..., L // 2 + 1, 2)."""
    if not (traceable and torch.jit.is_tracing()):
        return torch.view_as_real(torch.fft.rfft(x))
    if (length := int(x.shape[-1])) > _LONGEST_PRODUCT:
        return _Transform.apply(x.reshape(-1, length, 1), False).reshape(*x.shape[:-1], length // 2 + 1, 2)
    waves = torch.from_numpy(np.fft.rfft(np.eye(length)).view(np.float64)).to(x.dtype)
    return (x @ waves).reshape(*x.shape[:-1], length // 2 + 1, 2)


def inverse_fft(spectrum: Tensor, traceable: bool = True) -> Tensor:
    """(..., L, 2) to (..., L, 2)."""
    if not (traceable and torch.jit.is_tracing()):
        return torch.view_as_real(torch.fft.ifft(torch.view_as_complex(spectrum.contiguous())))
    return _Transform.apply(spectrum.reshape(-1, int(spectrum.shape[-2]), 2), True).reshape(spectrum.shape)
