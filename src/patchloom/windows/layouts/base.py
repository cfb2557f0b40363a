"""What a layout of windows does, whether its tokens are patches, bins or events."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from patchloom.data.lengths import Length
from patchloom.data.shaft import Shaft
from patchloom.data.windows import Corpus, Windows
from patchloom.errors import InputError
from patchloom.models.layout import Layout
from patchloom.models.options import SensorOptions
from patchloom.reading.labelled.dataset import Dataset
from patchloom.training.augment import Augmentation

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from patchloom.nn.networks.event_model import EventTransformer
    from patchloom.nn.networks.window_model import WindowTransformer
    from patchloom.training.loop import Plan


@dataclass(eq=False, repr=False)
class WindowOptions(SensorOptions):
    # The classifier and the regressor make these into options.
    causal = False
    history = "auto"  # type: Length
    max_tokens = 512
    bpfo = bpfi = bsf = ftf = None  # type: float | None
    has_classes: ClassVar[bool] = False

    window: Length = "auto"
    _: KW_ONLY
    hop: Length = "auto"
    mix_channels: bool = True
    align: str = "native"


class WindowLength(NamedTuple):
    samples: int
    rate: float | None  # at which they are counted
    option: Length  # the value of `window` that gives this length on any part of the data


class WindowLayout(Layout, frozen=True, kw_only=True):
    regular: ClassVar[bool] = False  # whether the data is evenly spaced samples
    has_bins: ClassVar[bool] = False
    uses_mixup: ClassVar[bool] = False

    window: int
    hop: int = 1
    whole_cases: bool = False  # each case is about one window, as in the UEA archive
    shaft: Shaft = Shaft()
    speed_channel: int | None = None
    speed_factor: float = 1.0  # from that channel's unit to rpm

    @classmethod
    def window_length(cls, options: WindowOptions, data: Dataset) -> WindowLength:
        """Only the lengths of the cases are looked at, so this can be settled before the data is split."""
        raise NotImplementedError

    @classmethod
    def choose(cls, options: WindowOptions, data: Dataset) -> Self:
        raise NotImplementedError

    def measured(self, options: WindowOptions, windows: Windows, rpm: float | None) -> Self:
        """With what depends on the training windows, such as each channel's mean and standard deviation."""
        raise NotImplementedError

    def holds_whole(self, data: Dataset) -> bool:
        """Whether every recording fits in one window."""
        raise NotImplementedError

    def build(self, outputs: int) -> WindowTransformer | EventTransformer:
        raise NotImplementedError

    def schedule(self, options: WindowOptions, count: int) -> tuple[Plan, int]:
        """The training plan and the batch size for `count` windows."""
        raise NotImplementedError

    def draw(
        self, windows: Windows, index: np.ndarray, augmentation: Augmentation, random: np.random.Generator
    ) -> Tensor:
        """A training batch of the network's input, on the CPU."""
        raise NotImplementedError

    @property
    def span(self) -> int:
        return self.window

    def check_regular(self, doing: str) -> None:
        if not self.regular:
            raise InputError(f"a model on bins or events cannot {doing}; give predict each recording whole")

    def windows(self, corpus: Corpus, segments: pd.DataFrame, reach_end: bool = True) -> Windows:
        return corpus.windows(segments, self.window, self.hop, reach_end)

    def count_windows(self, data: Dataset) -> int:
        """About how many windows the data has."""
        rows_per_sample = data.rows_per_sample(self.schema.rate)[data.segments["recording"]]
        spans = (data.segments["end"] - data.segments["start"]).to_numpy() / rows_per_sample
        return int(((spans - self.window).clip(min=0) // self.hop + 1).sum())

    def scaling(self, device: torch.device | str) -> Callable[[Tensor], Tensor]:
        """From float64 samples in the user's units to the network's input."""
        import torch

        mean, scale = torch.tensor(np.array([self.schema.mean, self.schema.scale]), device=device).unsqueeze(-1)
        return lambda x: (x - mean) / scale

    def run(
        self, function: Callable[..., Tensor], windows: Windows, device: torch.device | str, *extras: np.ndarray
    ) -> np.ndarray:
        """`function` of the network's input for every window, and of its row of each extra."""
        scaled = self.scaling(device)
        return self.apply(lambda x, *rows: function(scaled(x), *rows), windows, device, *extras)

    @property
    def sees_turns(self) -> bool:
        """Whether the shaft's speed is known, and a window resolves its revolutions."""
        turn = 60 * (self.schema.rate or 0) / (self.shaft.rpm or np.inf)
        return self.regular and 8 <= turn <= self.window / 2

    def shafts(self, windows: Windows) -> np.ndarray:
        """The `Shaft` of each window: that of its recording, with the model's values for what that lacks."""
        if windows.shafts is None:
            return np.tile(self.shaft, (len(windows), 1))
        found = windows.shafts[windows.shafts[:, 0].searchsorted(windows.low, "right") - 1, 1:]
        return np.where(found > 0, found, self.shaft)
