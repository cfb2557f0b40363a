import io
import json
import shutil
import struct
import zlib

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from helpers import ROOT, picture, python
from PIL import Image
from safetensors.numpy import load_file, save_file

import patchloom
from patchloom import InputError, nn
from patchloom.reading.formats.images import open_image, preprocess
from patchloom.runtime import graphs
from patchloom.store.configs import Preprocessing

VIT, TIMM, DINO = (
    "google/vit-base-patch16-224",
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "facebook/dinov2-small",
)


@pytest.fixture(scope="module")
def tiny(tiny_checkpoint):
    return patchloom.load(tiny_checkpoint, precision="float32")


def reopened(image, tmp_path, name="image.png", **options):
    image.save(tmp_path / name, **options)
    return np.asarray(open_image(tmp_path / name))


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("image.png", "image.tiff"):
        np.testing.assert_array_equal(
            reopened(Image.fromarray(np.rot90(picture())), tmp_path, name, exif=exif), picture()
        )


@pytest.mark.parametrize("mode", ["P", "CMYK", "RGBA"])
def test_other_modes_become_rgb(tmp_path, mode):
    assert reopened(Image.new("RGB", (4, 4), "red").convert(mode), tmp_path, "image.tiff")[0, 0].tolist() == [255, 0, 0]


def test_first_frame_white_behind_transparency_and_sixteen_bits_scaled(tmp_path):
    frames = [Image.new("L", (4, 4), shade) for shade in (10, 200)]
    assert reopened(frames[0], tmp_path, "a.gif", save_all=True, append_images=frames[1:])[0, 0].tolist() == [10] * 3
    assert reopened(Image.new("RGBA", (4, 4), (0, 0, 0, 51)), tmp_path)[0, 0].tolist() == [204] * 3
    deep = Image.fromarray(np.array([[0, 257 * 100, 65_535]], np.uint16))
    assert reopened(deep, tmp_path)[0, :, 0].tolist() == [0, 100, 255]


def test_arrays():
    np.testing.assert_array_equal(open_image(picture() / 255), picture())
    assert [open_image(picture(rows, 50)).size for rows in (1, 3)] == [(50, 1), (50, 3)]
    with pytest.raises(InputError, match="between 0 and 1"):
        open_image(picture().astype(np.float32))
    with pytest.raises(InputError, match="channels come first"):
        open_image(picture().transpose(2, 0, 1))


def test_a_thin_strip_is_not_blown_up():
    settings = Preprocessing((224, 224), 256, 3, (0,) * 3, (1,) * 3)
    assert (preprocess(Image.new("RGB", (3_000_000, 1), "white"), settings) == 255).all()


def test_awkward_images_are_upright(real_data):
    folder = real_data("awkward_images")
    for row in pd.read_csv(folder / "expected.csv").itertuples():
        assert open_image(folder / row.file).size == (row.upright_width, row.upright_height), row.file
    upright = [np.asarray(open_image(file).resize((30, 20)), float) for file in (folder / "exif").iterdir()]
    assert max(np.abs(image - upright[0]).mean() for image in upright) < 3


def test_awkward_images_have_the_right_tones(real_data):
    folder = real_data("awkward_images")

    def distance(first, second):
        blurred = (np.asarray(open_image(folder / name).resize((12, 12)), float) for name in (first, second))
        return np.abs(np.subtract(*blurred)).mean()

    for name in [
        "hopper.Lab.tif",
        "hopper.avif",
        "hopper.webp",
        "hopper_lzw.tif",
        "hopper_orientation_6.webp",
        "hopper_rle8.bmp",
    ]:
        assert distance(f"pillow/{name}", "pillow/hopper.bmp") < 5, name
    assert distance("pillow/pil_sample_cmyk.jpg", "pillow/pil_sample_rgb.jpg") < 6
    assert distance("pillow/tiff_strip_cmyk_jpeg.tif", "pillow/pil_sample_rgb.jpg") < 6
    assert distance("pillow/transparent.gif", "pillow/transparent.webp") < 5
    assert distance("pngsuite/tbbn3p08.png", "pngsuite/tbrn2c08.png") < 1
    for name in "tbbn3p08", "tbwn0g16", "basn6a16", "basn4a08":  # their first pixel is clear
        assert open_image(folder / "pngsuite" / f"{name}.png").getpixel((0, 0)) == (255, 255, 255), name
    assert len(np.unique(open_image(folder / "pngsuite/basn0g16.png"))) > 100
    for name in "16bit.cropped.tif", "16bit.MM.cropped.tif":  # 291 to 694, so of 10 bits
        assert open_image(folder / "pillow" / name).getextrema()[0] == (73, 173)


