"""Fitting a model and scoring it on data that it did not train on. Each job subclasses `Fitter`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from sklearn.base import clone

from patchloom.data.recording import Recording
from patchloom.data.schema import Schema, commonest_channels
from patchloom.errors import InputError, check_positive, listed
from patchloom.feedback import logger
from patchloom.scoring.evaluation import Evaluation

TEST_PARTS = 4  # a quarter of the labelled data is held out
TEST_SHARE = 0.2  # of a series, at its end
GIVEN = "the test data given"


class Estimator(Protocol):
    stopped_: str | None

    def fit(self, X: Any) -> Self: ...

    def save(self, folder: Any) -> None: ...

    def __sklearn_is_fitted__(self) -> bool: ...


JobEstimator = TypeVar("JobEstimator", bound=Estimator)
Data = TypeVar("Data")


@dataclass(frozen=True)
class Holdout(Generic[Data]):
    """At most one way to test. With none, a part of the data is held out."""

    test: Data | None = None
    test_groups: Sequence[Any] | None = None
    folds: int | None = None
    refit: bool | None = None  # on all the data afterwards; by default, unless the test data was named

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

    def refuse(self, why: str, *ways: str) -> None:
        if given := [way for way in ways if getattr(self, way) is not None]:
            raise InputError(f"{why}; leave out {listed(given)}")


class Fitter(Generic[JobEstimator, Data]):
    """Fits copies of `template`, all within its time limit. After Ctrl-C, `model` is the best one so far.

    `options` say how to read files.
    """

    trains_on: ClassVar[str] = "data"

    def __init__(self, template: JobEstimator, options: dict[str, Any], separate_test: bool) -> None:
        self.template, self.options, self.separate_test = template, options, separate_test
        self.model: JobEstimator | None = None
        self._deadline: float | None = None

    @property
    def sweep_score(self) -> str:
        raise InputError("sweep takes a Classifier, a Regressor or a Forecaster")

    def read(self, data: Any, y: Any = None, groups: Any = None, *, test: bool = False) -> Data:
        """From whatever the estimator's `fit` takes. With `test`, the data is only to be scored on."""
        raise NotImplementedError

    def settled(self, data: Data, holdout: Holdout[Data]) -> Holdout[Data]:
        """The holdout, given any test part that the data names itself."""
        return holdout

    def score(self, data: Data, holdout: Holdout[Data]) -> Evaluation:
        """Fit, score, and refit if the holdout says so."""
        raise NotImplementedError

    def fit(self, data: Any, fits_left: float, **settings: Any) -> JobEstimator:
        """The time that is left is shared evenly among this fit and the others to come."""
        whole, now = getattr(self.template, "time_limit", None), time.monotonic()
        if whole is not None:
            self._deadline = self._deadline or now + check_positive("time_limit", whole)
            settings["time_limit"] = max(1e-3, (self._deadline - now) / fits_left)
        model = clone(self.template).set_params(**settings)
        try:
            return model.fit(data)
        finally:
            if model.__sklearn_is_fitted__() and (self.model is None or model.stopped_ != "interrupted"):
                self.model = model if whole is None else model.set_params(time_limit=whole)


def announce_channels(recordings: Sequence[Recording]) -> None:
    logger.info("channels: %s", listed(commonest_channels(recordings).channels, 40))


def check_channels(training: Sequence[Recording], test: Sequence[Recording]) -> None:
    """Refuse test data that the model could not read, before the fit rather than after it."""
    schema = Schema.of(training)
    for recording in test:
        schema.conversions(recording)
