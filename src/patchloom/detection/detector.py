"""Alarms for whatever is unlike normal running."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from msgspec import structs

from patchloom.data.lengths import Length
from patchloom.data.recording import Recording
from patchloom.data.schema import Schema
from patchloom.detection.calibration import measure_normal
from patchloom.detection.faults import normal_starts
from patchloom.detection.layout import HELD_OUT, DetectorLayout
from patchloom.detection.predictor import DetectorPredictor, DetectorState, new_network
from patchloom.detection.thresholds import Tolerance
from patchloom.detection.training import automatic_steps, train_next_patch
from patchloom.detection.traits import MEMBERS
from patchloom.devices import resolve_device
from patchloom.errors import InputError
from patchloom.feedback import few_notes
from patchloom.members.member import TRANSFORMER, member_names
from patchloom.models.parallel import on_workers
from patchloom.models.predictor import remember
from patchloom.models.sensor import Learned, SensorModel
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.datasets import read_faults
from patchloom.reading.options import ReadOptions
from patchloom.reading.recordings import as_recordings
from patchloom.reading.table import is_table
from patchloom.store.paths import are_paths
from patchloom.streaming.opening import joined_rows


@dataclass(eq=False, repr=False)
class AnomalyDetector(SensorModel[DetectorPredictor]):
    """Learns normal running without labels, and scores each step's shape and level against it.

    Shape is the error of a causal transformer that predicts the next patch. `false_alarms` is a rate ("1/day") or a
    share of the time (0.01), and `history` is how far back a token attends.

    >>> signal = np.sin(np.arange(4000) / 5) + np.random.default_rng(0).normal(0, 0.1, 4000)
    >>> model = AnomalyDetector(rate=100, steps=30).fit(signal[:3000])
    >>> model.alarms(np.append(signal[3000:3800], 3 * signal[3800:]))["start"].tolist()
    [8.0]
    """

    kind, _starts_from = "detector", ("detector",)
    _predictor_type, _state_type = DetectorPredictor, DetectorState

    false_alarms: str | float = "auto"
    _: KW_ONLY
    history: Length = "auto"
    members: str | Sequence[str] = "auto"
    align: str = "native"

    supported_ = Learned[bool]("supported")  # whether there was enough normal data to count the false alarms

    @property
    def threshold_(self) -> float:
        return self.predictor_.state.threshold

    @threshold_.setter
    def threshold_(self, threshold: float) -> None:
        state = structs.replace(self.predictor_.state, threshold=float(threshold))
        self.predictor_ = DetectorPredictor(state, self.predictor_.network)

    def describe(self) -> str:
        """The resolved lengths and the threshold, in words."""
        return f"{self._fitted.state.layout.describe_lengths()}: alarms above a score of {self.threshold_:.3g}"

    def fit(self, X: Any, y: None = None) -> Self:
        """Train on normal running: a table, a file, a recording or a (channels, time) array, or a list of them.

        Each counts up to its first labelled fault. The last quarter of that is held out of the network's training,
        to set the threshold.
        """
        if y is not None:
            raise InputError("an AnomalyDetector learns from normal running alone; pass no y")
        with self._fitting() as run:
            members, device = member_names(self.members, list(MEMBERS)) or list(MEMBERS), resolve_device(self.device)
            recordings, earlier = _normal_recordings(X, {"rate": self.rate}, {}), self.earlier()
            if earlier is None:
                schema = replace(Schema.of(recordings, self.align == "native"), causal=True)
                schema.name_odd_ones(recordings)
                layout = DetectorLayout.choose(self, schema, recordings, self.fixed_rpm or getattr(X, "rpm", None))
            else:
                layout = self.inherit(earlier.state.layout, recordings)
            tolerance, (layout, corpus) = self._tolerance(layout), layout.measured(recordings)
            cuts, network = (np.diff(corpus.offsets) * (1 - HELD_OUT)).astype(np.int64), new_network(layout).to(device)
            if earlier is not None:
                network.load_state_dict(earlier.network.state_dict())
            if TRANSFORMER in members:
                tokens = cuts.sum() * corpus.samples.shape[1] // network.shape.stride
                steps = self.training_steps(automatic_steps(tokens))
                network = train_next_patch(network, corpus, cuts, layout.scaling(device), steps, run)
            normal = measure_normal(network.eval(), layout, corpus, cuts, tolerance, members)
            seen = remember(layout, corpus.signals, earlier)
            labelling = X.read_options if isinstance(X, Dataset) else {}
            state = DetectorState(layout=layout, seen=seen, labelling=labelling, **normal._asdict())
            self.predictor_ = DetectorPredictor(state, network)
        return self

    def calibrate(self, normal: Any) -> Self:
        """Adopt the normal running of another machine or operating point, in place of the old. Nothing is trained."""
        state, network = self._fitted.state, self._fitted.network
        tolerance = self._tolerance(state.layout)
        layout, corpus = state.layout.measured(_normal_recordings(normal, self.predictor_.reading(), state.labelling))
        cuts = np.zeros(len(corpus.signals), np.int64)
        measured = measure_normal(network, layout, corpus, cuts, tolerance, list(state.members))
        seen = remember(layout, corpus.signals, self.predictor_)
        state = structs.replace(state, layout=layout, seen=seen, **measured._asdict())
        self.predictor_ = DetectorPredictor(state, network)
        return self

    def _tolerance(self, layout: DetectorLayout) -> Tolerance:
        rate = layout.schema.rate
        return Tolerance.parse(self.false_alarms, layout.architecture.stride / rate if rate else None)

    def annotate(self, recording: Any) -> pd.DataFrame:
        """A row for each whole step: `start`, `end`, `score`, `alarm`, and the `channel` that scored highest.

        `score` is the larger of `level` and `shape`, and alarms too where `sensor` is "dead" or "stuck". `present` is
        the share of the step's samples that hold data.
        """
        return joined_rows(self._fitted.tables(recording))

    def alarms(self, recording: Any, **options: Any) -> pd.DataFrame:
        """A row for each event: `start`, `end`, peak `score`, its `kind`, and each channel's share of it.

        Options are those of `read`.
        """
        return self._fitted.alarms(recording, **options)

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
        return self._fitted.sample_scores(X).scores

    def predict(self, X: Any, executor: Executor | None = None) -> Any:
        """For each sample, True if its score is over `threshold_`, or if it has none: no data is never normal."""
        scores, threshold = self.anomaly_score(X, executor), self.threshold_
        return [~(case <= threshold) for case in scores] if isinstance(scores, list) else ~(scores <= threshold)


def _normal_recordings(data: Any, options: dict[str, Any], labelling: dict[str, Any]) -> list[Recording]:
    """Files and tables are read as `fit detect` reads them, so that what they label as a fault is not learned."""
    if isinstance(data, list | tuple) and not are_paths(data) and any(map(is_table, data)):
        with few_notes():
            return [recording for item in data for recording in _normal_recordings(item, options, labelling)]
    if are_paths(data) or is_table(data):
        data = read_faults(data, labelling.get("label"), labelled=False, **options)
    if isinstance(data, Dataset):
        lengths = normal_starts(data, labelling.get("normal"))
        data = [recording.head(length) for recording, length in zip(data.recordings, lengths, strict=True) if length]
    return as_recordings(data, ReadOptions(**options))
