"""Runs each contender in a process of its own, so that none warms or starves another."""

import json
import os
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
SEEDS = range(3)
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false", "PYTHONWARNINGS": "ignore"}


@cache
def peer_python(name: str = "peers") -> Path:
    """The peers pin other libraries than patchloom, so each list of them gets an environment of its own."""
    folder = ROOT / f".{name}"
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        venv.create(folder.resolve(), with_pip=True)
        pip, wanted = [python, "-m", "pip", "--quiet"], ["-r", ROOT / "benchmarks" / f"{name}.txt"]
        pinned = ["-c", ROOT / "constraints.txt"] if name == "peers" else []
        subprocess.run([*pip, "install", *pinned, *wanted], check=True)
        if pinned:  # tsai brings torchvision, which fails to import beside a CPU-only torch
            subprocess.run([*pip, "uninstall", "--yes", "torchvision"], check=True)
        (folder / "ready").touch()
    return python


def measure(
    contender: Callable[..., dict[str, Any]], *arguments: Any, peer: bool | str = False, source: Path = ROOT / "src"
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.json")
        call = json.dumps([contender.__module__, contender.__name__, arguments, str(result)], default=str)
        python = peer_python("peers" if peer is True else peer) if peer else sys.executable
        done = subprocess.run(
            [python, "-m", "benchmarks.harness", call],
            cwd=scratch,
            env=os.environ | QUIET | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, source]))},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise SystemExit(f"{contender.__name__} failed:\n{done.stderr[-3000:]}")
        figures = json.loads(result.read_text())
    shown = {name: value for name, value in figures.items() if not isinstance(value, list) or len(value) < 40}
    print(contender.__name__, *arguments[1:], shown, file=sys.stderr, flush=True)
    return figures


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(), time.perf_counter() - started


def command_seconds(*command: Any, repeats: int = 5) -> float:
    """The median of several runs of a whole command, after one that warms the caches."""
    arguments, environment = list(map(str, command)), os.environ | QUIET
    runs = [
        timed(lambda: subprocess.run(arguments, env=environment, check=True, capture_output=True))[1]
        for _ in range(repeats + 1)
    ]
    return sorted(runs[1:])[repeats // 2]


def mean(runs: Sequence[dict[str, Any]], name: str) -> float:
    return sum(run[name] for run in runs) / len(runs)


def markdown(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then reports nothing
    module, name, arguments, result = json.loads(sys.argv[1])
    Path(result).write_text(json.dumps(getattr(import_module(module), name)(*arguments)))
