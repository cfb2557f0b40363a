"""Fitting a forecaster: choosing its lengths, training its members, and weighing a backbone against them."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from msgspec import structs

from patchloom.data.lengths import to_samples
from patchloom.data.recording import Recording
from patchloom.data.schema import Schema
from patchloom.data.windows import Corpus, Windows, columns_of
from patchloom.devices import resolve_device
from patchloom.errors import InputError, check_memory
from patchloom.features.periods import dominant_periods, patch_for
from patchloom.features.seasons import best_season, likely_seasons
from patchloom.feedback import few_notes
from patchloom.forecasting.backbones import Backbone
from patchloom.forecasting.covariates.calendars import cycles_of
from patchloom.forecasting.covariates.regression import fit_effects
from patchloom.forecasting.covariates.roles import ChannelRoles
from patchloom.forecasting.engine import Replay
from patchloom.forecasting.layout import ForecastLayout, screened
from patchloom.forecasting.members.base import ForecastTask
from patchloom.forecasting.members.catalogue import MEMBERS
from patchloom.forecasting.members.intervals import measure_intervals
from patchloom.forecasting.members.network import network_for
from patchloom.forecasting.members.smoothing import best_cycle, context_for
from patchloom.forecasting.options import ForecastOptions, Stage
from patchloom.forecasting.predictor import BACKBONE, BackboneState, ForecastPredictor, ForecastState
from patchloom.forecasting.traits import Traits
from patchloom.members.blend import contribution_of, fit_blend, refit_blend, weigh
from patchloom.members.member import choose_members
from patchloom.members.names import Contribution, member_names
from patchloom.models.predictor import remember
from patchloom.runtime.weights import Weights
from patchloom.training.loop import Run

_TOKENS = 16  # in a context, about
_VALIDATION_SHARE = 0.15
_LONG = 8192  # samples: from so many the trained members learn all that smoothing knows, and answer far faster
_BACKBONE_PRIOR = 0.75
_BACKBONE_TOKENS = 50_000  # for its validation forecasts: several seconds


class Trainer:
    def __init__(self, options: ForecastOptions, earlier: ForecastPredictor | None, stage: Stage, run: Run) -> None:
        self.options, self.earlier, self.stage, self.run = options, stage.scored or earlier, stage, run
        names = member_names(options.members, [*(member.name for member in MEMBERS), BACKBONE])
        if names and BACKBONE in names and options.backbone is None:
            raise InputError("members names the backbone, so give one, such as backbone='amazon/chronos-2'")
        self.backbone_alone = names == [BACKBONE]
        self.members = "auto" if names is None else [name for name in names if name != BACKBONE] or ["naive"]

    def fit(
        self, recordings: list[Recording], roles: ChannelRoles, horizon: int, backbone: Backbone | None
    ) -> ForecastPredictor:
        options, earlier, run = self.options, self.earlier, self.run
        layout, read, corpus, cuts = self._lay_out(recordings, roles, horizon)
        lengths = np.diff(corpus.offsets)
        # A short series has too few windows with all their lags, so masked ones count too.
        first = np.where(cuts >= 2 * layout.lags + horizon, layout.lags, np.minimum(layout.lags, cuts // 4 + 1))
        parts = [layout.windows(corpus, first, cuts), layout.windows(corpus, cuts.clip(min=1), lengths)]
        if not all(map(len, parts)):
            part = "validation part" if len(parts[0]) else "training part"
            raise InputError(f"the {part} has no values to forecast; check for empty rows, or change validation")
        layout, samples = self._prepared(layout, corpus, cuts, parts)
        training, validation = (replace(part, samples=samples) for part in parts)
        everything = replace(layout.windows(corpus, first, lengths), samples=samples) if options.refit else None
        layout, units = self._with_season(
            layout, corpus, cuts, training if everything is None else everything, validation
        )
        targets = replace(parts[1], samples=columns_of(corpus.samples, roles.targets))
        season = self._season(layout, corpus, cuts, targets)

        device, inherited = resolve_device(options.device), earlier.network.blend.members if earlier else {}
        stage = self.stage.provisional, self.stage.scored is not None
        task = ForecastTask(options, layout, training, validation, everything, units, inherited, run, device, *stage)
        members = [kind(layout).to(device) for kind in choose_members(self.members, MEMBERS, task)]
        blend, _ = fit_blend(members, task, earlier.state.members if earlier and not task.trained else None)
        if options.context == "auto" and not {"smoothing", "naive"} & set(blend.members):
            layout = structs.replace(layout, context=layout.lags, cycle=layout.cycle * (layout.cycle <= layout.lags))
            task = replace(task, layout=layout)
        network = network_for(blend, layout).to(device)
        network.fit(layout.with_context(training), layout.with_context(validation))
        # Before the refit, after which there would be no errors on unseen data.
        intervals, seen = measure_intervals(network, task, season), remember(layout, read.signals, earlier)
        state = ForecastState(blend.contributions, seen, {}, layout=layout, season=season, intervals=intervals)
        predictor = ForecastPredictor(state, Weights(network.eval()))
        if backbone is not None and run.stopped != "interrupted":
            predictor = self._with_backbone(
                predictor, backbone, task, Replay(replace(predictor.engine, backbone=backbone, share=1), read, cuts)
            )
        if everything is not None and not task.provisional and run.stopped != "interrupted":
            refit_blend(blend, task)
            network.refit(layout.with_context(everything))
        network.eval()
        return predictor

    def _lay_out(
        self, recordings: list[Recording], roles: ChannelRoles, horizon: int
    ) -> tuple[ForecastLayout, Corpus, Corpus, np.ndarray]:
        """The layout, the series as read and as screened, and the length of each one's training part."""
        options, schema = self.options, replace(Schema.of(recordings), holds=True)
        longest_lags = options.samples("context", max(512, min(2 * horizon // 3, 4096)), schema.rate)
        if self.earlier is None:
            schema.name_odd_ones(recordings)
        else:
            layout = self.earlier.state.layout
            layout = options.inherit(layout, recordings, horizon=horizon, context=layout.context)
            schema, longest_lags = layout.schema, layout.lags
        with few_notes():
            read = Corpus([schema.conform(each, max(longest_lags, _LONG) + horizon) for each in recordings])
        lengths = np.diff(read.offsets)
        needed = horizon + 3 + (longest_lags if self.earlier or options.context != "auto" else 2)
        cuts = lengths - self._validation_lengths(lengths, horizon, needed, schema.rate)
        if self.stage.unseen is not None:
            rows = np.c_[list(map(len, recordings)) - self.stage.unseen]
            cuts = np.maximum(
                cuts, [signal.columns(row, row)[0][0] for signal, row in zip(read.signals, rows, strict=True)]
            )
        traits = Traits.of([signal.values for signal in read.signals], roles.known)
        if self.earlier is not None:
            traits = replace(traits, totals=layout.traits.totals)
        corpus = screened(read, traits, roles.known)
        if self.earlier is None:
            layout = self._chosen_layout(schema, roles, corpus, cuts, horizon, longest_lags)
        elif (roles.targets, roles.past) != (layout.roles.targets, layout.roles.past):
            raise InputError("give the same targets and known as the model given as init was fitted with")
        elif self.stage.scored is None:
            layout.check_scale(read.samples)
            _check_room(corpus, cuts, layout.lags, horizon)
        return structs.replace(layout, roles=roles, series=options.series, traits=traits), read, corpus, cuts

    def _validation_lengths(self, lengths: np.ndarray, horizon: int, needed: int, rate: float | None) -> np.ndarray:
        """`needed` is the least that the training part must keep."""
        validation = self.options.validation
        if validation == "auto":  # a few short series must each give origins that are some horizons apart
            wanted = np.minimum(horizon * (1 + 2 / len(lengths)), np.minimum(0.3 * lengths, lengths - needed))
            return np.maximum(np.maximum(wanted, lengths * _VALIDATION_SHARE).round().astype(np.int64), horizon)
        if 0 < (share := pd.to_numeric(validation, errors="coerce")) < 1:
            return np.maximum(np.round(lengths * share).astype(np.int64), horizon)
        if (length := to_samples("validation", validation, rate, self.options.fixed_rpm)) < horizon:
            raise InputError(f"the validation part of {length:,} samples is shorter than the horizon of {horizon:,}")
        return np.full(len(lengths), length)

    def _chosen_layout(
        self, schema: Schema, roles: ChannelRoles, corpus: Corpus, cuts: np.ndarray, horizon: int, longest_lags: int
    ) -> ForecastLayout:
        # A short series cannot spare many lags: most of it is kept for targets.
        options, spare = self.options, (cuts.max() - horizon) * len(cuts) // (len(cuts) + 3)
        lags = options.samples("context", int(np.clip(spare // 16 * 16 or spare, 2, longest_lags)), schema.rate)
        patch = max(min(4, lags), -(-lags // _TOKENS))
        longest = np.argsort(-cuts, kind="stable")[:64]
        longest = longest[cuts[longest] >= cuts.max() // 2]
        rows = [corpus.signals[index].values[roles.targets, : max(0, cuts[longest].min())] for index in longest]
        if options.patch == "auto" and len(rows) and (periods := dominant_periods(np.concatenate(rows), 1)):
            patch = min(patch_for(periods[0], patch), lags)
            tokens = min(round(lags / patch), max(spare, lags) // patch)
            lags = options.samples("context", tokens * patch, schema.rate)
        _check_room(corpus, cuts, lags, horizon)
        maps = 1 + len(roles.targets) * bool(roles.past)
        check_memory("the forecaster", 40.0 * horizon * (4096 * maps + len(schema.channels)), "shorten the horizon")
        sizes = options.architecture(("context", lags), patch, "tiny", "linear", schema.rate)
        shortest = min(lags, max(16, int(np.diff(corpus.offsets).min())))
        lengths: dict[str, Any] = {"context": lags, "lags": lags, "horizon": horizon, "fingerprinted": shortest}
        return ForecastLayout(schema=schema, architecture=sizes, roles=roles, series=None, **lengths)

    def _prepared(
        self, layout: ForecastLayout, corpus: Corpus, cuts: np.ndarray, parts: list[Windows]
    ) -> tuple[ForecastLayout, np.ndarray]:
        """With the statistics and the effects; and the members' inputs, at one size and less those effects."""
        schema, roles, lengths = layout.schema.measured(parts[0].covered()), layout.roles, np.diff(corpus.offsets)
        samples, ends = columns_of(corpus.samples, roles.inputs), np.where(cuts > 1, cuts, lengths)
        if len(cuts) > 1 or layout.series is not None:
            roles = roles.with_stds(corpus, ends)
        if roles.many:
            samples = samples / roles.gains_in(schema, corpus, ends)[..., 0].repeat(lengths, 0)
        if (cycles := cycles_of(corpus.signals) if self.options.calendar else []) or roles.known:
            parts = [replace(part, samples=samples) for part in parts]
            roles = replace(
                roles, effects=fit_effects(roles, schema, corpus, parts, cycles, layout.lags, self.options.refit)
            )
            samples = samples.astype(np.float64)
            samples[:, : len(roles.targets)] -= roles.effects_in(schema, corpus)
        return structs.replace(layout, schema=schema, roles=roles), samples

    def _with_season(
        self, layout: ForecastLayout, corpus: Corpus, cuts: np.ndarray, seen: Windows, validation: Windows
    ) -> tuple[ForecastLayout, np.ndarray]:
        """With the season and the context of smoothing; and the unit of each series' errors."""
        samples, count, longest = seen.samples, len(layout.roles.targets), int(np.diff(corpus.offsets).max())
        units = np.tile(layout.schema.scale[layout.roles.inputs], (len(cuts), 1))
        short = longest < _LONG if self.stage.scored is None else "smoothing" in self.stage.scored.state.members
        if not (short if self.members == "auto" else {"smoothing", "naive"} & set(self.members)):
            return structs.replace(layout, cycle=0), units
        ends = corpus.offsets[1:] if self.options.refit else corpus.offsets[:-1] + cuts.clip(min=0)
        spans = list(zip(corpus.offsets, ends, strict=False))[:: 1 + len(cuts) // 256]
        found = likely_seasons([samples[start:end, place] for start, end in spans for place in range(count)])
        if layout.roles.many and found:
            units = _usual_changes(samples, corpus.offsets, found[0], units)
        fixed = self.options.context != "auto"
        found = [cycle for cycle in found if not fixed or cycle <= layout.lags]
        late = seen[seen.start + layout.lags - seen.low >= (seen.high - seen.low) // 2]
        cycle = best_cycle(found, late if len(late) else validation, units, layout, 0 if fixed else longest)
        context = layout.lags if fixed else context_for(cycle, layout.lags, longest)
        return structs.replace(layout, cycle=cycle, context=context), units

    def _season(self, layout: ForecastLayout, corpus: Corpus, cuts: np.ndarray, targets: Windows) -> int:
        """The period of the baseline, from the validation windows of the targets."""
        lengths, count = np.diff(corpus.offsets), len(layout.roles.targets)
        if layout.roles.many:
            gains = layout.roles.gains_in(layout.schema, corpus, np.where(cuts > 1, cuts, lengths))
            targets = replace(targets, samples=targets.samples / gains[:, :count, 0].repeat(lengths, 0))
        reach = max(layout.lags, layout.cycle)
        return best_season(targets.with_lead(reach - layout.lags), reach, layout.target_scale)

    def _with_backbone(
        self, predictor: ForecastPredictor, backbone: Backbone, task: ForecastTask, replay: Replay
    ) -> ForecastPredictor:
        """It is weighed against the blend of the others, on as many validation forecasts as take a few seconds."""
        layout, row = task.layout, Contribution(1.0)
        if not self.backbone_alone:
            cost = backbone.tokens(len(layout.schema.channels), replay.length, layout.horizon)
            most = min(_BACKBONE_TOKENS // cost, 4 * len(task.validation) // layout.horizon + len(replay.gains))
            windows = replay.with_contexts(task.validation.evenly(max(8, most)))
            (cases, truth), count = replay.cases(windows), len(layout.roles.targets)
            units = task.units[windows.case, :count, None] * cases.gain[:, :count]
            errors = np.stack([(engine.answer(cases) - truth) / units for engine in (predictor.engine, replay.engine)])
            loss = task.loss_of(errors, count * min(len(task.validation), len(windows) * layout.horizon**0.5))
            row = contribution_of(loss, weigh(loss, np.array([1 - _BACKBONE_PRIOR, _BACKBONE_PRIOR])), 1)
        state = structs.replace(
            predictor.state, backbone=BackboneState(backbone.name, backbone.config, backbone.identity, row)
        )
        return replace(predictor, state=state, backbone=backbone if row.weight else None)


def _usual_changes(samples: np.ndarray, offsets: np.ndarray, lag: int, scales: np.ndarray) -> np.ndarray:
    """(signals, channels): the mean change over a season. Of many series, a smooth one counts as a noisy one does."""
    signal = np.arange(len(offsets) - 1).repeat(np.diff(offsets))
    changes = np.where((signal[lag:] == signal[:-lag])[:, None], np.abs(samples[lag:] - samples[:-lag]), np.nan)
    means = pd.DataFrame(changes).groupby(signal[lag:]).mean().reindex(range(len(scales))).to_numpy()
    return np.where(np.isnan(means), scales, means.clip(min=0.02 * scales))


def _check_room(corpus: Corpus, cuts: np.ndarray, context: int, horizon: int) -> None:
    if cuts.max() < context + horizon + 3:
        lengths = np.diff(corpus.offsets)
        raise InputError(
            f"the data has {lengths.max():,} samples: too few for a context of {context:,}, a horizon of "
            f"{horizon:,} and a validation part of {(lengths - cuts).max():,}; shorten them or give more data"
        )
