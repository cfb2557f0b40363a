import copy
import json
import re

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_rows, running, timed
from sklearn.base import clone
from sklearn.metrics import f1_score

import patchloom
from patchloom import AnomalyDetector, InputError

SHAKE, FLOW, PRESSURE = running(1)
ONSET = 2000


def faulty(channel, change, rows=4000):
    table = running(rows, seed=1)
    table.loc[ONSET:, channel] = change(table[channel].to_numpy()[ONSET:])
    return table


def test_normal_running_raises_no_alarm(detector):
    assert detector.alarms(running(60_000, seed=2)).empty


@pytest.mark.parametrize(
    ("channel", "change"),
    [
        (PRESSURE, lambda x: x + 0.02),
        (FLOW, lambda x: x - 1),
        (FLOW, lambda x: 20 + 2 * (x - 20)),
        (SHAKE, lambda x: 0.5 * x),
        (PRESSURE, lambda x: 5 + 0 * x),
    ],
    ids=["level up", "level down", "louder", "quieter", "stuck"],
)
def test_a_lasting_change_of_level_or_amplitude_alarms_to_the_end(detector, channel, change):
    table = faulty(channel, change, 30_000)
    (event,) = detector.alarms(table).to_dict("records")
    assert (event["channel"], event["end"], event[f"share_{channel}"] > 0.9) == (channel, 300, True)
    assert 19.8 < event["start"] < 22
    assert detector.predict(table)[ONSET + 200 :].mean() > 0.97


@pytest.mark.parametrize(
    ("channel", "change"),
    [
        (SHAKE, lambda x: 0.768 * np.sqrt(2) * np.sin(0.3 * np.arange(len(x)))),
        (FLOW, lambda x: 20 + (x - 20 + np.roll(x - 20, 1)) / np.sqrt(2)),
    ],
    ids=["a harmonic is lost", "noise changes colour"],
)
def test_a_change_of_shape_alone_is_caught_where_the_level_score_is_blind(channel, change):
    detector = AnomalyDetector(rate=100).fit(running(20_000))
    rows = detector.annotate(faulty(channel, change)).query("start > 25")
    assert (rows["level"] > detector.threshold_).mean() < 0.05
    assert rows["alarm"].mean() > 0.7
    assert set(rows.loc[rows["alarm"], "channel"]) == {channel}


def test_a_slow_drift_does_not_flood_it_but_a_jump_on_top_alarms():
    table = running(40_000)
    table["temperature"] = 60 + np.arange(40_000) / 4000 + np.random.default_rng(1).normal(0, 0.05, 40_000)
    model = AnomalyDetector(rate=100).fit(table[:6000])
    assert not model.predict(table).any()
    table.loc[30_000:, "temperature"] += 8
    assert model.predict(table)[30_200:].all()
    assert model.alarms(table)["channel"].tolist() == ["temperature"]


@pytest.mark.parametrize("seed", range(4))
def test_slow_wear_on_a_steady_channel_is_not_followed(seed):
    model, table = AnomalyDetector(steps=5).fit(running(600, seed)), running(60_000, 9)
    table[FLOW] += np.linspace(0, 8, 60_000)
    assert set(model.annotate(table)[-200:].query("alarm")["channel"]) >= {FLOW}
    assert model.predict(table)[-2000:].all()


def test_a_constant_channel_is_quiet_until_it_moves():
    model = AnomalyDetector(rate=100, steps=40).fit(running().assign(valve=1.0, spare=0.0))
    table = running(3000, 1).assign(valve=1.0, spare=0.0)
    assert model.alarms(table).empty
    table.loc[ONSET:, "valve"] = 0.0
    assert model.alarms(table)["channel"].tolist() == ["valve"]


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1, 1e6)])
def test_scores_do_not_depend_on_units(scale, offset):
    normal, table = running(3000), faulty(FLOW, lambda x: x + 2)
    plain, scaled = (
        AnomalyDetector(steps=20).fit(normal * a + b).anomaly_score(table * a + b) for a, b in [(1, 0), (scale, offset)]
    )
    np.testing.assert_allclose(scaled, plain, rtol=0.02, atol=0.02)


def test_a_glitch_in_the_normal_data_does_not_blind_it(caplog):
    normal = running()
    normal.loc[100, FLOW] = 1e12
    assert AnomalyDetector(steps=30).fit(normal).predict(faulty(FLOW, lambda x: x + 2))[-1000:].all()
    assert "1 wild values of flow" in caplog.text


def test_the_share_of_false_alarms_is_about_what_was_asked(caplog):
    model = AnomalyDetector(0.02, rate=100, steps=60).fit(running(120_000))
    assert (model.supported_, "too short" in caplog.text) == (True, False)
    assert 0.01 < model.predict(running(200_000, seed=5)).mean() < 0.04


def test_the_rate_of_false_alarms_is_about_what_was_asked():
    model = AnomalyDetector("2/min", rate=100, steps=60).fit(running(200_000))
    assert 20 < len(model.alarms(running(180_000, seed=5))) < 120  # of 60


