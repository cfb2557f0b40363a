"""ViT-B/16 from files to labels, beside transformers and OpenVINO."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness import command_seconds, markdown, measure, timed

CHECKPOINT = "google/vit-base-patch16-224"
BATCHES = (1, 4, 16)
SCRIPT = f"""
import sys, torch
from PIL import Image
from transformers import ViTForImageClassification, ViTImageProcessorPil
model = ViTForImageClassification.from_pretrained("{CHECKPOINT}", local_files_only=True)
processor = ViTImageProcessorPil.from_pretrained("{CHECKPOINT}", local_files_only=True)
with torch.inference_mode():
    logits = model(**processor(Image.open(sys.argv[1]).convert("RGB"), return_tensors="pt")).logits
print(model.config.id2label[logits.argmax().item()])
"""

# Files to a row for each: the embedding, then the logits.
Run = Callable[[list[Path]], np.ndarray]


def reference(dtype: str = "float32") -> Any:
    import torch
    from transformers import ViTForImageClassification

    class WithEmbedding(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = ViTForImageClassification.from_pretrained(CHECKPOINT, dtype=dtype, local_files_only=True)

        def forward(self, pixels: torch.Tensor) -> torch.Tensor:
            embedding = self.model.vit(pixels).last_hidden_state[:, 0]
            return torch.cat([embedding, self.model.classifier(embedding)], 1).float()

    return WithEmbedding().eval().requires_grad_(False)


def at_best_batch(forward: Callable[[Any], Any], files: list[Path]) -> tuple[Run, int]:
    from transformers import ViTImageProcessorPil

    processor = ViTImageProcessorPil.from_pretrained(CHECKPOINT, local_files_only=True)

    def run(files: list[Path], batch: int) -> np.ndarray:
        batches = (
            [Image.open(file).convert("RGB") for file in files[at : at + batch]] for at in range(0, len(files), batch)
        )
        return np.concatenate([forward(processor(images, return_tensors="pt").pixel_values) for images in batches])

    def seconds(batch: int) -> float:
        run(files[:batch], batch)
        return timed(lambda: run(files[:16], batch))[1]

    best = min(BATCHES, key=seconds)
    return lambda files: run(files, best), best


def side_by_side(folder: str) -> dict[str, Any]:
    """The contenders take turns on blocks of photos, so that a slow spell of the machine falls on all of them."""
    import openvino
    import torch

    import patchloom

    files = sorted(Path(folder).iterdir())
    ours, full, half = patchloom.load(CHECKPOINT), reference(), reference("bfloat16")
    ours.embed(files[:4])
    plain = openvino.compile_model(openvino.convert_model(full, example_input=torch.zeros(2, 3, 224, 224)), "CPU")
    contenders: dict[str, tuple[Run, int]] = {
        "patchloom": (ours.outputs, 1),
        "transformers": at_best_batch(full, files),
        "transformers in bf16": at_best_batch(lambda pixels: half(pixels.bfloat16()), files),
        "OpenVINO": at_best_batch(lambda pixels: plain(pixels.numpy())[0], files),
    }
    runs: dict[str, list[tuple[np.ndarray, float]]] = {name: [] for name in contenders}
    for at in range(0, len(files), 64):
        for name, (run, _) in contenders.items():
            runs[name].append(timed(lambda: run(files[at : at + 64])))  # noqa: B023

    outputs = {name: np.split(np.concatenate([rows for rows, _ in own]), [768], axis=1) for name, own in runs.items()}
    true_embeddings, true_logits = outputs["transformers"]
    lengths = np.linalg.norm(true_embeddings, axis=1)
    return {
        name: {
            "batch": contenders[name][1],
            "speed": len(files) / sum(seconds for _, seconds in runs[name]),
            "agreement": float(np.mean(logits.argmax(1) == true_logits.argmax(1))),
            "cosine": float(
                ((embeddings * true_embeddings).sum(1) / np.linalg.norm(embeddings, axis=1) / lengths).min()
            ),
        }
        for name, (embeddings, logits) in outputs.items()
    }


def report(data: Path, scratch: Path) -> str:
    folder = data / "imagenet_sample" / "images"
    results = measure(side_by_side, folder)
    rows = [
        [
            name,
            run["batch"],
            f"{run['speed']:.1f}",
            f"{results['patchloom']['speed'] / run['speed']:.2f}×",
            f"{run['agreement']:.3f}",
            f"{run['cosine']:.4f}",
        ]
        for name, run in results.items()
    ]
    photo = min(folder.iterdir())
    ours = command_seconds(sys.executable, "-m", "patchloom", "predict", CHECKPOINT, photo)
    theirs = command_seconds(sys.executable, "-c", SCRIPT, photo)
    header = ["", "batch", "photos/s", "patchloom is faster by", "top-1 agreement", "least cosine"]
    return (
        f"{markdown(header, rows)}\n\nThe whole command on one photo takes {ours:.2f} s, and a transformers script "
        f"{theirs:.2f} s ({theirs / ours:.1f}× as long)."
    )
