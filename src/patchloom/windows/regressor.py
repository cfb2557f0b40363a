"""Numbers for sensor recordings."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from msgspec import structs
from scipy.special import ndtr, ndtri
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from torch import Tensor, nn
from torch.nn import functional

from patchloom.data.windows import Corpus, Windows
from patchloom.errors import InputError, check_choice
from patchloom.members.losses import SquaredError
from patchloom.models.parallel import on_workers
from patchloom.reading.labelled.dataset import Dataset
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.levels import as_levels
from patchloom.scoring.metrics import score_values
from patchloom.scoring.occlusion import refuse_label
from patchloom.training.augment import Augmentation
from patchloom.windows.estimator import TrainingWindows
from patchloom.windows.layout import WindowLayout
from patchloom.windows.predictor import WindowState
from patchloom.windows.supervised import SupervisedModel
from patchloom.windows.targets import Examples, Focus, Target

_SCORES = np.linspace(-2, 2, 17)
_LEAST_ERRORS, _NEIGHBOURS = 4, 50


class Values(Target, frozen=True, kw_only=True):
    """The members' outputs are standardised values."""

    output_name = "values"

    mean: float
    std: float
    at_end: bool  # the label changes within a window, and is wanted at the window's last sample
    knots: tuple[float, ...] = ()  # predicted values
    errors: tuple[list[float], ...] = ()  # near each knot, the validation errors at the normal scores of `_SCORES`

    def finishing(self, device: Any) -> Callable[[Tensor], Tensor]:
        return lambda outputs: outputs.double() * self.std + self.mean

    def columns(self, answers: np.ndarray) -> dict[str, np.ndarray]:
        return {"value": answers[:, 0]}

    def place(self, window: int) -> int:
        return window - 1 if self.at_end else window // 2

    def per_case(self, answers: np.ndarray, windows: Windows) -> np.ndarray:
        if not self.at_end:
            return super().per_case(answers, windows)
        order = np.lexsort((windows.share_present() > 0, windows.case))  # the newest window that holds data
        return answers[order[np.flatnonzero(np.diff(windows.case, append=-1))]]

    def focus(self, answers: np.ndarray, label: Any) -> Focus:
        """The window whose value is furthest from the training mean."""
        refuse_label(label)
        window = int(np.abs(answers[:, 0] - self.mean).argmax())
        value = float(answers[window, 0])
        return Focus(window, value, 0, None, lambda altered: np.abs(altered[:, 0] - value))

    def score(self, answers: pd.DataFrame, unit: str) -> Evaluation:
        return score_values(answers.assign(baseline=self.mean), unit)

    def examples(self, windows: Windows, labels: np.ndarray) -> Examples:
        return Examples(windows, (labels - self.mean) / (self.std or 1))

    def augmentation(self, layout: WindowLayout, examples: Examples, random: np.random.Generator) -> Augmentation:
        """No gain, offset or stretch, since amplitude, level and speed are what a regressor is asked for."""
        return Augmentation(share=0.5, shift=0.05)

    def training_loss(
        self, network: nn.Module, x: Tensor, targets: Tensor, mixup: np.random.Generator | None
    ) -> Tensor:
        return functional.mse_loss(network(x)[:, 0], targets.float())

    def for_regression(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, None]

    def inherit_head(self, head: nn.Linear, earlier_head: nn.Linear, earlier: Self) -> None:
        gain, offset = earlier.std / (self.std or 1), (earlier.mean - self.mean) / (self.std or 1)
        if gain < 10 and abs(offset) < 10:  # otherwise it predicted some other quantity
            head.weight.copy_(gain * earlier_head.weight), head.bias.copy_(gain * earlier_head.bias + offset)

    def validation_loss(self, outputs: np.ndarray, targets: np.ndarray, independent: float) -> SquaredError:
        return SquaredError((outputs[..., 0] - targets) * self.std, independent)

    def calibrated(self, outputs: np.ndarray, validation: Examples) -> Self:
        """The errors depend on the value predicted, as a short remaining life is known better than a long one."""
        if len(outputs) < _LEAST_ERRORS:
            return self
        predicted, errors = outputs[:, 0] * self.std + self.mean, (validation.targets - outputs[:, 0]) * self.std
        count = min(len(errors), max(_NEIGHBOURS, len(errors) // 5))
        knots = np.unique(np.quantile(predicted, np.linspace(0.05, 0.95, 10)))
        near = errors[np.argsort(np.abs(predicted - knots[:, None]), 1)[:, :count]]
        # This method gives the conformal quantiles, which allow for how few the errors are.
        found = np.quantile(near, ndtr(_SCORES), axis=1, method="weibull").T
        return structs.replace(self, knots=tuple(knots.tolist()), errors=tuple(found.tolist()))

    def quantiles(self, values: np.ndarray, levels: np.ndarray) -> np.ndarray:
        if not self.knots:
            raise InputError("this model has no held-out errors to take quantiles from; fit it again, on more cases")
        scores = ndtri(levels)
        inside = scores.clip(_SCORES[0], _SCORES[-1])
        offsets = np.array([np.interp(inside, _SCORES, row) for row in self.errors])
        # The prediction is the median, and levels beyond those kept go on as a normal distribution would.
        offsets = np.sign(scores) * (np.sign(scores) * offsets).clip(min=0) * np.fmax(1, np.abs(scores) / _SCORES[-1])
        return values[:, None] + np.stack([np.interp(values, self.knots, column) for column in offsets.T], 1)


class RegressorState(WindowState, frozen=True, kw_only=True):
    target: Values


@dataclass(eq=False, repr=False, kw_only=True)
class Regressor(RegressorMixin, SupervisedModel):
    """Gives a number for each window of sensor data, from the same members as the classifier.

    Where the label changes faster than the window, as a measured column does, `target` says what a window is to give:
    the label at its last sample ("end"), or the label's "mean" over it.

    >>> amplitude = np.linspace(1, 5, 40)
    >>> X = amplitude[:, None, None] * np.sin(np.arange(64) / 2)
    >>> Regressor(steps=100).fit(X, amplitude).score(X, amplitude) > 0.9
    True
    """

    kind, _state_type = "regressor", RegressorState

    target: str = "end"

    def predict(self, X: Any, executor: Executor | None = None) -> np.ndarray:
        """A value for each case, in the labels' unit. If the label varied within windows, it is the newest value."""
        return on_workers(self, "predict", X, executor) if executor else self._answers(X)[:, 0]

    def predict_quantiles(self, X: Any, quantiles: Sequence[float] = (0.1, 0.5, 0.9)) -> np.ndarray:
        """`predict` at each of these levels, (cases, levels), from its errors on held-out data. 0.5 is `predict`."""
        return self._fitted.state.target.quantiles(self.predict(X), as_levels(quantiles))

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
