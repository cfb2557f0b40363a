"""What fitted image models share: running over photos, here or on workers, and saving."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from patchloom.errors import InputError
from patchloom.feedback import tracked
from patchloom.reading.formats.images import as_images
from patchloom.runtime.nearest import Search
from patchloom.runtime.placement import quick_device
from patchloom.runtime.workers import anywhere, as_given, distribute, in_parts
from patchloom.scoring.tables import Rows, as_frame
from patchloom.store.checkpoints import Checkpoint
from patchloom.store.folder import save_model
from patchloom.store.paths import is_path
from patchloom.store.tensors import check_shapes
from patchloom.store.weights import checkpoint_arrays, head_arrays
from patchloom.vision.patches.runner import Features, PhotoRunner

if TYPE_CHECKING:
    import pandas as pd

    from patchloom.nn.networks.vit import PhotoModel

Outcome = np.ndarray | InputError
_MANY = 64  # from this many photos on, one will need a second look, so its graph is loaded before the first


class PhotoPredictor:
    """`images` is a file, a folder or a glob, a PIL image, an (H, W, C) or (B, H, W, C) array, or a list of images."""

    kind: ClassVar[str]

    def __init__(
        self, checkpoint: Checkpoint, precision: str = "auto", device: str = "auto", runner: PhotoRunner | None = None
    ) -> None:
        """`runner` is one that has the same backbone loaded."""
        self.checkpoint, self.precision = checkpoint, precision
        self.progress: bool | None = None
        self.device = quick_device(device)
        self.runner = runner or PhotoRunner(checkpoint, precision, self.device)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.checkpoint.name!r}, precision={self.precision!r}, device={self.device!r})"

    def output(self, features: Features) -> np.ndarray:
        """One photo's row of `outputs`."""
        raise NotImplementedError

    def margins(self, outputs: np.ndarray) -> np.ndarray:
        """How far each output is from another answer."""
        raise NotImplementedError

    def answers(self, outputs: np.ndarray) -> np.ndarray:
        """What the user acts on, as a number for each output."""
        raise NotImplementedError

    def head_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that it needs beside the backbone and the bank."""
        raise NotImplementedError

    def columns(self, embed: bool = False, top_k: int = 1) -> dict[str, str]:
        """The columns of `rows`, with their types."""
        raise NotImplementedError

    def cells(self, output: np.ndarray, embed: bool, top_k: int) -> dict[str, Any]:
        raise NotImplementedError

    def annotate(self, images: Any, top_k: int = 1, executor: Executor | None = None) -> "pd.DataFrame":
        """The table that `patchloom predict` writes. An image that cannot be read costs only its own row."""
        return as_frame([Rows(self.columns(top_k=top_k), list(self.rows(images, False, top_k, executor)))])

    def rows(
        self,
        images: Any,
        embed: bool = False,
        top_k: int = 1,
        executor: Executor | None = None,
        progress: bool | None = None,
    ) -> Iterator[tuple[Any, ...]]:
        """A row for each image, as it is computed."""
        empty, items = dict.fromkeys(self.columns(embed, top_k)), as_images(images)

        def row(item: Any, output: Outcome) -> tuple[Any, ...]:
            cells = {"error": str(output)} if isinstance(output, InputError) else self.cells(output, embed, top_k)
            return tuple((empty | cells | {"path": str(item) if is_path(item) else None}).values())

        return (row(item, output) for output, item in zip(self.outcomes(items, executor, progress), items, strict=True))

    def outcomes(
        self, items: list[Any], executor: Executor | None = None, progress: bool | None = None
    ) -> Iterator[Outcome]:
        """For each image in order, its row of `outputs`, or why it could not be read."""
        if executor is None:
            outputs = self._outcomes_here(items)
        else:
            portable, saved = copy(self), self.checkpoint.saved
            saved = saved and replace(saved, weights=anywhere(saved.weights))
            portable.checkpoint = replace(self.checkpoint, weights=anywhere(self.checkpoint.weights), saved=saved)
            parts = (list(map(anywhere, part)) for part in in_parts(items, 128))
            answers = chain.from_iterable(distribute(_outcomes, portable, parts, executor))
            outputs = (
                InputError(as_given(str(output), item)) if isinstance(output, InputError) else output
                for output, item in zip(answers, items, strict=True)
            )
        progress = self.progress if progress is None else progress
        return tracked(outputs, len(items), "Images", len(items) > 8 and progress)

    def _outcomes_here(self, items: list[Any]) -> Iterator[Outcome]:
        bound = 0 if self.runner.exact else self.checkpoint.second_look
        self.runner.engine()
        _ = self.search if self.checkpoint.has_memory else self.heads  # loaded before the threads start
        if bound and len(items) >= _MANY:
            self.runner.engine(optimized=False)

        def finish(features: Features) -> np.ndarray:
            output = self.output(features)
            if bound and self.margins(output[None])[0] < bound:
                return self.output(self.runner.second_look(features.photo))
            return output

        return self.runner.map(items, finish)

    def outputs(self, images: Any, executor: Executor | None = None) -> np.ndarray:
        """A row for each image, from one pass."""
        items = as_images(images)
        outputs = np.empty((len(items), self.output_width), np.float32)
        for index, output in enumerate(self.outcomes(items, executor)):
            if isinstance(output, InputError):
                raise output
            outputs[index] = output
        return outputs

    @property
    def output_width(self) -> int:
        raise NotImplementedError

    def check_single_label(self, doing: str) -> None:
        name, problem = self.checkpoint.name, self.checkpoint.problem
        if problem != "single_label":
            raise InputError(f"{doing} goes by one label for each photo, but {name} is a {problem} model")

    def only_image(self, image: Any, doing: str) -> Any:
        if len(items := as_images(image)) != 1:
            raise InputError(f"{doing} takes one image, not {len(items):,}")
        return items[0]

    @cached_property
    def heads(self) -> dict[str, np.ndarray]:
        checkpoint, arrays, expected = self.checkpoint, head_arrays(self.checkpoint), self.head_shapes()
        if checkpoint.has_memory:
            size = max([1, *np.shape(arrays.get("memory.bank", ()))[1:2]])
            expected["memory.bank"] = len(checkpoint.taps), size, checkpoint.config.encoder.width
        check_shapes({name: array.shape for name, array in arrays.items()}, expected, checkpoint.name)
        return arrays

    @cached_property
    def search(self) -> Search:
        return Search(self.heads["memory.bank"], self.runner.exact, self.device)

    @cached_property
    def module(self) -> "PhotoModel":
        """The torch module on the CPU, in float32 and with every token."""
        from patchloom.nn.networks.vit import PhotoModel

        return PhotoModel.of(self.checkpoint.unoptimized())

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a patchloom model folder, which opens with no hub."""
        _ = self.heads, self.runner.is_loaded or self.module  # either refuses tensors that would not open again
        arrays = checkpoint_arrays(self.checkpoint)
        save_model(folder, self.kind, self.checkpoint.settings(), arrays)

    def identity(self) -> str:
        """The same only for models with the same weights and settings."""
        return self.checkpoint.identity(by_content=True)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("module", "runner", "heads", "search")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The machine that unpickles it may have no GPU.
        vars(self).update(state, device=quick_device("cpu" if state["device"] == "cpu" else "auto"))
        self.runner = PhotoRunner(self.checkpoint, self.precision, self.device)


def _outcomes(model: PhotoPredictor, items: list[Any]) -> list[Outcome]:
    return list(model.outcomes(items, progress=False))
