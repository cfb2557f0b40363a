"""Write a manifest for the HAPT activity recordings (UCI repository, data set 341; not for commercial use).

python examples/hapt_manifest.py path/to/hapt hapt.csv
patchloom fit classify hapt.csv --label activity --group person --rate 50 --window 2.56s --out har
"""

import argparse
import csv
import os
from pathlib import Path


def write_manifest(folder: Path, manifest: Path, transitions: bool = False) -> None:
    names = dict(line.split() for line in (folder / "activity_labels.txt").read_text().splitlines())
    recordings = os.path.relpath((folder / "RawData").resolve(), manifest.resolve().parent)
    with manifest.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["path", "start", "end", "activity", "person"])
        for line in (folder / "RawData" / "labels.txt").read_text().splitlines():
            experiment, person, activity, first, last = map(int, line.split())
            if transitions or activity <= 6:
                # The glob joins the accelerometer's file and the gyroscope's. The source counts samples from 1.
                files = f"{recordings}/*_exp{experiment:02}_user{person:02}.txt"
                rows.writerow([files, first - 1, last, names[str(activity)].lower(), person])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds RawData and activity_labels.txt")
    parser.add_argument("manifest", type=Path, nargs="?", default=Path("hapt.csv"))
    parser.add_argument("--transitions", action="store_true", help="also keep the six changes of posture")
    write_manifest(**vars(parser.parse_args()))
