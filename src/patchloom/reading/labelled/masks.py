"""Telling the masks that come with a set of photos from the photos."""

import re
from collections import Counter
from pathlib import Path

import numpy as np

from patchloom.data.images import open_image
from patchloom.errors import InputError, listed
from patchloom.feedback import note

_WORDS = r"masks?|gt|ground[ _-]?truth|labels?|seg(mentations?)?|annotations?"
_FOLDER = re.compile(_WORDS, re.IGNORECASE)
_NAME = re.compile(rf"(.+?)[ _.-]+(?:{_WORDS})(?:[ _.-]?\d+)?|(?:{_WORDS})[ _.-]+(.+)", re.IGNORECASE)


def without_masks(files: list[Path]) -> list[Path]:
    """A mask is named after a photo, or lies in a folder for masks, and shows only a few flat colours."""
    stems, beside = Counter(file.stem for file in files), Counter(file.with_suffix("") for file in files)
    kinds: dict[str, list[Path]] = {}
    for file in files:
        name = _NAME.fullmatch(file.stem)
        if name and stems[name[1] or name[2]]:
            kinds.setdefault("named", []).append(file)
        elif stems[file.stem] > 1 and any(map(_FOLDER.fullmatch, file.parts[-4:-1])):
            kinds.setdefault(f"in {file.parent}", []).append(file)
        elif beside[file.with_suffix("")] > 1:
            kinds.setdefault(f"beside {file.suffix}", []).append(file)
    flat = [group for group in kinds.values() if all(map(_is_flat, group[:: 1 + len(group) // 5]))]
    masks = {file for group in flat for file in group}
    if len(masks) in (0, len(files)):
        return files
    note(f"{len(masks):,} masks are left out, such as {listed([min(masks)])}")
    return [file for file in files if file not in masks]


def _is_flat(file: Path) -> bool:
    """Whether nearly every pixel is like its neighbour. A mask's edges may be soft."""
    try:
        pixels = np.asarray(open_image(file))
    except InputError:  # reported when it is decoded
        return False
    return pixels.shape[1] > 1 and bool(np.mean(pixels[:, 1:] == pixels[:, :-1]) > 0.7)
