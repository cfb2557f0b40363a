"""From contexts to forecasts and their quantiles, for a fitted forecaster and a pretrained one. It needs no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from patchloom.data.windows import Corpus, Windows, columns_of
from patchloom.errors import InputError
from patchloom.forecasting.backbones import Backbone
from patchloom.forecasting.covariates.calendars import calendar_of
from patchloom.forecasting.layout import ForecastLayout, screened
from patchloom.forecasting.traits import as_totals, with_zeros
from patchloom.runtime.memory import Memory
from patchloom.runtime.scanning import Columns, ScanPlan

_STEP_CORRELATION = 0.15  # assumed between a backbone's errors in the increments of a running total


class Cases(NamedTuple):
    contexts: np.ndarray  # (B, channels, time), as they were read: the layout's context, or more
    future: np.ndarray  # (B, known, horizon)
    gain: np.ndarray  # (B, inputs, 1): how much larger each series is than the model's usual
    effect: np.ndarray | None = None  # (B, targets, context + horizon), of the known covariates
    calendar: np.ndarray | None = None  # (B, features, time + horizon), for a backbone that is alone


# (B, targets, horizon) forecasts, and with a last axis how far their quantiles lie from them. For a running total the
# first are increments, and the second are of the total.
Answers = tuple[np.ndarray, np.ndarray | None]


@dataclass(frozen=True)
class Engine:
    """`trained` answers for the blend of the members. A `backbone` has the `share` of the answer that they leave."""

    layout: ForecastLayout
    season: int  # the period that the seasonal naive baseline repeats
    seen: dict[str, int] = field(default_factory=dict)  # as in a fitted state
    trained: Callable[[Cases, np.ndarray | None], Answers] | None = None
    backbone: Backbone | None = None
    share: float = 0.0
    cycles: Sequence[str] = ()  # of the calendar that the backbone reads
    longest: int | None = None  # the most samples that the backbone reads, if fewer than it can

    @property
    def reach(self) -> int:
        """The most samples before an origin that its forecast reads."""
        if self.backbone is None or not self.share:
            return self.layout.context
        return max(self.layout.context, min(self.backbone.context, self.longest or self.backbone.context))

    def answer(self, cases: Cases, levels: np.ndarray | None = None) -> np.ndarray:
        """(B, targets, horizon), with a last axis for the `levels` of quantiles."""
        layout, targets = self.layout, self.layout.roles.targets
        readings, samples, totals = layout.traits.screen(cases.contexts, layout.roles.known)
        cases, readings, totals = cases._replace(contexts=samples), columns_of(readings, targets), totals[:, targets]
        parts = [(1 - self.share, self.trained(cases, levels))] if self.trained and self.share < 1 else []
        parts += [(self.share, self._of_backbone(cases, totals, levels))] if self.share else []
        points: Any = parts[0][1][0] if len(parts) == 1 else sum(share * points for share, (points, _) in parts)
        if totals.any():
            points[totals] = as_totals(points[totals].clip(min=0), readings[totals])
        answers = points[..., None]
        if levels is not None:
            answers = answers + sum(share * offsets for share, (_, offsets) in parts if offsets is not None)
        if totals.any():  # a total does not fall, at any level
            newest = as_totals(np.zeros((totals.sum(), 1)), readings[totals])[..., None]
            answers[totals] = np.maximum.accumulate(np.maximum(answers[totals], newest), 1)
        if layout.traits.limits(targets):
            low, high = layout.traits.bounds(targets, readings)
            season = max(1, layout.cycle or self.season) if self.trained and levels is not None else None
            answers = with_zeros(answers.clip(low[..., None], high[..., None]), readings, levels, season)
        return answers[..., 0] if levels is None else answers

    def _of_backbone(self, cases: Cases, totals: np.ndarray, levels: np.ndarray | None) -> Answers:
        backbone, roles = self.backbone, self.layout.roles
        assert backbone is not None
        contexts, future = columns_of(cases.contexts, roles.inputs + roles.known), cases.future
        if cases.calendar is not None:
            past, coming = np.split(cases.calendar, [contexts.shape[-1]], -1)
            past = np.where(np.isnan(contexts).all(1, keepdims=True), np.nan, past)
            contexts, future = np.concatenate([contexts, past], 1), np.concatenate([future, coming], 1)
        quantiles = backbone.quantiles(contexts, future, len(roles.targets))
        median = backbone.at_levels(quantiles, [0.5])
        offsets = None if levels is None else backbone.at_levels(quantiles, levels) - median
        if totals.any():  # medians do not add up, but means do
            median[totals] = backbone.at_levels(quantiles[totals], np.arange(0.025, 1, 0.05)).mean(-1, keepdims=True)
        if totals.any() and offsets is not None:
            steps = offsets[totals]
            variance = (1 - _STEP_CORRELATION) * np.square(steps).cumsum(1) + _STEP_CORRELATION * steps.cumsum(1) ** 2
            offsets[totals] = np.sign(steps.cumsum(1)) * np.sqrt(variance)
        return median[..., 0], offsets

    def scan_plan(self, hop: int = 1) -> ScanPlan:
        layout, reach = self.layout, self.reach
        layout.check_self_contained("run on a stream")
        if self.cycles:
            raise InputError("a forecaster with a calendar cannot run on a stream; use predict")
        horizon, targets = layout.horizon, layout.targets

        def answer(samples: np.ndarray, count: int, memory: Memory) -> Columns:
            windows = Windows.along(samples, reach, count)
            nothing, ones = np.empty((len(windows), 0, horizon)), np.ones((len(windows), len(layout.roles.inputs), 1))
            forecasts = self.answer(Cases(windows.take(), nothing, ones)).transpose(1, 0, 2).reshape(len(targets), -1)
            warming_up = windows.with_lead(layout.lags - reach).of_columns(layout.roles.inputs).warming_up()
            return {**dict(zip(targets, forecasts, strict=True)), "warming_up": warming_up.repeat(horizon)}

        batch = max(1, 2**22 // ((reach + 4 * horizon) * len(layout.schema.channels)))
        return ScanPlan(
            answer, reach, hop, reach, reach, batch, ahead=horizon, least=layout.context, watch=layout.watch()
        )


class Replay:
    """The cases at past origins of some series. A new series is measured up to its place in `ends`."""

    def __init__(self, engine: Engine, corpus: Corpus, ends: np.ndarray) -> None:
        self.engine, self.corpus = engine, corpus
        layout, roles = engine.layout, engine.layout.roles
        self.gains = roles.gains_in(
            layout.schema, screened(corpus, layout.traits, roles.known) if roles.many else corpus, ends
        )
        self._effects = roles.effects_in(layout.schema, corpus)
        self._calendar = None
        if engine.cycles:
            parts = [calendar_of(each, np.arange(len(each)), engine.cycles, brief=True) for each in corpus.signals]
            self._calendar = np.concatenate(parts, 1).T
        self.length = max(layout.context, min(engine.reach, int(np.diff(corpus.offsets).max())))

    def with_contexts(self, windows: Windows) -> Windows:
        """From windows of the lags and a horizon."""
        return replace(windows, samples=self.corpus.samples).with_lead(self.length - self.engine.layout.lags)

    def cases(self, windows: Windows) -> tuple[Cases, np.ndarray]:
        """For windows `with_contexts`: the cases, and the targets' values that followed."""
        layout, roles = self.engine.layout, self.engine.layout.roles
        contexts, rest = np.split(windows.take(), [self.length], -1)
        recent = windows.with_lead(layout.context - self.length)
        effect = None if self._effects is None else replace(recent, samples=self._effects).take()
        calendar = None if self._calendar is None else replace(windows, samples=self._calendar).take()
        return Cases(contexts, rest[:, roles.known], self.gains[windows.case], effect, calendar), rest[:, roles.targets]
