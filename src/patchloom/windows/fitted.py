"""What a fitted classifier, regressor or pretrained model does: it answers for cases, recordings and streams."""

from collections.abc import Sequence
from concurrent.futures import Executor
from copy import copy
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import pandas as pd
from msgspec import structs

from patchloom.data.recording import as_floats
from patchloom.data.shaft import Shaft
from patchloom.data.windows import Windows
from patchloom.errors import InputError, check_choice, listed
from patchloom.models.fitted_sensor import FittedSensorModel, Learned
from patchloom.models.parallel import on_workers
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.datasets import as_dataset, has_a_case_per_row
from patchloom.reading.pieces import is_large
from patchloom.reading.table import is_table
from patchloom.scoring.levels import as_levels
from patchloom.streaming.live import LiveStream
from patchloom.streaming.opening import joined_rows
from patchloom.windows.classes import Classes, ClassifierState
from patchloom.windows.predictor import WindowPredictor, WindowState
from patchloom.windows.values import RegressorState


class FittedWindowModel(FittedSensorModel[WindowPredictor]):
    _predictor_type = WindowPredictor
    _state_type: ClassVar[type[WindowState]] = WindowState

    window_ = Learned[int]("layout.window")
    hop_ = Learned[int]("layout.hop")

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
        other.predictor_ = self.predictor_.with_state(state)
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

    def _answers(self, X: Any, y: Any = None) -> np.ndarray:
        """For each case; or for each row of a table, if that is what the labels `y` were or are given for."""
        predictor = self._fitted
        per_row = is_table(X) and not self._has_a_case_per_row(X)
        if per_row and (predictor.state.per_instant if y is None else len(y) == len(X) > 1):
            return self._per_instant(X)
        return predictor.per_case(self._case_windows(X))

    def _per_instant(self, table: Any) -> np.ndarray:
        """Each row takes the answer of the window that is nearest to it."""
        predictor, layout = self.predictor_, self.predictor_.state.layout
        data = as_dataset(table, np.arange(len(table)), **predictor.reading())  # each row is a case with its number
        corpus, source = layout.corpus(data.recordings), data.segments["recording"].to_numpy()
        windows = layout.windows(corpus, Dataset(data.recordings).segments)
        marks = windows.start + predictor.state.target.place(layout.window)
        nearest = np.searchsorted((marks[1:] + marks[:-1]) / 2, corpus.spans(data.segments)[0])
        first, after = (np.searchsorted(windows.case, source, side) for side in ("left", "right"))
        rows = pd.Series(nearest.clip(first, after - 1), data.labels)
        rows = rows.reindex(range(len(table))).ffill().bfill()  # rows that reading left out take a neighbour's answer
        return predictor.answers(windows)[rows.to_numpy(np.int64)]


class FittedClassifier(FittedWindowModel):
    kind, _state_type = "classifier", ClassifierState

    @property
    def classes_(self) -> np.ndarray:
        return np.array(cast(Classes, self.predictor_.state.target).labels)

    def predict_proba(self, X: Any, executor: Executor | None = None) -> np.ndarray:
        """Calibrated probabilities, (cases, classes), in the order of `classes_`."""
        return on_workers(self, "predict_proba", X, executor) if executor else self._answers(X)

    def predict(self, X: Any, executor: Executor | None = None) -> np.ndarray:
        """A label for each case."""
        answers = self.predict_proba(X, executor)
        return self.predictor_.state.target.columns(answers)["label"]


class FittedRegressor(FittedWindowModel):
    kind, _state_type = "regressor", RegressorState

    def predict(self, X: Any, executor: Executor | None = None) -> np.ndarray:
        """A value for each case, in the labels' unit. If the label varied within windows, it is the newest value."""
        return on_workers(self, "predict", X, executor) if executor else self._answers(X)[:, 0]

    def predict_quantiles(self, X: Any, quantiles: Sequence[float] = (0.1, 0.5, 0.9)) -> np.ndarray:
        """`predict` at each of these levels, (cases, levels), from its errors on held-out data. 0.5 is `predict`."""
        return self._fitted.state.target.quantiles(self.predict(X), as_levels(quantiles))
