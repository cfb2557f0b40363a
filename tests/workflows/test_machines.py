"""Training under torchrun, and work shared through executors, with real processes that really die."""

import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, frame, running, seasons, waves, write_photos, write_runs

import patchloom
from patchloom import InputError
from patchloom.training import team

# The second worker is killed once, some way into the refit. A checkpoint is due at every step, however fast they are.
DYING = """
import os, signal
from patchloom.cli import main
from patchloom.training import team
team._LEAST_SECONDS, team._PATIENCE, keep = 0, 0, team.Stage.keep
def dying(stage, tensors, place):
    if (stage._team.stages, stage._team.rank, place[0], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (2, 1, 200, "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    keep(stage, tensors, place)
team.Stage.keep = dying
main()
"""


def torchrun(prefix, folder, *arguments, program="-m patchloom"):
    launch = f"--nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --local-addr 127.0.0.1 {program} fit"
    command = [*prefix, sys.executable, "-m", "torch.distributed.run", *launch.split(), *map(str, arguments), "--json"]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_fit_goes_on_after_a_worker_is_killed_and_ends_with_the_same_weights(loopback_only, tmp_path):
    write_runs(tmp_path / "runs")
    fit = "classify", "runs", "--window", 64, "--steps", 400, "--out"
    output, errors = torchrun(loopback_only, tmp_path, *fit, "whole").communicate(timeout=200)
    assert json.loads(output)["scores"]["accuracy"] > 0.95, errors  # and one worker alone printed

    (tmp_path / "dying.py").write_text(DYING)
    process = torchrun(loopback_only, tmp_path, *fit, "broken", program="dying.py")
    resumed, errors = process.communicate(timeout=200)
    assert (process.returncode, resumed, "going on from step" in errors) == (0, output, True), errors
    assert sorted(os.listdir(tmp_path / "broken")) == sorted(os.listdir(tmp_path / "whole"))  # named by their digest
    assert sorted(os.listdir(tmp_path)) == ["broken", "dying.py", "runs", "whole"]


def test_a_forecaster_and_photos_train_among_workers(loopback_only, tiny_checkpoint, tmp_path):
    seasons().to_csv(tmp_path / "series.csv", index=False)
    process = torchrun(
        loopback_only, tmp_path, "forecast", "series.csv", "--steps", 30, "--time-limit", 99, "--out", "f"
    )
    result = json.loads(process.communicate(timeout=200)[0])
    assert result["scores"]["mse"] < result["baseline"]["mse"]
    write_photos(tmp_path / "photos", 24)
    (tmp_path / "photos" / "red" / "empty.png").touch()
    settings = "--backbone", tiny_checkpoint, "--finetune", 1, "--steps", 5, "--out", "p"
    output, errors = torchrun(loopback_only, tmp_path, "classify", "photos", *settings).communicate(timeout=200)
    result = json.loads(output)
    assert (result["scores"]["accuracy"] > 0.8, result["unread"]) == (True, ["photos/red/empty.png is empty"]), errors


@pytest.mark.parametrize("count", [3, 4, 101])
def test_the_workers_shares_are_apart_and_leave_nothing_out(count, monkeypatch):
    shares = []
    for rank in range(3):
        monkeypatch.setattr(team, "current_team", lambda rank=rank: team.Team(rank, 3))
        shares += list(range(count))[team.own_share(count)]
    assert sorted(shares) == list(range(count))


class Fatal(np.ndarray):
    """Kills the worker that unpickles it."""

    def __reduce__(self):
        return os._exit, (9,)


def test_a_pool_gives_the_answers_of_one_process_though_a_worker_dies(classifier, forecaster, detector, caplog):
    X, series = list(waves(40)[0]), [seasons(600 + rows) for rows in range(3)]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        np.testing.assert_allclose(classifier.embed(X, pool), classifier.embed(X), atol=1e-4)
        for got, expected in zip(forecaster.predict(series, executor=pool), forecaster.predict(series), strict=True):
            pd.testing.assert_frame_equal(got, expected, atol=1e-4)
        signals = np.stack([running(900, seed).to_numpy().T * (1 + seed) for seed in range(3)])
        np.testing.assert_array_equal(detector.predict(signals, pool), detector.predict(signals))
        with pytest.raises(InputError, match="has 3 channels"):
            classifier.predict(signals, pool)
        assert "died" not in caplog.text
        X[17] = X[17].view(Fatal)
        np.testing.assert_array_equal(classifier.predict(X, pool), classifier.predict(X))
    assert caplog.text.count("a worker died") == 1


def test_a_sweep_on_threads_is_the_sweep_of_one():
    arguments = patchloom.Regressor(steps=5), waves()[0], np.arange(60.0)
    with ThreadPoolExecutor(3) as pool:
        tables = [patchloom.sweep(*arguments, patch=[8, 16, 99], seeds=2, executor=own) for own in (None, pool)]
    pd.testing.assert_frame_equal(*(table.drop(columns="seconds") for table in tables), rtol=1e-3)


def test_dask_gives_the_files_of_one_process_though_a_worker_dies(
    loopback_only, cli, classifier, tiny_checkpoint, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_runs(tmp_path / "runs"), write_photos(tmp_path / "photos"), classifier.save("model")
    (tmp_path / "photos" / "empty.png").touch()
    commands = [
        ["predict", "model", "runs"],
        ["embed", "model", "runs", "--per", "case"],
        ["predict", str(tiny_checkpoint), "photos"],
        ["sweep", "runs", "--window", "64", "--patch", "8,16", "--seeds", "1", "--steps", "40"],
    ]
    cluster = [*loopback_only, sys.executable, ROOT / "tests" / "dask_cluster.py", json.dumps(commands)]
    done = subprocess.run(cluster, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "killed").exists()
    for command, (status, output, errors) in zip(commands, json.loads(done.stdout), strict=True):
        expected = cli(*command)
        assert (status, "died" in errors) == (expected[0], False), errors  # Dask itself tried again
        tables = [frame(text).drop(columns="seconds", errors="ignore") for text in (output, expected[1])]
        if "embedding" in tables[0]:
            np.testing.assert_allclose(*(list(map(json.loads, own.pop("embedding"))) for own in tables), atol=1e-4)
        pd.testing.assert_frame_equal(*tables, atol=0.05 if command[0] == "sweep" else 1e-4)
