"""Ridge regression on random convolutions, which needs far fewer cases than a transformer."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patchloom.errors import check_memory
from patchloom.features.kernels import RandomKernels
from patchloom.training.ridge import solve_wide
from patchloom.windows.layout import WindowLayout
from patchloom.windows.member import WindowMember, WindowTask

_FEW_WINDOWS, _FEW_SAMPLES, _FEW_CHANNELS = 2000, 2**23, 256


class KernelRidge(WindowMember):
    name = "ridge"

    weight: Tensor
    bias: Tensor

    def __init__(self, layout: WindowLayout, outputs: int) -> None:
        super().__init__(layout, outputs)
        self.features = RandomKernels(len(layout.schema.channels), layout.window)
        self.register_buffer("weight", torch.zeros(outputs, self.features.count))
        self.register_buffer("bias", torch.zeros(outputs))

    @classmethod
    def is_automatic(cls, task: WindowTask) -> bool:
        """With more data the transformer catches up, and the ridge grows slow."""
        count, channels = task.total_windows, len(task.layout.schema.channels)
        samples = count * task.layout.window * channels
        return count <= _FEW_WINDOWS and samples <= _FEW_SAMPLES and channels <= _FEW_CHANNELS

    def prior(self, task: WindowTask) -> float:
        """On few cases it usually tells classes apart better. For numbers, either member may be far ahead."""
        return 3.0 if task.options.has_classes else 1.0

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(self.features(x), self.weight, self.bias)

    def fit(self, task: WindowTask) -> np.ndarray:
        layout, windows = task.layout, task.everything.windows
        check_memory("the member ridge", 40.0 * len(windows) ** 2, "use a longer hop, or leave it out of members")
        examples = windows.take(task.run.random.permutation(len(windows))[: max(8, 2**14 // layout.window)])
        self.features.draw(layout.scaling(task.device)(torch.from_numpy(examples).to(task.device)))
        training, validation, task.kept[self.name] = self._features_of(task)
        self._solve(task, training, task.training.targets)
        return functional.linear(validation, self.weight.cpu(), self.bias.cpu()).numpy()

    def refit(self, task: WindowTask) -> None:
        if len(task.validation.targets):
            self._solve(task, task.kept[self.name], task.everything.targets)

    def _features_of(self, task: WindowTask) -> tuple[Tensor, ...]:
        """For the training, the validation and all the windows. Those that they share are computed once."""
        parts = [examples.windows for examples in (task.training, task.validation, task.everything)]
        places = np.concatenate([np.stack([part.start, part.low, part.high], 1) for part in parts])
        distinct, index = np.unique(places, axis=0, return_inverse=True)
        windows = replace(parts[0], start=distinct[:, 0], low=distinct[:, 1], high=distinct[:, 2], case=distinct[:, 0])
        features = torch.from_numpy(task.layout.run(self.features, windows, task.device))
        return features[index].split(list(map(len, parts)))

    def _solve(self, task: WindowTask, features: Tensor, targets: np.ndarray) -> None:
        weight, bias = solve_wide(features, torch.from_numpy(task.target.for_regression(targets)))
        self.weight.copy_(weight), self.bias.copy_(bias)
