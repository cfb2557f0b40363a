"""A linear head on frozen embeddings."""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from patchloom.training.calibration import calibrate

_ENOUGH_HELD_OUT = 500


def fit_head(
    embeddings: np.ndarray, classes: np.ndarray, folds: Sequence[tuple[np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The weight and bias for classes 0 to k - 1, and whether the folds sufficed to calibrate them."""
    logits, truth = list[np.ndarray](), list[np.ndarray]()
    for train, test in folds:
        if sum(map(len, truth)) < _ENOUGH_HELD_OUT and len(np.unique(classes[train])) == classes.max() + 1:
            weight, bias = _logistic(embeddings[train], classes[train])
            logits.append(embeddings[test] @ weight.T + bias)
            truth.append(classes[test])
    temperature = calibrate(np.concatenate(logits), np.concatenate(truth)).temperature if logits else 1.0
    weight, bias = _logistic(embeddings, classes)
    return (weight / temperature).astype(np.float32, order="C"), (bias / temperature).astype(np.float32), bool(logits)


def _logistic(embeddings: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Centred and scaled to a mean length of 1, so that one penalty suits any backbone."""
    mean = embeddings.mean(0)
    length = float(np.sqrt(embeddings.var(0).sum())) or 1.0
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = LogisticRegression(C=100, max_iter=300).fit((embeddings - mean) / length, classes)
    weight, bias = model.coef_ / length, model.intercept_ - model.coef_ @ mean / length
    if len(weight) == 1:  # two classes come as one difference
        weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    return weight, bias
