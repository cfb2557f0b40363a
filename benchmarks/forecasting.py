"""The series and the protocol of the PatchTST paper, beside neuralforecast's PatchTST and Chronos-Bolt."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.harness import timed

FILES = {"ETTh1": "ett/ETTh1.csv", "ETTm1": "ett/ETTm1.csv", "weather": "weather/*.csv", "illness": "illness/*.csv"}
# Nie et al. 2023: the MSE at each horizon
PAPER = {
    "ETTh1": {96: 0.375, 192: 0.414, 336: 0.431, 720: 0.449},
    "ETTm1": {96: 0.290, 192: 0.332, 336: 0.366, 720: 0.420},
    "weather": {96: 0.149, 192: 0.194, 336: 0.245, 720: 0.314},
    "illness": {24: 1.522, 36: 1.430, 48: 1.673, 60: 1.529},
}
PEER_SECONDS = 900
SAMPLED = 600  # forecasts of one channel: Chronos is too slow for them all


def standardised(data: str, name: str) -> tuple[np.ndarray, int, int]:
    """The values up to the end of the test part, and where the training and the validation part end."""
    values = pd.read_csv(next(Path(data).glob(FILES[name])), encoding="latin-1").iloc[:, 1:].to_numpy(float).T
    rows, month = values.shape[1], {"ETTh1": 720, "ETTm1": 2880}.get(name)
    train, validation, test = (
        (12 * month, 16 * month, 20 * month) if month else (int(0.7 * rows), rows - int(0.2 * rows), rows)
    )
    seen = values[:, :train]
    return (values[:, :test] - seen.mean(1, keepdims=True)) / seen.std(1, keepdims=True), train, validation


def test_windows(values: np.ndarray, start: int, context: int, horizon: int) -> list[np.ndarray]:
    """The context and the truth at every test position, each (positions, channels, time)."""
    windows = sliding_window_view(values[:, start - context :], context + horizon, axis=1).transpose(1, 0, 2)
    return np.split(windows, [context], axis=-1)


def sample(truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Positions and channels, the same for every contender."""
    return np.linspace(0, len(truth) - 1, SAMPLED).astype(int), np.arange(SAMPLED) % truth.shape[1]


def patchloom(
    data: str, name: str, horizon: int, seed: int, tokenizer: str = "auto", members: str = "auto"
) -> dict[str, Any]:
    from patchloom import Forecaster

    values, train, validation = standardised(data, name)
    model = Forecaster(horizon, validation=validation - train, refit=False, random_state=seed)
    model.set_params(tokenizer=tokenizer, members=members)
    _, fit = timed(lambda: model.fit(values[:, :validation]))
    context, truth = test_windows(values, validation, model.context_, horizon)

    def errors() -> np.ndarray:
        parts = [slice(first, first + 500) for first in range(0, len(truth), 500)]
        return np.concatenate([np.square(model.predict(context[part]) - truth[part]).mean(-1) for part in parts])

    squared, predict = errors(), timed(lambda: model.predict(context[:3000]))[1]  # all of ETTh1's
    low, high = np.moveaxis(model.predict_quantiles(context[::7], [0.1, 0.9]), -1, 0)
    figures = {"mse": squared.mean(), "sampled": squared[sample(truth)].mean(), "fit": fit, "predict": predict}
    figures["coverage"] = np.mean((low <= truth[::7]) & (truth[::7] <= high))
    return figures


def chronos(data: str, name: str, horizon: int) -> dict[str, Any]:
    """With no training, and the longest context that it takes."""
    import torch
    from chronos import BaseChronosPipeline

    values, _, validation = standardised(data, name)
    context, truth = test_windows(values, validation, min(2048, validation), horizon)
    context, truth = torch.tensor(context[sample(truth)]).float(), truth[sample(truth)]
    model = BaseChronosPipeline.from_pretrained("amazon/chronos-bolt-tiny")
    quantiles = [model.predict_quantiles(batch, horizon, [0.1, 0.5, 0.9])[0] for batch in context.split(8)]
    low, median, high = torch.cat(quantiles).double().numpy().transpose(2, 0, 1)
    return {"sampled": np.square(median - truth).mean(), "coverage": np.mean((low <= truth) & (truth <= high))}


def neuralforecast(data: str, horizon: int) -> dict[str, Any]:
    """Train at the paper's sizes until the test MSE is within 1% of the paper's. Scoring it is not timed."""
    import torch
    from neuralforecast import NeuralForecast
    from neuralforecast.losses.pytorch import MSE
    from neuralforecast.models import PatchTST
    from pytorch_lightning import Callback

    values, train, validation = standardised(data, "ETTh1")
    windows = test_windows(values, validation, 336, horizon)
    context, truth = (torch.tensor(part).float().flatten(0, 1) for part in windows)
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
            trainer.should_stop = history[-1]["mse"] <= 1.01 * PAPER["ETTh1"][horizon] or fit > PEER_SECONDS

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
        pd.DataFrame(values[:, :train].T)
        .rename_axis("ds")
        .reset_index()
        .melt("ds", var_name="unique_id", value_name="y")
    )
    started = time.perf_counter()
    NeuralForecast([model], freq=1).fit(table.astype({"unique_id": str}))
    return {**min(history, key=lambda check: check["mse"]), "history": history}
