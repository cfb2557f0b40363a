"""Checkpoints, the hub, fonts and GPUs, as their own libraries define them. The hub and the GPU are stand-ins."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from helpers import marked, python, waves

import patchloom
from patchloom import InputError, devices
from patchloom.training import team

PHOTOS = list(marked(4)[0])


def checkpoint(tiny_checkpoint, folder, shard="1GB", **settings):
    """Returns its logits for the photos, by transformers."""
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessorPil

    torch.manual_seed(1)
    model = ViTForImageClassification(ViTConfig.from_pretrained(tiny_checkpoint, **settings)).eval()
    model.save_pretrained(folder, max_shard_size=shard)
    shutil.copy(tiny_checkpoint / "preprocessor_config.json", folder)
    with torch.no_grad():
        return model(**ViTImageProcessorPil.from_pretrained(folder)(PHOTOS, return_tensors="pt")).logits


@pytest.mark.parametrize("settings", [{"problem_type": "multi_label_classification"}, {"id2label": {0: "cracked"}}])
def test_classes_that_are_each_a_yes_or_a_no(tiny_checkpoint, tmp_path, settings):
    expected = checkpoint(tiny_checkpoint, tmp_path / "a", **settings).sigmoid().numpy()
    patchloom.load(tmp_path / "a").save(tmp_path / "b")
    model = patchloom.load(tmp_path / "b", precision="float32")
    np.testing.assert_allclose(model.predict_proba(PHOTOS), expected, atol=1e-4)
    np.testing.assert_array_equal(model.predict(PHOTOS), expected > 0.5)
    np.testing.assert_allclose(model.annotate(PHOTOS)["probability"], expected.max(1), atol=1e-4)
    with pytest.raises(InputError, match="multi_label"):
        patchloom.evaluate(model, PHOTOS, [model.classes_[0]] * 4)


def test_a_regression_in_shards_gives_its_values(tiny_checkpoint, tmp_path):
    expected = checkpoint(tiny_checkpoint, tmp_path, "20KB", problem_type="regression", id2label={0: "wear"})[:, 0]
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    model = patchloom.load(tmp_path, precision="float32")
    np.testing.assert_allclose([model.predict(PHOTOS), model.annotate(PHOTOS)["value"]], [expected] * 2, atol=1e-4)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(InputError, match="inside the folder"):
        patchloom.load(tmp_path)


@pytest.fixture
def hub_calls(monkeypatch, tmp_path, tiny_checkpoint):
    """Downloads fill a cache in the hub's layout, and like the real ones leave a cached file alone unless forced."""
    import huggingface_hub

    calls, repository = [], tmp_path / "models--acme--tiny"

    def download(name, revision, force_download, **options):
        calls.append((name, revision, force_download))
        snapshot = repository / "snapshots" / f"commit-{revision}"
        if force_download or not snapshot.exists():
            shutil.copytree(tiny_checkpoint, snapshot, dirs_exist_ok=True)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / (revision or "main")).write_text(snapshot.name)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return calls


def test_a_revision_is_fetched_once_and_a_cut_download_again(hub_calls):
    for name in "acme/tiny", "acme/tiny@v2", "acme/tiny@v2":
        weights = patchloom.load(name).checkpoint.weights
    weights.write_bytes(weights.read_bytes()[:-100])
    assert len(patchloom.load("acme/tiny@v2").classes_) == 3
    assert hub_calls == [("acme/tiny", None, False), ("acme/tiny", "v2", False), ("acme/tiny", "v2", True)]


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("GatedRepoError", "gated"), ("RepositoryNotFoundError", "spelling"), ("RevisionNotFoundError", "no branch")],
)
def test_the_hubs_refusal_names_its_cause(hub_calls, monkeypatch, kind, cause):
    import huggingface_hub

    def refuse(*arguments, **options):
        raise (error := getattr(huggingface_hub.errors, kind)).__new__(error, "401")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(InputError, match=cause):
        patchloom.load("acme/tiny@v3")


def test_a_saved_causal_model_exports_from_a_fresh_process(tmp_path):
    patchloom.Classifier(causal=True, steps=2).fit(*waves()).save(tmp_path / "m")
    run = python("import patchloom, sys; patchloom.export(*sys.argv[1:])", tmp_path / "m", tmp_path / "m.onnx")
    assert run.returncode == 0, run.stderr


def test_letters_come_from_a_font_that_has_them_or_are_named(monkeypatch, caplog):
    from matplotlib import font_manager, get_data_path
    from matplotlib.figure import Figure

    from patchloom.scoring.fonts import rendered

    def picture(text):
        (figure := Figure((1, 1))).suptitle(text)
        return rendered(figure, "png", 50)

    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [f"{get_data_path()}/fonts/ttf/STIXGeneral.ttf"])
    assert picture("\U0001d49c") != picture("\U0001d49e")  # script capitals, which the usual font lacks
    assert not caplog.text
    picture("轴承")
    assert "no installed font has the letters 承轴" in caplog.text


def test_a_gpu_that_torch_cannot_run_on_is_passed_over(monkeypatch, caplog):
    def ones(*shape, device):
        raise RuntimeError("CUDA error: no kernel image is available")

    for name, value in ("is_available", True), ("device_count", 1):
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch, "ones", ones)
    for name in "_gpu_works", "_failure":
        monkeypatch.setattr(devices, name, getattr(devices, name).__wrapped__)
    assert (devices.resolve_device("auto").type, "no kernel image" in caplog.text) == ("cpu", True)
    with pytest.raises(InputError, match="no kernel image"):
        devices.resolve_device("cuda")


@pytest.mark.parametrize(
    ("device", "workers", "expected"), [("auto", 2, True), ("auto", 3, False), ("cpu", 2, False), ("cuda:0", 2, False)]
)
def test_nccl_needs_a_card_for_each_worker(monkeypatch, device, workers, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(workers))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(team, "resolve_device", lambda name: torch.device(name.replace("auto", "cuda")))
    assert team.has_own_gpu(device) is expected


def test_a_gpu_out_of_memory_is_a_message(cli, monkeypatch):
    def load(*arguments, **options):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("patchloom.models.loading.open_as", load)
    status, _, errors = cli("predict", "model", "data.csv")
    assert (status, "--device cpu" in errors) == (2, True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_pickle_holds_no_gpu_tensor():
    model = patchloom.Classifier(steps=2, device="cuda").fit(*waves())
    assert not next(model.__getstate__()["network_"].parameters()).is_cuda
    assert next(pickle.loads(pickle.dumps(model)).predictor_.network.parameters()).is_cuda
