"""Which parts of a photo decided its answer, drawn over it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from patchloom.errors import InputError
from patchloom.store.atomic import publishing
from patchloom.vision.patches.scores import smoothed


@dataclass(frozen=True)
class Explanation:
    label: Any  # None for a model with no head
    probability: float | None
    heatmap: np.ndarray  # (H, W) of the upright photo, from 0 to 1; 0 where the model did not look
    overlay: Image.Image  # the photo, tinted from blue through red to yellow where it counted most
    score: float | None = None  # a detector's

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the overlay atomically, in the format of the suffix."""
        kind = Image.registered_extensions().get(Path(path).suffix.lower())
        if kind not in ("PNG", "JPEG", "WEBP", "TIFF", "BMP"):
            raise InputError(f"{path} must end in .png, .jpg, .webp, .tif or .bmp")
        with publishing(Path(path)) as draft:
            self.overlay.save(draft, kind, compress_level=1, quality=90)

    def _repr_png_(self) -> bytes | None:
        return self.overlay._repr_png_()


def explain_relevance(photo: Image.Image, heat: Image.Image, label: Any, probability: float | None) -> Explanation:
    overlay = _tinted(photo, heat, heat.point(lambda shade: 80 + 0.35 * shade))
    return Explanation(label, probability, np.asarray(heat, np.float32) / 255, overlay)


def explain_defect(
    photo: Image.Image, grid: np.ndarray, threshold: float, label: Any, probability: float | None, score: float | None
) -> Explanation:
    """The tint goes by the threshold and not by this photo's range, so a good photo stays nearly clear."""
    grid = smoothed(grid)
    low = max(0.5 * threshold, 0.4 * float(grid.max()))
    shades = 255 * (grid - low) / (max(1.25 * threshold, float(grid.max())) - low)
    if shades.max() < 16:  # the heatmap of a very plain photo still tells where it is least so
        shades += 16 - shades.max()
    heat = Image.fromarray(shades.astype(np.float32)).resize(photo.size, Image.Resampling.BICUBIC).convert("L")
    overlay = _tinted(photo, heat, heat.point(lambda shade: min(1.2 * shade, 130)))
    return Explanation(label, probability, np.asarray(heat, np.float32) / 255, overlay, score)


def _tinted(photo: Image.Image, heat: Image.Image, opacity: Image.Image) -> Image.Image:
    return Image.composite(ImageOps.colorize(heat, "navy", "yellow", "red"), photo, opacity)
