"""The network that an image model starts from, and the photos as that network takes them."""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from patchloom.errors import MAX_TOKENS, InputError, check_limit
from patchloom.feedback import few_notes, note, tracked
from patchloom.reading.formats.images import decode, deep_pixels, photo_size
from patchloom.reading.formats.levels import learn_levels
from patchloom.reading.labelled.photos import Photos
from patchloom.runtime.overlap import overlapped
from patchloom.store.checkpoints import Checkpoint, open_checkpoint
from patchloom.store.configs import EncoderConfig, Preprocessing, ViTConfig, tiling
from patchloom.store.hub import is_downloaded
from patchloom.vision.patches.features import PhotoFeatures
from patchloom.vision.patches.runner import PhotoRunner

DEFAULT = "facebook/dinov2-small"
SCRATCH = "scratch"
_SCRATCH_SIDE = 64
_MOST_REMEMBERED = 20_000  # training photos
_TAPS = (0.5, 0.75, 1)  # of the depth; earlier blocks see little but grain
_MOST_SHRINKING = 4  # of a photo's sides, where defects are looked for
_MOST_ENLARGING = 9  # of the backbone's own number of pixels, to keep to that


@dataclass(frozen=True)
class Prepared(Photos):
    """Photos that are decoded and embedded once for all fits. A subset shares the arrays, and indexes them by `row`."""

    features: PhotoFeatures = field(kw_only=True)
    pixels: np.ndarray | None = field(default=None, kw_only=True)  # in a file on disk

    def __getitem__(self, rows: np.ndarray) -> "Prepared":
        part = super().__getitem__(rows)
        return replace(self, items=part.items, table=part.table)

    @property
    def unread(self) -> list[str]:
        return [cause for _, cause in sorted(self.features.unread.items())]


class Examples(NamedTuple):
    """The photos that a network is fine-tuned on."""

    pixels: list[np.ndarray]
    classes: np.ndarray
    held_out: np.ndarray  # the rows that calibrate the probabilities
    stay_out: bool = False  # whether those are never trained on, not even afterwards


def remembered(photos: Photos) -> tuple[str, ...]:
    return tuple(photos.table["digest"].unique()[:_MOST_REMEMBERED])


