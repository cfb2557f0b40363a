"""A forecaster's options, and what one fit hands on to the next."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from patchloom.data.lengths import Length
from patchloom.forecasting.predictor import ForecastPredictor
from patchloom.models.options import SensorOptions


@dataclass(eq=False, repr=False, kw_only=True)
class ForecastOptions(SensorOptions):
    targets: Any = None
    known: Any = None
    calendar: bool = False
    series: str | None = None
    context: Length = "auto"
    members: str | Sequence[str] = "auto"
    backbone: str | os.PathLike[str] | None = None
    precision: str = "auto"
    validation: float | Length = "auto"
    refit: bool = True


class Stage(NamedTuple):
    """`fit_and_score` trains the transformer once. The model that it scores hands it on to the one that it saves."""

    provisional: bool = False  # this one is scored
    scored: ForecastPredictor | None = None
    unseen: np.ndarray | None = None  # the last rows of each series, which the scored one has not seen
