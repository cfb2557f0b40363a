"""The lengths and channels that a forecaster works with."""

import operator
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from patchloom.data.grid import Signal
from patchloom.data.lengths import Length, duration_seconds, to_samples
from patchloom.data.recording import Recording
from patchloom.data.schema import Schema
from patchloom.data.windows import Corpus, Windows
from patchloom.errors import InputError
from patchloom.forecasting.covariates.roles import ChannelRoles
from patchloom.forecasting.traits import Traits
from patchloom.models.layout import Layout

_MOST_WINDOWS = 2_000_000  # places to draw from; longer data is stepped through


class ForecastLayout(Layout, frozen=True, kw_only=True):
    context: int  # the samples that the members read
    lags: int  # the newest of those, which are all that the transformer and the ridge read
    horizon: int
    roles: ChannelRoles
    series: str | None  # the id column of a table of many series
    fingerprinted: int  # the first samples, by which a series is recognised
    traits: Traits = Traits()
    cycle: int = 0  # the season that smoothing takes out: 1 for none, and 0 if none was looked for

    @property
    def span(self) -> int:
        return self.context

    @property
    def tokens(self) -> int:
        return self.architecture.tokens(self.lags)

    @property
    def targets(self) -> list[str]:
        return [self.schema.channels[place] for place in self.roles.targets]

    @property
    def target_scale(self) -> np.ndarray:
        return self.schema.scale[self.roles.targets]

    @property
    def member_channels(self) -> int:
        """The members read the targets, and with `mix_channels` the past covariates after them."""
        return len(self.roles.inputs if self.architecture.mix_channels else self.roles.targets)

    def describe(self) -> str:
        return f"{self.describe_lengths(horizon=self.horizon, context=self.context)}: {self.tokens} tokens"

    def check_scale(self, samples: np.ndarray) -> None:
        if not self.roles.many and not self.traits.by_context:  # many series may well differ in size
            self.level_schema.check_scale(samples)

    @property
    def level_schema(self) -> Schema:
        return self.schema.of_readings(self.traits.totals)

    def fingerprint(self, signal: Signal) -> str:
        return super().fingerprint(replace(signal, values=signal.values[:, : self.fingerprinted]))

    def with_context(self, windows: Windows) -> Windows:
        """From windows of the lags and a horizon to those of the whole context and a horizon."""
        return windows.with_lead(self.context - self.lags)

    def check_self_contained(self, doing: str) -> None:
        if self.roles.effects or (self.roles.many and self.roles.past):
            raise InputError(
                f"a forecaster with covariates known ahead, a calendar, or covariates in many series cannot {doing}; "
                "use predict"
            )

    def windows(self, corpus: Corpus, begin: np.ndarray, end: np.ndarray, most: int = _MOST_WINDOWS) -> Windows:
        """Lags and horizon together, for every horizon that lies between `begin` and `end` of its signal."""
        hop = 1 + int((end - begin).clip(min=0).sum()) // most
        windows = corpus.forecasts(begin, end, self.lags, self.horizon, hop)
        targets = windows.of_columns(self.roles.targets)
        return windows[(targets.share_present(0, self.lags) > 0) & (targets.share_present(self.lags) > 0)]


def screened(corpus: Corpus, traits: Traits, known: Sequence[int]) -> Corpus:
    """The series as the members read them: without glitches, and with increments for running totals."""
    signals, lengths = list(corpus.signals), np.diff(corpus.offsets)
    for length in np.unique(lengths):
        places = np.flatnonzero(lengths == length)
        before = np.ascontiguousarray([signals[place].values for place in places])
        if (after := traits.screen(before, list(known))[1]) is not before:
            for place, values in zip(places, after, strict=True):
                signals[place] = replace(signals[place], values=values)
    return corpus if all(map(operator.is_, signals, corpus.signals)) else Corpus(signals)


def horizon_of(horizon: Length, recordings: Sequence[Recording], schema: Schema, rpm: float | None = None) -> int:
    """In samples. A duration counts only the hours in which the series has rows."""
    if horizon in ("auto", None):
        return int(np.clip(max(map(len, recordings)) // 20, 1, 96))
    if months := re.fullmatch(r"\s*(\d+)\s*(?:(mo|months?)|y|years?)\s*", str(horizon), re.IGNORECASE):
        horizon = f"{int(months[1]) * 365.25 / (12 if months[2] else 1)}d"
    samples = to_samples("horizon", horizon, schema.rate, rpm)
    seconds = duration_seconds(horizon) if isinstance(horizon, str) else None
    return samples if schema.opening is None or seconds is None else schema.opening.rows_in(seconds)
