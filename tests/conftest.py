import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import running, seasons, waves
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# A background job ignores Ctrl-C, and so would the commands that the tests start and then interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def unavailable(reason):
    """CI has the data and the hub, so there a missing one is a failure."""
    (pytest.fail if os.environ.get("PATCHLOOM_REQUIRE_ALL") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["PATCHLOOM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """The folder of a public data set, unpacked from PATCHLOOM_DATA/<name>.tar.xz."""
    unpacked = tmp_path_factory.mktemp("data")

    def folder(name):
        archive = Path(os.environ.get("PATCHLOOM_DATA", "")) / f"{name}.tar.xz"
        if not archive.is_file():
            unavailable(f"set PATCHLOOM_DATA to a folder that holds {archive.name}")
        if not (unpacked / name).exists():
            with tarfile.open(archive) as file:
                file.extractall(unpacked, filter="data")
        return unpacked / name

    return folder


@pytest.fixture(scope="session")
def hub():
    from patchloom import InputError
    from patchloom.store.hub import locate

    def folder(name):
        try:
            return locate(name)
        except InputError as error:
            unavailable(f"needs the hub: {error}")

    return folder


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process, which saves importing torch each time. Returns status, output, errors."""
    from patchloom.cli import main
    from patchloom.feedback import logger

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["patchloom", *map(str, arguments)])
        handler = signal.getsignal(signal.SIGTERM)
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        signal.signal(signal.SIGTERM, handler)
        logger.handlers.clear()
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def classifier():
    from patchloom import Classifier

    X, y = waves()
    tables = [pd.DataFrame(case.T, columns=["x (g)", "y (g)"]) for case in X]
    return Classifier(rate=50, steps=80).fit(tables, y, groups=np.arange(len(y)) // 10)


@pytest.fixture(scope="session")
def forecaster():
    from patchloom import Forecaster

    return Forecaster(12, steps=60).fit(seasons())


@pytest.fixture(scope="session")
def detector():
    from patchloom import AnomalyDetector

    return AnomalyDetector(rate=100).fit(running())


@pytest.fixture(scope="session")
def detector_folder(detector, tmp_path_factory):
    detector.save(folder := tmp_path_factory.mktemp("detector"))
    return folder


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """A small random ViT, written by transformers."""
    import torch
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessorPil

    torch.manual_seed(0)
    labels = {0: "cat", 1: "=cmd()", 2: "dog, hound"}
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    config = ViTConfig(image_size=(32, 48), patch_size=8, id2label=labels, initializer_range=0.2, **sizes)
    folder = tmp_path_factory.mktemp("checkpoint")
    ViTForImageClassification(config).save_pretrained(folder)
    ViTImageProcessorPil(size={"height": 32, "width": 48}).save_pretrained(folder)
    return folder


def _namespace(kind, setup):
    prefix = ["unshare", "--map-root-user", kind, "sh", "-c", f'{setup} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        unavailable(f"needs Linux namespaces: unshare {kind}, then {setup}")
    return prefix


@pytest.fixture(scope="session")
def loopback_only():
    """The start of a command that runs with no network but its own loopback. torchrun and Dask listen on all."""
    return [*_namespace("--net", "ip link set lo up"), "env", "GLOO_SOCKET_IFNAME=lo", "OMP_NUM_THREADS=1"]


@pytest.fixture
def small_disk(tmp_path):
    """The start of a command that sees a disk of 2 MB at tmp_path/disk."""
    (tmp_path / "disk").mkdir()
    return _namespace("--mount", f"mount -t tmpfs -o size=2m tmpfs {shlex.quote(str(tmp_path / 'disk'))}")


@pytest.fixture
def file(tmp_path):
    """Writes text, bytes or a table, and returns its path."""

    def write(content, name="data.csv", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = content.to_csv(index=False) if isinstance(content, pd.DataFrame) else content
        path.write_bytes(content.encode(encoding) if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def piped(cli, monkeypatch, tmp_path, detector_folder):
    """Runs `stream` on these bytes."""

    def run(content, *arguments):
        (tmp_path / "input").write_bytes(content)
        with (tmp_path / "input").open() as file:
            monkeypatch.setattr(sys, "stdin", file)
            return cli("stream", detector_folder, *arguments)

    return run


class Broker:
    def __init__(self, program, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.program, self.folder, self.url = program, folder, f"mqtt://127.0.0.1:{self.port}"

    def start(self, anonymous="true"):
        settings = f"listener {self.port} 127.0.0.1\nallow_anonymous {anonymous}\n"
        (self.folder / "mosquitto.conf").write_text(settings)
        self.child = subprocess.Popen([self.program, "-c", self.folder / "mosquitto.conf"], stderr=subprocess.DEVNULL)
        for _ in range(500):
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", self.port)):
                    return
            time.sleep(0.02)
        pytest.fail("Mosquitto did not start")

    def stop(self):
        self.child.terminate()
        self.child.wait()

    def publish(self, topic, payloads):
        from paho.mqtt.publish import multiple

        multiple([(topic, payload, 1, False) for payload in payloads], "127.0.0.1", self.port)

    @contextmanager
    def listening(self, topic):
        """Yields the list of payloads that have come."""
        from paho.mqtt import client as mqtt

        heard, ready, client = [], threading.Event(), mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        client.on_message, client.on_subscribe = lambda *own: heard.append(own[2].payload), lambda *_: ready.set()
        client.connect("127.0.0.1", self.port), client.subscribe(topic, 1), client.loop_start()
        assert ready.wait(30)
        try:
            yield heard
        finally:
            client.disconnect(), client.loop_stop()


@pytest.fixture
def broker(tmp_path):
    program = shutil.which("mosquitto", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if program is None:
        unavailable("needs Mosquitto")
    (broker := Broker(program, tmp_path)).start()
    yield broker
    broker.stop()
