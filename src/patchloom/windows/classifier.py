"""Labels for sensor recordings."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from msgspec import structs
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score

from patchloom.data.labels import spelled_as
from patchloom.models.fitted import classes_of
from patchloom.reading.labelled.dataset import Dataset
from patchloom.scoring.operating_point import normal_class
from patchloom.windows.classes import Classes
from patchloom.windows.estimator import TrainingWindows
from patchloom.windows.fitted import FittedClassifier
from patchloom.windows.supervised import SupervisedModel


@dataclass(eq=False, repr=False, kw_only=True)
class Classifier(ClassifierMixin, SupervisedModel, FittedClassifier):
    """Labels windows of sensor data with a patch transformer, blended with the standard methods that suit the data.

    With `normal`, the class that means no fault, `miss_rate` is the most of the faults that may pass as normal.

    >>> time = np.arange(64)
    >>> X = np.sin([[time * speed + phase] for speed in (0.2, 0.8) for phase in range(10)])
    >>> model = Classifier(steps=40).fit(X, ["slow"] * 10 + ["fast"] * 10)
    >>> model.predict(X[[0, -1]]).tolist()
    ['slow', 'fast']
    """

    has_classes = True

    normal: Any = None
    miss_rate: float | None = None

    def _target(self, data: Dataset, cut: TrainingWindows) -> Classes:
        classes, numbers = classes_of(cut.labels)
        target = Classes(outputs=len(classes), labels=list(classes), counts=np.bincount(numbers).tolist())
        return structs.replace(
            target, normal=normal_class(classes, self.normal, self.miss_rate), miss_rate=self.miss_rate
        )

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, for a label of each case or of each row of a table."""
        labels = self._fitted.state.target.columns(self._answers(X, y))["label"]
        truth = spelled_as(pd.Series(np.ravel(y)), self.classes_.tolist()).tolist()
        return float(accuracy_score(truth, labels, sample_weight=sample_weight))
