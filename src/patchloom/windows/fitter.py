"""Scoring a classifier, a regressor or a pretrained model on data that it did not train on."""

from dataclasses import replace
from typing import Any

import pandas as pd

from patchloom.data.lengths import describe_length
from patchloom.errors import InputError, listed
from patchloom.feedback import logger
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.datasets import read_faults
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.holdout import GIVEN, TEST_PARTS, Fitter, Holdout, announce_channels, check_channels
from patchloom.scoring.splits import Split, folds, hold_out, hold_out_groups
from patchloom.store.paths import are_paths
from patchloom.windows.estimator import WindowModel
from patchloom.windows.job import LABELLING, WindowJob, has_label_columns, read_labelled
from patchloom.windows.layouts.base import WindowLength
from patchloom.windows.pretrainer import Pretrainer

_UNGROUPED = "no group was held out, so this score may not carry over to other machines or people; give group"


class WindowFitter(Fitter[WindowModel, Dataset]):
    @property
    def sweep_score(self) -> str:
        return "accuracy" if self.template.has_classes else "mae"

    def read(self, data: Any, y: Any = None, groups: Any = None, *, test: bool = False) -> Dataset:
        if unused := [name for name in LABELLING if name in self.options and not has_label_columns(data, y)]:
            raise InputError(f"{listed(unused)} is for files, or for a table with its labels in a column")
        (dataset := read_labelled(data, y, groups, self.options)).check_labelled()
        if not test:
            logger.info(f"{len(dataset):,} cases in {len(dataset.recordings):,} recordings")
            dataset = self.template.training_data(dataset)
            announce_channels(dataset.recordings)
        return dataset

    def score(self, data: Dataset, holdout: Holdout[Dataset]) -> Evaluation:
        template, everything = self.template, data.part(data.segments)
        if holdout.test is not None:
            if template.layout_type(data).regular:
                check_channels(data.recordings, holdout.test.recordings)
            job = WindowJob(self.fit(everything, 1))
            return replace(job.score([job.answers(holdout.test)]), split=GIVEN)

        window, source = template.window_length(data), template.source()
        splits = _splits(data, holdout, window, template.has_classes)
        parts, notes = [], _lone_classes(data) if template.has_classes else []
        for done, split in enumerate(splits):
            # Every fit gets the window that the gap between the two sides was sized for.
            job = WindowJob(self.fit(data.part(split.train), len(splits) - done + holdout.refits, window=window.option))
            parts.append(job.answers(test := data.with_segments(split.test), own_split=True))
            notes += [] if source is None else _seen_by_init(source, test)
        tested = {label for part in parts for label in part.known["truth"]} if template.has_classes else set()
        if template.has_classes and (untested := set(data.labels) - tested):
            notes.append(f"class {listed(sorted(untested))} has no test data, so the score says nothing of it")
        if splits[0].by != "group":
            notes.append(_UNGROUPED)
        result = replace(job.score(parts, notes), split=_describe(data, splits, window))
        if holdout.refits:
            self.fit(everything, 1, window=window.option)
        return result


class PretrainingFitter(Fitter[Pretrainer, Dataset]):
    def read(self, data: Any, y: Any = None, groups: Any = None, *, test: bool = False) -> Dataset:
        if are_paths(data) or isinstance(data, pd.DataFrame):
            data = read_faults(data, **self.options)
        announce_channels((dataset := self.template.training_data(data, y, groups)).recordings)
        return dataset

    def score(self, data: Dataset, holdout: Holdout[Dataset]) -> Evaluation:
        holdout.refuse("pretraining is scored on one held-out part of its data", "test", "folds")
        window = self.template.window_length(data)
        split = _splits(data, holdout, window, stratify=False)[0]
        model = self.fit(data.with_segments(split.train), 1 + holdout.refits, window=window.samples)
        result = model.reconstruction(data.with_segments(split.test))
        if holdout.refits:
            self.fit(data, 1, window=window.samples)
        return replace(result, split=_describe(data, [split], window), notes=[])


def _splits(data: Dataset, holdout: Holdout[Dataset], window: WindowLength, stratify: bool) -> list[Split]:
    length, rate, _ = window
    if holdout.test_groups is not None:
        return [hold_out_groups(data, holdout.test_groups, length, rate)]
    if holdout.folds is not None:
        if len(splits := folds(data, holdout.folds, length, rate, stratify)) < holdout.folds:
            raise InputError(f"the data divides into only {len(splits)} parts, not {holdout.folds}; use fewer folds")
        return splits
    if (split := hold_out(data, TEST_PARTS, length, rate, stratify)) is None:
        raise InputError(f"the data is too short to hold a part out with a window of {length:,}; shorten the window")
    return [split]


def _seen_by_init(source: WindowModel, test: Dataset) -> list[str]:
    seen = source.predictor_.count_seen(source.predictor_.state.layout.corpus(test.recordings).signals)
    how = " without labels" if isinstance(source, Pretrainer) else ""
    return [f"the model given as init saw {seen:,} of the tested recordings{how}, which may flatter"] if seen else []


def _lone_classes(data: Dataset) -> list[str]:
    groups = data.segments.groupby("label")["group"].nunique()
    if not (groups == 1).any():
        return []
    return [f"class {listed(groups.index[groups == 1])} comes from one group only, and cannot be told from that group"]


def _describe(data: Dataset, splits: list[Split], window: WindowLength) -> str:
    by, test = splits[0].by, splits[0].test
    gap = f", with a gap of {describe_length(window.samples, window.rate)}" if by == "time" else ""
    if len(splits) > 1:
        return f"{len(splits)} folds by {by}{gap}"
    if by == "time":
        return f"a stretch held out by time{gap}"
    names = f" ({listed(sorted(test['group'].unique()))})" if by == "group" else ""
    return f"{test[by].nunique():,} of {data.segments[by].nunique():,} {by}s held out{names}"
