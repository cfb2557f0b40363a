import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_rows, frame, streamed
from hypothesis import given, settings
from hypothesis import strategies as st

import patchloom
from patchloom import AnomalyDetector, Classifier, Forecaster, InputError, Recording, Regressor
from patchloom.windows.layouts.encoding import EventEncoding


def rig(seconds=8, warm=0.0, seed=0):
    """Simulated motion at 100 Hz, a pulse at 25 Hz and a temperature at 1 Hz, each with its times."""
    random = np.random.default_rng(seed)
    rates = {"motion": 100, "pulse": 25, "heat": 1}
    arrays = {
        name: (random.standard_normal(seconds * rate), np.arange(seconds * rate) / rate) for name, rate in rates.items()
    }
    return arrays | {"heat": (30 + warm + 0.2 * arrays["heat"][0], arrays["heat"][1])}


def as_table(arrays):
    return (
        pd.DataFrame({name: pd.Series(values, times.round(6)) for name, (values, times) in arrays.items()})
        .rename_axis("time")
        .reset_index()
    )


@pytest.fixture(scope="module")
def models():
    X, y = [rig(warm=seed % 2, seed=seed) for seed in range(30)], np.arange(30) % 2
    return {
        "classifier": Classifier("4s", patch="1s", steps=60).fit(X, y),
        "resampled": Classifier("4s", patch="1s", align="resample", steps=60).fit(X, y),
        "causal": Regressor("4s", patch="0.4s", causal=True, steps=60).fit(X, y),
        "detector": AnomalyDetector(steps=30).fit(rig(200)),
    }


@pytest.mark.parametrize("kind", ["classifier", "resampled", "causal"])
def test_the_slowest_channel_is_learned(models, kind):
    X = [rig(warm=seed % 2, seed=seed) for seed in range(100, 120)]
    assert (np.round(models[kind].predict(X)) == np.arange(20) % 2).mean() > 0.9


def test_each_rate_is_patched_in_its_own_samples(models):
    model, arrays = models["classifier"], rig()
    assert [each.shape.patch for each in model.predictor_.transformer.tokenizer.rates] == [100, 25, 2]
    values = model.schema_.conform(Recording.from_arrays(arrays), 400).values
    np.testing.assert_array_equal(values[1, 3::4], arrays["pulse"][0])
    np.testing.assert_array_equal(values[2], arrays["heat"][0].repeat(100))


def test_a_reading_expires_and_blanks_in_a_table_are_a_slower_rate(models):
    arrays = rig()
    values = models["classifier"].schema_.conform(Recording.from_arrays(arrays | {"heat": ([30.0], [0.0])}), 400).values
    assert np.isnan(values[2]).sum() == 800 - 160
    assert_same_rows(models["classifier"].annotate(as_table(arrays)), models["classifier"].annotate(arrays))
    assert AnomalyDetector(steps=1).fit(as_table(rig(60))).schema_.slow[1][:2] == (2, 1)


def test_the_detector_names_a_slow_channel(models):
    arrays = rig(120, seed=1)
    assert models["detector"].alarms(arrays).empty
    arrays["heat"][0][60:] += 3
    assert models["detector"].alarms(arrays)["channel"].tolist() == ["heat"]


