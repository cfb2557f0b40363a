"""Fitting, searching, explaining and resuming, on simulated photos and a tiny checkpoint."""

import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from helpers import frame, marked
from PIL import Image
from sklearn.model_selection import cross_val_score

import patchloom
from patchloom import ImageClassifier, InputError, nn
from patchloom.reading.labelled.photos import as_photos
from patchloom.scoring.splits import photo_folds
from patchloom.vision.model import ImageModel

DINO, VIT = "facebook/dinov2-small", "google/vit-base-patch16-224"


@pytest.fixture
def folders(tmp_path):
    for number, (image, label) in enumerate(zip(*marked(30), strict=True)):
        (tmp_path / "photos" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "photos" / label / f"{number:02}.png")
    return tmp_path / "photos"


@pytest.mark.parametrize(("finetune", "blocks"), [("head", ""), (1, "1"), ("all", "01")])
def test_only_what_is_asked_for_trains(tiny_checkpoint, tmp_path, finetune, blocks):
    model = ImageClassifier(tiny_checkpoint, finetune=finetune, steps=20, precision="float32").fit(*marked(60))
    X, y = marked(40, seed=1)
    assert model.score(X, y) > 0.85
    model.save(tmp_path)
    np.testing.assert_allclose(
        patchloom.load(tmp_path, precision="float32").predict_proba(X), model.predict_proba(X), atol=1e-4
    )
    before, after = (nn.ViT.from_pretrained(folder).state_dict() for folder in (tiny_checkpoint, tmp_path))
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert {name.split(".")[2] for name in moved if ".blocks." in name} == set(blocks)
    assert ("tokenizer.positions" in moved) == (finetune == "all")


def test_from_scratch_with_numbers_for_labels(tmp_path):
    (X, y), (X_new, y_new) = marked(60), marked(40, seed=1)
    model = ImageClassifier("scratch", image_size=(16, 24), steps=60).fit(X, np.where(y == "red", 7, 3))
    model.save(tmp_path)
    for copy in model, patchloom.load(tmp_path), pickle.loads(pickle.dumps(model)):
        assert (copy.predict(X_new) == np.where(y_new == "red", 7, 3)).mean() > 0.9


def test_it_sees_the_whole_photo_in_the_photos_own_shape(tiny_checkpoint, tmp_path):
    cropping = shutil.copytree(tiny_checkpoint, tmp_path / "cropping")
    transformers.BitImageProcessorPil(size={"shortest_edge": 48}, crop_size=32).save_pretrained(cropping)
    X, y = np.random.default_rng(0).integers(120, 136, (20, 30, 120, 3), np.uint8), np.arange(20) % 2
    X[y == 1, :, :8] = 0  # a defect at the very edge
    model = ImageClassifier(cropping).fit(X[:12], y[:12])
    assert (model.model_.checkpoint.preprocessing.size, model.score(X[12:], y[12:])) == ((16, 64), 1)


def test_random_labels_get_no_confident_answers(tiny_checkpoint):
    X, _ = marked(120)
    model = ImageClassifier(tiny_checkpoint).fit(X, np.random.default_rng(0).integers(2, size=120))
    assert model.predict_proba(marked(40, seed=1)[0]).max(1).mean() < 0.65


def test_it_works_in_cross_validation(tiny_checkpoint):
    assert cross_val_score(ImageClassifier(tiny_checkpoint), *marked(60), cv=2).min() > 0.8


def test_copies_and_groups_stay_on_one_side():
    X, y = marked(20)
    copies = photo_folds(as_photos(np.concatenate([X, X]), np.tile(y, 2)), 4)
    assert all(not set(train % 20) & set(test % 20) for train, test in copies)
    assert sorted(np.concatenate([test for _, test in copies])) == list(range(40))
    assert [set(test // 5) for _, test in photo_folds(as_photos(X, y, np.arange(20) // 5), 4)] == [{0}, {1}, {2}, {3}]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"finetune": "some"}, "finetune is"),
        ({"finetune": 3}, "has 2 blocks"),
        ({"image_size": "big"}, "image_size is"),
    ],
)
def test_refusals(tiny_checkpoint, options, cause):
    with pytest.raises(InputError, match=cause):
        ImageClassifier(tiny_checkpoint, **options).fit(*marked(8))


