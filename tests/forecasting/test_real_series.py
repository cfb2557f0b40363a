"""Series as they come, simulated: bounded, sparse, closed at night, counted up, glitched, or logged on change."""

import io

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_rows, streamed
from hypothesis import given
from hypothesis import strategies as st

import patchloom
from patchloom import Forecaster, InputError
from patchloom.features.readings import is_total, without_glitches


def noise(count, size=1.0, seed=0):
    return np.random.default_rng(seed).normal(0, size, count)


def hours(count):
    return pd.date_range("2024-01-01", periods=count, freq="h", name="time")


@pytest.fixture(params=["fitted", "pretrained"])
def ready(request, hub):
    """A model for a table, of either kind."""

    def make(table, horizon, **options):
        if request.param == "fitted":
            return Forecaster(horizon, steps=30, **options).fit(table)
        return patchloom.load(hub("amazon/chronos-2"), horizon=horizon, **options)

    return make


def test_a_share_stays_between_its_bounds(ready):
    times = hours(700)
    table = pd.DataFrame(
        {"open (%)": (50 + 70 * np.sin(times.hour * np.pi / 12) + noise(700, 8)).to_numpy().clip(0, 100)}, times
    )
    quantiles = ready(table, 24).predict_quantiles(table, [0.02, 0.5, 0.98])["open (%)"]
    assert (quantiles.min(), quantiles.max()) == (0, 100)


def test_a_bound_that_the_context_passes_is_lifted():
    cooling = 5 + 3 * np.sin(np.arange(600) * np.pi / 12) + noise(600, 0.1)
    assert Forecaster(24, steps=30).fit(cooling).predict(cooling - 10).max() < 0


@pytest.mark.parametrize("share", [0.1, 0.4, 0.75])
def test_the_low_quantile_of_sparse_demand_is_zero(ready, share):
    random = np.random.default_rng(0)
    sold = (random.random(700) < share) * random.gamma(4, 2, 700)
    details = ready(sold[:500], 7).backtest(sold, start=660).details
    assert (details["low"] == 0).mean() > 0.9
    assert details["truth"].between(details["low"], details["high"]).mean() > 0.75


def meter(count=1000):
    times = hours(count)
    return pd.DataFrame({"kWh": 9000 + np.cumsum(2 + np.sin(times.hour * np.pi / 12) + noise(count, 0.1))}, times)


@pytest.mark.parametrize("trouble", ["none", "reset", "newest reset", "one zero", "gap"])
def test_a_running_total_goes_by_its_increments(ready, trouble):
    table = meter()
    if "reset" in trouble:
        at = 700 if trouble == "reset" else 972
        table.iloc[at:] -= table.iloc[at]
    past, truth = table[:-24].copy(), table["kWh"][-24:]
    past.iloc[{"one zero": [-5], "gap": [-9, -2, -1]}.get(trouble, [])] = 0 if trouble == "one zero" else np.nan
    low, median, high = ready(past, 24).predict_quantiles(past)["kWh"].to_numpy().reshape(-1, 3).T
    np.testing.assert_allclose(median, truth, atol=3)
    np.testing.assert_allclose(np.diff(median), np.diff(truth), atol=0.4)
    assert (np.diff(low) >= 0).all()
    assert 0.6 < high[-1] - low[-1] < 5  # its noise adds up to 1.3


def test_a_total_is_the_same_in_a_stream_a_backtest_and_an_export(tmp_path):
    import onnxruntime

    table = meter().assign(temp=20 + noise(1000))
    table.iloc[900:, 0] -= table.iloc[900, 0]
    model = Forecaster(12, steps=20).fit(table[:800])
    result, expected = model.backtest(table), model.predict(table[:-12])
    assert result.per_channel["mae"]["kWh"] < min(0.4, result.per_channel["baseline_mae"]["kWh"])
    np.testing.assert_allclose(result.details["forecast"][-24:], expected.to_numpy().T.ravel(), atol=1e-3)
    np.testing.assert_allclose(streamed(model.stream(), table[:-12], [400])[["kWh", "temp"]][-12:], expected, atol=1e-3)
    patchloom.export(model, file := tmp_path / "meter.onnx")
    session = onnxruntime.InferenceSession(file)
    samples = table[:-12].to_numpy(np.float32 if "float" in session.get_inputs()[0].type else float).T
    exported = session.run(None, {"samples": samples[None, :, -model.context_ :]})[0][0]
    np.testing.assert_allclose(exported.T, expected, atol=0.02)


def test_a_counter_that_resets_each_midnight_is_a_season():
    steps = np.random.default_rng(0).uniform(1, 2, (20, 288))
    assert (is_total(steps.ravel().cumsum()), is_total(steps.cumsum(1).ravel())) == (True, False)


@pytest.mark.parametrize(("code", "places"), [(-127, [-1]), (85, [-3]), (0, [-30, -2]), (6553.5, [40, 333, 410, -50])])
def test_glitches_move_nothing(ready, code, places):
    clean = 20 + 2 * np.sin(np.arange(900) * np.pi / 12) + noise(900, 0.1)
    spoiled = clean.copy()
    spoiled[places] = code
    expected, got = (ready(each, 24).predict_quantiles(each) for each in (clean, spoiled))
    np.testing.assert_allclose(got, expected, atol=0.25)


