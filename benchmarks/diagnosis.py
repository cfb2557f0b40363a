"""Bearings that were not trained on, and remaining life: from raw files, by the command line and from Python."""

import io
import json
import logging
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import SEEDS, markdown, measure, timed

RPM = [1797, 1772, 1750, 1730]  # by load
BEARING = {"bpfo": 3.585, "bpfi": 5.415, "bsf": 2.357, "ftf": 0.398}
CHANNEL = "DE=*_DE_time"
CAP = 125  # cycles of remaining life


def command(*words: Any) -> str:
    done = subprocess.run([sys.executable, "-m", "patchloom", *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def bearings(folder: Path) -> pd.DataFrame:
    files = sorted(folder.glob("12k_DE/*.mat"))
    table = pd.Series([file.stem for file in files]).str.extract(
        r"(?P<fault>(?P<kind>\D+)(?P<size>\d+).*)_(?P<load>\d)"
    )
    load = table["load"].astype(int)
    return table.assign(path=files, load=load, rate=12_000, rpm=np.take(RPM, load))


def scored(
    train: pd.DataFrame, test: pd.DataFrame, label: str, window: int, seed: int, by_command: bool
) -> list[float]:
    """The accuracy of the blend, of envelope analysis alone and of the transformer alone, and the seconds taken."""
    for name, rows in ("train.csv", train), ("test.csv", test):
        rows[["path", label, "rate", "rpm"]].to_csv(name, index=False)

    def run() -> dict[str, Any]:
        if by_command:
            options = "--label", label, "--channels", CHANNEL, "--window", window, "--random-state", seed, "--json"
            return json.loads(command("fit", "classify", "train.csv", "--test", "test.csv", "--out", "model", *options))
        import patchloom

        model, channels = patchloom.Classifier(window, random_state=seed), dict([CHANNEL.split("=")])
        return patchloom.fit_and_score(
            model, "train.csv", test="test.csv", label=label, channels=channels
        ).evaluation.to_dict()

    result, seconds = timed(run)
    return [
        part["accuracy"] for part in (result["scores"], result["baseline"], result["others"]["transformer alone"])
    ] + [seconds]


def cwru(folder: str, seed: int, by_command: bool) -> dict[str, Any]:
    logging.disable()
    table = bearings(Path(folder))
    unloaded = table[table["load"] == 0]
    figures = {
        "nine faults, from load 0 to load 3": scored(
            unloaded, table[table["load"] == 3], "fault", 2048, seed, by_command
        )
    }
    for window in 2048, 8192:
        splits = (
            (unloaded[unloaded["size"] != size], unloaded[unloaded["size"] == size])
            for size in unloaded["size"].unique()
        )
        runs = [scored(*split, "kind", window, seed, by_command) for split in splits]
        figures[f"three kinds, an unseen size, windows of {window:,}"] = np.mean(runs, 0).tolist()
    return figures


def named_with_no_training(folder: Path) -> int:
    geometry, right = [word for name, order in BEARING.items() for word in (f"--{name}", order)], 0
    for rpm, rows in bearings(folder).groupby("rpm"):
        lines = command(
            "inspect", *rows["path"], "--channels", CHANNEL, "--rate", 12_000, "--rpm", rpm, *geometry, "--json"
        )
        for kind, line in zip(rows["kind"], lines.splitlines(), strict=True):
            strengths = json.loads(line)["channels"][0]["fault_frequencies"]
            right += max(strengths, key=strengths.get) == {"B": "bsf", "IR": "bpfi", "OR": "bpfo"}[kind]
    return right


def engines(folder: str, seed: int, by_command: bool) -> dict[str, Any]:
    """Trained on engines run to failure, and scored at the last cycle of each of 100 others."""
    import patchloom

    logging.disable()
    names = ["engine", "cycle", *(f"setting {n}" for n in range(1, 4)), *(f"sensor {n}" for n in range(1, 22))]
    train, test = (
        pd.read_csv(Path(folder, f"{part}_FD001.txt"), sep=r"\s+", names=names) for part in ("train", "test")
    )
    life = train.groupby("engine")["cycle"].transform("max") - train["cycle"]
    train.assign(life=life.clip(upper=CAP)).to_csv("train.csv", index=False), test.to_csv("test.csv", index=False)
    truth, figures = np.loadtxt(Path(folder, "RUL_FD001.txt")).clip(max=CAP), {}
    for members in "auto", "trees", "transformer":
        if by_command:
            options = "--label", "life", "--group", "engine", "--time", "cycle", "--window", 30, "--members", members
            _, seconds = timed(
                partial(command, "fit", "regress", "train.csv", *options, "--random-state", seed, "--out", "m")
            )
            rows = pd.read_csv(
                io.StringIO(command("predict", "m", "test.csv", "--per", "case", "--quantiles", "0.1,0.5,0.9"))
            )
        else:
            model = patchloom.Regressor(30, members=members, random_state=seed)
            result, seconds = timed(
                partial(patchloom.fit_and_score, model, "train.csv", label="life", group="engine", time="cycle")
            )
            rows = patchloom.predict_files(result.model, "test.csv", per="case", quantiles=[0.1, 0.5, 0.9])
        low, middle, high = (
            rows.astype({"engine": int}).pivot(index="engine", columns="quantile", values="value").to_numpy().T
        )
        figures[members] = [np.sqrt(np.mean((middle - truth) ** 2)), np.mean((low <= truth) & (truth <= high)), seconds]
    rmse, coverage, seconds = zip(*figures.values(), strict=True)
    return {
        "remaining life: RMSE at the last cycle": [*rmse, seconds[0]],
        "its 80% interval's coverage": [*coverage, np.nan],
    }


def pumps(folder: str, seed: int, by_command: bool) -> dict[str, Any]:
    """Eight simulated pumps train, and four others test."""
    import patchloom
    from patchloom.data import simulate

    logging.disable()
    figures = {}
    for name, sweep in ("steady", 0.0), ("speed sweeping by 30%", 0.3):
        rows = []
        for machine, condition in ((machine, condition) for machine in range(12) for condition in simulate.CONDITIONS):
            signal = simulate.pump(machine, condition, 3, seed, sweep=sweep)[0]
            table = pd.DataFrame({"radial": signal, "speed": simulate.speed(machine, 3, seed, sweep)})
            table.to_parquet(path := f"{machine}_{condition}.parquet")
            rows.append({"path": path, "label": condition, "group": machine, "rate": simulate.RATE})
        pd.DataFrame(rows).to_csv("runs.csv", index=False)

        def run() -> dict[str, Any]:
            if by_command:
                options = "--rpm", "speed", "--test-groups", "8,9,10,11", "--random-state", seed, "--out", "m", "--json"
                return json.loads(command("fit", "classify", "runs.csv", *options))
            model = patchloom.Classifier(rpm="speed", random_state=seed)
            return patchloom.fit_and_score(model, "runs.csv", test_groups=[8, 9, 10, 11]).evaluation.to_dict()

        result, seconds = timed(run)
        parts = result["scores"], result["baseline"], result["others"]["transformer alone"]
        figures[name] = [part["accuracy"] for part in parts] + [seconds]
    return figures


def rows_of(data: Path) -> Iterator[list[str]]:
    for title, job, folder in ("CWRU", cwru, "cwru"), ("C-MAPSS", engines, "cmapss"), ("simulated pumps", pumps, ""):
        runs = [measure(job, data / folder, seed, True) for seed in SEEDS]
        from_python = measure(job, data / folder, 0, False)
        for name in runs[0]:
            *scores, seconds = np.mean([run[name] for run in runs], 0)
            cells = [f"{score:.3f}" if score <= 1 else f"{score:.1f}" for score in (*scores, from_python[name][0])]
            yield [f"{title}, {name}", *cells, "" if np.isnan(seconds) else f"{seconds:.1f} s"]


def report(data: Path, scratch: Path) -> str:
    table = markdown(["", "patchloom", "standard method", "transformer alone", "from Python", "`fit`"], rows_of(data))
    named = named_with_no_training(data / "cwru")
    return f"{table}\n\nWith no training, `inspect` names the right fault in {named} of CWRU's 36 files."