def test_fit_classify_on_folders_and_manifests(cli, tiny_checkpoint, folders, tmp_path):
    (folders / "red" / "broken.jpg").write_text("no picture")
    fit = "fit", "classify", "--backbone", tiny_checkpoint, "--out", tmp_path / "model", "--json"
    status, output, errors = cli(*fit, folders)
    result = json.loads(output)
    assert (status, "broken.jpg" in errors, result["count"], result["scores"]["accuracy"] > 0.8) == (1, True, 30, True)
    assert "30 of these 31 photos were trained on" in cli("evaluate", tmp_path / "model", folders)[1]

    files = sorted(folders.glob("*/*.png"))
    table = {"path": files, "colour": [file.parent.name for file in files], "line": np.arange(30) % 3}
    pd.DataFrame(table).to_csv(manifest := tmp_path / "list.csv", sep=";", index=False)
    options = "--label", "colour", "--group", "line", "--test-groups", 2, "--finetune", 1, "--steps", 3
    assert [row["group"] for row in json.loads(cli(*fit, manifest, *options)[1])["per_group"]] == [2]
    status, _, errors = cli("fit", "classify", manifest, "--window", 5, "--out", tmp_path / "model")
    assert (status, "--window is for recordings" in errors) == (2, True)


def test_top_k(cli, tiny_checkpoint, folders):
    rows = frame(cli("predict", tiny_checkpoint, folders, "--top-k", 5)[1])
    chances = patchloom.load(tiny_checkpoint).predict_proba(folders)
    np.testing.assert_allclose(rows.filter(like="probability"), -np.sort(-chances), rtol=1e-4)
    np.testing.assert_array_equal(rows.filter(like="class_index"), np.argsort(-chances))


@pytest.mark.parametrize(("command", "suffix"), [("predict", "csv"), ("embed", "parquet"), ("embed", "jsonl")])
def test_resume_does_only_what_is_left(cli, tiny_checkpoint, folders, tmp_path, monkeypatch, command, suffix):
    out, outcomes, asked = tmp_path / f"rows.{suffix}", ImageModel.outcomes, []

    def stopping(model, items, executor, progress):
        asked.append(len(items))
        for number, outcome in enumerate(outcomes(model, items)):
            if number == (20, 3, None, None)[len(asked) - 1]:
                raise KeyboardInterrupt
            yield outcome

    monkeypatch.setattr(ImageModel, "outcomes", stopping)
    arguments = command, tiny_checkpoint, folders, "--out", out
    assert (cli(*arguments)[0], out.exists()) == (130, False)
    Image.new("RGB", (9, 9)).save(min(folders.glob("*/*.png")))  # a photo changed since
    assert cli(*arguments, "--resume", "--precision", "float32")[0] == 130  # other options use and lose no rows
    assert (cli(*arguments, "--resume")[0], asked, list(tmp_path.glob("*.partial*"))) == (0, [30, 30, 11], [])
    resumed = out.read_bytes()
    cli(*arguments)
    assert out.read_bytes() == resumed


