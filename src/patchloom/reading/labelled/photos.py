"""Labelled photos, and splits of them that do not leak."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchloom.data.labels import one_per_case, one_spelling, typed
from patchloom.errors import InputError, listed
from patchloom.feedback import note
from patchloom.reading.files import read_table
from patchloom.reading.formats.images import as_images, open_image
from patchloom.reading.options import find_column, require_column
from patchloom.store.paths import (
    IMAGE_SUFFIXES,
    TABLE_SUFFIXES,
    PathLike,
    are_paths,
    class_folders,
    find_files,
    is_path,
)

_PHOTO_NAME = re.compile("|".join(map(re.escape, IMAGE_SUFFIXES)).encode(), re.IGNORECASE)
_MASK_WORDS = r"masks?|gt|ground[ _-]?truth|labels?|seg(mentations?)?|annotations?"
MASK_FOLDER = re.compile(_MASK_WORDS, re.IGNORECASE)
_MASK_NAME = re.compile(rf"(.+?)[ _.-]+(?:{_MASK_WORDS})(?:[ _.-]?\d+)?|(?:{_MASK_WORDS})[ _.-]+(.+)", re.IGNORECASE)


@dataclass(frozen=True)
class Photos:
    items: list[Any]
    table: pd.DataFrame  # a row for each: `label`, `group` (None without groups), `digest` and `mask`

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, rows: np.ndarray) -> "Photos":
        table = self.table.iloc[rows].reset_index(drop=True)
        return replace(self, items=[self.items[row] for row in rows], table=table)

    @property
    def grouped(self) -> bool:
        return self.table["group"].nunique() > 1


def as_photos(
    images: Any,
    y: Any = None,
    groups: Any = None,
    label: str | None = None,
    group: str | None = None,
    unlabelled: str | None = None,
) -> Photos:
    """Images with a label `y` each, class folders, or a manifest with the columns `path`, `label` and maybe `group`.

    `unlabelled` is the label of all the photos of a manifest that has none.
    """
    if isinstance(images, Photos):
        return images
    masks = None
    if y is not None:
        items = as_images(images)
    elif are_paths(images):
        items, y, listed_groups, masks = _read([images] if is_path(images) else images, label, group, unlabelled)
        groups = listed_groups if groups is None else groups
    else:
        raise InputError("images in memory need their labels: pass y")
    if not items:
        raise InputError("there are no images")
    labels, groups = one_per_case("y", y, len(items)), one_per_case("groups", groups, len(items))
    table = pd.DataFrame({"label": labels, "group": groups})
    for name, column in table.items():
        if column.isna().any() and (name == "label" or column.notna().any()):
            lacking = [items[row] if is_path(items[row]) else f"image {row}" for row in np.flatnonzero(column.isna())]
            raise InputError(f"{listed(lacking, 3)} has no {name}")
    table = table.assign(label=one_spelling(table["label"]), group=one_spelling(table["group"]))
    return Photos(items, table.infer_objects().assign(digest=list(map(_digest, items)), mask=masks))


def holds_photos(source: Sequence[PathLike]) -> bool:
    """Whether training data is photos rather than recordings, which may have a few plots beside them."""
    files = find_files(source, (*TABLE_SUFFIXES, *IMAGE_SUFFIXES))
    if len(files) > 1 or files[0].suffix.lower() not in (".csv", ".tsv", ".txt"):
        photos = sum(file.suffix.lower() in IMAGE_SUFFIXES for file in files)
        return photos > 2 * (len(files) - photos)
    with files[0].open("rb") as file:
        if not _PHOTO_NAME.search(file.read(4096).replace(b"\0", b"")):
            return False
    table = read_table(files[0], ["path", "file"]).cells
    column = _path_column(list(table))
    return column is not None and bool(table[column].str.strip().str.lower().str.endswith(IMAGE_SUFFIXES).any())


def _path_column(names: list[str]) -> str | None:
    return find_column("path", names) or find_column("file", names)


def is_manifest(source: Sequence[PathLike]) -> bool:
    return len(source) == 1 and Path(source[0]).is_file() and Path(source[0]).suffix.lower() in TABLE_SUFFIXES


def _read(
    source: Sequence[PathLike], label: str | None, group: str | None, unlabelled: str | None
) -> tuple[list[Any], Any, Any, Any]:
    """The files, and their labels, groups and masks."""
    first = Path(source[0])
    if is_manifest(source):
        as_text = ["path", "file", "mask", (label or "label").casefold(), (group or "group").casefold()]
        table = read_table(first, as_text).cells.dropna(how="all")
        names = list(table)
        paths = table[_path_column(names) or require_column("path", "path", names, str(first))]
        if unlabelled and not label and not find_column("label", names):
            table, names = table.assign(label=unlabelled), [*names, "label"]
        labels = table[require_column("label", label or "label", names, str(first))]
        column = require_column("group", group, names, str(first)) if group else find_column("group", names)

        def file(path: object) -> Path:
            return first.parent / str(path).strip().replace("\\", "/")

        masks = (name := find_column("mask", names)) and [None if pd.isna(path) else file(path) for path in table[name]]
        return list(map(file, paths)), typed(labels).tolist(), column and typed(table[column]).tolist(), masks
    if label or group:
        raise InputError("class folders have no columns; list the photos in a manifest with path, label and group")
    folders = class_folders(without_masks(find_files(source, IMAGE_SUFFIXES)), source)
    if not folders:
        raise InputError(f"{first} has no labels: put the images in a folder per class, or list them in a manifest")
    return list(folders), list(folders.values()), None, None


def _digest(image: Any) -> str:
    """A hash that identifies copies of a photo. Only two blocks of a large file are read."""
    if not is_path(image):
        content = image.tobytes() if hasattr(image, "tobytes") else np.asarray(image).tobytes()
        return hashlib.sha256(content).hexdigest()[:12]
    try:
        with open(image, "rb") as file:
            size, parts = file.seek(0, 2), []
            for start in 0, size // 2:
                file.seek(start)
                parts.append(file.read(2**17))
        return hashlib.sha256(b"".join(parts) + str(size).encode()).hexdigest()[:12]
    except OSError:  # reported when it is decoded
        return str(image)


def masked_stem(mask: Path) -> str:
    """The stem of the photo that a mask is for."""
    name = _MASK_NAME.fullmatch(mask.stem)
    return name[1] or name[2] if name else mask.stem


def without_masks(files: list[Path], quiet: bool = False) -> list[Path]:
    """A mask is named after a photo, or lies in a folder for masks, and shows only a few flat colours."""
    stems, beside = Counter(file.stem for file in files), Counter(file.with_suffix("") for file in files)
    kinds: dict[str, list[Path]] = {}
    for file in files:
        if masked_stem(file) != file.stem and stems[masked_stem(file)]:
            kinds.setdefault("named", []).append(file)
        elif stems[file.stem] > 1 and any(map(MASK_FOLDER.fullmatch, file.parts[-4:-1])):
            kinds.setdefault(f"in {file.parent}", []).append(file)
        elif beside[file.with_suffix("")] > 1:
            kinds.setdefault(f"beside {file.suffix}", []).append(file)
    flat = [group for group in kinds.values() if all(map(_is_flat, group[:: 1 + len(group) // 5]))]
    masks = {file for group in flat for file in group}
    if len(masks) in (0, len(files)):
        return files
    if not quiet:
        note(f"{len(masks):,} masks are left out, such as {listed([min(masks)])}")
    return [file for file in files if file not in masks]


def _is_flat(file: Path) -> bool:
    """Whether nearly every pixel is like its neighbour. A mask's edges may be soft."""
    try:
        pixels = np.asarray(open_image(file))
    except InputError:  # reported when it is decoded
        return False
    return pixels.shape[1] > 1 and bool(np.mean(pixels[:, 1:] == pixels[:, :-1]) > 0.7)
