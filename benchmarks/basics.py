"""`patch_embed`, and the time to start."""

import sys
from pathlib import Path

import numpy as np

from benchmarks.harness import command_seconds, markdown, measure, timed


def embedding() -> dict[str, float]:
    import torch

    from patchloom import patch_embed, projection_to_kernel

    random = np.random.default_rng(0)
    image, weight, bias = random.random((32, 224, 224, 3)), random.random((768, 768)), random.random(768)

    def cut() -> np.ndarray:
        return image.reshape(32, 14, 16, 14, 16, 3).swapaxes(2, 3).reshape(-1, 768)

    flat, tensors = (
        cut(),
        [torch.tensor(x) for x in (image.transpose(0, 3, 1, 2), projection_to_kernel(weight, 16), bias)],
    )
    ways = {
        "the bare matrix product": lambda: flat @ weight,
        "`patch_embed`": lambda: patch_embed(image, 16, weight, bias),
        "textbook NumPy": lambda: cut() @ weight + bias,
    }
    rounds = [[timed(way)[1] for way in ways.values()] for _ in range(25)]
    convolution = [timed(lambda: torch.conv2d(*tensors, stride=16))[1] for _ in range(9)]  # last: its threads linger
    return dict(zip(ways, np.median(rounds, 0), strict=True)) | {"torch's convolution": np.median(convolution)}


def report(data: Path, scratch: Path) -> str:
    commands = {
        "`import torch`": ["-c", "import torch"],
        "`import patchloom`": ["-c", "import patchloom"],
        "`patchloom --help`": ["-m", "patchloom", "--help"],
    }
    tables = {
        "32 images at B/16, float64": measure(embedding),
        "start-up": {name: command_seconds(sys.executable, *command) for name, command in commands.items()},
    }
    return "\n\n".join(
        markdown(
            [title, "time", "ratio"],
            [[name, f"{own * 1000:.0f} ms", f"{own / next(iter(times.values())):.2f}"] for name, own in times.items()],
        )
        for title, times in tables.items()
    )
