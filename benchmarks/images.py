"""ViT-B/16 from files to labels, beside transformers and OpenVINO."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness import ROOT, command_seconds, markdown, measure, timed

CHECKPOINT = "google/vit-base-patch16-224"
OTHERS = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k", "facebook/dinov2-small"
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


def at_best_batch(forward: Callable[[Any], Any], files: list[Path]) -> Run:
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
    return lambda files: run(files, best)


def halves(folder: str | Path) -> tuple[list[Path], list[Path]]:
    """The photos to calibrate on, and those to measure on."""
    files = sorted(Path(folder).iterdir())
    return files[::2], files[1::2]


def optimized(name: str, folder: str, agreement: float, out: str) -> dict[str, Any]:
    import patchloom

    result, seconds = timed(lambda: patchloom.optimize(name, halves(folder)[0], agreement))
    result.model.save(out)
    return {"seconds": seconds, "said": str(result)}


def in_turns(contenders: dict[str, Run], files: list[Path], truth: str, width: int) -> dict[str, Any]:
    """The contenders take turns on blocks of photos, so that a slow spell of the machine falls on all of them."""
    runs: dict[str, list[tuple[np.ndarray, float]]] = {name: [] for name in contenders}
    for block in np.array_split(np.array(files, object), 3):
        for name, run in contenders.items():
            runs[name].append(timed(lambda: run(list(block))))  # noqa: B023

    outputs = {name: np.split(np.concatenate([rows for rows, _ in own]), [width], axis=1) for name, own in runs.items()}
    true_embeddings, true_logits = outputs[truth]
    results = {}
    for name, (embeddings, logits) in outputs.items():
        cosines = (embeddings * true_embeddings).sum(1) / np.linalg.norm([embeddings, true_embeddings], axis=2).prod(0)
        results[name] = {
            "speed": len(files) / sum(seconds for _, seconds in runs[name]),
            "agreement": float(np.mean(logits.argmax(1) == true_logits.argmax(1) if logits.size else cosines)),
            "cosine": float(cosines.min()),
        }
    return results


def ours(models: dict[str, str], warm_up: list[Path], precision: str = "auto") -> dict[str, Run]:
    import patchloom

    runs = {title: patchloom.load(name, precision=precision).outputs for title, name in models.items()}
    for run in runs.values():
        run(warm_up[:64])
    return runs


def side_by_side(folder: str, models: dict[str, str]) -> dict[str, Any]:
    os.environ["NNCF_CI"] = "1"  # it then reports nothing
    import nncf
    import openvino
    import torch
    from transformers import ViTImageProcessorPil

    (seen, files), full, half = halves(folder), reference(), reference("bfloat16")
    graph = openvino.convert_model(full, example_input=torch.zeros(2, 3, 224, 224))
    processor = ViTImageProcessorPil.from_pretrained(CHECKPOINT, local_files_only=True)
    photos = nncf.Dataset(
        seen, lambda file: processor(Image.open(file).convert("RGB"), return_tensors="np").pixel_values
    )
    rounded = nncf.quantize(graph, photos, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(seen))
    plain, int8 = (openvino.compile_model(each, "CPU") for each in (graph, rounded))
    peers = {
        "transformers": at_best_batch(full, seen),
        "transformers in bf16": at_best_batch(lambda pixels: half(pixels.bfloat16()), seen),
        "OpenVINO": at_best_batch(lambda pixels: plain(pixels.numpy())[0], seen),
        "OpenVINO int8 (NNCF)": at_best_batch(lambda pixels: int8(pixels.numpy())[0], seen),
    }
    return in_turns(peers | ours(models, seen), files, "transformers", 768)


def own_paths(folder: str, models: dict[str, str]) -> dict[str, Any]:
    seen, files = halves(folder)
    return in_turns(ours({"float32": models["patchloom"]}, seen, "float32") | ours(models, seen), files, "float32", 384)


def plot(results: dict[str, Any]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(
        *zip(
            *(
                (run["speed"], run["agreement"])
                for name, run in results.items()
                if name.startswith(("patchloom", "optimize"))
            ),
            strict=True,
        ),
        "o-",
        label="patchloom: default, then optimize",
    )
    for (name, run), marker in zip(results.items(), "sD^v", strict=False):
        axes.plot(run["speed"], run["agreement"], marker, label=name)
    axes.set(xlabel="photos a second, from files to labels", ylabel="top-1 agreement with float32", xlim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(ROOT / "docs" / "pictures" / "speed-agreement.png", dpi=100)


def report(data: Path, scratch: Path) -> str:
    folder, searches = data / "imagenet_sample" / "images", []

    def models(name: str, agreements: list[float]) -> dict[str, str]:
        outs = {agreement: str(scratch / f"{name.split('/')[0]}-{agreement}") for agreement in agreements}
        searches.extend(measure(optimized, name, folder, *each)["seconds"] for each in outs.items())
        return {"patchloom": name} | {f"optimize {agreement}": out for agreement, out in outs.items()}

    results = measure(side_by_side, folder, models(CHECKPOINT, [0.99, 0.97, 0.9]))
    plot(results)
    peers = "transformers", "OpenVINO", "OpenVINO int8 (NNCF)"
    rows = [
        [
            name,
            f"{run['speed']:.1f}",
            *(f"{run['speed'] / results[peer]['speed']:.2f}×" for peer in peers),
            f"{run['agreement']:.3f}",
            f"{run['cosine']:.4f}",
        ]
        for name, run in results.items()
    ]
    others = [
        [f"`{name}`", *(f"{run['speed']:.0f} at {run['agreement']:.3f}" for run in list(own.values())[1:])]
        for name in OTHERS
        for own in [measure(own_paths, folder, models(name, [0.97]))]
    ]
    photo = min(folder.iterdir())
    own = command_seconds(sys.executable, "-m", "patchloom", "predict", CHECKPOINT, photo)
    theirs = command_seconds(sys.executable, "-c", SCRIPT, photo)
    header = ["ViT-B/16", "photos/s", "× transformers", "× OpenVINO", "× its int8", "top-1 agreement", "least cosine"]
    return "\n\n".join(
        [
            markdown(header, rows),
            markdown(["photos/s at agreement", "default", "optimize 0.97"], others),
            f"A search takes {min(searches):.0f} to {max(searches):.0f} s. The whole command on one photo takes "
            f"{own:.2f} s, and a transformers script {theirs:.2f} s ({theirs / own:.1f}× as long).",
        ]
    )
