"""Forecasting and classification in one table, beside the peers and the figure that each row is to reach."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import classification, forecasting, small_sets
from benchmarks.harness import SEEDS, markdown, mean, measure

COLUMNS = ["patchloom", "paper", "neuralforecast", "Chronos", "aeon", "tsai"]


def row(name: str, figures: dict[str, Any], aim: str = "", met: Any = None, shape: str = "{:.3f}") -> list[str]:
    cells = [figures.get(column, "") for column in COLUMNS]
    verdict = "" if met is None else "yes" if met else "**no**"
    return [name, *(cell if isinstance(cell, str) else shape.format(cell) for cell in cells), aim, verdict]


def times(name: str, runs: dict[str, list[dict[str, Any]]], key: str, least: float | None = None) -> list[str]:
    seconds = {who: mean(own, key) for who, own in runs.items()}
    ratios = {who: own / seconds["patchloom"] for who, own in seconds.items() if who != "patchloom"}
    cells = {who: f"{own:.3g} s" + (f" ({ratios[who]:.3g}×)" if who in ratios else "") for who, own in seconds.items()}
    return row(f"{name}: {key}", cells, *((f"{least}× faster", min(ratios.values()) >= least) if least else ()))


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
            aim = () if name == "illness" else ("paper + 1%", mse <= 1.01 * paper)
            shares += [mse / paper] if aim else []
            yield row(f"{name} at {horizon}: MSE", figures, *aim)
    yield row(
        "first three series: MSE over the paper's", {"patchloom": np.mean(shares)}, "below 1", np.mean(shares) < 1
    )
    gain = mean(ours["weather"][96], "mse") / mean(ours["weather"][96], "linear")
    yield row("weather at 96: MSE over the linear path's", {"patchloom": gain}, "0.9", gain <= 0.9)
    timing = {"patchloom": ours["ETTh1"][96], "neuralforecast": [peer]}
    yield from (times("ETTh1 at 96", timing, "fit", 10), times("ETTh1 at 96", timing, "predict"))
    zero_shot = {name: measure(forecasting.chronos, data, name, min(own), peer=True) for name, own in ours.items()}
    for name, own in ours.items():
        figures = {"patchloom": mean(own[min(own)], "sampled"), "Chronos": zero_shot[name]["sampled"]}
        yield row(f"{name} at {min(own)}: MSE of a sample", figures)
    for name, own in ours.items():
        covered = [mean(runs, "coverage") for runs in own.values()]
        figures = {"patchloom": " ".join(f"{each:.2f}" for each in covered), "Chronos": zero_shot[name]["coverage"]}
        met = min(covered) >= 0.74 and max(covered) <= 0.86
        yield row(f"{name}: 80% coverage by horizon", figures, "0.74 to 0.86", met, "{:.2f}")


def labels(data: Path, scratch: Path) -> Iterator[list[str]]:
    def in_turns(module: Any, path: Path) -> dict[str, list[dict[str, Any]]]:
        """So that a slow spell of the machine falls on both."""
        pairs = [(measure(module.patchloom, path, s), measure(module.minirocket, path, s, peer=True)) for s in SEEDS]
        return dict(zip(("patchloom", "aeon"), map(list, zip(*pairs, strict=True)), strict=True))

    classification.write_windows(data / "hapt", path := scratch / "hapt.npz")
    runs = in_turns(classification, path) | {"tsai": [measure(classification.inception_time, path, 0, peer=True)]}
    scores = {who: mean(own, "accuracy") for who, own in runs.items()}
    yield row("HAPT: accuracy", scores, "0.97", scores["patchloom"] >= 0.97)
    yield from (times("HAPT", runs, "fit", 2), times("HAPT", runs, "predict", 4))

    loads, sizes = small_sets.bearings(data / "cwru")
    for name, splits, key, allowance in [
        ("CWRU, another load", loads, "accuracy", 0),
        ("CWRU, an unseen size", sizes, "accuracy", None),
        ("UEA and UCR", small_sets.archives(data / "uea_ucr"), "accuracy", 0.015),
        ("MIT-BIH", small_sets.beats(data / "mitdb"), "f1", 0),
    ]:
        runs = in_turns(small_sets, small_sets.write_splits(splits, scratch / "splits.npy"))
        scores = {who: mean(own, key) for who, own in runs.items()}
        wording = f"aeon − {allowance}" if allowance else "aeon"
        aim = () if allowance is None else (wording, scores["patchloom"] >= scores["aeon"] - allowance)
        yield row(f"{name}: {'macro F1' if key == 'f1' else key}", scores, *aim)
        yield times(name, runs, "fit")


def report(data: Path, scratch: Path) -> str:
    return markdown(["", *COLUMNS, "aim", "met"], [*forecasts(data), *labels(data, scratch)])
