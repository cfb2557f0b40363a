"""What a fitted detector does: it scores recordings and streams, for one machine or for a fleet."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import Executor
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from msgspec import structs

from patchloom.data.labels import label_key
from patchloom.detection.predictor import DetectorPredictor, DetectorState
from patchloom.errors import InputError, listed
from patchloom.feedback import few_notes
from patchloom.models.fitted_sensor import FittedSensorModel, Learned
from patchloom.models.parallel import on_workers
from patchloom.streaming.live import LiveStream
from patchloom.streaming.opening import joined_rows


class FittedDetector(FittedSensorModel[DetectorPredictor]):
    kind, _predictor_type, _state_type = "detector", DetectorPredictor, DetectorState

    supported_ = Learned[bool]("supported")  # whether there was enough normal data to count the false alarms

    @property
    def threshold_(self) -> float:
        return self.predictor_.state.threshold

    @threshold_.setter
    def threshold_(self, threshold: float) -> None:
        state = structs.replace(self.predictor_.state, threshold=float(threshold))
        self.predictor_ = self.predictor_.with_state(state)

    def describe(self) -> str:
        """The resolved lengths and the threshold, in words."""
        fleet = f", a normal for each of {len(self.machines_):,} machines" if self._fitted.state.machines else ""
        return f"{self.predictor_.state.layout.describe()}{fleet}: alarms above a score of {self.threshold_:.3g}"

    @property
    def machines_(self) -> list[str]:
        """Those that have a normal of their own; empty unless the model is a fleet's."""
        return list(self.predictor_.state.machines)

    def for_machine(self, machine: Any) -> Self:
        """A detector with only this machine's normal: for arrays, streams, and files that do not name it."""
        if not self._fitted.state.machines:
            raise InputError(
                "the model has one normal for all; fit or calibrate it with group for one for each machine"
            )
        own, other = self.predictor_.of_machine(machine), copy(self)
        identity = hashlib.sha256(f"{self.identity()} {label_key(machine)}".encode()).hexdigest()
        other.predictor_ = replace(own, saved_identity=identity)
        return other

    def stream(
        self, count: int | None = None, *, state: str | os.PathLike[str] | None = None, **options: Any
    ) -> LiveStream:
        """Start a live stream, or go on from the file `state`. Options are those of `read`.

        With `count`, that many streams run in step as one batch, and a chunk is (streams, channels, time).
        """
        if machines := self._fitted.state.machines:
            raise InputError(f"a stream is of one machine; name which of {listed(machines, 6)} it is")
        return self._open_stream(self._live_plan(), self.predictor_.state.layout.level_schema, count, state, **options)

    def _of_each_machine(self, data: Any, rows_of: Callable[[Any], pd.DataFrame], **options: Any) -> pd.DataFrame:
        """For a fleet, with each row's machine in a last column."""
        predictor = self._fitted
        tables = [(each, rows_of(each)) for each in predictor.machines_in(data, **options)]
        if not predictor.state.machines:
            return tables[0][1]
        column = predictor.state.labelling.get("group", "group")
        return joined_rows(rows.assign(**{column: each.series}) for each, rows in tables)

    def annotate(self, recording: Any) -> pd.DataFrame:
        """A row for each whole step: `start`, `end`, `score`, `alarm`, and the `channel` that scored highest.

        `score` is the highest of the members' columns, and alarms too where `sensor` is "dead" or "stuck". `present` is
        the share of the step's samples that hold data.
        """
        return self._of_each_machine(recording, lambda each: joined_rows(self.predictor_.tables(each)))

    def alarms(self, recording: Any, **options: Any) -> pd.DataFrame:
        """A row for each event: `start`, `end`, peak `score`, its `kind`, and the channels behind it.

        Options are those of `read`.
        """
        return self._of_each_machine(recording, lambda each: self.predictor_.alarms(each, **options), **options)

    def anomaly_score(self, X: Any, executor: Executor | None = None) -> Any:
        """For each sample, in time order, the score of the step that holds it; NaN where that step has no data.

        (channels, time) gives (time,), and (cases, channels, time) gives (cases, time). A list gives a list.
        """
        if executor is not None:
            return on_workers(self, "anomaly_score", X, executor, folders_are_recordings=True)
        if getattr(X, "ndim", 0) == 3 or (isinstance(X, list | tuple) and len(X) and not np.isscalar(X[0])):
            with few_notes():
                scores = [self.anomaly_score(case) for case in X]
            return np.array(scores) if isinstance(X, np.ndarray) else scores
        first, *others = self._fitted.machines_in(X)
        if others:
            raise InputError(f"the data holds {len(others) + 1:,} machines; give the rows of one, or use annotate")
        return self.predictor_.sample_scores(first).of("score")

    def predict(self, X: Any, executor: Executor | None = None) -> Any:
        """For each sample, True if its score is over `threshold_`, or if it has none: no data is never normal."""
        scores, threshold = self.anomaly_score(X, executor), self.threshold_
        return [~(case <= threshold) for case in scores] if isinstance(scores, list) else ~(scores <= threshold)
