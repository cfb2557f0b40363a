"""Multi-head self-attention, over all tokens or over a band of the past."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchloom.nn.cache import Cache
from patchloom.nn.positions import rotate
from patchloom.nn.step_cache import StepCache


class View(NamedTuple):
    """What each token may attend to."""

    visible: Tensor | None = None  # (B, 1, 1, keys): the tokens that hold data
    turns: tuple[Tensor, Tensor] | None = None  # rotary cosines and sines
    band: int | None = None  # causal: a token sees itself and the `band - 1` before it
    cache: Cache | None = None  # holds the keys and values before these tokens
    layer: int = 0  # its place in the cache
    attend: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # takes the place of the attention product


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, bias: bool = True) -> None:
        super().__init__()
        self.heads = heads
        self.head_width = width // heads
        self.qkv = nn.Linear(width, 3 * width, bias)
        self.out = nn.Linear(width, width, bias)

    def forward(self, x: Tensor, view: View | None = None, keep: int | None = None) -> Tensor:
        """(B, N, D) -> (B, keep or N, D)."""
        batch, count, _ = x.shape
        visible, turns, band, cache, layer, attend = view or View()
        if turns is None:
            query, key, value = (
                part.reshape(batch, count, self.heads, self.head_width).transpose(1, 2)  # (B, heads, N, head_width)
                for part in self.qkv(x).chunk(3, -1)
            )
        else:  # queries and keys rotate together, since a live step's cost is its number of operations
            parts = self.qkv(x).view(batch, count, 3, self.heads, self.head_width).permute(2, 0, 3, 1, 4)
            (query, key), value = rotate(parts[:2], turns).unbind(), parts[2]
        if isinstance(cache, StepCache):
            mixed = cache.attend(layer, query, key, value)
        elif band is not None:
            if cache is not None:
                key = cache.extend(f"keys.{layer}", key, band - 1)
                value = cache.extend(f"values.{layer}", value, band - 1)
            mixed = _banded(query, key, value, visible, band)
        else:
            query = query if keep is None else query[:, :, :keep]
            attend = attend or partial(functional.scaled_dot_product_attention, attn_mask=visible)
            mixed = attend(query, key, value)
        return self.out(mixed.transpose(1, 2).flatten(2))


def _banded(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, band: int) -> Tensor:
    """The queries belong to the last keys. They go in blocks, so time and memory grow with N · band, not N²."""
    count, keys = query.shape[-2], key.shape[-2]
    if visible is None and keys <= band and count in (1, keys):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=count > 1)
    past, size, blocks = keys - count, min(max(64, band), 256), []
    for first in range(past, keys, size):
        low, high = max(0, first - band + 1), min(keys, first + size)
        age = torch.arange(first, high, device=key.device)[:, None] - torch.arange(low, high, device=key.device)
        allowed = (age >= 0) & (age < band)
        if visible is not None:  # an empty token sees itself: a softmax over nothing is undefined
            allowed = allowed & visible[..., low:high] | (age == 0)
        parts = query[:, :, first - past : high - past], key[:, :, low:high], value[:, :, low:high]
        blocks.append(functional.scaled_dot_product_attention(*parts, attn_mask=allowed))
    return torch.cat(blocks, -2)
