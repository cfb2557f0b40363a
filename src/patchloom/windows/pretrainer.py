"""Learning from recordings that have no labels."""

from typing import Any, NoReturn

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from patchloom.data.lengths import Length
from patchloom.data.windows import Corpus, Windows
from patchloom.errors import InputError
from patchloom.models.sensor import SensorModel
from patchloom.nn.tokenizers.features import patch_features
from patchloom.nn.window_model import WindowTransformer
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.datasets import as_dataset
from patchloom.scoring.evaluation import Evaluation
from patchloom.store.configs import AdaptiveConfig, TokenizerChoice, tokenizer_config
from patchloom.training.augment import SENSOR_VARIATION
from patchloom.training.loop import Run, train
from patchloom.training.team import own_share
from patchloom.windows.masking import masked_patches
from patchloom.windows.model import WindowModel


class Pretrainer(WindowModel):
    """Hides patches of each window, and learns to describe them from the rest.

    The result gives embeddings, and is a start for a `Classifier` or a `Regressor` as their `init`.

    >>> from patchloom import Classifier
    >>> X = np.sin([[np.arange(64) * speed + phase] for speed in (0.2, 0.8) for phase in range(10)])
    >>> start = Pretrainer(steps=20).fit(X)
    >>> Classifier(init=start, steps=20).fit(X[::5], ["slow", "slow", "fast", "fast"]).predict(X[-1:]).tolist()
    ['fast']
    """

    kind = "pretrained"
    _tokenizers = SensorModel._tokenizers
    causal, history = False, "auto"

    def __init__(
        self,
        window: Length = "auto",
        *,
        hop: Length = "auto",
        patch: Length = "auto",
        stride: Length = "auto",
        tokenizer: TokenizerChoice = "auto",
        mix_channels: bool = True,
        align: str = "native",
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
        self.window = window
        self.hop = hop
        self.patch = patch
        self.stride = stride
        self.tokenizer = tokenizer
        self.mix_channels = mix_channels
        self.align = align
        self.size = size
        self.steps = steps
        self.init = init
        self.rate = rate
        self.rpm = rpm
        self.random_state = random_state
        self.time_limit = time_limit
        self.device = device
        self.progress = progress

    def training_data(self, X: Any, y: Any = None, groups: Any = None) -> Dataset:
        """Labels are ignored. Where there are some, they still say which stretches to use."""
        data = as_dataset(X, y, groups).with_rate(self.rate)
        data.segments = data.segments.assign(label=0)
        return data

    def takes_events(self, data: Dataset) -> bool:
        return False

    def _rescaling(self) -> NoReturn:
        raise InputError("a pretrained model gives only embeddings; fit a classifier or a regressor with it as init")

    def _stepping(self) -> NoReturn:
        self._rescaling()

    def _train(
        self, data: Dataset, corpus: Corpus, windows: Windows, labels: np.ndarray, run: Run, random: np.random.Generator
    ) -> None:
        if isinstance(tokenizer_config(self.architecture_["tokenizer"]), AdaptiveConfig):
            raise InputError("pretraining hides patches at fixed places, so they cannot be adaptive")
        if self._tokens(self.window_) < 2:
            raise InputError("pretraining needs at least two patches in a window; use a shorter patch")
        self.groups_ = []  # it never saw their labels
        network, plan, batch = self._start(len(self.channels_) * patch_features(self.patch_), len(windows))
        draw, own = self._drawing(network, SENSOR_VARIATION, random), windows[own_share(len(windows))]

        def next_loss(network: WindowTransformer) -> Tensor:
            x = draw(own, random.integers(len(own), size=batch))
            guess, truth, _ = masked_patches(network, x, self.patch_, random)
            return (guess - truth).square().sum() / max(1, truth.numel())

        self.network_ = train(network, next_loss, plan, run)

    @torch.no_grad()
    def reconstruction(self, data: Dataset) -> Evaluation:
        """The error in describing hidden patches, beside taking the mean of the patches that are shown."""
        self.check_fitted()
        data = self.training_data(data)
        windows = self.labelled_windows(self._corpus(data.recordings, self.window_), data.segments)[0].evenly(5000)
        if not len(windows):
            raise InputError("the data holds no values")
        scaled, random, sums = self._scaling(self.network_), np.random.default_rng(0), pd.Series(0.0, range(3))
        for some in windows.in_batches(2**18):
            x = scaled(torch.from_numpy(some.take()).to(self.network_.head.weight.device))
            guess, truth, usual = masked_patches(self.network_, x, self.patch_, random)
            sums += [float((guess - truth).square().sum()), float((usual - truth).square().sum()), truth.numel()]
        own, baseline, _ = sums / sums[2]
        result = Evaluation({"mse": own}, "mean of the shown patches", {"mse": baseline}, len(windows), "windows")
        if seen := self.trained_on(data.recordings):
            result.notes.append(f"{seen:,} of these {len(data.recordings):,} recordings were trained on")
        return result