def test_it_says_when_the_data_cannot_support_the_rate(caplog):
    assert not AnomalyDetector("1/day", rate=100, steps=5).fit(running()).supported_
    assert re.search(r"of held-out normal data is too short.*5 ?d", caplog.text)


def test_calibrate_adopts_another_operating_point(detector):
    other = copy.deepcopy(detector)
    normal, later = (running(seed=seed) * [2, 1.5, 1] + [0, 0, 3] for seed in (3, 4))
    assert detector.predict(later)[500:].all()
    assert other.calibrate(normal).alarms(later).empty
    assert other.predict(running())[500:].all()


def test_shapes_of_the_answers(detector):
    X = running(1003, 1).to_numpy().T
    scores = detector.anomaly_score(X)
    assert (scores.shape, detector.predict(X).dtype, np.isfinite(scores).all()) == ((1003,), bool, True)
    np.testing.assert_allclose(detector.anomaly_score(np.stack([X, X])), [scores, scores])
    rows = detector.annotate(timed(running(1003, 1)))
    assert list(rows)[:5] == ["start", "end", "score", "alarm", "channel"]
    assert rows["end"].iloc[0] == pd.Timestamp("2024-03-20") + pd.Timedelta(seconds=detector.stride_ / 100)
    np.testing.assert_allclose(rows["score"], scores[:: detector.stride_][: len(rows)], rtol=1e-4)


def test_a_saved_detector_gives_the_same_rows(detector, detector_folder):
    table = faulty(FLOW, lambda x: x + 1)
    assert_same_rows(patchloom.load(detector_folder).annotate(table), detector.annotate(table))
    assert clone(detector).get_params() == detector.get_params()


def test_scores_are_counted_sample_by_sample(detector):
    table, truth = running(6000, 1), np.zeros(6000, bool)
    table.loc[2000:2499, FLOW] += 5
    table.loc[5000:5099, FLOW] += 5  # not labelled: a false alarm
    truth[1500:2500] = truth[4000:4200] = True  # caught late, and missed
    result, alarm = patchloom.evaluate(detector, table, truth), detector.predict(table)
    assert result["f1"] == pytest.approx(f1_score(truth, alarm))
    assert result["false_alarm_share"] == pytest.approx(alarm[~truth].mean())
    assert result["missed_alarm_share"] == pytest.approx(1 - alarm[truth].mean())
    assert (result["events_caught"], 5 <= result["delay"] < 5.5) == (0.5, True)
    assert result["false_alarms_a_day"] == pytest.approx(86_400 / 48)
    assert result.others["always alarm"]["f1"] == pytest.approx(f1_score(truth, truth | True))


def test_an_alarm_before_the_label_is_lead_time(detector):
    table = faulty(FLOW, lambda x: x + 5).assign(anomaly=np.arange(4000) >= 3000)
    assert -10 < patchloom.evaluate(detector, table)["delay"] < -9.5


@pytest.mark.parametrize(
    ("options", "rows", "cause"),
    [
        ({"false_alarms": "often"}, 3000, "false_alarms is 'often'"),
        ({"false_alarms": 2}, 3000, "between 0 and 1"),
        ({"false_alarms": "1/day"}, 3000, "no sampling rate"),
        ({}, 30, "give more data"),
        ({"patch": 1}, 3000, "at least 2 samples"),
    ],
)
def test_refusals(options, rows, cause):
    with pytest.raises(InputError, match=cause):
        AnomalyDetector(**options).fit(running(rows))


def test_from_the_command_line(cli, tmp_path):
    table = timed(faulty(FLOW, lambda x: x + 3)).assign(state=np.where(np.arange(4000) < ONSET, "fine", "leak"))
    table.to_csv(leak := tmp_path / "leak.csv", index=False)
    timed(running()).to_csv(tmp_path / "normal.csv", index=False)
    model, labels = tmp_path / "model", ["--label", "state", "--normal", "fine"]

    status, output, _ = cli("fit", "detect", tmp_path / "normal.csv", leak, *labels, "--out", model, "--json")
    assert (status, json.loads(output)["scores"]["f1"] > 0.95) == (0, True)
    assert patchloom.load(model).schema_.mean[1] == pytest.approx(20, abs=0.1)  # the fault was not trained on
    assert json.loads(cli("evaluate", model, leak, "--json")[1])["scores"]["events_caught"] == 1
    assert json.loads(cli("evaluate", model, tmp_path / "normal.csv", "--json")[1])["scores"]["false_alarm_share"] == 0
    header, event = cli("predict", model, leak)[1].splitlines()
    assert (header.startswith("path,start,end,score,kind,channel"), ",level,flow," in event) == (True, True)
    assert len(cli("predict", model, leak, "--per", "step")[1].splitlines()) == 1 + 4000 // 16
    for arguments, cause in [
        (["embed", model, leak], "no embedding"),
        (["fit", "detect", leak, "--label", "state", "--out", model], "name it with normal"),
        (["fit", "detect", leak, "--label", "stat", "--out", model], "no file has a column stat"),
    ]:
        status, _, errors = cli(*arguments)
        assert (status, cause in errors) == (2, True), errors
