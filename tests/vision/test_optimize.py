"""Token merging, int8, `optimize` and `export`."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import marked, picture, python, waves
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import softmax

import patchloom
from patchloom import InputError, nn
from patchloom.nn.int8 import measure_ranges, to_int8
from patchloom.reading.formats.images import preprocess
from patchloom.runtime import graphs
from patchloom.vision.model import ImageModel
from patchloom.vision.optimizing import Agreement, chances_of_change, in_int8

TIMM = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def encoders(merge):
    torch.manual_seed(0)
    config = nn.EncoderConfig(32, len(merge) + 1, 2)
    plain, merging = nn.Encoder(config), nn.Encoder(replace(config, merge=merge))
    merging.load_state_dict(plain.state_dict())
    return plain, merging


def varied(count):
    random = np.random.default_rng(0)
    return [np.kron(random.integers(256, size=(2, 3, 3)), np.ones((16, 16, 1))).astype(np.uint8) for _ in range(count)]


@pytest.fixture(scope="module")
def optimized(tiny_checkpoint):
    checkpoint = in_int8(patchloom.load(tiny_checkpoint), varied(40))
    return ImageModel(replace(checkpoint.merging((0.4,)), second_look=0.2))


@given(st.lists(st.integers(1, 6), min_size=2, max_size=8))
@torch.no_grad()
def test_merging_copies_changes_nothing_since_attention_weighs_by_size(copies):
    plain, merging = encoders((1.0, (1 + len(copies)) / (1 + sum(copies)), 1.0))
    distinct = torch.randn(2, 1 + len(copies), 32)
    x = distinct.repeat_interleave(torch.tensor([1, *copies]), 1)
    merged = merging(nn.Tokens(x)).values
    assert merged.shape == distinct.shape
    torch.testing.assert_close(merged[:, 0], plain(nn.Tokens(x)).values[:, 0], atol=1e-4, rtol=0)


def test_merging_trains_and_refuses_what_it_cannot_keep():
    merging, x = encoders((0.6, 0.3))[1], torch.randn(2, 20, 32, requires_grad=True)
    (merging(nn.Tokens(x), keep=1).values * torch.randn(32)).sum().backward()
    assert (x.grad.abs().sum(-1) > 0).all()
    with pytest.raises(InputError, match="no mask"):
        merging(nn.Tokens(x, mask=torch.ones(2, 20, dtype=torch.bool)))
    with pytest.raises(InputError, match="for each of 2 blocks"):
        nn.EncoderConfig(32, 3, 2, merge=(0.5,))


@pytest.mark.parametrize("levels", [127, 63])
@torch.no_grad()
def test_int8_is_close_even_with_a_wild_channel(levels):
    torch.manual_seed(0)
    network, scale = torch.nn.Sequential(torch.nn.Linear(64, 16)), torch.ones(64).index_fill(0, torch.tensor(5), 300)
    network[0].weight /= scale**0.5
    seen, new = torch.randn(2, 500, 64) * scale + 3
    expected = network(new)
    to_int8(network, measure_ranges(network, lambda: network(seen)), levels)
    assert (network[0].weight.dtype, network[0].weight.abs().max()) == (torch.int8, levels)
    assert 0 < (network(new) - expected).std() < 0.03 * expected.std()


def test_an_answer_never_depends_on_the_batch_and_survives_saving(optimized, tmp_path):
    images = varied(70)
    together = optimized.outputs(images)
    np.testing.assert_array_equal(optimized.outputs(images[::-1])[::-1], together)
    np.testing.assert_array_equal([optimized.outputs(images[row])[0] for row in (0, 69)], together[[0, 69]])
    optimized.save(tmp_path)
    np.testing.assert_allclose(patchloom.load(tmp_path).outputs(images[:2]), together[:2], atol=1e-5)
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".json", ".safetensors"]


def test_close_calls_get_the_originals_answer(optimized, tiny_checkpoint):
    images, original = varied(60), patchloom.load(tiny_checkpoint)
    fast = ImageModel(replace(optimized.checkpoint, second_look=0.0)).predict_logits(images)
    margins = np.ptp(np.sort(softmax(fast, 1))[:, -2:], axis=1)
    close = margins < (bound := float(np.median(margins)))
    optimized = ImageModel(replace(optimized.checkpoint, second_look=bound))
    assert 0 < close.sum() < 60
    np.testing.assert_array_equal(
        optimized.predict_logits(images), np.where(close[:, None], original.predict_logits(images), fast)
    )
    exact = [ImageModel(model.checkpoint, "float32").predict_logits(images) for model in (optimized, original)]
    np.testing.assert_array_equal(*exact)


def test_an_optimized_model_runs_without_openvino(optimized, monkeypatch):
    expected = optimized.predict(varied(40))
    monkeypatch.setattr(graphs, "is_available", lambda: False)
    assert (ImageModel(optimized.checkpoint).predict(varied(40)) == expected).mean() > 0.9


def test_a_processor_whose_int8_overflows_gets_narrower_weights():
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("needs x86")
    code = "from patchloom.runtime import graphs; print(graphs.int8_weight_levels())"
    assert python(code, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}).stdout == "63\n"


def test_agreement_and_its_interval():
    found = Agreement.of(np.arange(100) >= 5)
    assert (found.value, found.low, found.high) == pytest.approx((0.95, 0.8882, 0.9785), abs=1e-4)  # Wilson's
    random = np.random.default_rng(0)
    logits = 3 * random.standard_normal((3000, 20))
    noisy = logits + 0.3 * random.standard_normal(logits.shape)
    changed = noisy.argmax(1) != logits.argmax(1)
    margin, true_margin = (np.ptp(np.sort(softmax(each, 1))[:, -2:], axis=1) for each in (noisy, logits))
    assert 0.7 < chances_of_change(margin, np.where(changed, -1, 1) * true_margin).mean() / changed.mean() < 1.4


def test_optimize_from_the_command_line(cli, tiny_checkpoint, tmp_path):
    for number, image in enumerate(varied(20)):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    arguments = "optimize", tiny_checkpoint, tmp_path / "*.png", "--out", tmp_path / "fast"
    status, output, _ = cli(*arguments, "--json", "--time-limit", 8)
    result = json.loads(output)
    assert (status, result["agreement"]["count"], "10 photos are too few to tell" in result["notes"][-1]) == (
        0,
        10,
        True,
    )
    assert len(patchloom.load(tmp_path / "fast").predict(varied(2))) == 2
    assert cli(*arguments, "--agreement", 97)[0] == 2
    with pytest.raises(InputError, match="1 different, readable photos are too few"):
        patchloom.optimize(tiny_checkpoint, [picture()] * 50)


def test_optimize_keeps_the_agreement_on_real_photos_that_it_has_not_seen(hub, real_data):
    files, original = sorted((real_data("imagenet_sample") / "images").iterdir()), patchloom.load(hub(TIMM))
    result = patchloom.optimize(original, files[::4], 0.9, time_limit=25)
    assert result.agreement.value >= 0.9
    assert result.model.checkpoint.optimized
    assert (result.model.predict(files[2::4]) == original.predict(files[2::4])).mean() > 0.85


def exported(model, tmp_path):
    import onnxruntime

    patchloom.export(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    about = json.loads(session.get_modelmeta().custom_metadata_map["patchloom"])
    return lambda x: session.run(None, {session.get_inputs()[0].name: x}), about


def test_export_an_image_model(tiny_checkpoint, tmp_path):
    model, images = patchloom.load(tiny_checkpoint, precision="float32"), marked(6)[0]
    run, about = exported(model, tmp_path)
    probabilities, embeddings = run(
        np.stack([preprocess(Image.fromarray(x), model.checkpoint.preprocessing) for x in images])
    )
    np.testing.assert_allclose(probabilities, model.predict_proba(images), atol=1e-4)
    np.testing.assert_allclose(embeddings, model.embed(images), atol=1e-4)
    assert (about["classes"], about["size"]) == (["cat", "=cmd()", "dog, hound"], [32, 48])


@pytest.mark.parametrize("kind", ["classifier", "causal regressor", "forecaster"])
def test_export_a_sensor_model(classifier, forecaster, tmp_path, kind):
    X = waves(6, forecaster.context_ if kind == "forecaster" else 64, seed=1)[0].astype(np.float32)
    if kind == "causal regressor":
        model = patchloom.Regressor(causal=True, patch=12, stride=5, mix_channels=False, steps=10).fit(X, np.arange(6))
    else:
        model = classifier if kind == "classifier" else forecaster
    X[2, 0, 5:30] = np.nan
    expected = model.predict_proba(X) if kind == "classifier" else model.predict(X)
    run, about = exported(model, tmp_path)
    np.testing.assert_allclose(run(X[:5])[0], expected[:5], atol=1e-3)
    assert about["channels"] == model.channels_


def test_export_refuses_another_suffix(cli, tiny_checkpoint, tmp_path):
    status, _, errors = cli("export", tiny_checkpoint, "--out", tmp_path / "a.txt")
    assert (status, "ends in .onnx" in errors, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("count", [1, 5, 70])
def test_the_gpu_gives_what_the_processor_gives(tiny_checkpoint, optimized, count):
    images = varied(count)
    expected = patchloom.load(tiny_checkpoint, precision="float32", device="cpu").predict_proba(images)
    for precision, tolerance in ("float32", 1e-4), ("auto", 0.05):
        got = patchloom.load(tiny_checkpoint, precision=precision, device="cuda").predict_proba(images)
        np.testing.assert_allclose(got, expected, atol=tolerance)
    merging = ImageModel(optimized.checkpoint, device="cuda")
    np.testing.assert_allclose(merging.embed(images)[-1], merging.embed(images[-1])[0], atol=1e-6)
