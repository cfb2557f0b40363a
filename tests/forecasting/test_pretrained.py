"""Chronos-2 beside its own library: a small one with random weights, and the published one where the hub answers."""

import io
import json
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_rows, save_tiny_chronos, seasons, streamed

import patchloom
from patchloom import Forecaster, InputError
from patchloom.forecasting.backbones import LibraryBackbone, open_backbone
from patchloom.runtime import graphs

LEVELS = [0.1, 0.5, 0.9]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    save_tiny_chronos(folder := tmp_path_factory.mktemp("chronos"))
    return folder


def library(folder):
    from chronos import BaseChronosPipeline

    return BaseChronosPipeline.from_pretrained(folder)


def reference(pipeline, inputs, horizon):
    """Random weights give quantiles that cross, and patchloom puts them in order."""
    quantiles = np.sort(torch.stack(pipeline.predict(inputs, horizon)).numpy(), 2).transpose(0, 1, 3, 2)
    return quantiles[..., [pipeline.quantiles.index(level) for level in LEVELS]]


def waves(rows, length, seed=0):
    random = np.random.default_rng(seed)
    values = np.sin(np.arange(length) * random.uniform(0.2, 0.6, (rows, 1))) + random.normal(0, 0.2, (rows, length))
    return values * random.uniform(1, 50, (rows, 1))


@pytest.mark.parametrize("checkpoint", ["tiny", "tiny without a graph", "amazon/chronos-2"])
def test_float32_agrees_with_the_library(checkpoint, tiny, hub, monkeypatch):
    folder = tiny if "tiny" in checkpoint else hub(checkpoint)
    monkeypatch.setattr(graphs, "is_available", lambda: "without" not in checkpoint)
    pipeline, series = library(folder), [waves(1, length, length) for length in (5, 61, 64, 300)]
    series[3][:, 200:240] = np.nan
    got = patchloom.load(folder, horizon=20, precision="float32").predict_quantiles(series, LEVELS)
    spreads = np.reshape([np.nanstd(each) for each in series], (-1, 1, 1, 1))
    assert np.abs((got - reference(pipeline, series, 20)) / spreads).max() < 1e-4

    values = waves(4, 170)
    values[2, :40] = np.nan
    past, coming = values[:, :150], values[3:, 150:]
    model = patchloom.load(folder, horizon=20, targets=[0, 1], known=3, precision="float32")
    covariates = {"past_covariates": {"a": past[2], "b": past[3]}, "future_covariates": {"b": coming[0]}}
    wanted = reference(pipeline, [{"target": past[:2], **covariates}], 20)[0]
    assert (
        np.abs((model.predict_quantiles(past, LEVELS, coming) - wanted) / past[:2].std(1)[:, None, None]).max() < 1e-4
    )


def test_the_module_agrees_with_the_library_and_trains(tiny):
    module, x = patchloom.load(tiny).module, waves(6, 100).reshape(2, 3, 100)
    quantiles = module(torch.tensor(x), 12)
    np.testing.assert_allclose(quantiles.detach().sort()[0][..., ::4], reference(library(tiny), x, 12), atol=0.01)
    quantiles.abs().mean().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())


def test_the_default_precision_stays_near_and_forecasts_well(hub, cli, tmp_path):
    table = seasons(700)
    table[:652].to_csv(file := tmp_path / "load.csv", index=False)
    options = "--horizon", "2d", "--channels", "load", "--quantiles", "0.1,0.5,0.9"
    rows = pd.read_csv(io.StringIO(cli("predict", hub("amazon/chronos-2"), file, *options)[1]), parse_dates=["date"])
    median, truth = rows.query("quantile == 0.5"), table[652:]
    assert median["date"].tolist() == truth["date"].tolist()
    assert np.abs(median["load (kW)"].to_numpy() - truth["load (kW)"]).mean() < 0.1 * truth["load (kW)"].std()
    exact = patchloom.load("amazon/chronos-2", horizon=48, precision="float32").predict(table.iloc[:652, :2])
    np.testing.assert_allclose(median["load (kW)"], exact["load (kW)"], atol=0.05 * truth["load (kW)"].std())


