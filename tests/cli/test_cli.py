import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, frame, python, seasons, waves

import patchloom


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """A manifest of simulated runs: four machines, two states."""
    monkeypatch.chdir(tmp_path)
    X, y = waves(8, length=400)
    for index, case in enumerate(X):
        pd.DataFrame(case.T, columns=["x", "y"]).to_csv(f"run{index}.csv", index=False)
    runs = pd.DataFrame({"path": [f"run{index}.csv" for index in range(8)], "state": y, "machine": np.arange(8) // 2})
    runs.to_csv("runs.csv", index=False)
    seasons().to_csv("series.csv", index=False)
    return ["fit", "classify", "runs.csv", "--label", "state", "--rate", 50, "--window", "0.64s", "--steps", 30]


def test_classify_from_files_to_answers(cli, rig):
    status, output, errors = cli(*rig, "--group", "machine", "--out", "model")
    assert status == 0
    assert "channels: x, y" in errors
    for expected in ("1 of 4 groups held out (3)", "commonest class", "refitted on all the data"):
        assert expected in output

    windows = frame(cli("predict", "model", "run1.csv")[1])
    assert list(windows) == ["path", "start", "end", "label", "probability", "warming_up", "unfamiliar"]
    assert (len(windows), set(windows["label"]), windows["end"].iloc[-1]) == (24, {"fast"}, 8)
    assert frame(cli("predict", "model", "runs.csv")[1])["label"].tolist() == ["slow", "fast"] * 4

    for name, read in {"a.parquet": pd.read_parquet, "a.jsonl": lambda path: pd.read_json(path, lines=True)}.items():
        assert cli("predict", "model", "run1.csv", "--out", name)[:2] == (0, "")
        pd.testing.assert_frame_equal(read(name), windows, check_dtype=False)
    cli("embed", "model", "runs.csv", "--out", "e.parquet")
    np.testing.assert_allclose(
        np.stack(pd.read_parquet("e.parquet")["embedding"]), patchloom.load("model").embed("runs.csv"), atol=1e-6
    )

    result = json.loads(cli("evaluate", "model", "runs.csv", "--json")[1])
    assert (result["scores"]["accuracy"], len(result["per_group"])) == (1, 4)
    assert "seen in training" in result["notes"][0]

    before = Path("run3.csv").read_bytes()
    assert cli("predict", "model", "runs.csv", "--out", "run3.csv")[0] == 2
    assert Path("run3.csv").read_bytes() == before


def test_test_data_changes_nothing_in_the_model(cli, rig):
    arguments = *rig, "--group", "machine", "--test-groups", "0"
    assert "not refitted" in cli(*arguments, "--out", "first")[1]
    (pd.read_csv("run0.csv") * 100).to_csv("run0.csv", index=False)
    cli(*arguments, "--out", "second")
    first, second = (json.loads(Path(name, "patchloom.json").read_text()) for name in ("first", "second"))
    assert first == second  # which holds the checksum of the weights
    assert first["state"]["groups"] == ["1", "2", "3"]


def test_folds_score_every_window_once(cli, rig):
    result = json.loads(cli(*rig, "--folds", 2, "--out", "model", "--json")[1])
    assert (result["split"], result["count"]) == ("2 folds by recording", 8 * 24)


def test_a_class_from_one_group_is_said_beside_the_score(cli, rig):
    runs = pd.read_csv("runs.csv")
    runs.loc[0, "state"] = "rare"
    runs.to_csv("runs.csv", index=False)
    assert "class rare comes from one group only" in cli(*rig, "--group", "machine", "--no-refit", "--out", "m")[1]


def test_regress(cli, rig):
    status, output, _ = cli("fit", "regress", "runs.csv", "--label", "machine", "--steps", 2, "--out", "model")
    assert (status, "training mean" in output) == (0, True)
    assert list(frame(cli("predict", "model", "run0.csv")[1])) == ["path", "start", "end", "value", "unfamiliar"]


def test_forecast(cli, rig):
    status, output, _ = cli("fit", "forecast", "series.csv", "--horizon", "12h", "--steps", 20, "--out", "m", "--json")
    result = json.loads(output)
    assert (status, result["count"]) == (0, 120 - 12 + 1)
    assert result["scores"]["mse"] < result["baseline"]["mse"]
    forecast = frame(cli("predict", "m", "series.csv")[1])
    assert (list(forecast), len(forecast)) == (["date", "load (kW)", "flow"], 12)
    assert forecast["date"][0] == "2024-01-26 00:00:00"


def test_missing_values_are_read_at_prediction_as_in_training(cli, rig):
    table = seasons()
    table.loc[595, "flow"] = -77
    table.to_csv("marked.csv", index=False)
    table.replace(-77, np.nan).to_csv("blank.csv", index=False)
    cli("fit", "forecast", "marked.csv", "--missing", "-77", "--steps", 2, "--out", "m")
    assert cli("predict", "m", "marked.csv")[:2] == cli("predict", "m", "blank.csv")[:2]


def test_labels_stay_text(cli, rig):
    pd.read_csv("runs.csv").replace({"slow": "=1+1", "fast": "[b]\x1b[2J"}).to_csv("runs.csv", index=False)
    output = cli(*rig, "--no-refit", "--out", "model")[1] + cli("predict", "model", "runs.csv")[1]
    assert "\x1b" not in output
    assert "[b]\\x1b[2J" in output
    assert ",'=1+1," in output


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (["--out", "."], "not a patchloom model"),
        (["--out", "runs.csv"], "not a patchloom model"),
        (["--out", "runs.csv/model"], "cannot write"),
        (["--out", "m", "--group", "person"], "no group column 'person'"),
        (["--out", "m", "--group", "machine", "--test-groups", "9"], "no group 9"),
        (["--out", "m", "--group", "machine", "--folds", "9"], "only 4 parts"),
        (["--out", "m", "--folds", "2", "--test", "runs.csv"], "only one of"),
        (["--out", "m", "--patch", "1rev"], "rpm"),
        (["--out", "m", "--classes", "idle"], "labels are slow, fast"),
    ],
)
def test_a_mistake_is_one_message_and_writes_nothing(cli, rig, extra, cause):
    before = sorted(os.listdir())
    status, output, errors = cli(*rig, *extra)
    assert (status, output) == (2, "")
    assert cause in errors.splitlines()[-1]
    assert sorted(os.listdir()) == before


