"""The network of a classifier or a regressor for events and irregular readings."""

import torch
from torch import Tensor, nn

from patchloom.errors import MAX_TOKENS, check_limit
from patchloom.nn.encoder import Encoder
from patchloom.nn.tokenizers.events import BinTokenizer, EventTokenizer
from patchloom.store.configs import EncoderConfig


class EventTransformer(nn.Module):
    """What a `BinTokenizer` or an `EventTokenizer` takes, to (B, outputs).

    >>> EventTransformer(BinTokenizer(channels=5, bins=12, width=64), outputs=3)(torch.zeros(2, 5, 12)).shape
    torch.Size([2, 3])
    """

    def __init__(
        self, tokenizer: BinTokenizer | EventTokenizer, outputs: int, width: int = 64, depth: int = 1, heads: int = 2
    ) -> None:
        super().__init__()
        self.tokenizer, self.encoder = tokenizer, Encoder(EncoderConfig(width, depth, heads, hidden=2 * width))
        self.head = nn.Linear(2 * width, outputs)

    def embed(self, x: Tensor) -> Tensor:
        """The mean token, and a mean that leans to the latest: how a case ends often matters most."""
        tokens = self.tokenizer(x)
        check_limit("tokens in one attention span", tokens.values.shape[1], MAX_TOKENS, "use a longer patch")
        tokens = self.encoder(tokens)
        time = torch.linspace(0, 1, tokens.values.shape[1], device=x.device) if tokens.time is None else tokens.time
        weight = ((4 * time).exp() * (1 if tokens.mask is None else tokens.mask)).unsqueeze(-1)
        return torch.cat([tokens.mean(), (tokens.values * weight).sum(1) / weight.sum(-2).clamp(min=1)], -1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.embed(x))
