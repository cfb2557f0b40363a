"""What a member of a classifier or a regressor is given to learn from, and what it must do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchloom.members.losses import Loss
from patchloom.members.member import Member
from patchloom.training.loop import Run
from patchloom.windows.layout import WindowLayout, WindowNetwork, WindowOptions
from patchloom.windows.targets import Examples, Target


@dataclass(frozen=True)
class WindowTask:
    options: WindowOptions
    layout: WindowLayout
    target: Target
    everything: Examples
    training: Examples
    validation: Examples  # empty if no part could be held out; `training` is then everything
    total_windows: int  # in all the user's data, of which `everything` may be the training side of a split
    earlier: tuple[WindowNetwork | None, Target] | None  # of the model given as `init`
    run: Run
    device: torch.device
    outputs: list[np.ndarray] = field(default_factory=list)
    kept: dict[str, Any] = field(default_factory=dict)  # by member: what its `fit` computed and its `refit` needs

    def validate(self, function: Callable[[Tensor], Tensor]) -> np.ndarray:
        """The outputs of a member or a network for the validation examples."""
        if not len(self.validation.targets):
            return np.empty((0, self.target.outputs), np.float32)
        return self.layout.run(function, self.validation.windows, self.device)

    def loss(self, outputs: np.ndarray) -> Loss | None:
        return self.target.validation_loss(outputs, self.validation.targets) if outputs.size else None


class WindowMember(Member[WindowTask]):
    """Its `forward` takes scaled (B, channels, window) samples, with NaN where one is missing, to (B, outputs)."""

    def __init__(self, layout: WindowLayout, outputs: int) -> None:
        super().__init__()

    @classmethod
    def obstacle(cls, task: WindowTask) -> str | None:
        if task.layout.history:
            return "needs a whole window, so it cannot be part of a causal model"
        return None if task.layout.regular else "needs evenly spaced samples, not bins or events"

    def embed(self, x: Tensor) -> Tensor:
        """This member's part of the model's embedding."""
        return self(x)

    def from_embedding(self, embedding: Tensor) -> Tensor:
        """The outputs of `forward`, so that an exported model computes both in one pass."""
        return embedding
