"""The forecaster, on simulated data."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import seasons
from sklearn.linear_model import Ridge as ReferenceRidge

import patchloom
from patchloom import Forecaster, InputError
from patchloom.training.ridge import Ridge

LONGER = seasons(700)
VALUES = LONGER.iloc[:, 1:].to_numpy().T


def test_it_continues_a_table_in_its_units_and_time(forecaster):
    before = LONGER[:650].copy()
    forecast, truth = forecaster.predict(before), LONGER[650:662]
    assert list(forecast) == list(LONGER)
    assert forecast["date"].tolist() == truth["date"].tolist()
    np.testing.assert_allclose(forecast["load (kW)"], truth["load (kW)"], atol=2)
    pd.testing.assert_frame_equal(before, LONGER[:650])


def test_arrays_and_tables_agree_alone_and_in_a_batch(forecaster):
    alone = forecaster.predict(VALUES[:, :600])
    np.testing.assert_allclose(forecaster.predict(np.stack([VALUES[:, 50:650], VALUES[:, :600]]))[1], alone, atol=1e-4)
    np.testing.assert_allclose(forecaster.predict(LONGER[:600].set_index("date")).T, alone, atol=1e-4)


def test_reordered_columns_in_other_units_come_back_as_given(forecaster):
    watts = pd.DataFrame({"flow": LONGER["flow"], "load (W)": LONGER["load (kW)"] * 1000, "date": LONGER["date"]})
    np.testing.assert_allclose(
        forecaster.predict(watts)["load (W)"], forecaster.predict(LONGER)["load (kW)"] * 1000, rtol=1e-5
    )


@pytest.mark.parametrize("freq", ["MS", "ME", "B", "QS", "W", "D", "BME", "15min"])
@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_timestamps_follow_the_calendar(freq, zone):
    stamps = pd.date_range("2015-01-01", periods=90, freq=freq, tz=zone)
    table = pd.DataFrame({"x": np.sin(np.arange(80))}, stamps[:80]).drop(stamps[30])
    assert list(Forecaster(10, steps=1, refit=False).fit(table).predict(table).index) == list(stamps[80:])


@pytest.mark.parametrize(("scale", "level"), [(1e-9, 0), (0.01, 1e6)])
def test_scale_does_not_matter(scale, level):
    plain, scaled = (Forecaster(12, steps=10).fit(x).predict(x) for x in (VALUES, VALUES * scale + level))
    # Far from zero, a season that multiplies the level is the same as one that adds to it.
    np.testing.assert_allclose((scaled - level) / scale, plain, atol=0.05 if level else 0.001)


@pytest.mark.parametrize("mix", [False, True])
def test_it_trains_through_constants_and_holes(mix):
    x = np.vstack([VALUES, np.full(700, 0.1)])
    x[np.random.default_rng(0).random(x.shape) < 0.05] = np.nan
    x[:, 200:260] = np.nan
    forecast = Forecaster(12, steps=60, mix_channels=mix).fit(x[:, :650]).predict(x[:, :650])
    assert (forecast[2] == 0.1).all()
    assert np.abs(forecast[0] - VALUES[0, 650:662]).mean() < 1.5


def test_a_missing_channel_forecasts_as_missing_and_spares_the_rest(forecaster, caplog):
    forecast = forecaster.predict(LONGER.assign(flow=np.nan))
    assert forecast["flow"].isna().all()
    np.testing.assert_allclose(forecast["load (kW)"], forecaster.predict(LONGER)["load (kW)"], atol=1e-4)
    assert "flow holds no values" in caplog.text


def test_a_short_history_is_masked_with_a_note(forecaster, caplog):
    assert np.isfinite(forecaster.predict(VALUES[:, :30])).all()
    assert f"30 samples, fewer than the context of {forecaster.context_}" in caplog.text


def test_without_refit_validation_data_trains_nothing():
    changed = VALUES.copy()
    changed[:, -100:] += np.linspace(0, 1e-4, 100)  # too little to change a choice

    def weights(x, refit):
        models = (
            Forecaster(12, members=name, steps=8, validation=100, refit=refit) for name in ("ridge", "transformer")
        )
        return [
            torch.cat([part.flatten() for part in model.fit(x).predictor_.network.state_dict().values()])
            for model in models
        ]

    assert all(map(torch.equal, weights(VALUES, False), weights(changed, False)))
    assert not any(map(torch.equal, weights(VALUES, True), weights(changed, True)))


def test_evaluate_scores_only_what_was_not_trained_on(forecaster):
    continued = pd.concat([seasons(), LONGER[600:]])
    values = continued.iloc[:, 1:].to_numpy().T
    errors = np.array([forecaster.predict(values[:, :at]) - values[:, at : at + 12] for at in range(600, 689)])
    result = patchloom.evaluate(forecaster, continued)
    assert result.count == 89
    np.testing.assert_allclose(result.per_channel["mae"], np.abs(errors).mean((0, 2)), rtol=1e-4)
    assert result["mse"] < result.baseline["mse"]
    assert forecaster.season_ % 24 == 0
    assert "trained on this data" in str(patchloom.evaluate(forecaster, seasons()))


def test_ridge_agrees_with_scikit_learn():
    x, y = torch.randn(50, 6, dtype=torch.float64), torch.randn(50, 2, dtype=torch.float64)
    ridge = Ridge(6, 2, torch.device("cpu"))
    ridge.add(x[:20], y[:20])
    ridge.add(x[20:], y[20:])
    reference = ReferenceRidge(0.1 * x.square().sum().item() / 6, fit_intercept=False).fit(x.numpy(), y.numpy())
    np.testing.assert_allclose(next(ridge.solutions([0.1])), reference.coef_.T, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Forecaster(400), "700 samples.*horizon of 400"),
        (Forecaster(12, context=900), "context of 900"),
        (Forecaster(12, validation=5), "shorter than the horizon"),
    ],
)
def test_too_little_data_shows_the_lengths(model, cause):
    with pytest.raises(InputError, match=cause):
        model.fit(VALUES)


@pytest.mark.parametrize(("period", "lengths"), [(24, (528, 48)), (144, (504, 36)), (None, (512, 32))])
def test_the_patch_follows_the_period_within_the_budget(period, lengths):
    x = np.random.default_rng(0).standard_normal(4000) + (np.sin(np.arange(4000) * 2 * np.pi / period) if period else 0)
    model = Forecaster(12, members="transformer", steps=1, refit=False).fit(x)
    assert (model.context_, model.patch_) == lengths
