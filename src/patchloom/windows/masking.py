"""The task of pretraining: describe the patches that are hidden."""

import numpy as np
import torch
from torch import Tensor

from patchloom.nn.norms import LIMIT, RevIN
from patchloom.nn.tokenizers.features import describe_patches
from patchloom.nn.tokenizers.signal import cut
from patchloom.nn.window_model import WindowTransformer

_HIDDEN = 0.7  # of the patches


def masked_patches(
    network: WindowTransformer, x: Tensor, patch: int, random: np.random.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """For each hidden patch of each channel of scaled windows: the network's guess, the truth, and a plain guess.

    A patch is described by its samples, level, spread and spectrum: noise has no samples to predict, but has the rest.
    """
    batch, count, stride = len(x), network.count, network.stride
    ranks = torch.from_numpy(random.random((batch, count)).argsort(1)).to(x.device)
    hidden = ranks < np.clip(
        round(_HIDDEN * count * stride / patch), 1, count - 1
    )  # overlapping patches hide their neighbours too
    # The samples are hidden, not the tokens, so nothing leaks through an overlap or the window's statistics.
    ends, places = x.shape[-1] - stride * torch.arange(count - 1, -1, -1), torch.arange(x.shape[-1])
    covers = ((places < ends[:, None]) & (places >= ends[:, None] - patch)).to(x.device, torch.float32)
    guess = network.per_patch(x.masked_fill((hidden.float() @ covers > 0).unsqueeze(1), torch.nan))

    both, mask, _ = cut(torch.cat([x, RevIN()(x)[0]], 1).clamp(-LIMIT, LIMIT).to(guess.dtype), patch, stride, "left")
    level, standard = both.transpose(1, 2).chunk(2, 2)  # (B, N, C, P)
    mask = None if mask is None else mask.transpose(1, 2).chunk(2, 2)[0]
    truth = describe_patches(level, standard, mask)
    whole = torch.ones_like(level[..., 0], dtype=torch.bool) if mask is None else mask.all(-1)
    scored, shown = whole & hidden.unsqueeze(-1), (whole & ~hidden.unsqueeze(-1)).unsqueeze(-1)
    usual = (truth * shown).sum(1, keepdim=True) / shown.sum(1, keepdim=True).clamp(min=1)
    return guess.view_as(truth)[scored], truth[scored], usual.expand_as(truth)[scored]
