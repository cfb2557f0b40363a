"""The classifier and the regressor, on simulated data."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from helpers import waves
from sklearn.base import clone
from sklearn.metrics import f1_score, r2_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import patchloom
from patchloom import Classifier, Dataset, InputError, Recording, Regressor

X_NEW, Y_NEW = waves(seed=1)
random = np.random.default_rng(0)


def table(case):
    return pd.DataFrame(case.T, columns=["x (g)", "y (g)"])


def test_it_learns_and_reports_its_lengths(classifier):
    assert classifier.score(X_NEW, Y_NEW) == 1
    np.testing.assert_allclose(classifier.predict_proba(X_NEW).sum(1), 1)
    assert classifier.embed(X_NEW).shape == (60, 64 + 2)  # with so few cases, the readout's logits follow
    assert (classifier.window_, classifier.patch_, classifier.rate_) == (64, 8, 50)


def test_scikit_learn_conventions(classifier):
    pipeline = make_pipeline(FunctionTransformer(np.negative), Classifier(steps=30))
    assert cross_val_score(pipeline, X_NEW, Y_NEW, cv=2).min() > 0.9
    assert clone(classifier).get_params() == classifier.get_params()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(classifier)).embed(X_NEW), classifier.embed(X_NEW))
    with pytest.raises(InputError, match="not fitted"):
        clone(classifier).predict(X_NEW)


def test_a_seed_repeats_a_fit_and_leaves_the_input_and_global_state_alone():
    X = X_NEW.copy()
    X[0, 0, 0] = np.inf
    X.flags.writeable = False
    state = torch.get_rng_state()
    first, again, other = (Classifier(steps=5, random_state=seed).fit(X, Y_NEW).embed(X) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("scale", "level"), [(1e-9, 0), (0.01, 1e6)])
def test_scale_does_not_matter(scale, level):
    plain, scaled = (Classifier(steps=20).fit(X, Y_NEW).predict_proba(X) for X in (X_NEW, X_NEW * scale + level))
    np.testing.assert_allclose(scaled, plain, atol=0.02)


@pytest.mark.parametrize("change", [lambda X: X + 0.3, lambda X: X * 1.3], ids=["level", "amplitude"])
def test_a_shift_in_level_or_amplitude_alone_is_seen(change):
    def cases(seed):
        X = waves(80, seed=seed)[0]
        return np.concatenate([X[:40], change(X[40:])]), np.repeat([0, 1], 40)

    assert Classifier(steps=200).fit(*cases(0)).score(*cases(1)) > 0.9


def test_missing_data_is_masked_and_spares_the_other_cases(classifier, caplog):
    X = X_NEW.copy()
    X[0, 0, 5], X[1, :, 16:32], X[2, 1], X[3, 0, 9] = np.nan, np.nan, np.nan, np.inf
    probabilities = classifier.predict_proba(X)
    assert classifier.classes_[probabilities.argmax(1)].tolist() == Y_NEW.tolist()
    np.testing.assert_allclose(probabilities[4:], classifier.predict_proba(X_NEW)[4:], atol=1e-5)
    assert not np.allclose(classifier.embed(X[1:3]), classifier.embed(np.nan_to_num(X[1:3])), atol=1e-3)
    assert "1 infinite" in caplog.text


def test_it_trains_on_missing_constant_and_unequal_cases():
    X = np.concatenate([X_NEW, np.full((60, 1, 64), 7.0)], 1)
    X[random.random(X.shape) < 0.05] = np.nan
    cases = [case[:, : 30 + index // 2] for index, case in enumerate(X)]
    assert Classifier(steps=60, mix_channels=False).fit(cases, Y_NEW).score(cases, Y_NEW) > 0.9


def test_a_case_gets_the_same_answer_alone_and_in_any_company(classifier):
    together = classifier.predict_proba(X_NEW)
    np.testing.assert_allclose(classifier.predict_proba(X_NEW[3]), together[3:4], atol=1e-5)
    mixed = classifier.predict_proba([X_NEW[0][:, :20], X_NEW[3], np.tile(X_NEW[1], 5)])
    np.testing.assert_allclose(mixed[1], together[3], atol=1e-5)
    assert classifier.classes_[mixed.argmax(1)].tolist() == ["slow", "fast", "fast"]


def test_columns_are_matched_by_name_and_units_converted(classifier):
    expected = classifier.embed(X_NEW[:1])
    shuffled = pd.DataFrame({"extra": 1.0, "Y (g)": X_NEW[0, 1], "x [m/s²]": X_NEW[0, 0] * 9.80665})
    np.testing.assert_allclose(classifier.embed(shuffled), expected, atol=1e-5)
    with pytest.raises(InputError, match=r"no channel y \(g\)"):
        classifier.predict(table(X_NEW[0])[["x (g)"]])
    with pytest.raises(InputError, match=r"x \(V\).* in V, but the model takes g"):
        classifier.predict(table(X_NEW[0]).rename(columns={"x (g)": "x (V)"}))
    with pytest.raises(InputError, match="64 channels, but the model takes 2"):
        classifier.predict(X_NEW.transpose(0, 2, 1))


def test_a_gross_mismatch_is_named(classifier, caplog):
    classifier.predict(X_NEW * np.array([[1], [9.8]]))
    assert "y (g) is about" in caplog.text
    assert "x (g)" not in caplog.text


def test_another_rate_is_resampled_with_a_note(classifier, caplog):
    fast = np.sin(0.9 * np.arange(1280) / 5)  # taken at 50 Hz, this would look slow
    rows = classifier.annotate(Recording.from_arrays({"x (g)": (fast, 250), "y (g)": (fast, 250)}))
    assert set(rows["label"]) == {"fast"}
    assert rows[["start", "end"]].iloc[-1].tolist() == [3.84, 5.12]
    assert "resampled from 250 Hz to 50 Hz" in caplog.text


def test_annotate_uses_the_recordings_timestamps_and_gives_no_label_in_a_gap(classifier):
    stamps = pd.date_range("2024-01-01", periods=128, freq="20ms", tz="UTC")
    recording = table(np.hstack([X_NEW[0], X_NEW[1]])).set_index(stamps[:64].append(stamps[64:] + pd.Timedelta("1h")))
    rows = classifier.annotate(recording)
    assert list(rows) == ["start", "end", "label", "probability", "warming_up", "unfamiliar"]
    assert rows.iloc[0].tolist()[:3] == [stamps[0], stamps[64], "slow"]
    assert rows.iloc[-1].tolist()[:3:2] == [stamps[64] + pd.Timedelta("1h"), "fast"]
    assert (rows["end"] - rows["start"] == pd.Timedelta("1.28s")).all()
    assert rows["label"].isna().sum() == 1


def test_a_rare_class_is_learned_and_visible():
    def cases(seed):
        X, y = waves(400, seed=seed)
        keep = (y == "slow") | (np.arange(400) < 12)
        return X[keep], y[keep]

    result = patchloom.evaluate(Classifier(steps=80).fit(*cases(0)), *cases(1))
    assert result.per_class.loc["fast", ["count", "recall"]].tolist() == [6, 1]
    assert result["macro_f1"] > 0.9 > 0.5 > result.others["commonest class"]["macro_f1"]


def test_probabilities_are_calibrated():
    X, y = waves(4000, length=32)
    noisy = np.where(np.random.default_rng(1).random(4000) < 0.25, np.where(y == "slow", "fast", "slow"), y)
    model = Classifier(steps=150).fit(X[:2000], noisy[:2000])
    assert model.predict_proba(X[2000:]).max(1).mean() == pytest.approx(model.score(X[2000:], noisy[2000:]), abs=0.06)


def test_scores_agree_with_scikit_learn_and_say_what_was_seen(classifier):
    truth = np.where(np.arange(60) < 9, "slow", Y_NEW)
    result = patchloom.evaluate(classifier, X_NEW, truth, groups=np.arange(60) // 30 + 5)
    assert result["macro_f1"] == pytest.approx(f1_score(truth, classifier.predict(X_NEW), average="macro"))
    assert result.per_group["accuracy"].tolist() == [26 / 30, 1]
    assert "group 5 was seen in training" in str(result)
    assert "60 of these 60 recordings were trained on" in str(patchloom.evaluate(classifier, *waves()))
    assert not patchloom.evaluate(classifier, X_NEW, Y_NEW).notes


def test_a_time_limit_ends_a_fit():
    model = Classifier(steps=10**9, time_limit=0.5).fit(X_NEW, Y_NEW)
    assert model.stopped_ == "time_limit"


def test_a_thousand_channels_are_batched_by_size():
    X = random.normal(size=(12, 1000, 32))
    model = Classifier(steps=2).fit(X, np.arange(12) % 2)
    sizes = []
    model.predictor_.transformer.tokenizer.register_forward_hook(
        lambda module, inputs, output: sizes.append(len(inputs[0]))
    )
    assert len(model.predict(X)) == sum(sizes) == 12
    assert max(sizes) < 12


def test_mixed_rates_are_brought_to_the_lowest():
    recordings = [Recording.from_arrays({"x": (random.normal(size=rate * 4), rate)}) for rate in (100, 400)]
    model = Classifier("0.5s", steps=2).fit(Dataset(recordings, ["a", "b"]))
    assert (model.rate_, model.window_) == (100, 50)


@pytest.mark.parametrize(
    ("model", "y", "cause"),
    [
        (Classifier(), Y_NEW[:5], r"60 cases.*\(5,\)"),
        (Classifier(), ["a"] * 60, "two classes"),
        (Classifier(), None, "no labels"),
        (Classifier(), np.linspace(0, 1, 60), "Regressor"),
        (Classifier(patch=100), Y_NEW, "patch of 100.*window of 64"),
        (Classifier("1s"), Y_NEW, "no sampling rate"),
        (Classifier(1000), Y_NEW, "1,000 samples.*64"),
        (Classifier(size="huge"), Y_NEW, "size"),
        (Classifier(device="cuda:99"), Y_NEW, "GPUs"),
        (Classifier(time_limit=-1), Y_NEW, "time_limit"),
        (Regressor(), Y_NEW, "'slow' is not a finite number"),
    ],
)
def test_mistakes_name_their_cause(model, y, cause):
    with pytest.raises(InputError, match=cause):
        model.fit(X_NEW, y)


def test_the_regressor_answers_in_the_labels_unit():
    amplitude = random.uniform(1, 3, 120)
    X, y = waves(120)[0] * amplitude[:, None, None], 1e6 + amplitude
    model = Regressor(steps=120).fit(X[:80], y[:80])
    assert model.score(X[80:], y[80:]) > 0.9
    assert patchloom.evaluate(model, X[80:], y[80:])["r2"] == pytest.approx(r2_score(y[80:], model.predict(X[80:])))


@pytest.mark.parametrize(("target", "summary"), [("end", lambda own: own[-1]), ("mean", np.mean)])
def test_a_measured_label_column_gives_each_window_its_target(target, summary):
    load = 2 + np.sin(np.arange(3000) / 100)
    frame = pd.DataFrame({"x": load * np.sin(np.arange(3000)), "load": load})
    model = Regressor(32, target=target, steps=120).fit(patchloom.read_dataset(frame, label="load"))
    rows = model.annotate(frame)
    expected = [summary(load[start:end]) for start, end in zip(rows["start"], rows["end"], strict=True)]
    assert model.channels_ == ["x"]
    assert r2_score(expected, rows["value"]) > 0.95
    assert patchloom.evaluate(model, frame)["r2"] == pytest.approx(r2_score(expected, rows["value"]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_fitted_on_a_gpu_gives_the_same_answers_on_a_cpu(tmp_path):
    model = Classifier(steps=40).fit(X_NEW, Y_NEW)
    model.save(tmp_path)
    assert model.predictor_.transformer.head.weight.is_cuda
    on_cpu = patchloom.load(tmp_path, device="cpu")
    np.testing.assert_allclose(on_cpu.predict_proba(X_NEW), model.predict_proba(X_NEW), atol=1e-2)


def test_a_clone_still_asks_for_groups():
    with sklearn.config_context(enable_metadata_routing=True):
        copied = sklearn.clone(Classifier().set_fit_request(groups=True))
        assert copied.get_metadata_routing().fit.requests["groups"] is True