def open_backbone(name: Any, image_size: Any, photos: Photos, with_patches: bool = False) -> Checkpoint:
    """The backbone has no head, and sees the whole photo, since a crop could hide a defect at the edge."""
    levels = learn_levels(_of_some(deep_pixels, photos, 64))
    if name == SCRATCH:
        size = _size(image_size, _SCRATCH_SIDE**2, 8, photos, False)
        patch = max(1, round((size[0] * size[1]) ** 0.5 / 8))
        size = _whole_patches(size, patch, False)
        config = ViTConfig(EncoderConfig(96, depth=4, heads=3, hidden=192), patch, (size[0] // patch, size[1] // patch))
        settings = Preprocessing(size, size, 2, (0.5,) * 3, (0.25,) * 3, levels=levels, draft=True)
        return Checkpoint(SCRATCH, None, config, settings, ())
    if name == "auto":
        name = DEFAULT
        note(f"the backbone is {name}" + ("" if is_downloaded(name) else ", which is now downloaded once (88 MB)"))
    checkpoint = open_checkpoint(name).unoptimized().headless()
    patch, settings, depth = checkpoint.config.patch, checkpoint.preprocessing, checkpoint.config.encoder.depth
    size = _size(image_size, settings.size[0] * settings.size[1], patch, photos, with_patches)
    size = _whole_patches(size, patch, with_patches)
    check_limit("tokens in an image", size[0] * size[1] // patch**2, MAX_TOKENS, "use a smaller image_size")
    taps = tuple(sorted({max(1, round(share * depth)) for share in _TAPS}))
    settings = replace(settings, size=size, resize=size, levels=levels, draft=True)
    return replace(checkpoint, preprocessing=settings, taps=taps if with_patches else ())


def _of_some(read: Callable[[Any], Any], photos: Photos, count: int) -> Iterator[Any]:
    for item in photos.items[:: 1 + len(photos) // count]:
        with suppress(InputError):  # it is reported when the photo is embedded
            yield read(item)


def _size(asked: Any, area: float, patch: int, photos: Photos, with_patches: bool) -> tuple[float, float]:
    """Height and width. By default the backbone's own number of pixels, in the shape of the typical photo."""
    if asked != "auto":
        text = "x".join(map(str, asked)) if isinstance(asked, tuple | list) else str(asked)
        if not (match := re.fullmatch(r"([1-9]\d{0,3})(?: *[xX×] *([1-9]\d{0,3}))?", text.strip())):
            raise InputError(f"image_size is {asked!r}; give a side in pixels (224), or height and width (224x336)")
        return int(match[1]), int(match[2] or match[1])
    widths, heights = np.transpose(list(_of_some(photo_size, photos, 16)) or [(1, 1)])
    factor = np.median(widths * heights) / _MOST_SHRINKING**2 / area
    if with_patches and factor > 1.5:
        area *= (factor := min(factor, _MOST_ENLARGING))
        note(f"these photos are large, so they are inspected at {factor:.1f} times the usual pixels; see image_size")
    shapes = np.log(widths / heights)
    typical = np.median(shapes) if abs(np.median(shapes)) > shapes.std() else 0  # photos of many shapes get a square
    wide = float(np.clip(np.exp(typical), patch**2 / area, area / patch**2))
    return (area / wide) ** 0.5, (area * wide) ** 0.5


def _whole_patches(size: tuple[float, float], patch: int, tiled: bool) -> tuple[int, int]:
    rows, columns = (max(1, round(side / patch)) for side in size)
    while tiled and any(np.remainder((rows, columns), tiles := tiling((rows, columns)))):
        rows, columns = rows + -rows % tiles[0], columns + -columns % tiles[1]
    return rows * patch, columns * patch


def prepare(photos: Photos, runner: PhotoRunner, with_pixels: bool, progress: bool | None) -> Prepared:
    """The readable photos, embedded unless the backbone is untrained."""
    features, settings, pixels = PhotoFeatures(photos.items, runner, progress), runner.checkpoint.preprocessing, None
    if runner.checkpoint.weights is not None:
        _embed(features)
    if with_pixels:
        with tempfile.TemporaryFile() as file:  # the memory map stays valid after the file is closed
            pixels = np.memmap(file, np.uint8, "w+", shape=(len(photos), *settings.size, 3))
        decoded = overlapped(partial(decode, settings=settings), photos.items, min(8, os.cpu_count() or 1))
        with few_notes():
            for row, photo in enumerate(tracked(decoded, len(photos), "Reading", progress)):
                if isinstance(photo, InputError):
                    features.unread[row] = str(photo)
                else:
                    pixels[row] = photo.pixels
    if len(features.unread) == len(photos):
        raise InputError(f"no image could be read: {features.unread[0]}")
    whole = Prepared(photos.items, photos.table.assign(row=np.arange(len(photos))), features=features, pixels=pixels)
    return whole[np.setdiff1d(whole.table["row"], list(features.unread))]


def _embed(features: PhotoFeatures) -> None:
    """Under torchrun each worker embeds a share, unless all need every photo's patches."""
    # The team module is looked up, not imported, since fitting a head must not load torch.
    team = sys.modules["patchloom.training.team"].current_team() if "patchloom.training.team" in sys.modules else None
    rows = np.arange(len(features.items))
    if team is not None and not features.runner.checkpoint.taps:
        list(features.map(rows[team.rank :: team.size], lambda *_: None))
        team.add_up(features.embeddings)
        rows = rows[~features.embeddings.any(1)]  # each worker learns why these could not be read
    list(features.map(rows, lambda *_: None))
