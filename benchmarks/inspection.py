"""Defects from good photos alone, beside anomalib's PatchCore and AnomalyDINO as they come."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.harness import ROOT, SEEDS, markdown, mean, measure, timed

PEERS = {"anomalib PatchCore": "Patchcore", "anomalib AnomalyDINO": "AnomalyDINO"}
FEW = 5  # labelled defects of each kind


def number(file: Path) -> int:
    return int(file.stem.split("_")[-1])


def judged(folder: Path, files: list[Path], scores: Any, maps: list[np.ndarray]) -> dict[str, float]:
    """The same measures for every contender, from scores and maps alone. A patch is a sixteenth of a side."""
    from sklearn.metrics import roc_auc_score

    hits = []
    for file, heat in zip(files, maps, strict=True):
        for name in (folder / "ground_truth" / file.parent.name).glob(f"{file.stem}*"):
            mask = np.asarray(Image.open(name).convert("L")) > 127
            peak = (np.array(np.unravel_index(heat.argmax(), heat.shape)) + 0.5) / heat.shape
            if mask.any():
                hits.append(np.abs((np.argwhere(mask) + 0.5) / mask.shape - peak).max(1).min() <= 1 / 16)
    defect, numbers = np.array([file.parent.name != "good" for file in files]), pd.Series(map(number, files))
    later = numbers.groupby([file.parent.name for file in files]).rank(pct=True).to_numpy() > 0.5
    halves = {"auroc": roc_auc_score(defect, scores), "later": roc_auc_score(defect[later], scores[later])}
    return halves | {"peak": np.mean(hits)}


def ours(folder: str, seed: int, options: dict[str, Any], agreement: float | None = None) -> dict[str, Any]:
    import patchloom
    from patchloom.vision.patches.scores import enlarged

    files, detector = (
        sorted(Path(folder).glob("test/*/*")),
        patchloom.ImageAnomalyDetector(random_state=seed, **options),
    )
    good = sorted(Path(folder).glob("train/good/*"))
    model, fit = timed(lambda: detector.fit(good).model_)
    if agreement:
        model = patchloom.optimize(model, good, agreement).model
        model.outputs(good[:70])

    def run() -> tuple[np.ndarray, list[np.ndarray]]:
        found = [(own.score, enlarged(own.grid, own.size)) for own in map(model.finding, model.outcomes(files))]
        return np.array([score for score, _ in found]), [heat for _, heat in found]

    (scores, maps), seconds = timed(run)
    alarms, good = scores > model.threshold_, np.array([file.parent.name == "good" for file in files])
    verdicts = {"false": alarms[good].mean(), "caught": alarms[~good].mean()}
    return {"fit": fit, "speed": len(files) / seconds, **verdicts, **judged(Path(folder), files, scores, maps)}


def anomalib(folder: str, name: str) -> dict[str, Any]:
    """Its threshold needs defects, so it is given no validation data. Writing pictures is switched off."""
    import torch
    from anomalib import models
    from anomalib.data import Folder, PredictDataset
    from anomalib.engine import Engine
    from torch.utils.data import DataLoader

    torch.manual_seed(0)
    model, engine = getattr(models, name)(visualizer=False), Engine(logger=False, enable_progress_bar=False)
    data = Folder("parts", Path(folder, "train/good"), test_split_mode="none", val_split_mode="none", num_workers=0)
    data.setup()
    _, fit = timed(lambda: engine.fit(model, train_dataloaders=data.train_dataloader()))
    photos = PredictDataset(Path(folder, "test"), transform=model.pre_processor.transform.transforms[0])

    @torch.inference_mode()
    def run(batch: int, count: int) -> list[Any]:
        loader = DataLoader(torch.utils.data.Subset(photos, range(count)), batch, collate_fn=photos.collate_fn)
        return [model.eval()(each.image) for each in loader]

    best = min((1, 8), key=lambda batch: timed(lambda: run(batch, 16))[1])
    results, seconds = timed(lambda: run(best, len(photos)))
    scores = torch.cat([each.pred_score.flatten() for each in results]).numpy()
    maps = [heat.squeeze().numpy() for each in results for heat in each.anomaly_map]
    files = list(map(Path, photos.image_filenames))
    return {"fit": fit, "speed": len(files) / seconds, **judged(Path(folder), files, scores, maps)}


def few_defects(folder: str, seed: int, patches: bool) -> dict[str, Any]:
    import patchloom

    random, files = np.random.default_rng(seed), sorted(Path(folder).glob("test/*/*"))
    # Photos of one tile have nearby numbers, so the labelled ones are a run in that order.
    kinds = {file.parent for file in files if file.parent.name != "good"}
    runs = [sorted(kind.iterdir(), key=number) for kind in sorted(kinds)]
    labelled = [file for run in runs for file in np.roll(run, random.integers(len(run)))[:FEW]]
    good, files = sorted(Path(folder).glob("train/good/*")), [file for file in files if file not in labelled]
    names = ["good" if patches else "a"] * len(good) + ["x"] * len(labelled)
    model = patchloom.ImageClassifier(random_state=seed).fit(good + labelled, names)
    defects = [file.parent.name != "good" for file in files]
    maps = [model.explain(file, "x").heatmap if bad else np.zeros(1) for file, bad in zip(files, defects, strict=True)]
    return judged(Path(folder), files, model.predict_proba(files)[:, 1], maps)


def commands(folder: Path, scratch: Path) -> str:
    run = [sys.executable, "-m", "patchloom"]
    fit = [*run, "fit", "detect", folder, "--out", scratch / "m", "--json"]
    done, seconds = timed(lambda: subprocess.run(fit, check=True, capture_output=True))
    one = [*run, "predict", scratch / "m", min(folder.glob("test/*/*"))]
    single = min(timed(lambda: subprocess.run(one, check=True, capture_output=True))[1] for _ in range(3))
    result = json.loads(done.stdout)
    return (
        f"`fit detect` on the whole folder takes {seconds:.1f} s, scoring included. It prints a pixel AUROC of "
        f"{result['scores']['pixel_auroc']:.3f}, and an AUROC of {result['baseline']['auroc']:.3f} for the difference "
        f"from the mean photo. `predict` on one photo takes {single:.2f} s."
    )


def report(data: Path, scratch: Path) -> str:
    folder, small = data / "magnetic_tiles", scratch / "washers"
    measure(ours, folder, 0, {})  # warms the cache
    runs = {name: [measure(anomalib, folder, model, peer="photo-peers")] for name, model in PEERS.items()}
    runs["patchloom"] = [measure(ours, folder, seed, {}) for seed in SEEDS]
    runs["`false_alarms=0.1`"] = [measure(ours, folder, seed, {"false_alarms": 0.1}) for seed in SEEDS]
    runs["after `optimize`"] = [measure(ours, folder, 0, {}, 0.97)]
    rows = [
        [
            name,
            *(f"{mean(own, column):.3f}" for column in ("auroc", "later", "peak")),
            f"{mean(own, 'caught'):.0%} at {mean(own, 'false'):.1%}" if "false" in own[0] else "",
            f"{mean(own, 'fit'):.1f} s",
            f"{mean(own, 'speed'):.1f}",
        ]
        for name, own in runs.items()
    ]
    fit, speed = (
        best(mean(runs[name], column) for name in PEERS) / mean(runs["patchloom"], column)
        for column, best in (("fit", min), ("speed", max))
    )
    header = [
        "magnetic tiles",
        "AUROC",
        "on the other half",
        "peak on the defect",
        "defects caught at false alarms",
        "fit",
        "photos/s",
    ]
    parts = [
        markdown(header, rows),
        f"Beside the faster peer, a fit is {fit:.1f}× and inspection {1 / speed:.1f}× as fast. ",
    ]
    parts[1] += commands(folder, scratch)

    few = {
        name: [measure(few_defects, folder, seed, own) for seed in SEEDS] for name, own in (("with", 1), ("without", 0))
    }
    rows = [
        [f"{name} the patch tokens", *(f"{mean(own, key):.3f}" for key in ("auroc", "peak"))]
        for name, own in few.items()
    ]
    parts.append(
        markdown([f"a classifier with {FEW} labelled defects of each kind", "AUROC", "peak on the defect"], rows)
    )

    shutil.rmtree(small, ignore_errors=True)
    script = f"import parts, pathlib; parts.write(pathlib.Path({str(small)!r}), 30, 20, 5, side=2048, scale=0.12)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT / "examples", check=True)
    rows = []
    for size in 224, "auto":
        measure(ours, small, 0, {"image_size": size})  # compiles
        own = measure(ours, small, 0, {"image_size": size})
        rows.append([size, f"{own['auroc']:.3f}", f"{own['fit']:.1f} s", f"{own['speed']:.1f}"])
    return "\n\n".join([*parts, markdown(["`image_size` on simulated washers", "AUROC", "fit", "photos/s"], rows)])
