"""Where a token is: in time, among the sensors, or on an image's grid."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchloom.errors import InputError
from patchloom.nn.tokens import Tokens


def small_random(*shape: int) -> nn.Parameter:
    return nn.Parameter(nn.init.uniform_(torch.empty(shape), -0.035, 0.035))  # a spread of 0.02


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


def rotary_turns(time: Tensor, head_width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Cosines and sines, (B, 1, N, head_width / 2), for times (B, N) or (N,).

    Angles are reduced in float64, since float32 loses them within an hour of a fast stream.
    """
    pairs = torch.arange(head_width // 2, dtype=torch.float64, device=time.device)
    angles = (time.double().unsqueeze(-1) * 1e6 ** (-2 * pairs / head_width)).remainder(2 * math.pi).unsqueeze(-3)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotate(heads: Tensor, turns: tuple[Tensor, Tensor]) -> Tensor:
    (first, second), (cos, sin) = heads.chunk(2, -1), turns
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def resize_grid(positions: Tensor, stored: tuple[int, int], wanted: tuple[int, int], antialias: bool) -> Tensor:
    """Interpolate (1, 1 + rows·columns, D) positions to another grid. The class token's stays as it is."""
    if stored == wanted:
        return positions
    grid = positions[:, 1:].unflatten(1, stored).permute(0, 3, 1, 2).float()
    grid = functional.interpolate(grid, size=wanted, mode="bicubic", antialias=antialias)
    return torch.cat([positions[:, :1], grid.flatten(2).transpose(1, 2).to(positions.dtype)], 1)
