"""Numbers for sensor recordings."""

from concurrent.futures import Executor
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import RegressorMixin
from torch import Tensor
from torch.nn import functional

from patchloom.data.dataset import Dataset
from patchloom.data.windows import Corpus, Windows
from patchloom.errors import InputError
from patchloom.nn.window_model import WindowTransformer
from patchloom.tasks.windowed import WindowModel
from patchloom.training.augment import Augmentation
from patchloom.training.loop import Run, train
from patchloom.training.team import own_share


class Regressor(RegressorMixin, WindowModel):
    """A patch transformer that gives a number for each window of sensor data.

    Where the label changes faster than the window, as a measured column does, a window's target is its mean.

    >>> amplitude = np.linspace(1, 5, 40)
    >>> X = amplitude[:, None, None] * np.sin(np.arange(64) / 2)
    >>> Regressor(steps=100).fit(X, amplitude).score(X, amplitude) > 0.9
    True
    """

    kind = "regressor"
    _state = (*WindowModel._state, "target_mean_", "target_spread_")

    target_mean_: float
    target_spread_: float

    def predict(self, X: Any, executor: Executor | None = None) -> np.ndarray:
        """A value for each case, in the labels' unit."""
        return self._on_workers("predict", X, executor) if executor else self._per_case(X, self._answers)[:, 0]

    def _rescaling(self) -> tuple[float, np.ndarray]:
        return self.target_spread_, np.array([self.target_mean_])

    def _columns(self, answers: np.ndarray) -> dict[str, np.ndarray]:
        return {"value": answers[:, 0]}

    def _take_head(self, head: torch.nn.Linear, weight: Tensor, bias: Tensor, source: Any) -> None:
        spread = self.target_spread_ or 1
        gain, offset = source.target_spread_ / spread, (source.target_mean_ - self.target_mean_) / spread
        if gain < 10 and abs(offset) < 10:  # else it is some other quantity
            super()._take_head(head, gain * weight, gain * bias + offset, source)

    def labelled_windows(self, corpus: Corpus, segments: pd.DataFrame) -> tuple[Windows, np.ndarray]:
        values = pd.to_numeric(segments["label"], errors="coerce").to_numpy(np.float64)
        if not np.isfinite(values).all():
            bad = segments["label"].iloc[np.isfinite(values).argmin()]
            raise InputError(f"the label {bad!r} is not a finite number; for classes use a Classifier (fit classify)")
        start, end = corpus.spans(segments)
        continues = (start[1:] == end[:-1]) & (np.diff(segments["recording"]) == 0)
        if not continues.any() or np.median(end - start) >= self.window_:
            return super().labelled_windows(corpus, segments.assign(label=values))

        # A measured column: its touching runs are one stretch, and each window takes the mean over it.
        first = np.flatnonzero(np.concatenate([[True], ~continues]))
        last = np.append(first[1:], len(segments)) - 1
        stretches = segments.iloc[first].assign(end=segments["end"].to_numpy()[last])
        windows = super().labelled_windows(corpus, stretches)[0]
        steps = np.zeros((2, len(corpus.samples) + 1))
        for total, amount in zip(steps, (values - values[0], 1.0), strict=True):
            np.add.at(total, start, amount)
            np.subtract.at(total, end, amount)
        sums = np.pad(steps.cumsum(1).cumsum(1), ((0, 0), (1, 0)))
        low, high = np.maximum(windows.start, windows.low), np.minimum(windows.start + self.window_, windows.high)
        total, count = sums[:, high] - sums[:, low]
        # Each window is tied to its place, since moving it would change its target.
        fixed = Windows(windows.samples, self.window_, windows.start, low, high, first[windows.case], windows.events)
        return fixed, values[0] + total / count.clip(min=1)

    def _train(
        self, data: Dataset, corpus: Corpus, windows: Windows, labels: np.ndarray, run: Run, random: np.random.Generator
    ) -> None:
        self.target_mean_, self.target_spread_ = float(labels.mean()), float(labels.std())
        network, plan, batch = self._start(1, len(windows))
        targets = torch.tensor((labels - self.target_mean_) / (self.target_spread_ or 1)).to(network.head.weight)
        # No gain, offset or stretch: amplitude, level and speed are what a regressor is asked for.
        draw = self._drawing(network, Augmentation(share=0.5, shift=0.05), random)
        own = np.arange(len(windows))[own_share(len(windows))]

        def next_loss(network: WindowTransformer) -> Tensor:
            index = own[random.integers(len(own), size=batch)]
            return functional.mse_loss(network(draw(windows, index))[:, 0], targets[index])

        self.network_ = train(network, next_loss, plan, run)
