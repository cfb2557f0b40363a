"""Numbers for sensor recordings."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from patchloom.data.windows import Corpus, Windows
from patchloom.errors import InputError, check_choice
from patchloom.reading.labelled.dataset import Dataset
from patchloom.windows.estimator import TrainingWindows
from patchloom.windows.fitted import FittedRegressor
from patchloom.windows.layouts.base import WindowLayout
from patchloom.windows.supervised import SupervisedModel
from patchloom.windows.values import Values


@dataclass(eq=False, repr=False, kw_only=True)
class Regressor(RegressorMixin, SupervisedModel, FittedRegressor):
    """Gives a number for each window of sensor data, from the same members as the classifier.

    Where the label changes faster than the window, as a measured column does, `target` says what a window is to give:
    the label at its last sample ("end"), or the label's "mean" over it.

    >>> amplitude = np.linspace(1, 5, 40)
    >>> X = amplitude[:, None, None] * np.sin(np.arange(64) / 2)
    >>> Regressor(steps=100).fit(X, amplitude).score(X, amplitude) > 0.9
    True
    """

    target: str = "end"

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², for a label of each case or of each row of a table."""
        return float(r2_score(y, self._answers(X, y)[:, 0], sample_weight=sample_weight))

    def _target(self, data: Dataset, cut: TrainingWindows) -> Values:
        varies = bool(_continues(data.segments, *cut.corpus.spans(data.segments), cut.layout.window).any())
        mean, std = float(cut.labels.mean()), float(cut.labels.std())
        return Values(outputs=1, mean=mean, std=std, at_end=varies and self.target == "end")

    def labelled_windows(
        self, layout: WindowLayout, corpus: Corpus, segments: pd.DataFrame
    ) -> tuple[Windows, np.ndarray]:
        check_choice("target", self.target, ("end", "mean"))
        values, length = pd.to_numeric(segments["label"], errors="coerce").to_numpy(np.float64), layout.window
        if not np.isfinite(values).all():
            bad = segments["label"].iloc[np.isfinite(values).argmin()]
            raise InputError(f"the label {bad!r} is not a finite number; for classes use a Classifier (fit classify)")
        start, end = corpus.spans(segments)
        if not (continues := _continues(segments, start, end, length)).any():
            return super().labelled_windows(layout, corpus, segments.assign(label=values))

        # Segments that touch are one stretch. Its newest window is the one that a user acts on.
        first = np.flatnonzero(np.concatenate([[True], ~continues]))
        last = np.append(first[1:], len(segments)) - 1
        windows = layout.windows(corpus, segments.iloc[first].assign(end=segments["end"].to_numpy()[last]))
        if self.target == "end":  # a stretch shorter than the window must not see past its own end
            windows = replace(windows, start=np.minimum(windows.start, end[last][windows.case] - length))
        windows = windows[windows.share_present() > 0]
        low, high = np.maximum(windows.start, windows.low), np.minimum(windows.start + length, windows.high)
        # Each window is tied to its place, since moving it would change its target.
        fixed = replace(windows, low=low, high=high, case=first[windows.case])
        if self.target == "end":
            order = np.argsort(start, kind="stable")
            return fixed, values[order[np.searchsorted(start[order], windows.start + length) - 1]]
        changes = np.zeros((2, len(corpus.samples) + 1))
        for row, amount in zip(changes, (values - values[0], 1.0), strict=True):
            np.add.at(row, start, amount)
            np.subtract.at(row, end, amount)
        sums = np.pad(changes.cumsum(1).cumsum(1), ((0, 0), (1, 0)))
        total, count = sums[:, high] - sums[:, low]
        return fixed, values[0] + total / count.clip(min=1)


def _continues(segments: pd.DataFrame, start: np.ndarray, end: np.ndarray, window: int) -> np.ndarray:
    """For each segment but the first, whether it goes on from the one before as a run of a measured column."""
    touches = segments["start"].to_numpy()[1:] == segments["end"].to_numpy()[:-1]  # a gap in time does not part them
    return touches & (np.diff(segments["recording"]) == 0) & (np.median(end - start) < window)
