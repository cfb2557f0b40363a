"""`patchloom demo`: the whole job on a simulated pump rig, through the commands that a user would type."""

import os
import shlex
import shutil
import sys
import threading
import time
from contextlib import chdir, closing, nullcontext, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Annotated

import typer

import patchloom
from patchloom.cli.terminal import tell
from patchloom.errors import InputError, import_extra

_MACHINES = 20
_SECONDS = 3
_COMMANDS = [
    "inspect pump20_inner_race.parquet --rate 25600 --rpm 1525 --bpfo 3.58 --bpfi 5.42",
    "fit classify runs.csv --label condition --group machine --bpfo 3.58 --bpfi 5.42 "
    "--test-groups pump17,pump18,pump19,pump20 --out model",
    "predict model pump20_outer_race.parquet --rpm 1525 --per case",
    "explain model pump20_inner_race.parquet --rpm 1525 --out .",
    "fit detect pump1_running.parquet --rate 25600 --rpm 1500 --false-alarms 1/day --out detector",
]
_NORMAL_SECONDS, _REPLAY_SECONDS, _ONSET = 20, 8, 3
_CHUNK_SECONDS = 0.25
_FATES = "healthy", "outer_race", "healthy", "inner_race", "healthy", None  # of the served pumps; None goes silent
_BAR = 15  # characters up to the threshold


def demo(
    command: typer.Context,
    out: Annotated[Path | None, typer.Option(help="Keep the data and the model in this new folder.")] = None,
    serve: Annotated[bool, typer.Option("--serve", help="Instead, watch six pumps live in a browser.")] = False,
    port: Annotated[int, typer.Option(help="For --serve.")] = 8000,
) -> None:
    """Simulate a pump rig, learn its bearing faults, score on machines left out, and watch one pump fail."""
    if out is not None and out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} exists; choose a new or empty folder")
    with nullcontext(str(out)) if out else TemporaryDirectory() as folder:
        if serve:
            _serve_pumps(command, Path(folder), port)
            return
        _write_rig(Path(folder))
        with chdir(folder):
            for line in _COMMANDS:
                tell(f"\n$ patchloom {line}")
                if status := command.find_root().command.main(shlex.split(line), standalone_mode=False):
                    raise typer.Exit(status)
            _replay(patchloom.load("detector"))
        picture = Path(out or mkdtemp(prefix="patchloom-demo-"), "diagnosis.png")
        shutil.move(Path(folder, "pump20_inner_race.parquet.explained.png"), picture)
        tell(f"\nOpen {picture} to see why pump20's inner race was blamed.")
        program = shlex.quote(sys.argv[0]) if Path(sys.argv[0]).stem == "patchloom" else "python -m patchloom"
        tell(f"To watch simulated pumps live, run `{program} demo --serve` and open http://127.0.0.1:8000")


def _serve_pumps(command: typer.Context, folder: Path, port: int) -> None:
    import pandas as pd

    from patchloom.data import simulate

    import_extra("fastapi", "serve", "patchloom demo --serve")
    tell(
        f"Learning the normal running of {len(_FATES)} simulated pumps. Two of them wear now and then; one goes silent."
    )
    signals = {
        f"pump{number}": simulate.pump(number, "healthy", _NORMAL_SECONDS) for number in range(1, len(_FATES) + 1)
    }
    tables = [pd.DataFrame(own.T, columns=simulate.CHANNELS).assign(pump=name) for name, own in signals.items()]
    detector = patchloom.AnomalyDetector("1/day", group="pump", rate=simulate.RATE, rpm=simulate.RPM)
    detector.fit(pd.concat(tables, ignore_index=True)).save(folder / "pumps")
    threading.Thread(target=_send_pumps, args=[port], daemon=True).start()
    arguments = ["serve", str(folder / "pumps"), "--port", str(port)]
    command.find_root().command.main(arguments, standalone_mode=False)


def _send_pumps(port: int) -> None:
    """Each pump's half minute, again and again, as a logger would send it."""
    from http.client import HTTPConnection

    import numpy as np
    import pandas as pd

    from patchloom.data import simulate

    chunks, headers = [], {"Authorization": f"Bearer {os.environ.get('PATCHLOOM_TOKEN', '')}"}
    for number, fate in enumerate(_FATES, 1):
        signal = simulate.pump(number, fate or "healthy", 30, onset=4.0 * number)
        parts = np.split(signal.T[: None if fate else round(10 * simulate.RATE)], 60 if fate else 20)
        chunks.append([pd.DataFrame(part, columns=simulate.CHANNELS).to_csv(index=False) for part in parts])
    for turn in count():
        started = time.monotonic()
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:  # it may not be up yet
            for number, own in enumerate(chunks, 1):
                if turn % 60 < len(own):
                    connection.request("POST", f"/streams/pump{number}", own[turn % 60], headers)
                    connection.getresponse().read()
        time.sleep(max(0, started + 0.5 - time.monotonic()))


def _replay(detector: "patchloom.AnomalyDetector") -> None:
    from patchloom.data import simulate

    tell(f"\nLive: simulated pump1, whose outer race starts to wear at {_ONSET} s. | marks the alarm threshold.")
    signal = simulate.pump(1, "outer_race", _REPLAY_SECONDS, onset=_ONSET)
    live, size, started = detector.stream(), round(_CHUNK_SECONDS * simulate.RATE), time.monotonic()
    for end in range(size, signal.shape[1] + 1, size):
        if sys.stdout.isatty():
            time.sleep(max(0, started + end / simulate.RATE - time.monotonic()))
        rows = live.push(signal[:, end - size : end])
        worst = rows.loc[rows["score"].idxmax()]
        bar = "#" * min(2 * _BAR, int(_BAR * worst["score"] / detector.threshold_))
        verdict = f"ALARM: look at {worst['channel']}" if worst["alarm"] else "normal"
        meter = f"{bar[:_BAR]:{_BAR}}|{bar[_BAR:]:{_BAR}}"
        print(f"{end / simulate.RATE:5.2f} s  {meter} {worst['score']:6.1f}  {verdict}", flush=True)


def _write_rig(folder: Path) -> None:
    import pandas as pd

    from patchloom.data import simulate

    tell(f"Simulating {_MACHINES} pumps near {simulate.RPM:,.0f} rpm, at {simulate.RATE:,.0f} Hz, with bearing faults")
    folder.mkdir(parents=True, exist_ok=True)
    runs = []
    for machine in range(1, _MACHINES + 1):
        rpm = round(simulate.speed(machine, _SECONDS).mean())
        for condition in simulate.CONDITIONS:
            path = f"pump{machine}_{condition}.parquet"
            signal = simulate.pump(machine, condition, _SECONDS)
            pd.DataFrame(signal.T, columns=simulate.CHANNELS).to_parquet(folder / path)
            runs.append({"path": path, "condition": condition, "machine": f"pump{machine}", "rpm": rpm})
    running = simulate.pump(1, "healthy", _NORMAL_SECONDS)
    pd.DataFrame(running.T, columns=simulate.CHANNELS).to_parquet(folder / "pump1_running.parquet")
    pd.DataFrame(runs).assign(rate=simulate.RATE).to_csv(folder / "runs.csv", index=False)
