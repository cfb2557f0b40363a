"""Pretraining, and fitting on from a saved model."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import running, seasons, waves
from sklearn.model_selection import cross_val_score

import patchloom
from patchloom import AnomalyDetector, Classifier, Forecaster, InputError, Pretrainer, Regressor, nn
from patchloom.windows.pretrainer import masked_patches


@pytest.fixture(autouse=True)
def no_ridge(monkeypatch):
    """It would answer well by itself, and hide whether the weights were taken over."""
    monkeypatch.setattr("patchloom.windows.members.ridge._FEW_WINDOWS", 0)


@pytest.mark.parametrize("stride", [8, 3])
def test_the_network_never_sees_a_sample_of_a_patch_that_it_must_describe(stride):
    network, shown = nn.WindowTransformer(1, 61, 8 + 2 + 4, 8, stride), []
    network.tokenizer.register_forward_pre_hook(lambda module, inputs: shown.append(inputs[0]))
    x = torch.arange(61.0).view(1, 1, 61) / 10
    _, truth, _ = masked_patches(network, x, 8, np.random.default_rng(0))
    assert len(truth) > 1
    for mean in truth[:, 8]:
        first = round(float(mean) * 10 - 3.5)
        assert shown[0][0, 0, first : first + 8].isnan().all()
    assert not shown[0].isnan().all()


def test_pretrain_then_classify_on_the_command_line(cli, tmp_path):
    X, y = waves(80, 256)
    table = pd.DataFrame(np.hstack(X).T, columns=["x", "y"]).assign(label=y.repeat(256), group=np.arange(20480) // 2560)
    table[:15360].drop(columns="label").to_csv(tmp_path / "plain.csv", index=False)
    table[12800:].to_csv(tmp_path / "labelled.csv", index=False)
    start, model = tmp_path / "start", tmp_path / "model"
    output = cli("fit", "pretrain", tmp_path / "plain.csv", "--window", 64, "--steps", 150, "--out", start, "--json")[1]
    assert json.loads(output)["scores"]["mse"] < 0.8 * json.loads(output)["baseline"]["mse"]
    assert "only embeddings" in cli("predict", start, tmp_path / "plain.csv")[2]
    assert cli("embed", start, tmp_path / "plain.csv", "--out", tmp_path / "rows.parquet")[0] == 0
    settings = "--init", start, "--steps", 30, "--test-groups", 5, "--out", model, "--json"
    result = json.loads(cli("fit", "classify", tmp_path / "labelled.csv", *settings)[1])
    assert result["scores"]["accuracy"] > 0.95
    assert "saw 1 of the tested recordings without labels" in result["notes"][0]
    assert patchloom.load(model).window_ == 64
    assert str(tmp_path) not in (model / "patchloom.json").read_text()


def test_a_classifier_keeps_what_it_knew_and_leaves_its_source_alone():
    (X, y), (new, truth) = waves(), waves(seed=1)
    source = Classifier(steps=80).fit(X, y, np.arange(60) // 10)
    before = source.predict_proba(new)
    more = np.concatenate([X[:20], np.random.default_rng(0).standard_normal((4, 2, 64))])
    later = Classifier(init=source, steps=1).fit(more, [*y[:20], *["a new class"] * 4])
    assert later.score(new, truth) > 0.9
    np.testing.assert_array_equal(source.predict_proba(new), before)
    assert "group 5 was seen" in patchloom.evaluate(later, new, truth, np.full(60, 5)).notes[0]
    assert cross_val_score(Classifier(init=source, steps=1), new, truth, cv=2).min() > 0.9


def test_a_regressor_keeps_its_unit(monkeypatch):
    amplitude = np.linspace(1, 5, 40)
    X = amplitude[:, None, None] * np.sin(np.arange(64) / 2)
    source = Regressor(steps=100, members="transformer").fit(X, amplitude)
    monkeypatch.setattr("patchloom.windows.layouts.patches._LEARNING_RATE", 0)
    later = Regressor(init=source, steps=1, members="transformer").fit(X[20:], amplitude[20:])
    np.testing.assert_allclose(later.predict(X), source.predict(X), atol=1e-4)


def test_a_forecaster_loses_nothing_to_a_little_new_data(forecaster):
    table = seasons(500, seed=3)
    few = table[:160]
    later, fresh = (
        Forecaster(init=forecaster, steps=5).fit(few),
        Forecaster(12, members=["transformer", "ridge"], steps=5).fit(few),
    )
    before, after, without = (model.backtest(table, start=200)["mse"] for model in (forecaster, later, fresh))
    assert after < 1.1 * before < without


def test_a_detector_starts_from_the_same_weights(detector):
    later = AnomalyDetector(rate=100, init=detector, steps=1).fit(running(seed=2))
    torch.testing.assert_close(
        later.predictor_.network.head.weight, detector.predictor_.network.head.weight, atol=0.02, rtol=0
    )
    assert later.predict(running(seed=3)).mean() < 0.02


def test_a_start_that_does_not_fit_is_refused(classifier, forecaster):
    X, y = waves()
    for model, cause in [
        (Classifier(init=forecaster), "init is a forecaster model"),
        (Classifier(init=Pretrainer()), "not fitted"),
        (Classifier(32, init=classifier), "window is 32, but the model given as init has 64"),
        (Classifier(size="large", init=classifier), "size is large"),
        (Classifier(causal=True, init=classifier), "causal is True"),
    ]:
        with pytest.raises(InputError, match=cause):
            model.fit(X, y)
    with pytest.raises(InputError, match="has 1 channels"):
        Classifier(init=classifier).fit(X[:, :1], y)
