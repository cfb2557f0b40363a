"""A trained Vision Transformer, from photos to labels and embeddings."""

from concurrent.futures import Executor
from functools import cached_property
from typing import Any

import numpy as np

from patchloom.errors import InputError, check_count, listed
from patchloom.reading.formats.images import open_image
from patchloom.store.checkpoints import KIND
from patchloom.training.calibration import ruled, softmax
from patchloom.vision.explanations import Explanation, explain_defect, explain_relevance
from patchloom.vision.patches.runner import Features
from patchloom.vision.patches.scores import defect_features
from patchloom.vision.predictor import PhotoPredictor


class ImageModel(PhotoPredictor):
    """What `patchloom.load` returns for an image checkpoint. A photo's output is its embedding, then its logits."""

    kind = KIND

    @property
    def classes_(self) -> np.ndarray:
        labels = self.checkpoint.labels
        return np.array(labels, object if not labels or isinstance(labels[0], str) else None)

    def predict(self, images: Any, executor: Executor | None = None) -> np.ndarray:
        """A label for each image. A multi-label model gives (images, classes) booleans, and a regression values."""
        logits = self.predict_logits(images, executor)
        if self.checkpoint.problem == "regression":
            return logits[:, 0] if logits.shape[1] == 1 else logits
        return logits > 0 if self.checkpoint.problem == "multi_label" else self.classes_[self.choose(softmax(logits))]

    def predict_proba(self, images: Any, executor: Executor | None = None) -> np.ndarray:
        """(images, classes), in the order of `classes_`."""
        if self.checkpoint.problem == "regression":
            raise InputError(f"{self.checkpoint.name} is a regression, so it has no probabilities; use predict")
        return self._probabilities(self.predict_logits(images, executor))

    def _probabilities(self, logits: np.ndarray) -> np.ndarray:
        if self.checkpoint.problem == "multi_label":
            return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
        return softmax(logits)

    def predict_logits(self, images: Any, executor: Executor | None = None) -> np.ndarray:
        self._check_head()
        return self.outputs(images, executor)[:, self._width :]

    def embed(self, images: Any, executor: Executor | None = None) -> np.ndarray:
        """The class token after the last LayerNorm: (images, width)."""
        return self.outputs(images, executor)[:, : self._width]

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

    def cells(self, output: np.ndarray, embed: bool, top_k: int) -> dict[str, Any]:
        logits, labels = output[self._width :], self.checkpoint.labels
        if embed:
            return {"embedding": output[: self._width]}
        names = [name for name in self.columns(top_k=top_k) if name not in ("path", "error")]
        if self.checkpoint.problem == "regression":
            return dict(zip(names, logits.tolist(), strict=True))
        chances = self._probabilities(logits)
        ranked = np.argsort(-self._ruled(chances), kind="stable")[:top_k].tolist()
        cells = [cell for index in ranked for cell in (labels[index], index, float(f"{chances[index]:.6g}"))]
        return dict(zip(names, cells, strict=True))

    def explain(self, image: Any, label: Any = None) -> Explanation:
        """Which parts of one image favour `label` (a name or an index; by default the predicted one).

        A model that knows good photos shows where this one is unlike them.
        """
        checkpoint, item = self.checkpoint, self.only_image(image, "explain")
        photo, probability = open_image(item, checkpoint.preprocessing.levels), None
        index = None if label is None else self.class_index(label)
        if checkpoint.problem == "regression":
            index = index or 0
        elif checkpoint.labels:
            _ = self.heads
            if isinstance(features := next(self.runner.map([item], lambda features: features)), InputError):
                raise features
            # The answer that `predict` gives is the one to explain.
            output = self.outputs([features.photo])[0] if checkpoint.second_look else self.output(features)
            chances = self._probabilities(output[self._width :])
            index = int(self._ruled(chances).argmax()) if index is None else index
            probability = float(chances[index])
            if checkpoint.threshold is not None:
                grid = self.search(features.tokens).mean(0).reshape(checkpoint.grid)
                return explain_defect(photo, grid, checkpoint.threshold, checkpoint.labels[index], probability, None)
        from patchloom.vision.relevance import relevance_map

        heat = relevance_map(self.module, checkpoint, photo, index)
        return explain_relevance(photo, heat, None if index is None else checkpoint.labels[index], probability)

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

    @property
    def _width(self) -> int:
        return self.checkpoint.config.encoder.width

    def _check_head(self) -> None:
        if not self.checkpoint.config.classes:
            raise InputError(f"{self.checkpoint.name} has no classification head, so it can only embed")

    @property
    def output_width(self) -> int:
        return self._width + self.checkpoint.config.classes

    def output(self, features: Features) -> np.ndarray:
        if not self.checkpoint.config.classes:
            return features.embedding
        distances = self.search(features.tokens).mean(0) if self.checkpoint.has_memory else None
        logits = logits_of(np, self.heads, features.embedding, features.tokens, distances)
        return np.concatenate([features.embedding, logits], dtype=np.float32)

    def head_shapes(self) -> dict[str, tuple[int, ...]]:
        classes, features = self.checkpoint.config.classes, len(self.checkpoint.taps) * self._width + 1
        shapes = {"head.weight": (classes, self._width), "head.bias": (classes,)} if classes else {}
        return shapes | ({"memory.weight": (classes, features)} if self.checkpoint.has_memory else {})

    def answers(self, outputs: np.ndarray) -> np.ndarray:
        return self.choose(softmax(outputs[:, self._width :]))

    def choose(self, chances: np.ndarray) -> np.ndarray:
        """The index of the answer, from (images, classes) probabilities."""
        return self._ruled(chances).argmax(1)

    def _ruled(self, chances: np.ndarray) -> np.ndarray:
        return ruled(chances, self.checkpoint.normal, self.checkpoint.least_normal)

    def margins(self, outputs: np.ndarray) -> np.ndarray:
        chances, normal = softmax(outputs[:, self._width :]), self.checkpoint.normal
        margins = np.ptp(np.partition(self._ruled(chances), -2)[:, -2:], axis=1)
        if not self.checkpoint.least_normal:
            return margins
        return np.minimum(margins, np.abs(chances[:, normal] - self.checkpoint.least_normal))


def logits_of(xp: Any, heads: dict[str, Any], embedding: Any, tokens: Any, distances: Any | None) -> Any:
    """`xp` is numpy, or torch for an export. A sum of products, since BLAS would start threads beside the graph's."""
    logits = xp.einsum("...d,kd->...k", embedding, heads["head.weight"]) + heads["head.bias"]
    if distances is None:
        return logits
    return logits + xp.einsum("...d,kd->...k", defect_features(xp, tokens, distances), heads["memory.weight"])
