"""HAPT on unseen people, beside aeon's MiniRocket and tsai's InceptionTime."""

import os
import sys
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import numpy as np
import pandas as pd

from benchmarks.harness import timed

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


def patchloom(path: str, seed: int, tokenizer: str = "auto") -> dict[str, Any]:
    from patchloom import Classifier

    data = dict(np.load(path))
    model = Classifier(random_state=seed, tokenizer=tokenizer)
    return score(data, lambda: model.fit(data["X"], data["y"], data["groups"]), Classifier.predict)


def few_labels(path: str, seed: int) -> dict[str, Any]:
    """A twentieth of the training windows keep their labels. Pretraining sees them all, and no test person."""
    from patchloom import Classifier, Pretrainer

    data = dict(np.load(path))
    few = np.random.default_rng(seed).permutation(len(data["y"]))[: len(data["y"]) // 20]
    start, seconds = timed(lambda: Pretrainer(random_state=seed).fit(data["X"]))

    def accuracy(init: Any, members: str = "auto") -> float:
        model = Classifier(init=init, members=members, random_state=seed)
        model.fit(data["X"][few], data["y"][few], data["groups"][few])
        return model.score(data["X_test"], data["y_test"])

    figures = {"fresh": accuracy(None), "pretrained": accuracy(start), "seconds": seconds}
    return figures | {"fresh alone": accuracy(None, "transformer"), "pretrained alone": accuracy(start, "transformer")}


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
