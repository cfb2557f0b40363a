"""What a backbone makes of a set of photos, computed once where memory allows."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from patchloom.errors import InputError
from patchloom.feedback import few_notes, tracked
from patchloom.runtime.nearest import Search
from patchloom.runtime.overlap import overlapped
from patchloom.vision.patches.runner import Features, PhotoRunner
from patchloom.vision.patches.scores import THUMBNAIL, thumbnail

Result = TypeVar("Result")
_KEPT_BYTES = 2**30  # of tokens; photos beyond that go through the backbone again when they are needed


class PhotoFeatures:
    """The features of a set of photos, by row, computed when they are first needed."""

    def __init__(self, items: list[Any], runner: PhotoRunner, progress: bool | None) -> None:
        self.items, self.runner, self.progress = items, runner, progress
        checkpoint = runner.checkpoint
        self.patches, width = checkpoint.grid[0] * checkpoint.grid[1], checkpoint.config.encoder.width
        self.most_kept = _KEPT_BYTES // max(1, 4 * len(checkpoint.taps) * self.patches * width)
        self.embeddings = np.zeros((len(items), width), np.float32)
        self.looks = np.zeros((len(items), width if checkpoint.taps else 0), np.float32)  # the mean patch token
        self.thumbnails = np.zeros((len(items) if checkpoint.taps else 0, *THUMBNAIL), np.uint8)
        self.unread: dict[int, str] = {}
        self._kept: dict[int, np.ndarray] = {}

    def map(self, rows: np.ndarray, work: Callable[[int, np.ndarray], Result]) -> Iterator[tuple[int, Result]]:
        """Each readable row, with what `work` makes of it and its tokens. Those that are at hand come first."""
        kept = [row for row in rows.tolist() if row in self._kept]
        new = [row for row in rows.tolist() if row not in self._kept and row not in self.unread]
        threads = self.runner.engine().threads
        yield from overlapped(lambda row: (row, work(row, self._kept[row])), kept, threads)
        if new:
            yield from overlapped(lambda pair: (pair[0], work(*pair)), self._computed(new), threads)

    def _computed(self, rows: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        outcomes: Iterator[Features | InputError] = self.runner.map((self.items[row] for row in rows), lambda own: own)
        with few_notes():
            shown = tracked(outcomes, len(rows), "Images", len(rows) > 8 and self.progress)
            for own, row in zip(shown, rows, strict=True):
                if isinstance(own, InputError):
                    self.unread[row] = str(own)
                    continue
                self.embeddings[row] = own.embedding
                if len(own.tokens):
                    self.looks[row], self.thumbnails[row] = own.tokens[-1].mean(0), thumbnail(own.photo.pixels)
                if len(self._kept) < self.most_kept:
                    self._kept[row] = own.tokens
                yield row, own.tokens

    def search(self, bank: np.ndarray, placed: bool = False) -> Search:
        return Search(bank, self.runner.exact, self.runner.device, placed)
