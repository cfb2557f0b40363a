"""What a causal model remembers between calls."""

from copy import copy

import torch
from torch import Tensor


class Cache:
    """Pass the same cache with each piece of a signal, and a causal module answers as it would for the whole.

    It is for inference: its buffers are written in place.

    >>> cache = Cache()
    >>> [cache.extend("x", torch.tensor([[value]]), keep=2).flatten().tolist() for value in (1, 2, 3, 4)]
    [[1], [1, 2], [1, 2, 3], [2, 3, 4]]
    """

    def __init__(self, steps: int = 0, remembered: dict[str, Tensor] | None = None) -> None:
        self._prefix = ""
        self.steps = steps  # the tokens so far
        self._rings = {name: (rows, 0, rows.shape[-2]) for name, rows in (remembered or {}).items()}

    def part(self, name: str) -> "Cache":
        """The same memory, for one of several modules that use the same names. It is good for one call."""
        part = copy(self)
        part._prefix = f"{self._prefix}{name}."
        return part

    def __contains__(self, name: str) -> bool:
        return name in self._rings

    def length(self, name: str) -> int:
        """How many rows are remembered."""
        _, start, end = self._rings.get(name, (None, 0, 0))
        return end - start

    def forget(self, name: str) -> None:
        del self._rings[name]

    def remembered(self) -> dict[str, Tensor]:
        return {name: buffer[..., start:end, :] for name, (buffer, start, end) in self._rings.items()}

    def extend(self, name: str, new: Tensor, keep: int, fill: float | None = None) -> Tensor:
        """The last `keep` rows (on axis -2) that came before `new`, then `new`. `fill` stands for rows never seen."""
        name = self._prefix + name
        if name not in self._rings:
            blank = new.new_full((*new.shape[:-2], 0 if fill is None else keep, new.shape[-1]), fill or 0)
            self._rings[name] = blank, 0, blank.shape[-2]
        buffer, start, end = self._rings[name]
        count = new.shape[-2]
        if end + count > buffer.shape[-2]:
            # Rows move to a new buffer only now and then, so most calls copy just the new rows.
            past = buffer[..., start:end, :]
            buffer = new.new_empty((*new.shape[:-2], end - start + count + max(32, keep // 4), new.shape[-1]))
            start, end = 0, end - start
            buffer[..., :end, :] = past
        buffer.narrow(-2, end, count).copy_(new)
        end += count
        self._rings[name] = buffer, max(start, end - keep), end
        return buffer.narrow(-2, start, end - start)


def with_past(cache: Cache | None, name: str, new: Tensor, keep: int, fill: float) -> Tensor:
    """`new` after exactly `keep` earlier rows. With no cache they are all `fill`, and gradients flow."""
    if cache is not None:
        return cache.extend(name, new, keep, fill)
    return torch.cat([new.new_full((*new.shape[:-2], keep, new.shape[-1]), fill), new], -2)
