"""Ridge regression on features of a window, which needs far fewer cases than a transformer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patchloom.features.kernels import RandomKernels
from patchloom.training.ridge import solve_wide
from patchloom.windows.layouts.base import WindowLayout
from patchloom.windows.members.base import WindowMember, WindowTask

_FEW_WINDOWS, _FEW_SAMPLES, _FEW_CHANNELS = 2000, 2**23, 256
_MOST_SOLVED = 3000  # windows; the time to solve is cubic in them


class RidgeMember(WindowMember):
    """A subclass says what the features are."""

    weight: Tensor
    bias: Tensor

    def __init__(self, layout: WindowLayout, outputs: int, features: int) -> None:
        super().__init__(layout, outputs)
        self.register_buffer("weight", torch.zeros(outputs, features))
        self.register_buffer("bias", torch.zeros(outputs))

    def describe(self, x: Tensor, shaft: Tensor) -> Tensor:
        """(B, features)."""
        raise NotImplementedError

    def describing(self, task: WindowTask) -> Callable[[Tensor, Tensor], Tensor]:
        """What stands for `describe` in training."""
        return self.describe

    def output(self, x: Tensor, shaft: Tensor) -> Tensor:
        return functional.linear(self.describe(x, shaft), self.weight, self.bias)

    def fit(self, task: WindowTask) -> np.ndarray:
        training, everything = (task.sample(examples, _MOST_SOLVED) for examples in (task.training, task.everything))
        features = task.features_of(self.describing(task), training, task.validation, everything)
        task.kept[self.name] = features[2], everything.targets
        self.solve(task, features[0], training.targets)
        return functional.linear(features[1], self.weight.cpu(), self.bias.cpu()).numpy()

    def refit(self, task: WindowTask) -> None:
        if len(task.validation.targets):
            self.solve(task, *task.kept[self.name])

    def solve(self, task: WindowTask, features: Tensor, targets: np.ndarray, **settings: Any) -> None:
        weight, bias = solve_wide(features, torch.from_numpy(task.target.for_regression(targets)), **settings)
        self.weight.copy_(weight), self.bias.copy_(bias)


class KernelRidge(RidgeMember):
    name, title = "ridge", "random kernels"

    def __init__(self, layout: WindowLayout, outputs: int) -> None:
        kernels = RandomKernels(len(layout.schema.channels), layout.window)
        super().__init__(layout, outputs, kernels.count)
        self.features = kernels

    @classmethod
    def is_automatic(cls, task: WindowTask) -> bool:
        """With more data the transformer catches up, and the ridge grows slow."""
        count, channels = task.total_windows, len(task.layout.schema.channels)
        samples = count * task.layout.window * channels
        return count <= _FEW_WINDOWS and samples <= _FEW_SAMPLES and channels <= _FEW_CHANNELS

    def prior(self, task: WindowTask) -> float:
        """On few cases it usually tells classes apart better. For numbers, either member may be far ahead."""
        return 3.0 if task.options.has_classes else 1.0

    def describe(self, x: Tensor, shaft: Tensor) -> Tensor:
        return self.features(x)

    def fit(self, task: WindowTask) -> np.ndarray:
        layout, windows = task.layout, task.everything.windows
        examples = windows.take(task.run.random.permutation(len(windows))[: max(8, 2**14 // layout.window)])
        self.features.draw(layout.scaling(task.device)(torch.from_numpy(examples).to(task.device)))
        return super().fit(task)
