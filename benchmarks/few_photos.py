"""Steel defects from ten photos a class: the whole command, beside a script with transformers and scikit-learn."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.harness import QUIET, markdown, timed

SHOTS, DRAWS = 10, 5
SCRIPT = """
import json, pathlib, sys, torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from transformers import BitImageProcessorPil, Dinov2Model
model = Dinov2Model.from_pretrained("facebook/dinov2-small", local_files_only=True)
processor = BitImageProcessorPil.from_pretrained("facebook/dinov2-small", local_files_only=True)
@torch.inference_mode()
def embedded(folder):
    files = sorted(pathlib.Path(folder).glob("*/*"))
    batches = ([Image.open(file).convert("RGB") for file in files[at : at + 8]] for at in range(0, len(files), 8))
    vectors = torch.cat([model(**processor(batch, return_tensors="pt")).pooler_output for batch in batches])
    return vectors.numpy(), [file.parent.name for file in files]
accuracy = LogisticRegression(max_iter=1000).fit(*embedded(sys.argv[1])).score(*embedded(sys.argv[2]))
print(json.dumps({"scores": {"accuracy": accuracy}}))
"""


def run(*arguments: object) -> tuple[float, float]:
    command = [sys.executable, *map(str, arguments)]
    output, seconds = timed(lambda: subprocess.run(command, env=os.environ | QUIET, check=True, capture_output=True))
    return json.loads(output.stdout)["scores"]["accuracy"], seconds


def report(data: Path, scratch: Path) -> str:
    runs: dict[str, list[tuple[float, float]]] = {"patchloom fit classify": [], "DINOv2 and logistic regression": []}
    for draw in range(DRAWS):
        train, test, random = scratch / f"train{draw}", scratch / f"test{draw}", np.random.default_rng(draw)
        for folder in sorted(filter(Path.is_dir, (data / "neu_surface_defects").iterdir())):
            for place, file in zip(random.permutation(len(files := sorted(folder.iterdir()))), files, strict=True):
                (target := (train if place < SHOTS else test) / folder.name).mkdir(parents=True, exist_ok=True)
                (target / file.name).symlink_to(file)
        ours = "-m", "patchloom", "fit", "classify", train, "--test", test, "--out", scratch / "model", "--json"
        if not draw:
            run(*ours)  # warms the caches
        for own, command in zip(runs.values(), [ours, ("-c", SCRIPT, train, test)], strict=True):
            own.append(run(*command))
    rows = [
        [name, f"{accuracy.mean():.3f}", f"{accuracy.min():.3f}", f"{seconds.mean():.1f} s"]
        for name, own in runs.items()
        for accuracy, seconds in [np.array(own).T]
    ]
    return markdown(["", "accuracy", "worst draw", "whole command"], rows)