def test_a_warm_command_imports_neither_torch_nor_transformers(tiny, tmp_path):
    seasons().to_csv(file := tmp_path / "load.csv", index=False)
    command = [sys.executable, "-X", "importtime", "-m", "patchloom", "predict", tiny, file, "--horizon", "6"]
    first, second = (subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2))
    assert first.stdout == second.stdout
    imported = [{line.split("|")[-1].strip() for line in run.stderr.splitlines()} for run in (first, second)]
    assert ("transformers" in imported[0], {"torch", "sklearn", "pandas"} & imported[1]) == (False, {"pandas"})


def test_many_series_are_each_forecast_as_if_alone(tiny):
    parts = [seasons(90 + 40 * seed, seed=seed).assign(store=name) for seed, name in enumerate(["b", "007", "a"])]
    together = patchloom.load(tiny, horizon="6h", series="store", precision="float32").predict(pd.concat(parts))
    with ThreadPoolExecutor(2) as pool:
        shared = patchloom.load(tiny, horizon=6, series="store", precision="float32").predict(parts, executor=pool)
    assert_same_rows(pd.concat(shared, ignore_index=True), together)
    for part in parts:
        alone = patchloom.load(tiny, horizon=6, precision="float32").predict(part.drop(columns="store"))
        own = together[together["store"] == part["store"][0]].drop(columns="store")
        assert_same_rows(own.reset_index(drop=True), alone)


def test_a_backtest_and_a_stream_give_the_forecasts_from_those_moments(tiny, tmp_path):
    model, table = patchloom.load(tiny, horizon=8, precision="float32"), seasons(330)
    result = model.backtest(table)
    assert result.count == 330 - 165 - 7
    assert result.baseline["mae"] < 0.15
    for origin, rows in list(result.details.groupby("origin"))[::6]:
        expected = model.predict(table[table["date"] <= origin]).iloc[:, 1:].to_numpy().T
        np.testing.assert_allclose(rows["forecast"], expected.ravel(), atol=2e-3)

    parts, state = [], None
    for first, last in (0, 20), (20, 100), (100, 330):  # it is stopped before it knows its channels, and after
        live = model.stream(hop=50, state=state)
        parts += [live.push(table[first : first + 7]), live.push(table[first + 7 : last])]
        live.save(state := tmp_path / "state")
    rows = pd.concat([part for part in parts if len(part)], ignore_index=True)
    assert rows["origin"].unique().tolist() == table["date"][63::50].tolist()
    for origin, own in rows.groupby("origin"):
        expected = model.predict(table[table["date"] <= origin])
        assert_same_rows(own[list(expected)].reset_index(drop=True), expected)
    arrays = streamed(model.stream(hop=50), table.iloc[:, 1:].to_numpy().T, [30])
    np.testing.assert_allclose(arrays["1"], rows["flow"], atol=1e-3)


def test_the_stream_and_evaluate_commands(tiny, cli, tmp_path):
    text = seasons(100).to_csv(index=False)
    command = [sys.executable, "-m", "patchloom", "stream", tiny, "--horizon", "3", "--hop", "12h", "--targets", "flow"]
    lines = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout.splitlines()
    last = patchloom.load(tiny, horizon=3, targets="flow").predict(seasons(100))["flow"]
    assert len(lines) == 4 * 3
    np.testing.assert_allclose([json.loads(line)["flow"] for line in lines[-3:]], last, atol=0.02)
    (file := tmp_path / "load.csv").write_text(text)
    assert json.loads(cli("evaluate", tiny, file, "--horizon", 3, "--calendar", "--json")[1])["count"] == 48


def test_a_horizon_past_its_own_goes_on_from_the_medians(tiny):
    x = waves(1, 200)
    short, long = (patchloom.load(tiny, horizon=steps, precision="float32") for steps in (32, 70))
    first, whole = short.predict(x), long.predict_quantiles(x, [0.01, 0.1, 0.5, 0.9])
    np.testing.assert_allclose(whole[:, :32, 2], first, atol=1e-3)
    np.testing.assert_allclose(whole[:, 32:64, 2], short.predict(np.hstack([x, first])), atol=1e-2)
    assert (np.diff(whole) > 0).all()


