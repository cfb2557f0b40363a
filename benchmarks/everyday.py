"""Everyday forecasts beside chronos-forecasting and statsforecast, and the speed of each way to get them."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import everyday_tasks as tasks
from benchmarks.harness import SEEDS, command_seconds, markdown, mean, measure, peer_python, timed

CHRONOS = "amazon/chronos-2"
SCRIPT = """
import sys, pandas as pd
from chronos import BaseChronosPipeline
table = pd.read_csv(sys.argv[1], parse_dates=["time"]).assign(item_id=0)
model = BaseChronosPipeline.from_pretrained("amazon/chronos-2", local_files_only=True)
asked = {"prediction_length": 48, "quantile_levels": [0.1, 0.5, 0.9]}
model.predict_df(table, timestamp_column="time", target="load", **asked).to_csv(sys.stdout)
"""


def _quantiles(model: Any, task: tasks.Task) -> np.ndarray:
    return model.predict_quantiles([history[None] for history in task.histories], tasks.LEVELS)[:, 0]


def fitted(data: str, name: str, seed: int, backbone: str | None) -> dict[str, Any]:
    from patchloom import Forecaster

    task = tasks.load(data, name)
    model = Forecaster(task.horizon, backbone=backbone, random_state=seed)
    quantiles, seconds = timed(lambda: _quantiles(model.fit([each[None] for each in task.training]), task))
    return task.scores(quantiles) | {"seconds": seconds}


def pretrained(data: str, name: str) -> dict[str, Any]:
    import patchloom

    task = tasks.load(data, name)
    model = patchloom.load(CHRONOS, horizon=task.horizon)
    model.predict(task.histories[0][:32])  # loads the graph
    quantiles, seconds = timed(lambda: _quantiles(model, task))
    return task.scores(quantiles) | {"seconds": seconds}


def library(data: str, name: str, checkpoint: str, dtype: str) -> dict[str, Any]:
    import torch
    from chronos import BaseChronosPipeline

    task, model = tasks.load(data, name), BaseChronosPipeline.from_pretrained(checkpoint, dtype=getattr(torch, dtype))
    histories = [torch.tensor(history).float() for history in task.histories]
    model.predict_quantiles([histories[0][:32]], task.horizon, tasks.LEVELS)
    quantiles, seconds = timed(lambda: model.predict_quantiles(histories, task.horizon, tasks.LEVELS)[0])
    return task.scores(torch.stack(list(quantiles)).double().numpy().reshape(*task.truth.shape, -1)) | {
        "seconds": seconds
    }


def statsforecast(data: str, name: str, method: str) -> dict[str, Any]:
    """It is told the season, and fitted anew for each forecast. Past 24 samples, ETS takes a season through MSTL."""
    from statsforecast import models

    task = tasks.load(data, name)
    kind = models.MSTL if method == "AutoETS" and task.season > 24 else getattr(models, method)
    names = [*(f"lo-{width}" for width in (80, 60, 40, 20)), "mean", *(f"hi-{width}" for width in (20, 40, 60, 80))]

    def forecast(history: np.ndarray) -> np.ndarray:
        answer = kind(season_length=task.season).forecast(history, task.horizon, level=[20, 40, 60, 80])
        return np.transpose([np.asarray(answer[name]) for name in names])

    quantiles, seconds = timed(lambda: np.array(list(map(forecast, task.histories))))
    return task.scores(quantiles) | {"seconds": seconds}


def many_series(count: int) -> dict[str, Any]:
    """Simulated sales of 60 months each."""
    from patchloom import Forecaster

    random, months = np.random.default_rng(0), np.arange(60)
    shape = 1 + 0.3 * np.sin(months * np.pi / 6 + 6 * random.random((count, 1))) + random.normal(0, 0.1, (count, 60))
    dates, sold = pd.date_range("2018-01-01", periods=60, freq="MS"), random.lognormal(3, 1, (count, 1)) * shape
    table = pd.DataFrame({"item": np.arange(count).repeat(60), "date": np.tile(dates, count), "sold": sold.ravel()})
    return {"seconds": timed(lambda: Forecaster(12, series="item").fit(table).predict(table))[1]}


def load_table(rows: int, channels: int) -> pd.DataFrame:
    """A simulated hourly load."""
    times, random = pd.date_range("2020-01-01", periods=rows, freq="h"), np.random.default_rng(0)
    load = 100 + 20 * np.sin(times.hour * np.pi / 12) - 15 * (times.day_of_week > 4) + random.normal(0, 3, rows)
    others = {f"feeder{number}": load * number + random.normal(0, 9, rows) for number in range(1, channels)}
    return pd.DataFrame({"time": times, "load": load, **others}).round({"load": 2} | dict.fromkeys(others, 2))


def _accuracy(results: dict[str, dict[str, dict[str, float]]]) -> str:
    def row(title: str, score: str, summary: Any, form: str = ".3f") -> list[str]:
        columns = (np.array([each[name][score] for name in tasks.NAMES]) for each in results.values())
        return [title, *(format(summary(column), form) for column in columns)]

    def geometric(values: np.ndarray) -> float:
        return np.exp(np.log(values).mean())

    rows = [row(name, "relative", lambda values, place=place: values[place]) for place, name in enumerate(tasks.NAMES)]
    rows += [row("**MASE: geometric mean**", "relative", geometric), row("MASE: the worst task", "relative", max)]
    rows.append(row("scaled quantile loss: geometric mean", "loss", geometric))
    rows.append(row("80% coverage: mean distance from 0.80", "coverage", lambda values: np.abs(values - 0.8).mean()))
    rows.append(row("seconds to fit and forecast all nine", "seconds", sum, ".0f"))
    return markdown(["", *results], rows)


def report(data: Path, scratch: Path) -> str:
    def of_seeds(name: str, backbone: str | None) -> dict[str, float]:
        runs = [measure(fitted, data, name, seed, backbone) for seed in SEEDS]
        return {score: mean(runs, score) for score in runs[0]}

    ours, theirs = "patchloom: Chronos-2 alone", "chronos-forecasting: Chronos-2"
    contenders = {
        "patchloom": lambda name: of_seeds(name, None),
        "patchloom with the backbone": lambda name: of_seeds(name, CHRONOS),
        ours: lambda name: measure(pretrained, data, name),
        theirs: lambda name: measure(library, data, name, CHRONOS, "float32", peer=True),
        "chronos-forecasting: Bolt tiny": lambda name: measure(
            library, data, name, "amazon/chronos-bolt-tiny", "float32", peer=True
        ),
        "statsforecast: AutoETS": lambda name: measure(statsforecast, data, name, "AutoETS", peer=True),
        "statsforecast: Theta": lambda name: measure(statsforecast, data, name, "Theta", peer=True),
    }
    results = {title: {name: run(name) for name in tasks.NAMES} for title, run in contenders.items()}

    def beside(seconds: float, *others: float) -> list[str]:
        return [f"{seconds:.3g} s", *(f"{other:.3g} s ({other / seconds:.1f}×)" for other in others), "", ""][:3]

    speeds = []
    for name in tasks.MANY:
        own, full = results[ours][name], results[theirs][name]
        half = measure(library, data, name, CHRONOS, "bfloat16", peer=True)
        title = f"Chronos-2 on {name}, with a MASE {own['mase'] / full['mase'] - 1:+.1%} from the library's"
        speeds.append([title, *beside(own["seconds"], full["seconds"], half["seconds"])])
    command, small, large = [sys.executable, "-m", "patchloom"], scratch / "load.csv", scratch / "large.csv"
    load_table(2000, 1).to_csv(small, index=False), load_table(50_000, 4).to_csv(large, index=False)
    own = command_seconds(*command, "predict", CHRONOS, small, "--horizon", "2d", "--quantiles", "0.1,0.5,0.9")
    speeds.append(
        ["the whole command on 2,000 rows", *beside(own, command_seconds(peer_python(), "-c", SCRIPT, small))]
    )
    fit = command_seconds(*command, "fit", "forecast", large, "--horizon", "1d", "--out", scratch / "model", repeats=3)
    speeds.append(["`fit forecast` on 50,000 rows of 4 channels", *beside(fit)])
    speeds.append(["fit and predict on 20,000 series of 60 months", *beside(measure(many_series, 20_000)["seconds"])])
    header = ["", "patchloom", "chronos-forecasting as it comes", "chronos-forecasting in bf16"]
    return f"{_accuracy(results)}\n\n{markdown(header, speeds)}"
