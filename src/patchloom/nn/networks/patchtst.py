"""PatchTST, the forecaster's transformer."""

from functools import partial

from torch import Tensor, nn

from patchloom.errors import MAX_TOKENS, InputError, check_limit
from patchloom.nn.encoder import Encoder
from patchloom.nn.norms import RevIN
from patchloom.nn.positions import SensorPositions, TimePositions
from patchloom.nn.tokenizers.kinds import any_patches, fixed_patches
from patchloom.store.configs import EncoderConfig, TokenizerChoice


class PatchTST(nn.Module):
    """Forecasts (B, C, context) to (B, C, horizon), in the input's units and dtype. NaN marks a missing sample.

    After Nie et al., "A Time Series is Worth 64 Words" (2023). The published model uses BatchNorm and pads on the
    right; this one uses the shared LayerNorm encoder, pads on the left, and tells each token its channel.

    >>> import torch
    >>> PatchTST(channels=6, context=1000, horizon=24, patch=50, stride=50)(torch.randn(2, 6, 1000)).shape
    torch.Size([2, 6, 24])
    """

    def __init__(
        self,
        channels: int,
        context: int,
        horizon: int,
        patch: int = 16,
        stride: int | None = None,
        *,
        width: int = 32,
        depth: int = 2,
        heads: int = 2,
        tokenizer: TokenizerChoice = "linear",
        mix_channels: bool = False,
    ) -> None:
        super().__init__()
        if min(channels, context, horizon) < 1:
            raise InputError(f"channels, context and horizon must be positive, got {channels}, {context}, {horizon}")
        self.channels, self.context, self.mix_channels = channels, context, mix_channels
        self.revin = RevIN()
        fixed = partial(fixed_patches, patch=patch, width=width, stride=stride)
        self.tokenizer = any_patches(tokenizer, fixed, "linear", patch, width, stride, fused=False)
        count = self.tokenizer.count(context)
        span = count * (channels if mix_channels else 1)
        check_limit("tokens in one attention span", span, MAX_TOKENS, "use a longer patch or a shorter context")
        self.time_positions = TimePositions(count, width)
        self.sensor_positions = SensorPositions(channels, width)
        self.encoder = Encoder(EncoderConfig(width, depth, heads, hidden=2 * width))
        self.head = nn.Linear(count * width, horizon)

    def forward(self, x: Tensor, source: Tensor | None = None) -> Tensor:
        """`source`, (B, C), says which of the model's channels each row is: a batch can then hold only some."""
        expected = (self.channels if source is None else source.shape[-1], self.context)
        if tuple(x.shape[1:]) != expected:
            raise InputError(f"expected shape (B, {expected[0]}, {expected[1]}), got {tuple(x.shape)}")
        standard, statistics = self.revin(x)
        return self.revin.restore(self.forecast_standard(standard, source), statistics)

    def forecast_standard(self, standard: Tensor, source: Tensor | None = None) -> Tensor:
        """The forecast of windows that are already standardised."""
        tokens = self.tokenizer(standard.to(self.head.weight.dtype))
        if source is not None:
            tokens = tokens._replace(source=source.unsqueeze(-1))
        tokens = self.encoder.over_channels(self.sensor_positions(self.time_positions(tokens)), self.mix_channels)
        values = tokens.values if tokens.mask is None else tokens.values * tokens.mask.unsqueeze(-1)
        return self.head(values.flatten(-2))
