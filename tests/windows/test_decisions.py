"""The answers that users act on: intervals, the miss rate, rare classes, unfamiliar input and the worst mistakes."""

import io
import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import patchloom
from patchloom import Classifier, InputError, Regressor
from patchloom.scoring.operating_point import least_to_pass


def levels(count, seed, share=0.5, gap=0.4):
    """A fault raises the level a little, so that the classes overlap."""
    random = np.random.default_rng(seed)
    is_fault = random.random(count) < share
    return random.standard_normal((count, 1, 16)) + gap * is_fault[:, None, None], np.where(is_fault, "worn", "good")


def engines(numbers):
    rows = []
    for number in numbers:
        random = np.random.default_rng(number)
        life = np.arange(random.integers(60, 90))[::-1]
        heat = 50 - life / 10 + random.normal(0, 0.5, len(life))
        rows.append(pd.DataFrame({"engine": f"{number:03}", "cycle": np.arange(len(life)), "heat": heat, "life": life}))
    return pd.concat(rows)


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.3])
def test_the_rule_keeps_its_promise_on_average(rate):
    random = np.random.default_rng(0)
    passed = [1 - least_to_pass(random.random(100), rate) for _ in range(2000)]
    assert rate - 0.012 < np.mean(passed) < rate + 0.002


def test_miss_rate_sets_the_operating_point(tmp_path):
    (X, y), (new, truth) = levels(3000, 0), levels(4000, 1)
    usual = Classifier(members="trees").fit(X, y)
    Classifier(members="trees", normal="good", miss_rate=0.03).fit(X, y).save(tmp_path / "m")
    strict = patchloom.load(tmp_path / "m")
    missed = [np.mean(model.predict(new)[truth == "worn"] == "good") for model in (usual, strict)]
    assert missed[0] > 0.15
    assert 0.005 < missed[1] < 0.05
    result = patchloom.evaluate(strict, new, truth)
    assert result.scores["missed_faults"] == pytest.approx(missed[1])
    assert result.scores["false_alarms"] == pytest.approx(np.mean(strict.predict(new)[truth == "good"] == "worn"))
    assert "Missed faults against false alarms" in [picture.heading for picture in result.pictures]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"miss_rate": 0.1}, "needs normal"), ({"miss_rate": 2, "normal": "good"}, "below 1"), ({"normal": "ok"}, "worn")],
)
def test_a_bad_operating_point_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        Classifier(**options).fit(*levels(40, 0))


def test_a_rare_class_is_predicted():
    new, truth = levels(2000, 1, gap=1.5)
    predicted = Classifier(steps=50).fit(*levels(1000, 0, share=0.015, gap=1.5)).predict(new)
    assert np.mean(predicted[truth == "worn"] == "worn") > 0.8
    assert np.mean(predicted[truth == "good"] == "good") > 0.98


@pytest.mark.parametrize(("change", "share"), [(lambda x: x, 0), (lambda x: x + 4, 1), (lambda x: x / 10, 1)])
def test_unfamiliar_input_is_flagged(change, share):
    model = Classifier(members="ridge").fit(*levels(300, 0))
    flags = [model.annotate(change(case))["unfamiliar"].item() for case in levels(50, 1)[0]]
    assert np.mean(flags) == pytest.approx(share, abs=0.05)


def test_intervals_cover_and_widen_with_the_noise():
    def cases(count, seed):
        random = np.random.default_rng(seed)
        level = random.uniform(1, 5, count)
        return level[:, None, None] + random.normal(0, 0.01, (count, 1, 8)), level * random.normal(1, 0.1, count)

    model, (new, truth) = Regressor(members="trees").fit(*cases(2000, 0)), cases(3000, 1)
    low, middle, high = model.predict_quantiles(new).T
    np.testing.assert_allclose(middle, model.predict(new))
    for part in middle < 2, middle > 4:
        assert 0.7 < np.mean(((low <= truth) & (truth <= high))[part]) < 0.9
    assert (high - low)[middle > 4].mean() > 2 * (high - low)[middle < 2].mean()


def test_remaining_life_from_the_command_line(cli, file, tmp_path):
    model, test = tmp_path / "m", engines(range(30, 36))
    options = "--label", "life", "--group", "engine", "--time", "cycle", "--window", 10, "--steps", 50, "--json"
    result = json.loads(cli("fit", "regress", file(engines(range(30))), *options, "--out", model)[1])
    assert result["baseline"]["name"] == "boosted trees"

    running = file(test[test["life"] >= 20].drop(columns="life"), "running.csv")
    output = cli("predict", model, running, "--per", "case", "--quantiles", "0.1,0.9")[1]
    rows = pd.read_csv(io.StringIO(output), dtype={"engine": str})
    assert rows["engine"].unique().tolist() == test["engine"].unique().tolist()
    assert rows.groupby("quantile")["value"].mean().between([12, 20], [20, 28]).all()

    scored = json.loads(cli("evaluate", model, file(test, "test.csv"), "--out", tmp_path / "rows.csv", "--json")[1])
    rows = pd.read_csv(tmp_path / "rows.csv")
    errors = (rows["answer"] - rows["label"]).abs()
    assert (errors.round(6).is_monotonic_decreasing, errors.mean()) == (True, pytest.approx(scored["scores"]["mae"]))
    again = patchloom.predict_files(model, tmp_path / "rows.csv", per="case")
    np.testing.assert_allclose(np.sort(again["value"]), np.sort(rows["answer"]), atol=1e-3)
    assert json.loads(cli("evaluate", model, tmp_path / "rows.csv", "--json")[1])["scores"]["mae"] == pytest.approx(
        errors.mean()
    )


def test_trees_export_with_their_operating_point(tmp_path):
    X, y = levels(200, 0)
    patchloom.export(model := Classifier(members="trees", normal="good", miss_rate=0.1).fit(X, y), tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    np.testing.assert_allclose(
        session.run(None, {session.get_inputs()[0].name: X.astype(np.float32)})[0], model.predict_proba(X), atol=1e-3
    )
    least = json.loads(session.get_modelmeta().custom_metadata_map["patchloom"])["least_normal"]
    assert ((model.predict_proba(X)[:, 0] > max(least, 0.5)) == (model.predict(X) == "good")).all()


def test_the_worst_mistakes_come_first_and_are_drawn(cli, file, tmp_path):
    X, y = levels(60, 0, gap=3)
    Classifier(members="ridge").fit([pd.DataFrame({"x": case[0]}) for case in X], y).save(tmp_path / "m")
    runs = pd.DataFrame({"path": [file(pd.DataFrame({"x": x[0]}), f"{n}.csv").name for n, x in enumerate(X[:9])]})
    runs["label"] = np.where((y[:9] == "good") ^ (runs.index == 4), "good", "worn")
    outputs = "--out", tmp_path / "out/rows.csv", "--report", tmp_path / "report.html"
    assert cli("evaluate", tmp_path / "m", file(runs, "runs.csv"), *outputs)[0] == 0
    rows = pd.read_csv(tmp_path / "out/rows.csv")
    assert (rows["path"][0].endswith("4.csv"), rows["right"].tolist()) == (True, [False] + [True] * 8)
    assert "The worst mistakes" in (tmp_path / "report.html").read_text()
    assert patchloom.evaluate(patchloom.load(tmp_path / "m"), tmp_path / "out/rows.csv").scores["accuracy"] == 8 / 9