def test_an_out_that_is_an_input_is_refused(cli, rig, forecaster):
    forecaster.save("m")
    for data in ("series.csv", "ser*.csv"):
        status, _, errors = cli("predict", "m", data, "--out", "series.csv")
        assert (status, "one of the inputs" in errors) == (2, True)
    assert len(pd.read_csv("series.csv")) == 600


ANNOUNCING = """
import sys
from patchloom.training import loop
from patchloom.cli import main
step = loop._AdamW.step
def announce(*arguments):
    step(*arguments)
    print("stepped", flush=True)
loop._AdamW.step = announce
main()
"""


@pytest.mark.parametrize(("stop", "kept"), [(signal.SIGINT, "new"), (signal.SIGTERM, "old.interrupted-1")])
def test_an_interrupted_fit_keeps_its_weights_and_spares_an_old_model(rig, classifier, stop, kept):
    classifier.save("old")
    arguments = ["fit", "forecast", "series.csv", "--steps", "100000000", "--out", kept.partition(".")[0]]
    with subprocess.Popen(
        [sys.executable, "-c", ANNOUNCING, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        assert [process.stdout.readline() for _ in range(3)] == ["stepped\n"] * 3
        process.send_signal(stop)
        errors = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in errors) == (130, False)
    model = patchloom.load(kept)
    assert model.stopped_ == "interrupted"
    assert model.predict("series.csv").notna().all(axis=None)
    assert patchloom.load("old").kind == "classifier"


def test_importing_and_help_load_nothing_heavy():
    code = "import sys, patchloom.cli\ntry: patchloom.cli.main()\n"
    code += "finally: print({'torch', 'numpy', 'openvino'} & set(sys.modules))"
    assert python(code, "--help").stdout.endswith("set()\n")


def test_the_demo_finds_faults_on_machines_left_out(cli, tmp_path):
    status, output, _ = cli("demo", "--out", tmp_path)
    assert (status, "4 of 20 groups held out (pump17, pump18, pump19, pump20)" in output) == (0, True)
    per_group = patchloom.evaluate(patchloom.load(tmp_path / "model"), tmp_path / "runs.csv").per_group
    assert per_group.loc[[f"pump{number}" for number in range(17, 21)], "accuracy"].mean() > 0.9
    replay = {float(line[:5]): "ALARM" in line for line in output.splitlines() if " s  " in line and "|" in line}
    assert not any(alarm for second, alarm in replay.items() if second <= 3)
    assert [alarm for second, alarm in replay.items() if second > 7] == [True] * 4


def test_ett(cli, real_data, tmp_path):
    data = real_data("ett") / "ETTh1.csv"
    result = json.loads(cli("fit", "forecast", data, "--horizon", 96, "--no-refit", "--out", tmp_path, "--json")[1])
    assert result["scores"]["mse"] < 0.85 * result["baseline"]["mse"]
    assert frame(cli("predict", tmp_path, data)[1])["date"].iloc[[0, -1]].tolist() == [
        "2018-06-26 20:00:00",
        "2018-06-30 19:00:00",
    ]


def test_hapt(cli, real_data, tmp_path):
    runpy.run_path(ROOT / "examples" / "hapt_manifest.py")["write_manifest"](real_data("hapt"), tmp_path / "hapt.csv")
    options = "--label activity --group person --rate 50 --window 2.56s --test-groups 2,4,9,10,12,13,18,20,24 --json"
    result = json.loads(cli("fit", "classify", tmp_path / "hapt.csv", *options.split(), "--out", tmp_path / "har")[1])
    assert (len(result["per_group"]), len(result["per_class"])) == (9, 6)
    assert result["scores"]["accuracy"] > 0.95
