"""From the scores of held-out good photos to a threshold."""

import re

import numpy as np

from patchloom.errors import InputError
from patchloom.feedback import note

DEFAULT_SHARE = 0.01
_OUTLYING = 5  # robust standard deviations of the log scores
_USUAL_STD = 0.2  # of the log scores; it counts as much as a few photos


def share_of(false_alarms: str | float) -> float:
    """From "auto", 0.01 or "1%"."""
    if (text := str(false_alarms).strip().lower()) == "auto":
        return DEFAULT_SHARE
    match = re.fullmatch(r"(\d*\.?\d+(?:e-?\d+)?) *(%)?", text)
    if not match or not 0 < (share := float(match[1]) / (100 if match[2] else 1)) < 1:
        raise InputError(f"false_alarms is {false_alarms!r}; give the share of good photos to reject, such as 0.01")
    return share


def outlying(scores: np.ndarray) -> np.ndarray:
    """Which of the photos that are said to be good are so far out that they hardly can be."""
    logs = np.log(scores + 1e-4)
    std = max(1.48 * float(np.median(np.abs(logs - np.median(logs)))), 0.1)
    far = logs > np.median(logs) + _OUTLYING * std
    return far & (far.sum() <= max(min(2, len(logs) // 10), len(logs) / 50))  # more would be a rare kind of good part


def threshold_for(scores: np.ndarray, share: float, quiet: bool = False) -> float:
    """The score that at most `share` of new good photos exceed: a conformal quantile, or else a log-normal bound."""
    count, ordered = len(scores), np.sort(scores) + 1e-4  # so that rounding alone never rejects a copy
    if (allowed := int((count + 1) * share + 1e-9)) >= 1:
        return float(ordered[-allowed])
    from scipy.special import stdtrit

    logs, freedom = np.log(ordered), count + 3
    std = np.sqrt((count * logs.var() + 4 * _USUAL_STD**2) / freedom)
    if not quiet:
        needed = f"{share:g} of false alarms, which takes {int(np.ceil(1 / share)) - 1:,}"
        note(f"{count:,} good photos are too few to count a share of {needed}; the threshold is extrapolated")
    return float(max(ordered[-1], np.exp(logs.mean() + stdtrit(freedom, 1 - share) * std * np.sqrt(1 + 1 / count))))
