"""From a tolerable rate of false alarms to a threshold on the score."""

import re
from dataclasses import dataclass

import numpy as np

from patchloom.data.lengths import SECONDS, describe_duration, duration_seconds
from patchloom.errors import InputError
from patchloom.feedback import note

_BLOCK = 16  # steps: alarms closer together than this are about one event
_ENOUGH = 5  # false alarms that the held-out data must hold, for the rate to be counted and not extrapolated


@dataclass(frozen=True)
class Tolerance:
    per_step: float  # false events in one step
    share: float | None  # of the time, where it was given that way
    step_seconds: float | None

    @classmethod
    def parse(cls, false_alarms: str | float, step_seconds: float | None) -> "Tolerance":
        """From "1/day", "2/8h", a share of the time such as 0.01 or "1%", or "auto"."""
        text = str(false_alarms).strip().lower()
        if text == "auto":  # one a day, but a day of slow data is only a few steps
            return cls(min(1e-4, (step_seconds or np.inf) / SECONDS["day"]), None, step_seconds)
        match = re.fullmatch(r"(\d*\.?\d+(?:e-?\d+)?) *(?:(%)|(?:/|per |an? ) *(\S.*))?", text)
        number = float(match[1]) / (100 if match[2] else 1) if match else 0.0
        if match and not match[3] and 0 < number < 1:
            return cls(number / 4, number, step_seconds)  # a false alarm lasts some four steps
        period = (duration_seconds(match[3]) or duration_seconds(f"1{match[3]}")) if match and match[3] else None
        if not period or not number:
            raise InputError(
                f"false_alarms is {false_alarms!r}; give a rate per min, h, day or week ('1/day', '2/8h'), or a share "
                "of the time between 0 and 1 (0.01)"
            )
        if step_seconds is None:
            raise InputError(
                f"false_alarms is {false_alarms!r}, but the data has no sampling rate, or its snapshots no dates: "
                "give rate in Hz, or a share such as 0.01"
            )
        return cls(number * step_seconds / period, None, step_seconds)

    def threshold(self, scores: np.ndarray, chances: float) -> tuple[float, bool]:
        """The threshold for held-out normal `scores`, and whether there were enough of them to count it.

        `chances` is how many independent values the score of a step is the largest of.
        """
        peaks = np.sort(np.maximum.reduceat(scores, np.arange(0, len(scores), _BLOCK)))[::-1]
        allowed = self.per_step * len(scores)
        if allowed >= _ENOUGH:
            counted = peaks[min(int(allowed), len(peaks) // 2)]
            return float(counted if self.share is None else np.quantile(scores, 1 - self.share)), True

        # Beyond the data, the tail of the peaks is taken as exponential. With few peaks its slope is pulled towards 1.
        top = peaks[: int(np.clip(len(peaks) // 4, 2, 50))]
        slope = ((top - top[-1]).sum() + 8) / (len(top) - 1 + 8)
        extrapolated = top[-1] + slope * np.log(len(top) / allowed)
        needed, held = (self._length(steps) for steps in (_ENOUGH / self.per_step, len(scores)))
        note(
            f"the {held} of held-out normal data is too short to support this rate of false alarms, which takes "
            f"{needed}; the threshold is extrapolated"
        )
        counted = peaks[min(int(allowed), len(peaks) - 1)]
        return float(max(extrapolated, np.log(chances / self.per_step), counted)), False

    def _length(self, steps: float) -> str:
        return f"{steps:,.0f} steps" if self.step_seconds is None else describe_duration(steps * self.step_seconds)
