"""The network of the classifier and the regressor."""

from torch import Tensor, nn

from patchloom.errors import MAX_TOKENS, check_choice, check_limit
from patchloom.nn.encoder import Encoder
from patchloom.nn.positions import SensorPositions, TimePositions
from patchloom.nn.tokenizers.features import FeatureTokenizer
from patchloom.nn.tokenizers.signal import TOKENIZERS
from patchloom.store.configs import EncoderConfig


class WindowTransformer(nn.Module):
    """Windows (B, C, window), each channel scaled to about unit spread over the data set, to (B, outputs).

    With `mix_channels` a token reads all channels of its patch; without, they meet only in the head.

    >>> import torch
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
        tokenizer: str = "conv",
        mix_channels: bool = True,
    ) -> None:
        super().__init__()
        check_choice("tokenizer", tokenizer, TOKENIZERS)
        self.tokenizer = FeatureTokenizer(tokenizer, patch, width, stride, channels if mix_channels else None)
        count = self.tokenizer.shape.count(window)
        check_limit("tokens in one attention span", count, MAX_TOKENS, "use a longer patch or a shorter window")
        self.time_positions = TimePositions(count, width)
        nn.init.uniform_(self.time_positions.table, -0.85, 0.85)  # order must stand out from the start of a short fit
        self.sensor_positions = nn.Identity() if mix_channels else SensorPositions(channels, width)
        self.encoder = Encoder(EncoderConfig(width, depth, heads, hidden=2 * width))
        self.head = nn.Linear(width if mix_channels else channels * width, outputs)

    def embed(self, x: Tensor) -> Tensor:
        tokens = self.sensor_positions(self.time_positions(self.tokenizer(x)))
        return self.encoder.over_channels(tokens, mix=False).mean().flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.embed(x))
