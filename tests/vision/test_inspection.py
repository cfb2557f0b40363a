"""Visual inspection from good photos alone, classifiers that read patches, and deep photos. The parts are simulated."""

import io
import json
import pickle
import shutil
import struct
import zlib

import numpy as np
import pandas as pd
import parts
import pytest
import torch
from helpers import python
from PIL import Image
from sklearn.metrics import roc_auc_score

import patchloom
from patchloom import ImageAnomalyDetector, ImageClassifier, InputError
from patchloom.reading.formats.images import decode, open_image
from patchloom.reading.labelled.inspections import as_inspection
from patchloom.runtime import graphs
from patchloom.runtime.nearest import Search
from patchloom.vision.inspection.thresholds import outlying, threshold_for
from patchloom.vision.patches import features, memory


def plates(count, seed=0, spot=False, size=(32, 48)):
    """Grey noise, with a red spot of 8 pixels at (y 8, x 24) if asked."""
    photos = np.random.default_rng(seed).integers(127, 130, (count, *size, 3), np.uint8)
    if spot:
        photos[:, 8:16, 24:32] = 255, 0, 0
    return photos


def write(folder, photos, names=None):
    folder.mkdir(parents=True, exist_ok=True)
    for number, photo in enumerate(photos):
        Image.fromarray(photo).save(folder / (names or "{:03}.png").format(number))
    return folder


@pytest.fixture(scope="module")
def detector(tiny_checkpoint):
    return ImageAnomalyDetector(tiny_checkpoint, bank_size=128, precision="float32").fit(plates(40))


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    """As MVTec AD is: the same names in every folder."""
    root, mask = tmp_path_factory.mktemp("plates"), np.zeros((6, 32, 48), np.uint8)
    mask[:, 8:16, 24:32] = 255
    write(root / "train/good", plates(30)), write(root / "test/good", plates(10, 1))
    write(root / "test/spot", plates(6, 2, True)), write(root / "ground_truth/spot", mask, "{:03}_mask.png")
    return root


def unit(random, *shape):
    vectors = random.standard_normal(shape).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.mark.parametrize("compiled", [True, False])
def test_the_search_finds_what_brute_force_does(compiled, monkeypatch):
    monkeypatch.setattr(graphs, "is_available", lambda: compiled)
    random = np.random.default_rng(0)
    tokens, bank, over = unit(random, 2, 900, 16), unit(random, 2, 3000, 16), random.random((2, 3000)) < 0.5
    expected = np.square(tokens[:, :, None] - bank[:, None]).sum(-1) / 2 + 9 * over[:, None]
    distances, places = Search(bank, True, "cpu", placed=True).with_places(tokens, over)
    np.testing.assert_allclose(distances, expected.min(-1), atol=1e-5)
    assert (places == expected.argmin(-1)).mean() > 0.999
    assert np.abs(Search(bank, False, "cpu")(bank[:, :50])).max() < 5e-3


def test_held_out_distances_are_those_to_a_bank_without_the_photo(tiny_checkpoint):
    photos = ImageAnomalyDetector(tiny_checkpoint, precision="float32").prepare(plates(4))
    bank = memory.fill_bank(photos.features, rows := np.arange(4), 20, np.random.default_rng(0))
    found = memory.held_out(photos.features, bank, rows, rows, lambda *own: own)
    for row, (tokens, distances) in found.items():
        others = bank.without(np.array([row])).entries
        np.testing.assert_allclose(distances, (1 - tokens @ others.mT).min(-1).mean(0), atol=1e-5)
    assert len(found) == 4


@pytest.mark.parametrize("count", [8, 300])
def test_a_threshold_keeps_its_share_of_false_alarms(count):
    random = np.random.default_rng(count)
    alarms = [
        random.lognormal(-2, 0.2, 200) > threshold_for(random.lognormal(-2, 0.2, count), 0.02) for _ in range(300)
    ]
    assert 0.005 < np.mean(alarms) < 0.025
    assert outlying(np.append(random.lognormal(-2, 0.2, 40), 2)).tolist() == [False] * 40 + [True]


