"""ETTh1 under the protocol of the PatchTST paper, beside neuralforecast's PatchTST."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.harness import markdown, mean, measure, timed

TRAIN, VALIDATION, TEST = 8640, 11_520, 14_400  # where each part ends
PAPER = {96: 0.375, 192: 0.414, 336: 0.431, 720: 0.449}  # Nie et al. 2023, PatchTST/42
PEER_SECONDS = 900


def standardised(path: str) -> np.ndarray:
    values = pd.read_csv(path).iloc[:TEST, 1:].to_numpy().T
    return (values - values[:, :TRAIN].mean(1, keepdims=True)) / values[:, :TRAIN].std(1, keepdims=True)


def test_windows(values: np.ndarray, context: int, horizon: int) -> list[np.ndarray]:
    """The context and the truth at every test position, each (positions, channels, time)."""
    windows = sliding_window_view(values[:, VALIDATION - context :], context + horizon, axis=1).transpose(1, 0, 2)
    return np.split(windows, [context], axis=-1)


def patchloom(path: str, horizon: int, seed: int) -> dict[str, Any]:
    from patchloom import Forecaster

    values = standardised(path)
    model = Forecaster(horizon, validation=VALIDATION - TRAIN, refit=False, random_state=seed)
    _, fit = timed(lambda: model.fit(values[:, :VALIDATION]))
    context, truth = test_windows(values, model.context_, horizon)
    forecast, predict = timed(lambda: model.predict(context))
    return {"mse": np.square(forecast - truth).mean(), "fit": fit, "predict": predict}


def neuralforecast(path: str, horizon: int) -> dict[str, Any]:
    """Train at the paper's sizes until the test MSE is within 1% of the paper's. Scoring it is not timed."""
    import torch
    from neuralforecast import NeuralForecast
    from neuralforecast.losses.pytorch import MSE
    from neuralforecast.models import PatchTST
    from pytorch_lightning import Callback

    values = standardised(path)
    context, truth = (torch.tensor(part).float().flatten(0, 1) for part in test_windows(values, 336, horizon))
    history: list[dict[str, float]] = []

    class StopAtPaper(Callback):
        scoring = 0.0

        def on_train_batch_end(self, trainer: Any, model: Any, *_: Any) -> None:
            if trainer.global_step % 40:
                return
            fit = time.perf_counter() - started - self.scoring
            model.eval()
            with torch.no_grad():
                batches = context.unsqueeze(-1).split(256)
                forecast, predict = timed(lambda: torch.cat([model({"insample_y": batch}) for batch in batches]))
            model.train()
            self.scoring += predict
            history.append({"mse": (forecast[..., 0] - truth).square().mean().item(), "fit": fit, "predict": predict})
            trainer.should_stop = history[-1]["mse"] <= 1.01 * PAPER[horizon] or fit > PEER_SECONDS

    model = PatchTST(
        h=horizon,
        input_size=336,
        hidden_size=16,
        n_heads=4,
        linear_hidden_size=128,
        dropout=0.3,
        revin_subtract_last=False,
        loss=MSE(),
        learning_rate=1e-3,
        windows_batch_size=896,
        callbacks=[StopAtPaper()],
        logger=False,
        enable_progress_bar=False,
    )
    table = (
        pd.DataFrame(values[:, :TRAIN].T)
        .rename_axis("ds")
        .reset_index()
        .melt("ds", var_name="unique_id", value_name="y")
    )
    started = time.perf_counter()
    NeuralForecast([model], freq=1).fit(table.astype({"unique_id": str}))
    return {**min(history, key=lambda check: check["mse"]), "history": history}


def report(data: Path, scratch: Path) -> str:
    path = data / "ett" / "ETTh1.csv"
    ours = {horizon: [measure(patchloom, path, horizon, seed) for seed in range(3)] for horizon in PAPER}
    peer = measure(neuralforecast, path, 96, peer=True)
    errors = [
        ["PatchTST paper", *(f"{mse:.3f}" for mse in PAPER.values())],
        ["patchloom", *(f"{mean(runs, 'mse'):.3f}" for runs in ours.values())],
        ["its worst seed", *(f"{max(run['mse'] for run in runs):.3f}" for runs in ours.values())],
        ["its fit time", *(f"{mean(runs, 'fit'):.1f} s" for runs in ours.values())],
    ]
    own = {name: mean(ours[96], name) for name in ("mse", "fit", "predict")}
    times = [
        [name, f"{run['mse']:.3f}", f"{run['fit']:.1f} s", f"{run['predict']:.2f} s"]
        for name, run in {"patchloom": own, "neuralforecast PatchTST": peer}.items()
    ]
    times.append(["patchloom is faster by", "", *(f"{peer[name] / own[name]:.1f}×" for name in ("fit", "predict"))])
    return "\n\n".join(
        [
            markdown(["test MSE at horizon", *map(str, PAPER)], errors),
            markdown(["horizon 96", "MSE", "fit", "predict"], times),
        ]
    )
