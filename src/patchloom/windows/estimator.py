"""What the classifier, the regressor and the pretrainer share: choosing a layout, and cutting data into windows."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from msgspec import structs

from patchloom.data.shaft import FAULTS, Shaft
from patchloom.data.windows import Corpus, Windows
from patchloom.errors import InputError
from patchloom.models.sensor import SensorModel
from patchloom.reading.labelled.dataset import Dataset
from patchloom.windows.fitted import FittedWindowModel
from patchloom.windows.layouts.base import WindowLayout, WindowLength, WindowOptions
from patchloom.windows.layouts.patches import PatchLayout
from patchloom.windows.predictor import WindowPredictor


class TrainingWindows(NamedTuple):
    layout: Any  # one of those in `WindowState`
    corpus: Corpus
    windows: Windows
    labels: np.ndarray


class WindowModel(WindowOptions, SensorModel[WindowPredictor], FittedWindowModel):
    _starts_from = ("pretrained", "classifier", "regressor")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        return tags

    @property
    def n_features_in_(self) -> int:
        """As scikit-learn counts them: the second axis of X, or else the channels."""
        return self.predictor_.state.features or len(self.channels_)

    def training_data(self, X: Any, y: Any = None, groups: Any = None, **options: Any) -> Dataset:
        raise NotImplementedError

    def layout_type(self, data: Dataset) -> type[WindowLayout]:
        return PatchLayout

    def window_length(self, data: Dataset) -> WindowLength:
        if (source := self.source()) is not None:
            return WindowLength(source.window_, source.rate_, self.window)
        return self.layout_type(data).window_length(self, data)

    def labelled_windows(
        self, layout: WindowLayout, corpus: Corpus, segments: pd.DataFrame
    ) -> tuple[Windows, np.ndarray]:
        """The windows that are trained or scored, and the label of each."""
        windows = layout.windows(corpus, segments, reach_end=layout.whole_cases)
        windows = windows[windows.share_present() > 0]
        return windows, segments["label"].to_numpy()[windows.case]

    def _training_windows(self, data: Dataset, earlier: WindowPredictor | None) -> TrainingWindows:
        if self.history != "auto" and not self.causal:
            raise InputError("history is for a causal model: give causal too")
        layout: WindowLayout
        if earlier is None:
            layout = self.layout_type(data).choose(self, data)
        else:
            layout = self.inherit(earlier.state.layout, data.recordings, window=earlier.state.layout.window)
        window, stride = layout.window, layout.architecture.stride
        hop = self.samples("hop", stride if self.causal else max(1, window // 2), layout.schema.rate, data.rpm)
        if self.causal and hop % stride:
            raise InputError(f"a causal model's hop must be whole strides of {stride:,}, not {hop:,}")
        shaft = self._usual_shaft(data.whole or data).over(layout.shaft)
        layout = structs.replace(layout, hop=hop, whole_cases=layout.holds_whole(data), shaft=shaft)
        corpus = layout.corpus(data.recordings)
        windows, labels = self.labelled_windows(layout, corpus, data.segments)
        if len(windows) < 2:
            raise InputError(f"the data gives {len(windows)} windows of {window:,} samples; use a shorter window")
        # Inherited weights expect the scaling that they were trained with.
        return TrainingWindows(layout if earlier else layout.measured(self, windows, data.rpm), corpus, windows, labels)

    def _usual_shaft(self, data: Dataset) -> Shaft:
        """The options, or else the median speed and the commonest bearing of the recordings."""
        given = Shaft.of({name: getattr(self, name) for name in FAULTS} | {"rpm": self.fixed_rpm})
        bearings = Counter(recording.shaft[1:] for recording in data.recordings if any(recording.shaft[1:]))
        return given.over(Shaft(data.rpm or 0, *max(bearings, key=bearings.__getitem__, default=())))
