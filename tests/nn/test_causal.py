"""The causal torch modules, against plain attention under a full mask."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from patchloom import InputError, nn
from patchloom.nn.attention import View


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return module.double().eval()


def pieces(length, sizes):
    start = 0
    for size in sizes * length:
        if start >= length:
            return
        yield slice(start, start := start + size)


@given(st.integers(1, 400), st.integers(1, 300), st.booleans())
def test_banded_attention_equals_a_full_mask(count, band, holes):
    attention = randomised(nn.Attention(8, 2))
    x, visible = torch.randn(2, count, 8).double(), torch.rand(2, 1, 1, count) > 0.3
    age = torch.arange(count)[:, None] - torch.arange(count)
    allowed = (age >= 0) & (age < band) & (visible if holes else True) | (age == 0)
    query, key, value = attention.qkv(x).view(2, count, 3, 2, 4).permute(2, 0, 3, 1, 4)
    weights = (query @ key.mT / 2).masked_fill(~allowed, -torch.inf).softmax(-1)
    expected = attention.out((weights @ value).transpose(1, 2).flatten(2))
    torch.testing.assert_close(attention(x, View(visible if holes else None, band=band)), expected)


@given(st.lists(st.integers(1, 70), min_size=1, max_size=4), st.sampled_from([8, 3]), st.booleans(), st.booleans())
@torch.no_grad()
def test_a_cache_gives_what_the_whole_signal_gives(sizes, stride, mix, holes):
    network = randomised(nn.NextPatchTransformer(2, 8, stride, band=5, width=8, mix_channels=mix))
    x, cache = torch.randn(2, 2, 90 * stride).double(), nn.Cache()
    if holes:
        x[0, :, 30 * stride + 1 : 34 * stride], x[1, 1, 50] = torch.nan, torch.nan
    parts = [network(x[..., part], cache).error for part in pieces(x.shape[-1], [size * stride for size in sizes])]
    torch.testing.assert_close(torch.cat(parts, 2), network(x).error)


@torch.no_grad()
def test_the_receptive_field_is_layers_times_band():
    encoder = randomised(nn.Encoder(nn.EncoderConfig(8, 3, 2, rotary=True, band=4)))
    x, time = torch.randn(1, 40, 8).double(), torch.arange(40)
    changed = x.clone()
    changed[0, 10, 0] += 1
    moved = (encoder(nn.Tokens(x, time)).values != encoder(nn.Tokens(changed, time)).values).any(-1)[0]
    assert moved.nonzero().flatten().tolist() == list(range(10, 10 + 3 * (4 - 1) + 1))


@torch.no_grad()
def test_only_distances_matter_even_from_sample_two_to_the_forty():
    encoder = randomised(nn.Encoder(nn.EncoderConfig(16, 2, 2, rotary=True, band=9))).float()
    x, time = torch.randn(1, 30, 16), torch.arange(30) * 256
    early = encoder(nn.Tokens(x, time)).values
    torch.testing.assert_close(encoder(nn.Tokens(x, time + 2**40)).values, early, atol=1e-4, rtol=0)
    assert (encoder(nn.Tokens(x, time * 2)).values - early).abs().max() > 1e-3


def test_a_causal_grid_starts_at_the_first_sample():
    from patchloom.nn.tokenizers.signal import cut_causal

    values, mask, time = cut_causal(torch.arange(1.0, 8).view(1, 1, 7), patch=4, stride=2)
    assert values[0, 0].tolist() == [[0, 0, 1, 2], [1, 2, 3, 4], [3, 4, 5, 6]]
    assert (mask[0, 0, 0].tolist(), time.tolist()) == ([False, False, True, True], [2, 4, 6])
    with pytest.raises(InputError, match="whole strides"):
        cut_causal(torch.zeros(1, 1, 7), 4, 2, nn.Cache())


def test_running_normalisation_forgets_a_spike():
    patches = torch.randn(1, 40, 8).double()
    spiked = patches.clone()
    spiked[0, 5, 3] = 1e38
    norm = nn.RunningNorm(memory=16)
    assert norm(spiked)[0].abs().max() <= 50
    torch.testing.assert_close(norm(spiked)[0][:, 22:], norm(patches)[0][:, 22:])
