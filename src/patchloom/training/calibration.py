"""Making a classifier's probabilities mean what they say."""

import numpy as np


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(-1, keepdims=True)


def fit_sharpness(logits: np.ndarray, bias: np.ndarray, classes: np.ndarray) -> float:
    """The factor on held-out logits that, with `bias` added, best predicts their classes.

    Targets are softened as Platt proposed, so a few cases that are all right do not buy certainty.
    """
    count, kinds = logits.shape
    doubt = 1 / (count + 2)
    targets = np.full(logits.shape, doubt / (kinds - 1))
    targets[np.arange(count), classes] = 1 - doubt
    factors = np.geomspace(0.05, 8, 100)
    losses = [-(targets * np.log(softmax(factor * logits + bias) + 1e-300)).sum() for factor in factors]
    return float(factors[np.argmin(losses)])
