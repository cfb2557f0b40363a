"""A fitted anomaly detector for photos, from photos to scores and maps."""

from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from patchloom.errors import InputError
from patchloom.reading.formats.images import as_images, open_image
from patchloom.store.checkpoints import DETECTOR
from patchloom.vision.explanations import Explanation, explain_defect
from patchloom.vision.patches.runner import Features
from patchloom.vision.patches.scores import THUMBNAIL, enlarged, peak_of, score_of, template_score, thumbnail
from patchloom.vision.predictor import PhotoPredictor


class Finding(NamedTuple):
    score: float
    baseline: float  # the score of the standard method
    size: tuple[int, int]  # the width and height of the upright photo
    grid: np.ndarray  # each patch's distance to the nearest good one


class ImageInspector(PhotoPredictor):
    """What `patchloom.load` returns for a saved `ImageAnomalyDetector`."""

    kind = DETECTOR

    @property
    def threshold_(self) -> float:
        assert self.checkpoint.threshold is not None
        return self.checkpoint.threshold

    def anomaly_score(self, images: Any, executor: Executor | None = None) -> np.ndarray:
        """For each image, the cosine distance of its most unusual patches to the nearest good ones."""
        outcomes = self.outcomes(as_images(images), executor)
        return np.array([self.finding(outcome).score for outcome in outcomes], np.float64)

    def predict(self, images: Any, executor: Executor | None = None) -> np.ndarray:
        """For each image, whether it is anomalous."""
        return self.anomaly_score(images, executor) > self.threshold_

    def anomaly_map(self, image: Any) -> np.ndarray:
        """(H, W), the size of the upright photo, in the units of the score."""
        found = self.finding(self.outputs([self.only_image(image, "anomaly_map")])[0])
        return enlarged(found.grid, found.size)

    def explain(self, image: Any, label: Any = None) -> Explanation:
        """The photo, tinted where it is unlike the good ones. Its `label` is whether it is anomalous."""
        refuse_label(label)
        found = self.finding(self.outputs([item := self.only_image(image, "explain")])[0])
        photo = open_image(item, self.checkpoint.preprocessing.levels)
        return explain_defect(photo, found.grid, self.threshold_, found.score > self.threshold_, None, found.score)

    def finding(self, output: np.ndarray | InputError) -> Finding:
        if isinstance(output, InputError):
            raise output
        size = int(output[2]), int(output[3])
        return Finding(float(output[0]), float(output[1]), size, output[4:].reshape(self.checkpoint.grid))

    @property
    def output_width(self) -> int:
        return 4 + self.checkpoint.grid[0] * self.checkpoint.grid[1]

    def output(self, features: Features) -> np.ndarray:
        distances = self.search(features.tokens).mean(0)
        baseline = template_score(thumbnail(features.photo.pixels), self.heads["memory.template"])
        return np.concatenate([[score_of(np, distances), baseline, *features.photo.size], distances], dtype=np.float32)

    def margins(self, outputs: np.ndarray) -> np.ndarray:
        return np.abs(outputs[:, 0] / self.threshold_ - 1)

    def answers(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 0] > self.threshold_

    def head_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"memory.template": (2, *THUMBNAIL), "memory.template_threshold": (1,)}

    def columns(self, embed: bool = False, top_k: int = 1) -> dict[str, str]:
        numbers = {"score": "float64", "threshold": "float64", "x": "int64", "y": "int64"}
        return {"path": "string", "alarm": "bool", **numbers, "error": "string"}

    def cells(self, output: np.ndarray, embed: bool, top_k: int) -> dict[str, Any]:
        found = self.finding(output)
        x, y = peak_of(found.grid, found.size)
        score, threshold = (float(f"{value:.6g}") for value in (found.score, self.threshold_))
        return {"alarm": found.score > self.threshold_, "score": score, "threshold": threshold, "x": x, "y": y}


def refuse_label(label: Any) -> None:
    if label is not None:
        raise InputError("a detector has no classes to explain; leave out label")
