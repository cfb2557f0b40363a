"""What a causal model carries from step to step, for one stream or for several that are answered together."""

from typing import TYPE_CHECKING

import numpy as np

from patchloom.data.grid import Timeline
from patchloom.runtime.rings import Rings
from patchloom.runtime.sessions import Session
from patchloom.store.state import State

if TYPE_CHECKING:
    from patchloom.nn.cache import Cache

_STREAM_AXIS = {"traits": 1, "pauses": 1}  # in the other arrays it is the first


class Memory:
    """The network's part is in a torch cache or in a graph's rings, whichever answers. Both save the same state."""

    def __init__(self, arrays: State | None = None, steps: int = 0, cached: State | None = None) -> None:
        self.arrays: State = arrays or {}
        self.ends: tuple[Timeline, np.ndarray] | None = None  # of the steps that are being answered
        self.parts: list[Memory] = []  # of the streams that this one stands for, for one call
        self._saved = steps, cached or {}
        self._cache: Cache | None = None
        self._rings: Rings | None = None

    def cache(self, device: str) -> "Cache":
        if self._cache is None:
            import torch

            from patchloom.nn.cache import Cache

            steps, cached = self._saved
            self._cache = Cache(steps, {name: torch.tensor(each, device=device) for name, each in cached.items()})
        return self._cache

    def rings(self, graph: Session, streams: int) -> Rings:
        if self._rings is None:
            self._rings, self._saved = Rings(graph, streams, *self._saved), (0, {})
        return self._rings

    def remembered(self) -> tuple[int, State]:
        """The tokens so far, and what the network keeps of them."""
        if self._rings is not None:
            return self._rings.steps, self._rings.remembered()
        if self._cache is None:
            return self._saved
        return self._cache.steps, {name: each.cpu().numpy().copy() for name, each in self._cache.remembered().items()}

    def with_past(self, name: str, new: np.ndarray, keep: int, axis: int = -1) -> np.ndarray:
        """`new` after the `keep` steps before it, which are zeros at the start."""
        axis %= new.ndim
        if name not in self.arrays:
            self.arrays[name] = np.zeros((*new.shape[:axis], keep, *new.shape[axis + 1 :]), new.dtype)
        both = np.concatenate([self.arrays[name], new], axis)
        self.arrays[name] = both[(slice(None),) * axis + (slice(new.shape[axis], None),)]
        return both

    def form(self) -> object:
        """The same for memories that can be joined."""
        return tuple((name, array.shape or array.item()) for name, array in sorted(self.arrays.items()))

    @classmethod
    def joined(cls, parts: list["Memory"]) -> "Memory":
        """Of one stream each, and of one `form`."""
        whole = cls()
        for name, first in parts[0].arrays.items():
            arrays = [part.arrays[name] for part in parts]
            whole.arrays[name] = np.concatenate(arrays, _STREAM_AXIS.get(name, 0)) if first.ndim else first
        whole.parts = parts
        return whole

    def hand_back(self) -> None:
        for name, array in self.arrays.items():
            for index, part in enumerate(self.parts):
                part.arrays[name] = array.take([index], _STREAM_AXIS.get(name, 0)) if array.ndim else array
