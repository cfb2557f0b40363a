"""Several rates, irregular readings and events, beside scikit-learn on summary features."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import markdown, measure, timed
from examples.event_camera import read_digits
from examples.intensive_care import read_stays
from examples.wristband import read_people

WINDOW, HOP = 60, 30  # seconds


def summary(values: np.ndarray) -> list[float]:
    values = values[~np.isnan(values)]
    if not len(values):
        return [0, *[np.nan] * 7]
    roughness = np.abs(np.diff(values)).mean() if len(values) > 1 else np.nan
    return [
        len(values),
        values.mean(),
        values.std(),
        values.min(),
        values.max(),
        values[-1],
        values[-1] - values[0],
        roughness,
    ]


def trees(X: np.ndarray, y: np.ndarray, X_test: np.ndarray) -> np.ndarray:
    from sklearn.ensemble import HistGradientBoostingClassifier

    known = ~np.isnan(X).all(0)
    model = HistGradientBoostingClassifier(
        learning_rate=0.03, max_iter=250, max_depth=4, max_features=0.3, random_state=0
    )
    return model.fit(X[:, known], y).predict_proba(X_test[:, known])[:, 1]


def wristband(folder: str) -> dict[str, Any]:
    from sklearn.metrics import roc_auc_score

    import patchloom

    logging.disable()
    data, rows, features = read_people(Path(folder)), [], []
    for recording, start, end, label, person in data.segments.itertuples(index=False):
        own = data.recordings[recording]
        for first in np.arange(start / own.rate, end / own.rate - WINDOW + 1e-6, HOP):
            spans = [(stream, max(0, stream.row(first)), max(0, stream.row(first + WINDOW))) for stream in own.tracks]
            features.append(
                [x for stream, low, high in spans for values in stream.values for x in summary(values[low:high])]
            )
            rows.append((label == "stress", person))
    X, (y, people) = np.array(features), map(np.array, zip(*rows, strict=True))
    runs: dict[str, list[tuple[float, float]]] = {"trees": [], "native": [], "resample": []}
    for held in np.array_split(np.unique(people), 5):
        test, new = np.isin(people, held), data.segments["group"].isin(held)
        chances, seconds = timed(lambda: trees(X[~test], y[~test], X[test]))  # noqa: B023
        runs["trees"].append((roc_auc_score(y[test], chances), seconds))
        train, unseen = data.with_segments(data.segments[~new]), data.with_segments(data.segments[new])
        for align, seed in ((align, seed) for seed in range(2) for align in ("native", "resample")):
            model = patchloom.Classifier(f"{WINDOW}s", align=align, random_state=seed)
            result, seconds = timed(lambda: patchloom.evaluate(model.fit(train), unseen))  # noqa: B023
            runs[align].append((result["auroc"], seconds))
    return {name: np.mean(own, 0).tolist() for name, own in runs.items()}


def intensive_care(folder: str) -> dict[str, Any]:
    from sklearn.metrics import roc_auc_score
    from sklearn.model_selection import StratifiedKFold

    import patchloom

    logging.disable()
    stays, y = read_stays(Path(folder))
    names = sorted({name for stay in stays for name in stay.channels})
    X = np.array(
        [
            [x for name in names for x in summary(stay[name] if name in own else np.empty(0))]
            for stay in stays
            for own in [set(stay.channels)]
        ]
    )
    runs: dict[str, list[tuple[float, float]]] = {"trees": [], "bins": [], "events": []}
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(X, y):
        seen, new = ([stays[row] for row in rows] for rows in (train, test))
        contenders = {
            "trees": lambda: trees(X[train], y[train], X[test]),  # noqa: B023
            "bins": lambda: patchloom.Classifier().fit(seen, y[train]).predict_proba(new)[:, 1],  # noqa: B023
            "events": lambda: patchloom.Classifier(tokenizer="events").fit(seen, y[train]).predict_proba(new)[:, 1],  # noqa: B023
        }
        for name, contender in contenders.items():
            chances, seconds = timed(contender)
            runs[name].append((roc_auc_score(y[test], chances), seconds))
    return {name: np.mean(own, 0).tolist() for name, own in runs.items()}


def event_camera(folder: str) -> dict[str, Any]:
    from sklearn.linear_model import LogisticRegression

    import patchloom

    logging.disable()
    (X, y), (X_test, y_test) = (read_digits(Path(folder, name)) for name in ("train500.txt", "test100.txt"))

    def frames(recordings: list[Any]) -> np.ndarray:
        grid = {"bins": (3, 34, 34, 2), "range": [(0, 0.34), (0, 34), (0, 34), (0, 2)]}
        return np.sqrt([np.histogramdd([each.main.times, *each.main.values], **grid)[0].ravel() for each in recordings])

    runs = {"linear": [timed(lambda: LogisticRegression(max_iter=500).fit(frames(X), y).score(frames(X_test), y_test))]}
    for tokenizer in "bins", "events":
        models = (patchloom.Classifier(tokenizer=tokenizer, random_state=seed) for seed in range(3))
        runs[tokenizer] = [timed(lambda model=model: model.fit(X, y).score(X_test, y_test)) for model in models]
    return {name: np.mean(own, 0).tolist() for name, own in runs.items()}


def report(data: Path, scratch: Path) -> str:
    titles = {
        "trees": "boosted trees on summary features",
        "linear": "logistic regression on 3 frames",
        "native": "patchloom, native rates (default)",
        "resample": "patchloom, resampled to 64 Hz",
        "bins": "patchloom, bins (default)",
        "events": "patchloom, a token for each event",
    }
    jobs = [
        (wristband, "stress_predict", "AUROC"),
        (intensive_care, "physionet2012", "AUROC"),
        (event_camera, "nmnist", "accuracy"),
    ]
    rows = [
        [f"`{name}`, {score}", titles[contender], f"{figure:.3f}", f"{seconds:.1f} s"]
        for job, name, score in jobs
        for contender, (figure, seconds) in measure(job, data / name).items()
    ]
    return markdown(["data", "", "score", "fit and predict"], rows)
