"""One worker beside two, each on one core, and what that suggests for more."""

import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.classification import TEST_PEOPLE
from benchmarks.harness import QUIET, markdown, measure, timed
from examples.hapt_manifest import write_manifest

LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
STEPS, LONGER = 2400, 10


def fit(manifest: Path, workers: int, *settings: Any) -> tuple[float, float]:
    """Seconds for the whole command, and the accuracy."""
    launch = f"-m torch.distributed.run --nproc-per-node {workers} --master-addr 127.0.0.1 --local-addr 127.0.0.1"
    job = f"-m patchloom fit classify {manifest.name} --label activity --group person --rate 50 --window 128 --json"
    people = ",".join(map(str, TEST_PEOPLE))
    command = [
        *LOOPBACK_ONLY,
        sys.executable,
        *f"{launch} {job} --test-groups {people} --out model".split(),
        *map(str, settings),
    ]
    environment = os.environ | QUIET | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done, seconds = timed(
        lambda: subprocess.run(command, cwd=manifest.parent, env=environment, check=True, capture_output=True)
    )
    return seconds, json.loads(done.stdout)["scores"]["accuracy"]


def sweep(manifest: str, workers: int) -> dict[str, Any]:
    import patchloom

    people = patchloom.read_dataset(manifest, "activity", "person", rate=50)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        model = patchloom.Classifier(128, steps=400)
        return {
            "seconds": timed(lambda: patchloom.sweep(model, people, patch=[8, 16, 32, 64], seeds=2, executor=pool))[1]
        }


def report(data: Path, scratch: Path) -> str:
    def estimates(one: float, two: float) -> list[str]:
        """Of a job `LONGER` times as long. What two workers did not save is taken as fixed."""
        divided = min(one, max(0.0, 2 * (one - two)))
        return [f"{one - divided + LONGER * divided / workers:,.0f} s" for workers in (1, 8, 64)]

    write_manifest(data / "hapt", manifest := scratch / "hapt.csv")
    (one, alone), (two, together) = (fit(manifest, count, "--size", "medium", "--steps", STEPS) for count in (1, 2))
    cells = f"{one:.0f} s, accuracy {alone:.3f}", f"{two:.0f} s, accuracy {together:.3f}", f"{one / two:.2f}×"
    rows = [[f"`fit classify --size medium --steps {STEPS}`", *cells, *estimates(one, two)]]
    one, two = (measure(sweep, manifest, count)["seconds"] for count in (1, 2))
    rows.append(
        [
            "`sweep` of 8 fits, on a process pool",
            f"{one:.0f} s",
            f"{two:.0f} s",
            f"{one / two:.2f}×",
            *estimates(one, two),
        ]
    )
    return markdown(["", "one worker", "two", "gain", f"estimate for {LONGER}× the work: 1", "8", "64 workers"], rows)