@given(st.integers(0, 1000), st.sampled_from(["normal", "exponential", "spikes", "sparse", "step"]))
def test_what_belongs_to_a_series_is_no_glitch(seed, kind):
    random, ticks = np.random.default_rng(seed), np.arange(600)
    extra = {"spikes": 50.0 * (ticks % 200 == 7), "step": 50.0 * (ticks >= 598)}.get(kind, 0)
    values = random.exponential(1, 600) if kind == "exponential" else random.normal(0, 1, 600) + extra
    values = values * (ticks % 97 == seed % 97) if kind == "sparse" else values
    assert not np.isnan(without_glitches(values[None, None], [])).any()


def shop(times):
    level = 100 + 30 * np.cos(times.hour * np.pi / 7) + 8 * times.day_of_week
    return pd.DataFrame({"visits": level + noise(len(times))}, times.rename("time"))


CALENDARS = {
    "office": lambda: pd.date_range("2024-01-01 09:00", periods=8 * 5 * 16, freq="bh", tz="Europe/Berlin"),
    "lunch": lambda: (times := pd.date_range("2024-01-01", periods=4000, freq="30min"))[
        np.isin(times.hour, [8, 9, 14])
    ],
    "sundays": lambda: (days := pd.date_range("2023-01-02", periods=400))[days.day_of_week != 6],
    "market": lambda: (days := pd.date_range("2023-01-02", periods=700))[np.isin(days.day_of_week, [1, 4, 5])],
    "utc": lambda: pd.bdate_range("2023-01-02", "2024-04-05", tz="Europe/Berlin").tz_convert("UTC"),
}


@pytest.mark.parametrize("kind", CALENDARS)
def test_the_coming_rows_keep_to_its_own_calendar(ready, kind):
    table = shop(CALENDARS[kind]())
    table = table.assign(visits=shop(table.index.tz_convert("Europe/Berlin")).to_numpy()) if kind == "utc" else table
    past, truth = table[:-12].drop(table.index[[50, 51, 90]]), table[-12:]
    forecast = ready(past, 12).predict(past)
    assert forecast.index.tolist() == truth.index.tolist()
    assert (forecast - truth).abs().mean().item() < 3


def test_opening_hours_count_in_durations_short_histories_streams_and_the_command(cli, tmp_path):
    table = shop(CALENDARS["office"]().tz_localize(None))
    table[:-40].to_csv(file := tmp_path / "shop.csv")
    assert cli("fit", "forecast", file, "--horizon", "1d", "--steps", 20, "--out", tmp_path / "model")[0] == 0
    model = patchloom.load(tmp_path / "model")
    assert model.predict(table[-48:-40]).index.tolist() == table.index[-40:-32].tolist()
    assert model.backtest(table, start=table.index[-16]).details["time"].tolist() == table.index[-16:].tolist()
    expected = model.predict(table).reset_index()
    assert_same_rows(streamed(model.stream(), table, [100])[list(expected)][-8:].reset_index(drop=True), expected)


def test_chance_gaps_and_one_outage_are_no_opening_hours():
    times = hours(24 * 30)
    for kept in np.random.default_rng(0).random(720) > 0.25, (np.arange(720) - 300) % 720 > 100:
        table = shop(times)[kept]
        coming = Forecaster("1w", members="naive").fit(table).predict(table).index
        assert (len(coming), coming[-1] - table.index[-1]) == (168, pd.Timedelta("7D"))


def test_a_source_that_turns_faster_keeps_its_times():
    times = hours(1000).append(pd.date_range("2024-02-11 16:00", periods=64, freq="15min", name="time"))
    table = pd.DataFrame({"price": np.sin((times.hour + times.minute / 60) * np.pi / 12)}, times)
    model = Forecaster(24, steps=20).fit(table)
    forecast, live = model.predict(table), streamed(model.stream(), table, [1001, 1, 2, 30])
    np.testing.assert_allclose(forecast["price"], np.sin(forecast.index.hour * np.pi / 12), atol=0.05)
    np.testing.assert_allclose(live["price"][-24:], forecast["price"], atol=1e-4)


def test_slow_sellers_get_daily_rows_with_their_zeros(ready):
    days, random = pd.date_range("2023-01-02", periods=300), np.random.default_rng(0)
    rates = {"fast": 100, "slow": 0.3, "slower": 0.08}
    table = pd.concat(
        pd.DataFrame({"item": name, "date": days, "sold": random.poisson(rate, 300)}) for name, rate in rates.items()
    )
    table = table[table["sold"] > 0]
    forecast = ready(table, 7, series="item").predict(table).groupby("item")
    assert set(forecast["date"].first()) == {days[-1] + pd.Timedelta("1D")}
    np.testing.assert_allclose(forecast["sold"].mean(), [100, 0.2, 0.1], rtol=0.05, atol=0.3)


