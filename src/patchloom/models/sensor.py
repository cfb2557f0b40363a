"""What every sensor estimator adds to a fitted model: its options, fitting and saving."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator

from patchloom.errors import InputError, listed
from patchloom.models.fitted import Fitted
from patchloom.models.fitted_sensor import FittedSensorModel, JobPredictor
from patchloom.models.loading import as_model
from patchloom.models.options import SensorOptions
from patchloom.runtime.placement import quick_device
from patchloom.store.folder import save_model

if TYPE_CHECKING:
    from patchloom.training.loop import Run


class SensorModel(SensorOptions, Fitted, BaseEstimator, FittedSensorModel[JobPredictor]):
    """The estimator holds the user's options. `fit` makes a predictor, which holds all that was learned."""

    _learned_attribute = "predictor_"
    _starts_from: ClassVar[tuple[str, ...]]  # the kinds of model that `init` may be

    def source(self) -> Self | None:
        """The fitted model that `init` is or names."""
        if self.init is None:
            return None
        if (source := as_model(self.init)).kind not in self._starts_from:
            kinds = listed(self._starts_from)
            raise InputError(f"init is a {source.kind} model, but a {self.kind} starts from: {kinds}")
        return source

    def earlier(self) -> JobPredictor | None:
        return None if (source := self.source()) is None else source.predictor_

    @contextmanager
    def _fitting(self) -> Iterator[Run]:
        """Wraps a fit. After Ctrl-C the model keeps its best weights so far, and the interrupt is raised again."""
        from patchloom.devices import few_threads, idle_cores, seeded

        self.__dict__.pop("predictor_", None)
        run = self.start_run()
        with few_threads(idle_cores()), seeded(int(run.random.integers(2**31))):
            yield run
        self.stopped_ = run.stopped
        if run.stopped == "interrupted":
            raise KeyboardInterrupt

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model as JSON and safetensors. A model already there is replaced atomically."""
        save_model(folder, self.kind, self.settings(), self.predictor_.arrays())

    def settings(self) -> dict[str, Any]:
        """All that is saved as JSON."""
        predictor, params = self._fitted, self.get_params(deep=False) | {"init": None}
        if not isinstance(params["random_state"], int | np.integer):
            params["random_state"] = None
        about = {"params": params, "identity": predictor.identity(), "stopped": self.stopped_}
        return about | {"state": predictor.plain_state()}

    @classmethod
    def with_params(cls, params: dict[str, Any]) -> Self:
        return cls(**params)

    def __sklearn_clone__(self) -> Self:
        """A clone shares its `init`, which scikit-learn would strip of what it has learned."""
        bare = copy(self)
        bare.init = None
        return BaseEstimator.__sklearn_clone__(bare).set_params(init=self.init)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "predictor_" in state and self.device != "cpu" and quick_device("auto") != "cpu":
            import torch

            self.predictor_.network.to(self.device if torch.cuda.device_count() > 1 and ":" in self.device else "cuda")
