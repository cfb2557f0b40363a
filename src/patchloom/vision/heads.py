"""A linear head on what a backbone makes of each photo."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from patchloom.training.calibration import Calibration, calibrate, softmax

_ENOUGH_HELD_OUT = 500  # photos, to calibrate a head


class Head(NamedTuple):
    weights: list[np.ndarray]  # for each block of features
    bias: np.ndarray
    held_out: np.ndarray  # the rows that calibrated it
    chances: np.ndarray  # their probabilities, each from a head that had not seen it


def fit_head(
    blocks: Sequence[np.ndarray],
    choices: Sequence[Sequence[float]],
    classes: np.ndarray,
    folds: Sequence[tuple[np.ndarray, np.ndarray]],
    every_fold: bool,
) -> Head:
    """For classes 0 to k - 1. Each of `choices` gives each block of features a gain, and the folds choose among them.

    A block is scaled to a mean length of its gain, so that one penalty suits any backbone.
    """
    sizes, mean = [block.shape[1] for block in blocks], np.hstack([block.mean(0) for block in blocks])
    lengths = [float(np.sqrt(block.var(0).sum())) or 1.0 for block in blocks]
    centred, usable, count = np.hstack(blocks) - mean, [], 0
    for train, test in folds:
        if (every_fold or count < _ENOUGH_HELD_OUT) and len(np.unique(classes[train])) == classes.max() + 1:
            usable.append((train, test))
            count += len(test)
    rows = np.concatenate([np.empty(0, int), *(test for _, test in usable)])
    # A few defects would be lost among the good photos, so the classes are weighed evenly and their shares put back.
    balanced = len(blocks) > 1
    shares = np.log(np.bincount(classes)) * balanced

    def tried(gains: Sequence[float]) -> tuple[Calibration, np.ndarray, np.ndarray]:
        scale = np.repeat(np.divide(gains, lengths), sizes).astype(np.float32)
        if not usable:
            return Calibration(1.0, 0.0, 1.0), scale, np.empty((0, len(shares)))
        features = centred * scale
        if len(features) < features.shape[1]:  # the same head, from far fewer columns
            features = np.transpose(np.linalg.qr(features.T, "r"))
        heads = ((_logistic(features[train], classes[train], balanced), test) for train, test in usable)
        logits = np.vstack([features[test] @ weight.T + bias for (weight, bias), test in heads])
        return calibrate(logits, classes[rows], shares), scale, logits

    with threadpool_limits(1):  # threads only slow such small products
        (temperature, _, prior), scale, logits = min(map(tried, choices), key=lambda result: result[0].loss)
        weight, bias = _logistic(centred * scale, classes, balanced)
    weight = weight * scale / temperature
    parts = [part.astype(np.float32, order="C") for part in np.split(weight, np.cumsum(sizes)[:-1], 1)]
    bias = (bias / temperature - weight @ mean + prior * shares).astype(np.float32)
    return Head(parts, bias, rows, softmax(logits / temperature + prior * shares))


def _logistic(features: np.ndarray, classes: np.ndarray, balanced: bool) -> tuple[np.ndarray, np.ndarray]:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = LogisticRegression(C=100, max_iter=300, class_weight="balanced" if balanced else None)
        model.fit(features, classes)
    weight, bias = model.coef_, model.intercept_
    if len(weight) == 1:  # for two classes scikit-learn gives one logit, which is split in two
        weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    return weight, bias
