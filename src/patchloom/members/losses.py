"""How well a weighted sum of the members' outputs predicts the validation data."""

from typing import Protocol

import numpy as np

from patchloom.training.calibration import Calibration, calibrate

_MOST_ERRORS = 2**16


class Loss(Protocol):
    metric: str  # the name of `score`
    higher_is_better: bool

    def __call__(self, weights: np.ndarray) -> float:
        """The negative log-likelihood of all the validation data, so that more data has more say."""

    def score(self, weights: np.ndarray) -> float:
        """The figure that the user is shown."""


class LogLoss:
    """For (members, cases, classes) logits, of which about `count` are independent. Each blend is calibrated."""

    metric, higher_is_better = "accuracy", True

    def __init__(self, logits: np.ndarray, classes: np.ndarray, bias: np.ndarray, count: float) -> None:
        self.logits, self.classes, self.bias, self.count = logits, classes, bias, count

    def _calibrated(self, weights: np.ndarray) -> tuple[np.ndarray, Calibration]:
        logits = np.einsum("m,mnk->nk", weights, self.logits)
        return logits, calibrate(logits, self.classes, self.bias)

    def __call__(self, weights: np.ndarray) -> float:
        return self._calibrated(weights)[1].loss * self.count / len(self.classes)

    def score(self, weights: np.ndarray) -> float:
        logits, calibration = self._calibrated(weights)
        return float(
            np.mean((logits / calibration.temperature + calibration.prior * self.bias).argmax(1) == self.classes)
        )


class SquaredError:
    """For (members, values) errors, of which about `count` are independent. They are taken to be Gaussian."""

    metric, higher_is_better = "rmse", False

    def __init__(self, errors: np.ndarray, count: float) -> None:
        # With the mean products of the members' errors, trying a blend needs no further pass over the data.
        self.products = np.einsum("an,bn->ab", errors, errors, dtype=np.float64) / errors.shape[1]
        self.count = count

    def __call__(self, weights: np.ndarray) -> float:
        return self.count * float(np.log(self.score(weights) + 1e-30))

    def score(self, weights: np.ndarray) -> float:
        return float(np.sqrt(max(0, weights @ self.products @ weights)))


class AbsoluteError:
    """The same for errors with long tails, of which a few wild ones should not decide."""

    metric, higher_is_better = "mae", False

    def __init__(self, errors: np.ndarray, count: float) -> None:
        step = errors.shape[1] // _MOST_ERRORS
        chosen = np.random.default_rng(0).integers(errors.shape[1], size=_MOST_ERRORS) if step else slice(None)
        self.errors, self.count = np.ascontiguousarray(errors[:, chosen], np.float32), count

    def __call__(self, weights: np.ndarray) -> float:
        return self.count * float(np.log(self.score(weights) + 1e-30))

    def score(self, weights: np.ndarray) -> float:
        return float(np.abs(np.einsum("m,mn->n", weights.astype(np.float32), self.errors)).mean())
