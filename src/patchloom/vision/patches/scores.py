"""From each patch's distance to a photo's score. `xp` is numpy, or torch for an export."""

from typing import Any

import numpy as np
from PIL import Image

_WORST = 3  # patches: one alone is noisy, and more would dilute a small defect
THUMBNAIL = 32, 32, 3


def score_of(xp: Any, distances: Any) -> Any:
    """(..., patches) to the mean of the largest few."""
    ordered = xp.sort(distances, -1)
    return getattr(ordered, "values", ordered)[..., -_WORST:].mean(-1)


def defect_features(xp: Any, tokens: Any, distances: Any) -> Any:
    """What the most unusual patches look like in each block, and then the log of the score: (..., blocks · D + 1)."""
    weights = ((distances + 1e-6) / (xp.amax(distances, -1)[..., None] + 1e-6)) ** 8
    looks = (weights / weights.sum(-1)[..., None])[..., None, None, :] @ tokens
    score = xp.log(score_of(xp, distances) + 1e-4)[..., None]
    return xp.concatenate([looks.reshape(*looks.shape[:-3], -1), score], -1)


def smoothed(grid: np.ndarray) -> np.ndarray:
    """Each patch with some of its neighbours, since a defect's peak is where several agree."""
    padded, (rows, columns) = np.pad(grid, 1, "edge"), grid.shape
    around = sum(padded[down : down + rows, across : across + columns] for down in range(3) for across in range(3))
    return (0.6 * grid + 0.4 / 9 * around).astype(np.float32)


def enlarged(grid: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The map of a photo of this width and height."""
    return np.array(Image.fromarray(smoothed(grid)).resize(size, Image.Resampling.BILINEAR))


def peak_of(grid: np.ndarray, size: tuple[int, int]) -> tuple[int, int]:
    """The x and y at which the map is highest."""
    row, column = np.unravel_index(smoothed(grid).argmax(), grid.shape)
    return int((column + 0.5) * size[0] / grid.shape[1]), int((row + 0.5) * size[1] / grid.shape[0])


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize(THUMBNAIL[:2], Image.Resampling.BOX))


def template_score(small: np.ndarray, template: np.ndarray) -> float:
    """The standard method: how many standard deviations a thumbnail's worst pixels lie from the mean good photo."""
    return float(score_of(np, (np.abs(small - template[0]) / (template[1] + 1)).mean(-1).ravel()))
