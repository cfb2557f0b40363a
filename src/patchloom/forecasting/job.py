"""What the workflows ask of a forecaster: its rows, its split and its score."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from patchloom.data.lengths import describe_length
from patchloom.data.recording import Recording
from patchloom.errors import InputError, listed
from patchloom.forecasting.backtests import backtest
from patchloom.forecasting.forecaster import Forecaster
from patchloom.forecasting.forecasts import tabulate
from patchloom.models.fitted import as_levels
from patchloom.models.job import ExportPlan, Request
from patchloom.models.sensor_job import SensorJob, with_path
from patchloom.reading.recordings import as_recordings, last_piece
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.holdout import GIVEN, TEST_SHARE, Fitter, Holdout, announce_channels, check_channels
from patchloom.streaming.live import LiveStream


class ForecastJob(SensorJob[Forecaster]):
    takes = ("quantiles", "future")

    def rows(self, files: list[Path], request: Request) -> Iterator[pd.DataFrame]:
        predictor, options = self.model.predictor_, self.model.predictor_.read_options(**request.reading)
        levels = None if request.quantiles is None else as_levels(request.quantiles)
        for file in files[: 1 if request.joined else None]:
            skipped = 0.0  # the time before the last piece of a large file, if its rows carry no times
            if request.joined:
                recordings = self.read(files, request).recordings
            elif predictor.state.layout.series is not None:
                recordings = as_recordings(file, options)
            else:
                *recordings, skipped = last_piece(file, options)
            table = tabulate(predictor, recordings, request.future, levels)
            table = table.set_axis(table.index + skipped) if skipped else table
            table = table.rename_axis([name or "time" for name in table.index.names]).reset_index(allow_duplicates=True)
            yield with_path(table, file) if request.several else table

    def evaluate(self, data: Any, y: Any, groups: Any, options: dict[str, Any]) -> Evaluation:
        check_unlabelled(y, groups, options)
        return backtest(self.model.predictor_, as_recordings(data, self.model.predictor_.read_options(**options)))

    def inputs_in(self, file: Path, reading: Mapping[str, Any]) -> list[tuple[str, Any]]:
        recordings = as_recordings(file, self.model.predictor_.read_options(**reading))
        return [(recording.source, recording) for recording in recordings]

    def open_stream(self, hop: str | None, **options: Any) -> LiveStream:
        return self.model.stream(hop=hop or 1, **options)

    def export_plan(self) -> ExportPlan:
        layout, network = self.model.predictor_.state.layout, deepcopy(self.model.predictor_.network).cpu()
        layout.check_self_contained("be exported")
        network.blend.require("exports")
        inputs = layout.roles.inputs
        return self.exported(network, lambda x: (network(x[:, inputs]),), ["forecast"], targets=layout.targets)


def check_unlabelled(y: Any, groups: Any, options: dict[str, Any]) -> None:
    labels = options | {"y": y, "groups": groups}
    names = ["y", "groups", "label", "group", "classes", "background", "normal"]
    if given := [name for name in names if labels.get(name) is not None]:
        raise InputError(f"a forecaster is scored on the series alone, with no {listed(given)}")


class ForecastFitter(Fitter[Forecaster, list[Recording]]):
    @property
    def sweep_score(self) -> str:
        return "mse"

    def read(self, data: Any, y: Any = None, groups: Any = None, *, test: bool = False) -> list[Recording]:
        check_unlabelled(y, groups, self.options)
        recordings = self.template.training_data(data, **self.options)
        if not test:
            announce_channels(recordings)
        return recordings

    def score(self, data: list[Recording], holdout: Holdout[list[Recording]]) -> Evaluation:
        holdout.refuse("a forecaster is tested on the end of each series, not on groups", "test_groups", "folds")
        if holdout.test is not None:
            check_channels(data, holdout.test)
            return replace(backtest(self.fit(data, 1).predictor_, holdout.test), split=GIVEN)
        horizon, rate = self.template.horizon_length(data)
        heads, tested, room = [], [], -1
        for recording in data:
            rows = round(horizon * (recording.rate / rate if rate and recording.rate else 1))  # of one horizon
            start = len(recording) - max(round(len(recording) * TEST_SHARE), rows)
            heads.append(recording.head(start) if start > 0 else recording)
            tested += [(recording, start)] if start > 0 else []
            room = max(room, start - 2 * rows)
        if room < 5:
            raise InputError(
                f"the data has {max(map(len, data)):,} samples, and a horizon of {horizon:,} needs more than "
                f"{3 * horizon + 4:,} to train, validate and test; shorten the horizon or give more data"
            )
        fixed = {"horizon": horizon} if self.template.horizon == "auto" else {}
        model = self.fit(heads, 1 + holdout.refits, **fixed)
        result = backtest(model.predictor_, [recording for recording, _ in tested], [start for _, start in tested])
        if holdout.refits:
            self.fit(data, 1, **fixed)
        held = sum(len(recording) - start for recording, start in tested)
        return replace(result, split=f"the last {describe_length(held, rate)}, held out by time")
