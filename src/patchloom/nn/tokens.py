"""The contract between tokenizers and the encoder."""

from typing import NamedTuple

from torch import Tensor


class Tokens(NamedTuple):
    """A batch of token sequences. The optional fields broadcast against the leading axes of `values`."""

    values: Tensor  # (..., N, D)
    time: Tensor | None = None  # (..., N): where each patch ends, in samples
    source: Tensor | None = None  # (..., N): the channel that each token came from
    mask: Tensor | None = None  # (..., N): True where the token holds data; None when all do

    def reshape(self, *leading: int) -> "Tokens":
        """The same tokens with other leading axes: (B, C, N) to (B·C, N) or to (B, C·N), say."""
        shape = self.values.shape
        fields = (None if field is None else field.expand(shape[:-1]).reshape(leading) for field in self[1:])
        return Tokens(self.values.reshape(*leading, shape[-1]), *fields)

    def mean(self) -> Tensor:
        """The average of the tokens that hold data: (..., D)."""
        if self.mask is None:
            return self.values.mean(-2)
        weight = self.mask.unsqueeze(-1).to(self.values.dtype)
        return (self.values * weight).sum(-2) / weight.sum(-2).clamp(min=1)
