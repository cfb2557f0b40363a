"""Targets, covariates, calendars and many series, on simulated data whose best possible error is known."""

import io

import numpy as np
import pandas as pd
import pytest
from helpers import streamed
from scipy.signal import lfilter

import patchloom
from patchloom import Forecaster, InputError

NOISE = 0.3


def shop(rows=2400, seed=0):
    """Sales follow the hour, a promotion, and how far the temperature is from 18, which also follows the hour."""
    random, hour = np.random.default_rng(seed), np.arange(rows) * np.pi / 12
    promo = (random.random(rows) < 0.1).astype(float)
    warmth = 18 + 4 * np.sin(hour) + lfilter([1], [1, -0.9], random.standard_normal(rows))
    sales = 50 + 3 * np.sin(hour + 0.5) + 6 * promo + 0.5 * np.abs(warmth - 18) + random.normal(0, NOISE, rows)
    dates = pd.date_range("2024-01-01", periods=rows, freq="h")
    return pd.DataFrame({"date": dates, "promo": promo, "sales": sales, "warmth (°C)": warmth})


def rmse(result):
    return result.per_channel["rmse"].iloc[0]


@pytest.fixture(scope="module")
def informed():
    return Forecaster(12, known=["promo", "warmth"], steps=60).fit(shop()[:2000])


def test_known_covariates_bring_the_error_down_to_the_noise(informed):
    result = informed.backtest(shop())
    assert informed.targets_ == ["sales"]
    assert rmse(result) < 1.25 * NOISE < 1.5 < result.per_channel["baseline_mae"].iloc[0]
    assert 0.72 < result["coverage_80"] < 0.88


def test_every_way_to_give_the_future_agrees(informed, cli, tmp_path):
    table = shop()
    past, coming = table[:2388], table[2388:].drop(columns="sales")
    expected = informed.predict(past, coming)
    assert list(expected) == ["date", "sales"]
    np.testing.assert_allclose(expected["sales"], table["sales"][2388:], atol=4 * NOISE)
    np.testing.assert_allclose(informed.backtest(table).details["forecast"][-12:], expected["sales"], atol=0.02)
    kelvin = coming.assign(**{"warmth (K)": coming["warmth (°C)"] + 273.15}).drop(columns="warmth (°C)")
    values, ahead = past.iloc[:, 1:].to_numpy().T, coming.iloc[:, 1:].to_numpy().T
    for other in (
        informed.predict(pd.concat([past, coming]))["sales"],
        informed.predict(pd.concat([past, coming]).drop(columns="date"))["sales"],
        informed.predict(past, table[::-1])["sales"],  # by time, not by place; its sales are not read
        informed.predict(past, kelvin)["sales"],
        informed.predict(values, ahead)[0],
        informed.predict(values[None], ahead[None])[0, 0],
        informed.predict_quantiles(past, [0.5], coming)["sales"],
    ):
        np.testing.assert_allclose(other, expected["sales"], atol=1e-4)
    informed.save(tmp_path / "model")
    past.to_csv(tmp_path / "past.csv", index=False), coming.to_csv(tmp_path / "next.csv", index=False)
    output = cli("predict", tmp_path / "model", tmp_path / "past.csv", "--future", tmp_path / "next.csv")[1]
    np.testing.assert_allclose(pd.read_csv(io.StringIO(output))["sales"], expected["sales"], atol=1e-4)
    assert informed.explain(pd.concat([past, coming])).channels.index[0] == "sales"


def test_a_lacking_future_is_named(informed, forecaster):
    table = shop()
    with pytest.raises(InputError, match=r"no promo for 2024-04-10 00:00:00.*12 steps"):
        informed.predict(table)
    with pytest.raises(InputError, match="no promo for 2024-04-09 22:00"):
        informed.predict(table[:2388], table[2388:2398])
    with pytest.raises(InputError, match="not of the kind"):
        informed.predict(table[:2388], table.assign(date=table["date"].dt.tz_localize("UTC")))
    with pytest.raises(InputError, match=r"shape \(2, 2, 12\)"):
        informed.predict(np.zeros((2, 3, 600)))
    with pytest.raises(InputError, match="cannot run on a stream"):
        informed.stream()
    with pytest.raises(InputError, match="fitted with known"):
        forecaster.predict(np.zeros((2, 600)), np.zeros((1, 12)))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"targets": "profit"}, "for targets, the data has no channel 'profit'"),
        ({"targets": "sales", "known": "s*"}, "sales cannot be both"),
        ({"known": "*"}, "nothing to forecast"),
        ({"series": "store"}, "no series column 'store'"),
    ],
)
def test_bad_roles_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        Forecaster(12, **settings).fit(shop(300))


