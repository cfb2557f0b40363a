"""Temperature scaling, which makes a classifier's probabilities match how often it is right."""

from typing import NamedTuple

import numpy as np

_TEMPERATURES = np.geomspace(20, 1 / 16, 60)
_PRIORS = (1.0, 0.5, 0.0, -0.5, -1.0)


class Calibration(NamedTuple):
    temperature: float
    loss: float  # the cross-entropy at that temperature, summed over the cases
    prior: float  # the factor on the bias


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(-1, keepdims=True)


def ruled(chances: np.ndarray, normal: int | None, least_normal: float) -> np.ndarray:
    """The probabilities to choose by: where `normal` is not sure enough for the miss rate, it comes last."""
    if normal is None or not least_normal:
        return chances
    chances = chances.copy()
    chances[..., normal] = np.where(chances[..., normal] <= least_normal, -1, chances[..., normal])
    return chances


def calibrate(logits: np.ndarray, classes: np.ndarray, bias: np.ndarray | float = 0.0) -> Calibration:
    """The values at which `logits / temperature + prior * bias` best predicts the classes of held-out cases.

    `bias` is what the classes' frequencies call for. Logits that already lean to the common classes need less of it.
    """
    # The targets are softened, as Platt proposed, so that a few right answers do not lead to certainty.
    smoothing = 1 / (len(logits) + 2)
    targets = np.full(logits.shape, smoothing / (logits.shape[1] - 1))
    targets[np.arange(len(logits)), classes] = 1 - smoothing
    best = Calibration(1.0, np.inf, 1.0)
    for prior in _PRIORS if np.ptp(bias) > 0.5 else _PRIORS[:1]:
        # (classes, temperatures, cases), since sums over a short last axis are slow
        scaled = (logits.T[:, None] / _TEMPERATURES[:, None] + prior * np.reshape(bias, (-1, 1, 1))).astype(np.float32)
        scaled -= scaled.max(0)
        losses = np.log(np.exp(scaled).sum(0)).sum(1) - np.einsum("ktn,nk->t", scaled, targets)
        if (loss := float(losses.min()) + 0.25 * (prior - 1) ** 2) < best.loss:
            best = Calibration(float(_TEMPERATURES[losses.argmin()]), loss, prior)
    return best
