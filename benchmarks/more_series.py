"""Errors and interval coverage on the other series of the PatchTST paper."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.harness import markdown, measure

# Nie et al. 2023: the MSE at each horizon
PAPER = {
    "ett/ETTh1.csv": {96: 0.375, 720: 0.449},
    "ett/ETTm1.csv": {96: 0.290, 192: 0.332, 336: 0.366, 720: 0.420},
    "weather/*.csv": {96: 0.149, 192: 0.194, 336: 0.245, 720: 0.314},
    "illness/*.csv": {24: 1.522, 36: 1.430, 48: 1.673, 60: 1.529},
}


def patchloom(path: str, horizon: int) -> dict[str, Any]:
    from patchloom import Forecaster

    values = pd.read_csv(path, encoding="latin-1").iloc[:, 1:].to_numpy(float).T
    rows, month = values.shape[1], {"ETTh1": 720, "ETTm1": 2880}.get(Path(path).stem)
    train, validation, test = (
        (12 * month, 16 * month, 20 * month) if month else (int(0.7 * rows), rows - int(0.2 * rows), rows)
    )
    values = (values[:, :test] - values[:, :train].mean(1, keepdims=True)) / values[:, :train].std(1, keepdims=True)
    model = Forecaster(horizon, validation=validation - train, refit=False).fit(values[:, :validation])
    windows = sliding_window_view(values[:, validation - model.context_ :], model.context_ + horizon, axis=1)
    context, truth = np.split(windows.transpose(1, 0, 2), [model.context_], axis=-1)

    def mse() -> float:
        parts = [slice(first, first + 500) for first in range(0, len(truth), 500)]
        return sum(np.square(model.predict(context[part]) - truth[part]).sum() for part in parts) / truth.size

    low, high = np.moveaxis(model.predict_quantiles(context[::8], [0.1, 0.9]), -1, 0)
    figures = {"mse": mse(), "coverage": np.mean((low <= truth[::8]) & (truth[::8] <= high))}
    model.network_.share.zero_()
    return figures | {"linear": mse()}


def report(data: Path, scratch: Path) -> str:
    rows = [
        [path.stem, horizon, f"{paper:.3f}", f"{run['mse']:.3f}", f"{run['linear']:.3f}", f"{run['coverage']:.2f}"]
        for pattern, horizons in PAPER.items()
        for path in data.glob(pattern)
        for horizon, paper in horizons.items()
        for run in [measure(patchloom, path, horizon)]
    ]
    return markdown(["series", "horizon", "paper's MSE", "patchloom's", "its linear path alone", "coverage"], rows)
