"""The network of the anomaly detector."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from patchloom.errors import check_limit
from patchloom.nn.cache import Cache, with_past
from patchloom.nn.encoder import Encoder
from patchloom.nn.fourier import rfft
from patchloom.nn.norms import Moments, RunningNorm
from patchloom.nn.positions import SensorPositions
from patchloom.nn.tokenizers.kinds import fixed_patches
from patchloom.nn.tokenizers.signal import cut_causal
from patchloom.nn.tokens import Tokens
from patchloom.store.configs import EncoderConfig, TokenizerChoice

_MOST_BANDS = 12


class Surprise(NamedTuple):
    """For each patch of each channel, (B, C, N, ...)."""

    error: Tensor  # actual minus predicted: P standardised samples (0 where missing), then log band powers
    moments: Moments  # what normalisation took away


class NextPatchTransformer(nn.Module):
    """Predicts each patch's samples and spectrum from the patches before it.

    The input is (B, C, L), with each channel's short-term standard deviation near 1. The spectrum is predicted too,
    because a noisy machine's samples are unpredictable while the spectrum of its noise is not.

    >>> NextPatchTransformer(channels=2, patch=16)(torch.randn(4, 2, 160)).error.shape
    torch.Size([4, 2, 10, 24])
    """

    bands: Tensor
    taper: Tensor

    def __init__(
        self,
        channels: int,
        patch: int,
        stride: int | None = None,
        *,
        band: int = 32,
        width: int = 32,
        depth: int = 2,
        heads: int = 2,
        tokenizer: TokenizerChoice = "linear",
        mix_channels: bool = False,
    ) -> None:
        super().__init__()
        check_limit("samples in a patch", patch, 2**20, "use a shorter patch")
        self.fused = channels if mix_channels else 1
        self.norm = RunningNorm()
        self.register_buffer("taper", torch.hann_window(patch + 2, device="cpu")[1:-1].clone())
        self.register_buffer("bands", _band_weights(patch))
        self.shape = fixed_patches(tokenizer, patch, width, stride, self.fused)
        self.summary = nn.Linear(self.fused * (self.bands.shape[1] + 1), width, bias=False)
        self.sensor_positions = nn.Identity() if mix_channels else SensorPositions(channels, width)
        self.encoder = Encoder(EncoderConfig(width, depth, heads, hidden=2 * width, rotary=True, band=band))
        self.head = nn.Linear(width, self.fused * (patch + self.bands.shape[1]))
        nn.init.zeros_(self.head.weight)

    def forward(self, x: Tensor, cache: Cache | None = None, source: Tensor | None = None) -> Surprise:
        """`source`, (B, C, 1), says which channels these are, when they are not all of them in order."""
        values, mask, time = cut_causal(x, self.shape.patch, self.shape.stride, cache)
        standard, moments = self.norm(values, mask, cache)
        standard = standard.to(self.taper.dtype)
        spectrum = rfft(standard * self.taper).flatten(-2)
        log_power = (spectrum.square() @ self.bands).add_(1e-3).log_().mul_(0.5)
        summary = torch.cat([log_power, moments.share.to(log_power.dtype)], -1)

        if self.fused > 1:  # (B, C, N, ·) -> (B, 1, N, D)
            tokens = self.shape.project(standard.transpose(1, 2)) + self.summary(summary.transpose(1, 2).flatten(2))
            tokens, source = tokens[:, None], None
            filled = None if mask is None else mask.any(-1).any(1, keepdim=True)
        else:
            tokens = self.shape.project(standard.unsqueeze(-2)) + self.summary(summary)
            filled = None if mask is None else mask.any(-1)
            if source is None:
                source = torch.arange(x.shape[1], device=x.device).unsqueeze(-1)
        encoded = self.encoder.over_channels(self.sensor_positions(Tokens(tokens, time, source, filled)), False, cache)
        coming = self.head(encoded.values)
        if self.fused > 1:
            coming = coming[:, 0].unflatten(-1, (self.fused, -1)).transpose(1, 2)

        error = torch.cat([standard, log_power], -1) - with_past(cache, "prediction", coming, 1, 0.0)[..., :-1, :]
        if mask is not None:  # a patch with holes has no spectrum to speak of
            error = error * torch.cat([mask, mask.all(-1, keepdim=True).expand_as(log_power)], -1)
        return Surprise(error, moments)


def _band_weights(patch: int) -> Tensor:
    """From a spectrum's squared real and imaginary parts to the mean power in each band. Low bands are narrower."""
    bins = patch // 2
    edges = sorted({1 + round(bins * (index / _MOST_BANDS) ** 1.5) for index in range(_MOST_BANDS + 1)})
    weights = torch.zeros(bins + 1, 2, len(edges) - 1, device="cpu")
    for band, low in enumerate(edges[:-1]):
        weights[low : edges[band + 1], :, band] = 8 / (3 * patch * (edges[band + 1] - low))  # white noise gives 1
    return weights.flatten(0, 1)
