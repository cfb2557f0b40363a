"""The cache of a causal model while it is traced: all that it remembers goes in and out as tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor

from patchloom.nn.cache import Cache

NEVER = -(2**40)  # the place of a slot that holds no token
_HUGE = 2.0**60


class StepCache(Cache):
    """`given` has `steps`, (B,), and what is remembered. What it lacks starts blank, which shows what a model needs.

    Keys and values lie in rings, in any order, and `places` numbers the token in each slot. Only their new entries
    come out, so a long history is never copied.
    """

    def __init__(self, given: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.given, self.steps = dict(given), given["steps"][:, None, None]  # type: ignore[assignment]
        self.fills: dict[str, float] = {}
        self.next: dict[str, Tensor] = {}  # to be given to the next call
        self.new: dict[str, Tensor] = {}  # for the rings
        self._gates: tuple[Tensor, Tensor]

    def _remembered(self, name: str, like: Tensor, shape: tuple[int, ...], fill: float) -> Tensor:
        self.fills[name] = fill
        if name not in self.given:
            self.given[name] = like.new_full(shape, fill)
        return self.given[name]

    def extend(self, name: str, new: Tensor, keep: int, fill: float | None = None) -> Tensor:
        if not keep:
            return new
        past = self._remembered(name := self._prefix + name, new, (*new.shape[:-2], keep, new.shape[-1]), fill or 0)
        both = torch.cat([past, new], -2)
        self.next[name] = both[..., -keep:, :]
        return both

    def look(self, tokens: Tensor, mask: Tensor | None, band: int) -> None:
        """Work out what each of these (B · spans, N, D) tokens may attend to."""
        batch, count = self.given["steps"].shape[0], tokens.shape[1]
        places = (self.steps + torch.arange(count)).expand(batch, tokens.shape[0] // batch, count)
        places = places if mask is None else places.masked_fill(~mask.unflatten(0, (batch, -1)), NEVER)
        past = self._remembered("places", places, (*places.shape[:2], max(1, band - 1)), NEVER)
        self.new["places"] = places
        # A logit is capped by its gate, which is huge within the band and hugely negative outside it.
        earlier, newer = (((each - self.steps).float() * _HUGE)[:, :, None, None] for each in (past, places))
        order = torch.arange(count).float()[:, None]
        oldest = (order - band + 0.5) * _HUGE
        among_new = torch.minimum(newer - oldest, (order - order.T + 0.5) * _HUGE)
        # An empty token sees itself: a softmax over nothing is undefined.
        self._gates = earlier - oldest, among_new.maximum((0.5 - (order - order.T).abs()) * _HUGE)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is (B · spans, heads, N, head_width). Keys are kept transposed, as the product reads them."""
        batch, spans, slots = self.given["places"].shape
        query, key, value = (
            part.unflatten(0, (batch, spans)) for part in (query * query.shape[-1] ** -0.5, key, value)
        )
        keys = self._remembered(f"keys.{layer}", key, (*key.shape[:3], key.shape[-1], slots), 0)
        values = self._remembered(f"values.{layer}", value, (*value.shape[:3], slots, value.shape[-1]), 0)
        self.new[f"keys.{layer}"], self.new[f"values.{layer}"] = (key := key.transpose(-1, -2)), value
        weights = torch.cat(
            [(query @ keys).minimum(self._gates[0]), (query @ key).minimum(self._gates[1])], -1
        ).softmax(-1)
        return (weights[..., :slots] @ values + weights[..., slots:] @ value).flatten(0, 1)
