import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import python, seasons, waves

import patchloom
from patchloom import InputError
from patchloom.store import hub
from patchloom.store.cache import cached_file


def edit(folder, change):
    config = json.loads((folder / "patchloom.json").read_text())
    change(config)
    (folder / "patchloom.json").write_text(json.dumps(config))


def test_models_come_back_the_same(classifier, forecaster, tmp_path):
    X = waves(seed=3)[0]
    regressor = patchloom.Regressor(steps=np.int64(2)).fit(X, np.arange(60))
    for model, x in [(classifier, X), (regressor, X), (forecaster, seasons().iloc[:, 1:].to_numpy().T)]:
        model.save(tmp_path / "model")
        loaded = patchloom.load(tmp_path / "model")
        assert loaded.get_params() == model.get_params()
        np.testing.assert_array_equal(loaded.predict(x), model.predict(x))
        assert sorted(file.suffix for file in (tmp_path / "model").iterdir()) == [".json", ".safetensors"]


def test_a_folder_of_other_things_is_not_overwritten(classifier, tmp_path):
    (tmp_path / "thesis.txt").write_text("precious")
    for target in (tmp_path, tmp_path / "thesis.txt", tmp_path / "thesis.txt" / "model"):
        with pytest.raises(InputError, match=r"not a patchloom model|cannot write"):
            classifier.save(target)
    assert os.listdir(tmp_path) == ["thesis.txt"]


@pytest.mark.parametrize("failing", [1, 2])
def test_a_full_disk_leaves_the_old_model_or_nothing(classifier, forecaster, tmp_path, monkeypatch, failing):
    classifier.save(tmp_path / "old")
    for name in ("old", "new"):
        writes = iter(range(1, 9))

        def write_half(path, content, writes=writes):
            full = next(writes) == failing
            with path.open("wb") as file:
                file.write(content[: len(content) // 2] if full else content)
            if full:
                raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(Path, "write_bytes", write_half)
        with pytest.raises(OSError, match="No space"):
            forecaster.save(tmp_path / name)
    assert os.listdir(tmp_path) == ["old"]
    assert patchloom.load(tmp_path / "old").kind == "classifier"


def test_a_kill_between_the_two_files_leaves_the_old_model(classifier, tmp_path):
    classifier.save(tmp_path)
    killed = python(
        "import os, sys, numpy, pathlib; from patchloom.store.folder import save_model\n"
        "replace = pathlib.Path.replace\n"
        "pathlib.Path.replace = lambda a, b: os.kill(os.getpid(), 9) if b.suffix == '.json' else replace(a, b)\n"
        "save_model(sys.argv[1], 'regressor', {}, {'w': numpy.ones(3)})",
        tmp_path,
    )
    assert killed.returncode == -9
    assert patchloom.load(tmp_path).score(*waves()) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda config: config.update(format=99), "format 99.*upgrade"),
        (lambda config: config.update(kind="os.system"), "unknown kind"),
        (lambda config: config.update(weights="../outside.safetensors"), "inside the folder"),
        (lambda config: config["state"]["layout"].pop("schema"), "missing required field `schema`"),
        (lambda config: config["state"]["layout"].update(window="64"), "Expected `int`, got `str`"),
        (lambda config: config["state"]["members"].update(forest={"weight": 0}), "unknown member forest; upgrade"),
        (lambda config: config["state"]["members"]["transformer"].update(weight=7), "do not sum to 1"),
        (lambda config: config["state"]["layout"]["architecture"].update(width=2**20), "another shape"),
        (lambda config: config["state"]["layout"]["architecture"].update(depth=10**9), "1,024 layers"),
        (lambda config: config["state"]["layout"]["architecture"].update(depth=5), "missing tensors"),
        (lambda config: config["state"]["target"]["labels"].pop(), "damaged"),
        (lambda config: config["state"]["layout"]["schema"]["mean"].pop(), "damaged"),
    ],
)
def test_a_damaged_or_foreign_folder_is_refused(classifier, tmp_path, change, cause):
    classifier.save(tmp_path)
    edit(tmp_path, change)
    with pytest.raises(InputError, match=cause):
        patchloom.load(tmp_path)


def test_one_flipped_bit_in_the_weights_is_found(classifier, tmp_path):
    classifier.save(tmp_path)
    weights = next(tmp_path.glob("*.safetensors"))
    content = bytearray(weights.read_bytes())
    content[-5] ^= 1
    weights.write_bytes(content)
    with pytest.raises(InputError, match="checksum"):
        patchloom.load(tmp_path)


@pytest.mark.parametrize("name", ["models/pump", "pump", "./a/b", Path("some/model")])
def test_a_mistyped_folder_is_never_a_download(tmp_path, monkeypatch, name):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "_download", lambda name: pytest.fail("tried the hub"))
    with pytest.raises(InputError, match="no model folder"):
        patchloom.load(name)


def test_the_cache_builds_once_mends_damage_and_survives_being_unwritable(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATCHLOOM_CACHE", str(tmp_path))
    builds = []

    def fetch(_=None):
        return cached_file("key", lambda: builds.append(1) or b"graph" * 10**6)

    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(fetch, range(4)))
    assert len(builds) == 1
    path.write_bytes(b"grape" * 10**6)
    assert fetch().read_bytes() == b"graph" * 10**6
    monkeypatch.setenv("PATCHLOOM_CACHE", str(path / "inside a file"))
    assert fetch() == b"graph" * 10**6
    assert "cannot be written" in caplog.text