def test_a_checkpoint_matches_transformers_with_and_without_openvino(tiny, tiny_checkpoint, monkeypatch):
    images = [picture(), picture(300, 200), picture(3, 50)]
    inputs = transformers.ViTImageProcessorPil.from_pretrained(tiny_checkpoint)(
        list(map(Image.fromarray, images)), return_tensors="pt"
    )
    expected = transformers.ViTForImageClassification.from_pretrained(tiny_checkpoint)(**inputs).logits.detach()
    np.testing.assert_allclose(tiny.predict_logits(images), expected, atol=1e-4)
    monkeypatch.setattr(graphs, "is_available", lambda: False)
    np.testing.assert_allclose(patchloom.load(tiny_checkpoint).predict_proba(images), expected.softmax(1), atol=1e-4)


def test_positions_are_interpolated_as_transformers_does(tmp_path, tiny_checkpoint):
    config = transformers.ViTConfig.from_pretrained(tiny_checkpoint, image_size=32)
    reference = transformers.ViTModel(config).eval()  # with a pooler, which is ignored
    reference.save_pretrained(tmp_path)
    shutil.copy(tiny_checkpoint / "preprocessor_config.json", tmp_path)
    x = torch.randn(2, 3, 24, 64)
    expected = reference(x, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    torch.testing.assert_close(nn.ViT.from_pretrained(tmp_path).embed(x), expected, atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="no classification head"):
        patchloom.load(tmp_path).predict(picture())


def test_a_stored_grid_that_is_not_square_keeps_its_rows_and_columns(tiny_checkpoint):
    tokenizer = nn.ViT.from_pretrained(tiny_checkpoint).tokenizer.requires_grad_(False)
    tokenizer.positions[0, 1:] = torch.arange(6.0).repeat(4)[:, None]  # the column, on a grid of 4 by 6
    tokens = tokenizer(torch.zeros(1, 3, 64, 48)).values[0, 1:] - tokenizer.projection.bias
    torch.testing.assert_close(tokens[:, 0], torch.arange(6.0).repeat(8))


def test_an_image_gets_the_same_answer_alone_and_in_any_batch(tiny_checkpoint):
    model, images = patchloom.load(tiny_checkpoint), [picture(20 + rows, 30) for rows in range(21)]
    np.testing.assert_array_equal(model.embed(images)[17], model.embed(images[17])[0])


def test_a_saved_image_model_comes_back(tiny, tmp_path):
    tiny.save(tmp_path)
    loaded = patchloom.load(tmp_path, precision="float32")
    np.testing.assert_array_equal(loaded.predict_proba(picture()), tiny.predict_proba(picture()))
    assert loaded.classes_.tolist() == ["cat", "=cmd()", "dog, hound"]


def test_foreign_checkpoints_are_refused_by_name(tiny_checkpoint, tmp_path):
    shutil.copytree(tiny_checkpoint, tmp_path, dirs_exist_ok=True)
    config, weights = json.loads((tmp_path / "config.json").read_text()), load_file(tmp_path / "model.safetensors")

    def refused(cause):
        with pytest.raises(InputError, match=cause):
            patchloom.load(tmp_path).embed(picture())

    save_file(weights | {"vit.registers": np.zeros(3)}, tmp_path / "model.safetensors")
    refused("unknown tensors: registers")
    save_file(
        {name: array for name, array in weights.items() if name != "vit.layernorm.bias"}, tmp_path / "model.safetensors"
    )
    refused("missing tensors: encoder.norm.bias")
    for change, cause in [({"hidden_act": "relu"}, "relu"), ({"model_type": "swin"}, "'swin'.*nn.ViT")]:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        refused(cause)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    refused("Pickled.*safetensors")


def test_a_bad_file_costs_only_its_own_row(cli, tiny, tiny_checkpoint, tmp_path):
    for name in ("a.JPG", "c.jpg", "z.png"):
        Image.fromarray(picture(200, 200)).save(tmp_path / name)
    (tmp_path / "b.jpg").touch()
    (tmp_path / "c.jpg").write_bytes((tmp_path / "c.jpg").read_bytes()[:3000])
    (tmp_path / "d.png").write_text("not a picture")
    header = b"IHDR" + struct.pack(">II5B", 20_000, 20_000, 8, 2, 0, 0, 0)
    png = (tmp_path / "z.png").read_bytes()
    (tmp_path / "e.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])

    status, output, errors = cli("predict", tiny_checkpoint, tmp_path, "--precision", "float32")
    rows = pd.read_csv(io.StringIO(output))
    assert status == 1
    assert list(rows) == ["path", "label", "class_index", "probability", "error"]
    assert [path[-5] for path in rows["path"]] == list("abcdez")
    for error, cause in zip(rows["error"][1:5], ["empty", "truncated", "not an image", "300,000,000"], strict=True):
        assert cause in error
        assert cause in errors
    assert rows["probability"].iloc[-1] == pytest.approx(tiny.predict_proba(tmp_path / "z.png").max(), abs=1e-5)

    assert cli("embed", tiny_checkpoint, tmp_path, "--precision", "float32", "--out", tmp_path / "e.parquet")[0] == 1
    embeddings = pd.read_parquet(tmp_path / "e.parquet")["embedding"]
    assert embeddings.isna().tolist() == [False, True, True, True, True, False]
    np.testing.assert_array_equal(embeddings.iloc[-1], tiny.embed(tmp_path / "z.png")[0])


def test_images_are_scored_from_class_folders(tiny, tmp_path):
    for name in ("cat", "1", "hound"):
        (tmp_path / name).mkdir()
        Image.fromarray(picture()).save(tmp_path / name / "same.png")
    assert patchloom.evaluate(tiny, tmp_path)["accuracy"] == pytest.approx(1 / 3)


WATCHED = """
import atexit, sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request", "os.fork"):
        print("NETWORK", event, file=sys.stderr)
        raise OSError("blocked by the test")
sys.addaudithook(watch)
heavy = "torch", "pandas", "transformers", "openvino_telemetry"
atexit.register(lambda: print("LOADED", [name for name in heavy if sys.modules.get(name)], file=sys.stderr))
from patchloom.cli import main
main()
"""


def test_nothing_is_reported_and_a_warm_run_needs_no_torch(tiny_checkpoint, tmp_path):
    Image.fromarray(picture()).save(tmp_path / "a.png")
    # A bare environment: OpenVINO stays quiet by itself where CI is set.
    environment = {"HOME": str(tmp_path), "PATCHLOOM_CACHE": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    arguments = "predict", tiny_checkpoint, tmp_path / "a.png", "--device", "cpu"
    cold, warm = (python(WATCHED, *arguments, env=environment) for _ in range(2))
    assert cold.returncode == warm.returncode == 0
    assert cold.stdout == warm.stdout
    assert "NETWORK" not in cold.stderr + warm.stderr
    assert "LOADED ['torch']" in cold.stderr
    assert "LOADED []" in warm.stderr


@pytest.mark.parametrize("name", [VIT, DINO])
def test_published_checkpoints_match_transformers(hub, name):
    folder, images = hub(name), [Image.fromarray(picture(333, 501)), Image.fromarray(picture(180, 97))]
    kind = transformers.ViTImageProcessorPil if name == VIT else transformers.BitImageProcessorPil
    inputs, model = kind.from_pretrained(folder)(images, return_tensors="pt"), patchloom.load(name, precision="float32")
    with torch.no_grad():
        if name == VIT:
            expected = transformers.ViTForImageClassification.from_pretrained(folder)(**inputs).logits
            np.testing.assert_allclose(model.predict_logits(images), expected, atol=1e-4, rtol=0)
        else:
            expected = transformers.Dinov2Model.from_pretrained(folder)(**inputs).pooler_output
            np.testing.assert_allclose(model.embed(images), expected, atol=1e-4, rtol=0)


def test_the_timm_checkpoint_matches_timm(hub):
    hub(TIMM)
    reference = json.loads((ROOT / "tests" / "timm_reference.json").read_text())
    logits = patchloom.load(TIMM, precision="float32").predict_logits([picture(*size) for size in reference["sizes"]])
    np.testing.assert_allclose(logits[:, ::25], reference["every_25th_logit"], atol=1e-4, rtol=0)


def test_the_default_path_labels_real_photos(hub, real_data):
    hub(VIT)
    folder = real_data("imagenet_sample")
    truth = pd.read_csv(folder / "labels.csv")[::25]
    rows = patchloom.load(VIT).annotate([folder / file for file in truth["file"]])
    assert (rows["class_index"].to_numpy() == truth["class_index"].to_numpy()).mean() >= 0.75


@pytest.mark.parametrize("kind", ["ViTImageProcessor", "BitImageProcessor"])
@pytest.mark.parametrize("colours", [{}, {"image_mean": 0.4, "image_std": 0.2}])
def test_a_processors_colours_default_as_in_transformers(tiny_checkpoint, tmp_path, kind, colours):

    shutil.copytree(tiny_checkpoint, tmp_path, dirs_exist_ok=True)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": kind, **colours}))
    ours, theirs = patchloom.load(tmp_path).checkpoint.preprocessing, getattr(transformers, f"{kind}Pil")(**colours)
    np.testing.assert_allclose(
        [ours.mean, ours.std], [np.broadcast_to(own, 3) for own in (theirs.image_mean, theirs.image_std)]
    )
