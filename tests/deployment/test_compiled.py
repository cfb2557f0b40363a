"""Sensor models as compiled graphs and as exported files, beside torch."""

import json
import pickle
from copy import copy

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_rows, python, running, streamed, timed, torch_free, waves
from saved_models import FOLDER, answers

import patchloom
from patchloom import AnomalyDetector, Classifier, InputError
from patchloom.streaming.live import answer_together

UNEXPORTED = ("bins", "events", "pretrained", "known", "traits", "backbone")
SAVED = [folder for folder in sorted(FOLDER.glob("5-*/")) if "image" not in folder.name]
MAIN = "from patchloom.cli import main; main()"


def holed(rows=1200):
    """With a short gap, a dead sensor, and a gap in all of them."""
    table = running(rows, 1)
    table.iloc[100:103, 0] = table.iloc[400:560, 1] = table.iloc[800:900] = np.nan
    return table


@pytest.fixture(scope="module", params=["detector", "overlapping", "causal"])
def causal(request):
    if request.param == "causal":
        table = running(1600).assign(label=np.repeat(["a", "b"] * 4, 200))
        return Classifier(48, rate=100, causal=True, mix_channels=False, steps=20).fit(
            patchloom.read_dataset(table, "label")
        )
    options = {"patch": 16, "stride": 8, "history": 40, "mix_channels": True} if request.param == "overlapping" else {}
    return AnomalyDetector(rate=100, steps=30, **options).fit(running(3000))


@pytest.mark.parametrize("folder", [each for each in SAVED if not each.name.endswith(UNEXPORTED)], ids=lambda f: f.name)
def test_an_exported_file_answers_as_its_model_did_when_it_was_saved(folder, tmp_path):
    expected = json.loads((folder / "expected.json").read_text())
    patchloom.export(folder, tmp_path / "m.onnx")
    model = patchloom.load(tmp_path / "m.onnx")
    np.testing.assert_allclose(answers(model, expected["input"]), expected["answers"], rtol=1e-3, atol=1e-3)
    assert model.identity() == patchloom.load(folder).identity()
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()


@pytest.mark.parametrize("sizes", [(8,), (1, 700, 16)])
def test_a_compiled_stream_gives_torchs_rows(causal, sizes):
    assert causal.predictor_.run_as(eager=False).graph("step") is not None
    assert_same_rows(streamed(causal.stream(), holed(), sizes), causal.annotate(holed()))


@pytest.mark.parametrize("cut", [24, 450, 850, 1000])
@pytest.mark.parametrize("runtimes", [("auto", "torch"), ("torch", "auto"), ("auto", "auto")])
def test_a_state_goes_from_either_runtime_to_the_other(causal, runtimes, cut, tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHLOOM_RUNTIME", runtimes[0])
    before = streamed(live := copy(causal).stream(), holed()[:cut], flush=False)
    live.save(tmp_path / "state")
    monkeypatch.setenv("PATCHLOOM_RUNTIME", runtimes[1])
    after = streamed(copy(causal).stream(state=tmp_path / "state"), holed()[cut:])
    assert_same_rows(pd.concat([before, after], ignore_index=True), causal.annotate(holed()))


def test_streams_that_are_due_together_run_as_one_batch_and_keep_their_own_rows(causal, monkeypatch):
    from patchloom.runtime.sessions import Session

    tables = [holed(), running(1200, 2), 3 * running(1200, 3)]
    lives, starts, batches = [causal.stream() for _ in tables], (0, 160, 320), []
    rows = [[live.push(table[:start])] for live, table, start in zip(lives, tables, starts, strict=True)]
    run = Session.__call__
    monkeypatch.setattr(Session, "__call__", lambda own, x: batches.append(len(x["samples"])) or run(own, x))
    for at in range(0, 880, 80):
        chunks = (table[start + at :][:80] for table, start in zip(tables, starts, strict=True))
        for own, new in zip(rows, answer_together(list(map(lambda a, b: a.take(b), lives, chunks))), strict=True):
            own.append(new)
    assert batches.count(3) >= 9
    for own, table, start in zip(rows, tables, starts, strict=True):
        got = pd.concat([each for each in own if len(each)], ignore_index=True)
        assert_same_rows(got, causal.annotate(table)[: len(got)])
        assert got["end"].iloc[-1] > (start + 860) / 100


def test_warm_commands_and_exported_files_need_no_torch(detector, classifier, forecaster, tmp_path):
    from helpers import seasons

    cases = pd.DataFrame(np.hstack(waves(4)[0]).T, columns=classifier.channels_)
    for model, table in (detector, timed(holed())), (classifier, cases), (forecaster, seasons(100)):
        model.save(folder := tmp_path / model.kind), table.to_csv(file := tmp_path / "a.csv", index=False)
        patchloom.export(model, exported := tmp_path / f"{model.kind}.onnx")  # which also warms the cache
        cold = python(MAIN, "predict", folder, file)
        assert (cold.returncode, "torch" in cold.stderr, cold.stdout.count("\n") > 1) == (0, False, True)
        for name in folder, exported:
            assert torch_free(MAIN, "predict", name, file).stdout == cold.stdout
    code = "import sys, patchloom; m = patchloom.load(sys.argv[1]); m.stream(), m.predict(sys.argv[2])"
    assert python(code + "; print('torch' in sys.modules)", folder, file).stdout == "False\n"


def test_an_exported_file_says_what_it_cannot_do(detector, classifier, tmp_path, cli):
    patchloom.export(classifier, file := tmp_path / "m.onnx")
    model, X = pickle.loads(pickle.dumps(patchloom.load(file))), waves(4)[0]
    np.testing.assert_allclose(model.predict_proba(X), classifier.predict_proba(X), atol=1e-3)
    for attempt in lambda: model.embed(X), lambda: patchloom.export(model, file), lambda: patchloom.evaluate(model, X):
        with pytest.raises(InputError, match="use its model folder"):
            attempt()
    content = bytearray(file.read_bytes())
    content[-2000] ^= 1
    (tmp_path / "flipped.onnx").write_bytes(content), (tmp_path / "cut.onnx").write_bytes(content[:5000])
    for name in "flipped.onnx", "cut.onnx":
        with pytest.raises(InputError, match="is damaged"):
            patchloom.load(tmp_path / name)
    assert "there is no file" in cli("predict", tmp_path / "none.onnx", tmp_path)[2]


def test_a_model_that_does_not_compile_runs_in_torch(monkeypatch, caplog):
    from patchloom.runtime import tracing

    monkeypatch.setattr(tracing, "_TOLERANCE", -1)
    model = AnomalyDetector(rate=100, steps=3).fit(running(2000))
    assert_same_rows(streamed(model.stream(), holed()), model.annotate(holed()))
    assert "runs in torch" in caplog.text
