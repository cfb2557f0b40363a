"""How the patch length matters on HAPT, with windows of 10 s."""

from pathlib import Path

import pandas as pd

from benchmarks.classification import TEST_PEOPLE
from benchmarks.harness import markdown
from examples.hapt_manifest import write_manifest


def report(data: Path, scratch: Path) -> str:
    import patchloom

    write_manifest(data / "hapt", manifest := scratch / "hapt.csv")
    people, model = patchloom.read_dataset(manifest, "activity", "person", rate=50), patchloom.Classifier("10s")
    ways = {"patch": [5, 10, 25, 50, 100]}, {"patch": [25], "stride": [12]}
    table = pd.concat(patchloom.sweep(model, people, test_groups=TEST_PEOPLE, **way) for way in ways)
    rows = [
        [
            row.patch,
            row.stride,
            f"{row.duration_s:g} s",
            row.tokens,
            f"{(row.tokens / table['tokens'].max()) ** 2:.3f}",
            f"{row.accuracy:.3f} ± {row.spread:.3f}",
            f"{row.seconds:.0f} s",
        ]
        for row in table.itertuples()
    ]
    return markdown(["patch", "stride", "duration", "tokens", "attention", "accuracy", "fit and score"], rows)
