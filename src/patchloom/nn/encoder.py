"""The one transformer encoder, shared by every model."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchloom.errors import MAX_TOKENS, InputError, check_limit
from patchloom.nn.attention import Attention, View
from patchloom.nn.cache import Cache
from patchloom.nn.merging import Merger
from patchloom.nn.positions import rotary_turns
from patchloom.nn.step_cache import StepCache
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

    def __init__(
        self,
        config: EncoderConfig,
        norm: Callable[[int, float], nn.Module] = nn.LayerNorm,
        activation: Callable[[Tensor], Tensor] = functional.gelu,
        bias: bool = True,
    ) -> None:
        super().__init__()
        width, hidden, self.activation = config.width, config.hidden or 4 * config.width, activation
        self.attention_norm = norm(width, config.norm_eps)
        self.attention = Attention(width, config.heads, bias)
        self.attention_scale = LayerScale(width) if config.layer_scale else nn.Identity()
        self.mlp_norm = norm(width, config.norm_eps)
        self.expand = nn.Linear(width, hidden, bias)
        self.contract = nn.Linear(hidden, width, bias)
        self.mlp_scale = LayerScale(width) if config.layer_scale else nn.Identity()

    def forward(
        self, x: Tensor, view: View | None = None, keep: int | None = None, merger: Merger | None = None
    ) -> Tensor:
        x = self.attend(x, view, keep)
        return self.feed_forward(x if merger is None else merger.merge(x, self.mlp_norm))

    def attend(self, x: Tensor, view: View | None = None, keep: int | None = None) -> Tensor:
        attended = self.attention_scale(self.attention(self.attention_norm(x), view, keep))
        return (x if keep is None else x[:, :keep]) + attended

    def feed_forward(self, x: Tensor) -> Tensor:
        return x + self.mlp_scale(self.contract(self.activation(self.expand(self.mlp_norm(x)))))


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

    def forward(
        self,
        tokens: Tokens,
        cache: Cache | None = None,
        *,
        keep: int | None = None,
        maps: list[Tensor] | None = None,
        states: list[Tensor] | None = None,
    ) -> Tokens:
        """With a `cache`, a banded encoder goes on from the tokens of earlier calls.

        With `keep`, only the first tokens are returned, and the last block skips the work for the others.
        `maps` is given each block's attention, (B, heads, N, N); no token is merged then.
        `states` is given each block's output, before the final LayerNorm.
        """
        x, band, turns = tokens.values, self.config.band, None
        if (cache if band is None else keep) is not None:
            raise InputError("cache is for an encoder with a band, and keep for one without")
        if tokens.mask is not None:
            x = x.masked_fill(~tokens.mask.unsqueeze(-1), 0)
        if self.config.rotary:
            if tokens.time is None:
                raise InputError("a rotary encoder needs tokens with a time")
            turns = rotary_turns(tokens.time, self.config.width // self.config.heads, x.dtype)
        visible = self._visible(tokens, cache)
        merger = Merger(self.config.merge, int(x.shape[1])) if self.config.merge and maps is None else None
        if merger is not None and (visible is not None or keep not in (None, 1)):
            raise InputError("a merging encoder takes no mask, and keeps the place of its first token only")
        if maps is not None and (visible is not None or band is not None):
            raise InputError("attention maps are for an encoder with no mask and no band")
        attend = partial(_recorded, maps) if maps is not None else None if merger is None else merger.attend
        for layer, block in enumerate(self.blocks, 1):
            view = View(visible, turns, band, cache, layer, attend)
            x = block(x, view, keep if layer == self.config.depth else None, merger)
            if states is not None:
                states.append(x)
        if cache is not None:
            cache.steps = cache.steps + x.shape[1]
        if keep is None:
            return tokens._replace(values=self.norm(x)) if merger is None else Tokens(self.norm(x))
        return Tokens(self.norm(x[:, :keep]), *(None if field is None else field[..., :keep] for field in tokens[1:]))

    def _visible(self, tokens: Tokens, cache: Cache | None) -> Tensor | None:
        mask, band, shape = tokens.mask, self.config.band, tokens.values.shape[:2]
        if band is None:
            check_limit("tokens in one attention span", shape[1], MAX_TOKENS, "use a longer patch or a shorter input")
            # A case with no data attends to its zeros: a softmax over nothing is undefined.
            mask = None if mask is None else mask | ~mask.any(-1, keepdim=True)
        elif isinstance(cache, StepCache):
            cache.look(tokens.values, mask, band)
            mask = None
        elif cache is not None and (mask is not None or "mask" in cache):
            mask = tokens.values.new_ones(shape, dtype=torch.bool) if mask is None else mask.expand(shape)
            keys = shape[1] + cache.length("keys.1")
            mask = cache.extend("mask", mask.unsqueeze(-1), band - 1, fill=True)[:, -keys:, 0]
            if mask.all():  # the last empty token has left the band: back to the fast path
                cache.forget("mask")
                mask = None
        return None if mask is None else mask[..., None, None, :]

    def over_channels(self, tokens: Tokens, mix: bool, cache: Cache | None = None) -> Tokens:
        """Encode (B, C, N, D) tokens: all channels in one span, or each alone with the same weights."""
        batch, channels, count, _ = shape = tokens.values.shape
        if mix:
            spans = tokens.reshape(batch, channels * count)
        elif tokens.mask is None and (tokens.time is None or tokens.time.ndim == 1):
            spans = Tokens(tokens.values.flatten(0, 1), tokens.time)
        else:
            spans = tokens.reshape(batch * channels, count)
        return tokens._replace(values=self(spans, cache).values.reshape(shape))


def _recorded(maps: list[Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    maps.append((query @ key.transpose(2, 3) * query.shape[-1] ** -0.5).softmax(-1))
    return maps[-1] @ value
