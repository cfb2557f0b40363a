"""Scoring a detector on what follows the normal running that it trained on."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from patchloom.detection.detector import AnomalyDetector
from patchloom.detection.faults import faulty, machines_in, normal_starts, with_faults
from patchloom.detection.reports.metrics import score_alarms
from patchloom.feedback import collected_notes
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.options import as_list
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.holdout import GIVEN, TEST_SHARE, Fitter, Holdout, announce_channels, check_channels
from patchloom.store.paths import are_paths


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
