"""Forecasts from a pretrained model, with no training. Once its graph is cached, torch is not imported."""

import hashlib
import json
import os
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, ClassVar

import numpy as np

from patchloom.data.lengths import Length, to_samples
from patchloom.data.recording import Recording
from patchloom.data.schema import Schema
from patchloom.data.windows import Corpus
from patchloom.errors import InputError, check_memory, listed
from patchloom.features.seasons import best_season
from patchloom.feedback import collected_notes
from patchloom.forecasting.backbones import Backbone, Chronos2Backbone, open_backbone
from patchloom.forecasting.covariates.calendars import cycles_of
from patchloom.forecasting.covariates.roles import ChannelRoles
from patchloom.forecasting.engine import Engine
from patchloom.forecasting.forecasts import Forecasts, first_reading, on_clocks, read_series
from patchloom.forecasting.layout import ForecastLayout, horizon_of, screened
from patchloom.forecasting.traits import Traits
from patchloom.models.layout import Architecture
from patchloom.reading.options import ReadOptions
from patchloom.store.state import read_state
from patchloom.streaming.deferred import DeferredStream
from patchloom.streaming.live import LiveStream
from patchloom.streaming.opening import open_stream

_FIRST_ROWS = 64  # of a stream: they show its channels and its rate, and give its first forecast


@dataclass(eq=False)
class PretrainedForecaster(Forecasts):
    """What `patchloom.load("amazon/chronos-2")` gives. Its options mean what a `Forecaster`'s do."""

    kind: ClassVar[str] = "pretrained forecaster"

    backbone: Backbone = field(repr=False)
    horizon: Length = "auto"
    _: KW_ONLY
    targets: Any = None
    known: Any = None
    calendar: bool = False
    series: str | None = None
    context: Length = "auto"
    rate: float | None = None

    @classmethod
    def open(cls, name: str | os.PathLike[str], precision: str, device: str, **options: Any) -> "PretrainedForecaster":
        usable = [each.name for each in fields(cls)][1:]
        if unknown := sorted(set(options) - set(usable)):
            raise InputError(
                f"{name} is not trained here, so it takes no {listed(unknown)}. It takes {listed(usable)}; "
                "to train beside it, give it to a Forecaster as backbone"
            )
        return cls(open_backbone(name, precision, device), **options)

    @property
    def module(self) -> Any:
        """The network as a new `patchloom.nn.Chronos2`, for your own training loop."""
        if not isinstance(self.backbone, Chronos2Backbone):
            raise InputError(f"{self.backbone.name} runs in its own library; only Chronos-2 is a patchloom module")
        return self.backbone.module()

    def check_fitted(self) -> None:
        """It always is."""

    def identity(self) -> str:
        settings = self.backbone.identity, self.backbone.exact, repr(self)
        return hashlib.sha256(json.dumps(settings).encode()).hexdigest()

    def save(self, folder: str | os.PathLike[str]) -> None:
        raise InputError("nothing was learned to save; for a folder, fit Forecaster(backbone=..., members='backbone')")

    def read_options(self, **options: Any) -> ReadOptions:
        return first_reading(self.known, **{"rate": self.rate, "series": self.series} | options)

    def engine_for(self, recordings: list[Recording], scoring: bool = False) -> tuple[Engine, list[Recording]]:
        backbone, schema = self.backbone, Schema.of(recordings)
        roles = ChannelRoles.of(schema, self.targets, self.known)
        if (roles.past or roles.known or self.calendar) and not backbone.takes_covariates:
            raise InputError(f"{backbone.name} takes no covariates; choose the targets alone with channels")
        recordings = on_clocks(recordings, schema, roles)
        (schema := replace(Schema.of(recordings), holds=True)).name_odd_ones(recordings)
        horizon = horizon_of(self.horizon, recordings, schema)
        check_memory("the forecast", 512.0 * horizon * len(schema.channels), "shorten the horizon")
        given = None if self.context in ("auto", None) else to_samples("context", self.context, schema.rate)
        lags = min(given or _FIRST_ROWS, backbone.context)
        with collected_notes():  # they come again as each series is answered
            corpus = Corpus([schema.conform(each, lags) for each in recordings[: None if scoring else 1]])
        traits, count = Traits(screens=True, by_context=True), len(schema.channels)
        schema = replace(schema.measured(corpus.samples, only_moments=True), longest_flat=[None] * count)
        layout = ForecastLayout(
            schema=replace(schema, longest_missing=[0] * count),
            architecture=Architecture(backbone.patch, backbone.patch, 0, 0, 0, "linear", True),
            context=lags,
            lags=lags,
            horizon=horizon,
            roles=replace(roles, many=len(recordings) > 1),
            series=self.series,
            fingerprinted=lags,
            traits=traits,
        )
        cycles = cycles_of([schema.conform(max(recordings, key=len), lags)]) if self.calendar else []
        season = _season(layout, screened(corpus, traits, roles.known)) if scoring else 1
        return Engine(layout, season, backbone=backbone, share=1.0, cycles=cycles, longest=given), recordings

    def stream(
        self, count: int | None = None, *, state: str | os.PathLike[str] | None = None, hop: Length = 1, **options: Any
    ) -> DeferredStream:
        """A forecast every `hop`, from the 64th sample or from the `context` that was given."""
        if self.horizon == "auto" or self.known or self.calendar or self.series:
            raise InputError("a stream needs a horizon, and takes no known, calendar or series")
        from_text = options.pop("from_text", False)
        reading = self.read_options(**options)

        def open_for(first: Any) -> LiveStream:
            engine = self.engine_for(read_series(first, reading))[0]
            plan = engine.scan_plan(to_samples("hop", hop, engine.layout.schema.rate))
            return open_stream(plan, engine.layout.schema, self.identity(), reading, count, from_text)

        live = DeferredStream(open_for, _FIRST_ROWS, count)
        if state is not None:
            live.restore(read_state(state), state)
        return live


def _season(layout: ForecastLayout, corpus: Corpus) -> int:
    """The baseline's period, from the first half of each series, which a backtest does not score by default."""
    lengths, roles = np.diff(corpus.offsets), layout.roles
    halves = lengths // 2
    reach, horizon = min(2048, max(1, int(np.median(halves)) // 2)), min(layout.horizon, max(1, int(halves.max()) // 4))
    windows = corpus.forecasts((halves // 2).clip(min=1), halves, reach, horizon, 1 + int(halves.sum()) // 2000)
    gains = roles.gains_in(layout.schema, corpus, lengths)[:, : len(roles.targets), 0].repeat(lengths, 0)
    windows = replace(windows, samples=corpus.samples[:, roles.targets] / gains)
    return best_season(windows, reach, layout.target_scale) if len(windows) else 1
