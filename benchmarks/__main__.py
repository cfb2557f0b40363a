"""Run patchloom beside its peers, and write the tables in docs/benchmarks.md. Use a quiet Linux machine."""

import argparse
import os
import re
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    basics,
    commands,
    deployment,
    detection,
    diagnosis,
    everyday,
    few_photos,
    images,
    inspection,
    plants,
    pretraining,
    reading,
    rigs,
    scorecard,
    service,
    streams,
    sweep,
    tokens,
    workers,
)
from benchmarks.harness import ROOT

SUITES = {
    "scorecard": scorecard,
    "everyday": everyday,
    "diagnosis": diagnosis,
    "tokens": tokens,
    "pretraining": pretraining,
    "detection": detection,
    "plants": plants,
    "streams": streams,
    "deployment": deployment,
    "service": service,
    "sweep": sweep,
    "rigs": rigs,
    "reading": reading,
    "images": images,
    "inspection": inspection,
    "few_photos": few_photos,
    "basics": basics,
    "commands": commands,
    "workers": workers,
}
PAGE = ROOT / "docs" / "benchmarks.md"


def machine() -> str:
    facts = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
    processor = (
        f"{facts.get('model name', 'a processor')} (family {facts.get('cpu family')}, model {facts.get('model')})"
    )
    libraries = [f"{name} {version(name)}" for name in ("torch", "openvino", "transformers")]
    for peers in "peers.txt", "photo-peers.txt":
        libraries += (ROOT / "benchmarks" / peers).read_text().replace("==", " ").splitlines()
    bf16 = "with" if "bf16" in facts.get("flags", "") else "without"
    return f"{len(os.sched_getaffinity(0))} cores of {processor}, {bf16} bf16, no GPU.\n{', '.join(libraries)}."


def write(section: str, text: str) -> None:
    before, rest = PAGE.read_text().split(f"<!-- {section} -->")
    PAGE.write_text(f"{before}<!-- {section} -->\n{text}\n{rest[rest.index('<!-- end -->') :]}")
    print(text, end="\n\n", flush=True)


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--data", type=Path, required=True, help="holds the folders that docs/benchmarks.md lists")
parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
arguments = parser.parse_args()
os.environ["CUDA_VISIBLE_DEVICES"] = ""
write("machine", machine())
for name in arguments.only:
    with tempfile.TemporaryDirectory() as scratch:
        write(name, SUITES[name].report(arguments.data.resolve(), Path(scratch)))
