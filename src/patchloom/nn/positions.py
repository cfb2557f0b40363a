"""Where a token is: in time, among the sensors, or on an image's grid."""

import math
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchloom.errors import InputError
from patchloom.nn.tokens import Tokens


def small_random(*shape: int) -> nn.Parameter:
    return nn.Parameter(nn.init.uniform_(torch.empty(shape), -0.035, 0.035))  # a standard deviation of 0.02


class TimePositions(nn.Module):
    """A learned vector for each patch, counted back from the newest, so shorter inputs stay aligned."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.table = small_random(count, width)

    def forward(self, tokens: Tokens) -> Tokens:
        count = tokens.values.shape[-2]
        if count > len(self.table):
            raise InputError(f"got {count} patches, but there are positions for {len(self.table)}")
        return tokens._replace(values=tokens.values + self.table[-count:])


class SensorPositions(nn.Module):
    """A learned vector for each channel, chosen by `Tokens.source`."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.table = small_random(channels, width)

    def forward(self, tokens: Tokens) -> Tokens:
        if tokens.source is None:
            raise InputError("sensor positions need tokens with a source")
        return tokens._replace(values=tokens.values + functional.embedding(tokens.source, self.table))


def _frequencies(head_width: int, device: torch.device, base: float) -> Tensor:
    """Radians a sample. The first half are negated, which gives the sines the signs that a rotation needs."""
    with torch.inference_mode(False):
        pairs = base ** (-2 * torch.arange(head_width // 2, dtype=torch.float64, device=device) / head_width)
        return torch.cat([-pairs, pairs])


_kept_frequencies = cache(_frequencies)


def rotary_turns(time: Tensor, head_width: int, dtype: torch.dtype, base: float = 1e6) -> tuple[Tensor, Tensor]:
    """Cosines and sines, (B, 1, N, head_width), for times (B, N) or (N,).

    Angles are float64, since float32 loses them within an hour of a fast stream.
    """
    # While a graph is traced, tensors are stand-ins that must not be kept.
    frequencies = _frequencies if torch.compiler.is_compiling() else _kept_frequencies
    angles = time[..., None, :, None] * frequencies(head_width, time.device, base)
    if torch.compiler.is_exporting() or torch.onnx.is_in_onnx_export():  # most ONNX runtimes have no cosine in float64
        angles = (angles - (angles / math.tau).round() * math.tau).to(dtype)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotate(heads: Tensor, turns: tuple[Tensor, Tensor]) -> Tensor:
    cos, sin = turns
    first, second = heads.chunk(2, -1)  # OpenVINO runs a roll slowly
    return (heads * cos).addcmul(torch.cat([second, first], -1), sin)


def resize_grid(positions: Tensor, stored: tuple[int, int], wanted: tuple[int, int], antialias: bool) -> Tensor:
    """Interpolate (1, 1 + rows·columns, D) positions to another grid. The class token's stays as it is."""
    if stored == wanted:
        return positions
    grid = positions[:, 1:].unflatten(1, stored).permute(0, 3, 1, 2).float()
    grid = functional.interpolate(grid, size=wanted, mode="bicubic", antialias=antialias)
    return torch.cat([positions[:, :1], grid.flatten(2).transpose(1, 2).to(positions.dtype)], 1)
