"""`patchloom serve` with a simulated fleet, killed again and again. Every row is compared with the batch call's."""

import json
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from benchmarks.harness import markdown

STREAMS, SECONDS, RATE = 100, 600, 100
KILLS = (20, 45, 70, 110, 150, 200)  # seconds; the rest of the run shows whether memory grows


def machine(seed: int, seconds: int) -> pd.DataFrame:
    random, rows = np.random.default_rng(seed), np.arange(seconds * RATE)
    signals = np.sin(np.outer(rows, [0.3, 0.11, 0.02]) + seed) + random.normal(0, 0.2, (len(rows), 3))
    return pd.DataFrame(signals.round(4), columns=["shake", "flow", "pressure"]).assign(time=rows / RATE)


def report(data: Path, scratch: Path) -> str:
    import patchloom

    (model := patchloom.AnomalyDetector().fit(machine(STREAMS, 120))).save(scratch / "model")
    command = [sys.executable, "-m", "patchloom", "serve", scratch / "model", "--state", scratch / "state", "--port"]

    def start(port: int) -> tuple[subprocess.Popen[str], int]:
        server = subprocess.Popen([*command, str(port)], stderr=subprocess.PIPE, text=True)
        port = next(int(found[1]) for line in server.stderr or () if (found := re.search(r"serving .*:(\d+)", line)))
        threading.Thread(target=list, args=[server.stderr], daemon=True).start()
        return server, port

    (server, port), started, waits = start(0), time.monotonic(), list[float]()

    def send(seed: int) -> list[tuple[float, float, bool]]:
        """A second of rows at a time. A request with no answer is sent again."""
        connection, rows, table = HTTPConnection("127.0.0.1", port, timeout=60), [], machine(seed, SECONDS)
        for second in range(SECONDS):
            time.sleep(max(0, started + second + seed / STREAMS - time.monotonic()))
            body = json.dumps(table[second * RATE :][:RATE].to_dict("list"))
            while True:
                try:
                    asked = time.monotonic()
                    connection.request("POST", f"/streams/m{seed}", body.encode())
                    rows += [(row["end"], row["score"], row["alarm"]) for row in json.load(connection.getresponse())]
                    waits.append(time.monotonic() - asked)
                    break
                except (OSError, HTTPException):
                    connection.close()
                    time.sleep(0.2)
        return rows

    memory, restarts = [], []
    try:
        with ThreadPoolExecutor(STREAMS) as pool:
            answered = pool.map(send, range(STREAMS))
            for at in KILLS:
                time.sleep(max(0, started + at - time.monotonic()))
                server.kill(), server.wait()
                killed, server = time.monotonic(), start(port)[0]
                restarts.append(time.monotonic() - killed)
            for at in 0.5 * SECONDS, 0.75 * SECONDS, SECONDS:
                time.sleep(max(0, started + at - time.monotonic()))
                memory.append(psutil.Process(server.pid).memory_info().rss / 2**20)
            found = list(answered)
    finally:
        server.kill()
    total = wrong = 0
    for seed, rows in enumerate(found):
        expected = model.annotate(machine(seed, SECONDS))[["end", "score", "alarm"]].to_numpy(float)
        total += len(expected)
        same = np.isclose(rows, expected, 1e-3, 1e-3).all(1).sum() if len(rows) == len(expected) else 0
        wrong += len(expected) - same
    last = 1e3 * np.quantile(waits[-len(waits) // 2 :], [0.5, 0.99])
    figures = {
        f"rows of {STREAMS} streams in {SECONDS // 60} minutes, with {len(KILLS)} kills": f"{total:,}",
        "of them lost, repeated or changed": wrong,
        "from a kill to listening again, at most": f"{max(restarts):.1f} s",
        "memory at a half, three quarters and the end": ", ".join(f"{size:.0f} MiB" for size in memory),
        "an answer in the second half: median, 99th percentile": f"{last[0]:.0f} ms, {last[1]:.0f} ms",
    }
    return markdown(["`patchloom serve --state`", ""], figures.items())
