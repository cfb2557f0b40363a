"""A trained Vision Transformer, from photos to labels and embeddings."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from patchloom.errors import InputError, check_count, listed
from patchloom.feedback import tracked
from patchloom.reading.formats.images import as_images, open_image, pixels_or_error
from patchloom.runtime.placement import quick_device
from patchloom.runtime.workers import anywhere, as_given, distribute, in_parts
from patchloom.scoring.tables import Rows, as_frame
from patchloom.store.checkpoints import KIND, Checkpoint
from patchloom.store.folder import save_model
from patchloom.store.paths import is_path
from patchloom.training.calibration import softmax
from patchloom.vision.runner import Outcome, PhotoRunner

if TYPE_CHECKING:
    import pandas as pd

    from patchloom.nn.networks.vit import PhotoModel
    from patchloom.vision.explanations import Explanation


class ImageModel:
    """What `patchloom.load` returns for an image checkpoint.

    `images` is a file, a folder or a glob, a PIL image, an (H, W, C) or (B, H, W, C) array, or a list of images.
    """

    kind = KIND

    def __init__(self, checkpoint: Checkpoint, precision: str = "auto", device: str = "auto") -> None:
        self.checkpoint, self.precision = checkpoint, precision
        self.progress: bool | None = None
        self.device = quick_device(device)

    def __repr__(self) -> str:
        return f"ImageModel({self.checkpoint.name!r}, precision={self.precision!r}, device={self.device!r})"

    @property
    def classes_(self) -> np.ndarray:
        labels = self.checkpoint.labels
        return np.array(labels, object if not labels or isinstance(labels[0], str) else None)

    def predict(self, images: Any, executor: Executor | None = None) -> np.ndarray:
        """A label for each image. A multi-label model gives (images, classes) booleans, and a regression values."""
        logits = self.predict_logits(images, executor)
        if self.checkpoint.problem == "regression":
            return logits[:, 0] if logits.shape[1] == 1 else logits
        return logits > 0 if self.checkpoint.problem == "multi_label" else self.classes_[logits.argmax(1)]

    def predict_proba(self, images: Any, executor: Executor | None = None) -> np.ndarray:
        """(images, classes), in the order of `classes_`."""
        if self.checkpoint.problem == "regression":
            raise InputError(f"{self.checkpoint.name} is a regression, so it has no probabilities; use predict")
        return self._probabilities(self.predict_logits(images, executor))

    def _probabilities(self, logits: np.ndarray) -> np.ndarray:
        if self.checkpoint.problem == "multi_label":
            return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
        return softmax(logits)

    def check_single_label(self, doing: str) -> None:
        name, problem = self.checkpoint.name, self.checkpoint.problem
        if problem != "single_label":
            raise InputError(f"{doing} goes by one label for each photo, but {name} is a {problem} model")

    def predict_logits(self, images: Any, executor: Executor | None = None) -> np.ndarray:
        self._check_head()
        return self.outputs(images, executor)[:, self._width :]

    def embed(self, images: Any, executor: Executor | None = None) -> np.ndarray:
        """The class token after the last LayerNorm: (images, width)."""
        return self.outputs(images, executor)[:, : self._width]

    def annotate(self, images: Any, top_k: int = 1, executor: Executor | None = None) -> "pd.DataFrame":
        """The table that `patchloom predict` writes. An image that cannot be read costs only its own row."""
        return as_frame([Rows(self.columns(top_k=top_k), list(self.rows(images, False, top_k, executor)))])

    def columns(self, embed: bool = False, top_k: int = 1) -> dict[str, str]:
        """The columns of `rows`, with their types."""
        if embed:
            return {"path": "string", "embedding": "vector", "error": "string"}
        self._check_head()
        check_count("top_k", top_k)
        if self.checkpoint.problem == "regression":
            names = [f"value_{label}" for label in self.checkpoint.labels] if self.checkpoint.labels[1:] else ["value"]
            return {"path": "string", **dict.fromkeys(names, "float64"), "error": "string"}
        label = {int: "int64", float: "float64", bool: "bool"}.get(type(self.checkpoint.labels[0]), "string")
        best = {"label": label, "class_index": "int64", "probability": "float64"}
        ranks = range(2, min(top_k, len(self.checkpoint.labels)) + 1)
        others = {f"{name}_{rank}": kind for rank in ranks for name, kind in best.items()}
        return {"path": "string", **best, "error": "string", **others}

    def rows(
        self,
        images: Any,
        embed: bool = False,
        top_k: int = 1,
        executor: Executor | None = None,
        progress: bool | None = None,
    ) -> Iterator[tuple[Any, ...]]:
        """A row for each image, as it is computed."""
        columns, items, labels = self.columns(embed, top_k), as_images(images), self.checkpoint.labels

        def row(item: Any, output: Outcome) -> tuple[Any, ...]:
            path = str(item) if is_path(item) else None
            if isinstance(output, InputError):
                return tuple((dict.fromkeys(columns) | {"path": path, "error": str(output)}).values())
            if embed:
                return path, output[: self._width], None
            if self.checkpoint.problem == "regression":
                return path, *output[self._width :].tolist(), None
            chances = self._probabilities(output[self._width :])
            ranked = np.argsort(-chances, kind="stable")[:top_k].tolist()
            cells = [cell for index in ranked for cell in (labels[index], index, float(f"{chances[index]:.6g}"))]
            return path, *cells[:3], None, *cells[3:]

        return (row(item, output) for output, item in zip(self.outcomes(items, executor, progress), items, strict=True))

    def explain(self, image: Any, label: Any = None) -> "Explanation":
        """Which parts of one image favour `label` (a name or an index; by default the predicted one)."""
        from patchloom.vision.explanations import explain_photo

        if len(items := as_images(image)) != 1:
            raise InputError(f"explain takes one image, not {len(items):,}")
        photo, index, probability = open_image(items[0]), None if label is None else self.class_index(label), None
        if self.checkpoint.problem == "regression":
            index = index or 0
        elif self.checkpoint.labels:
            chances = self.predict_proba(photo)[0]  # the answer that `predict` gives is the one to explain
            index = int(chances.argmax()) if index is None else index
            probability = float(chances[index])
        return explain_photo(self.module, self.checkpoint, photo, index, probability)

    def class_index(self, label: Any) -> int:
        """A class goes by its whole name, any of the synonyms in its name, or its index."""
        self._check_head()
        key = str(label).strip().casefold()
        found = self._indices.get(str(label), self._indices.get(key, self._indices.get(key.replace("_", " "))))
        if found is None:
            raise InputError(f"the model has no class {label}; it has {listed(self.classes_, 5)}")
        return found

    @cached_property
    def _indices(self) -> dict[str, int]:
        names = list(enumerate(map(str, self.checkpoint.labels)))
        numbers = {} if any(name.isdigit() for _, name in names) else {str(index): index for index, _ in names}
        synonyms = {part.strip().casefold(): index for index, name in reversed(names) for part in name.split(",")}
        folded = {name.casefold(): index for index, name in names}
        return numbers | synonyms | folded | {name: index for index, name in names}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a patchloom model folder, which opens with no hub."""
        from patchloom.nn.networks.vit import ViT
        from patchloom.nn.weights import checkpoint_tensors

        tensors = checkpoint_tensors(self.checkpoint)
        ViT.with_tensors(self.checkpoint, tensors)  # refuses tensors that would not open again
        arrays = {name: tensor.float().numpy() for name, tensor in tensors.items()}
        save_model(folder, KIND, self.checkpoint.settings(), arrays)

    def identity(self) -> str:
        """The same only for models with the same weights and settings."""
        return self.checkpoint.identity(by_content=True)

    @property
    def _width(self) -> int:
        return self.checkpoint.config.encoder.width

    def _check_head(self) -> None:
        if not self.checkpoint.config.classes:
            raise InputError(f"{self.checkpoint.name} has no classification head, so it can only embed")

    @cached_property
    def module(self) -> "PhotoModel":
        """The torch module on the CPU, in float32 and with every token."""
        from patchloom.nn.networks.vit import PhotoModel

        return PhotoModel.of(self.checkpoint.unoptimized())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("module", "_runner")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The machine that unpickles it may have no GPU.
        vars(self).update(state, device=quick_device("cpu" if state["device"] == "cpu" else "auto"))

    @cached_property
    def _runner(self) -> PhotoRunner:
        return PhotoRunner(self.checkpoint, self.precision, self.device)

    def outcomes(
        self, items: list[Any], executor: Executor | None = None, progress: bool | None = None
    ) -> Iterator[Outcome]:
        """For each image in order, its row of `outputs`, or why it could not be read."""
        if executor is None:
            outputs = self._runner.outputs(items, partial(pixels_or_error, settings=self.checkpoint.preprocessing))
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

    def outputs(self, images: Any, executor: Executor | None = None) -> np.ndarray:
        """For each image, its embedding and then its logits, from one pass."""
        items = as_images(images)
        outputs = np.empty((len(items), self._width + self.checkpoint.config.classes), np.float32)
        for index, output in enumerate(self.outcomes(items, executor)):
            if isinstance(output, InputError):
                raise output
            outputs[index] = output
        return outputs


def _outcomes(model: ImageModel, items: list[Any]) -> list[Outcome]:
    return list(model.outcomes(items, progress=False))
