"""The network of the classifier and the regressor."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from patchloom.errors import MAX_TOKENS, check_limit
from patchloom.nn.cache import Cache, with_past
from patchloom.nn.encoder import Encoder
from patchloom.nn.positions import SensorPositions, TimePositions
from patchloom.nn.tokenizers.features import MultiRateTokenizer, feature_tokenizer
from patchloom.nn.tokens import Tokens
from patchloom.patches import patch_grid
from patchloom.store.configs import EncoderConfig, TokenizerChoice


class WindowTransformer(nn.Module):
    """Windows (B, C, window), each channel scaled to about unit variance over the data set, to (B, outputs).

    With `mix_channels` a token reads all channels of its patch; without, they meet only in the head.
    With a `band` of tokens the model is causal: it takes any length, and answers for the window at its end.
    With `thinning`, as for a `MultiRateTokenizer`, each rate has tokens of its own, which share their places in time.

    >>> WindowTransformer(channels=6, window=128, outputs=4, patch=16)(torch.randn(2, 6, 128)).shape
    torch.Size([2, 4])
    """

    def __init__(
        self,
        channels: int,
        window: int,
        outputs: int,
        patch: int = 16,
        stride: int | None = None,
        *,
        width: int = 64,
        depth: int = 2,
        heads: int = 2,
        tokenizer: TokenizerChoice = "conv",
        mix_channels: bool = True,
        band: int | None = None,
        thinning: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.causal = band is not None
        config = EncoderConfig(width, depth, heads, hidden=2 * width, rotary=self.causal, band=band)
        self.tokenizer: nn.Module
        if len(set(thinning)) > 1:
            self.tokenizer = MultiRateTokenizer(tokenizer, thinning, patch, width, stride, band)
            spans = len(set(thinning))
        else:
            spans, fused = (1, channels) if mix_channels else (channels, None)
            self.tokenizer = feature_tokenizer(tokenizer, patch, width, stride, fused, band)
        self.stride, self.mix = stride or patch, mix_channels and spans > 1 and not self.causal
        self.count = patch_grid(window, patch, self.stride, "left")[0]
        check_limit("tokens in one attention span", self.count, MAX_TOKENS, "use a longer patch or a shorter window")
        self.time_positions = nn.Identity() if self.causal else TimePositions(self.count, width)
        for table in self.time_positions.parameters():
            nn.init.uniform_(table, -0.85, 0.85)  # order must stand out from the start of a short fit
        self.sensor_positions = nn.Identity() if mix_channels and spans == 1 else SensorPositions(spans, width)
        self.encoder = Encoder(config)
        self.head = nn.Linear(spans * width, outputs)

    def _encode(self, x: Tensor, cache: Cache | None = None) -> Tokens:
        tokens = self.sensor_positions(self.time_positions(self.tokenizer(x, cache)))
        return self.encoder.over_channels(tokens, self.mix, cache)

    def embed(self, x: Tensor) -> Tensor:
        if not self.causal:
            return self._encode(x).mean().flatten(1)
        values, _, _, mask = self._encode(x[..., x.shape[-1] % self.stride :])
        last = slice(-self.count, None)
        return Tokens(values[..., last, :], mask=None if mask is None else mask[..., last]).mean().flatten(1)

    def per_patch(self, x: Tensor) -> Tensor:
        """The head's answer at each patch, (B, N, outputs). An empty patch gets one too, from the others.

        Most of what the head reads is the window's embedding, so that is what training on these answers improves.
        """
        tokens = self.sensor_positions(self.time_positions(self.tokenizer(x)))
        encoded = self.encoder.over_channels(tokens._replace(mask=None), self.mix)
        pooled = encoded._replace(mask=tokens.mask).mean().unsqueeze(-2)
        return self.head((encoded.values / 2 + pooled).transpose(1, 2).flatten(2))

    def embed_steps(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        """For each token of a causal model, the embedding of the window that ends with it, (B, N, features)."""
        values, _, _, mask = self._encode(x, cache)
        weight = torch.ones_like(values[..., :1]) if mask is None else mask.unsqueeze(-1).to(values.dtype)
        recent = with_past(cache, "embeddings", torch.cat([values * weight, weight], -1), self.count - 1, 0.0)
        total = recent.unfold(-2, self.count, 1).sum(-1)
        return (total[..., :-1] / total[..., -1:].clamp(min=1)).transpose(1, 2).flatten(2)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.embed(x))
