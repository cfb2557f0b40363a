"""A score is of what the user will get, and nothing leaks into it."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_rows, frame, running, streamed, timed, waves, write_photos
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import patchloom
from patchloom import AnomalyDetector, Classifier, Dataset, Forecaster, InputError, Regressor, read_dataset
from patchloom.reading.labelled.photos import as_photos
from patchloom.scoring.splits import folds, hold_out_groups

RANDOM = np.random.default_rng(0)


def engines(lives, left=0):
    """Simulated engines whose one sensor shows their remaining life."""
    tables = [pd.DataFrame({"unit": unit, "rul": np.arange(life, left - 1, -1)}) for unit, life in enumerate(lives, 1)]
    table = pd.concat(tables, ignore_index=True)
    return table.assign(wear=table["rul"] / 50 + RANDOM.normal(0, 0.03, len(table)))


def test_remaining_life_is_that_at_the_newest_row(cli, file, tmp_path):
    train, test = file(engines(range(150, 250, 7)), "train.csv"), file(engines([203, 171], left=24), "test.csv")
    arguments = "--label", "rul", "--group", "unit", "--window", 40, "--steps", 200, "--out", tmp_path / "m", "--json"
    assert json.loads(cli("fit", "regress", train, *arguments)[1])["scores"]["rmse"] < 5
    last = frame(cli("predict", tmp_path / "m", test)[1]).groupby("path", sort=False).last()
    assert last["end"].tolist() == [180, 148]
    np.testing.assert_allclose(last["value"], 24, atol=5)
    np.testing.assert_allclose(patchloom.load(tmp_path / "m").predict(test), last["value"], rtol=1e-4)
    notes = json.loads(cli("evaluate", tmp_path / "m", test, "--json")[1])["notes"]
    assert ["seen in training" in note for note in notes] == [False]
    assert "seen in training" in cli("evaluate", tmp_path / "m", train)[1]


def test_a_regressor_of_an_earlier_format_keeps_its_meaning():
    from saved_models import FOLDER

    assert patchloom.load(FOLDER / "1-regressor").target == "mean"


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [40, 64, 331])
def test_the_last_row_ends_on_the_newest_sample(causal, length):
    model, X = Classifier(64, causal=causal, steps=2).fit(*waves()), RANDOM.normal(size=(2, length))
    live = model.stream()
    rows = streamed(live, X, [23])
    assert (rows["end"].iloc[-1], rows["end"].is_unique, live.flush().empty) == (length, True, True)
    assert_same_rows(rows, model.annotate(X))


@settings(max_examples=15)
@given(st.integers(2, 5), st.booleans(), st.sampled_from([300, 200]), st.integers(0, 99))
def test_copies_are_never_on_both_sides(count, grouped, copied, seed):
    random = np.random.default_rng(seed)
    signals = list(random.normal(size=(2 * count, 1, 300)))
    signals += [own[:, :copied].copy() for own in signals]
    order = random.permutation(len(signals))
    labels, groups = np.resize(["a", "b"], len(signals))[order], np.arange(len(signals)) if grouped else None
    data = Dataset([signals[index] for index in order], labels, groups)
    splits = folds(data, 2, 16, None, True) + ([hold_out_groups(data, [0, 1], 16, None)] if grouped else [])
    for split in splits:
        train, test = (
            {
                value
                for index, start, end in side[["recording", "start", "end"]].values
                for value in data.recordings[index]["0"][start:end]
            }
            for side in (split.train, split.test)
        )
        assert train and test and not train & test
    assert len(splits) >= 2


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_a_copy_of_the_label_is_no_input(kind, caplog):
    label = RANDOM.integers(3, size=30).repeat(100) if kind is Classifier else np.arange(3000.0) % 700
    table = running(3000).assign(label=label, code=24 * label + 1, gear=RANDOM.integers(3, size=30).repeat(100))
    assert kind(32, steps=2).fit(read_dataset(table)).channels_ == [*running(1), "gear"]
    assert "code only repeats the label" in caplog.text
    assert kind(32, steps=2).fit(read_dataset(table, channels=["flow", "code"])).channels_ == ["flow", "code"]


def test_spellings_are_joined():
    labels = np.repeat(["Inner Race", "ok", "inner_race", "OK", "Inner Race", "ok", "A", "a"], 50)
    data = read_dataset(
        running(400).assign(label=labels, group=np.repeat(["Pump 1", "pump1", "p-1-11", "p-11-1"], 100))
    )
    assert (set(data.labels), len(set(data.groups))) == ({"Inner Race", "ok", "A", "a"}, 3)
    cases = Dataset(list(RANDOM.normal(size=(8, 1, 50))), ["a", "b"] * 4, ["x 1", "X1", "y 1", "Y_1"] * 2)
    assert [set(split.test["group"]) for split in folds(cases, 4, 8, None, True)] == [{"x 1", "X1"}, {"y 1", "Y_1"}]


def test_labels_spelled_otherwise_than_in_training_count_as_theirs(classifier):
    X, y = waves(seed=3)
    assert patchloom.evaluate(classifier, X, np.char.upper(y))["accuracy"] == classifier.score(X, y) > 0.8


def test_the_model_scored_and_the_one_saved_are_of_one_recipe(monkeypatch):
    monkeypatch.setattr("patchloom.windows.members.ridge._FEW_WINDOWS", 50)
    fitted, fit = [], Classifier.fit
    monkeypatch.setattr(Classifier, "fit", lambda model, data: fitted.append(model) or fit(model, data))
    for count, blended in (60, False), (50, True):
        result = patchloom.fit_and_score(Classifier(steps=2), *waves(count)).evaluation
        assert ["ridge" in model.members_.index for model in fitted[-2:]] == [blended] * 2
        assert "no group was held out" in result.notes[-1]


def logged(rate, columns=("x", "y")):
    time = np.arange(2 * rate) / rate
    return pd.DataFrame({"time": time} | {name: RANDOM.normal(size=len(time)) for name in columns})


def test_the_many_files_decide_and_the_odd_ones_are_named(file, tmp_path, caplog):
    for number in range(12):
        table = logged(20 if number == 5 else 200, {0: "x", 7: "xyz"}.get(number, "xy"))
        file(table, f"{'ab'[number % 2]}/{number}.csv")
    model = Classifier(64, steps=2).fit(tmp_path)
    assert (model.channels_, model.rate_) == (["x", "y"], 200)
    assert all(f"{number}.csv" in caplog.text for number in (0, 5, 7))


def test_a_class_that_alone_is_slow_sets_the_rate():
    recordings = [logged(50 if number < 2 else 200) for number in range(12)]
    assert Classifier(32, steps=2).fit(recordings, ["a"] * 2 + ["b"] * 10).rate_ == 50


@settings(max_examples=12)
@given(st.sampled_from(["slower", "offset", "irregular", "faster", "gaps", "blank cells"]), st.integers(0, 99))
def test_nothing_after_an_origin_changes_its_forecast(form, seed):
    random, hours = np.random.default_rng(seed), np.arange(500.0)
    times = {
        "slower": hours[random.integers(7) :: 7],
        "offset": hours + random.uniform(0.1, 0.9),
        "irregular": np.sort(random.uniform(0, 499, 300)),
        "gaps": hours[random.random(500) < 0.8],
    }.get(form, hours)
    own = np.sort(random.uniform(0, 499, 600)) if form == "irregular" else hours

    def table(target, other):
        values = np.sin(other / 3) if form != "blank cells" else np.where(other % 5, np.nan, np.sin(other / 3))
        parts = ("load", target, np.sin(target / 4)), ("report", other, values)
        return pd.concat(pd.DataFrame({"time (h)": at, "tag": name, "value": each}) for name, at, each in parts)

    data = table(own, times)
    model = Forecaster(6, targets="load", context=32, mix_channels=True, steps=3).fit(data[data["time (h)"] < 300])
    data = table(*[np.arange(2000) / 4] * 2) if form == "faster" else data
    before = model.backtest(data, start="310h").details
    origin = random.choice(before["origin"].unique()[:-2])
    changed = data.assign(value=data["value"] + 50 * (data["time (h)"] > origin + 0.04))
    after, sent = model.backtest(changed, start="310h").details, before["origin"] <= origin
    np.testing.assert_allclose(after["forecast"][sent], before["forecast"][sent], atol=1e-5)
    assert not np.allclose(after["forecast"][~sent], before["forecast"][~sent], atol=0.1)


def test_a_fault_with_no_data_is_missed_and_catches_stand_beside_chance(detector):
    table = running(6000, 1).assign(label=0)
    table.loc[1000:1499, ["flow", "label"]] += [4, 1]
    table.loc[3000:3499] = [np.nan, np.nan, np.nan, 1]
    result = patchloom.evaluate(detector, table)
    assert (result["events_caught"], result["missed_alarm_share"]) == (0.5, pytest.approx(0.5, abs=0.05))
    assert result["caught_by_chance"] < 0.1

    table = running(20_000, 2).assign(label=(np.arange(20_000) // 2000 % 2))  # faults that change nothing
    table.loc[250::500, "flow"] = 90
    result = patchloom.evaluate(detector, table)
    assert (result["events_caught"], result["caught_by_chance"] > 0.95) == (1, True)


def test_a_detectors_notes_are_true_and_said_once(cli, file, detector, tmp_path, caplog):
    errors = cli("fit", "detect", file(timed(running())), "--steps", 2, "--out", tmp_path / "m")[2]
    assert errors.count("extrapolated") == 1
    table = running(1000, 1)
    detector.annotate(table.assign(flow=table["flow"] + 40))
    assert "unit" not in caplog.text
    detector.annotate(table.assign(flow=table["flow"] * 60))
    assert "check its unit" in caplog.text


@pytest.mark.parametrize("column", ["label", "anomaly"])
def test_python_learns_no_labelled_fault_as_normal(column):
    table = running(8000).assign(**{column: np.arange(8000) // 6000})
    table.loc[6000:, "flow"] += 5
    model = AnomalyDetector(rate=100, steps=2).fit(table)
    assert model.schema_.mean[1] == pytest.approx(20, abs=0.1)
    assert model.calibrate([table]).schema_.mean[1] == pytest.approx(20, abs=0.1)


def test_every_way_in_reads_with_the_saved_options(cli, file, tmp_path):
    X, y = waves(20, 200)
    table = pd.DataFrame({"raw": np.hstack(X)[0], "label": y.repeat(200)})
    table.loc[::9, "raw"] = -1234
    model = Classifier(200, steps=20).fit(read_dataset(table, channels={"x": "raw"}, missing=-1234))
    expected = model.predict_proba(np.where(table["raw"][:200] == -1234, np.nan, table["raw"][:200])[None, None])
    for given_as in table[:200], [table[:200]], file(table[:200]):
        np.testing.assert_allclose(model.predict_proba(given_as), expected, atol=1e-6)
    model.save(tmp_path / "m")
    file(table[200:400], "other.csv")
    manifest = file("path,start,end,label\ndata.csv,0,200,slow\nother.csv,0,200,fast\n", "list.csv")
    rows = frame(cli("explain", tmp_path / "m", manifest, "--out", tmp_path / "why")[1])
    assert (rows["answer"].tolist(), len(list((tmp_path / "why").iterdir()))) == (["slow", "fast"], 2)
    with pytest.raises(InputError, match="is a manifest"):
        model.explain(manifest)


def test_a_case_with_no_values_gets_no_answer(classifier):
    X = waves(4)[0]
    X[2] = np.nan
    with pytest.raises(InputError, match="case 2 holds no values"):
        classifier.predict(X)


def test_scikit_learns_tables():
    X, y = waves(24, channels=1)
    pipeline = make_pipeline(StandardScaler(), Classifier(steps=30)).set_output(transform="pandas").fit(X[:, 0], y)
    assert (pipeline.predict(X[:, 0]).tolist(), pipeline[-1].n_features_in_) == (y.tolist(), 64)
    wide = pd.DataFrame(X[:, 0]).add_prefix("t")
    assert (cross_val_predict(Classifier(steps=30), wide, y, cv=2) == y).mean() > 0.9

    table, high = running(3000), np.arange(3000) // 500 % 2
    table["flow"] += 5 * high
    model = Classifier(32, steps=40).fit(table, high)
    assert model.score(table, high) == (model.predict(table) == high).mean() > 0.95
    assert Regressor(32, steps=60).fit(read_dataset(table.assign(label=high))).score(table, high) > 0.8
    assert model.n_features_in_ == 3


def test_photos_in_split_folders_with_masks(tmp_path):
    write_photos(tmp_path / "train"), write_photos(tmp_path / "val", 4)
    mask = Image.fromarray(np.pad(np.full((10, 10), 255, np.uint8), 15))
    (tmp_path / "ground_truth" / "red").mkdir(parents=True)
    for name in "train/red/0_mask.png", "train/blue/1.bmp", "ground_truth/red/2_mask.png":
        mask.save(tmp_path / name)
    photos = as_photos(tmp_path)
    assert photos.table["label"].value_counts().to_dict() == {"blue": 8, "red": 8}


def test_a_class_called_mask_is_a_class(tmp_path):
    write_photos(tmp_path)
    (tmp_path / "red").rename(tmp_path / "mask")
    (tmp_path / "mask" / "0.png").rename(tmp_path / "mask" / "1.png")
    assert len(as_photos(tmp_path)) == 12
