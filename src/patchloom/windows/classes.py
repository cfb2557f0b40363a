"""What a classifier predicts: one of several classes, with calibrated probabilities."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from msgspec import structs

from patchloom.data.labels import label_key, spelled_as
from patchloom.data.windows import Windows
from patchloom.errors import InputError, listed
from patchloom.feedback import note
from patchloom.members.losses import LogLoss
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.metrics import auroc, score_labels
from patchloom.scoring.operating_point import about_rule, add_trade_off, least_to_pass
from patchloom.training.augment import SENSOR_VARIATION, Augmentation
from patchloom.training.calibration import calibrate, ruled
from patchloom.windows.layouts.base import WindowLayout
from patchloom.windows.predictor import WindowState
from patchloom.windows.targets import Examples, Focus, Target

if TYPE_CHECKING:
    from torch import Tensor, nn


class Classes(Target, frozen=True, kw_only=True):
    """The members' outputs are logits whose standard deviation over the classes is about 1."""

    output_name = "probabilities"

    labels: list[Any]
    counts: list[int]  # of training windows
    temperature: float = 1.0
    prior: float = 1.0  # the factor on the bias
    normal: int | None = None  # the class that means no fault
    miss_rate: float | None = None
    least_normal: float = 0.0  # the probability that `normal` must exceed to be the answer

    def __post_init__(self) -> None:
        if not len(self.labels) == len(self.counts) == self.outputs:
            raise ValueError("its classes do not match its network")

    @property
    def _bias(self) -> np.ndarray:
        """Rare classes are drawn more often than they occur, and this takes that back out."""
        return np.log(self.counts) / 2

    def finishing(self, device: Any) -> Callable[[Tensor], Tensor]:
        import torch

        bias = torch.from_numpy(self.prior * self._bias).to(device)
        return lambda logits: (logits.double() / self.temperature + bias).softmax(1)

    def columns(self, answers: np.ndarray) -> dict[str, np.ndarray]:
        chosen = self.choose(answers)
        return {"label": np.array(self.labels)[chosen], "probability": answers[np.arange(len(answers)), chosen]}

    def choose(self, answers: np.ndarray) -> np.ndarray:
        """The likeliest class, or the likeliest fault where normal is not sure enough for the miss rate."""
        return ruled(answers, self.normal, self.least_normal).argmax(1)

    def scored_columns(self, answers: np.ndarray) -> dict[str, np.ndarray]:
        return self.columns(answers) | ({} if self.normal is None else {"normal": answers[:, self.normal]})

    def focus(self, answers: np.ndarray, label: Any) -> Focus:
        """The window that is surest of the class, and the fall in the class's log odds."""
        keys = list(map(label_key, self.labels))
        if label is not None and label_key(label) not in keys:
            raise InputError(f"the model has no class {label}; it has {listed(self.labels)}")
        index = int(self.choose(answers.mean(0, keepdims=True))[0]) if label is None else keys.index(label_key(label))

        def log_odds(chances: np.ndarray) -> np.ndarray:
            return np.log(chances[:, index] + 1e-30) - np.log(np.delete(chances, index, 1).sum(1) + 1e-30)

        best = log_odds(answers).max()
        window = int(answers[:, index].argmax())
        return Focus(
            window, self.labels[index], index, float(answers[window, index]), lambda altered: best - log_odds(altered)
        )

    def score(self, answers: pd.DataFrame, unit: str) -> Evaluation:
        truth = spelled_as(answers["truth"], self.labels)
        result = score_labels(answers.assign(truth=truth, baseline=self.labels[np.argmax(self.counts)]), unit)
        if unknown := sorted(set(map(label_key, truth.unique())) - set(map(label_key, self.labels))):
            result.notes.append(f"class {listed(unknown)} was not in the training data, and counts as wrong")
        if self.outputs == 2 and truth.nunique() == 2:
            second, probability = label_key(self.labels[1]), answers["probability"]
            chance = np.where(answers["label"].map(label_key) == second, probability, 1 - probability)
            result.scores["auroc"] = auroc((truth.map(label_key) == second).to_numpy(), chance)
            result.baseline["auroc"] = 0.5
        if self.normal is not None:
            is_fault, alarms = (
                part.map(label_key) != label_key(self.labels[self.normal]) for part in (truth, answers["label"])
            )
            add_trade_off(result, is_fault.to_numpy(), ~alarms.to_numpy(), answers["normal"].to_numpy())
        return result

    def about_export(self) -> dict[str, Any]:
        return {"classes": np.array(self.labels), **about_rule(self.labels, self.normal, self.least_normal)}

    def examples(self, windows: Windows, labels: np.ndarray) -> Examples:
        classes = pd.Index(self.labels).get_indexer(labels)
        return Examples(windows, classes).take(classes >= 0)

    def can_learn_from(self, examples: Examples) -> bool:
        return len(np.unique(examples.targets)) == self.outputs

    def chances(self, targets: np.ndarray) -> np.ndarray:
        return np.bincount(targets)[targets] ** -0.5

    def augmentation(self, layout: WindowLayout, examples: Examples, random: np.random.Generator) -> Augmentation:
        schema = layout.schema
        some = random.permutation(len(examples.targets))[: max(64, 2**21 // (layout.window * len(schema.channels)))]
        cases = (examples.windows.take(some) - np.array(schema.mean)[:, None]) / schema.scale[:, None]
        return SENSOR_VARIATION.within_classes(cases, examples.targets[some])

    def training_loss(
        self, network: nn.Module, x: Tensor, targets: Tensor, mixup: np.random.Generator | None
    ) -> Tensor:
        import torch
        from torch.nn import functional

        from patchloom.nn.norms import hold_last

        if mixup is not None:  # each case is mixed with its neighbour (Zhang et al., "mixup", 2018)
            share, x = torch.from_numpy(mixup.random((len(x), 1))).to(x), hold_last(x, x.isfinite())
            targets = functional.one_hot(targets, self.outputs).float()
            x, targets = x.lerp(x.roll(1, 0), share[..., None]), targets.lerp(targets.roll(1, 0), share.float())
        return functional.cross_entropy(network(x), targets, label_smoothing=0.1)

    def for_regression(self, targets: np.ndarray) -> np.ndarray:
        one_hot = np.eye(self.outputs)
        return one_hot[targets] / self.size(one_hot)

    def size(self, outputs: np.ndarray) -> float:
        return float(outputs.std(1).mean()) + 1e-12

    def inherit_head(self, head: nn.Linear, earlier_head: nn.Linear, earlier: Self) -> None:
        rows = {label_key(label): row for row, label in enumerate(earlier.labels)}
        for row, label in enumerate(self.labels):
            if (before := rows.get(label_key(label))) is not None:
                head.weight[row], head.bias[row] = earlier_head.weight[before], earlier_head.bias[before]

    def validation_loss(self, outputs: np.ndarray, targets: np.ndarray, independent: float) -> LogLoss:
        return LogLoss(outputs, targets, self._bias, independent)

    def calibrated(self, outputs: np.ndarray, validation: Examples) -> Self:
        if len(outputs):
            temperature, _, prior = calibrate(outputs, validation.targets, self._bias)
        else:
            note("no part could be held out with every class still in training, so probabilities are not calibrated")
            temperature, prior = 0.2 / self.size(np.eye(self.outputs)), 0.0  # a sure class leads by 5
        target = structs.replace(self, temperature=temperature, prior=prior)
        if self.miss_rate is None:
            return target
        import torch

        faults = target.finishing("cpu")(torch.from_numpy(outputs[validation.targets != self.normal])).numpy()
        return structs.replace(target, least_normal=least_to_pass(faults[:, self.normal], self.miss_rate))


class ClassifierState(WindowState, frozen=True, kw_only=True):
    target: Classes
