"""Deep photos: 12-bit, thermal and 32-bit pixels, brought to the 8 bits that a network takes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from patchloom.errors import InputError
from patchloom.feedback import note
from patchloom.store.configs import FULL_16_BITS, Levels

_STUCK = 2e-3  # the share of a sensor's pixels that may be dead or stuck, at each end
_HEADROOM = 0.15  # of the range, at each end, so that a hotter or a darker part still looks so


def is_deep(pixels: np.ndarray) -> bool:
    """NumPy's default integers often hold 8-bit values."""
    return pixels.dtype.itemsize > 1 and not (pixels.dtype == np.int64 and 0 <= pixels.min() <= pixels.max() <= 255)


def learn_levels(photos: Iterable[np.ndarray | None]) -> Levels | None:
    """One range for all the photos of a camera. An 8-bit photo is None."""
    ranges, kinds = list[np.ndarray](), list[bool | None]()
    for pixels in photos:
        kinds.append(None if pixels is None else pixels.dtype.kind == "f")
        if pixels is not None and len(some := (flat := pixels.ravel()[:: 1 + pixels.size // 2**18])[np.isfinite(flat)]):
            ranges.append(np.quantile(some.astype(np.float64), [_STUCK, 1 - _STUCK], method="nearest"))
    if not ranges:
        return None
    if {True, False} <= set(kinds):
        raise InputError("some photos hold whole numbers and others floats, so they share no scale; convert one kind")
    low, high, floats = float(np.min(ranges)), float(np.max(ranges)), True in kinds
    white = 1 if floats else FULL_16_BITS.white
    if low >= 0 and white / 2 < high - low and high <= white:  # they use their type's own range
        return None if floats else FULL_16_BITS
    room = _HEADROOM * ((high - low) or 1)
    levels = Levels(low - room if low < 0 else max(0, low - room), high + room, floats, only=None not in kinds)
    note(f"these photos span {low:.6g} to {high:.6g}, so black is {levels.black:.6g} and white {levels.white:.6g}")
    return levels


def check_depth(levels: Levels | None, floats: bool | None) -> None:
    """`floats` is None for an 8-bit photo."""
    if levels is not None and levels.only and floats != levels.floats:
        kinds = {None: "8-bit values", False: "whole numbers of over 8 bits", True: "floats"}
        raise InputError(
            f"it holds {kinds[floats]}, but the model was fitted on {kinds[levels.floats]} from {levels.black:.6g} to "
            f"{levels.white:.6g}; save it as the training photos were"
        )


def eight_bits(pixels: np.ndarray, levels: Levels | None, from_file: bool) -> np.ndarray:
    floats = pixels.dtype.kind == "f"
    check_depth(levels, floats)
    black, white = levels[:2] if levels is not None and levels.floats == floats else _guessed(pixels, from_file)
    exact: Any = np.float64 if pixels.dtype.itemsize > 2 else np.float32
    scaled = (pixels.astype(exact) - black) * exact(255 / (white - black))
    return np.nan_to_num(scaled, copy=False).clip(0, 255).round().astype(np.uint8)


def _guessed(pixels: np.ndarray, from_file: bool) -> tuple[float, float]:
    """Black and white for a model that learned none, from this photo alone."""
    low, high, floats = float(pixels.min()), float(pixels.max()), pixels.dtype.kind == "f"
    if floats and low >= -1e-6 and high <= 1 + 1e-6:
        return 0, 1
    if not floats and low >= 0 and high < 2**16 and (from_file or pixels.dtype.name == "uint16" or high <= 255):
        bits = next(bits for bits in (8, 10, 12, 14, 16) if high < 2**bits)
        if bits < 16 and (from_file or pixels.dtype.name == "uint16"):
            note(f"a 16-bit image that uses only its lowest {bits} bits is read with {2**bits - 1:,} as white")
        return 0, 2**bits - 1
    if not from_file or not np.isfinite(high - low):
        rule = f"a {pixels.dtype} image must lie between 0 and {1 if floats else 255}"
        raise InputError(f"{rule}, but spans {low:.4g} to {high:.4g}; scale it, or pass uint8")
    note(f"a 32-bit image defines no white, so its range, {low:.4g} to {high:.4g}, is taken as black to white")
    return low, high if high > low else low + 1
