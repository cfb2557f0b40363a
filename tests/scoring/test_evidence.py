"""Intervals, backtests, sweeps, explanations and reports."""

import io
import os
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from conftest import unavailable
from helpers import running, seasons, waves
from scipy.signal import lfilter
from scipy.stats import norm

import patchloom
from patchloom import Classifier, Forecaster, InputError, Regressor


def test_intervals_have_the_width_that_theory_gives():
    series = lfilter([1], [1, -0.8], np.random.default_rng(0).standard_normal((1, 30_000))) * 5 + 100
    model = Forecaster(8, context=256, steps=60).fit(series[:, :20_000])
    cases = series[0, 20_000:].reshape(-1, 1, 400)
    quantiles = model.predict_quantiles(cases, [0.05, 0.5, 0.95])
    expected = 2 * norm.ppf(0.95) * 5 * np.sqrt((1 - 0.64 ** np.arange(1, 9)) / 0.36)
    np.testing.assert_allclose(np.ptp(quantiles, axis=-1).mean((0, 1)), expected, rtol=0.12)
    np.testing.assert_allclose(quantiles[..., 1], model.predict(cases), atol=1e-9)
    assert 0.77 < model.backtest(series, start=20_000)["coverage_80"] < 0.84


def test_quantiles_never_cross_and_come_back_long(forecaster, cli, tmp_path):
    levels, table = [1e-6, 0.003, 0.2, 0.5, 0.51, 0.999], seasons()
    assert (np.diff(forecaster.predict_quantiles(table.iloc[:, 1:].to_numpy().T, levels)) > 0).all()
    long = forecaster.predict_quantiles(table, [0.9, 0.5])
    assert list(long) == ["date", "quantile", "load (kW)", "flow"]
    pd.testing.assert_frame_equal(long[1::2].drop(columns="quantile").reset_index(drop=True), forecaster.predict(table))
    assert np.ptp(forecaster.predict_quantiles(np.full((2, 600), 3.0)), axis=-1).max() == 0
    forecaster.save(tmp_path / "model")
    table.to_csv(tmp_path / "a.csv", index=False)
    output = cli("predict", tmp_path / "model", tmp_path / "a.csv", "--quantiles", "0.9,0.5")[1]
    np.testing.assert_allclose(pd.read_csv(io.StringIO(output)).iloc[:, 1:], long.iloc[:, 1:], rtol=1e-5)
    with pytest.raises(InputError, match="between 0 and 1"):
        forecaster.predict_quantiles(table, [10, 90])


def test_a_backtest_lists_what_predict_would_have_said(forecaster):
    table = seasons(900, seed=4)
    result = forecaster.backtest(table, start="2024-01-31")
    assert result.count == 900 - 720 - 12 + 1
    origin = result.details["origin"].iloc[-1]
    rows = result.details.query("origin == @origin and channel == 'flow'")
    np.testing.assert_allclose(rows["forecast"], forecaster.predict(table[table["date"] <= origin])["flow"], atol=1e-5)
    np.testing.assert_array_equal(rows[["time", "truth"]], table[["date", "flow"]][-12:])
    assert not result.details.duplicated(["time", "channel"]).any()
    assert "flatters" in forecaster.backtest(seasons(), start=500).notes[-1]


def test_sweep(cli, tmp_path, caplog):
    table = patchloom.sweep(
        Classifier(rate=50, steps=30), *waves(), patch=["0.16s", 32, 100], stride=["auto", 16], seeds=2
    )
    assert table[["patch", "stride", "duration_s", "tokens"]].values.tolist() == [
        [8, 8, 0.16, 8],
        [32, 32, 0.64, 2],
        [32, 16, 0.64, 3],
    ]
    assert (table["attention"].tolist(), table["accuracy"].min() > 0.9) == ([1, 4 / 64, 9 / 64], True)
    assert "patch 100 with stride auto and tokenizer auto is left out" in caplog.text
    seasons().to_csv(tmp_path / "a.csv", index=False)
    arguments = "sweep", tmp_path / "a.csv", "--patch", "4,12", "--horizon", 12, "--steps", 5, "--seeds", 1
    status, output, _ = cli(*arguments, "--plot", tmp_path / "a.svg")
    assert (status, pd.read_csv(io.StringIO(output))["mse"].count(), (tmp_path / "a.svg").exists()) == (0, 2, True)
    assert cli(*arguments, "--window", 5)[0] == 2


