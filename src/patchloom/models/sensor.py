"""The estimator interface that every sensor model shares: fitting, saving, streaming and explaining."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import asdict, replace
from operator import attrgetter
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator

from patchloom.data.schema import Schema
from patchloom.devices import few_threads, idle_cores, resolve_device, seeded
from patchloom.errors import InputError, listed
from patchloom.feedback import note
from patchloom.models.fitted import Fitted
from patchloom.models.loading import as_model
from patchloom.models.options import SensorOptions
from patchloom.models.predictor import FittedState, Predictor
from patchloom.reading.labelled.dataset import Dataset
from patchloom.runtime.scanning import ScanPlan
from patchloom.scoring.occlusion import SensorExplanation
from patchloom.store.folder import SavedModel, save_model
from patchloom.store.migrations import upgraded_sensor_model
from patchloom.store.state import read_state
from patchloom.store.tensors import read_arrays, reading
from patchloom.streaming.live import LiveStream
from patchloom.streaming.opening import open_stream
from patchloom.training.loop import Run

JobPredictor = TypeVar("JobPredictor", bound=Predictor[Any, Any])
Value = TypeVar("Value")


class Learned(Generic[Value]):
    """An attribute such as `patch_`, which is read from this path in the fitted state."""

    def __init__(self, path: str) -> None:
        self._read = attrgetter(f"predictor_.state.{path}")

    def __get__(self, model: object, owner: object = None) -> Value:
        return self._read(model)


class SensorModel(SensorOptions, Fitted, BaseEstimator, Generic[JobPredictor]):
    """The estimator holds the user's options. `fit` makes a predictor, which holds all that was learned."""

    kind: ClassVar[str]
    _learned_attribute = "predictor_"
    _predictor_type: ClassVar[type[Predictor[Any, Any]]]
    _state_type: ClassVar[type[FittedState]]
    _starts_from: ClassVar[tuple[str, ...]]  # the kinds of model that `init` may be

    predictor_: JobPredictor
    stopped_: str | None  # "time_limit" or "interrupted", if training was cut short
    schema_ = Learned[Schema]("layout.schema")
    channels_ = Learned[list[str]]("layout.schema.channels")
    rate_ = Learned[float | None]("layout.schema.rate")
    patch_ = Learned[int]("layout.architecture.patch")
    stride_ = Learned[int]("layout.architecture.stride")
    tokens_ = Learned[int]("layout.tokens")  # in a window, a context or a history

    @property
    def _fitted(self) -> JobPredictor:
        self.check_fitted()
        return self.predictor_

    @property
    def history_(self) -> int | None:
        """How far back a token of a causal model attends."""
        return self.predictor_.state.layout.history or None

    @property
    def members_(self) -> pd.DataFrame:
        """Each member's `score` alone on the validation data, what it `adds` to the blend's, and its `weight`."""
        rows = {name: asdict(row) for name, row in self.predictor_.contributions().items()}
        table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("member")
        return table[["metric", "score", "adds", "weight"]].astype({"score": float, "adds": float})

    def describe(self) -> str:
        """The resolved lengths, in words."""
        return self._fitted.state.layout.describe()

    def identity(self) -> str:
        """The same only for models with the same weights and settings."""
        return self._fitted.identity()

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
        self.__dict__.pop("predictor_", None)
        run = self.start_run()
        with few_threads(idle_cores()), seeded(int(run.random.integers(2**31))):
            yield run
        self.stopped_ = run.stopped
        if run.stopped == "interrupted":
            raise KeyboardInterrupt

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model as JSON and safetensors. A model already there is replaced atomically."""
        predictor, params = self._fitted, self.get_params(deep=False) | {"init": None}
        if not isinstance(params["random_state"], int | np.integer):
            params["random_state"] = None
        about = {"params": params, "identity": predictor.identity(), "stopped": self.stopped_}
        save_model(folder, self.kind, about | {"state": predictor.plain_state()}, predictor.arrays())

    @classmethod
    def restore(cls, saved: SavedModel, device: str, precision: str = "auto") -> Self:
        saved.verify()
        with reading(saved.folder):
            config, arrays = upgraded_sensor_model(saved.config, read_arrays(saved.weights))
            config["params"] |= {"device": device} | ({"precision": precision} if hasattr(cls, "precision") else {})
            model: Any = cls(**config["params"])
            model.predictor_ = cls._predictor_type.restore(cls._state_type, config, arrays, saved.folder)
            model.stopped_ = config["stopped"]
        model.predictor_.network.to(resolve_device(device))
        if model.stopped_ == "interrupted":
            note(f"{saved.folder} was saved from a fit that was interrupted")
        return model

    def stream(
        self, count: int | None = None, *, state: str | os.PathLike[str] | None = None, **options: Any
    ) -> LiveStream:
        """Start a live stream, or go on from the file `state`. Options are those of `read`.

        With `count`, that many streams run in step as one batch, and a chunk is (streams, channels, time).
        """
        return self._open_stream(self._fitted.scan_plan(), self.schema_, count, state, **options)

    def _open_stream(
        self, plan: ScanPlan, schema: Schema, count: int | None, state: Any, from_text: bool = False, **options: Any
    ) -> LiveStream:
        read_options = self.predictor_.read_options(**options)
        live = open_stream(plan, schema, self.identity(), read_options, count, from_text)
        if state is not None:
            live.restore(read_state(state), state)
        return live

    def explain(self, x: Any, label: Any = None) -> SensorExplanation:
        """Which channels and moments of one recording decided the answer. A classifier can explain any `label`."""
        data = x if isinstance(x, Dataset) else Dataset([self._fitted.recording(x)])
        if len(data.recordings) > 1:
            raise InputError(f"one recording is explained at a time, but the data has {len(data.recordings):,}")
        return self._fitted.explain(data, label)

    def __sklearn_clone__(self) -> Self:
        """A clone shares its `init`, which scikit-learn would strip of what it has learned."""
        bare = copy(self)
        bare.init = None
        return BaseEstimator.__sklearn_clone__(bare).set_params(init=self.init)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds its weights on the CPU, so that it opens on any machine."""
        state = dict(super().__getstate__())
        if "predictor_" in state and self.predictor_.device.type != "cpu":
            state["predictor_"] = replace(self.predictor_, network=deepcopy(self.predictor_.network).cpu())
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "predictor_" in state and self.device != "cpu":
            self.predictor_.network.to(resolve_device(self.device if torch.cuda.device_count() > 1 else "auto"))
