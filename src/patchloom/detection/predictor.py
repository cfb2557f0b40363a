"""A fitted detector: from samples to scores, steps and events."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from msgspec import field, structs

from patchloom.data.grid import Signal
from patchloom.data.labels import label_key, spelling_key
from patchloom.data.watch import STATES
from patchloom.detection.baseline import Hotelling
from patchloom.detection.events import STOPPED_SCORE, events
from patchloom.detection.faults import machines_in
from patchloom.detection.layout import DetectorLayout
from patchloom.detection.members.base import Steps
from patchloom.detection.members.snapshots import burst_measures, measure_names
from patchloom.detection.members.watchers import Verdict, Watchers
from patchloom.detection.profile import Profile, Scorer
from patchloom.detection.traits import AMPLITUDE, LEVEL, SHAPE, in_torch, trait_values, traits_of
from patchloom.errors import InputError, listed
from patchloom.feedback import note
from patchloom.models.predictor import FittedState, Predictor
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.pieces import is_large
from patchloom.reading.table import is_table
from patchloom.runtime.bursts import whole_bursts
from patchloom.runtime.memory import Memory
from patchloom.runtime.scanning import Columns, Scanner, ScanPlan
from patchloom.runtime.steps import Step, graph_step, step_trace
from patchloom.scoring.occlusion import SensorExplanation, refuse_label
from patchloom.store.paths import is_path

if TYPE_CHECKING:
    from patchloom.nn.networks.next_patch import NextPatchTransformer
    from patchloom.runtime.tracing import Trace

_FIRST_TRAITS = np.array([0, SHAPE])  # of level and of shape
_DETAILS = ("score", "state", "value", "expected", "measure")  # the columns that each channel has for an event


class MachineState(NamedTuple):
    """One machine's normal. It takes the place of those parts of the detector's state."""

    layout: DetectorLayout
    profile: Profile | None
    watchers: Watchers
    baseline: Hotelling | None


class DetectorState(FittedState, frozen=True, kw_only=True):
    layout: DetectorLayout
    profile: Profile | None  # None for snapshots
    threshold: float
    supported: bool  # whether there was enough normal data to count the false alarms
    per_step: float | None = None  # the false alarms that the threshold was set for
    watchers: Watchers = Watchers()
    baseline: Hotelling | None = None
    machines: dict[str, MachineState] = field(default_factory=dict)  # of a fleet; `layout` is then the first one's


class SampleScores(NamedTuple):
    rows: pd.DataFrame  # of the steps
    step: np.ndarray  # for each row of a recording, the step that scores it
    signal: Signal

    def of(self, column: str) -> np.ndarray:
        return self.rows[column].to_numpy()[self.step]


class DetectorPredictor(Predictor[DetectorState, "NextPatchTransformer"]):
    @classmethod
    def build(cls, state: DetectorState) -> NextPatchTransformer:
        network, channels = new_network(state.layout), len(state.layout.schema.channels)
        errors = 2 + network.bands.shape[1]
        for layout, profile, watchers, _ in (
            (state.layout, state.profile, state.watchers, None),
            *state.machines.values(),
        ):
            shapes = (channels, SHAPE + errors), (channels, SHAPE + 2 * errors)
            if len(layout.short_term_std) != channels or (profile is not None and profile.span.shape not in shapes):
                raise ValueError("its profile does not match its network")
            if any(
                scale.edge.shape != each.about.shape or each.about.max() >= 2 * channels for _, each, scale in watchers
            ):
                raise ValueError("its members do not match its channels")
        return network

    def of_machine(self, machine: Any) -> DetectorPredictor:
        """The detector with that machine's normal, if it is a fleet's."""
        machines = self.state.machines
        if not machines:
            return self
        key, column = label_key(machine), self.state.labelling.get("group", "group")
        key = key if key in machines else {spelling_key(each): each for each in machines}.get(spelling_key(key), key)
        if key not in machines:
            cause = f"the data has no column {column}" if machine is None else f"{column} {machine} is new"
            advice = "name its machine" if machine is None else "calibrate on its normal running"
            raise InputError(f"{cause}, but the model has a normal for each of {listed(machines, 6)}; {advice}")
        state = structs.replace(self.state, machines={}, **machines[key]._asdict())
        return DetectorPredictor(state, self.weights, self.saved_identity)

    def machines_in(self, data: Any, **options: Any) -> list[Any]:
        """For a fleet, a recording for each machine in a table or a file, with its id as `series`."""
        if not self.state.machines or not (is_table(data) or is_path(data)):
            return [data]
        return machines_in(self.cases(data, **options))

    def traces(self) -> dict[str, Callable[[], Trace]]:
        if self.state.layout.snapshots:
            return {"bursts": self._burst_trace}
        return {"step": self._step_trace, "complete step": partial(self._step_trace, complete=True)}

    def _step_trace(self, complete: bool = False) -> Trace:
        sizes, channels = self.state.layout.architecture, len(self.state.layout.schema.channels)
        usual, function = np.outer([0, 1], np.ones(channels)), partial(trait_values, self.network)
        return step_trace(self.network, function, usual, sizes.stride, sizes.band or 1, complete)

    def _burst_trace(self) -> Trace:
        from patchloom.runtime.tracing import Trace, batches

        bursts = np.random.default_rng(0).standard_normal((3, 1, self.state.layout.architecture.stride))
        return Trace(self.network, burst_measures, batches(samples=bursts), ["measures"])

    def scan_plan(self, by_channel: bool = False) -> ScanPlan:
        """`by_channel` adds columns such as `score_<name>` for each channel, of which events are made."""
        layout, watchers, threshold = self.state.layout, self.state.watchers, self.state.threshold
        names, states = np.array([*layout.schema.channels, None], object), np.array(STATES, object)
        watch, stride, scaled = layout.watch(), layout.architecture.stride, layout.scaling()
        # Every machine of a fleet has the same columns, though not the same members.
        kinds = ["level", "shape", *(name for name in self.state.members if name not in ("level", "transformer"))]
        graphs = {name: self.graph(name) for name in self.traces()}
        step: Step | None = None
        if not layout.snapshots:
            step = graph_step(graphs["step"], graphs["complete step"]) if graphs["step"] else in_torch(self.network)
        scorer = cache(partial(Scorer, profile)) if (profile := self.state.profile) else None
        members = list(watchers)

        def answer(samples: np.ndarray, count: int, memory: Memory) -> Columns:
            samples = layout.readings(samples, memory)
            wall = layout.wall_seconds(*memory.ends) if watchers.calendar and memory.ends else None
            steps = Steps(scaled(samples), stride, wall, graphs.get("bursts"))
            verdicts, share, warming_up = self._level_and_shape(step, scorer, steps, memory, by_channel)
            if members:
                verdicts |= watchers.verdicts(steps, memory)
            each = np.array([verdict.score for verdict in verdicts.values()])
            channels = each.max(0)
            present = share.sum(1).ravel() / len(channels[0])
            peaks = dict(zip(verdicts, each.max(2).reshape(len(each), -1), strict=True))
            peaks = {kind: peaks[kind] if kind in peaks else np.zeros(len(present)) for kind in kinds}
            score, channel, empty = channels.max(1).ravel(), channels.argmax(1).ravel(), present == 0
            if empty.any():  # no data is no answer, never "normal"
                channel[empty] = -1
                for peak in score, *peaks.values():
                    peak[empty] = np.nan
            sensor = np.zeros(len(score), np.int64)
            if (stopped := watch.states(samples, memory.arrays, stride)) is not None:
                sensor, found = stopped.max(1).ravel(), stopped.argmax(1).ravel()
                channel = np.where((sensor > 0) & (score <= STOPPED_SCORE * threshold), found, channel)
                score = np.where(sensor > 0, np.maximum(score, STOPPED_SCORE * threshold), score)
            columns = {
                "score": score,
                "alarm": pd.arrays.BooleanArray(score > threshold, empty),
                "channel": names[channel],
                "level": peaks.pop("level"),
                "shape": peaks.pop("shape"),
                "present": present,
                "warming_up": warming_up.ravel(),
                "sensor": states[sensor],
                **peaks,
            }
            if by_channel:
                stopped = np.zeros(channels.shape, np.int64) if stopped is None else stopped
                details = channels, stopped, *self._seen_and_expected(steps, verdicts, each)
                for kind, values in zip(_DETAILS, details, strict=True):
                    columns |= {f"{kind}_{name}": values[:, index].ravel() for index, name in enumerate(names[:-1])}
            return columns

        lengths = stride, stride, stride, layout.longest_gap, layout.batch
        joins = bool(graphs.get("step")) and not watchers.calendar  # streams that are apart differ in their time of day
        return ScanPlan(answer, *lengths, causal=True, joins=joins, bursts=layout.snapshots)

    def _level_and_shape(
        self, step: Step | None, scorer: Callable[[int], Scorer] | None, steps: Steps, memory: Memory, in_full: bool
    ) -> tuple[dict[str, Verdict], np.ndarray, np.ndarray]:
        """Both verdicts, the share of each patch that is present, and the steps that warm up."""
        blank = np.empty(0)
        if step is None or scorer is None:
            share = (~np.isnan(steps.samples)).reshape(*steps.samples.shape[:2], len(steps), -1).mean(-1)
            return {}, share, np.zeros(share.shape[::2], bool)
        traits = traits_of(step, steps.samples, memory)
        baselines: list[np.ndarray] = []
        scores = (score := scorer(traits.weighted.shape[-1]))(traits.weighted, memory, self.state.threshold, baselines)
        highest, profile = np.maximum.reduceat(scores, _FIRST_TRAITS, -1), score.profile
        level, shape = highest[..., 0], highest[..., 1]
        verdicts = {"level": Verdict(level, blank, blank), "shape": Verdict(shape, blank, blank)}
        if in_full:  # an odd shape has no expected value, so the usual spread stands for it
            of_spread, spread = (
                scores[..., AMPLITUDE] > scores[..., LEVEL],
                np.square(profile.centre[:, AMPLITUDE, None]),
            )
            mean = profile.centre[:, LEVEL, None] + sum(baselines)
            verdicts["level"] = Verdict(level, of_spread, np.where(of_spread, spread, mean))
            verdicts["shape"] = Verdict(shape, np.ones(shape.shape, bool), np.broadcast_to(spread, shape.shape))
        return verdicts, traits.share, traits.warming_up

    def _seen_and_expected(self, steps: Steps, verdicts: dict[str, Verdict], scores: np.ndarray) -> list[np.ndarray]:
        """For each channel, by its highest member: the value, the expected one, and what they measure."""
        layout, highest = self.state.layout, scores.argmax(0)
        measure, expected = (np.choose(highest, each) for each in list(zip(*verdicts.values(), strict=True))[1:])
        seen, std = np.where(measure, *np.split(steps.features, 2, 1)[::-1]), np.array(layout.short_term_std)[:, None]
        mean, is_ratio = np.array(layout.schema.mean)[:, None] * (measure == 0), measure > 1
        value = np.where(is_ratio, np.exp(expected.clip(max=50)), seen * std + mean)
        return [value, np.where(is_ratio, 1, expected * std + mean), measure.astype(np.int64)]

    def signal(self, recording: Any, **options: Any) -> Signal:
        layout = self.state.layout
        signal, stride = layout.conform(self.recording(recording, **options)), layout.architecture.stride
        if len(signal) < stride - layout.snapshots * (stride // 11):
            raise InputError(
                f"{signal.recording.source} has {len(signal):,} samples, fewer than one step of {stride:,}"
            )
        layout.level_schema.check_scale(signal.values.T, only_units=True)
        if self.state.watchers.calendar and signal.recording.clock.origin is None:
            note(f"{signal.recording.source} has no dates, so it is not checked against its time of day")
        return signal

    def tables(self, recording: Any, by_channel: bool = False, **options: Any) -> Iterable[pd.DataFrame]:
        """A row for each step of one machine, in several tables if the recording is a large file."""
        own = self.of_machine(getattr(recording, "series", None))
        if is_large(recording):
            return own.rows_in_pieces(Path(recording), own.scan_plan(by_channel), **options)
        return [Scanner(own.scan_plan(by_channel)).whole(own.signal(recording, **options))]

    def alarms(self, recording: Any, **options: Any) -> pd.DataFrame:
        alarming, count, kinds = [], 0, ["level", "shape", *self.state.members]
        for rows in self.tables(recording, by_channel=True, **options):
            matters = rows["alarm"].to_numpy(bool, na_value=False) | rows["sensor"].notna().to_numpy()
            alarming.append(rows.set_axis(rows.index + count)[matters])
            count += len(rows)
        table = pd.concat([rows for rows in alarming if len(rows)] or alarming[-1:])
        kinds = [kind for kind in dict.fromkeys(kinds) if kind in table]
        layout = self.state.layout
        found = events(table, layout.schema.channels, kinds, self.state.threshold)
        names = dict(enumerate(measure_names(layout.architecture.stride, layout.schema.rate)))
        return found.assign(**{name: found[name].map(names).astype("str") for name in found.filter(regex="^measure")})

    def sample_scores(self, recording: Any) -> SampleScores:
        own = self.of_machine(getattr(recording, "series", None))
        signal, stride = own.signal(recording), own.state.layout.architecture.stride
        samples, lacking = np.arange(len(signal.recording)), -len(signal) % stride
        if own.state.layout.snapshots:
            rows, step = Scanner(own.scan_plan()).whole(signal), signal.columns(samples, samples)[0] // stride
            if not len(rows):
                raise InputError(f"{signal.recording.source} holds no burst of {stride:,} samples")
            if (times := whole_bursts(signal.values, signal.times, signal.rate, stride, {}, last=True)[1]) is not None:
                step = np.searchsorted(times[::stride], signal.recording.main.seconds(samples) + 1e-9, "right") - 1
            return SampleScores(rows, step.clip(0, len(rows) - 1), signal)
        values = np.pad(signal.values, ((0, 0), (0, lacking)), constant_values=np.nan) if lacking else signal.values
        later = np.arange(1, lacking + 1) / (signal.rate or 1)
        times = None if signal.times is None else np.append(signal.times, signal.times[-1] + later)
        rows = Scanner(own.scan_plan()).whole(replace(signal, values=values, times=times))
        if lacking and not np.isnan(
            rows["score"].iloc[-1]
        ):  # a part of a patch has no shape, so the score before stands
            rows.loc[len(rows) - 1, "score"] = rows["score"].iloc[-2:].max()
        return SampleScores(rows, signal.columns(samples, samples)[0] // stride, signal)

    def baseline_alarms(self, signal: Signal) -> np.ndarray | None:
        """For each row of the signal's recording, whether Hotelling's T² is over its limit."""
        state = self.of_machine(signal.recording.series).state
        if state.baseline is None:
            return None
        samples, rows = state.layout.readings(signal.values[None], Memory()), np.arange(len(signal.recording))
        return (state.baseline.ratios(state.layout.scaling()(samples)[0].T) > 1)[signal.columns(rows, rows)[0]]

    def explain(self, data: Dataset, label: Any) -> SensorExplanation:
        """A detector scores each channel anyway."""
        refuse_label(label)
        own = self.of_machine((recording := machines_in(data)[0]).series)
        signal, layout = own.signal(recording), own.state.layout
        rows = Scanner(own.scan_plan(by_channel=True)).whole(signal).set_index("start")
        moments = rows[[f"score_{name}" for name in layout.schema.channels]].set_axis(layout.schema.channels, axis=1)
        # The mean of the highest twentieth, so that a lasting deviation outranks a blip.
        weights = moments[moments >= moments.quantile(0.95)].mean().sort_values(ascending=False)
        samples = signal.values[:, : len(rows) * layout.architecture.stride]
        return SensorExplanation(None, weights, moments, samples, layout.schema)


def new_network(layout: DetectorLayout) -> NextPatchTransformer:
    """Snapshots need none, and get the smallest."""
    from patchloom.nn.networks.next_patch import NextPatchTransformer

    sizes = replace(layout.architecture, patch=2, stride=2) if layout.snapshots else layout.architecture
    return NextPatchTransformer(len(layout.schema.channels), **sizes.arguments())
