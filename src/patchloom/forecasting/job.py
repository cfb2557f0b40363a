"""What the workflows ask of a forecaster, fitted or pretrained: its rows, its score and its export."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import pandas as pd

from patchloom.errors import InputError, listed
from patchloom.features.readings import increments
from patchloom.forecasting.forecasts import read_series
from patchloom.forecasting.traits import as_totals
from patchloom.models.job import Request
from patchloom.models.sensor_job import SensorJob, with_path
from patchloom.reading.recordings import last_piece, read_joined
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.levels import as_levels

if TYPE_CHECKING:
    from torch import Tensor

    from patchloom.forecasting.forecaster import Forecaster
    from patchloom.runtime.tracing import Trace
    from patchloom.streaming.deferred import Stream


class ForecastJob(SensorJob["Forecaster"]):
    takes = ("quantiles", "future")

    def rows(self, files: list[Path], request: Request) -> Iterator[pd.DataFrame]:
        options = self.model.read_options(**request.reading)
        levels = None if request.quantiles is None else as_levels(request.quantiles)
        for file in files[: 1 if request.joined else None]:
            skipped = 0.0  # the time before the last piece of a large file, if its rows carry no times
            if request.joined:
                recordings = [read_joined(files, options, request.joined)]
            elif options.series is not None:
                recordings = read_series(file, options)
            else:
                *recordings, skipped = last_piece(file, options)
            table = self.model.tabulate(recordings, request.future, levels, **request.reading)
            table = table.set_axis(table.index + skipped) if skipped else table
            table = table.rename_axis([name or "time" for name in table.index.names]).reset_index(allow_duplicates=True)
            yield with_path(table, file) if request.several else table

    def evaluate(self, data: Any, y: Any, groups: Any, options: dict[str, Any]) -> Evaluation:
        check_unlabelled(y, groups, options)
        return self.in_torch().backtest(data, **options)

    def inputs_in(self, file: Path, reading: Mapping[str, Any]) -> list[tuple[str, Any]]:
        return [(recording.source, recording) for recording in read_series(file, self.model.read_options(**reading))]

    def open_stream(self, hop: str | None, key: str | None = None, **options: Any) -> "Stream":
        return self.model.stream(hop=hop or 1, **options)

    def export_trace(self) -> "Trace":
        predictor = self.model.predictor_
        layout, network = predictor.state.layout, predictor.weights.on_cpu().network
        import torch

        layout.check_self_contained("be exported")
        if predictor.backbone is not None:
            raise InputError("the member backbone never exports; fit the model without one")
        traits, targets = layout.traits, layout.roles.targets
        is_total = torch.tensor([[place in traits.totals] for place in range(len(layout.schema.channels))])

        def forecast(x: "Tensor") -> "tuple[Tensor]":
            samples = increments(x, torch).where(is_total, x) if traits.totals else x
            answers, readings = network(samples[:, layout.roles.inputs]), x[:, targets]
            if traits.totals:
                answers = as_totals(answers.clamp(min=0), readings, torch).where(is_total[targets], answers)
            low, high = traits.bounds(targets, readings, torch)
            return (answers.maximum(low).minimum(high),)

        return self.exported(network, forecast, ["forecast"], targets=layout.targets)


class PretrainedForecastJob(ForecastJob):
    def in_torch(self) -> "Forecaster":
        return self.model

    def check_explanation(self, label: Any) -> None:
        self._refuse("explained")

    def export_trace(self) -> "Trace":
        self._refuse("exported")

    def _refuse(self, doing: str) -> NoReturn:
        raise InputError(f"a pretrained forecaster cannot be {doing}; fit a Forecaster")


def check_unlabelled(y: Any, groups: Any, options: dict[str, Any]) -> None:
    labels = options | {"y": y, "groups": groups}
    names = ["y", "groups", "label", "group", "classes", "background", "normal"]
    if given := [name for name in names if labels.get(name) is not None]:
        raise InputError(f"a forecaster is scored on the series alone, with no {listed(given)}")
