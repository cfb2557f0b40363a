"""How closely a faster image model follows the original: by its top label, or by cosine where it has no head."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from patchloom.training.calibration import softmax
from patchloom.vision.runner import margins


@dataclass(frozen=True)
class Agreement:
    value: float
    low: float  # the 95% interval
    high: float
    count: int  # photos

    @classmethod
    def of(cls, outputs: np.ndarray, original: np.ndarray, width: int) -> "Agreement":
        """From rows of an embedding of `width` and then any logits."""
        count = len(outputs)
        if outputs.shape[1] == width:
            each = cosines(outputs, original)
            margin = stats.t.ppf(0.975, count - 1) * stats.sem(each)
            return cls(float(each.mean()), float(each.mean() - margin), float(min(1, each.mean() + margin)), count)
        same = int((outputs[:, width:].argmax(1) == original[:, width:].argmax(1)).sum())
        low, high = stats.binomtest(same, count).proportion_ci(method="wilson")
        return cls(same / count, float(low), float(high), count)


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def chances_of_change(logits: np.ndarray, original: np.ndarray) -> np.ndarray:
    """For each photo, the chance that a photo with its margin gets another label than the original gives.

    Counting changed labels is too coarse: a hundred photos hold only a few. But each photo shows by how much a margin
    is overstated, so every margin is set against the errors of all the less certain photos.
    """
    rows, best, margin = np.arange(len(logits)), logits.argmax(1), margins(logits)
    truth = softmax(original)
    of_best, truth[rows, best] = truth[rows, best], 0
    true_margin = of_best - truth.max(1)
    errors = np.abs(margin - true_margin)[(margin <= np.median(margin)) | (true_margin < 0)]
    return (errors > margin[:, None]).mean(1)  # all count as overstating, since the best of many trials is a lucky one
