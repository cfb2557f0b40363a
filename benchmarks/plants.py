"""The anomaly detector on a chemical plant, daily cycles and wearing bearings, each beside its field's usual method."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import SEEDS, markdown, measure

MEMBERS = {"score": "patchloom", "level": "level", "shape": "shape", "relation": "relation", "cycle": "cycle"}
ONSET, UNDETECTABLE = 160, (3, 9, 15)  # of the Tennessee Eastman runs
NORMAL_SHARE = 0.15  # of a NAB file


def _by_row(model: Any, values: np.ndarray) -> pd.DataFrame:
    """Each member's score for each sample of whole steps."""
    steps = model.annotate(values)
    return steps.loc[steps.index.repeat(model.stride_), [name for name in MEMBERS if name in steps]].reset_index(
        drop=True
    )


def chemical_plant(folder: str, seed: int) -> dict[str, Any]:
    from patchloom import AnomalyDetector

    logging.disable()
    normal = np.loadtxt(Path(folder, "d00.dat"))
    runs = {int(path.name[1:3]): np.loadtxt(path).T for path in sorted(Path(folder).glob("d*_te.dat"))}
    model = AnomalyDetector(0.01, rate=1 / 180, random_state=seed).fit(normal)
    mean, precision = normal.mean(1, keepdims=True), np.linalg.inv(np.cov(normal))
    scores = {
        number: _by_row(model, run).assign(hotelling=np.einsum("it,ij,jt->t", run - mean, precision, run - mean))
        for number, run in runs.items()
        if number not in UNDETECTABLE
    }
    clean = scores.pop(0)
    detected = pd.concat([rows[ONSET:] for rows in scores.values()]).gt(clean.quantile(0.99)).mean()
    return {
        "detected": detected.to_dict(),
        "false": clean.drop(columns="hotelling").gt(model.threshold_).mean().to_dict(),
    }


def fault_free(folder: str, seed: int) -> dict[str, Any]:
    from patchloom import AnomalyDetector

    logging.disable()
    table = pd.read_csv(next(Path(folder, "anomaly-free").glob("*.csv")), sep=";", parse_dates=["datetime"])
    shares = {}
    for rows in 400, 1000, 2000, len(table) // 2:
        model = AnomalyDetector(random_state=seed).fit(table[:rows])
        steps = model.annotate(table).query("start > @table.datetime[@rows]")
        shares[f"{rows:,}"] = steps[[name for name in MEMBERS if name in steps]].gt(model.threshold_).mean().to_dict()
    return shares


def _nab_files(folder: str) -> Any:
    windows = json.loads(Path(folder, "combined_windows.json").read_text())
    for path in sorted(Path(folder).glob("*/*.csv")):
        table = pd.read_csv(path, parse_dates=["timestamp"]).drop_duplicates("timestamp").sort_values("timestamp")
        name = f"{path.parent.name}/{path.name}"
        yield name, table, int(NORMAL_SHARE * len(table)), [list(map(pd.Timestamp, each)) for each in windows[name]]


def _counted(times: pd.Series, alarm: np.ndarray, windows: list[list[pd.Timestamp]]) -> dict[str, float]:
    """Alarms less than 16 rows apart are one event, which is false if it touches no window."""
    windows = [each for each in windows if each[1] > times.iloc[0]]
    inside = [times.between(*each).to_numpy() for each in windows]
    rows, labelled = np.flatnonzero(alarm), np.any([np.zeros(len(times), bool), *inside], 0)
    events = np.split(rows, np.flatnonzero(np.diff(rows) > 16) + 1) if len(rows) else []
    days = (times.iloc[-1] - times.iloc[0]) / pd.Timedelta(days=1) * (1 - labelled.mean())
    counts = {"caught": sum(bool(alarm[each].any()) for each in inside), "windows": len(windows), "days": days}
    return counts | {
        "false": sum(not labelled[event].any() for event in events),
        "alarming": int(alarm[~labelled].sum()),
        "rows": int((~labelled).sum()),
    }


def server_metrics(folder: str, seed: int) -> dict[str, Any]:
    from patchloom import AnomalyDetector

    logging.disable()
    files = {}
    for name, table, rows, windows in _nab_files(folder):
        model, times = AnomalyDetector(random_state=seed).fit(table[:rows]), table["timestamp"][rows:]
        steps = model.annotate(table)
        over = (
            steps[[each for each in MEMBERS if each in steps]]
            .gt(model.threshold_)
            .reindex(columns=["score", "level", "shape", "cycle"], fill_value=False)
        )
        over = over.iloc[np.searchsorted(steps["start"], times, "right") - 1]
        files[name] = {member: _counted(times, over[member].to_numpy(), windows) for member in over}
    return files


