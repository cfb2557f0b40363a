"""Scoring an image classifier or detector on photos that it did not train on."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from patchloom.errors import InputError, listed
from patchloom.feedback import collected_notes, logger
from patchloom.reading.labelled.inspections import as_inspection
from patchloom.reading.labelled.photos import Photos, as_photos
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.holdout import GIVEN, TEST_PARTS, Fitter, Holdout
from patchloom.scoring.splits import deal, in_groups, photo_folds, photo_units
from patchloom.vision.classifier import ImageClassifier
from patchloom.vision.inspection.detector import ImageAnomalyDetector
from patchloom.vision.inspection.metrics import BASELINE, score_inspection
from patchloom.vision.job import ImageJob, refuse_for_photos
from patchloom.vision.label_metrics import answer_columns, score_photos

_MOST_FOLDED = 5000  # photos
_UNGROUPED = "no group was held out, so near-copies of one scene on both sides would flatter this score"


class ImageFitter(Fitter[ImageClassifier, Photos]):
    def read(self, data: Any, y: Any = None, groups: Any = None, *, test: bool = False) -> Photos:
        refuse_for_photos(self.options, "label", "group")
        photos = as_photos(data, y, groups, **self.options)
        if not test:
            logger.info(f"{len(photos):,} photos in {photos.table['label'].nunique():,} classes")
        return photos

    def score(self, data: Photos, holdout: Holdout[Photos]) -> Evaluation:
        """Training a head is fast, so by default every photo is tested, in folds."""
        photos = self.template.prepare(data)
        if holdout.test is not None:
            result = ImageJob(self.fit(photos, 1).model_).evaluate(holdout.test, None, None, {})
            return replace(result, split=GIVEN, unread=photos.unread + result.unread)
        by = "group" if photos.grouped else "photo"
        if holdout.test_groups is not None:
            tested = in_groups(photos.table["group"], holdout.test_groups)
            splits, split = [(np.flatnonzero(~tested), np.flatnonzero(tested))], f"group {listed(holdout.test_groups)}"
        elif holdout.folds or (
            photos.pixels is None and holdout.refits and len(photos) <= min(_MOST_FOLDED, photos.features.most_kept)
        ):
            splits = photo_folds(photos, holdout.folds or 5)
            split = f"{len(splits)} folds by {by}"
        else:
            splits, split = photo_folds(photos, TEST_PARTS)[:1], f"a quarter held out by {by}"
        if not splits:
            raise InputError("there are too few photos to hold any out for a score; give several of each class")
        tables = []
        for done, (train, test) in enumerate(splits):
            model, held = self.fit(photos[train], len(splits) - done + holdout.refits), photos[test]
            answers = answer_columns(model.model_, model.prepared_proba(held))
            commonest = photos.table["label"].iloc[train].mode()[0]
            tables.append(held.table.assign(truth=held.table["label"], baseline=commonest, **answers))
        scores = score_photos(pd.concat(tables, ignore_index=True))
        result = replace(scores, split=split, unread=photos.unread)
        if not photos.grouped:
            result.notes.append(_UNGROUPED)
        if holdout.refits:
            self.fit(photos, 1)
        return result


class InspectionFitter(Fitter[ImageAnomalyDetector, Photos]):
    trains_on = "good photos"

    def read(self, data: Any, y: Any = None, groups: Any = None, *, test: bool = False) -> Photos:
        refuse_for_photos(self.options, "label", "group", "normal")
        photos = as_inspection(data, y, groups, scored=test, **self.options)
        if not test:
            logger.info(
                f"{photos.table['good'].sum():,} good photos and {(~photos.table['good']).sum():,} with defects"
            )
        return photos

    def settled(self, data: Photos, holdout: Holdout[Photos]) -> Holdout[Photos]:
        holdout.refuse("a detector of photos is scored on one held-out part", "folds")
        return replace(holdout, refit=bool(holdout.refit)) if data.table["test"].any() else holdout

    def score(self, data: Photos, holdout: Holdout[Photos]) -> Evaluation:
        """Defects are only scored. The good photos that are scored beside them are never trained on first."""
        photos = self.template.prepare(data)
        good, tested = (photos.table[name].to_numpy(bool) for name in ("good", "test"))
        split = GIVEN if holdout.test is not None else "the test folder"
        if holdout.test_groups is not None:
            tested, split = (
                in_groups(photos.table["group"], holdout.test_groups),
                f"group {listed(holdout.test_groups)}",
            )
        elif holdout.test is None and not tested.any():
            tested, units = np.zeros_like(good), photo_units(photos[np.flatnonzero(good)])
            tested[good] = deal(units, np.zeros(len(units), int), TEST_PARTS) == min(units.nunique(), TEST_PARTS) - 1
            tested &= (good & ~tested).any()
            split = f"a quarter of the good photos, held out by {'group' if photos.grouped else 'photo'}"
            split += " and every defect" * (not good.all())
        if not (good & ~tested).any():
            raise InputError("the test groups hold every good photo, which leaves nothing to train on")
        with collected_notes() if holdout.refits else nullcontext():  # the notes on the saved model are enough
            model = self.fit(photos[np.flatnonzero(good & ~tested)], 1)
        test = holdout.test if holdout.test is not None else photos[np.flatnonzero(tested | ~good)]
        if len(test):
            result = replace(score_inspection(model.model_, test), split=split)
        else:
            result = Evaluation({"false_alarms": np.nan}, BASELINE, {}, 0, "images", split="none could be held out")
        if good.all() and holdout.test is None:
            result.notes.append("there are no defects to score on; evaluate on some to see how many are caught")
        if holdout.refits:
            self.fit(photos[np.flatnonzero(good)], 1)
        return replace(result, unread=list(dict.fromkeys(photos.unread + result.unread)))
