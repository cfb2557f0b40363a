import math

import numpy as np
import pytest
import torch

from patchloom import InputError, nn, patch_embed, patchify
from patchloom.patches import kernel_to_projection


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("name", "sizes", "tokens", "parameters"),
    [
        ("B/16", (768, 12, 12), 196, 86_567_656),
        ("B/32", (768, 12, 12), 49, 88_224_232),
        ("L/16", (1024, 24, 16), 196, 304_326_632),
        ("H/14", (1280, 32, 16), 256, 632_045_800),
        ("Ti/16", (192, 12, 3), 196, 5_717_416),
        ("S/16", (384, 12, 6), 196, 22_050_664),
    ],
)
def test_presets(name, sizes, tokens, parameters):
    with torch.device("meta"):
        vit = nn.ViT.preset(name, classes=1000)
    encoder = vit.config.encoder
    assert (encoder.width, encoder.depth, encoder.heads) == sizes
    assert vit.tokenizer.positions.shape[1] == tokens + 1
    assert count(vit) == parameters
    assert name != "B/16" or count(vit.tokenizer.projection) == 590_592


def test_vit_follows_its_equations():
    vit = nn.ViT(nn.ViTConfig(nn.EncoderConfig(8, 2, 2), patch=4, grid=(2, 3), classes=5)).double()
    for parameter in vit.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    w = {name: tensor.numpy() for name, tensor in vit.state_dict().items()}
    image = np.random.default_rng(0).normal(size=(1, 8, 12, 3))

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(x, name):
        standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return standard * w[f"{name}.weight"] + w[f"{name}.bias"]

    patches = patch_embed(
        image, 4, kernel_to_projection(w["tokenizer.projection.weight"]), w["tokenizer.projection.bias"]
    )
    z = np.vstack([w["tokenizer.class_token"][0], patches[0]]) + w["tokenizer.positions"][0]
    for block in ("encoder.blocks.0", "encoder.blocks.1"):
        q, k, v = np.split(linear(norm(z, f"{block}.attention_norm"), f"{block}.attention.qkv"), 3, 1)
        heads = []
        for head in (slice(0, 4), slice(4, 8)):
            weights = np.exp(q[:, head] @ k[:, head].T / math.sqrt(4))
            heads.append(weights / weights.sum(1, keepdims=True) @ v[:, head])
        z = z + linear(np.hstack(heads), f"{block}.attention.out")
        hidden = linear(norm(z, f"{block}.mlp_norm"), f"{block}.expand")
        assert hidden.shape[1] == 4 * 8
        z = z + linear(hidden * (1 + np.vectorize(math.erf)(hidden / math.sqrt(2))) / 2, f"{block}.contract")
    expected = linear(norm(z, "encoder.norm")[0], "head")
    np.testing.assert_allclose(vit(torch.tensor(image).permute(0, 3, 1, 2)).detach()[0], expected, atol=1e-10)


def test_vit_refuses_channels_last_and_classifying_with_no_head():
    vit = nn.ViT.preset("Ti/16", classes=0, image_size=32)
    assert vit.embed(torch.zeros(1, 3, 32, 64)).shape == (1, 192)
    with pytest.raises(InputError, match=r"\(B, 3, H, W\)"):
        vit.embed(torch.zeros(1, 32, 32, 3))
    with pytest.raises(InputError, match="no classification head"):
        vit(torch.zeros(1, 3, 32, 32))


@pytest.mark.parametrize(("pad", "tokens"), [("drop", 40), ("left", 41)])
def test_a_linear_token_is_patch_times_w_plus_b(pad, tokens):
    tokenizer, x = nn.LinearTokenizer(25, 7, stride=12, pad=pad), torch.randn(2, 3, 500)
    weight, bias = (parameter.detach().numpy() for parameter in tokenizer.parameters())
    result = tokenizer(x)
    assert count(tokenizer) == 25 * 7 + 7
    assert result.values.shape == (2, 3, tokens, 7)
    expected = np.nan_to_num(patchify(x.numpy(), 25, 12, pad)) @ weight.T + bias
    np.testing.assert_allclose(result.values.detach(), expected, atol=1e-5)
    assert result.time[-1] == (500 if pad == "left" else 493)
    assert result.source.flatten().tolist() == [0, 1, 2]


