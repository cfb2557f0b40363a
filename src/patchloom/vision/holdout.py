"""Scoring an image classifier on photos that it did not train on."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from patchloom.errors import InputError, listed
from patchloom.feedback import logger
from patchloom.reading.labelled.photos import Photos, as_photos
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.holdout import GIVEN, TEST_PARTS, Fitter, Holdout
from patchloom.scoring.metrics import score_labels
from patchloom.scoring.splits import in_groups, photo_folds
from patchloom.vision.classifier import ImageClassifier
from patchloom.vision.job import ImageJob

_MOST_FOLDED = 5000  # photos
_UNGROUPED = "no group was held out, so near-copies of one scene on both sides would flatter this score"


class ImageFitter(Fitter[ImageClassifier, Photos]):
    def read(self, data: Any, y: Any = None, groups: Any = None, *, test: bool = False) -> Photos:
        if unused := set(self.options) - {"label", "group"}:
            raise InputError(f"{listed(sorted(unused))} is for recordings, but these are photos")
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
        elif holdout.folds or (photos.pixels is None and holdout.refits and len(photos) <= _MOST_FOLDED):
            splits = photo_folds(photos, holdout.folds or 5)
            split = f"{len(splits)} folds by {by}"
        else:
            splits, split = photo_folds(photos, TEST_PARTS)[:1], f"a quarter held out by {by}"
        if not splits:
            raise InputError("there are too few photos to hold any out for a score; give several of each class")
        tables = []
        for done, (train, test) in enumerate(splits):
            model, held = self.fit(photos[train], len(splits) - done + holdout.refits), photos[test]
            commonest, answers = photos.table["label"].iloc[train].mode()[0], model.predict_prepared(held)
            tables.append(held.table.assign(truth=held.table["label"], label=answers, baseline=commonest))
        scores = score_labels(pd.concat(tables, ignore_index=True), "images")
        result = replace(scores, split=split, unread=photos.unread)
        if not photos.grouped:
            result.notes.append(_UNGROUPED)
        if holdout.refits:
            self.fit(photos, 1)
        return result
