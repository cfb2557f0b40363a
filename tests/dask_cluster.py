"""Runs commands against a Dask cluster on 127.0.0.1, whose first busy worker is killed. For test_machines.py."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from distributed import Client, LocalCluster, WorkerPlugin


class KillOnce(WorkerPlugin):
    def __init__(self, marker):
        self.marker = marker

    def setup(self, worker):
        os.chdir("/")  # as on another machine

    def transition(self, key, start, finish, **_):
        if finish == "executing":
            with suppress(FileExistsError):
                self.marker.touch(exist_ok=False)
                os.kill(os.getpid(), 9)


if __name__ == "__main__":
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **settings) as cluster, Client(cluster) as client:
        client.register_plugin(KillOnce(Path("killed").absolute()))
        prefix, suffix = [sys.executable, "-m", "patchloom"], ["--dask", cluster.scheduler_address]
        runs = [
            subprocess.run(prefix + own + suffix, capture_output=True, text=True) for own in json.loads(sys.argv[1])
        ]
    print(json.dumps([[run.returncode, run.stdout, run.stderr] for run in runs]))
