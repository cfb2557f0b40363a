"""Saved sensor models beside the first release, which ran them in torch. All the data is simulated."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import streams
from benchmarks.harness import QUIET, ROOT, markdown, measure, timed

RELEASE, FILES, ROUNDS = "f90877b", 10_000, 3


def prepare(folder: str) -> dict[str, Any]:
    """Each version fits its own models."""
    import patchloom

    streams.fit(folder)
    cases, labels = short_cases(200)
    patchloom.Classifier(rate=50).fit(cases, labels).save(Path(folder, "classifier"))
    return {}


def short_cases(count: int) -> tuple[list[pd.DataFrame], np.ndarray]:
    random, labels = np.random.default_rng(0), np.arange(count) % 2
    angles = (0.2 + 0.7 * labels)[:, None, None] * np.arange(128)[:, None] + random.uniform(0, 7, (count, 1, 3))
    signals = np.sin(angles) + random.normal(0, 0.1, angles.shape)
    return [pd.DataFrame(case.round(4), columns=["x (g)", "y (g)", "z (g)"]) for case in signals], labels


def command(source: Path, *arguments: Any, rows: Path | None = None, **environment: str) -> float:
    """Seconds until its first row, or with no `rows` until its end."""
    line, settings = [sys.executable, "-m", "patchloom", *map(str, arguments)], os.environ | QUIET | environment
    settings["PYTHONPATH"] = str(source)

    def run() -> None:
        with subprocess.Popen(line, stdin=rows and rows.open(), stdout=subprocess.PIPE, env=settings) as process:
            assert process.stdout and (process.stdout.readline() if rows else process.stdout.read())
            if rows:
                process.kill()

    return timed(run)[1]


def report(data: Path, scratch: Path) -> str:
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x"], input=archive, cwd=scratch, check=True)
    sources, rows = {"now": ROOT / "src", "release": scratch / "src"}, scratch / "pump.csv"
    pd.DataFrame(streams.pump(1).T, columns=["radial"]).to_csv(rows, index=False)
    (scratch / "files").mkdir()
    for number, case in enumerate(short_cases(FILES)[0]):
        case.assign(time=np.arange(128) / 50).to_csv(scratch / "files" / f"{number}.csv", index=False)
    for name, source in sources.items():
        measure(prepare, scratch / name, source=source)

    one = scratch / "files" / "0.csv"
    measures = {
        "one patch through `push`, default history": lambda own, source: (
            1e3 * measure(streams.one_push, own / "default", source=source)["push"]
        ),
        "the same with 60 s of history": lambda own, source: (
            1e3 * measure(streams.one_push, own / "long", source=source)["push"]
        ),
        "streams with 60 s of history, each on its own": lambda own, source: measure(
            streams.apart, own / "long", source=source
        )["streams"],
        "`predict` on one file": lambda own, source: command(source, "predict", own / "classifier", one),
        "`stream`, to its first row": lambda own, source: command(source, "stream", own / "default", rows=rows),
        "`predict`, the first time with a new model": lambda own, source: command(
            source, "predict", own / "classifier", one, PATCHLOOM_CACHE=str(scratch / os.urandom(4).hex())
        ),
        f"`predict` on {FILES:,} files of 128 rows": lambda own, source: command(
            source, "predict", own / "classifier", scratch / "files"
        ),
    }
    table = []
    for (title, run), unit in zip(measures.items(), ["ms", "ms", "", "s", "s", "s", "s"], strict=True):
        rounds = range(1 if "files" in title else ROUNDS)
        now, before = np.median([[run(scratch / name, source) for name, source in sources.items()] for _ in rounds], 0)
        table.append(
            [title, f"{now:.3g} {unit}", f"{before:.3g} {unit}", f"{before / now if unit else now / before:.1f}×"]
        )
    return markdown(["", "now", "the first release", "faster by"], table)
