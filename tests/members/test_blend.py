"""The blend's weights against optima found another way, and members in whole models. The data is simulated."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, assert_same_rows, running, seasons, streamed, waves
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from scipy.optimize import minimize

import patchloom
from patchloom import AnomalyDetector, Classifier, Forecaster, InputError, Regressor
from patchloom.features.kernels import RandomKernels
from patchloom.members.blend import weigh
from patchloom.members.losses import LogLoss, SquaredError
from patchloom.windows.members import catalogue


@given(st.integers(0, 10**6), st.integers(2, 5))
def test_with_much_data_the_weights_are_those_of_constrained_least_squares(seed, count):
    random = np.random.default_rng(seed)
    errors = random.uniform(0.3, 2, (count, 1)) * random.standard_normal((count, 400)) + random.standard_normal(400)
    even = np.full(count, 1 / count)

    def rmse(weights):
        return np.sqrt(np.mean((weights @ errors) ** 2))

    best = minimize(rmse, even, bounds=[(0, 1)] * count, constraints={"type": "eq", "fun": lambda w: w.sum() - 1})
    weights = weigh(SquaredError(errors, 10**6), even)
    assert (weights.min() >= 0, weights.sum()) == (True, pytest.approx(1))
    assert rmse(weights) < 1.005 * best.fun


def test_the_weights_leave_the_prior_as_the_evidence_grows():
    errors = np.random.default_rng(0).standard_normal((2, 5000)) * np.c_[[1, 2]]  # whose best weights are 0.8 and 0.2
    first = [weigh(SquaredError(errors, count), np.array([0.25, 0.75]))[0] for count in (0, 10, 5000)]
    assert first[0] == 0.25 < first[1] < first[2] == pytest.approx(0.8, abs=0.04)


def test_logits_of_noise_are_dropped():
    random = np.random.default_rng(0)
    classes, noise = random.integers(3, size=2000), random.standard_normal((2, 2000, 3))
    logits = np.stack([2 * np.eye(3)[classes] + noise[0], 3 * noise[1]])
    assert weigh(LogLoss(logits, classes, np.zeros(3), 2000), np.array([0.25, 0.75])).tolist() == [1, 0]


# The example member that the manual shows.
exec(re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text())[1], example := {})
ChannelMeans = example["ChannelMeans"]


@pytest.fixture
def registered():
    catalogue.MEMBERS.append(ChannelMeans)
    yield
    catalogue.MEMBERS.remove(ChannelMeans)


def levels(seed):
    X = np.random.default_rng(seed).standard_normal((200, 2, 32))
    return X, X[:, 0].mean(1)


def test_a_new_member_is_weighed_saved_streamed_and_exported(registered, tmp_path):
    Regressor(steps=10).fit(*levels(0)).save(tmp_path / "model")
    model, (X, y) = patchloom.load(tmp_path / "model"), levels(1)
    assert model.members_["weight"].to_dict() == {"transformer": 0, "ridge": 0, "trees": 0, "means": 1}
    np.testing.assert_allclose(model.predict(X), y, atol=1e-5)
    assert_same_rows(streamed(model.stream(), np.hstack(X[:5])), model.annotate(np.hstack(X[:5])))
    assert patchloom.export(model, tmp_path / "model.onnx") < 1e-4


def test_a_dropped_member_costs_nothing(registered, tmp_path):
    model, calls = Regressor(steps=10).fit(*levels(0)), []
    model.save(tmp_path)
    saved = {name.partition(".")[0] for name in load_file(next(tmp_path.glob("weights*")))}
    assert saved == {"transformer", "means", "trees", "familiarity"}  # not the ridge; the trees are the baseline
    model.predictor_.transformer.tokenizer.register_forward_hook(lambda *_: calls.append(1))
    model.predict(levels(1)[0])
    assert not calls
    assert model.embed(levels(1)[0]).shape == (200, 64 + 1) and calls


def test_a_refusal_names_the_member(registered, tmp_path, monkeypatch):
    model = Regressor(members="means").fit(*levels(0))
    monkeypatch.setattr(ChannelMeans, "streams", False), monkeypatch.setattr(ChannelMeans, "exports", False)
    for attempt, cause in [
        (model.stream, "member means never streams"),
        (lambda: patchloom.export(model, tmp_path / "m.onnx"), "member means never exports"),
        (lambda: Classifier(causal=True, members="ridge").fit(*waves()), "member ridge .* causal"),
        (lambda: Classifier(members=["forest"]).fit(*waves()), "'forest'; choose one of 'transformer', 'ridge'"),
        (lambda: Forecaster(members=[]).fit(seasons()), r"members is \[\]"),
    ]:
        with pytest.raises(InputError, match=cause):
            attempt()


def test_a_members_score_is_of_groups_that_it_had_not_seen():
    """Each group has its own random label, so only a member that saw the validation groups could score."""
    random, groups = np.random.default_rng(0), np.arange(300) // 10
    X = random.standard_normal((30, 1, 64))[groups] + 0.1 * random.standard_normal((300, 1, 64))
    y = random.standard_normal(30)[groups]
    model = Regressor(steps=100).fit(X, y, groups)
    assert model.members_["score"].min() > 0.5 * y.std()
    assert model.score(X, y) > 0.8  # and they were trained on afterwards


def test_features_are_computed_once_a_fit(monkeypatch):
    counts, forward = [], RandomKernels.forward
    monkeypatch.setattr(RandomKernels, "forward", lambda self, x: counts.append(len(x)) or forward(self, x))
    Classifier(steps=2).fit(*waves(60))
    assert sum(counts) == 60


def test_a_forecasters_weights_follow_its_members_errors():
    table = seasons(2000)
    model = Forecaster(12, members=["transformer", "ridge"], steps=2).fit(table[:1600])
    assert model.members_["weight"].idxmax() == model.members_["score"].idxmin() == "ridge"
    alone = Forecaster(12, members="ridge").fit(table[:1600])
    assert alone.members_["score"]["ridge"] == pytest.approx(alone.backtest(table)["mse"] ** 0.5, rel=0.15)
    assert model.backtest(table)["mse"] < 1.05 * alone.backtest(table)["mse"]


@pytest.mark.parametrize(("member", "silent"), [("level", "shape"), ("transformer", "level")])
def test_a_detector_watches_only_its_members(member, silent, tmp_path):
    AnomalyDetector(rate=100, members=member).fit(running()).calibrate(running(seed=2)).save(tmp_path)
    model, data = patchloom.load(tmp_path), running(2000, 1)
    data.loc[1000:, "flow"] += 5
    data.loc[1000:, "shake (g)"] = np.random.default_rng(0).permutation(data.loc[1000:, "shake (g)"])
    rows = model.annotate(data)
    assert (model.members_.index.tolist(), rows[silent].max() < 1e-9) == ([member], True)
    assert (rows["alarm"][:60].any(), rows["alarm"][-40:].all()) == (False, True)


def test_the_command_and_the_report_show_the_members(cli, tmp_path):
    X, y = waves(24, 128)
    pd.DataFrame(np.hstack(X).T, columns=["x", "y"]).assign(label=y.repeat(128)).to_csv(tmp_path / "a.csv", index=False)
    fit = "fit", "classify", tmp_path / "a.csv", "--steps", 5, "--out", tmp_path / "m"
    rows = json.loads(cli(*fit, "--json", "--report", tmp_path / "r.html")[1])["members"]
    pd.testing.assert_frame_equal(
        pd.DataFrame(rows).set_index("member"), patchloom.load(tmp_path / "m").members_, check_dtype=False
    )
    assert "<td>ridge</td>" in (tmp_path / "r.html").read_text()
    output = cli(*fit, "--members", "transformer")[1]
    assert ("transformer" in output, "ridge" in output) == (True, False)
