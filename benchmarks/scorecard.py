"""Forecasting and classification in one table, beside the peers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import classification, forecasting, small_sets
from benchmarks.harness import SEEDS, markdown, mean, measure

COLUMNS = ["patchloom", "paper", "neuralforecast", "Chronos", "aeon", "tsai"]


def row(name: str, figures: dict[str, Any], shape: str = "{:.3f}") -> list[str]:
    cells = [figures.get(column, "") for column in COLUMNS]
    return [name, *(cell if isinstance(cell, str) else shape.format(cell) for cell in cells)]


def times(name: str, runs: dict[str, list[dict[str, Any]]], key: str) -> list[str]:
    seconds = {who: mean(own, key) for who, own in runs.items()}
    ratios = {who: own / seconds["patchloom"] for who, own in seconds.items() if who != "patchloom"}
    cells = {who: f"{own:.3g} s" + (f" ({ratios[who]:.3g}×)" if who in ratios else "") for who, own in seconds.items()}
    return row(f"{name}: {key}", cells)


def forecasts(data: Path) -> Iterator[list[str]]:
    ours = {
        name: {
            horizon: [measure(forecasting.patchloom, data, name, horizon, seed) for seed in SEEDS] for horizon in own
        }
        for name, own in forecasting.PAPER.items()
    }
    peer, shares = measure(forecasting.neuralforecast, data, 96, peer=True), []
    for name, horizons in forecasting.PAPER.items():
        for horizon, paper in horizons.items():
            mse = mean(ours[name][horizon], "mse")
            figures = {"patchloom": mse, "paper": paper}
            figures |= {"neuralforecast": peer["mse"]} if (name, horizon) == ("ETTh1", 96) else {}
            shares += [] if name == "illness" else [mse / paper]
            yield row(f"{name} at {horizon}: MSE", figures)
    yield row("first three series: MSE over the paper's", {"patchloom": np.mean(shares)})
    ridge = [measure(forecasting.patchloom, data, "weather", 96, seed, "auto", "ridge") for seed in SEEDS]
    gain = mean(ours["weather"][96], "mse") / mean(ridge, "mse")
    yield row("weather at 96: MSE over the ridge's alone", {"patchloom": gain})
    timing = {"patchloom": ours["ETTh1"][96], "neuralforecast": [peer]}
    yield from (times("ETTh1 at 96", timing, "fit"), times("ETTh1 at 96", timing, "predict"))
    zero_shot = {name: measure(forecasting.chronos, data, name, min(own), peer=True) for name, own in ours.items()}
    for name, own in ours.items():
        figures = {"patchloom": mean(own[min(own)], "sampled"), "Chronos": zero_shot[name]["sampled"]}
        yield row(f"{name} at {min(own)}: MSE of a sample", figures)
    for name, own in ours.items():
        covered = [mean(runs, "coverage") for runs in own.values()]
        figures = {"patchloom": " ".join(f"{each:.2f}" for each in covered), "Chronos": zero_shot[name]["coverage"]}
        yield row(f"{name}: 80% coverage by horizon", figures, "{:.2f}")


def labels(data: Path, scratch: Path) -> Iterator[list[str]]:
    def in_turns(module: Any, path: Path) -> dict[str, list[dict[str, Any]]]:
        """So that a slow spell of the machine falls on both."""
        pairs = [(measure(module.patchloom, path, s), measure(module.minirocket, path, s, peer=True)) for s in SEEDS]
        return dict(zip(("patchloom", "aeon"), map(list, zip(*pairs, strict=True)), strict=True))

    classification.write_windows(data / "hapt", path := scratch / "hapt.npz")
    runs = in_turns(classification, path) | {"tsai": [measure(classification.inception_time, path, 0, peer=True)]}
    scores = {who: mean(own, "accuracy") for who, own in runs.items()}
    yield row("HAPT: accuracy", scores)
    yield from (times("HAPT", runs, "fit"), times("HAPT", runs, "predict"))

    loads, sizes = small_sets.bearings(data / "cwru")
    for name, splits, key in [
        ("CWRU, another load", loads, "accuracy"),
        ("CWRU, an unseen size", sizes, "accuracy"),
        ("UEA and UCR", small_sets.archives(data / "uea_ucr"), "accuracy"),
        ("MIT-BIH", small_sets.beats(data / "mitdb"), "f1"),
    ]:
        runs = in_turns(small_sets, small_sets.write_splits(splits, scratch / "splits.npy"))
        scores = {who: mean(own, key) for who, own in runs.items()}
        yield row(f"{name}: {'macro F1' if key == 'f1' else key}", scores)
        yield times(name, runs, "fit")


def report(data: Path, scratch: Path) -> str:
    return markdown(["", *COLUMNS], [*forecasts(data), *labels(data, scratch)])
