"""Real kills, a really full disk, and the stated limits under a cap on memory."""

import json
import os
import re
import signal
import subprocess
import sys
import zlib

import numpy as np
import pandas as pd
import pytest
from helpers import frame, python, seasons, waves, write_photos, write_runs

import patchloom
from patchloom import errors

PATCHLOOM = [sys.executable, "-m", "patchloom"]

ON_A_FULL_DISK = """
import contextlib, hashlib, io, json, os, pathlib, sys
from patchloom.cli import main

def run(arguments):
    sys.argv, messages = ["patchloom", *arguments.split()], io.StringIO()
    with contextlib.redirect_stderr(messages), contextlib.redirect_stdout(io.StringIO()):
        try:
            main()
        except SystemExit as stop:
            return stop.code, messages.getvalue().strip().rpartition("\\n")[2]

def contents():
    return {str(file): file.is_file() and hashlib.sha256(file.read_bytes()).hexdigest() for file in disk.rglob("*")}

disk, commands = pathlib.Path("disk"), sys.argv[1:]
first = [run(command) for command in commands]
with open("disk/filler", "wb", 0) as filler:
    filler.write(bytes(2**22))
    filler.truncate(filler.tell() - 4096)  # so that a write begins, and fails on the way
before = contents()
again = [run(command.replace("--steps 2", "--steps 3")) for command in commands]
print(json.dumps([first, again, sorted(set(before.items()) ^ set(contents().items()))]))
"""


