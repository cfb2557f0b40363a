"""HAPT on unseen people, beside aeon's MiniRocket and tsai's InceptionTime."""

import os
import sys
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import numpy as np
import pandas as pd

from benchmarks.harness import markdown, mean, measure, timed

TEST_PEOPLE = [2, 4, 9, 10, 12, 13, 18, 20, 24]
WINDOW, HOP = 128, 64


def write_windows(folder: Path, path: Path) -> None:
    """Every contender gets these same arrays, cut with no help from patchloom."""
    signals, rows = {}, []
    for experiment, person, activity, first, last in np.loadtxt(folder / "RawData" / "labels.txt", dtype=int):
        if experiment not in signals:
            files = sorted(folder.glob(f"RawData/*_exp{experiment:02}_user{person:02}.txt"))
            signals[experiment] = np.hstack([pd.read_csv(file, sep=" ", header=None) for file in files]).T
        starts = range(first - 1, last - WINDOW + 1, HOP) if activity <= 6 else []
        rows += [(signals[experiment][:, start : start + WINDOW], activity, person) for start in starts]
    X, y, people = map(np.array, zip(*rows, strict=True))
    test = np.isin(people, TEST_PEOPLE)
    np.savez(path, X=X[~test], y=y[~test], groups=people[~test], X_test=X[test], y_test=y[test])


def score(data: dict[str, np.ndarray], fit: Any, predict: Any) -> dict[str, Any]:
    model, fit_seconds = timed(fit)
    runs = [timed(lambda: predict(model, data["X_test"])) for _ in range(3)]
    accuracy = np.mean(np.asarray(runs[0][0]).astype(int) == data["y_test"])
    return {"accuracy": accuracy, "fit": fit_seconds, "predict": sorted(seconds for _, seconds in runs)[1]}


def patchloom(path: str, seed: int) -> dict[str, Any]:
    from patchloom import Classifier

    data = dict(np.load(path))
    model = Classifier(random_state=seed)
    return score(data, lambda: model.fit(data["X"], data["y"], data["groups"]), Classifier.predict)


def minirocket(path: str, seed: int) -> dict[str, Any]:
    from aeon.classification.convolution_based import MiniRocketClassifier

    data = dict(np.load(path))
    model = MiniRocketClassifier(n_jobs=len(os.sched_getaffinity(0)), random_state=seed)
    model.clone().fit(data["X"][::100], data["y"][::100]).predict(data["X"][:10])  # numba compiles here, untimed
    return score(data, lambda: model.fit(data["X"], data["y"]), MiniRocketClassifier.predict)


def inception_time(path: str, seed: int) -> dict[str, Any]:
    # tsai imports torchvision for its image transforms, which are not used here.
    sys.modules.update(
        dict.fromkeys(["torchvision", "torchvision.models", "torchvision.transforms.functional"], MagicMock())
    )
    from tsai.basics import TSClassification, TSClassifier, TSStandardize

    data = dict(np.load(path))

    def fit() -> Any:
        X, y = data["X"].astype(np.float32), data["y"].astype(str)
        options = {"tfms": [None, TSClassification()], "batch_tfms": TSStandardize(by_var=True), "seed": seed}
        learner = TSClassifier(X, y, arch="InceptionTimePlus", bs=64, **options)
        learner.fit_one_cycle(3, 1e-3)
        return learner

    return score(
        data, fit, lambda learner, X: learner.dls.vocab[learner.get_X_preds(X.astype(np.float32))[0].argmax(1).tolist()]
    )


def report(data: Path, scratch: Path) -> str:
    path = scratch / "hapt.npz"
    write_windows(data / "hapt", path)
    runs: dict[str, list[dict[str, Any]]] = {"patchloom": [], "aeon MiniRocket": []}
    for seed in range(3):  # in turns, so that a slow spell of the machine falls on both
        runs["patchloom"].append(measure(patchloom, path, seed))
        runs["aeon MiniRocket"].append(measure(minirocket, path, seed, peer=True))
    runs["tsai InceptionTime, 3 epochs"] = [measure(inception_time, path, 0, peer=True)]

    def seconds(own: list[dict[str, Any]], name: str) -> str:
        ratio = mean(own, name) / mean(runs["patchloom"], name)
        return f"{mean(own, name):.3g} s" + ("" if own is runs["patchloom"] else f" ({ratio:.1f}× as long)")

    rows = [
        [
            name,
            f"{mean(own, 'accuracy'):.3f}",
            ", ".join(f"{run['accuracy']:.3f}" for run in own),
            seconds(own, "fit"),
            seconds(own, "predict"),
        ]
        for name, own in runs.items()
    ]
    return markdown(["", "accuracy", "each seed", "fit", "predict"], rows)
