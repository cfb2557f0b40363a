"""From photos to a checkpoint's outputs: in order, in bounded memory, with decoding overlapped."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Protocol

import numpy as np

from patchloom.errors import InputError
from patchloom.runtime import graphs
from patchloom.runtime.overlap import overlapped
from patchloom.store.checkpoints import Checkpoint

Outcome = np.ndarray | InputError
_MANY = 64  # photos, from which a graph of several at a time is worth loading
_GRAPH_BATCH = 4


class Engine(Protocol):
    batch: int
    threads: int

    def __call__(self, pixels: np.ndarray) -> np.ndarray: ...


class PhotoRunner:
    """A photo's output is its embedding, then its logits."""

    def __init__(self, checkpoint: Checkpoint, precision: str, device: str, cached: bool = True) -> None:
        self.checkpoint, self.exact, self.device, self.cached = checkpoint, precision == "float32", device, cached
        # A head that was just fitted is applied here, so that its backbone's graph serves.
        self._own_head = set(checkpoint.changed) == {"head.weight", "head.bias"}
        self._engines: dict[tuple[bool, int], Engine] = {}

    def _engine(self, merging: bool, batch: int) -> Engine:
        compiles = self.device == "cpu" and graphs.is_available()
        key = merging, batch if compiles else 0
        if key in self._engines:
            return self._engines[key]
        checkpoint = self.checkpoint.headless() if self._own_head else self.checkpoint
        checkpoint = checkpoint if merging else checkpoint.unmerged()
        shape, encoder = (*checkpoint.preprocessing.size, 3), checkpoint.config.encoder

        def module() -> Any:
            from patchloom.nn.photo_model import PhotoModel

            return PhotoModel.of(checkpoint)

        engine: Engine
        if compiles:
            engine = graphs.Graph(checkpoint.identity() if self.cached else None, module, shape, self.exact, batch)
        else:
            from patchloom.runtime.eager import OnGPU, OnProcessor

            # Rounding differs with the batch's size, and merging or int8 would make more of that.
            touchy = bool(encoder.merge) or encoder.int8
            if self.device == "cpu":
                engine = OnProcessor(module(), 1 if touchy else 16)
            else:
                engine = OnGPU(module(), shape, self.device, self.exact or encoder.int8, touchy)
        return self._engines.setdefault(key, engine)

    def outputs(self, items: Sequence[Any], decode: Callable[[Any], Outcome], many: bool = False) -> Iterator[Outcome]:
        """For each item, its output or why it could not be read. A bad model is refused before the first."""
        checkpoint, width = self.checkpoint, self.checkpoint.config.encoder.width
        first = self._engine(True, _GRAPH_BATCH if many or len(items) >= _MANY else 1)
        second = self._engine(False, 1) if checkpoint.second_look else None

        def finished(pixels: np.ndarray, output: np.ndarray) -> np.ndarray:
            if self._own_head:
                logits = (
                    np.einsum("kd,d->k", checkpoint.changed["head.weight"], output) + checkpoint.changed["head.bias"]
                )
                return np.concatenate([output, logits])
            unsure = second is not None and margins(output[width:]) < checkpoint.second_look
            return second(pixels[None])[0] if second is not None and unsure else output

        def answered(batch: list[Outcome]) -> list[Outcome]:
            good = [pixels for pixels in batch if not isinstance(pixels, InputError)]
            outputs = iter(first(np.stack(good)) if good else ())
            return [each if isinstance(each, InputError) else finished(each, next(outputs)) for each in batch]

        if isinstance(first, graphs.Graph):  # the cores are all taken, so each thread decodes its own photos
            batches = overlapped(
                lambda own: answered(list(map(decode, own))), _batched(items, first.batch), first.threads
            )
        else:
            decoded = overlapped(decode, items, min(16, os.cpu_count() or 1))
            batches = overlapped(answered, _batched(decoded, first.batch), first.threads)
        return chain.from_iterable(batches)


def margins(logits: np.ndarray) -> np.ndarray:
    """How far the best logit is above the next."""
    return np.ptp(np.partition(logits, -2)[..., -2:], axis=-1)


def _batched(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])
