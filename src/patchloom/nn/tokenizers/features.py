"""Tokens for classifying: a patch's shape, with the level and amplitude that normalisation would hide."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from patchloom.nn.cache import Cache
from patchloom.nn.fourier import rfft
from patchloom.nn.norms import LIMIT, RevIN, RunningNorm, masked_mean
from patchloom.nn.tokenizers.kinds import any_patches, fixed_patches
from patchloom.nn.tokenizers.signal import Patches, cut, cut_causal
from patchloom.nn.tokens import Tokens
from patchloom.store.configs import TokenizerChoice


class FeatureTokenizer(nn.Module):
    """(B, C, L), scaled by the training data's statistics, to (B, C, N, D); (B, 1, N, D) with `channels` fused.

    A linear or convolutional tokenizer reads the signal twice: as given, and standardised per window. To that is added
    a projection of each patch's samples, mean, log standard deviation, log spectrum and share of missing samples.
    With a `memory` it is causal, and each patch is standardised by that many before it.
    """

    def __init__(
        self,
        kind: TokenizerChoice,
        patch: int,
        width: int,
        stride: int | None = None,
        channels: int | None = None,
        memory: int | None = None,
    ) -> None:
        super().__init__()
        self.fused = channels is not None
        self.norm = RevIN() if memory is None else RunningNorm(memory, floor=0.05)
        self.shape = fixed_patches(kind, patch, width, stride, 2 * (channels or 1))
        self.summary = nn.Linear((channels or 1) * patch_features(patch), width, bias=False)
        self.absence = nn.Parameter(torch.zeros(channels or 1, width))

    def _both(self, x: Tensor, cache: Cache | None) -> Patches:
        """The channels as given, then standardised: (B, 2C, N, P)."""
        patch, stride, dtype = self.shape.patch, self.shape.stride, self.absence.dtype
        if isinstance(self.norm, RevIN):
            return cut(torch.cat([x, self.norm(x)[0]], 1).clamp(-LIMIT, LIMIT).to(dtype), patch, stride, "left")
        values, mask, time = cut_causal(x.clamp(-LIMIT, LIMIT), patch, stride, cache)
        both = torch.cat([values, self.norm(values, mask, cache)[0]], 1).to(dtype)
        return Patches(both, None if mask is None else mask.repeat(1, 2, 1, 1), time)

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tokens:
        channels = int(x.shape[1])
        values, mask, time = self._both(x, cache)

        def by_token(patches: Tensor) -> Tensor:
            """(B, 2C, N, P) -> (B, spans, N, 2, inputs, P), where spans · inputs = C."""
            spans = 1 if self.fused else channels
            return patches.unflatten(1, (2, spans, channels // spans)).permute(0, 2, 4, 1, 3, 5)

        values = by_token(values).contiguous()
        level, standard = values.unbind(3)
        mask = None if mask is None else by_token(mask)[:, :, :, 0]
        summary = describe_patches(level, standard, mask).flatten(-2)
        tokens = self.shape.project(values.flatten(3, 4)) + self.summary(summary)
        source = None if self.fused else torch.arange(channels, device=x.device).unsqueeze(-1)
        if mask is None:
            return Tokens(tokens, time, source)
        return Tokens(tokens + (1 - mask.to(tokens.dtype).mean(-1)) @ self.absence, time, source, mask.any(-1).any(-1))


def patch_features(patch: int) -> int:
    """How many numbers `describe_patches` gives for one patch."""
    return patch + 2 + patch // 2


def describe_patches(level: Tensor, standard: Tensor, mask: Tensor | None) -> Tensor:
    """The samples, mean, log std and log spectrum of (..., P) patches, which come as given and standardised."""
    patch, mean = int(level.shape[-1]), masked_mean(level, mask)
    deviation = level - mean if mask is None else (level - mean) * mask
    log_std = (masked_mean(deviation.square(), mask) + 1e-6).log() / 4
    taper = torch.hann_window(patch + 2, dtype=level.dtype, device=level.device)[1:-1]
    spectrum = rfft(deviation * taper)[..., 1:, :].square()
    log_power = ((spectrum[..., 0] + spectrum[..., 1]) / patch + 1e-4).log() / 4 + 1
    return torch.cat([standard / 2, mean, log_std, log_power], -1)


def feature_tokenizer(
    kind: TokenizerChoice, patch: int, width: int, stride: int | None, channels: int | None, memory: int | None
) -> nn.Module:
    """A `FeatureTokenizer`, inside adaptive boundaries if `kind` asks for them."""
    build = partial(FeatureTokenizer, patch=patch, width=width, stride=stride, channels=channels, memory=memory)
    return build(kind) if memory else any_patches(kind, build, "conv", patch, width, stride, channels is not None)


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
