"""From a photo in any form to the upright 8-bit RGB pixels that a model takes."""

import os
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from patchloom.errors import MAX_PIXELS, InputError, check_limit
from patchloom.feedback import note
from patchloom.store.configs import Preprocessing
from patchloom.store.paths import IMAGE_SUFFIXES, find_files, is_path

# Pillow warns from 89 megapixels and refuses from 179. The stated limit is checked here instead.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, append=True)

# Named, as Pillow would otherwise hand a PostScript file with any suffix to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
_LONGEST_RESIZED = 8192


def as_images(images: Any) -> list[Any]:
    """One entry for each image in a file, a folder, a glob, an array or a list. Nothing is decoded."""
    if isinstance(images, str | os.PathLike):
        return list(find_files(images, IMAGE_SUFFIXES))
    if isinstance(images, Image.Image) or getattr(images, "ndim", None) in (2, 3):
        return [images]
    try:
        return list(images)
    except TypeError as error:
        raise InputError(f"images are paths, PIL images or (H, W, C) arrays, not {type(images).__name__}") from error


def open_image(image: Any) -> Image.Image:
    """The first frame, upright, in RGB, with transparency on white."""
    if isinstance(image, Image.Image):
        return _as_rgb(image)
    if not is_path(image):
        return _as_rgb(_from_array(np.asarray(image)))
    try:
        with Image.open(image, formats=_FORMATS) as opened:
            check_limit("pixels", opened.width * opened.height, MAX_PIXELS, f"shrink or tile {image}")
            opened.load()
            return _as_rgb(opened)
    except InputError:
        raise
    except UnidentifiedImageError as error:
        cause = "is empty" if os.path.getsize(image) == 0 else f"is not an image in {', '.join(_FORMATS)} format"
        raise InputError(f"{image} {cause}") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{image} is over the limit of {MAX_PIXELS:,} pixels; shrink or tile it") from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise InputError(f"{image} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def _from_array(pixels: np.ndarray) -> Image.Image:
    channels_first = pixels.ndim == 3 and pixels.shape[2] > 4
    if pixels.ndim not in (2, 3) or channels_first or not pixels.size or pixels.dtype.kind not in "biuf":
        hint = "; if its channels come first, pass array.transpose(1, 2, 0)" if channels_first else ""
        raise InputError(f"an image must be numbers of shape (H, W, C) or (H, W), got {pixels.shape}{hint}")
    check_limit("pixels", pixels.shape[0] * pixels.shape[1], MAX_PIXELS, "shrink or tile the image")
    return Image.fromarray(_eight_bits(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def _eight_bits(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    white = 1 if pixels.dtype.kind in "bf" else 65_535 if pixels.dtype.name == "uint16" else 255
    low, high = float(pixels.min()), float(pixels.max())
    if not (low >= -1e-6 and high <= white + 1e-6):
        rule = f"a {pixels.dtype} image must lie between 0 and {white}"
        raise InputError(f"{rule}, but spans {low:.4g} to {high:.4g}; scale it, or pass uint8")
    return np.round(pixels * np.float32(255 / white)).astype(np.uint8)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.getexif().get(0x0112, 1) != 1:  # orientation
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion clips these
        pixels, clear = np.asarray(image), image.info.get("transparency")
        if image.mode == "I" and 0 <= pixels.min() <= pixels.max() < 2**16:
            pixels = pixels.astype(np.uint16)
        elif image.mode in ("I", "F") and np.isfinite(pixels).all() and (pixels.min() < 0 or pixels.max() > 1):
            low, high = float(pixels.min()), float(pixels.max())
            note(f"a 32-bit image defines no white, so its range, {low:.4g} to {high:.4g}, is taken as black to white")
            pixels, clear = (pixels.astype(np.float64) - low) / (high - low or 1), None
        if pixels.dtype.name == "uint16" and 0 < pixels.max() < 2**12:
            note("a 16-bit image uses only its lowest 12 bits, so it is nearly black; scale it to the full range")
        grey = _eight_bits(pixels)
        image = Image.fromarray(grey if clear is None else np.where(pixels == clear, np.uint8(255), grey))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def preprocess(image: Image.Image, settings: Preprocessing) -> np.ndarray:
    """Resize and crop as the checkpoint's own library does: (H, W, 3), uint8."""
    resized, crop = _framing(image, settings)
    if max(resized) > _LONGEST_RESIZED:  # a thin strip: enlarge only the part that is kept
        return np.array(image.resize(settings.size[::-1], settings.resample, seen_box(image, settings)))
    return np.array(image.resize(resized, settings.resample).crop(crop))


def pixels_or_error(image: Any, settings: Preprocessing) -> np.ndarray | InputError:
    try:
        return preprocess(open_image(image), settings)
    except InputError as error:
        return error


def seen_box(image: Image.Image, settings: Preprocessing) -> tuple[float, float, float, float]:
    """The left, top, right and bottom of the part of a photo that the model sees."""
    (width, height), (left, top, right, bottom) = _framing(image, settings)
    x, y = image.width / width, image.height / height
    return left * x, top * y, min(right * x, image.width), min(bottom * y, image.height)


def _framing(image: Image.Image, settings: Preprocessing) -> tuple[tuple[int, int], tuple[int, int, int, int]]:
    """The size that a photo is brought to, and the box then cut from it."""
    if isinstance(settings.resize, int):
        width, height = (int(settings.resize * side / min(image.size)) for side in image.size)
    else:
        height, width = settings.resize
    margins = np.array([width, height]) - settings.size[::-1]
    left, top = map(int, np.round(margins / 2) if settings.centring == "round" else margins // 2)
    return (width, height), (left, top, left + settings.size[1], top + settings.size[0])
