"""The cosine distance from each patch of a photo to the nearest entry of a memory bank."""

from typing import Any

import numpy as np

from patchloom.runtime import graphs

_AT_ONCE = 2**21  # pairs of a patch and an entry, in each block


def nearest(xp: Any, tokens: Any, bank: Any) -> Any:
    """Unit tokens (..., blocks, N, D) and a bank (blocks, M, D) to (..., blocks, N). `xp` is numpy or torch."""
    return 1 - xp.amax(tokens @ bank.swapaxes(-1, -2), -1)


class Search:
    """`nearest` for one bank, compiled where that is possible. It runs from any number of threads.

    With `placed`, it also finds which entry is the nearest.
    """

    def __init__(self, bank: np.ndarray, exact: bool, device: str, placed: bool = False) -> None:
        self._bank: Any = bank
        self._device, self._graph = device, None
        if device != "cpu":
            import torch

            self._bank = torch.from_numpy(bank).to(device)
        elif graphs.is_available():
            self._graph = graphs.Graph(None, lambda compiled: compiled(_search_graph(bank, placed)), exact)

    def __call__(self, tokens: np.ndarray, passed_over: np.ndarray | None = None) -> np.ndarray:
        """(blocks, N). `passed_over` marks, for each block, the entries to leave out."""
        return self.with_places(tokens, passed_over)[0]

    def with_places(self, tokens: np.ndarray, passed_over: np.ndarray | None = None) -> list[np.ndarray]:
        blocks, size, _ = self._bank.shape
        penalty = np.zeros((blocks, 1, size), np.float32)
        if passed_over is not None:
            penalty[:, 0] = -4.0 * passed_over
        parts = np.array_split(tokens, min(tokens.shape[1], -(-tokens.shape[1] * size // _AT_ONCE)), 1)
        distances, *places = (np.hstack(each) for each in zip(*(self._part(x, penalty) for x in parts), strict=True))
        return [distances.clip(0), *places]

    def _part(self, tokens: np.ndarray, penalty: np.ndarray) -> list[np.ndarray]:
        if self._graph is not None:
            return self._graph.run_all(np.ascontiguousarray(tokens), penalty)
        if self._device == "cpu":
            cosines = tokens @ self._bank.mT + penalty
            return [1 - cosines.max(-1), cosines.argmax(-1)]
        import torch

        patches, penalties = (torch.from_numpy(array).to(self._device) for array in (tokens, penalty))
        best = (patches @ self._bank.mT + penalties).max(-1)
        return [1 - best.values.cpu().numpy(), best.indices.cpu().numpy()]


def _search_graph(bank: np.ndarray, placed: bool) -> Any:
    """Built from operations, since tracing would need torch for each new bank. It compiles in milliseconds."""
    openvino, (blocks, size, width) = graphs.openvino(), bank.shape
    ops = openvino.opset13
    tokens, penalty = ops.parameter([blocks, -1, width], np.float32), ops.parameter([blocks, 1, size], np.float32)
    distances, places = [], []
    for block, entries in enumerate(bank):
        cosines = ops.matmul(ops.gather(tokens, block, 0), ops.constant(np.ascontiguousarray(entries)), False, True)
        # As a bias, the 1 is taken off before the rounding to 16 bits, which hold a distance far better than a cosine.
        nearness = ops.add(cosines, ops.constant(np.full((1, size), -1, np.float32)))
        nearness = ops.add(nearness, ops.gather(penalty, block, 0))
        distances.append(ops.negative(ops.unsqueeze(ops.reduce_max(nearness, [1]), 0)))
        places.append(ops.reshape(ops.topk(nearness, 1, 1, "max", "value").output(1), [1, -1], False))
    return openvino.Model([ops.concat(rows, 0) for rows in (distances, places)[: 1 + placed]], [tokens, penalty])
