"""From a photo in any form to the upright 8-bit RGB pixels that a model takes."""

import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from patchloom.errors import MAX_PIXELS, InputError, check_limit
from patchloom.reading.formats.levels import check_depth, eight_bits, is_deep
from patchloom.store.configs import Levels, Preprocessing
from patchloom.store.paths import IMAGE_SUFFIXES, find_files, is_path

# Pillow warns from 89 megapixels and refuses from 179. The stated limit is checked here instead.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, append=True)

# Named, as Pillow would otherwise hand a PostScript file with any suffix to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
_LONGEST_RESIZED = 8192
_ORIENTATION = 0x0112
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")


class Decoded(NamedTuple):
    pixels: np.ndarray  # (H, W, 3), uint8, at the model's size
    size: tuple[int, int]  # the width and height of the upright photo


def as_images(images: Any) -> list[Any]:
    """One entry for each image in a file, a folder, a glob, an array or a list. Nothing is decoded."""
    if isinstance(images, str | os.PathLike):
        return list(find_files(images, IMAGE_SUFFIXES))
    if isinstance(images, Image.Image | Decoded) or getattr(images, "ndim", None) in (2, 3):
        return [images]
    try:
        return list(images)
    except TypeError as error:
        raise InputError(f"images are paths, PIL images or (H, W, C) arrays, not {type(images).__name__}") from error


def open_image(image: Any, levels: Levels | None = None) -> Image.Image:
    """The first frame, upright, in RGB, with transparency on white."""
    return _shown(image, levels)[0].convert("RGB")


def decode(image: Any, settings: Preprocessing) -> Decoded | InputError:
    try:
        shown, size = _shown(image, settings.levels, 2 * max(settings.size) if settings.draft else None)
        return Decoded(preprocess(shown, settings), size)
    except InputError as error:
        return error


def photo_size(image: Any) -> tuple[int, int]:
    """The upright width and height, without decoding where the format allows."""
    with _opened(image) as opened:
        return opened.shape[1::-1] if isinstance(opened, np.ndarray) else _upright_size(opened)


def deep_pixels(image: Any) -> np.ndarray | None:
    """The values of a photo of over 8 bits. Others are not decoded."""
    with _opened(image) as opened:
        return _deep(opened)


@contextmanager
def _opened(image: Any) -> Iterator[Image.Image | np.ndarray]:
    """An error within the block names the file."""
    if not is_path(image):
        yield image if isinstance(image, Image.Image) else _checked(np.asarray(image))
        return
    try:
        with Image.open(image, formats=_FORMATS) as opened:
            check_limit("pixels", opened.width * opened.height, MAX_PIXELS, "shrink or tile it")
            yield opened
    except UnidentifiedImageError as error:
        cause = "is empty" if os.path.getsize(image) == 0 else f"is not an image in {', '.join(_FORMATS)} format"
        raise InputError(f"{image} {cause}") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{image} is over the limit of {MAX_PIXELS:,} pixels; shrink or tile it") from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise InputError(f"{image} cannot be read: {getattr(error, 'strerror', None) or error}") from error


def _checked(pixels: np.ndarray) -> np.ndarray:
    channels_first = pixels.ndim == 3 and pixels.shape[2] > 4
    if pixels.ndim not in (2, 3) or channels_first or not pixels.size or pixels.dtype.kind not in "biuf":
        hint = "; if its channels come first, pass array.transpose(1, 2, 0)" if channels_first else ""
        raise InputError(f"an image must be numbers of shape (H, W, C) or (H, W), got {pixels.shape}{hint}")
    check_limit("pixels", pixels.shape[0] * pixels.shape[1], MAX_PIXELS, "shrink or tile the image")
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    return pixels * np.uint8(255) if pixels.dtype.kind == "b" else pixels


def _upright_size(image: Image.Image) -> tuple[int, int]:
    turned = image.format != "TIFF" and image.getexif().get(_ORIENTATION, 1) in (5, 6, 7, 8)  # Pillow turns a TIFF
    return (image.height, image.width) if turned else image.size


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    return image if image.getexif().get(_ORIENTATION, 1) == 1 else ImageOps.exif_transpose(image)


def _deep(image: Image.Image | np.ndarray) -> np.ndarray | None:
    if isinstance(image, np.ndarray):
        return image if is_deep(image) else None
    if image.mode.startswith("I") or image.mode == "F":
        return np.asarray(_upright(image))
    tiles, name = getattr(image, "tile", None), getattr(image, "filename", None)
    if not tiles or not name or not _DEEP_COLOUR.search(str(tiles[0].args)):
        return None
    # Of 16-bit colour Pillow keeps the high bytes. Told of the opposite byte order, it keeps the low ones.
    with Image.open(name, formats=_FORMATS) as high, Image.open(name, formats=_FORMATS) as low:
        low.tile = [tile._replace(args=_other_byte_order(tile.args)) for tile in low.tile]
        return np.asarray(_upright(high)).astype(np.uint16) << 8 | np.asarray(_upright(low))


def _other_byte_order(arguments: Any) -> Any:
    if not isinstance(arguments, str):
        return _other_byte_order(arguments[0]), *arguments[1:]
    is_big = arguments.endswith("B") or (arguments.endswith("N") and sys.byteorder == "big")
    return arguments[:-1] + ("L" if is_big else "B")


def _shown(image: Any, levels: Levels | None, least: int | None = None) -> tuple[Image.Image, tuple[int, int]]:
    """The upright photo in 8-bit grey or RGB, and its size. A JPEG may come shrunk, to sides of `least` or more."""
    with _opened(image) as opened:
        size, from_file = None, not isinstance(opened, np.ndarray)
        if (pixels := _deep(opened)) is not None:
            scaled, clear = eight_bits(pixels[..., :3] if pixels.ndim == 3 else pixels, levels, from_file), None
            if pixels.shape[2:] == (4,):  # alpha is on its type's own scale
                scaled = np.dstack([scaled, eight_bits(pixels[..., 3], None, from_file)])
            elif isinstance(opened, Image.Image) and (clear := opened.info.get("transparency")) is not None:
                scaled[(np.atleast_3d(pixels) == clear).all(-1)] = 255
            shown = Image.fromarray(scaled)
        else:
            check_depth(levels, None)
            if isinstance(opened, np.ndarray):
                opened = Image.fromarray(opened.astype(np.uint8, copy=False))
            elif least and is_path(image) and opened.format == "JPEG":
                size = _upright_size(opened)
                opened.draft(None, (least, least))
            shown = _upright(opened)
        if shown.has_transparency_data:
            shown = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown.convert("RGBA"))
        return shown if shown.mode in ("L", "RGB") else shown.convert("RGB"), size or shown.size


def preprocess(image: Image.Image, settings: Preprocessing) -> np.ndarray:
    """Resize and crop as the checkpoint's own library does: (H, W, 3), uint8. Grey is resized as one channel."""
    resized, crop = _framing(image, settings)
    if max(resized) > _LONGEST_RESIZED:  # a thin strip: enlarge only the part that is kept
        return np.array(image.resize(settings.size[::-1], settings.resample, seen_box(image, settings)).convert("RGB"))
    return np.array(image.resize(resized, settings.resample).crop(crop).convert("RGB"))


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
