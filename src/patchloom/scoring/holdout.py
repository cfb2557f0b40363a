"""Fit a model and score it on data that it did not train on: what `patchloom fit` does."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from patchloom.data.lengths import describe_length
from patchloom.data.recording import Recording
from patchloom.data.schema import Schema
from patchloom.detection.metrics import evaluate_detector, faulty, normal_starts
from patchloom.errors import InputError, check_positive, listed
from patchloom.feedback import collected_notes
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.photos import Photos
from patchloom.scoring.evaluation import Evaluation, score_answers
from patchloom.scoring.splits import Split, folds, hold_out, hold_out_groups, in_groups, photo_folds
from patchloom.workflows.evaluating import answers_and_notes, evaluate, score_windows

_TEST_PARTS = 4  # a quarter of the labelled data is held out
_MOST_FOLDED = 5000  # photos
_TEST_SHARE = 0.2  # of a series, at its end


@dataclass(frozen=True)
class Protocol:
    """At most one way to test; with none, a part is held out."""

    test: Any = None  # a Dataset, or recordings for a forecaster
    test_groups: Sequence[str] | None = None
    folds: int | None = None
    refit: bool | None = None  # on all the data afterwards; by default unless the test data was named

    def __post_init__(self) -> None:
        if sum(way is not None for way in (self.test, self.test_groups, self.folds)) > 1:
            raise InputError("give only one of test, test-groups and folds")
        if self.folds is not None and (self.folds < 2 or self.refit is False):
            raise InputError("folds must be 2 or more, and the saved model is then always fitted on all the data")
        if self.test is not None and self.refit:
            raise InputError("separate test data is never trained on; leave out refit")

    @property
    def refits(self) -> bool:
        return self.test is None and self.test_groups is None if self.refit is None else self.refit


class Fitter:
    """Runs the fits of one command within one time limit. After Ctrl-C, `model` is the best one so far."""

    def __init__(self, template: Any, protocol: Protocol) -> None:
        self.template, self.protocol = template, protocol
        self.model: Any = None
        limit = template.time_limit
        self.deadline = None if limit is None else time.monotonic() + check_positive("time_limit", limit)

    def _fit(self, data: Any, fits_left: int, **settings: Any) -> Any:
        limit = None if self.deadline is None else max(1e-3, (self.deadline - time.monotonic()) / fits_left)
        model = clone(self.template).set_params(time_limit=limit, **settings)
        try:
            return model.fit(data)
        finally:
            if model.__sklearn_is_fitted__() and (self.model is None or model.stopped_ != "interrupted"):
                self.model = model.set_params(time_limit=self.template.time_limit)

    def windows(self, data: Dataset) -> Evaluation:
        """For a classifier or a regressor."""
        data, protocol, source = self.template.training_data(data), self.protocol, self.template.source()
        if protocol.test is not None:
            protocol.test.check_labelled()
            if not self.template.takes_events(data):
                _check_channels(data.recordings, protocol.test.recordings)
            model = self._fit(data, 1)
            return replace(score_windows(model, *answers_and_notes(model, protocol.test)), split="the test data given")

        window, rate = self.template.resolve_window(data)
        splits = self._splits(data, window, rate)
        # The gap was sized for this window. Whole cases need no gap, and keep their own automatic one.
        fixed = {} if self.template.window != "auto" or window >= max(map(len, data.recordings)) else {"window": window}
        if self.template.takes_events(data):  # their lengths are durations
            fixed = {"window": f"{window / rate!r}s"} if self.template.window == "auto" else {}
        tables, notes = [], _lone_classes(data) if self.template.kind == "classifier" else []
        for done, split in enumerate(splits):
            model = self._fit(data.part(split.train), len(splits) - done + protocol.refits, **fixed)
            answers, caveats = answers_and_notes(model, data.with_segments(split.test), own_split=True)
            tables.append(answers)
            notes += caveats
            if source is not None and (seen := source.trained_on(data.with_segments(split.test).recordings)):
                how = " without labels" if source.kind == "pretrained" else ""
                notes.append(f"the model given as init saw {seen:,} of the tested recordings{how}, which may flatter")
        answers = pd.concat(tables, ignore_index=True)
        if self.template.kind == "classifier" and (untested := set(data.labels) - set(answers["truth"])):
            notes.append(f"class {listed(sorted(untested))} has no test data, so the score says nothing of it")
        if splits[0].by != "group":
            notes.append(
                "no group was held out, so this score may not carry over to other machines or people; give group"
            )
        result = replace(score_windows(model, answers, notes), split=_describe(data, splits, window, rate))
        if protocol.refits:
            self._fit(data, 1, **fixed)
        return result

    def pretraining(self, data: Dataset) -> Evaluation:
        data = self.template.training_data(data)
        window, rate = self.template.resolve_window(data)
        split = self._splits(data, window, rate)[0]
        model = self._fit(data.with_segments(split.train), 1 + self.protocol.refits, window=window)
        result = model.reconstruction(data.with_segments(split.test))
        if self.protocol.refits:
            self._fit(data, 1, window=window)
        return replace(result, split=_describe(data, [split], window, rate), notes=[])

    def _splits(self, data: Dataset, window: int, rate: float | None) -> list[Split]:
        protocol, stratify = self.protocol, self.template.kind == "classifier"
        if protocol.test_groups is not None:
            return [hold_out_groups(data, protocol.test_groups, window, rate)]
        if protocol.folds is not None:
            splits = folds(data, protocol.folds, window, rate, stratify)
            if len(splits) < protocol.folds:
                raise InputError(
                    f"the data divides into only {len(splits)} parts, not {protocol.folds}; use fewer folds"
                )
            return splits
        split = hold_out(data, _TEST_PARTS, window, rate, stratify)
        if split is None:
            raise InputError(
                f"the data is too short to hold a part out with a window of {window:,}; shorten the window"
            )
        return [split]

    def forecasts(self, recordings: list[Recording]) -> Evaluation:
        if self.protocol.test is not None:
            _check_channels(recordings, self.protocol.test)
            result = self._fit(recordings, 1).evaluate_from(self.protocol.test)
            return replace(result, split="the test data given")
        horizon, rate = self.template.resolve_horizon(recordings)
        rows = [round(horizon * (each.rate / rate if rate and each.rate else 1)) for each in recordings]
        starts = [
            len(each) - max(round(len(each) * _TEST_SHARE), least) for each, least in zip(recordings, rows, strict=True)
        ]
        if max(start - 2 * least for start, least in zip(starts, rows, strict=True)) < 5:
            raise InputError(
                f"the data has {max(map(len, recordings)):,} samples, and a horizon of {horizon:,} needs more than "
                f"{3 * horizon + 4:,} to train, validate and test; shorten the horizon or give more data"
            )
        starts = [start if start > 0 else len(each) for each, start in zip(recordings, starts, strict=True)]
        fixed = {"horizon": horizon} if self.template.horizon == "auto" else {}
        heads = [each.head(start) for each, start in zip(recordings, starts, strict=True)]
        model = self._fit(heads, 1 + self.protocol.refits, **fixed)
        tested = [(each, start) for each, start in zip(recordings, starts, strict=True) if start < len(each)]
        result = model.evaluate_from(*map(list, zip(*tested, strict=True)))
        held = sum(len(each) - start for each, start in tested)
        if self.protocol.refits:
            self._fit(recordings, 1, **fixed)
        return replace(result, split=f"the last {describe_length(held, rate)}, held out by time")

    def photos(self, photos: Photos) -> Evaluation:
        """For an image classifier. A head trains in moments, so by default every photo is tested, in folds."""
        protocol, prepared = self.protocol, self.template.prepare(photos)
        if protocol.test is not None:
            result = evaluate(self._fit(prepared, 1), protocol.test)
            return replace(result, split="the test data given", unread=prepared.unread + result.unread)
        by = "group" if prepared.grouped else "photo"
        if protocol.test_groups is not None:
            tested = in_groups(prepared.table["group"], protocol.test_groups)
            splits, split = [(np.flatnonzero(~tested), np.flatnonzero(tested))], f"group {listed(protocol.test_groups)}"
        elif protocol.folds or (prepared.pixels is None and protocol.refits and len(prepared) <= _MOST_FOLDED):
            splits = photo_folds(prepared, protocol.folds or 5)
            split = f"{len(splits)} folds by {by}"
        else:
            splits, split = photo_folds(prepared, _TEST_PARTS)[:1], f"a quarter held out by {by}"
        if not splits:
            raise InputError("there are too few photos to hold any out for a score; give several of each class")
        tables, notes = [], []
        for done, (train, test) in enumerate(splits):
            model, held = self._fit(prepared[train], len(splits) - done + protocol.refits), prepared[test]
            commonest = prepared.table["label"].iloc[train].mode()[0]
            tables.append(
                held.table.assign(truth=held.table["label"], label=model.predict_prepared(held), baseline=commonest)
            )
        if not prepared.grouped:
            notes.append("no group was held out, so near-copies of one scene on both sides would flatter this score")
        result = score_answers(pd.concat(tables, ignore_index=True), "commonest class", "images")
        if protocol.refits:
            self._fit(prepared, 1)
        return replace(result, split=split, notes=notes, unread=prepared.unread)

    def detections(self, data: Dataset, normal: Sequence[str] | None) -> Evaluation:
        """Train on the normal running that each recording starts with, and score on all that follows."""
        data, lengths = data.with_rate(self.template.rate), normal_starts(data, normal)

        def heads(ends: list[int]) -> Dataset:
            part = Dataset([recording.head(end) for recording, end in zip(data.recordings, ends, strict=True) if end])
            part.read_options = data.read_options | ({"normal": list(normal)} if normal else {})
            return part

        settings = {"rpm": self.template.rpm or data.rpm}
        if (test := self.protocol.test) is not None:
            _check_channels(data.recordings, test.recordings)
            faulty(test, normal)  # refuses labels with no normal one, before the fit
            result = evaluate_detector(self._fit(heads(lengths), 1, **settings), test, normal)
            return replace(result, split="the test data given")
        starts = [round(length * (1 - _TEST_SHARE)) for length in lengths]
        with collected_notes() if self.protocol.refits else nullcontext():  # what is true of the saved model is said
            model = self._fit(heads(starts), 1 + self.protocol.refits, **settings)
        result = evaluate_detector(model, data, normal, starts)
        if self.protocol.refits:
            self._fit(heads(lengths), 1, **settings)
        after = ", and all from the first fault on" if lengths != list(map(len, data.recordings)) else ""
        return replace(result, split=f"the last fifth of the normal running{after}")


def _check_channels(training: list[Recording], test: list[Recording]) -> None:
    """Before the fit rather than after it."""
    schema = Schema.of(training)
    for recording in test:
        schema.conversions(recording)


def _lone_classes(data: Dataset) -> list[str]:
    groups = data.segments.groupby("label")["group"].nunique()
    if not (groups == 1).any():
        return []
    return [f"class {listed(groups.index[groups == 1])} comes from one group only, and cannot be told from that group"]


def _describe(data: Dataset, splits: list[Split], window: int, rate: float | None) -> str:
    by, test = splits[0].by, splits[0].test
    gap = f", with a gap of {describe_length(window, rate)}" if by == "time" else ""
    if len(splits) > 1:
        return f"{len(splits)} folds by {by}{gap}"
    if by == "time":
        return f"a stretch held out by time{gap}"
    names = f" ({listed(sorted(test['group'].unique()))})" if by == "group" else ""
    return f"{test[by].nunique():,} of {data.segments[by].nunique():,} {by}s held out{names}"