def test_a_full_disk_is_named_and_leaves_every_old_result_whole(small_disk, classifier, tmp_path):
    write_runs(tmp_path / "runs", 3), classifier.save(tmp_path / "model")
    seasons().to_csv(tmp_path / "series.csv", index=False)
    commands = {
        "disk/model": "fit forecast series.csv --steps 2 --out",
        "disk/rows.csv": "predict model runs --out",
        "disk/rows.parquet": "embed model runs --out",
        "disk/report.html": "evaluate model runs --report",
        "disk/plot.png": "inspect series.csv --plot",
    }
    arguments = [f"{command} {out}" for out, command in commands.items()]
    done = subprocess.run(
        [*small_disk, sys.executable, "-c", ON_A_FULL_DISK, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    first, again, changed = json.loads(done.stdout)
    assert [status for status, _ in first] == [0] * len(commands)
    for out, (status, message) in zip(commands, again, strict=True):
        assert (status, "No space left" in message, out in message) == (2, True, True), message
    assert changed == []


SAVING = """
import sys, numpy
from patchloom.store.folder import save_model
for number in range(10**6):
    save_model(sys.argv[1], "test", {"number": number}, {"w": numpy.full(200_000, number)})
    print(flush=True)
"""


def test_a_kill_at_any_moment_of_saving_leaves_a_whole_model_and_later_no_litter(tmp_path):
    from patchloom.store.folder import open_model
    from patchloom.store.tensors import read_arrays

    for pause in np.random.default_rng(0).uniform(0, 0.03, 8):
        with subprocess.Popen([sys.executable, "-c", SAVING, tmp_path / "model"], stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(pause)
            process.kill()
        (saved := open_model(tmp_path / "model")).verify()
        assert (read_arrays(saved.weights)["w"] == saved.config["number"]).all()
    assert python(SAVING.replace("10**6", "1"), tmp_path / "model").returncode == 0
    assert (os.listdir(tmp_path), len(os.listdir(tmp_path / "model"))) == (["model"], 2)


def test_two_processes_that_save_to_one_folder_leave_a_whole_model(tmp_path):
    from patchloom.store.folder import open_model

    code = SAVING.replace("10**6", "40").replace("200_000, number", "9, number + float(sys.argv[2])")
    assert python(code, tmp_path, 0.5).returncode == 0
    both = [
        subprocess.Popen([sys.executable, "-c", code, tmp_path, own], stdout=subprocess.DEVNULL)
        for own in ("0.1", "0.2")
    ]
    assert [process.wait() for process in both] == [0, 0]
    open_model(tmp_path).verify()


STALLING = """
import sys, time
from patchloom.cli import main
from patchloom.models import sensor_job
from patchloom.windows.job import WindowJob
sensor_job._PART_FILES, rows = 2, WindowJob.rows
def stalling(job, files, request):
    if files[0].name == "4.csv":
        print("stalled", flush=True)
        time.sleep(600)
    return rows(job, files, request)
WindowJob.rows = stalling
main()
"""


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_stopped_predict_spares_the_old_rows_and_resumes(cli, classifier, tmp_path, monkeypatch, stop):
    from patchloom.windows.job import WindowJob

    monkeypatch.chdir(tmp_path)
    write_runs(tmp_path / "runs"), classifier.save("model"), (tmp_path / "rows.csv").write_text("old")
    command = ["predict", "model", "runs", "--out", "rows.csv"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", STALLING, *command], **pipes) as process:
        assert process.stdout.readline() == "stalled\n"
        process.send_signal(stop)
        messages = process.communicate(timeout=30)[1]
    assert ((tmp_path / "rows.csv").read_text(), "Traceback" in messages) == ("old", False)
    (tmp_path / "runs" / "0.csv").write_bytes((tmp_path / "runs" / "5.csv").read_bytes())
    expected, done, rows = frame(cli(*command[:3])[1]), [], WindowJob.rows
    monkeypatch.setattr("patchloom.models.sensor_job._PART_FILES", 2)
    monkeypatch.setattr(WindowJob, "rows", lambda job, files, how: done.append(files[0].name) or rows(job, files, how))
    assert cli(*command, "--resume")[0] == 0
    assert set(done) == {"0.csv", "4.csv"}  # what changed, and what was left
    pd.testing.assert_frame_equal(pd.read_csv("rows.csv"), expected, atol=1e-5)
    assert sorted(os.listdir()) == ["model", "rows.csv", "runs"]


def test_one_long_file_among_short_ones_gives_all_a_row_per_window(cli, classifier, tmp_path, monkeypatch):
    monkeypatch.setattr("patchloom.models.sensor_job._PART_FILES", 1)
    classifier.save(tmp_path / "model"), (tmp_path / "in").mkdir()
    for name, length in {"a": 64, "b": 64, "c": 640}.items():
        np.save(tmp_path / "in" / name, waves(2, length)[0][0])
        rows = frame(cli("predict", tmp_path / "model", tmp_path / "in")[1])
        assert ("warming_up" in rows, len(rows)) == {"a": (False, 1), "b": (False, 2), "c": (True, 21)}[name]


def test_two_processes_fill_one_cache_and_a_read_only_one_is_done_without(small_disk, tiny_checkpoint, tmp_path):
    write_photos(tmp_path / "photos", 2)
    command = [*PATCHLOOM, "predict", tiny_checkpoint, tmp_path / "photos"]

    def start(cache, *prefix):
        environment = os.environ | {"PATCHLOOM_CACHE": str(tmp_path / cache)}
        return subprocess.Popen(
            [*prefix, *command], env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    read_only = *small_disk, "sh", "-c", 'mount -o remount,ro "$0" && exec "$@"', tmp_path / "disk"
    runs = [own.communicate(timeout=200) for own in (start("cache"), start("cache"), start("disk", *read_only))]
    assert len({output for output, _ in runs}) == 1
    assert frame(runs[0][0])["error"].isna().tolist() == [True, True]
    assert sorted("compiling" in messages for _, messages in runs[:2]) == [False, True]
    assert "cannot be written (Read-only" in runs[2][1]


CAPPED = """
import json, resource, sys
import numpy as np, psutil, patchloom, patchloom.nn
from patchloom import Classifier, Forecaster, Recording, read
from patchloom.reading.formats.images import open_image
used = psutil.Process().memory_info().data
resource.setrlimit(resource.RLIMIT_DATA, (used + 600 * 10**6,) * 2)
nothing = lambda *shape: np.broadcast_to(np.float32(0), shape)
for code in sys.argv[1:]:
    try:
        eval(code)
    except Exception as error:
        print(json.dumps([type(error).__name__, str(error)]))
    else:
        print("[null, null]")
"""


def test_each_limit_is_refused_by_name_before_anything_is_allocated(tmp_path):
    def sparse(name, size, start=b""):
        with (tmp_path / name).open("wb") as file:
            file.write(start), file.truncate(size)

    def chunk(kind, body):
        return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    header = chunk(b"IHDR", (20_000).to_bytes(4) * 2 + bytes([8, 2, 0, 0, 0]))
    (tmp_path / "vast.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    (tmp_path / "wide.csv").write_text("\n".join([",".join(["1"] * 20_000)] * 300))
    sparse("line.csv", 2**32, b"1," * 2**18)
    sparse("whole.mat", 2**30), sparse("whole.xlsx", 2**28), sparse("whole.ts", 2**30)
    limits = {
        "Recording.from_array(nothing(20_000, 10**6))": "20,000 channels.* 16,384;",
        "Classifier().fit(nothing(2, 20_000, 10**5), [0, 1])": "20,000 channels.* 16,384;",
        "read('wide.csv')": "20,000 columns.* 16,384;",
        "Classifier(20_000, patch=1).fit(np.ones((4, 20_000)), [0, 1] * 2)": "20,000 tokens.* 16,384;",
        "Forecaster(1, context=20_000, patch=1).fit(np.ones(30_000))": "20,000 tokens.* 16,384;",
        "patchloom.nn.PatchTST(2000, 512, 96, mix_channels=True)": "64,000 tokens.* 16,384;",
        "Recording.from_events(nothing(10**9), nothing(10**9, 2))": "1,000,000,000 events.* 100,000,000;",
        "open_image('vast.png')": "400,000,000 pixels.* 300,000,000;",
        "open_image(nothing(20_000, 20_000, 3))": "400,000,000 pixels.* 300,000,000;",
        "read('line.csv')": "bytes in a line.* 16,777,216;",
        "read('whole.mat')": r"needs 4.29 GB.*half the available memory \(0.[123]. GB\);",
        "read('whole.xlsx')": "half the available memory",
        "patchloom.read_dataset('whole.ts')": "half the available memory",
    }
    done = python(CAPPED, *limits, cwd=tmp_path, timeout=120)
    results = list(map(json.loads, done.stdout.splitlines()))
    for (code, cause), (kind, message) in zip(limits.items(), results, strict=True):
        assert (kind, bool(re.search(cause, message))) == ("InputError", True), (code, message)


def test_a_containers_limit_counts_as_the_available_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 100000000\nfile 150000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert errors.available_memory() > 3e8
    (tmp_path / "memory.max").write_text("300000000\n")
    assert errors.available_memory() == 2e8


def test_a_thousand_channels_are_batched_by_tokens():
    from patchloom.nn import Encoder

    X, y = waves(8, 64, 1000)
    model, sizes = patchloom.Classifier(mix_channels=False, size="tiny", steps=1).fit(X, y), []
    encoder = next(own for own in model.predictor_.network.modules() if isinstance(own, Encoder))
    encoder.register_forward_pre_hook(lambda module, inputs: sizes.append(inputs[0].values.shape[:2].numel()))
    model.predict(np.tile(X, (2, 1, 1)))
    assert (sum(sizes), max(sizes) <= 2**15) == (16 * 1000 * 8, True)
