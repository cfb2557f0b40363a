"""Cutting images and signals into patches, in NumPy alone."""

from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from patchloom.errors import InputError, check_choice

Pad = Literal["drop", "left"]

# Patches are gathered into one reused buffer of about this many values: it stays in the processor's cache,
# yet is tall enough for the matrix product to run at full speed.
_BUFFER_VALUES = 2**20


def patch_embed(image: ArrayLike, patch_size: int, W_proj: ArrayLike, bias: ArrayLike) -> np.ndarray:
    """Project each P×P patch of (B, H, W, C) images to a token: (B, N, D), float64.

    Patches come in raster order and are flattened by row, column, then channel, so `W_proj` is (P·P·C, D).
    Leftover rows at the bottom and columns at the right are dropped.

    >>> patch_embed(np.ones((1, 4, 6, 3)), 2, np.ones((12, 5)), np.zeros(5)).shape
    (1, 6, 5)
    """
    images, weight, offset = _real("image", image), _real("W_proj", W_proj), _real("bias", bias)
    if images.ndim != 4:
        raise InputError(f"image must have shape (B, H, W, C), got {images.shape}; for one image pass image[None]")
    batch, height, width, channels = images.shape
    size = _whole("patch_size", patch_size)
    context = f"an image of shape (B, H, W, C) = {images.shape}"
    if not 1 <= size <= min(height, width):
        raise InputError(f"patch_size must be from 1 to {min(height, width)} for {context}, got {size}")
    flat = size * size * channels
    if weight.ndim != 2 or weight.shape[0] != flat:
        expected = f"(P*P*C, D) = ({flat}, D) for patch_size {size} and {context}"
        raise InputError(f"W_proj must have shape {expected}, got {weight.shape}")
    if offset.shape != weight.shape[1:]:
        raise InputError(f"bias must have shape (D,) = {weight.shape[1:]}, got {offset.shape}")

    rows, columns, dimension = height // size, width // size, weight.shape[1]
    grid = images[:, : rows * size, : columns * size].reshape(batch, rows, size, columns, size, channels)
    patches = grid.swapaxes(2, 3)
    weight = weight.astype(np.float64, copy=False)
    tokens = np.empty((batch, rows * columns, dimension))
    step = max(1, min(batch, _BUFFER_VALUES // max(1, rows * columns * flat)))
    buffer = np.empty((step, *patches.shape[1:]))
    for first in range(0, batch, step):
        count = min(step, batch - first)
        buffer[:count] = patches[first : first + count]
        block = tokens[first : first + count].reshape(count * rows * columns, dimension)
        np.matmul(buffer[:count].reshape(len(block), flat), weight, out=block)
        block += offset
    return tokens


def kernel_to_projection(kernel: ArrayLike) -> np.ndarray:
    """A torch convolution kernel (D, C, P, P) as the `W_proj` of `patch_embed`, (P·P·C, D)."""
    weight = np.asarray(kernel)
    if weight.ndim != 4 or weight.shape[2] != weight.shape[3]:
        raise InputError(f"kernel must have shape (D, C, P, P), got {weight.shape}")
    return weight.transpose(2, 3, 1, 0).copy().reshape(-1, len(weight))


def projection_to_kernel(W_proj: ArrayLike, patch_size: int) -> np.ndarray:
    """The `W_proj` of `patch_embed`, (P·P·C, D), as a torch convolution kernel (D, C, P, P)."""
    weight, size = np.asarray(W_proj), _whole("patch_size", patch_size)
    if size < 1 or weight.ndim != 2 or len(weight) % size**2:
        raise InputError(f"W_proj must have shape (P*P*C, D) with P = {size}, got {weight.shape}")
    return weight.reshape(size, size, -1, weight.shape[1]).transpose(3, 2, 0, 1).copy()


def patch_grid(length: int, patch: int, stride: int, pad: Pad) -> tuple[int, int]:
    """The number of patches in `length` samples, and the padding needed before the first sample."""
    check_choice("pad", pad, ("drop", "left"))
    if _whole("patch", patch) < 1 or _whole("stride", stride) < 1:
        raise InputError(f"patch and stride must be at least 1 sample, got {patch} and {stride}")
    if length < (patch if pad == "drop" else 1):
        raise InputError(f"a signal of {length} samples is shorter than the patch of {patch}; use a shorter patch")
    if pad == "drop":
        return (length - patch) // stride + 1, 0
    count = max(0, -((patch - length) // stride)) + 1
    return count, (count - 1) * stride + patch - length


def patchify(x: ArrayLike, patch: int, stride: int | None = None, pad: Pad = "drop") -> np.ndarray:
    """Cut the last axis into patches: (..., L) -> (..., N, P), as a read-only view.

    `pad="drop"` loses the newest samples that fill no patch. `pad="left"` puts NaN before the oldest sample
    (in a copy), so that the last patch ends on the newest.

    >>> patchify([1, 2, 3, 4, 5], 2, pad="left").tolist()
    [[nan, 1.0], [2.0, 3.0], [4.0, 5.0]]
    """
    signal = _real("x", x)
    if signal.ndim == 0:
        raise InputError("x must have shape (..., L), got a scalar")
    stride = patch if stride is None else stride
    _, padding = patch_grid(signal.shape[-1], patch, stride, pad)
    if padding:
        kind = signal.dtype if signal.dtype.kind == "f" else np.float64
        signal = np.concatenate([np.full((*signal.shape[:-1], padding), np.nan, kind), signal], axis=-1)
    return sliding_window_view(signal, patch, axis=-1)[..., ::stride, :]


def _real(name: str, values: ArrayLike) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, got dtype {array.dtype}")
    return array


def _whole(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise InputError(f"{name} must be a whole number, got {value!r}")
    return int(value)
