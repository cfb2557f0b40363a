"""What the workflows ask of a detector: its rows, its score and its export."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from patchloom.detection.faults import machines_in, with_faults
from patchloom.detection.reports.metrics import score_alarms
from patchloom.models.job import Job, Request
from patchloom.models.sensor_job import SensorJob, with_path
from patchloom.reading.options import as_list
from patchloom.reading.pieces import is_large
from patchloom.scoring.evaluation import Evaluation
from patchloom.store.paths import are_paths

if TYPE_CHECKING:
    from patchloom.detection.detector import AnomalyDetector
    from patchloom.runtime.tracing import Trace
    from patchloom.streaming.deferred import Stream


class DetectionJob(SensorJob["AnomalyDetector"]):
    rows_per = ("step", "event")

    @cached_property
    def _machines(self) -> dict[str, DetectionJob]:
        return {}

    def configured(self, options: dict[str, Any]) -> Job[AnomalyDetector]:
        if (machine := options.pop("machine", None)) is None:
            return super().configured(options)
        return DetectionJob(self.model.for_machine(machine)).configured(options)

    def rows(self, files: list[Path], request: Request) -> Iterator[pd.DataFrame]:
        predictor = self.model.predictor_
        inputs: list[tuple[Any, Any]] = [(files[0], files[0])]
        if request.joined or predictor.state.machines or not is_large(files[0]):
            inputs = [(recording.source, recording) for recording in machines_in(self.read(files, request))]
        for source, data in inputs:
            machine = {predictor.state.labelling.get("group", "group"): data.series} if predictor.state.machines else {}
            per_step = request.per == "step"
            for table in (
                predictor.tables(data, **request.reading) if per_step else [predictor.alarms(data, **request.reading)]
            ):
                yield with_path(table.assign(**machine), source)

    def evaluate(self, data: Any, y: Any, groups: Any, options: dict[str, Any]) -> Evaluation:
        predictor, from_files = self.in_torch().predictor_, y is None and are_paths(data)
        trained = predictor.state.labelling
        defaults = {key: value for key, value in trained.items() if from_files or key == "normal"}
        if isinstance(data, pd.DataFrame):
            defaults |= {key: trained[key] for key in ("label", "group")[y is not None :] if trained.get(key) in data}
        if not predictor.state.machines and from_files and "group" in trained and self.model.group:
            del defaults["group"]  # a model for one machine of a fleet also takes files that do not name it
        options = defaults | predictor.reading() | options
        if from_files:  # files with no such column hold normal running, unless the caller named the column
            options["labelled"] = options.get("label") != trained.get("label")
        normal = as_list(options.pop("normal", None)) or None
        return score_alarms(predictor, with_faults(data, y, groups, options), normal)

    def open_stream(self, hop: str | None, key: str | None = None, **options: Any) -> Stream:
        """In a fleet, `key` names the machine."""
        if key is not None and self.model.machines_:
            if key not in self._machines:  # kept, so that each machine's streams share a plan
                self._machines[key] = DetectionJob(self.model.for_machine(key))
            return self._machines[key].open_stream(hop, **options)
        return super().open_stream(hop, **options)

    def export_trace(self) -> Trace:
        """The network alone. The scores and the alarms are made of its outputs and of the state in the metadata."""
        predictor = self.model.predictor_.on_cpu()
        _ = predictor.network  # an exported file is refused
        trace = next(iter(predictor.traces().values()))()
        return trace._replace(about={"channels": self.model.channels_, "rate": self.model.rate_, **trace.about})
