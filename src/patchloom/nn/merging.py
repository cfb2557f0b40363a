"""Token merging: later blocks work on fewer tokens, each standing for several patches.

Size-weighted attention is from Bolya et al., "Token Merging" (2023), and ranking by the class token's attention from
Chen et al., "DiffRate" (2023). Here a token's rank is its importance times how unlike it is to any more important
token, which about halves the error of either rule alone.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

_TRUSTED_FROM = 1 / 3  # share of the depth before which the class token's attention is given less weight


class Merger:
    """Follows one batch through an encoder. Token 0 is the class token, and is never merged.

    Shapes depend on `shares` alone, so a trace is static, and no image's result depends on another's.
    """

    def __init__(self, shares: tuple[float, ...], count: int) -> None:
        self.counts = [min(count, max(2, math.ceil(share * count - 1e-6))) for share in (*shares, 1)]
        self.count, self.layer = count, 0
        self.size: Tensor | None = None  # (B, N): the patches in each token; None while all hold one
        self.importance: Tensor | None = None  # (B, N), in a block that merges

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """A token counts as many times as it has patches."""
        bias = None if self.size is None else self.size.log()[:, None, None].to(query.dtype)
        if self.counts[self.layer] < self.count:
            logits = query[:, :, :1] @ key.transpose(2, 3) * int(query.shape[-1]) ** -0.5
            attention = (logits if bias is None else logits + bias).softmax(-1)[:, :, 0]
            importance = (attention * value.square().sum(-1).sqrt()).sum(1).float() + 1e-12
            trust = min(1.0, (self.layer + 1) / (_TRUSTED_FROM * len(self.counts)))
            self.importance = importance**trust * (1 if self.size is None else self.size ** (1 - trust))
        return functional.scaled_dot_product_attention(query, key, value, attn_mask=bias)

    def merge(self, x: Tensor, norm: torch.nn.Module) -> Tensor:
        """After a block's attention: (B, N, D) -> (B, kept, D). Tokens are compared as `norm` shows them."""
        kept, importance = self.counts[self.layer], self.importance
        self.layer, self.importance = self.layer + 1, None
        if importance is None:
            return x
        direction = functional.normalize(norm(x[:, 1:]), dim=-1)
        likeness, importance = direction @ direction.transpose(1, 2), importance[:, 1:]
        # In 16 bits many importances are equal, and of two equal twins one must stay.
        importance = importance * torch.linspace(1, 0.999, self.count - 1, device=x.device)
        outranks = importance[:, None] > importance[:, :, None]
        novelty = 1.001 - likeness.masked_fill(~outranks, -1).amax(-1)
        order = (novelty * importance).topk(self.count - 1).indices
        stay, leave = order[:, : kept - 1], order[:, kept - 1 :]

        home = _rows(_rows(likeness, stay).transpose(1, 2), leave).argmax(-1)
        joins = (home[:, None] == torch.arange(kept - 1, device=x.device)[:, None]).float()  # (B, stay, leave)
        size = torch.ones_like(importance) if self.size is None else self.size[:, 1:]
        weights = joins * importance.gather(1, leave)[:, None]
        stay_weight = importance.gather(1, stay).unsqueeze(-1)
        total = stay_weight + weights.sum(-1, keepdim=True)
        merged = _rows(x, stay + 1) * (stay_weight / total) + (weights / total).to(x.dtype) @ _rows(x, leave + 1)
        size = size.gather(1, stay) + (joins * size.gather(1, leave)[:, None]).sum(-1)
        self.size, self.count = functional.pad(size, (1, 0), value=1.0), kept
        return torch.cat([x[:, :1], merged.to(x.dtype)], 1)


def _rows(x: Tensor, index: Tensor) -> Tensor:
    """(B, N, D) at (B, K). Whole rows are copied, which runtimes do far faster than a gather of single elements."""
    first = torch.arange(x.shape[0], device=x.device).unsqueeze(-1) * x.shape[1]
    return functional.embedding(index + first, x.flatten(0, 1))
