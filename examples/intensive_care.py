"""Death in hospital from PhysioNet 2012's irregular readings, in bins of time.

python examples/intensive_care.py path/to/physionet2012
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import patchloom


def read_stays(folder: Path) -> tuple[list[patchloom.Recording], np.ndarray]:
    outcomes = pd.read_csv(folder / "Outcomes-a.txt")
    stays = [patchloom.read(folder / "set-a" / f"{stay}.txt", missing=-1) for stay in outcomes["RecordID"]]
    return stays, outcomes["In-hospital_death"].to_numpy()


if __name__ == "__main__":
    X, y = read_stays(Path(sys.argv[1]))
    model = patchloom.Classifier().fit(X[:3200], y[:3200])
    print(model.describe(), patchloom.evaluate(model, X[3200:], y[3200:]), sep="\n")
