"""Making a classifier's probabilities mean what they say."""

import numpy as np

_DOUBT = 30.0  # nats


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(-1, keepdims=True)


def fit_sharpness(logits: np.ndarray, bias: np.ndarray, classes: np.ndarray) -> float:
    """The factor on held-out logits that, with `bias` added, best predicts their classes."""
    return _sharpest(logits, bias, classes)[1]


def fit_blend(
    first: np.ndarray, second: np.ndarray, usual: float, bias: np.ndarray, classes: np.ndarray
) -> tuple[float, float]:
    """The share of the `second` logits in a blend, and its sharpness. It takes some evidence to leave `usual`."""
    fits = {
        share: _sharpest((1 - share) * first + share * second, bias, classes) for share in np.linspace(0, 1, 9).tolist()
    }
    best = min(fits, key=lambda share: fits[share][0] + _DOUBT * (share - usual) ** 2)
    return best, fits[best][1]


def _sharpest(logits: np.ndarray, bias: np.ndarray, classes: np.ndarray) -> tuple[float, float]:
    """The least loss and its factor. Targets are softened, as Platt proposed: a few right cases buy no certainty."""
    count, kinds = logits.shape
    doubt = 1 / (count + 2)
    targets = np.full(logits.shape, doubt / (kinds - 1))
    targets[np.arange(count), classes] = 1 - doubt
    factors = np.geomspace(0.05, 8, 100)
    losses = [-(targets * np.log(softmax(factor * logits + bias) + 1e-300)).sum() for factor in factors]
    return float(min(losses)), float(factors[np.argmin(losses)])