def test_scores_verdicts_and_maps(detector, tmp_path):
    good, bad = plates(20, 1), plates(5, 2, True)
    assert (detector.predict(good).mean() < 0.1, detector.predict(bad).all()) == (True, True)
    turned = Image.fromarray(bad[0]).resize((96, 64)).transpose(Image.Transpose.ROTATE_90)
    (exif := Image.Exif())[0x0112] = 6
    turned.save(tmp_path / "turned.png", exif=exif)
    heat = detector.anomaly_map(tmp_path / "turned.png")
    y, x = np.unravel_index(heat.argmax(), heat.shape)
    assert (heat.shape, 16 <= y < 32, 48 <= x < 64) == ((64, 96), True, True)
    row = detector.annotate(tmp_path / "turned.png").iloc[0]
    assert (row["alarm"], row["x"], row["y"]) == (True, 56, 24)
    assert detector.explain(good[0]).heatmap.max() < 0.8 < detector.explain(bad[0]).heatmap.max()
    detector.save(tmp_path / "m")
    for other in patchloom.load(tmp_path / "m", precision="float32"), pickle.loads(pickle.dumps(detector)):
        np.testing.assert_allclose(other.anomaly_score(bad), detector.anomaly_score(bad), rtol=1e-5)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_very_few_photos(count, tiny_checkpoint, caplog):
    model = ImageAnomalyDetector(tiny_checkpoint).fit(plates(count))
    assert model.anomaly_score(plates(3, 1)).max() < model.anomaly_score(plates(3, 2, True)).min()
    assert not model.predict(plates(5, 1)).any()
    assert ("is a guess" if count == 1 else "is extrapolated") in caplog.text


def test_many_photos_keep_the_bank_bounded_and_a_rare_kind_in_it(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(memory, "_POOL", 24 * 10)
    monkeypatch.setattr(features, "_KEPT_BYTES", 2**17)
    photos = np.concatenate([plates(190), plates(10, 1, True)])
    for seed in range(3):
        model = ImageAnomalyDetector(tiny_checkpoint, bank_size=64, random_state=seed).fit(photos)
        assert model.model_.heads["memory.bank"].shape[1] == 128
        assert model.predict(plates(10, 2, True)).mean() < 0.5


def test_a_defect_among_the_good_photos_is_named_and_left_out(tiny_checkpoint, caplog):
    model = ImageAnomalyDetector(tiny_checkpoint).fit([*plates(40), *plates(1, 1, True)])
    assert "left out: image 40" in caplog.text
    assert model.predict(plates(3, 2, True)).all()


def test_tiles_put_each_patch_in_its_place(tiny_checkpoint):
    model = ImageAnomalyDetector(tiny_checkpoint, image_size="256x384").fit(plates(3, size=(256, 384)))
    photo = plates(1, 1, size=(256, 384))[0]
    photo[200:208, 104:112] = 255, 0, 0
    assert model.model_.module.tiles == (2, 2)
    assert model.annotate(photo).loc[0, ["x", "y"]].tolist() == [108, 204]


def test_the_command_reads_mvtecs_layout(cli, tiny_checkpoint, layout, tmp_path):
    model, options = tmp_path / "m", ["--backbone", tiny_checkpoint, "--json", "--report", tmp_path / "r.html"]
    status, output, _ = cli("fit", "detect", layout, "--out", model, *options)
    result = json.loads(output)
    assert (status, result["count"], result["split"], result["notes"]) == (0, 16, "the test folder", [])
    assert list(result["scores"]) == ["missed_faults", "false_alarms", "auroc", "pixel_auroc", "peak_on_defect"]
    assert (tmp_path / "r.html").read_text().count("<img") == 3

    loaded, files = patchloom.load(model), sorted((layout / "test").glob("*/*"))
    masks = np.zeros((16, 32, 48), bool)
    masks[10:, 8:16, 24:32] = True
    by_pixel = roc_auc_score(masks.ravel(), np.ravel([loaded.anomaly_map(file) for file in files]))
    assert result["scores"]["pixel_auroc"] == pytest.approx(by_pixel, abs=0.005)
    assert result["scores"]["auroc"] == roc_auc_score(masks.any((1, 2)), loaded.anomaly_score(files))
    for data in layout, layout / "test":
        again = json.loads(cli("evaluate", model, data, "--json", "--out", tmp_path / "rows.csv")[1])
        assert again["scores"] == result["scores"]
    assert patchloom.evaluate(model, tmp_path / "rows.csv")["auroc"] == result["scores"]["auroc"]
    assert "trained on" in cli("evaluate", model, layout / "train")[1]

    (broken := shutil.copytree(layout / "test/spot", tmp_path / "today") / "x.png").write_text("no photo")
    status, output, _ = cli("predict", model, broken.parent)
    assert (status, pd.read_csv(io.StringIO(output))["alarm"].tolist()[:6]) == (1, [True] * 6)
    assert cli("explain", model, files[-1], "--out", tmp_path / "why")[0] == 0
    assert "have no labels" in cli("evaluate", model, broken.parent)[2]
    assert "has no embedding" in cli("embed", model, broken.parent)[2]
    assert "--patch is for recordings" in cli("fit", "detect", layout, "--out", model, "--patch", 4)[2]
    assert "give the share" in cli("fit", "detect", layout, "--out", model, "--false-alarms", "1/day")[2]


@pytest.mark.parametrize(
    ("folders", "good", "tested"),
    [
        (["."], [True], [False]),
        (["2027-01-04", "lot7"], [True, True], [False, False]),
        (["NOK", "OK"], [False, True], [False, False]),
        (["bad", "no defect"], [False, True], [False, False]),
        (["test/def_front", "test/ok_front", "train/ok_front"], [False, True, True], [True, True, False]),
        (["bad/test", "good/test", "good/train"], [False, True, True], [True, True, False]),
        (["test/crack", "train"], [False, True], [True, False]),
    ],
)
def test_which_photos_are_good(folders, good, tested, tmp_path):
    for seed, folder in enumerate(folders):
        write(tmp_path / "photos" / folder, plates(1, seed))
    table = as_inspection(tmp_path / "photos").table
    assert (table["good"].tolist(), table["test"].tolist()) == (good, tested)


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["fine", "scratch"], "name those that do with normal"),
        (["bottle/train/good", "cable/train/good"], "several products"),
        (["test", "train"], "have no labels"),
    ],
)
def test_unclear_folders_are_refused(folders, cause, tmp_path):
    for seed, folder in enumerate(folders):
        write(tmp_path / "photos" / folder, plates(1, seed))
    with pytest.raises(InputError, match=cause):
        as_inspection(tmp_path / "photos")


