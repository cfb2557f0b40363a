"""Boosted trees on summary statistics, the standard method for slow signals and irregular readings."""

import numpy as np
import torch
from torch import Tensor

from patchloom.features.spectra import band_powers, centred
from patchloom.features.summary import summarise
from patchloom.members.trees import BoostedTrees
from patchloom.windows.layouts.base import WindowLayout
from patchloom.windows.members.base import WindowMember, WindowTask
from patchloom.windows.targets import Examples

_FEW_CASES, _FEW_LABELLED = 30, 500  # windows: trees need more of them to tell classes than to follow a number
_MOST_CLASSES, _MOST_CHANNELS = 20, 256
_ENOUGH, _ENOUGH_SAMPLES = 5000, 2**25  # windows to grow them on, and the samples in those
_BANDS, _LEAST_FOR_BANDS = 8, 64  # samples


class SummaryTrees(WindowMember):
    name, title = "trees", "boosted trees"

    def __init__(self, layout: WindowLayout, outputs: int) -> None:
        super().__init__(layout, outputs)
        self.trees = BoostedTrees(outputs)

    @classmethod
    def obstacle(cls, task: WindowTask) -> str | None:
        return None if task.layout.has_bins else super().obstacle(task)

    @classmethod
    def is_automatic(cls, task: WindowTask) -> bool:
        enough = task.total_windows >= (_FEW_LABELLED if task.options.has_classes else _FEW_CASES)
        return enough and task.target.outputs <= _MOST_CLASSES and len(task.layout.schema.channels) <= _MOST_CHANNELS

    def prior(self, task: WindowTask) -> float:
        """Classes of evenly sampled signals mostly differ in shape, which statistics do not show."""
        return 1 / 7 if task.options.has_classes and task.layout.regular and not task.layout.schema.slow else 1.0

    def features(self, x: Tensor) -> Tensor:
        parts = [summarise(x), *([band_powers(centred(x), _BANDS)] if x.shape[-1] >= _LEAST_FOR_BANDS else [])]
        return torch.cat(parts, -1).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        return self.trees(self.features(x))

    def fit(self, task: WindowTask) -> np.ndarray:
        return self._grow(task, task.denser(_wanted(task.layout))[1])

    def refit(self, task: WindowTask) -> None:
        if len(task.validation.targets):
            self._grow(task, task.denser(_wanted(task.layout))[0])

    def _grow(self, task: WindowTask, examples: Examples) -> np.ndarray:
        examples = task.sample(examples, _ENOUGH)
        features = torch.from_numpy(task.layout.run(self.features, examples.windows, task.device))
        self.trees.fit(
            features, examples.targets, task.target.chances(examples.targets), int(task.run.random.integers(2**31))
        )
        self.trees.value /= task.target.size(self.trees(features[:1000].to(task.device)).cpu().numpy())
        return task.validate(self)


def _wanted(layout: WindowLayout) -> int:
    """How many windows to cut, with more overlap if need be. Long ones cost more to describe."""
    return int(np.clip(_ENOUGH_SAMPLES // (layout.window * len(layout.schema.channels)), 1, _ENOUGH))
