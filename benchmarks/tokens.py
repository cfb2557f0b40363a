"""Value and adaptive tokens beside fixed patches, at equal token counts."""

from pathlib import Path

import numpy as np

from benchmarks import classification, forecasting
from benchmarks.harness import SEEDS, markdown, mean, measure

TOKENIZERS = ["linear", "conv", "values", "adaptive", "learned"]


def report(data: Path, scratch: Path) -> str:
    classification.write_windows(data / "hapt", path := scratch / "hapt.npz")
    rows = []
    for name in TOKENIZERS:
        labels = [measure(classification.patchloom, path, seed, name) for seed in SEEDS]
        series = [measure(forecasting.patchloom, data, "ETTh1", 96, seed, name, "transformer") for seed in SEEDS]
        rows.append([f"`{name}`"])
        for runs, key in (labels, "accuracy"), (series, "mse"):
            spread = np.std([run[key] for run in runs], ddof=1)
            rows[-1] += [f"{mean(runs, key):.3f} ± {spread:.3f}", f"{mean(runs, 'fit'):.1f} s"]
    return markdown(["tokenizer", "HAPT accuracy", "fit", "ETTh1 MSE", "fit"], rows)
