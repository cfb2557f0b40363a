"""What every fitted sensor model does. It needs neither torch nor scikit-learn, so it is all that an edge box runs."""

import os
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import pandas as pd

from patchloom.data.schema import Schema
from patchloom.errors import InputError
from patchloom.feedback import note
from patchloom.models.predictor import FittedState, Predictor
from patchloom.reading.labelled.dataset import Dataset
from patchloom.runtime.scanning import ScanPlan
from patchloom.scoring.occlusion import SensorExplanation
from patchloom.store.migrations import upgraded_sensor_model
from patchloom.store.state import read_state
from patchloom.store.tensors import reading
from patchloom.streaming.live import LiveStream
from patchloom.streaming.opening import open_stream

JobPredictor = TypeVar("JobPredictor", bound=Predictor[Any, Any])
Value = TypeVar("Value")


class Learned(Generic[Value]):
    """An attribute such as `patch_`, which is read from this path in the fitted state."""

    def __init__(self, path: str) -> None:
        self._read = attrgetter(f"predictor_.state.{path}")

    def __get__(self, model: object, owner: object = None) -> Value:
        return self._read(model)


class FittedSensorModel(Generic[JobPredictor]):
    """Each job has a subclass, and its estimator is a subclass of that."""

    kind: ClassVar[str]
    _predictor_type: ClassVar[type[Predictor[Any, Any]]]
    _state_type: ClassVar[type[FittedState]]
    _plans: tuple[object, dict[int | None, ScanPlan]] = None, {}

    predictor_: JobPredictor
    stopped_: str | None  # "time_limit" or "interrupted", if training was cut short
    schema_ = Learned[Schema]("layout.schema")
    channels_ = Learned[list[str]]("layout.schema.channels")
    rate_ = Learned[float | None]("layout.schema.rate")
    patch_ = Learned[int]("layout.architecture.patch")
    stride_ = Learned[int]("layout.architecture.stride")
    tokens_ = Learned[int]("layout.tokens")  # in a window, a context or a history

    def check_fitted(self) -> None:
        """Only an estimator may not be."""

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

    def save(self, folder: str | os.PathLike[str]) -> None:
        raise InputError("an exported file cannot be saved as a model folder; copy the file")

    @classmethod
    def with_params(cls, params: dict[str, Any]) -> Self:
        model = cls()
        vars(model).update(params)
        return model

    @classmethod
    def restore(
        cls, config: dict[str, Any], arrays: dict[str, np.ndarray], source: Path, device: str, precision: str
    ) -> Self:
        with reading(source):
            config, arrays = upgraded_sensor_model(config, arrays)
            config["params"] |= {"device": device} | ({"precision": precision} if hasattr(cls, "precision") else {})
            model = cls.with_params(config["params"])
            model.predictor_ = cls._predictor_type.restore(cls._state_type, config, arrays, source)  # type: ignore[assignment]
            model.stopped_ = config["stopped"]
        if model.stopped_ == "interrupted":
            note(f"{source} was saved from a fit that was interrupted")
        return model

    def stream(
        self, count: int | None = None, *, state: str | os.PathLike[str] | None = None, **options: Any
    ) -> LiveStream:
        """Start a live stream, or go on from the file `state`. Options are those of `read`.

        With `count`, that many streams run in step as one batch, and a chunk is (streams, channels, time).
        """
        return self._open_stream(self._live_plan(), self.schema_, count, state, **options)

    def _live_plan(self, hop: int | None = None) -> ScanPlan:
        """Streams share it, which lets those that are due together be answered in one call."""
        if self._plans[0] is not self._fitted:
            self._plans = self.predictor_, {}
        if hop not in (plans := self._plans[1]):
            plans[hop] = self._new_plan(self.predictor_.run_as(eager=False), hop)
        return plans[hop]

    def _new_plan(self, predictor: JobPredictor, hop: int | None) -> ScanPlan:
        return predictor.scan_plan()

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
        return self._fitted.run_as(eager=True).explain(data, label)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plans"}
