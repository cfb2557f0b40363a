"""What a regressor predicts: a number, with quantiles from its held-out errors."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from msgspec import structs

from patchloom.data.windows import Windows
from patchloom.errors import InputError
from patchloom.features.normal import ndtr, ndtri
from patchloom.members.losses import SquaredError
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.metrics import score_values
from patchloom.scoring.occlusion import refuse_label
from patchloom.training.augment import Augmentation
from patchloom.windows.layouts.base import WindowLayout
from patchloom.windows.predictor import WindowState
from patchloom.windows.targets import Examples, Focus, Target

if TYPE_CHECKING:
    from torch import Tensor, nn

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
        return (network(x)[:, 0] - targets.float()).square().mean()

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
