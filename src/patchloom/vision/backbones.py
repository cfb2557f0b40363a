"""The network that an image classifier starts from, and the photos as that network takes them."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from patchloom.errors import MAX_TOKENS, InputError, check_limit
from patchloom.feedback import few_notes, note, tracked
from patchloom.reading.formats.images import open_image, pixels_or_error
from patchloom.reading.labelled.photos import Photos
from patchloom.runtime.overlap import overlapped
from patchloom.store.checkpoints import Checkpoint, open_checkpoint
from patchloom.store.configs import EncoderConfig, Preprocessing, ViTConfig
from patchloom.store.hub import is_downloaded
from patchloom.vision.model import ImageModel

DEFAULT = "facebook/dinov2-small"
SCRATCH = "scratch"
_SCRATCH_SIDE = 64


@dataclass(frozen=True)
class Prepared(Photos):
    """Readable photos, decoded and embedded once for all fits. A subset shares the arrays, and indexes them by row."""

    backbone: ImageModel = field(kw_only=True)
    embeddings: np.ndarray = field(kw_only=True)  # indexed by the table's `row`; empty if training from scratch
    pixels: np.ndarray | None = field(kw_only=True)  # indexed the same way, in a file on disk
    unread: list[str] = field(kw_only=True)

    def __getitem__(self, rows: np.ndarray) -> "Prepared":
        part = super().__getitem__(rows)
        return replace(self, items=part.items, table=part.table)


class Examples(NamedTuple):
    """The photos that a network is fine-tuned on."""

    pixels: list[np.ndarray]
    classes: np.ndarray
    held_out: np.ndarray  # the rows that calibrate the probabilities


def open_backbone(name: Any, image_size: Any, photos: Photos) -> Checkpoint:
    """The backbone has no head, and sees the whole photo, since a crop could hide a defect at the edge."""
    if name == SCRATCH:
        size = _size(image_size, _SCRATCH_SIDE**2, 8, photos)
        patch = max(1, round((size[0] * size[1]) ** 0.5 / 8))
        size = _whole_patches(size, patch)
        config = ViTConfig(EncoderConfig(96, depth=4, heads=3, hidden=192), patch, (size[0] // patch, size[1] // patch))
        return Checkpoint(SCRATCH, None, config, Preprocessing(size, size, 2, (0.5,) * 3, (0.25,) * 3), ())
    if name == "auto":
        name = DEFAULT
        note(f"the backbone is {name}" + ("" if is_downloaded(name) else ", which is now downloaded once (88 MB)"))
    checkpoint = open_checkpoint(name).unoptimized().headless()
    patch, settings = checkpoint.config.patch, checkpoint.preprocessing
    size = _whole_patches(_size(image_size, settings.size[0] * settings.size[1], patch, photos), patch)
    check_limit("tokens in an image", size[0] * size[1] // patch**2, MAX_TOKENS, "use a smaller image_size")
    return replace(checkpoint, preprocessing=replace(settings, size=size, resize=size))


def _size(asked: Any, area: int, patch: int, photos: Photos) -> tuple[float, float]:
    """Height and width. By default the backbone's own number of pixels, in the shape of the typical photo."""
    if asked != "auto":
        text = "x".join(map(str, asked)) if isinstance(asked, tuple | list) else str(asked)
        if not (match := re.fullmatch(r"([1-9]\d{0,3})(?: *[xX×] *([1-9]\d{0,3}))?", text.strip())):
            raise InputError(f"image_size is {asked!r}; give a side in pixels (224), or height and width (224x336)")
        return int(match[1]), int(match[2] or match[1])
    shapes = []
    for item in photos.items[:: 1 + len(photos) // 16]:
        try:
            shapes.append(np.divide(*open_image(item).size))
        except InputError:  # `prepare` reports unreadable photos
            continue
    wide = float(np.clip(np.median(shapes or [1]), patch**2 / area, area / patch**2))
    return (area / wide) ** 0.5, (area * wide) ** 0.5


def _whole_patches(size: tuple[float, float], patch: int) -> tuple[int, int]:
    height, width = (max(1, round(side / patch)) * patch for side in size)
    return height, width


def prepare(photos: Photos, backbone: ImageModel, with_pixels: bool) -> Prepared:
    settings, trained = backbone.checkpoint.preprocessing, backbone.checkpoint.weights is not None
    embeddings = np.zeros((len(photos), backbone.checkpoint.config.encoder.width * trained), np.float32)
    passes: list[tuple[np.ndarray, Any]] = [(embeddings, _embedded(photos.items, backbone))] if trained else []
    pixels, unread = None, {}
    if with_pixels:
        with tempfile.TemporaryFile() as file:  # the memory map stays valid after the file is closed
            pixels = np.memmap(file, np.uint8, "w+", shape=(len(photos), *settings.size, 3))
        decoded = overlapped(partial(pixels_or_error, settings=settings), photos.items, min(8, os.cpu_count() or 1))
        passes.append((pixels, tracked(decoded, len(photos), "Reading", backbone.progress)))
    with few_notes():
        for target, outcomes in passes:
            for row, outcome in enumerate(outcomes):
                if isinstance(outcome, InputError):
                    unread[row] = str(outcome)
                else:
                    target[row] = outcome
    if len(unread) == len(photos):
        raise InputError(f"no image could be read: {unread[0]}")
    table = photos.table.assign(row=np.arange(len(photos)))
    causes = list(unread.values())
    whole = Prepared(photos.items, table, backbone=backbone, embeddings=embeddings, pixels=pixels, unread=causes)
    return whole[np.setdiff1d(table["row"], list(unread))]


def _embedded(items: list[Any], backbone: ImageModel) -> Iterable[Any]:
    """Under torchrun each worker embeds a share."""
    team = sys.modules["patchloom.training.team"].current_team() if "patchloom.training.team" in sys.modules else None
    if team is None:  # the team module is looked up, not imported, since fitting a head must not load torch
        return backbone.outcomes(items)
    rows = np.zeros((len(items), backbone.checkpoint.config.encoder.width), np.float32)
    mine = slice(team.rank, None, team.size)
    for row, outcome in zip(rows[mine], backbone.outcomes(items[mine]), strict=True):
        row[:] = np.nan if isinstance(outcome, InputError) else outcome
    team.add_up(rows)
    return (next(backbone.outcomes([item])) if np.isnan(row[0]) else row for item, row in zip(items, rows, strict=True))
