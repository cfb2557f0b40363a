"""What a causal model's graph remembers, as arrays that it reads without a copy."""

import numpy as np

from patchloom.runtime.sessions import Session
from patchloom.store.state import State

_NEVER = -(2**40)


class Rings:
    """A saved state has torch's form: the streams and spans on one axis, the oldest token first, and a mask."""

    def __init__(self, graph: Session, streams: int, steps: int, saved: State) -> None:
        self.steps, self.keep = steps, graph.about["band"] - 1
        self.arrays: State = {"steps": np.full(streams, steps)}
        for name, fill in graph.about["fills"].items():
            kind = np.int64 if name == "places" else np.float64 if name in graph.doubles else np.float32
            self.arrays[name] = np.full((streams, *graph.shapes[name][1:]), fill, kind)
        names = [name.partition(".") for name in graph.outputs[1:]]
        self._next = [name for kind, _, name in names if kind == "next"]
        self._rings = [(self.arrays[name], name.startswith("values")) for kind, _, name in names if kind == "new"]
        self._slots = self.arrays["places"].shape[-1]
        if saved:
            self._restore(saved)

    def advance(self, outputs: list[np.ndarray], count: int) -> None:
        """Take in the graph's outputs after the first, for `count` tokens."""
        self.arrays.update(zip(self._next, outputs, strict=False))
        self._write(outputs[len(self._next) :], self.steps, count)
        self.steps += count
        self.arrays["steps"].fill(self.steps)

    def _write(self, new: list[np.ndarray], first: int, count: int) -> None:
        slot = first % self._slots
        if slot + count <= self._slots:
            to, of = slice(slot, slot + count), slice(None)
        else:
            to, of = (first + np.arange(count))[-self._slots :] % self._slots, slice(-self._slots, None)
        for (ring, are_values), entries in zip(self._rings, new, strict=True):
            if are_values:
                ring[..., to, :] = entries[..., of, :]
            else:
                ring[..., to] = entries[..., of]

    def _restore(self, saved: State) -> None:
        self.arrays |= {name: saved[name].copy() for name in self._next}
        if count := saved["keys.1"].shape[-2]:
            leading = self.arrays["places"].shape[:2]
            places = np.broadcast_to(self.steps - count + np.arange(count), (*leading, count))
            if "mask" in saved:
                places = np.where(saved["mask"][:, -count:, 0].reshape(places.shape), places, _NEVER)
            names = [name for name in self.arrays if name.startswith(("keys.", "values."))]
            parts = [saved[name].reshape(*leading, *saved[name].shape[1:]) for name in names]
            parts = [part.mT if name.startswith("keys") else part for name, part in zip(names, parts, strict=True)]
            self._write([places, *parts], self.steps - count, count)

    def remembered(self) -> State:
        state, order = {name: self.arrays[name] for name in self._next}, np.arange(-self.keep, 0)
        order = (self.steps + order) % self._slots
        if not (mask := self.arrays["places"][..., order] > _NEVER).all():
            state["mask"] = mask.reshape(-1, self.keep, 1)
        for name, ring in self.arrays.items():
            if name.startswith(("keys.", "values.")):
                ordered = (ring.mT if name.startswith("keys") else ring).take(order, -2)
                state[name] = ordered.reshape(len(ordered) * ordered.shape[1], *ordered.shape[2:])
        return state
