"""Which parts of a photo decided its label."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image, ImageOps
from scipy.ndimage import gaussian_filter

from patchloom.data.images import as_images, open_image, preprocess, seen_box
from patchloom.devices import few_threads
from patchloom.errors import InputError
from patchloom.store.atomic import publishing
from patchloom.vision.relevance import patch_relevance

if TYPE_CHECKING:
    from patchloom.vision.model import ImageModel


@dataclass(frozen=True)
class Explanation:
    label: Any  # None for a model with no head
    probability: float | None
    heatmap: np.ndarray  # (H, W) of the upright photo, from 0 to 1; 0 where the model did not look
    overlay: Image.Image  # the photo, tinted from blue through red to yellow where it counted most

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the overlay atomically, in the format of the suffix."""
        kind = Image.registered_extensions().get(Path(path).suffix.lower())
        if kind not in ("PNG", "JPEG", "WEBP", "TIFF", "BMP"):
            raise InputError(f"{path} must end in .png, .jpg, .webp, .tif or .bmp")
        with publishing(Path(path)) as draft:
            self.overlay.save(draft, kind, compress_level=1, quality=90)

    def _repr_png_(self) -> bytes | None:
        return self.overlay._repr_png_()


def explain_photo(model: "ImageModel", image: Any, label: Any) -> Explanation:
    if len(items := as_images(image)) != 1:
        raise InputError(f"explain takes one image, not {len(items):,}")
    photo, settings = open_image(items[0]), model.checkpoint.preprocessing
    index, probability = None if label is None else model.class_index(label), None
    if model.checkpoint.problem == "regression":
        index = index or 0
    elif model.checkpoint.labels:
        chances = model.predict_proba(photo)[0]  # the answer that `predict` gives is the one to explain
        index = int(chances.argmax()) if index is None else index
        probability = float(chances[index])
    with few_threads():
        images = model.module.normalised(torch.from_numpy(preprocess(photo, settings))[None])
        grid = patch_relevance(model.module.vit, images, index)[0].numpy()
    # A ViT keeps notes in a few background patches, which would outshine the rest. And every patch counts a little.
    grid = gaussian_filter(grid.clip(max=np.quantile(grid, 0.97)), 0.7)
    grid = (grid - np.quantile(grid, 0.25)).clip(0)

    left, top, right, bottom = seen_box(photo, settings)
    patch = model.checkpoint.config.patch  # pixels that fill no patch are dropped
    used = np.array(grid.shape) * patch / settings.size
    size = max(1, round((right - left) * used[1])), max(1, round((bottom - top) * used[0]))
    heat = Image.new("L", photo.size)
    shades = Image.fromarray(np.round(255 * grid / (grid.max() or 1)).astype(np.uint8))
    heat.paste(shades.resize(size, Image.Resampling.BICUBIC), (int(left), int(top)))
    colours = ImageOps.colorize(heat, "navy", "yellow", "red")
    overlay = Image.composite(colours, photo, heat.point(lambda shade: 80 + 0.35 * shade))
    name = None if index is None else model.checkpoint.labels[index]
    return Explanation(name, probability, np.asarray(heat, np.float32) / 255, overlay)