@pytest.mark.parametrize("mix", [False, True])
def test_a_leading_covariate_is_used_and_never_its_future(mix, tmp_path):
    random = np.random.default_rng(0)
    upstream = random.standard_normal(3008)
    table = pd.DataFrame({"upstream": upstream[8:], "idle": random.standard_normal(3000)})
    table["level"] = 100 + 2 * upstream[:-8] + random.normal(0, NOISE, 3000)
    model = Forecaster(16, targets="level", steps=40, mix_channels=mix).fit(table[:2500])
    errors = model.backtest(table).details.eval("truth - forecast").to_numpy().reshape(-1, 2, 8)
    assert errors[:, 0].std() < 1.5 * NOISE  # within the lead
    assert 1.8 < errors[:, 1].std() < 2.3
    live = streamed(model.stream(hop=2488), table)
    np.testing.assert_allclose(live["level"][-16:], model.predict(table)["level"], atol=1e-3)
    if not mix:
        assert patchloom.export(model, tmp_path / "level.onnx") < 1e-3


def test_the_calendar_knows_what_a_short_context_cannot():
    dates = pd.date_range("2024-02-01", periods=2400, freq="h", tz="Europe/Berlin")  # summer time starts on the way
    working = (dates.day_of_week < 5) * np.cos((dates.hour - 13) * np.pi / 24) ** 4
    table = pd.DataFrame({"load": 10 * working + np.random.default_rng(0).normal(0, NOISE, 2400)}, dates)
    plain, dated = (Forecaster(24, context=32, calendar=own, steps=60).fit(table[:2000]) for own in (False, True))
    assert rmse(dated.backtest(table)) < 1.3 * NOISE < rmse(plain.backtest(table)) / 3
    np.testing.assert_allclose(dated.predict(table[:-24]), table[-24:], atol=4 * NOISE)
    with pytest.raises(InputError, match="needs a table with dates"):
        dated.predict(table.to_numpy().T)


def stores(sizes):
    tables = [shop(500, seed).assign(store=name) for seed, name in enumerate(sizes)]
    return pd.concat([own.assign(sales=own["sales"] * size) for own, size in zip(tables, sizes.values(), strict=True)])


def test_many_series_count_alike_whatever_their_size(cli, tmp_path):
    sizes = {"007": 1, "=b": 1000, "c": 0.001, "d": 30, "new": 5}
    table = stores(sizes).sort_values("date", kind="stable")
    past, coming = table[table["date"] < "2024-01-21 08:00"], table[table["date"] >= "2024-01-21 08:00"]
    past.query("store != 'new'").to_csv(tmp_path / "past.csv", index=False)
    settings = "--series", "store", "--known", "promo,warmth", "--horizon", 12, "--steps", 60
    status, output, _ = cli("fit", "forecast", tmp_path / "past.csv", *settings, "--out", tmp_path / "model")
    assert (status, "007" in output) == (0, True)
    model = patchloom.load(tmp_path / "model")
    forecast = model.predict(past, coming)
    assert list(forecast) == ["store", "date", "sales"]
    both = forecast.merge(coming, on=["store", "date"])
    assert len(both) == 5 * 12
    assert ((both["sales_x"] - both["sales_y"]).abs() / both["store"].map(sizes)).groupby(
        both["store"]
    ).mean().max() < 1
    alone = model.predict(past.query("store == 'c'"), coming)
    np.testing.assert_allclose(alone["sales"], forecast.query("store == 'c'")["sales"], rtol=1e-5)
    assert list(model.backtest(table, start=400).per_group.index) == list(sizes)
    pd.concat([past, coming.drop(columns="sales")]).to_csv(tmp_path / "all.csv", index=False)
    rows = pd.read_csv(io.StringIO(cli("predict", tmp_path / "model", tmp_path / "all.csv")[1]))
    assert list(rows["store"].unique()) == ["007", "'=b", "c", "d", "new"]
    np.testing.assert_allclose(rows["sales"], forecast["sales"], rtol=1e-5)
    with pytest.raises(InputError, match="no rows for store d"):
        model.predict(past, coming.query("store != 'd'"))


def test_a_table_of_ids_steps_and_values():
    table = pd.DataFrame(
        [(name, step, name * np.sin(step / 2)) for name in (1, 2, 3) for step in range(60 + 10 * name)],
        columns=["unique_id", "ds", "y"],
    )
    forecast = Forecaster(5, series="unique_id", steps=30).fit(table).predict_quantiles(table, [0.5, 0.9])
    assert list(forecast) == ["unique_id", "ds", "quantile", "y"]
    median = forecast[::2]
    assert median.groupby("unique_id")["ds"].first().tolist() == [70, 80, 90]
    np.testing.assert_allclose(median["y"], median["unique_id"] * np.sin(median["ds"] / 2), atol=0.3)
