"""Numbers for sensor recordings."""

from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from torch import Tensor
from torch.nn import functional

from patchloom.data.lengths import Length
from patchloom.data.windows import Corpus, Windows
from patchloom.errors import InputError, check_choice
from patchloom.nn.window_model import WindowTransformer
from patchloom.reading.labelled.dataset import Dataset
from patchloom.store.configs import TokenizerChoice
from patchloom.training.augment import Augmentation
from patchloom.training.loop import Run, train
from patchloom.training.team import own_share
from patchloom.windows.model import WindowModel


class Regressor(RegressorMixin, WindowModel):
    """A patch transformer that gives a number for each window of sensor data.

    Where the label changes faster than the window, as a measured column does, `target` says what a window is to give:
    the label at its last sample ("end"), or the label's "mean" over it.

    >>> amplitude = np.linspace(1, 5, 40)
    >>> X = amplitude[:, None, None] * np.sin(np.arange(64) / 2)
    >>> Regressor(steps=100).fit(X, amplitude).score(X, amplitude) > 0.9
    True
    """

    kind = "regressor"
    _state = (*WindowModel._state, "target_mean_", "target_spread_", "label_varies_")

    target_mean_: float
    target_spread_: float
    label_varies_: bool  # within a window

    def __init__(
        self,
        window: Length = "auto",
        *,
        target: str = "end",
        hop: Length = "auto",
        patch: Length = "auto",
        stride: Length = "auto",
        tokenizer: TokenizerChoice = "auto",
        mix_channels: bool = True,
        align: str = "native",
        max_tokens: int = 512,
        causal: bool = False,
        history: Length = "auto",
        size: str = "auto",
        steps: int | str = "auto",
        init: Any = None,
        rate: float | None = None,
        rpm: float | None = None,
        random_state: int | None = 0,
        time_limit: float | None = None,
        device: str = "auto",
        progress: bool | None = None,
    ) -> None:
        super().__init__(
            window=window,
            hop=hop,
            patch=patch,
            stride=stride,
            tokenizer=tokenizer,
            mix_channels=mix_channels,
            align=align,
            max_tokens=max_tokens,
            causal=causal,
            history=history,
            size=size,
            steps=steps,
            init=init,
            rate=rate,
            rpm=rpm,
            random_state=random_state,
            time_limit=time_limit,
            device=device,
            progress=progress,
        )
        self.target = target

    @property
    def _answers_at_end(self) -> bool:  # type: ignore[override]
        return self.label_varies_ and self.target == "end"

    def predict(self, X: Any, executor: Executor | None = None) -> np.ndarray:
        """A value for each case, in the labels' unit. Of a label that varied within windows, it is the newest."""
        return self._on_workers("predict", X, executor) if executor else self._predicted(X)[:, 0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², for a label of each case or of each row of a table."""
        return float(r2_score(y, self._predicted(X, y)[:, 0], sample_weight=sample_weight))

    def _of_cases(self, results: np.ndarray, windows: Windows) -> np.ndarray:
        """A value that changes along a case is wanted for its end."""
        if not self._answers_at_end:
            return super()._of_cases(results, windows)
        order = np.lexsort((windows.share_present() > 0, windows.case))
        return results[order[np.flatnonzero(np.diff(windows.case, append=-1))]]

    def _rescaling(self) -> tuple[float, np.ndarray]:
        return self.target_spread_, np.array([self.target_mean_])

    def _columns(self, answers: np.ndarray) -> dict[str, np.ndarray]:
        return {"value": answers[:, 0]}

    def _take_head(self, head: torch.nn.Linear, weight: Tensor, bias: Tensor, source: Any) -> None:
        spread = self.target_spread_ or 1
        gain, offset = source.target_spread_ / spread, (source.target_mean_ - self.target_mean_) / spread
        if gain < 10 and abs(offset) < 10:  # else it is some other quantity
            super()._take_head(head, gain * weight, gain * bias + offset, source)

    def _varies(self, segments: pd.DataFrame, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Which segments go on from the one before, where together they are the runs of a measured column."""
        rows = segments["start"].to_numpy()[1:] == segments["end"].to_numpy()[:-1]  # a gap in time does not part them
        continues = rows & (np.diff(segments["recording"]) == 0)
        return continues & (np.median(end - start) < self.window_)

    def labelled_windows(self, corpus: Corpus, segments: pd.DataFrame) -> tuple[Windows, np.ndarray]:
        check_choice("target", self.target, ("end", "mean"))
        values = pd.to_numeric(segments["label"], errors="coerce").to_numpy(np.float64)
        if not np.isfinite(values).all():
            bad = segments["label"].iloc[np.isfinite(values).argmin()]
            raise InputError(f"the label {bad!r} is not a finite number; for classes use a Classifier (fit classify)")
        start, end = corpus.spans(segments)
        if not (continues := self._varies(segments, start, end)).any():
            return super().labelled_windows(corpus, segments.assign(label=values))

        # Its touching runs are one stretch, whose newest window is the one that a user acts on.
        first = np.flatnonzero(np.concatenate([[True], ~continues]))
        last = np.append(first[1:], len(segments)) - 1
        stretches = segments.iloc[first].assign(end=segments["end"].to_numpy()[last])
        windows = corpus.windows(stretches, self.window_, self.hop_, reach_end=True)
        if self.target == "end":  # a stretch shorter than the window must not see past its own end
            windows = replace(windows, start=np.minimum(windows.start, end[last][windows.case] - self.window_))
        windows = windows[windows.share_present() > 0]
        low, high = np.maximum(windows.start, windows.low), np.minimum(windows.start + self.window_, windows.high)
        # Each window is tied to its place, since moving it would change its target.
        fixed = Windows(windows.samples, self.window_, windows.start, low, high, first[windows.case], windows.events)
        if self.target == "end":
            order = np.argsort(start, kind="stable")
            return fixed, values[order[np.searchsorted(start[order], windows.start + self.window_) - 1]]
        steps = np.zeros((2, len(corpus.samples) + 1))
        for total, amount in zip(steps, (values - values[0], 1.0), strict=True):
            np.add.at(total, start, amount)
            np.subtract.at(total, end, amount)
        sums = np.pad(steps.cumsum(1).cumsum(1), ((0, 0), (1, 0)))
        total, count = sums[:, high] - sums[:, low]
        return fixed, values[0] + total / count.clip(min=1)

    def _train(
        self, data: Dataset, corpus: Corpus, windows: Windows, labels: np.ndarray, run: Run, random: np.random.Generator
    ) -> None:
        self.label_varies_ = bool(self._varies(data.segments, *corpus.spans(data.segments)).any())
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
