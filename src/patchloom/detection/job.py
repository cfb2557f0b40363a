"""What the workflows ask of a detector: its rows, its split and its score."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchloom.detection.detector import AnomalyDetector
from patchloom.detection.faults import faulty, machines_in, normal_starts, with_faults
from patchloom.detection.metrics import score_alarms
from patchloom.errors import InputError
from patchloom.feedback import collected_notes
from patchloom.models.job import ExportPlan, Job, Request
from patchloom.models.sensor_job import SensorJob, with_path
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.options import as_list
from patchloom.reading.pieces import is_large
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.holdout import GIVEN, TEST_SHARE, Fitter, Holdout, announce_channels, check_channels
from patchloom.store.paths import are_paths


class DetectionJob(SensorJob[AnomalyDetector]):
    rows_per = ("step", "event")

    def configured(self, options: dict[str, Any]) -> "Job[AnomalyDetector]":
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
        predictor, from_files = self.model.predictor_, y is None and are_paths(data)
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

    def export_plan(self) -> ExportPlan:
        raise InputError("a detector keeps state from step to step, which ONNX cannot hold; run it with stream")


class DetectionFitter(Fitter[AnomalyDetector, Dataset]):
    """Trains on the normal running that each recording starts with, and scores on all that follows."""

    trains_on = "normal running"

    def read(self, data: Any, y: Any = None, groups: Any = None, *, test: bool = False) -> Dataset:
        options = {name: value for name, value in self.options.items() if name != "normal"}
        options = ({"group": self.template.group} if self.template.group else {}) | options
        if y is None and are_paths(data):  # beside test data, the training files need not have the label column
            options["labelled"] = test or not self.separate_test
        dataset = with_faults(data, y, groups, options).with_rate(self.template.rate)
        if not test:
            announce_channels(dataset.recordings)
        return dataset

    def score(self, data: Dataset, holdout: Holdout[Dataset]) -> Evaluation:
        holdout.refuse("a detector is tested on what follows its normal running", "test_groups", "folds")
        normal = as_list(self.options.get("normal")) or None
        lengths, rpm = normal_starts(data, normal), self.template.fixed_rpm or data.rpm

        def heads(ends: list[int]) -> Dataset:
            kept = [recording.head(end) for recording, end in zip(machines_in(data), ends, strict=True) if end]
            part = Dataset([replace(each, series=None) for each in kept], groups=[each.series for each in kept])
            part.read_options = data.read_options | ({"normal": normal} if normal else {})
            return part

        if (test := holdout.test) is not None:
            check_channels(data.recordings, test.recordings)
            faulty(test, normal)  # refuses labels with no normal one, before the fit
            return replace(score_alarms(self.fit(heads(lengths), 1, rpm=rpm).predictor_, test, normal), split=GIVEN)
        starts = self._test_starts(data, lengths)
        members = (
            {"members": "snapshot"} if self.template.bursts_in(machines_in(heads(lengths))) else {}
        )  # for both fits
        with collected_notes() if holdout.refits else nullcontext():  # only notes on the saved model are shown
            model = self.fit(heads(starts), 1 + holdout.refits, rpm=rpm, **members)
        result = score_alarms(model.predictor_, data, normal, starts)
        if holdout.refits:
            self.fit(heads(lengths), 1, rpm=rpm)
        after = ", and all from the first fault on" if lengths != list(map(len, data.recordings)) else ""
        return replace(result, split=f"the last fifth of the normal running{after}")

    def _test_starts(self, data: Dataset, lengths: list[int]) -> list[int]:
        """The last fifth of each one's normal running; of snapshots in a file each, the last fifth of the files."""
        recordings = machines_in(data)
        bursts = self.template.bursts_in([each.head(end) for each, end in zip(recordings, lengths, strict=True) if end])
        if bursts is None or 2 * bursts[0] < np.median(lengths):
            return [round(length * (1 - TEST_SHARE)) for length in lengths]
        machines = [each.series for each in recordings]
        files = pd.DataFrame({"normal": np.array(lengths) > 0}).groupby(pd.factorize(pd.Series(machines))[0])["normal"]
        return np.where(files.cumsum() <= (files.transform("sum") * (1 - TEST_SHARE)).round(), lengths, 0).tolist()
