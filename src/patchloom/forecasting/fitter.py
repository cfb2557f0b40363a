"""Scoring a forecaster on the end of each series, and then training it on that too."""

from dataclasses import replace
from typing import Any

import numpy as np

from patchloom.data.lengths import describe_length
from patchloom.data.recording import Recording
from patchloom.errors import InputError
from patchloom.forecasting.backtests import backtest
from patchloom.forecasting.forecaster import Forecaster, Staged
from patchloom.forecasting.job import check_unlabelled
from patchloom.forecasting.options import Stage
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.holdout import GIVEN, TEST_SHARE, Fitter, Holdout, announce_channels, check_channels

_SHORT = 2000  # samples in all: so few train in a second, and their lengths should be chosen from all of them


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
            return replace(self.fit(data, 1).backtest(holdout.test), split=GIVEN)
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
        hands_on = holdout.refits and self.template.refit and sum(map(len, data)) > _SHORT
        model = self.fit(Staged(Stage(hands_on), heads), 1.3 if hands_on else 1 + holdout.refits, **fixed)
        scored = model.predictor_
        result = backtest(scored.engine, [recording for recording, _ in tested], [start for _, start in tested])
        if holdout.refits:
            stage = (
                Stage(False, scored, np.array([len(each) - len(head) for each, head in zip(data, heads, strict=True)]))
                if hands_on
                else Stage()
            )
            self.fit(Staged(stage, data), 1, **fixed)
        held = sum(len(recording) - start for recording, start in tested)
        return replace(result, split=f"the last {describe_length(held, rate)}, held out by time")
