"""Photos for visual inspection: which are good, which are for testing, and where their masks are."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from patchloom.data.labels import label_key, spelling_key
from patchloom.errors import InputError, listed
from patchloom.reading.formats.images import as_images
from patchloom.reading.labelled.photos import MASK_FOLDER, Photos, as_photos, is_manifest, masked_stem, without_masks
from patchloom.reading.options import as_list
from patchloom.store.paths import IMAGE_SUFFIXES, PathLike, are_paths, find_files, is_path

GOOD = "good"  # the label of photos that come with none
_GOOD_WORDS = re.compile(
    r"\b(good|ok|okay|normal|pass(ed)?|healthy|flawless|nominal|free|(no|non|not|without) ?(defect|fault|anomal)\w*)\b"
)
_NEGATION = re.compile(r"\b(no|non|not)\b ?(good|ok|okay|normal|pass|healthy)")
_SPLIT = re.compile(
    r"(train(ing)?|val(id(ation)?)?|(?P<test>test(ing)?|eval|holdout))([ _-]?(set|data|images|public))?"
)


def means_good(label: Any) -> bool:
    """Whether a class's name says that it has no defect.

    >>> [means_good(name) for name in ("Good", "ok_front", "no-defect", "not ok", "scratch")]
    [True, True, True, False, False]
    """
    words = re.sub(r"[\W_]+", " ", label_key(label)).casefold()
    return bool(_GOOD_WORDS.search(words)) and not _NEGATION.search(words)


def as_inspection(
    images: Any,
    y: Any = None,
    groups: Any = None,
    *,
    scored: bool = False,
    normal: Any = None,
    label: str | None = None,
    group: str | None = None,
) -> Photos:
    """The table also has `good`, `test` (it lies in a test folder) and `mask` (a file, or None).

    Photos with no labels are good ones. To be `scored`, they must say that they are.
    """
    if isinstance(images, Photos):
        return images
    source = None if y is not None or not are_paths(images) else [images] if is_path(images) else list(images)
    tested, masks = None, None
    if source is None:
        if y is None and scored:
            raise InputError("images in memory need their labels: pass y")
        items = as_images(images)
        photos = as_photos(items, [GOOD] * len(items) if y is None else y, groups)
    elif is_manifest(source):
        photos = as_photos(source, None, groups, label, group, unlabelled=None if scored else GOOD)
    elif label or group:
        raise InputError("folders have no columns; list the photos in a manifest with path, label and group")
    else:
        files = without_masks(found := find_files(source, IMAGE_SUFFIXES), quiet=True)
        labels, tested = _from_folders(files, source, scored, normal)
        photos, masks = as_photos(files, labels, groups), _masks(files, sorted(set(found) - set(files)))
    table = photos.table.assign(good=_good(photos.table["label"], normal, scored), test=tested or False)
    table["mask"] = table.get("mask") if masks is None else masks
    return replace(photos, table=table)


def _good(labels: pd.Series, normal: Any, scored: bool) -> pd.Series:
    names = labels.unique()
    if normal is not None:
        named = set(map(spelling_key, as_list(normal)))
        good = [name for name in names if spelling_key(name) in named]
    else:
        good = [name for name in names if means_good(name) or label_key(name).casefold() in ("0", "false", "no")]
    if not good and (not scored or len(names) > 1):
        raise InputError(f"none of the labels {listed(names)} means a good part; name those that do with normal")
    return labels.isin(good)


def _from_folders(
    files: list[Path], given: Sequence[PathLike], scored: bool, normal: Any
) -> tuple[list[str], list[bool]]:
    """Each photo's label, and whether it is for testing."""
    absolute = [Path(os.path.abspath(file)) for file in files]
    one_folder = len(given) == 1 and Path(given[0]).is_dir()
    root = Path(os.path.abspath(given[0]) if one_folder else os.path.commonpath([file.parent for file in absolute]))
    below = [file.relative_to(root).parts[:-1] for file in absolute]
    by_class = any(map(means_good, {root.name, *(folders[0] for folders in below if folders)}))  # as in good/train
    labels, tested, products = list[str | None](), [], set()
    for folders in below:
        splits = ((at, match) for at, name in enumerate(folders) if (match := _SPLIT.fullmatch(name.lower())))
        at, split = next(splits, (-1, None))
        labels.append(folders[0] if by_class and at > 0 else next(iter(folders[at + 1 :]), None))
        tested.append(bool(split and split["test"]))
        products |= {"/".join(folders[:at])} if at > 0 and not by_class else set()
    if len(products) > 1:
        raise InputError(f"{root} holds several products ({listed(sorted(products))}); name the folder of one")

    named = set(filter(None, labels))
    are_lots = all(re.search(r"\d\d|\D\d", name) for name in named) and not any(map(means_good, named))
    if normal is None and (means_good(root.name) or (are_lots and not scored)) and not any(map(means_good, named)):
        labels = [None] * len(files)  # folders of days, lots or cameras
    if any(label is None and test for label, test in zip(labels, tested, strict=True)) and not means_good(root.name):
        raise InputError(f"the test photos in {root} have no labels: put them in folders such as good and defect")
    own = GOOD if normal is None else as_list(normal)[0]
    if scored and None in labels and not means_good(root.name) and spelling_key(root.name) != spelling_key(own):
        if named or not any(means_good(folder.name) for folder in root.parent.iterdir() if folder.is_dir()):
            raise InputError(f"photos in {root} have no labels: put them in folders such as good and defect")
        own = root.name  # a kind of defect, beside a folder of good photos
    return [label or own for label in labels], tested


def _masks(photos: list[Path], beside: list[Path]) -> list[Path | None]:
    """Masks lie among the photos, or in a folder such as ground_truth near them."""
    masks, folders = list(beside), {Path(os.path.abspath(photo)).parent for photo in photos}
    for near in {parent for folder in folders for parent in folder.parents[:2]}:
        with suppress(OSError, InputError):
            for folder in (path for path in near.iterdir() if MASK_FOLDER.fullmatch(path.name) and path.is_dir()):
                masks += find_files(folder, IMAGE_SUFFIXES)
    stems = Counter(photo.stem for photo in photos)
    by_stem = {masked_stem(mask): mask for mask in masks}
    by_folder = {(mask.parent.name, masked_stem(mask)): mask for mask in masks}
    return [
        by_folder.get((photo.parent.name, photo.stem), by_stem.get(photo.stem) if stems[photo.stem] == 1 else None)
        for photo in photos
    ]
