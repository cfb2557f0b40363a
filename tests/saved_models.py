"""Tiny models of every kind, trained on simulated data, that every later version must open.

    python tests/saved_models.py

writes those that tests/models lacks in the present format, each with its input and its answers. Never change old ones.
"""

import contextlib
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from helpers import marked, running, save_tiny_chronos, seasons, waves

import patchloom
from patchloom import AnomalyDetector, Classifier, Forecaster, Recording, Regressor
from patchloom.data import simulate
from patchloom.store.folder import FORMAT
from patchloom.vision.model import ImageModel
from patchloom.vision.optimizing import in_int8

FOLDER = Path(__file__).resolve().parent / "models"
IDENTITIES = FOLDER / "identities.json"


def cases(given):
    """From what is stored to what a model takes."""
    if "table" in given:
        table = pd.DataFrame(given["table"])
        return table.assign(date=pd.to_datetime(table["date"]))
    if "events" in given:
        return [Recording.from_events(np.array(times), np.array(values)) for times, values in given["events"]]
    if "deep" in given:
        return np.array(given["deep"], np.uint16)
    if "rates" in given:
        return [Recording.from_arrays({"fast": (x, 32), "slow": (y[::8], 4)}) for x, y in np.array(given["rates"])]
    return np.array(given["photos"], np.uint8) if "photos" in given else np.array(given["array"])


def answers(model, given):
    x = cases(given)
    if model.kind == "forecaster":
        result = model.predict_quantiles(x)
        return result.select_dtypes("number").to_numpy() if "table" in given else result
    method = {
        "detector": "anomaly_score",
        "image detector": "anomaly_score",
        "regressor": "predict",
        "pretrained": "embed",
    }.get(model.kind)
    return getattr(model, method or "predict_proba")(x)


def photo_model(optimized, fit=None):
    from transformers import ViTConfig, ViTImageProcessorPil, ViTModel

    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
        ViTModel(ViTConfig(image_size=16, patch_size=4, initializer_range=0.2, **sizes)).save_pretrained(scratch)
        ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(scratch)
        if fit:
            yield fit(scratch)
        model = patchloom.ImageClassifier(scratch, finetune=1, steps=5).fit(*marked(20)).model_
        if optimized:
            checkpoint = in_int8(model, list(marked(20)[0][:, :16, :16]))
            model = ImageModel(replace(checkpoint.merging((0.6,)), second_look=0.1))
        yield model


def with_backbone(table):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        save_tiny_chronos("chronos", width=8)
        yield Forecaster(4, backbone="chronos", members="backbone").fit(table)


