"""`patchloom demo`: the whole job on a simulated pump rig, through the commands that a user would type."""

import shlex
from contextlib import chdir, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from patchloom.cli.terminal import tell
from patchloom.errors import InputError

_MACHINES = 20
_SECONDS = 1.5
_COMMANDS = [
    "fit classify runs.csv --label condition --group machine --window 2rev --patch 0.25rev "
    "--test-groups pump17,pump18,pump19,pump20 --out model",
    "predict model pump20_outer_race.parquet --per case",
]


def demo(
    command: typer.Context,
    out: Annotated[Path | None, typer.Option(help="Keep the data and the model in this new folder.")] = None,
) -> None:
    """Simulate a pump rig, learn its bearing faults, and score on machines left out."""
    if out is not None and out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} exists; choose a new or empty folder")
    with nullcontext(str(out)) if out else TemporaryDirectory() as folder:
        _write_rig(Path(folder))
        with chdir(folder):
            for line in _COMMANDS:
                tell(f"\n$ patchloom {line}")
                if status := command.find_root().command.main(shlex.split(line), standalone_mode=False):
                    raise typer.Exit(status)


def _write_rig(folder: Path) -> None:
    import pandas as pd

    from patchloom.data import simulate

    tell(f"Simulating {_MACHINES} pumps at {simulate.RPM:,.0f} rpm and {simulate.RATE:,.0f} Hz, with bearing faults")
    folder.mkdir(parents=True, exist_ok=True)
    runs = []
    for machine in range(1, _MACHINES + 1):
        for condition in simulate.CONDITIONS:
            path = f"pump{machine}_{condition}.parquet"
            pd.DataFrame(simulate.pump(machine, condition, _SECONDS).T, columns=simulate.CHANNELS).to_parquet(
                folder / path
            )
            runs.append({"path": path, "condition": condition, "machine": f"pump{machine}"})
    pd.DataFrame(runs).assign(rate=simulate.RATE, rpm=simulate.RPM).to_csv(folder / "runs.csv", index=False)
