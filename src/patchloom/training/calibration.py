"""Temperature scaling, which makes a classifier's probabilities match how often it is right."""

from typing import NamedTuple

import numpy as np

_TEMPERATURES = np.geomspace(20, 1 / 8, 100)


class Calibration(NamedTuple):
    temperature: float
    loss: float  # the cross-entropy at that temperature, summed over the cases


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(-1, keepdims=True)


def calibrate(logits: np.ndarray, classes: np.ndarray, bias: np.ndarray | float = 0.0) -> Calibration:
    """The temperature at which `logits / temperature + bias` best predicts the classes of held-out cases."""
    # The targets are softened, as Platt proposed, so that a few right answers do not lead to certainty.
    smoothing = 1 / (len(logits) + 2)
    targets = np.full(logits.shape, smoothing / (logits.shape[1] - 1))
    targets[np.arange(len(logits)), classes] = 1 - smoothing
    losses = [-(targets * np.log(softmax(logits / each + bias) + 1e-300)).sum() for each in _TEMPERATURES]
    return Calibration(float(_TEMPERATURES[np.argmin(losses)]), float(min(losses)))