def test_a_saved_blend_needs_no_checkpoint(tiny, tmp_path):
    copy, table = shutil.copytree(tiny, tmp_path / "checkpoint"), seasons(300)
    alone = Forecaster(6, backbone=copy, members="backbone", precision="float32").fit(table)
    expected = patchloom.load(copy, horizon=6, precision="float32").predict_quantiles(table)
    alone.save(tmp_path / "model")
    shutil.rmtree(copy)
    opened = patchloom.load(tmp_path / "model", precision="float32")
    for model in opened, pickle.loads(pickle.dumps(opened)):
        np.testing.assert_allclose(model.predict_quantiles(table)["load (kW)"], expected["load (kW)"], atol=1e-3)
    with pytest.raises(InputError, match="backbone never exports"):
        patchloom.export(opened, tmp_path / "model.onnx")


def test_validation_drops_a_useless_backbone_and_keeps_a_good_one(tiny, hub, cli, tmp_path):
    table = seasons(900).iloc[:, :2]
    assert Forecaster(12, backbone=tiny, steps=20).fit(table).members_["weight"]["backbone"] < 0.1
    table[:800].to_csv(file := tmp_path / "load.csv", index=False)
    options = "--horizon", 12, "--steps", 20, "--backbone", hub("amazon/chronos-2"), "--out", tmp_path / "model"
    assert cli("fit", "forecast", file, *options)[0] == 0
    model = patchloom.load(tmp_path / "model")
    weights = model.members_["weight"]
    assert (weights.sum(), 0.3 < weights["backbone"] < 1) == (pytest.approx(1), True)
    result = model.backtest(table)
    assert result["mae"] < 0.9 * result.baseline["mae"]
    assert 0.6 < result["coverage_80"] < 0.95


def test_other_checkpoints_run_in_their_library(hub, tmp_path):
    folder, x = hub("amazon/chronos-bolt-tiny"), waves(2, 300)
    wanted = library(folder).predict_quantiles(torch.tensor(x).float(), 24, LEVELS)[0]
    np.testing.assert_allclose(patchloom.load(folder, horizon=24).predict_quantiles(x, LEVELS), wanted, atol=0.02)
    Forecaster(24, backbone=folder, members="backbone").fit(x).save(tmp_path / "model")
    np.testing.assert_allclose(patchloom.load(tmp_path / "model").predict_quantiles(x, LEVELS), wanted, atol=0.02)
    with pytest.raises(InputError, match="takes no covariates"):
        patchloom.load(folder, targets=0).predict(x)


def test_the_adapter_passes_covariates_to_a_library_that_takes_them(tiny):
    own, values = open_backbone(tiny, "float32"), waves(8, 110).reshape(2, 4, 110)
    adapted = LibraryBackbone(own.name, own.config, own.identity, own.weights, "float32", "cpu")
    given = values[..., :100], values[:, 3:, 100:], 2
    np.testing.assert_allclose(adapted.quantiles(*given), own.quantiles(*given), atol=0.01)


def test_refusals_name_the_cause(tiny, tiny_checkpoint, forecaster, cli, tmp_path):
    forecaster.save(tmp_path / "fitted")
    broken = shutil.copytree(tiny, tmp_path / "broken")
    (broken / "config.json").write_text((tiny / "config.json").read_text().replace('"d_ff": 64', '"d_ff": 48'))
    for call, cause in [
        (lambda: patchloom.load(tiny, steps=5), "takes no steps"),
        (lambda: patchloom.load(tmp_path / "fitted", horizon=5), "horizon is for a pretrained forecaster"),
        (lambda: patchloom.load(tiny, horizon="2d").predict(waves(1, 50)), "no sampling rate"),
        (lambda: patchloom.load(tiny).stream(), "needs a horizon"),
        (lambda: patchloom.load(broken).predict(waves(1, 50)), "do not match its settings"),
        (lambda: patchloom.export(tiny, tmp_path / "model.onnx"), "cannot be exported"),
        (lambda: Forecaster(backbone=tiny_checkpoint).fit(seasons()), "no Chronos checkpoint"),
        (lambda: Forecaster(members="backbone").fit(seasons()), "so give one"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()
