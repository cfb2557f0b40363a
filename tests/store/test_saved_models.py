"""A model saved in any format so far opens whole, and answers as it did."""

import json

import numpy as np
import pytest
from saved_models import FOLDER, IDENTITIES, answers, cases, recipes

import patchloom


@pytest.mark.parametrize("folder", sorted(FOLDER.glob("*/")), ids=lambda folder: folder.name)
def test_it_answers_as_when_it_was_saved_and_again_after_saving(folder, tmp_path):
    expected, model = json.loads((folder / "expected.json").read_text()), patchloom.load(folder, precision="float32")
    model.save(tmp_path)
    for opened in model, patchloom.load(tmp_path, precision="float32"):
        np.testing.assert_allclose(answers(opened, expected["input"]), expected["answers"], rtol=1e-3, atol=1e-3)
        if "embeddings" in expected:
            np.testing.assert_allclose(opened.embed(cases(expected["input"])), expected["embeddings"], 1e-3, 1e-3)
        assert opened.identity() == json.loads(IDENTITIES.read_text())[folder.name]
    if model.kind == "image":  # which float32 runs without what optimize chose
        labels = patchloom.load(folder).predict_proba(cases(expected["input"])).argmax(1)
        np.testing.assert_array_equal(labels, np.argmax(expected["answers"], 1))


def test_every_kind_has_a_saved_model():
    assert {name for name, *_ in recipes()} == {folder.name.partition("-")[2] for folder in FOLDER.glob("*/")}