def matrix_profile(folder: str) -> dict[str, Any]:
    """Each day-long stretch against the nearest normal one. The limit is the normal part's own greatest distance."""
    import stumpy

    files = {}
    for name, table, rows, windows in _nab_files(folder):
        values, day = table["value"].to_numpy(float), pd.Timedelta(days=1) // table["timestamp"].diff().median()
        length = min(day, rows // 4)
        limit = stumpy.aamp(values[:rows], length)[:, 0].astype(float).max()
        distances = stumpy.aamp(values[rows - length + 1 :], length, values[:rows], ignore_trivial=False)[:, 0]
        files[name] = {"stumpy": _counted(table["timestamp"][rows:], distances.astype(float) > limit + 1e-6, windows)}
    return files


def _first_of_five(alarm: np.ndarray, start: int) -> int | None:
    runs = np.flatnonzero(np.convolve(alarm[start:], np.ones(5), "valid") == 5)
    return int(start + runs[0]) if len(runs) else None


def wearing_bearings(folder: str) -> dict[str, Any]:
    from patchloom import AnomalyDetector

    logging.disable()
    bearings = {}
    for bearing in sorted(path for path in Path(folder).iterdir() if path.is_dir()):
        bursts = np.stack([np.loadtxt(path, delimiter=",")[:, 4:].T for path in sorted(bearing.glob("acc_*.csv"))])
        normal, rms = len(bursts) // 5, np.sqrt(np.square(bursts).mean(-1))
        alarm = AnomalyDetector(rate=25_600).fit(bursts[:normal]).predict(bursts).any(1)
        rule = (rms > rms[:normal].mean(0) + 5 * rms[:normal].std(0)).any(1)
        bearings[bearing.name] = [normal, len(bursts), _first_of_five(alarm, normal), _first_of_five(rule, normal)]
    return bearings


def report(data: Path, scratch: Path) -> str:
    def means(runs: list[dict[str, float]]) -> pd.Series:
        return pd.DataFrame(runs).mean()

    def shares(values: pd.Series, columns: list[str]) -> list[str]:
        return [f"{values[name]:.1%}" if name in values else "" for name in columns]

    columns = ["score", "level", "shape", "relation", "hotelling"]
    plant, loop = (
        [measure(task, data / name, seed) for seed in SEEDS]
        for task, name in ((chemical_plant, "tep"), (fault_free, "skab"))
    )
    rows = [
        ["TEP: fault rows detected at 1% false alarms", *shares(means([run["detected"] for run in plant]), columns)]
    ]
    rows.append(["TEP: false alarms when 1% is asked", *shares(means([run["false"] for run in plant]), columns)])
    for count in loop[0]:
        rows.append(
            [
                f"SKAB's fault-free run: false alarms after {count} rows of training",
                *shares(means([run[count] for run in loop]), columns),
            ]
        )
    first = markdown(["", "patchloom", "level alone", "shape alone", "relation alone", "Hotelling's T²"], rows)

    runs = [measure(server_metrics, data / "nab", seed) for seed in SEEDS] + [
        measure(matrix_profile, data / "nab", peer=True)
    ]
    counts = pd.DataFrame(
        {"kind": name.partition("/")[0], "who": who, "run": number, **each}
        for number, run in enumerate(runs)
        for name, methods in run.items()
        for who, each in methods.items()
    )
    totals, who = (
        counts.groupby(["kind", "who", "run"]).sum().groupby(["kind", "who"]).mean(),
        ["score", "level", "shape", "cycle", "stumpy"],
    )
    simulated, clean, real = (
        totals.loc[kind].loc[who] for kind in ("artificialWithAnomaly", "artificialNoAnomaly", "realKnownCause")
    )
    rows = [
        [f"simulated anomalies caught, of {simulated['windows'].iloc[0]:g}", *simulated["caught"].map("{:.3g}".format)],
        ["false events on the clean files", *clean["false"].map("{:.3g}".format)],
        [f"real windows caught, of {real['windows'].iloc[0]:g}", *real["caught"].map("{:.3g}".format)],
        ["false events a day on the real files", *(real["false"] / real["days"]).map("{:.2f}".format)],
        ["rows outside their windows that alarm", *(real["alarming"] / real["rows"]).map("{:.1%}".format)],
    ]
    second = markdown(["NAB", "patchloom", "level alone", "shape alone", "cycle alone", "matrix profile"], rows)
    header = [
        "FEMTO: the first of five alarming snapshots in a row",
        "normal",
        "all",
        "patchloom",
        "RMS over its mean + 5 standard deviations",
    ]
    third = markdown(header, ([name, *each] for name, each in measure(wearing_bearings, data / "femto").items()))
    return f"{first}\n\n{second}\n\n{third}"