def test_similar_is_the_exact_nearest_and_knows_its_model(cli, tiny_checkpoint, folders, tmp_path):
    (folders / "blue" / "00.jpg").touch()
    model, index, files = patchloom.load(tiny_checkpoint), tmp_path / "index.parquet", sorted(folders.glob("*/*.png"))
    cli("embed", tiny_checkpoint, folders, "--out", index)
    status, output, _ = cli(
        "similar", tiny_checkpoint, folders / "blue" / "00.jpg", files[4], "--index", index, "--top-k", 3
    )
    rows, vectors = frame(output), torch.from_numpy(model.embed(files))
    cosines, nearest = torch.cosine_similarity(vectors[4], vectors).topk(3)
    assert (status, "is empty" in rows["error"][0]) == (1, True)
    assert rows["path"][1:].tolist() == [str(files[row]) for row in nearest]
    np.testing.assert_allclose(rows["similarity"][1:], cosines, atol=1e-5)
    assert len(patchloom.similar(model, np.zeros((9, 9)), index, top_k=99)) == 30

    moved = shutil.copytree(tiny_checkpoint, tmp_path / "moved")
    assert cli("similar", moved, files[0], "--index", index)[0] == 0
    weights = (moved / "model.safetensors").read_bytes()
    (moved / "model.safetensors").write_bytes(weights[:-4] + bytes(4))
    status, _, errors = cli("similar", moved, files[0], "--index", index)
    assert (status, "made by another model" in errors) == (2, True)


def test_similar_recordings(cli, classifier, tmp_path):
    classifier.save(tmp_path / "model")
    for name, speed in {"slow": 0.2, "fast": 0.9, "query": 0.88}.items():
        wave = np.sin(speed * np.arange(64))
        pd.DataFrame({"x (g)": wave, "y (g)": wave}).to_csv(tmp_path / f"{name}.csv", index=False)
    cli("embed", tmp_path / "model", tmp_path / "[sf]*.csv", "--out", index := tmp_path / "index.parquet")
    rows = frame(cli("similar", tmp_path / "model", tmp_path / "query.csv", "--index", index)[1])
    assert [path[-8:-4] for path in rows["path"]] == ["fast", "slow"]


def test_attention_maps_match_transformers(tiny_checkpoint):
    x, reference = (
        torch.randn(2, 3, 32, 48),
        transformers.ViTModel.from_pretrained(tiny_checkpoint, attn_implementation="eager"),
    )
    expected = torch.stack(reference(x, output_attentions=True).attentions, 1)
    torch.testing.assert_close(nn.ViT.from_pretrained(tiny_checkpoint).attention_maps(x), expected, atol=1e-5, rtol=0)


def test_explain_writes_a_picture_for_each_photo_at_its_own_size(cli, tiny_checkpoint, folders, tmp_path):
    shutil.copy(min(folders.glob("red/*")), folders / "blue" / "00.png")
    (folders / "bad.png").touch()
    status, output, _ = cli(
        "explain",
        tiny_checkpoint,
        folders / "**" / "00.png",
        folders / "bad.png",
        "--out",
        tmp_path,
        "--label",
        "hound",
    )
    rows = frame(output).dropna(subset="picture")
    assert (status, rows["label"].tolist(), rows["picture"].nunique()) == (1, ["dog, hound"] * 2, 2)
    assert Image.open(rows["picture"].iloc[0]).size == (60, 40)


def test_an_explanation_is_specific_to_its_class(hub, real_data):
    hub(VIT)
    folder, model = real_data("imagenet_sample"), patchloom.load(VIT)
    pair = pd.read_csv(folder / "labels.csv").iloc[[11, 389]]
    photo = np.hstack([Image.open(folder / file).convert("RGB").resize((300, 300)) for file in pair["file"]])
    left, right = (model.explain(photo, index).heatmap for index in pair["class_index"])
    assert left[:, :300].sum() > 1.5 * left[:, 300:].sum()
    assert right[:, 300:].sum() > 1.5 * right[:, :300].sum()


def test_steel_defects_from_ten_photos_a_class(hub, real_data):
    hub(DINO)
    classes = [sorted(folder.iterdir()) for folder in real_data("neu_surface_defects").iterdir() if folder.is_dir()]
    train, test = (
        [file for files in classes for file in files[part]] for part in (slice(0, None, 6), slice(3, None, 3))
    )
    test = [file for file in test if file not in train]
    model = ImageClassifier().fit(train, [file.parent.name for file in train])
    assert model.score(test, [file.parent.name for file in test]) > 0.95
    heat = patchloom.load(DINO).explain(np.hstack([Image.open(test[0])] * 2)).heatmap  # this one crops
    assert (heat[:, :110].max(), heat.max() > 0.9) == (0, True)