def test_a_classifier_reads_patches_and_keeps_its_miss_rate(tiny_checkpoint, tmp_path):
    X, y = np.concatenate([plates(40), plates(10, 1, True)]), ["OK"] * 40 + ["spot"] * 10
    result = patchloom.fit_and_score(ImageClassifier(tiny_checkpoint), X, y, out=tmp_path / "m")
    assert list(result.evaluation.scores.items())[:2] == [("missed_faults", 0), ("false_alarms", 0)]
    heat = patchloom.load(tmp_path / "m").explain(plates(1, 2, True)[0]).heatmap
    assert heat[8:16, 24:32].max() == heat.max() > 0.9
    # Here the defects cannot be seen, so only the rule keeps them from passing.
    X, y = plates(120), ["fine"] * 80 + ["flawed"] * 40
    loose, strict = (ImageClassifier(tiny_checkpoint, normal="fine", miss_rate=rate).fit(X, y) for rate in (None, 0.1))
    assert np.mean(strict.predict(plates(100, 3)) == "fine") < 0.3 < np.mean(loose.predict(plates(100, 3)) == "fine")
    with pytest.raises(InputError, match="needs normal"):
        ImageClassifier(tiny_checkpoint, miss_rate=0.1).fit(X, y)


def test_a_backbone_is_compiled_once_and_then_needs_no_torch(tiny_checkpoint, layout, tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHLOOM_CACHE", str(tmp_path / "cache"))
    ImageAnomalyDetector(tiny_checkpoint).fit(plates(3))
    code = f"""
import sys, numpy as np, patchloom
photos = {str(layout / "test")!r}
for name, kind in ("a", patchloom.ImageAnomalyDetector), ("b", patchloom.ImageClassifier):
    kind({str(tiny_checkpoint)!r}).fit(photos if name == "b" else photos + "/good").save({str(tmp_path)!r} + "/" + name)
    model = patchloom.load({str(tmp_path)!r} + "/" + name)
    model.predict(np.zeros((70, 8, 8, 3), np.uint8)), model.explain(photos + "/spot/000.png")
model.embed(photos)
print("torch" in sys.modules)
"""
    done = python(code)
    assert (done.stdout, "compiling" in done.stderr) == ("False\n", False)


def test_export_and_optimize(detector, tmp_path):
    import onnxruntime

    photos = np.concatenate([plates(12, 1), plates(12, 2, True)])
    patchloom.export(detector, tmp_path / "m.onnx")
    scores, maps = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"pixels": photos})
    np.testing.assert_allclose(scores, detector.anomaly_score(photos), atol=1e-4)
    assert maps.shape == (24, 4, 6)
    patchloom.optimize(detector, photos, time_limit=10).model.save(tmp_path / "fast")
    assert (patchloom.load(tmp_path / "fast").predict(photos) == detector.predict(photos)).mean() > 0.9


