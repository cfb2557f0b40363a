"""The lengths and channels that a forecaster works with."""

from typing import Self

import numpy as np

from patchloom.data.schema import Schema
from patchloom.data.windows import Corpus, Windows
from patchloom.errors import InputError, check_memory
from patchloom.features.periods import dominant_periods, patch_for
from patchloom.forecasting.covariates import ChannelRoles
from patchloom.models.layout import Layout
from patchloom.models.options import SensorOptions

_TOKENS = 16  # in a context, about
_MOST_WINDOWS = 2_000_000  # places to draw from; longer data is stepped through


class ForecastLayout(Layout, frozen=True, kw_only=True):
    context: int
    horizon: int
    roles: ChannelRoles
    series: str | None  # the id column of a table of many series

    @classmethod
    def choose(
        cls,
        options: SensorOptions,
        schema: Schema,
        roles: ChannelRoles,
        corpus: Corpus,
        cuts: np.ndarray,
        horizon: int,
        longest_context: int,
    ) -> Self:
        """`cuts` are the lengths of the signals' training parts."""
        # A short series cannot spare a long context: most of it is kept for targets.
        spare = (cuts.max() - horizon) * len(cuts) // (len(cuts) + 3)
        context = options.samples("context", int(np.clip(spare // 16 * 16 or spare, 2, longest_context)), schema.rate)
        patch = max(min(4, context), -(-context // _TOKENS))
        longest = np.argsort(-cuts, kind="stable")[:64]
        longest = longest[cuts[longest] >= cuts.max() // 2]
        rows = [corpus.signals[index].values[roles.targets, : max(0, cuts[longest].min())] for index in longest]
        if options.patch == "auto" and len(rows) and (periods := dominant_periods(np.concatenate(rows), 1)):
            patch = min(patch_for(periods[0], patch), context)
            tokens = min(round(context / patch), max(spare, context) // patch)
            context = options.samples("context", tokens * patch, schema.rate)
        check_room(corpus, cuts, context, horizon)
        maps = 1 + len(roles.targets) * bool(roles.past)
        check_memory("the forecaster", 40.0 * horizon * (4096 * maps + len(schema.channels)), "shorten the horizon")
        sizes = options.architecture(("context", context), patch, "tiny", "linear", schema.rate)
        return cls(schema=schema, architecture=sizes, context=context, horizon=horizon, roles=roles, series=None)

    @property
    def span(self) -> int:
        return self.context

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
        if self.series is None:  # many series may well differ in size
            super().check_scale(samples)

    def check_self_contained(self, doing: str) -> None:
        if self.roles.effects or (self.roles.stds and self.roles.past):
            raise InputError(
                f"a forecaster with covariates known ahead, a calendar, or covariates in many series cannot {doing}; "
                "use predict"
            )

    def windows(self, corpus: Corpus, begin: np.ndarray, end: np.ndarray, most: int = _MOST_WINDOWS) -> Windows:
        """Context and horizon together, for every horizon that lies between `begin` and `end` of its signal."""
        hop = 1 + int((end - begin).clip(min=0).sum()) // most
        windows = corpus.forecasts(begin, end, self.context, self.horizon, hop)
        targets = windows.of_columns(self.roles.targets)
        return windows[(targets.share_present(0, self.context) > 0) & (targets.share_present(self.context) > 0)]


def check_room(corpus: Corpus, cuts: np.ndarray, context: int, horizon: int) -> None:
    if cuts.max() < context + horizon + 3:
        lengths = np.diff(corpus.offsets)
        raise InputError(
            f"the data has {lengths.max():,} samples: too few for a context of {context:,}, a horizon of "
            f"{horizon:,} and a validation part of {(lengths - cuts).max():,}; shorten them or give more data"
        )
