"""What a member of a classifier or a regressor is given to learn from, and what it must do."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from patchloom.members.losses import Loss
from patchloom.members.member import Member
from patchloom.nn.networks.event_model import EventTransformer
from patchloom.nn.networks.window_model import WindowTransformer
from patchloom.training.loop import Run
from patchloom.windows.layouts.base import WindowLayout, WindowOptions
from patchloom.windows.targets import Examples, Target

WindowNetwork = WindowTransformer | EventTransformer


@dataclass(frozen=True)
class WindowTask:
    options: WindowOptions
    layout: WindowLayout
    target: Target
    everything: Examples
    training: Examples
    validation: Examples  # empty if no part could be held out; `training` is then everything
    independent: float  # about how many of the validation examples count as separate evidence
    denser: Callable[[int], tuple[Examples, Examples]]  # everything and training again, cut into about so many windows
    total_windows: int  # in all the user's data, of which `everything` may be the training side of a split
    earlier: tuple[WindowNetwork | None, Target] | None  # of the model given as `init`
    run: Run
    device: torch.device
    outputs: list[np.ndarray] = field(default_factory=list)
    standard: list[str] = field(default_factory=list)  # the member that the score is compared with, if there is one
    kept: dict[str, Any] = field(default_factory=dict)  # by member: what its `fit` computed and its `refit` needs

    def validate(self, member: "WindowMember") -> np.ndarray:
        """A member's outputs for the validation examples."""
        if not len(self.validation.targets):
            return np.empty((0, self.target.outputs), np.float32)
        windows = self.validation.windows
        return self.layout.run(member.output, windows, self.device, self.layout.shafts(windows))

    def sample(self, examples: Examples, most: int) -> Examples:
        """About `most` of them at most, from all over. Rare classes keep more than their share."""
        if len(examples.targets) <= most:
            return examples
        strata = examples.targets if self.options.has_classes else np.zeros(len(examples.targets), np.int64)
        rank, sizes = pd.Series(strata).groupby(strata).cumcount().to_numpy(), np.bincount(strata)[strata]
        share = np.maximum(most / len(strata), np.minimum(1, 10 / sizes))
        return examples.take(np.floor(rank * share) > np.floor((rank - 1) * share))

    def features_of(self, function: Callable[[Tensor, Tensor], Tensor], *parts: Examples) -> tuple[Tensor, ...]:
        """`function` of the windows of each part and their shafts. Windows that parts share are computed once."""
        places = np.concatenate([np.stack([each.start, each.low, each.high], 1) for each, _ in parts])
        distinct, index = np.unique(places, axis=0, return_inverse=True)
        windows = replace(parts[0].windows, start=distinct[:, 0], low=distinct[:, 1], high=distinct[:, 2])
        features = torch.from_numpy(self.layout.run(function, windows, self.device, self.layout.shafts(windows)))
        return features[index].split([len(part.targets) for part in parts])

    def loss(self, outputs: np.ndarray) -> Loss | None:
        return self.target.validation_loss(outputs, self.validation.targets, self.independent) if outputs.size else None


class WindowMember(Member[WindowTask]):
    """Its `forward` takes scaled (B, channels, window) samples, with NaN where one is missing, to (B, outputs)."""

    title: ClassVar[str] = ""  # of a standard method, as a score's baseline

    def __init__(self, layout: WindowLayout, outputs: int) -> None:
        super().__init__()

    @classmethod
    def obstacle(cls, task: WindowTask) -> str | None:
        if task.layout.history:
            return "needs a whole window, so it cannot be part of a causal model"
        return None if task.layout.regular else "needs evenly spaced samples, not bins or events"

    def is_needed(self, task: WindowTask) -> bool:
        return self.name in task.standard

    def output(self, x: Tensor, shaft: Tensor) -> Tensor:
        """A member that needs each window's (B, 5) `Shaft` overrides this instead of `forward`."""
        return self(x)

    def embed(self, x: Tensor, shaft: Tensor) -> Tensor:
        """This member's part of the model's embedding."""
        return self.output(x, shaft)

    def from_embedding(self, embedding: Tensor) -> Tensor:
        """The outputs of `forward`, so that an exported model computes both in one pass."""
        return embedding
