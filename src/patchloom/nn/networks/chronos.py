"""Chronos-2, a pretrained patch transformer that forecasts quantiles."""

import re
from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from patchloom.errors import InputError
from patchloom.nn.attention import Attention, View
from patchloom.nn.encoder import Block
from patchloom.nn.int8 import DynamicInt8Linear
from patchloom.nn.positions import rotary_turns, small_random
from patchloom.nn.weights import build_with
from patchloom.store.chronos import Chronos2Config

_OUR_NAMES = {
    r"encoder\.block": "blocks",
    r"layer\.0\.self_attention": "attention",
    r"layer\.0\.layer_norm": "attention_norm",
    r"layer\.1\.self_attention": "group_attention",
    r"layer\.1\.layer_norm": "group_norm",
    r"layer\.2\.layer_norm": "mlp_norm",
    r"layer\.2\.mlp\.wi|hidden_layer": "expand",
    r"layer\.2\.mlp\.wo|output_layer": "contract",
    r"\bo\b": "out",
    "residual_layer": "skip",
    "input_patch_embedding": "tokenizer",
    "output_patch_embedding": "head",
    r"encoder\.final_layer_norm": "norm",
}


class _Perceptron(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.expand, self.contract = nn.Linear(inputs, hidden), nn.Linear(hidden, outputs)
        self.skip = nn.Linear(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.contract(self.expand(x).relu()) + self.skip(x)


class _GroupBlock(Block):
    """Between the attention over time and the MLP, the series of a group attend to each other at every instant."""

    def __init__(self, config: Chronos2Config) -> None:
        super().__init__(config.encoder, nn.RMSNorm, functional.relu, bias=False)
        self.group_norm = nn.RMSNorm(config.width, config.norm_eps)
        self.group_attention: nn.Module = Attention(config.width, config.heads, bias=False)

    def attend_in_group(self, x: Tensor, visible: Tensor) -> Tensor:
        """`x` is (B · G, N, D), and `visible` (B, G, N)."""
        if not isinstance(self.group_attention, Attention):
            return x + self.group_attention(self.group_norm(x))
        (batch, group, count), width = visible.shape, x.shape[-1]
        instants = self.group_norm(x).reshape(batch, group, count, width).transpose(1, 2).reshape(-1, group, width)
        visible = visible | ~visible.any(1, keepdim=True)  # a softmax over nothing is undefined
        mixed = self.group_attention(instants, View(visible.transpose(1, 2).reshape(-1, 1, 1, group)))
        return x + mixed.reshape(batch, count, group, width).transpose(1, 2).reshape(-1, count, width)


class Chronos2(nn.Module):
    """Forecasts (B, G, context) to (B, G, horizon, levels), in the input's units. NaN marks a missing sample.

    The G series of a case inform each other. After Ansari et al., "Chronos-2: From Univariate to Universal
    Forecasting" (2025). `patchloom.load("amazon/chronos-2").module` is the published model.

    >>> model = Chronos2(Chronos2Config(width=16, depth=1, heads=2, hidden=32))
    >>> model(torch.randn(4, 3, 100), horizon=24).shape
    torch.Size([4, 3, 24, 21])
    """

    def __init__(self, config: Chronos2Config) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = _Perceptron(3 * config.patch, config.hidden, config.width)
        self.separator = small_random(config.width)
        self.blocks = nn.ModuleList(_GroupBlock(config) for _ in range(config.depth))
        self.norm = nn.RMSNorm(config.width, config.norm_eps)
        self.head = _Perceptron(config.width, config.hidden, len(config.levels) * config.patch)
        places = torch.arange((config.context + config.horizon) // config.patch + 3, device="cpu")
        # A table, since a graph in 16 bits could not compute the angles.
        turns = rotary_turns(places, config.width // config.heads, torch.float32, config.rotary_base)
        self.register_buffer("turns", torch.cat(turns), persistent=False)

    @classmethod
    def published(cls, config: Chronos2Config, stored: Mapping[str, Tensor], source: object) -> Self:
        """From the tensors of a checkpoint, under the names that chronos-forecasting gives them."""
        tensors = {}
        for name, tensor in stored.items():
            for theirs, ours in _OUR_NAMES.items():
                name = re.sub(theirs, ours, name)
            tensors[name] = tensor.float()
        tensors["separator"] = tensors.pop("shared.weight")[1]
        for name in [name for name in tensors if ".q." in name]:
            query, key, value = (tensors.pop(name.replace(".q.", part)) for part in (".q.", ".k.", ".v."))
            # It was trained with no division by the root of a head's width.
            tensors[name.replace(".q.", ".qkv.")] = torch.cat(
                [query * (config.width / config.heads) ** 0.5, key, value]
            )
        return build_with(lambda: cls(config), tensors, source)

    def forward(self, context: Tensor, horizon: int, future: Tensor | None = None) -> Tensor:
        """`future`, (B, G, horizon), holds what is known ahead, and NaN elsewhere."""
        if context.ndim != 3 or not 0 < horizon <= self.config.horizon:
            wanted = f"(B, G, context) and a horizon of up to {self.config.horizon:,}"
            raise InputError(f"expected {wanted}, got {tuple(context.shape)} and {horizon:,}")
        ahead = np.full((*context.shape[:2], horizon), np.nan) if future is None else future.numpy(force=True)
        arrays = self.config.patches(context.numpy(force=True), ahead)
        past, coming, mean, std = (torch.from_numpy(array).to(context.device) for array in arrays)
        scaled = self.forecast_patches(past, coming)[:, :, :horizon]
        return (scaled.sinh() * std.unsqueeze(-1) + mean.unsqueeze(-1)).to(context.dtype)

    def forecast_patches(self, past: Tensor, coming: Tensor) -> Tensor:
        """From the (B, G, N, features) patches of `Chronos2Config.patches` to quantiles on their scale."""
        (batch, group, seen, _), ahead = past.shape, coming.shape[2]
        # The coming patches go first, since the last block computes only the first tokens.
        x = self.tokenizer(torch.cat([coming, past], 2).flatten(0, 1).to(self.separator.dtype))
        x = torch.cat([x, self.separator.expand(batch * group, 1, -1)], 1)
        filled = past[..., -self.config.patch :].sum(-1) > 0
        always = torch.ones_like(coming[..., 0]) > 0
        visible, table = torch.cat([always, filled, always[..., :1]], 2), self.get_buffer("turns")
        cos, sin = torch.cat([table[:, seen + 1 : seen + 1 + ahead], table[:, : seen + 1]], 1).unbind()
        view = View(visible.flatten(0, 1)[:, None, None], (cos, sin))
        for layer, block in enumerate(self.blocks, 1):
            assert isinstance(block, _GroupBlock)
            keep = ahead if layer == self.config.depth else None
            x = block.feed_forward(block.attend_in_group(block.attend(x, view, keep), visible[..., :keep]))
        quantiles = self.head(self.norm(x)).reshape(batch, group, ahead, -1, self.config.patch)
        return quantiles.transpose(3, 4).flatten(2, 3)


class PatchForecaster(nn.Module):
    """`Chronos2.forecast_patches`, made fast for answering. It takes over the `network` and changes it.

    With `lone` it takes only groups of one, in which attention across the group is a single linear map.
    """

    @torch.no_grad()
    def __init__(self, network: Chronos2, lone: bool, int8: bool) -> None:
        super().__init__()
        self.network = network.requires_grad_(False)
        for block in network.blocks if lone else ():
            attention = block.group_attention
            assert isinstance(attention, Attention)
            folded = attention.out.weight @ attention.qkv.weight[-network.config.width :]
            block.group_attention, attention.out.weight = attention.out, nn.Parameter(folded, requires_grad=False)
        for name, linear in list(network.blocks.named_modules()) if int8 else ():
            if isinstance(linear, nn.Linear):  # the MLP's second layer reads a ReLU, which is never negative
                network.blocks.set_submodule(name, DynamicInt8Linear(linear.weight, not name.endswith("contract")))

    def forward(self, past: Tensor, coming: Tensor) -> Tensor:
        return self.network.forecast_patches(past, coming)
