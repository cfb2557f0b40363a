"""What the classifier, the regressor and the pretrainer share: choosing a layout, and cutting data into windows."""

from collections import Counter
from concurrent.futures import Executor
from copy import copy
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from msgspec import structs

from patchloom.data.recording import as_floats
from patchloom.data.shaft import FAULTS, Shaft
from patchloom.data.windows import Corpus, Windows
from patchloom.errors import InputError, check_choice, listed
from patchloom.models.parallel import on_workers
from patchloom.models.sensor import Learned, SensorModel
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.datasets import has_a_case_per_row
from patchloom.reading.pieces import is_large
from patchloom.streaming.live import LiveStream
from patchloom.streaming.opening import joined_rows
from patchloom.windows.layout import WindowLayout, WindowLength, WindowOptions
from patchloom.windows.patch_layout import PatchLayout
from patchloom.windows.predictor import WindowPredictor, WindowState


class TrainingWindows(NamedTuple):
    layout: Any  # one of those in `WindowState`
    corpus: Corpus
    windows: Windows
    labels: np.ndarray


class WindowModel(WindowOptions, SensorModel[WindowPredictor]):
    _predictor_type = WindowPredictor
    _state_type: ClassVar[type[WindowState]] = WindowState
    _starts_from = ("pretrained", "classifier", "regressor")

    window_ = Learned[int]("layout.window")
    hop_ = Learned[int]("layout.hop")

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

    def with_shaft(self, **shaft: float) -> Self:
        """The same fitted model for a machine with another `rpm`, `bpfo`, `bpfi`, `bsf` or `ftf`."""
        other, state = copy(self), self._fitted.state
        for name in shaft:
            check_choice("an argument of with_shaft", name, Shaft._fields)
            if not getattr(state.layout.shaft, name) or (name == "rpm" and state.layout.speed_channel is not None):
                why = "reads it from a channel" if getattr(state.layout.shaft, name) else "was fitted without it"
                raise InputError(f"{name} is given, but the model {why}")
        layout = structs.replace(state.layout, shaft=Shaft.of(shaft).over(state.layout.shaft))
        if state.layout.sees_turns and not layout.sees_turns:
            trained = f"the model was trained near {state.layout.shaft.rpm:,.0f} rpm"
            raise InputError(f"{trained}, and its window cannot resolve {layout.shaft.rpm:g} rpm")
        state = structs.replace(state, layout=layout, speeds_varied=state.speeds_varied and "rpm" not in shaft)
        other.predictor_ = WindowPredictor(state, self.predictor_.network)
        return other

    def stream(self, count: int | None = None, *, state: Any = None, **options: Any) -> LiveStream:
        """Start a live stream, or go on from the file `state`. Options are those of `read` and of `with_shaft`.

        With `count`, that many streams run in step as one batch, and a chunk is (streams, channels, time).
        """
        if shaft := {name: options.pop(name) for name in Shaft._fields if name in options}:
            return self.with_shaft(**shaft).stream(count, state=state, **options)
        return super().stream(count, state=state, **options)

    def _has_a_case_per_row(self, X: Any) -> bool:
        return len(self.channels_) == 1 and not self.schema_.named and has_a_case_per_row(X)

    def _case_windows(self, X: Any) -> Windows:
        layout = self._fitted.state.layout
        X = X.to_numpy() if self._has_a_case_per_row(X) else X
        if isinstance(X, np.ndarray) and X.ndim == 2:
            X = X[:, None] if len(self.channels_) == 1 else X[None]
        if isinstance(X, np.ndarray) and X.ndim == 3 and len(X) and X.shape[2] == layout.window and layout.regular:
            layout.schema.check_count(X.shape[1], f"X, of shape {X.shape},")
            windows = Windows.of_cases(as_floats(X, "X"))
            layout.check_scale(windows.samples)
            self.predictor_.note_assumed_speed([])
        else:
            data = self.predictor_.cases(X)
            self.predictor_.note_assumed_speed(data.recordings)
            windows = layout.windows(layout.corpus(data.recordings), data.segments)
        if len(empty := np.flatnonzero(np.bincount(windows.case, windows.share_present()) == 0)):
            raise InputError(f"case {listed(empty, 5)} holds no values at all, so it has no answer; leave it out")
        return windows

    def embed(self, X: Any, executor: Executor | None = None) -> np.ndarray:
        """A vector for each case: (cases, features). A long case gets the mean of its windows."""
        if executor is not None:
            return on_workers(self, "embed", X, executor)
        return self._fitted.per_case(self._case_windows(X), embed=True)

    def annotate(self, recording: Any) -> pd.DataFrame:
        """A row for each window of one recording, with its `start` and `end` in the recording's own time."""
        predictor = self._fitted
        if is_large(recording) and predictor.state.layout.regular:
            return joined_rows(predictor.rows_in_pieces(Path(recording)))
        return predictor.table(Dataset([predictor.recording(recording)]), per_window=True).drop(columns="path")