def recipes():
    (X, y), tiny = waves(20, 32), {"size": "tiny", "steps": 20}
    array, one = {"array": X[:2].round(3).tolist()}, X[:, :1]
    events = [[np.sort(np.abs(a)).round(3).tolist(), b.round(3)[:, None].tolist()] for a, b in X]
    table = seasons(260).round({"load (kW)": 3, "flow": 3})
    dated = table.assign(date=table["date"].astype(str), store=np.where(table.index < 130, "a", "b"))
    ahead = dated.assign(flow=dated["flow"].where(table.index % 130 < 126))
    series = {"array": table.iloc[:64, 1:].to_numpy().T.tolist()}
    photos = {"photos": marked(2, 5)[0][:, ::5, ::5].tolist()}
    yield "classifier", lambda: Classifier(**tiny).fit(one, y), {"array": one[:2].round(3).tolist()}
    yield "classifier-causal", lambda: Classifier(causal=True, **tiny).fit(X, y), array
    for name in "bins", "events":
        fit = lambda name=name: Classifier(tokenizer=name, **tiny).fit(cases({"events": events}), y)  # noqa: E731
        yield f"classifier-{name}", fit, {"events": events[:2]}
    yield "regressor", lambda: Regressor(**tiny).fit(X, np.arange(20)), array
    yield (
        "regressor-rates",
        lambda: Regressor(**tiny).fit(cases({"rates": X}), np.arange(20)),
        {"rates": array["array"]},
    )
    yield "forecaster", lambda: Forecaster(4, context=32, steps=20).fit(table), series
    normal = running(400, 1).to_numpy().T.round(3)[:, :160].tolist()
    yield "detector", lambda: AnomalyDetector(rate=100, patch=8, steps=20).fit(running()), {"array": normal}
    yield "image", lambda: photo_model(False), photos
    yield "image-optimized", lambda: photo_model(True), photos
    if FORMAT < 2:
        return
    yield "pretrained", lambda: patchloom.Pretrainer(**tiny).fit(X), array
    values = patchloom.ValuesConfig(16)
    yield "forecaster-values", lambda: Forecaster(4, context=32, tokenizer=values, steps=20).fit(table), series
    yield "regressor-learned", lambda: Regressor(tokenizer="learned", **tiny).fit(X, np.arange(20)), array
    yield "forecaster-past", lambda: Forecaster(4, targets="flow", context=32, steps=20).fit(table), series
    known = Forecaster(4, known="load", calendar=True, series="store", context=32, steps=20)
    given = {"table": ahead.replace({np.nan: None})[ahead.index % 130 > 90].to_dict("list")}
    yield "forecaster-known", lambda: known.fit(cases({"table": dated})), given
    if FORMAT < 3:
        return
    wearing = running(400).assign(wear=np.arange(400) / 100)
    regressor = Regressor(32, rate=100, **tiny)
    yield "regressor-end", lambda: regressor.fit(patchloom.read_dataset(wearing, "wear")), {"array": [normal]}
    stopped = {"array": [[*own[:60], *[own[60]] * 100] for own in normal]}
    yield "detector-stuck", lambda: AnomalyDetector(rate=100, patch=8, steps=20).fit(running()), stopped
    halves = dated.drop(columns="store").assign(date=pd.date_range("2024-01-01", periods=260, freq="30min").astype(str))
    yield (
        "forecaster-held",
        lambda: Forecaster(4, context=32, steps=20).fit(table),
        {"table": halves[:90].to_dict("list")},
    )
    if FORMAT < 4:
        return
    runs = [(machine, condition) for machine in range(4) for condition in simulate.CONDITIONS]
    pumps = np.array([simulate.pump(*run, seconds=0.16)[:1, ::4] for run in runs]).astype(float).round(2)
    labels, given = [run[1] for run in runs], {"array": pumps[:2].tolist()}
    vibration = {"rate": simulate.RATE / 4, "members": ["envelope", "bearing"], **simulate.BEARING}
    yield "classifier-bearing", lambda: Classifier(rpm=1500, **vibration).fit(pumps, labels), given
    strict = Classifier(members="trees", normal="slow", miss_rate=0.4)
    yield "classifier-miss-rate", lambda: strict.fit(X, y), array
    if FORMAT < 5:
        return
    open_hours = pd.date_range("2024-01-01 09:00", periods=260, freq="bh").astype(str)
    shop = pd.DataFrame(
        {"date": open_hours, "kind": np.resize(["a", "b", "b"], 260), "meter": table["load (kW)"].cumsum()}
    )
    counted = Forecaster(4, known="kind", members=["smoothing", "ridge"], steps=20)
    given = {
        "table": shop.assign(meter=shop["meter"].where(shop.index < 256)).replace({np.nan: None})[150:].to_dict("list")
    }
    yield "forecaster-traits", lambda: counted.fit(cases({"table": shop})), given
    follower = running(400).to_numpy().T[[1, 1]].cumsum(1) * [[1], [0]] + np.outer([0, 1], np.arange(400) % 50 > 20)
    related = np.vstack([follower, 2 * follower[1] + running(400)["pressure (bar)"]]).round(3)
    yield "detector-relations", lambda: AnomalyDetector(steps=20).fit(related), {"array": related[:, :160].tolist()}
    daily = {"table": dated.drop(columns="store")[100:190].to_dict("list")}
    yield "detector-calendar", lambda: AnomalyDetector(steps=20).fit(table), daily
    bursts = running(16 * 256)["shake (g)"].to_numpy().round(2).reshape(16, 1, 256)
    yield "detector-snapshots", lambda: AnomalyDetector(rate=8000).fit(bursts), {"array": (1.2 * bursts[:2]).tolist()}
    one = {"table": dated[140:200].to_dict("list")}
    yield "detector-fleet", lambda: AnomalyDetector(group="store", steps=20).fit(cases({"table": dated})), one
    yield "forecaster-backbone", lambda: with_backbone(table), series
    if FORMAT < 6:
        return
    deep, names = marked(20)[0].astype(np.uint16) * 4 + 29_000, ["good", "pit"] * 10
    given = {"deep": deep[:2, ::5, ::5].tolist()}
    detect = lambda backbone: patchloom.ImageAnomalyDetector(backbone, bank_size=64).fit(deep[::2])  # noqa: E731
    yield "image-detector", lambda: photo_model(False, detect), given
    classify = lambda backbone: patchloom.ImageClassifier(backbone, miss_rate=0.2).fit(deep, names)  # noqa: E731
    yield "image-patches", lambda: photo_model(False, classify), given


if __name__ == "__main__":
    for name, fit, given in recipes():
        unchanged = FORMAT == 6 and not name.startswith("image")  # that format changed only image models
        if not (folder := FOLDER / f"{FORMAT}-{name}").exists() and not unchanged:
            made = fit()
            (made if hasattr(made, "save") else next(made)).save(folder)
            model = patchloom.load(folder, precision="float32")
            expected = {"input": given, "answers": answers(model, given).tolist()}
            expected |= {"embeddings": model.embed(cases(given)).tolist()} if hasattr(model, "embed") else {}
            (folder / "expected.json").write_text(json.dumps(expected))
    # Stream states and search indexes name their model by its identity, so that must never change either.
    known = json.loads(IDENTITIES.read_text()) if IDENTITIES.exists() else {}
    found = {path.name: patchloom.load(path).identity() for path in FOLDER.glob(f"[1-{FORMAT}]-*")}
    IDENTITIES.write_text(json.dumps(found | known, indent=1, sort_keys=True) + "\n")
