"""Multi-head self-attention."""

from torch import Tensor, nn
from torch.nn import functional

from patchloom.nn.positions import rotate


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.head_width = width // heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(
        self,
        x: Tensor,
        visible: Tensor | None = None,
        turns: tuple[Tensor, Tensor] | None = None,
        keep: int | None = None,
    ) -> Tensor:
        """(B, N, D) -> (B, keep or N, D). `visible` is (B, 1, 1, N): the tokens that may be attended to."""
        batch, count, _ = x.shape
        query, key, value = (
            part.reshape(batch, count, self.heads, self.head_width).transpose(1, 2)  # (B, heads, N, head_width)
            for part in self.qkv(x).chunk(3, -1)
        )
        if turns is not None:
            query, key = rotate(query, turns), rotate(key, turns)
        if keep is not None:
            query = query[:, :, :keep]
        mixed = functional.scaled_dot_product_attention(query, key, value, attn_mask=visible)
        return self.out(mixed.transpose(1, 2).flatten(2))
