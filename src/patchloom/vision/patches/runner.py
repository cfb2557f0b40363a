"""From photos to a backbone's features: in order, in bounded memory, with decoding overlapped."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from patchloom.errors import InputError
from patchloom.reading.formats.images import Decoded, decode
from patchloom.runtime import graphs
from patchloom.runtime.overlap import overlapped
from patchloom.store.checkpoints import Checkpoint
from patchloom.store.weights import backbone_digest

Result = TypeVar("Result")


class Features(NamedTuple):
    photo: Decoded
    embedding: np.ndarray
    tokens: np.ndarray  # (taps, patches, width), of unit length


class Engine(Protocol):
    batch: int
    threads: int

    def __call__(self, pixels: np.ndarray) -> np.ndarray: ...


class PhotoRunner:
    """Runs the backbone alone. So one compiled graph serves every head and memory bank that is fitted on it."""

    def __init__(self, checkpoint: Checkpoint, precision: str, device: str, cached: bool = True) -> None:
        self.checkpoint, self.exact, self.device, self.cached = checkpoint, precision == "float32", device, cached
        self._compiles, self._building = device == "cpu" and graphs.is_available(), threading.Lock()
        self._engines: dict[bool, Engine] = {}

    @property
    def is_loaded(self) -> bool:
        return bool(self._engines)

    def engine(self, optimized: bool = True) -> Engine:
        # A user who asks for float32 wants the original's answers.
        optimized = optimized and self.checkpoint.optimized and not self.exact
        with self._building:
            if optimized not in self._engines:
                self._engines[optimized] = self._build(self.checkpoint if optimized else self.checkpoint.unoptimized())
            return self._engines[optimized]

    def _build(self, whole: Checkpoint) -> Engine:
        checkpoint = replace(whole.headless(), int8=whole.int8 and self._compiles)  # only a graph gains from int8
        settings = checkpoint.preprocessing
        shape = (*settings.size, 3)

        def module() -> Any:
            from patchloom.nn.networks.vit import PhotoModel

            if checkpoint.int8:
                return PhotoModel.of(checkpoint, graphs.int8_weight_levels())
            return PhotoModel.of(checkpoint)

        if self._compiles:
            recipe = checkpoint.config, checkpoint.taps, checkpoint.int8, settings.mean, settings.std, settings.rescale
            identity = (backbone_digest(checkpoint), recipe) if self.cached else None
            # With a core for each photo, a batch gains only where merging leaves few tokens.
            return graphs.PhotoGraph(identity, module, shape, self.exact, 4 if checkpoint.config.encoder.merge else 1)
        from patchloom.runtime.eager import OnGPU, OnProcessor

        # Rounding differs with the batch's size, which would change the tokens that are merged.
        patches = checkpoint.grid[0] * checkpoint.grid[1]
        if self.device == "cpu":
            return OnProcessor(module(), 1 if checkpoint.optimized else max(1, min(16, 4096 // patches)))
        return OnGPU(module(), shape, self.device, self.exact, checkpoint.optimized, max(1, min(64, 2**15 // patches)))

    def map(self, items: Iterable[Any], finish: Callable[[Features], Result]) -> Iterator[Result | InputError]:
        """For each item, what `finish` makes of it or why it could not be read. A bad model is refused at once.

        An item is a photo in any form, or one that is already `Decoded`.
        """
        engine = self.engine()

        def decoded(item: Any) -> Decoded | InputError:
            return item if isinstance(item, Decoded) else decode(item, self.checkpoint.preprocessing)

        def answered(batch: list[Decoded | InputError]) -> list[Result | InputError]:
            good = [photo.pixels for photo in batch if not isinstance(photo, InputError)]
            rows = iter(engine(np.stack(good)) if good else ())
            return [each if isinstance(each, InputError) else finish(self._split(each, next(rows))) for each in batch]

        if self._compiles:  # the graph uses every core, so its threads also decode the photos
            batches = overlapped(
                lambda part: answered(list(map(decoded, part))), _batched(items, engine.batch), engine.threads
            )
        else:
            photos = overlapped(decoded, items, min(16, os.cpu_count() or 1))
            batches = overlapped(answered, _batched(photos, engine.batch), engine.threads)
        return chain.from_iterable(batches)

    def second_look(self, photo: Decoded) -> Features:
        """From the model as it was before `optimize`."""
        return self._split(photo, self.engine(optimized=False)(photo.pixels[None])[0])

    def _split(self, photo: Decoded, row: np.ndarray) -> Features:
        width, (down, across) = self.checkpoint.config.encoder.width, self.checkpoint.grid
        return Features(photo, row[:width].copy(), row[width:].reshape(len(self.checkpoint.taps), down * across, width))


def _batched(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])