@pytest.mark.parametrize("kind", ["classifier", "causal", "detector"])
@settings(max_examples=5)
@given(step=st.floats(0.1, 3), lag=st.floats(0, 0.8))
def test_a_stream_of_several_rates_gives_the_batch_rows(models, kind, tmp_path_factory, step, lag):
    model, arrays, rows, path = models[kind], rig(20, seed=2), [], tmp_path_factory.mktemp("state") / "state"
    live = model.stream()
    for number, end in enumerate(np.arange(step, 22 + step, step)):
        delays = {"motion": 0, "pulse": lag / 2, "heat": lag}
        parts = {name: ((times + delays[name]) // step == number) for name, (_, times) in arrays.items()}
        if chunk := {
            name: (values[parts[name]], times[parts[name]])
            for name, (values, times) in arrays.items()
            if parts[name].any()
        }:
            rows.append(live.push(chunk))
        if 9 < end <= 9 + step:
            live.save(path)
            live = model.stream(state=path)
    expected = model.annotate(arrays)
    assert_same_rows(pd.concat([*filter(len, [*rows, live.flush()])], ignore_index=True), expected)
    assert_same_rows(streamed(model.stream(), as_table(arrays), [int(100 * step)]), expected)
    assert_same_rows(streamed(model.stream(), as_table(arrays).to_numpy().T[1:], [int(100 * step)]), expected)


def test_a_forecaster_resamples_and_says_so(caplog):
    assert Forecaster(10, steps=5).fit(rig()).predict(rig()).shape == (10, 3)
    assert "resampled from 25 Hz to 100 Hz" in caplog.text


def flashes(count, seed):
    """Simulated events on a small sensor. They drift left or right, so only time and place together tell the class."""
    random, y, X = np.random.default_rng(seed), np.array(["left", "right"] * (count // 2)), []
    for label in y:
        times = random.random(random.integers(60, 120))
        x = 10 * (times if label == "right" else 1 - times) + random.normal(0, 1, len(times))
        X.append(Recording.from_events(times, {"x": x, "on": random.integers(2, size=len(times))}))
    return X, y


@pytest.mark.parametrize("tokenizer", ["auto", "events"])
def test_events_are_classified_and_the_model_is_saved(tokenizer, tmp_path):
    model, (X, y) = Classifier(tokenizer=tokenizer, steps=120).fit(*flashes(60, 0)), flashes(30, 1)
    assert patchloom.evaluate(model, X, y)["auroc"] > 0.95
    model.save(tmp_path)
    np.testing.assert_allclose(patchloom.load(tmp_path).predict_proba(X[3:4]), model.predict_proba(X)[3:4], atol=1e-5)
    with pytest.raises(InputError, match="cannot run on a stream"):
        model.stream()


def test_the_token_budget_is_never_silent_and_covers_the_whole_window(caplog):
    X, y = flashes(20, 0)
    model = Classifier(tokenizer="events", max_tokens=20, steps=2).fit(X, y)
    caplog.clear()
    windows = model._case_windows(X)
    model.predict(X)
    assert "20 of 20 windows hold more events than the 20 of max_tokens" in caplog.text
    times = windows.take_events(slice(None), 20)[..., 0]
    assert (times.shape, (times[:, 0] < 0.2).all(), (times[:, -1] > 0.8).all()) == ((20, 20), True, True)
    assert np.isfinite(windows.take_events(slice(None), 500)[..., 0]).sum(1).tolist() == list(map(len, X))


def test_bins_count_every_event():
    (recording, _), _ = flashes(2, 0)
    bins = EventEncoding.learn([recording], 1).signal(recording, rate=5).values.astype(float)
    times = recording.main.times
    counts = np.histogram(times, times[0] + np.arange(6) / 5)[0]
    np.testing.assert_allclose([bins[0] ** 2, (bins[3:] ** 2).sum(0)], [counts, counts], rtol=1e-5)


def test_irregular_readings_in_one_long_table_from_the_command_line(cli, tmp_path):
    random, rows = np.random.default_rng(0), []
    for stay in range(80):
        for name in ["pulse", "lactate", "rare"][: 2 + (stay % 7 == 0)]:
            times = random.uniform(0, 3600, random.integers(4, 12))
            values = random.normal(3 * (name == "lactate") * (stay % 2), 1, len(times))
            rows.append(pd.DataFrame({"stay": stay, "ill": stay % 2, "time": times, "test": name, "result": values}))
    pd.concat(rows).to_csv(path := tmp_path / "a.csv", index=False)
    options = "--label ill --group stay --variable test --value result --steps 100"
    status, output, errors = cli("fit", "classify", path, *options.split(), "--out", tmp_path / "model")
    assert (status, "12 bins" in errors, "auroc" in output) == (0, True, True), errors
    rows = frame(cli("predict", tmp_path / "model", path)[1])
    assert (rows["stay"].tolist(), (rows["label"] == rows["stay"] % 2).mean() > 0.9) == (list(range(80)), True)


def test_windows_along_a_long_recording_of_events():
    random = np.random.default_rng(0)
    times = np.concatenate([20 * part + 20 * random.random(200 * (1 + 3 * (part % 2))) for part in range(8)])
    labels = pd.DataFrame(
        {"start": [f"{20 * part}s" for part in range(7)], "end": [f"{20 * part + 19}s" for part in range(7)]}
    )
    recording = Recording.from_events(times)
    model = Classifier("4s", steps=80).fit(patchloom.Dataset([recording], [labels.assign(label=np.arange(7) % 2)]))
    rows = model.annotate(recording).query("start % 20 < 16")
    assert (rows["label"] == rows["start"] // 20 % 2).mean() > 0.9
    with pytest.raises(InputError, match="holds events"):
        AnomalyDetector().fit(recording)