@pytest.mark.parametrize("kind", [nn.LinearTokenizer, nn.ConvTokenizer])
def test_no_later_sample_touches_a_token(kind):
    tokenizer, x = kind(16, 8, stride=8), torch.randn(1, 2, 64)
    changed = x.clone()
    changed[..., 32:] += 5
    before, after = tokenizer(x), tokenizer(changed)
    same = (before.values == after.values).all(-1)[0, 0]
    assert same.tolist() == (before.time <= 32).tolist()


def test_revin_ignores_missing_samples_and_reverses():
    x = torch.randn(3, 2, 50, dtype=torch.float64) * 0.01 + 1e6
    x[0, 0, :20], x[1, 1, 7] = torch.nan, torch.inf
    revin = nn.RevIN()
    standard, statistics = revin(x)
    clean = np.where(x.isfinite(), x, np.nan)
    np.testing.assert_allclose(statistics.mean[..., 0], np.nanmean(clean, -1), rtol=1e-14)
    np.testing.assert_allclose(statistics.spread[..., 0], np.nanstd(clean, -1), rtol=1e-6)
    np.testing.assert_allclose(revin.restore(standard, statistics), clean, rtol=1e-14)


def test_masked_tokens_change_nothing():
    encoder, values = nn.Encoder(nn.EncoderConfig(8, 2, 2)), torch.randn(1, 6, 8)
    mask = torch.tensor([[False, True, True, False, True, True]])
    with_masked = encoder(nn.Tokens(values.where(mask[..., None], torch.nan), mask=mask)).values[mask]
    torch.testing.assert_close(with_masked, encoder(nn.Tokens(values[mask][None])).values[0])


def test_rotary_attention_sees_only_distances_even_late_in_a_stream():
    encoder, values, time = (
        nn.Encoder(nn.EncoderConfig(8, 1, 2, rotary=True)),
        torch.randn(2, 5, 8),
        torch.arange(5) * 7,
    )
    early = encoder(nn.Tokens(values, time)).values
    torch.testing.assert_close(encoder(nn.Tokens(values, time + 2**34)).values, early, atol=1e-4, rtol=0)
    assert not torch.allclose(encoder(nn.Tokens(values, time * 2)).values, early, atol=1e-3)


@pytest.mark.parametrize("mix", [False, True])
@pytest.mark.parametrize("tokenizer", ["linear", "conv"])
def test_channels_meet_only_when_mixed(mix, tokenizer):
    model = nn.PatchTST(
        channels=6, context=1000, horizon=24, patch=50, stride=50, mix_channels=mix, tokenizer=tokenizer
    )
    x = torch.randn(2, 6, 1000)
    changed = x.clone()
    changed[:, 0] = torch.sin(torch.arange(1000) / 9)
    assert model(x).shape == (2, 6, 24)
    assert torch.equal(model(x)[:, 1:], model(changed)[:, 1:]) != mix


def test_a_token_knows_its_sensor_and_its_time():
    model, x = nn.PatchTST(2, 32, 4, patch=8), torch.randn(1, 1, 32).expand(1, 2, 32)
    assert not torch.allclose(model(x)[:, 0], model(x)[:, 1])
    placed = model.time_positions(nn.Tokens(torch.zeros(1, 4, 32))).values[0]
    assert len(placed.unique(dim=0)) == 4


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.PatchTST(3, 50, 5, patch=8),
        lambda: nn.WindowTransformer(3, 50, 5, patch=8),
        lambda: nn.WindowTransformer(3, 50, 5, patch=8, mix_channels=False, tokenizer="linear"),
    ],
)
def test_constant_and_missing_input_gives_finite_gradients_and_spares_the_other_cases(build):
    model, x = build(), torch.randn(4, 3, 50)
    clean = model(x)
    x[0, 0], x[1, 1, 10:30], x[2, 2, 5] = 0.1, torch.nan, torch.inf
    output = model(x)
    output.sum().backward()
    assert output.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    torch.testing.assert_close(output[3], clean[3])


def test_a_constant_forecasts_as_that_constant():
    assert (nn.PatchTST(1, 50, 5, patch=8)(torch.full((1, 1, 50), 0.1)) == 0.1).all()


def test_too_many_tokens_are_refused():
    with pytest.raises(InputError, match=r"20,000 tokens.*16,384"):
        nn.PatchTST(100, 200, 1, patch=1, mix_channels=True)
