"""What pretraining adds on HAPT with 5% of the labels."""

from pathlib import Path

import numpy as np

from benchmarks import classification
from benchmarks.harness import markdown, mean, measure


def report(data: Path, scratch: Path) -> str:
    classification.write_windows(data / "hapt", path := scratch / "hapt.npz")
    runs = [measure(classification.few_labels, path, seed) for seed in range(5)]

    def cell(key: str) -> str:
        return f"{mean(runs, key):.3f} ± {np.std([run[key] for run in runs], ddof=1):.3f}"

    rows = [
        [name, cell(f"fresh{part}"), cell(f"pretrained{part}")]
        for name, part in {"the classifier": "", "its transformer alone": " alone"}.items()
    ]
    table = markdown(["accuracy", "from scratch", "pretrained"], rows)
    return f"{table}\n\nPretraining takes {mean(runs, 'seconds'):.0f} s."