def colour_png(pixels):
    """16-bit colour, which Pillow cannot write."""
    chunk = lambda body: struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))  # noqa: E731
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    head = b"IHDR" + struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(head) + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")


def test_twelve_bits_keep_their_contrast_in_grey_and_in_colour(tmp_path):
    pixels = np.random.default_rng(0).integers(4096, size=(8, 9, 3)).astype(np.uint16)
    Image.fromarray(pixels[..., 0]).save(tmp_path / "grey.png")
    (tmp_path / "colour.png").write_bytes(colour_png(pixels))
    np.testing.assert_allclose(
        np.asarray(open_image(tmp_path / "grey.png"))[..., 0], pixels[..., 0] / 4095 * 255, atol=0.51
    )
    np.testing.assert_allclose(np.asarray(open_image(tmp_path / "colour.png")), pixels / 4095 * 255, atol=0.51)


@pytest.mark.parametrize("kind", [np.uint16, np.int32, np.float32])
def test_a_thermal_camera_keeps_one_range_for_all_photos(kind, tiny_checkpoint, tmp_path):
    def frames(level, seed):
        found = (level + 25 * plates(8, seed)[..., 0].astype(float)) * (1 if kind == np.uint16 else 10)
        found[:, 0, 0] = 0  # a dead pixel
        return np.repeat(np.repeat(found, 2, 1), 2, 2).astype(kind)

    write(tmp_path / "x/cool", frames(29_000, 0), "{}.tif"), write(tmp_path / "x/warm", frames(29_300, 1), "{}.tif")
    ImageClassifier(tiny_checkpoint).fit(tmp_path / "x").save(tmp_path / "m")
    model = patchloom.load(tmp_path / "m")
    cool, warm = (
        decode(tmp_path / f"x/{name}/0.tif", model.checkpoint.preprocessing).pixels for name in model.classes_
    )
    assert (warm.mean() - cool.mean() > 100, cool[4:].std() > 3) == (True, True)
    assert model.predict([*frames(29_000, 2), *frames(29_300, 3)]).tolist() == ["cool"] * 8 + ["warm"] * 8
    with pytest.raises(InputError, match="holds 8-bit values, but the model was fitted on"):
        model.predict(plates(1))


def test_washers_with_the_default_backbone(hub):
    hub("facebook/dinov2-small")
    model = ImageAnomalyDetector().fit([parts.washer(seed)[0] for seed in range(24)])
    assert model.predict([parts.washer(seed)[0] for seed in range(30, 42)]).sum() <= 1
    for seed, defect in enumerate(parts.DEFECTS, 50):
        photo, mask = parts.washer(seed, defect)
        row = model.annotate(photo).iloc[0]
        assert (row["alarm"], np.abs(np.argwhere(mask) - [row["y"], row["x"]]).max(1).min() <= 16) == (True, True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_same_scores(detector):
    on_gpu = type(detector.model_)(detector.model_.checkpoint, "float32", "cuda")
    np.testing.assert_allclose(on_gpu.anomaly_score(plates(9, 1)), detector.anomaly_score(plates(9, 1)), atol=1e-4)