def test_a_covariate_neither_delays_nor_hurries_the_target(ready):
    days = pd.date_range("2023-01-02", periods=420, name="date")
    daily, weekly = pd.Series(50 + noise(420), days), pd.Series(9 + noise(60, seed=1), days[6::7])

    def long(**series):
        return pd.concat(series, names=["variable"]).rename("value").reset_index()

    late = long(sales=daily[:-4], report=weekly)
    assert ready(late, 3, targets="sales").predict(late)["date"].tolist() == days[-4:-1].tolist()
    for table in (
        long(sales=daily[:-8], report=weekly[:-2]),
        pd.DataFrame({"sales": daily, "report": weekly})[:-8].reset_index(),
    ):
        assert ready(table, 2, targets="report").predict(table)["date"].tolist() == days[-8::7].tolist()


@pytest.mark.parametrize("column", ["last_changed", "time"])
def test_a_state_that_is_logged_on_change_holds(ready, column):
    days = pd.date_range("2024-01-01", periods=24)
    changes = [
        (day + pd.Timedelta(hours=hour), watts)
        for day in days
        for hour, watts in ((6, 900), (9, 0), (17, 400), (22, 0))
    ]
    table = pd.DataFrame(changes, columns=[column, "heater"])
    table[column] += pd.to_timedelta(np.random.default_rng(0).integers(1, 50, len(table)), "s")
    forecast = ready(table, "1d").predict(table).set_index(column)["heater"]
    assert forecast.index[-1] - forecast.index[0] > pd.Timedelta("22h")
    by_hour = forecast.groupby(forecast.index.hour).mean()
    np.testing.assert_allclose(by_hour[[2, 7, 13, 19]], [0, 900, 0, 400], atol=90)


def test_a_log_of_changes_through_the_command_and_a_stream(cli, tmp_path):
    random = np.random.default_rng(0)
    times = pd.Timestamp("2024-01-01 00:07") + pd.to_timedelta(random.exponential(7200, 300).cumsum().round(), "s")
    table = pd.DataFrame({"last_changed": times, "door": np.arange(300) % 2})
    table.to_csv(file := tmp_path / "door.csv", index=False)
    assert cli("fit", "forecast", file, "--horizon", "3h", "--steps", 10, "--out", tmp_path / "model")[0] == 0
    model = patchloom.load(tmp_path / "model")
    rows = streamed(model.stream(), table, [70])
    last = rows[rows["origin"] == rows["origin"].iloc[-1]]
    step = pd.Timedelta(seconds=round(1 / model.rate_))
    ticks = pd.date_range(end=last["origin"].iloc[0], periods=model.context_, freq=step)
    states = table.set_index("last_changed")["door"].asof(ticks + 0.03 * step)  # so little lateness is jitter
    np.testing.assert_allclose(last["door"], model.predict(states.to_numpy(float)), atol=1e-4)


def test_words_are_categories(ready, cli, tmp_path, caplog):
    random, effects = np.random.default_rng(0), {"Promo": 50, "bank holiday": -80, None: 0}
    kinds = random.choice(np.array(list(effects), object), 514, p=[0.2, 0.1, 0.7])
    sales = 100 + np.array([effects[kind] for kind in kinds]) + noise(514, 2)
    table = pd.DataFrame({"date": pd.date_range("2022-01-03", periods=514), "kind": kinds, "sales": sales})
    model, coming = ready(table[:500], 14, known="kind"), table[500:].drop(columns="sales")
    forecast = model.predict(table[:500], coming.assign(kind=coming["kind"].str.upper()))
    assert list(forecast) == ["date", "sales"]
    assert np.abs(forecast["sales"] - sales[500:]).mean() < 6  # 25 without them
    np.testing.assert_allclose(model.predict(pd.concat([table[:500], coming]))["sales"], forecast["sales"], atol=0.5)
    with pytest.raises(InputError, match="has no kind="):
        model.predict(table[:500], coming.assign(kind="strike"))
    assert "kind is strike, which it never was" in caplog.text


def test_words_through_the_command_from_files_that_differ(cli, tmp_path):
    for name, words in ("a", ["rain", "sun"]), ("b", ["sun", "snow"]):
        sky = np.random.default_rng(0).choice(words, 300)
        sold = pd.Series(sky).map({"rain": 10, "sun": 50, "snow": 30}) + noise(300)
        table = pd.DataFrame({"date": pd.date_range("2022-01-03", periods=300), "sky": sky, "sold": sold})
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    options = "--horizon", 3, "--known", "sky", "--steps", 20, "--out", tmp_path / "model"
    assert cli("fit", "forecast", tmp_path / "a.csv", tmp_path / "b.csv", *options)[0] == 0
    table.loc[297:, ["sky", "sold"]] = [["rain", np.nan], ["snow", np.nan], ["sun", np.nan]]
    table.to_csv(file := tmp_path / "next.csv", index=False)
    rows = pd.read_csv(io.StringIO(cli("predict", tmp_path / "model", file)[1]))
    np.testing.assert_allclose(rows["sold"], [10, 30, 50], atol=3)
