"""From photos to a checkpoint's outputs: in order, in bounded memory, with decoding overlapped."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, Protocol

import numpy as np

from patchloom.errors import InputError
from patchloom.runtime import graphs
from patchloom.runtime.overlap import overlapped
from patchloom.store.checkpoints import Checkpoint
from patchloom.training.calibration import softmax

Outcome = np.ndarray | InputError
_MANY = 64  # from this many photos on, it pays to load a graph that takes a batch
_GRAPH_BATCH = 4


class Engine(Protocol):
    batch: int
    threads: int

    def __call__(self, pixels: np.ndarray) -> np.ndarray: ...


class PhotoRunner:
    """A photo's output is its embedding, then its logits."""

    def __init__(self, checkpoint: Checkpoint, precision: str, device: str, cached: bool = True) -> None:
        self.checkpoint, self.exact, self.device, self.cached = checkpoint, precision == "float32", device, cached
        # A head that was just fitted is applied in NumPy, so that the backbone's cached graph can be reused.
        self._new_head = set(checkpoint.changed) == {"head.weight", "head.bias"}
        self._compiles, self._building = device == "cpu" and graphs.is_available(), threading.Lock()
        self._engines: dict[tuple[bool, int], Engine] = {}

    def _engine(self, optimized: bool, batch: int) -> Engine:
        key = optimized, batch if self._compiles else 0
        with self._building:
            if key not in self._engines:
                self._engines[key] = self._build(optimized, batch)
            return self._engines[key]

    def _build(self, optimized: bool, batch: int) -> Engine:
        checkpoint = self.checkpoint.headless() if self._new_head else self.checkpoint
        # A user who asks for float32 wants the original's answers. int8 is faster only in a compiled graph.
        checkpoint = checkpoint if optimized and not self.exact else checkpoint.unoptimized()
        checkpoint = replace(checkpoint, int8=checkpoint.int8 and self._compiles)
        shape = (*checkpoint.preprocessing.size, 3)

        def module() -> Any:
            from patchloom.nn.networks.vit import PhotoModel

            if checkpoint.int8:
                return PhotoModel.of(checkpoint, graphs.int8_weight_levels())
            return PhotoModel.of(checkpoint)

        if self._compiles:
            return graphs.PhotoGraph(checkpoint.identity() if self.cached else None, module, shape, self.exact, batch)
        from patchloom.runtime.eager import OnGPU, OnProcessor

        # Rounding differs with the batch's size, which would change the tokens that are merged.
        if self.device == "cpu":
            return OnProcessor(module(), 1 if checkpoint.optimized else 16)
        return OnGPU(module(), shape, self.device, self.exact, checkpoint.optimized)

    def outputs(self, items: Sequence[Any], decode: Callable[[Any], Outcome], many: bool = False) -> Iterator[Outcome]:
        """For each item, its output or why it could not be read. A bad model is refused before the first."""
        checkpoint, width = self.checkpoint, self.checkpoint.config.encoder.width
        many, bound = many or len(items) >= _MANY, 0 if self.exact else checkpoint.second_look
        first = self._engine(True, _GRAPH_BATCH if many else 1)
        if bound and many:  # built ahead only for many photos, since a few may need no second look
            self._engine(False, 1)

        def finished(pixels: np.ndarray, output: np.ndarray) -> np.ndarray:
            if self._new_head:
                weight, bias = checkpoint.changed["head.weight"], checkpoint.changed["head.bias"]
                return np.concatenate([output, np.einsum("kd,d->k", weight, output) + bias])
            return self._engine(False, 1)(pixels[None])[0] if bound and margins(output[width:]) < bound else output

        def answered(batch: list[Outcome]) -> list[Outcome]:
            good = [pixels for pixels in batch if not isinstance(pixels, InputError)]
            outputs = iter(first(np.stack(good)) if good else ())
            return [each if isinstance(each, InputError) else finished(each, next(outputs)) for each in batch]

        if isinstance(first, graphs.PhotoGraph):  # the graph uses every core, so its threads also decode the photos
            parts = _batched(items, first.batch)
            batches = overlapped(lambda part: answered(list(map(decode, part))), parts, first.threads)
        else:
            decoded = overlapped(decode, items, min(16, os.cpu_count() or 1))
            batches = overlapped(answered, _batched(decoded, first.batch), first.threads)
        return chain.from_iterable(batches)


def margins(logits: np.ndarray) -> np.ndarray:
    """How far the best class's probability is above the next."""
    return np.ptp(np.partition(softmax(logits), -2)[..., -2:], axis=-1)


def _batched(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])
