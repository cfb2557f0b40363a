import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from patchloom import InputError, kernel_to_projection, patch_embed, patchify, projection_to_kernel

random = np.random.default_rng(0)


def by_loops(image, size, weight, bias):
    batch, height, width, channels = image.shape
    tokens = []
    for b in range(batch):
        for top in range(0, height - size + 1, size):
            for left in range(0, width - size + 1, size):
                flat = [
                    float(image[b, top + r, left + c, k])
                    for r in range(size)
                    for c in range(size)
                    for k in range(channels)
                ]
                tokens.append(np.array(flat) @ weight + bias)
    return np.array(tokens).reshape(batch, -1, len(bias))


@given(st.integers(1, 3), st.integers(1, 4), st.integers(0, 6), st.integers(0, 6), st.integers(1, 3), st.integers(1, 5))
def test_patch_embed_equals_plain_loops(batch, size, more_rows, more_columns, channels, width):
    image = random.normal(size=(batch, size + more_rows, size + more_columns, channels))
    weight, bias = random.normal(size=(size * size * channels, width)), random.normal(size=width)
    np.testing.assert_allclose(patch_embed(image, size, weight, bias), by_loops(image, size, weight, bias), atol=1e-12)


@pytest.mark.parametrize(("side", "count"), [(224, 196), (220, 169)])
def test_patch_embed_equals_a_convolution(side, count):
    convolution = torch.nn.Conv2d(3, 5, 16, stride=16).double().requires_grad_(False)
    image = random.normal(size=(17, side, side, 3))  # more than one buffer's worth
    weight = kernel_to_projection(convolution.weight.numpy())
    tokens = patch_embed(image=image, patch_size=16, W_proj=weight, bias=convolution.bias.numpy())
    assert tokens.shape == (17, count, 5)
    expected = convolution(torch.tensor(image).permute(0, 3, 1, 2)).flatten(2).transpose(1, 2)
    np.testing.assert_allclose(tokens, expected, atol=1e-12)
    np.testing.assert_array_equal(projection_to_kernel(weight, 16), convolution.weight)


@pytest.mark.parametrize("kind", [np.uint8, np.int64, np.float32])
def test_any_dtype_and_view_gives_float64_and_is_left_alone(kind):
    image = random.integers(0, 255, (2, 9, 14, 3)).astype(kind)[:, ::-1, ::2]
    weight, bias = random.integers(0, 255, (12, 4)).astype(kind), np.ones(4, kind)
    for array in (image, weight, bias):
        array.flags.writeable = False
    tokens = patch_embed(image, 2, weight, bias)
    assert tokens.dtype == np.float64
    np.testing.assert_array_equal(tokens, by_loops(image, 2, weight.astype(float), bias))


@pytest.mark.parametrize(
    ("image", "size", "weight", "bias", "shown"),
    [
        ((8, 8, 3), 4, (48, 5), (5,), r"\(B, H, W, C\).*\(8, 8, 3\)"),
        ((1, 8, 8, 3), 4, (5, 48), (5,), r"\(48, D\).*\(5, 48\)"),
        ((1, 8, 8, 3), 4, (16, 5), (5,), r"\(48, D\).*\(16, 5\)"),
        ((1, 8, 8, 3), 4, (48, 5), (1,), r"\(5,\).*\(1,\)"),
        ((1, 8, 8, 3), 0, (48, 5), (5,), r"1 to 8.*got 0"),
        ((1, 8, 12, 3), 9, (243, 5), (5,), r"1 to 8.*\(1, 8, 12, 3\)"),
        ((1, 3, 8, 8), 2, (12, 5), (5,), r"\(32, D\).*\(12, 5\)"),
        ((1, 8, 8, 3), 4.0, (48, 5), (5,), "whole number"),
    ],
)
def test_wrong_shapes_are_shown(image, size, weight, bias, shown):
    with pytest.raises(ValueError, match=shown):
        patch_embed(np.zeros(image), size, np.zeros(weight), np.zeros(bias))


@pytest.mark.parametrize(
    ("length", "patch", "stride", "pad", "count"),
    [(1000, 50, 50, "drop", 20), (500, 25, 12, "drop", 40), (500, 25, 12, "left", 41), (4000, 40, None, "drop", 100)],
)
def test_patch_counts(length, patch, stride, pad, count):
    assert patchify(np.zeros((2, 3, length)), patch, stride, pad).shape == (2, 3, count, patch)


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 40))
def test_drop_loses_the_newest_and_left_ends_on_it(patch, stride, extra):
    x = np.arange(patch + extra, dtype=float)
    dropped = patchify(x, patch, stride)
    np.testing.assert_array_equal(dropped, torch.tensor(x).unfold(0, patch, stride))
    assert np.shares_memory(dropped, x)
    ends = np.arange(len(x), patch - stride, -stride)[::-1]
    expected = ends[:, None] - patch + np.arange(patch, dtype=float)
    np.testing.assert_array_equal(patchify(x, patch, stride, "left"), np.where(expected < 0, np.nan, expected))


def test_a_signal_shorter_than_the_patch_is_padded_or_refused():
    np.testing.assert_array_equal(patchify([1, 2], 4, pad="left"), [[np.nan, np.nan, 1, 2]])
    with pytest.raises(InputError, match=r"2 samples.*patch of 4"):
        patchify([1, 2], 4)