def knocked(count, seed):
    """Simulated noise on three channels. Half of the cases have a knock somewhere on the second."""
    random, y = np.random.default_rng(seed), np.arange(count) % 2
    X, places = random.standard_normal((count, 3, 128)), 16 * random.integers(8, size=count)
    for case, place in zip(X[1::2], places[1::2], strict=True):
        case[1, place + 3 : place + 13] += 5 * np.sin(np.arange(10) * 1.5)
    return X, y, places


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_explain_finds_the_channel_and_the_moment(kind):
    model, (X, _, places) = kind(steps=200).fit(*knocked(200, 0)[:2]), knocked(20, 1)
    found = [model.explain(case) for case in X[1::2]]
    assert [why.channels.index[0] for why in found].count("1") >= 9
    assert (
        sum(why.moments.stack().idxmax() == (place, "1") for why, place in zip(found, places[1::2], strict=True)) >= 9
    )


def test_explain_a_detector_and_a_forecaster_from_the_command_line(cli, detector_folder, forecaster, tmp_path):
    table = running(3000, 1)
    table.loc[2000:, "flow"] += 3
    table.to_csv(tmp_path / "a.csv", index=False)
    (row,) = pd.read_csv(
        io.StringIO(cli("explain", detector_folder, tmp_path / "a.csv", "--out", tmp_path)[1])
    ).itertuples()
    assert (row.channel, os.path.getsize(row.picture) > 10_000) == ("flow", True)
    why = forecaster.explain(seasons().assign(flow=0.0))
    assert (why.channels.index[0], why.moments["flow"].max() < 1e-6) == ("load (kW)", True)


@pytest.mark.parametrize("kind", ["forecaster", "detector", "regressor"])
def test_every_kind_of_score_has_its_picture(kind, forecaster, detector, tmp_path):
    if kind == "regressor":
        result = patchloom.evaluate(Regressor(steps=2).fit(waves()[0], np.arange(60)), waves()[0], np.arange(60))
    else:
        result = patchloom.evaluate(
            *{"forecaster": (forecaster, seasons(900)), "detector": (detector, running(2000, 1))}[kind]
        )
    result.report(tmp_path / "a.html")
    heading = {"forecaster": "The last forecasts", "detector": "Alarm timeline", "regressor": "Predicted against true"}[
        kind
    ]
    assert f'<img alt="{heading}" src="data:image/png' in (tmp_path / "a.html").read_text()


def test_a_report_in_a_browser_keeps_labels_as_text(cli, tmp_path):
    if (browser := shutil.which("chromium")) is None:
        unavailable("needs Chromium")
    hostile = ["<script>document.title='ran'</script>", "$\\oops{ <img src=x>"]
    rows = running(2400).assign(label=np.repeat(hostile * 4, 300), group=np.repeat(["<b>a</b>", "b", "c", "d"], 600))
    rows.to_csv(tmp_path / "a.csv", index=False)
    options = "--window", 32, "--steps", 2, "--test-groups", "<b>a</b>", "--report", tmp_path / "a.html"
    assert cli("fit", "classify", tmp_path / "a.csv", *options, "--out", tmp_path / "model")[0] == 0
    offline = "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"
    command = [browser, "--headless", "--no-sandbox", *offline, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    page = subprocess.run(
        [*command, (tmp_path / "a.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert ("&lt;script&gt;" in page, "Confusion matrix" in page, "commonest class" in page) == (True, True, True)
    assert ("<script" in page, "<b>" in page, page.count("<img"), "<title>ran" in page) == (False, False, 2, False)
