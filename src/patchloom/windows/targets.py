"""What a model of windows predicts, and how that is trained for, calibrated and scored."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, Self

import numpy as np
import pandas as pd
from msgspec import Struct

from patchloom.data.windows import Windows
from patchloom.errors import InputError
from patchloom.scoring.evaluation import Evaluation
from patchloom.training.augment import Augmentation
from patchloom.windows.layouts.base import WindowLayout

if TYPE_CHECKING:
    from torch import Tensor, nn

    from patchloom.members.losses import Loss


class Examples(NamedTuple):
    windows: Windows
    targets: np.ndarray  # class numbers, or standardised values

    def take(self, index: np.ndarray | slice) -> Examples:
        return Examples(self.windows[index], self.targets[index])


class Focus(NamedTuple):
    """What to explain."""

    window: int
    answer: Any
    output: int
    probability: float | None
    change: Callable[[np.ndarray], np.ndarray]  # from the answers for altered windows to how far each has moved


class Target(Struct, frozen=True, kw_only=True):
    """The classifier and the regressor subclass it. By itself it is that of a pretrained model, with no answers."""

    output_name: ClassVar[str] = ""  # in an exported file

    outputs: int

    def _refuse(self) -> NoReturn:
        raise InputError("a pretrained model gives only embeddings; fit a classifier or a regressor with it as init")

    # Answering

    def finishing(self, device: Any) -> Callable[[Tensor], Tensor]:
        """The function from the blend's outputs to float64 answers: (windows, outputs)."""
        self._refuse()

    def columns(self, answers: np.ndarray) -> dict[str, np.ndarray]:
        self._refuse()

    def place(self, window: int) -> int:
        """The sample of a window that its answer is about."""
        return window // 2

    def per_case(self, answers: np.ndarray, windows: Windows) -> np.ndarray:
        return mean_per_case(answers, windows)

    def focus(self, answers: np.ndarray, label: Any) -> Focus:
        self._refuse()

    def scored_columns(self, answers: np.ndarray) -> dict[str, np.ndarray]:
        return self.columns(answers)

    def score(self, answers: pd.DataFrame, unit: str) -> Evaluation:
        """`answers` has `truth`, `group` and the `scored_columns`. The result's `rows` are in the same order."""
        self._refuse()

    def quantiles(self, values: np.ndarray, levels: np.ndarray) -> np.ndarray:
        raise InputError("quantiles is for a regressor or a forecaster")

    def about_export(self) -> dict[str, Any]:
        """What an exported file says of its outputs."""
        return {}

    # Training

    def examples(self, windows: Windows, labels: np.ndarray) -> Examples:
        self._refuse()

    def can_learn_from(self, examples: Examples) -> bool:
        return len(examples.targets) > 1

    def chances(self, targets: np.ndarray) -> np.ndarray:
        """How often to draw each example, relative to the others."""
        return np.ones(len(targets))

    def augmentation(self, layout: WindowLayout, examples: Examples, random: np.random.Generator) -> Augmentation:
        self._refuse()

    def training_loss(
        self, network: nn.Module, x: Tensor, targets: Tensor, mixup: np.random.Generator | None
    ) -> Tensor:
        self._refuse()

    def for_regression(self, targets: np.ndarray) -> np.ndarray:
        """The (examples, outputs) that a member fits by least squares."""
        self._refuse()

    def size(self, outputs: np.ndarray) -> float:
        """What a member's outputs are divided by, so that the blend's weights compare like with like."""
        return 1.0

    def inherit_head(self, head: nn.Linear, earlier_head: nn.Linear, earlier: Self) -> None:
        """Start from what a model of the same kind has learned."""
        head.load_state_dict(earlier_head.state_dict())

    def validation_loss(self, outputs: np.ndarray, targets: np.ndarray, independent: float) -> Loss:
        self._refuse()

    def calibrated(self, outputs: np.ndarray, validation: Examples) -> Self:
        """`outputs` are the blend's for the validation examples, of which there may be none."""
        return self


def mean_per_case(results: np.ndarray, windows: Windows) -> np.ndarray:
    """Each window counts by the share of it that holds data."""
    first = np.flatnonzero(np.diff(windows.case, prepend=-1))
    if len(first) == len(results):
        return results
    weight = windows.share_present()[:, None] + 1e-12
    return np.add.reduceat(results * weight, first) / np.add.reduceat(weight, first)
