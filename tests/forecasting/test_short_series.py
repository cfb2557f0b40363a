"""Short series and many of them, simulated: seasons, exponential smoothing, and what the command trains."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import seasons
from hypothesis import given
from hypothesis import strategies as st

import patchloom
from patchloom import Forecaster
from patchloom.features.seasons import likely_seasons
from patchloom.forecasting.members import transformer
from patchloom.forecasting.members.smoothing import Smoother


def passengers(count, seed=0):
    """It grows, and its season grows with it. Also the same with no noise."""
    months = np.arange(count)
    clean = 100 * 1.01**months * (1 + 0.25 * np.sin(months * np.pi / 6) + 0.2 * (months % 12 == 11))
    return clean * np.random.default_rng(seed).lognormal(0, 0.02, count), clean


@given(st.sampled_from([4, 7, 12, 24, 31, 52]), st.integers(0, 1000))
def test_a_season_is_found_beside_a_trend(period, seed):
    random = np.random.default_rng(seed)
    values = np.resize(random.permutation(period) * 4 / period, 10 * period) + np.linspace(0, 20, 10 * period)
    assert period in likely_seasons([values + random.normal(0, 0.1, 10 * period)])


@given(st.sampled_from([1, 4, 7, 12]), st.floats(-2, 2), st.integers(0, 1000))
def test_smoothing_continues_a_line_and_a_season_through_gaps(period, slope, seed):
    random = np.random.default_rng(seed)
    values = np.resize(random.normal(0, 5, period), 132) + slope * np.arange(132) - 300
    context = values[:120].copy()
    context[: random.integers(30)] = context[random.integers(30, 100)] = np.nan
    forecast = Smoother(120, 12, period)(torch.tensor(context[None]))[0]
    np.testing.assert_allclose(forecast, values[120:], atol=0.3 + abs(slope))


def test_ten_years_of_months_are_enough():
    values, clean = passengers(132)
    model = Forecaster(12, steps=50).fit(values[:120])
    assert model.context_ >= 5 * 12
    assert model.members_["weight"].idxmax() == "smoothing"
    assert np.abs(model.predict(values[:120]) / clean[120:] - 1).mean() < 0.03  # seasonal naive is 11% low


@pytest.mark.parametrize(("horizon", "freq", "rows"), [("1y", "MS", 12), ("6 months", "QS", 2), ("1y", "W", 52)])
def test_a_horizon_in_months_or_years(horizon, freq, rows):
    assert Forecaster(horizon, members="naive").fit(seasons(300, freq)).horizon_ == rows


def test_series_with_no_ids_count_alike_whatever_their_size():
    sizes = np.geomspace(1e-3, 1e6, 12)
    series = [size * passengers(100, seed)[0][None] for seed, size in enumerate(sizes)]
    model = Forecaster(6, steps=50).fit([each[:, :94] for each in series])
    low, median, high = np.moveaxis(model.predict_quantiles([each[:, :94] for each in series])[:, 0], -1, 0)
    assert np.abs(median / sizes[:, None] / passengers(100)[1][94:] - 1).mean(1).max() < 0.05
    assert np.ptp(np.log((high - low).mean(1) / sizes)) < 0.7


def test_intervals_widen_where_the_forecast_is_high():
    hours, random = np.arange(4000), np.random.default_rng(0)
    level = 100 + 90 * np.sin(hours * np.pi / 12)
    table = pd.DataFrame({"visits": level * random.lognormal(0, 0.15, 4000)})
    details = Forecaster(24, steps=40).fit(table[:2500]).backtest(table).details
    covered = details["truth"].between(details["low"], details["high"]).groupby(details["forecast"] > 100).mean()
    np.testing.assert_allclose(covered, 0.8, atol=0.07)


def test_the_command_trains_the_transformer_once_and_then_on_the_rest(monkeypatch):
    plans, train = [], transformer.train
    monkeypatch.setattr(transformer, "train", lambda *given: plans.append(given[2].steps) or train(*given))
    table = seasons(2600)
    result = patchloom.fit_and_score(Forecaster(12, members="transformer", steps=80), table[:2400])
    assert plans == [80, 20]
    later = result.model.backtest(table)
    assert later.count == 200 - 11
    assert later["mae"] == pytest.approx(result.evaluation["mae"], rel=0.25)
