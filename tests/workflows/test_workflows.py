"""`fit_and_score` and `predict_files` against the commands and the models' own methods."""

import io
import json
import sqlite3
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from helpers import frame, marked, running, seasons, waves, write_photos, write_runs

import patchloom
from patchloom import AnomalyDetector, Classifier, Forecaster, InputError, fit_and_score, predict_files
from patchloom.store import resume
from patchloom.store.resume import ResumeStore


def test_fit_and_score_is_what_the_command_does(cli, tmp_path):
    write_runs(runs := tmp_path / "runs")
    template = Classifier(64, steps=20)
    result = fit_and_score(template, runs, test_groups=[4, 5], channels="x*", out=tmp_path / "python")
    options = "--window", 64, "--steps", 20, "--test-groups", "4,5", "--channels", "x*", "--json"
    assert json.loads(cli("fit", "classify", runs, *options, "--out", tmp_path / "m")[1]) == result.evaluation.to_dict()
    assert (result.refitted_on, result.model.channels_, hasattr(template, "window_")) == (None, ["x (g)"], False)
    again = patchloom.evaluate(tmp_path / "python", [runs / "4.csv", runs / "5.csv"])
    assert (again.scores, again.count) == (result.evaluation.scores, result.evaluation.count)


def test_every_job_takes_data_in_memory(tiny_checkpoint):
    (X, y), (new, truth) = waves(), waves(seed=1)
    result = fit_and_score(Classifier(steps=20), X, y, test=new, test_y=truth)
    assert result.evaluation["accuracy"] == result.model.score(new, truth) > 0.9
    assert fit_and_score(Classifier(steps=2), X, y, np.arange(60) // 10, folds=3).evaluation.count == 60
    assert fit_and_score(patchloom.Pretrainer(steps=2), X).evaluation.count == 15
    assert fit_and_score(patchloom.ImageClassifier(tiny_checkpoint), *marked(30)).evaluation.count == 30
    result = fit_and_score(Forecaster(12, steps=2), seasons())
    assert (result.evaluation.count, result.refitted_on) == (120 - 12 + 1, "all the data")
    table = running().assign(state=np.where(np.arange(6000) < 5000, "fine", "leak"))
    table.loc[5000:, "flow"] += 10
    assert fit_and_score(AnomalyDetector(rate=100), table, label="state", normal="fine").evaluation["f1"] > 0.95


@pytest.mark.parametrize(
    ("model", "data", "options", "cause"),
    [
        ("Classifier", waves(), {}, "expected a patchloom model"),
        (Classifier(), waves(), {"classes": ["slow"]}, "classes is for files"),
        (Classifier(), waves(), {"windw": 5}, "windw"),
        (Forecaster(), [seasons()], {"folds": 3}, "end of each series.*leave out folds"),
        (Forecaster(), [seasons()], {"label": "flow"}, "with no label"),
        (AnomalyDetector(), [running()], {"test_groups": [1]}, "leave out test_groups"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(model, data, options, cause):
    with pytest.raises((InputError, TypeError), match=cause):
        fit_and_score(model, *data, **options)


def test_predict_files_returns_or_writes_the_rows_of_annotate(classifier, cli, tmp_path):
    write_runs(runs := tmp_path / "runs", 2)
    rows = predict_files(classifier, runs)
    expected = pd.concat([classifier.annotate(file) for file in sorted(runs.iterdir())], ignore_index=True)
    pd.testing.assert_frame_equal(rows.drop(columns=["path", "group"]), expected, atol=1e-5)
    assert rows["group"].unique().tolist() == ["0", "1"]
    assert predict_files(classifier, runs, tmp_path / "rows.parquet") is None
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "rows.parquet"), rows)
    classifier.save(tmp_path / "m"), predict_files(tmp_path / "m", runs, text := io.StringIO(), embed=True, per="case")
    assert text.getvalue() == cli("embed", tmp_path / "m", runs, "--per", "case")[1]
    assert len(frame(text.getvalue())) == 2
    with pytest.raises(InputError, match="for data in memory"):
        predict_files(classifier, waves()[0])


def test_predict_files_reports_a_bad_photo_and_goes_on(tiny_checkpoint, tmp_path):
    write_photos(tmp_path, 4), (tmp_path / "red" / "empty.png").touch()
    rows = predict_files(tiny_checkpoint, tmp_path, on_error=(errors := []).append)
    pd.testing.assert_frame_equal(rows, patchloom.load(tiny_checkpoint).annotate(tmp_path))
    assert errors == rows["error"].dropna().tolist() == [rows["error"].iloc[-1]]


def stopped(out, parts):
    with suppress(KeyboardInterrupt), ResumeStore(out, resume=True) as store:
        for key, content in parts.items():
            store.put(key, content)
        raise KeyboardInterrupt


def test_the_resume_store_keeps_large_parts_until_the_job_is_done(tmp_path, monkeypatch):
    monkeypatch.setattr(resume, "_PIECE_BYTES", 7)
    stopped(tmp_path / "out", {"a": bytes(range(200))}), stopped(tmp_path / "out", {"a": bytes(range(30)), "b": b"x"})
    with ResumeStore(tmp_path / "out", resume=True) as store:
        assert (store.get("a"), "b" in store, "c" in store) == (bytes(range(30)), True, False)
        with pytest.raises(OSError, match="another run is using it"):
            ResumeStore(tmp_path / "out", resume=False)
    assert not list(tmp_path.iterdir())


def test_a_damaged_store_starts_again_and_a_strangers_file_is_spared(tmp_path, caplog):
    stopped(tmp_path / "out", {str(key): bytes(5000) for key in range(20)})
    (path := tmp_path / "out.partial").write_bytes(path.read_bytes()[:9000])
    with ResumeStore(tmp_path / "out", resume=True) as store:
        assert ("0" in store, "is damaged" in caplog.text) == (False, True)
    sqlite3.connect(path).executescript("create table mine (x)").connection.close()
    for content in path.read_bytes(), b"my notes":
        path.write_bytes(content)
        with pytest.raises(InputError, match="in the way"):
            ResumeStore(tmp_path / "out", resume=False)
        assert path.read_bytes() == content
