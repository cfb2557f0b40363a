"""The one transformer encoder, shared by every model."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchloom.errors import MAX_TOKENS, InputError, check_limit
from patchloom.nn.attention import Attention
from patchloom.nn.positions import rotary_turns
from patchloom.nn.tokens import Tokens
from patchloom.store.configs import EncoderConfig


class LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class Block(nn.Module):
    """Attention, then an MLP, each on a normalised copy and added back."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width, hidden = config.width, config.hidden or 4 * config.width
        self.attention_norm = nn.LayerNorm(width, config.norm_eps)
        self.attention = Attention(width, config.heads)
        self.attention_scale = LayerScale(width) if config.layer_scale else nn.Identity()
        self.mlp_norm = nn.LayerNorm(width, config.norm_eps)
        self.expand = nn.Linear(width, hidden)
        self.contract = nn.Linear(hidden, width)
        self.mlp_scale = LayerScale(width) if config.layer_scale else nn.Identity()

    def forward(
        self,
        x: Tensor,
        visible: Tensor | None = None,
        turns: tuple[Tensor, Tensor] | None = None,
        keep: int | None = None,
    ) -> Tensor:
        attended = self.attention_scale(self.attention(self.attention_norm(x), visible, turns, keep))
        x = (x if keep is None else x[:, :keep]) + attended
        return x + self.mlp_scale(self.contract(functional.gelu(self.expand(self.mlp_norm(x)))))


class Encoder(nn.Module):
    """Reads (B, N, D) tokens and returns them in context, after a final LayerNorm.

    >>> Encoder(EncoderConfig(width=16, depth=2, heads=2))(Tokens(torch.zeros(4, 10, 16))).values.shape
    torch.Size([4, 10, 16])
    """

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.norm = nn.LayerNorm(config.width, config.norm_eps)

    def forward(self, tokens: Tokens, keep: int | None = None) -> Tokens:
        """With `keep`, only the first tokens are returned, and the last block skips the work for the others."""
        x, visible, turns = tokens.values, None, None
        check_limit("tokens in one attention span", x.shape[1], MAX_TOKENS, "use a longer patch or a shorter input")
        if tokens.mask is not None:
            x = x.masked_fill(~tokens.mask.unsqueeze(-1), 0)
            # A case with no data attends to its zeros: a softmax over nothing is undefined.
            visible = (tokens.mask | ~tokens.mask.any(-1, keepdim=True))[..., None, None, :]
        if self.config.rotary:
            if tokens.time is None:
                raise InputError("a rotary encoder needs tokens with a time")
            turns = rotary_turns(tokens.time, self.config.width // self.config.heads, x.dtype)
        for depth, block in enumerate(self.blocks, 1):
            x = block(x, visible, turns, keep if depth == len(self.blocks) else None)
        if keep is None:
            return tokens._replace(values=self.norm(x))
        return Tokens(self.norm(x[:, :keep]), *(None if field is None else field[..., :keep] for field in tokens[1:]))

    def over_channels(self, tokens: Tokens, mix: bool) -> Tokens:
        """Encode (B, C, N, D) tokens: all channels in one span, or each alone with the same weights."""
        batch, channels, count, _ = tokens.values.shape
        spans = (batch, channels * count) if mix else (batch * channels, count)
        return tokens._replace(values=self(tokens.reshape(*spans)).values.reshape(tokens.values.shape))
