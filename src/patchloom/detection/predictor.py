"""A fitted detector: from samples to scores, steps and events."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from patchloom.data.grid import Signal
from patchloom.data.watch import STATES
from patchloom.detection.events import STOPPED_SCORE, events
from patchloom.detection.layout import DetectorLayout
from patchloom.detection.profile import Profile
from patchloom.detection.traits import SHAPE, traits_of
from patchloom.errors import InputError
from patchloom.models.predictor import FittedState, Predictor
from patchloom.nn.networks.next_patch import NextPatchTransformer
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.pieces import is_large
from patchloom.runtime.scanning import Columns, Memory, Scanner, ScanPlan
from patchloom.scoring.occlusion import SensorExplanation, refuse_label


class DetectorState(FittedState, frozen=True, kw_only=True):
    layout: DetectorLayout
    profile: Profile
    threshold: float
    supported: bool  # whether there was enough normal data to count the false alarms


class SampleScores(NamedTuple):
    scores: np.ndarray  # for each row of a recording
    step: np.ndarray  # the step that gave each score
    seen: bool  # whether the recording was trained on


class DetectorPredictor(Predictor[DetectorState, NextPatchTransformer]):
    @classmethod
    def build(cls, state: DetectorState) -> NextPatchTransformer:
        network = new_network(state.layout)
        (channels, traits), errors = state.profile.span.shape, 2 + network.bands.shape[1]
        counts = {channels, len(state.layout.short_term_std), len(state.layout.schema.channels)}
        if traits - SHAPE not in (errors, 2 * errors) or len(counts) > 1:
            raise ValueError("its profile does not match its network")
        return network

    def scan_plan(self, by_channel: bool = False) -> ScanPlan:
        """`by_channel` adds the columns `score_<name>` and `state_<name>` for each channel."""
        layout, profile, threshold = self.state.layout, self.state.profile, self.state.threshold
        scaled, names = layout.scaling(self.device), np.array([*layout.schema.channels, None], object)
        watch, states, stride = layout.watch(), np.array(STATES, object), layout.architecture.stride

        def answer(samples: np.ndarray, count: int, memory: Memory) -> Columns:
            traits = traits_of(self.network, scaled(samples), memory)
            kinds = np.maximum.reduceat(profile.scores(traits.weighted, memory, threshold), [0, SHAPE], -1)
            channels, present = kinds.max(-1), traits.share.mean(1).ravel()
            level, shape = kinds.max(1).reshape(-1, 2).T
            channel, empty = channels.argmax(1).ravel(), present == 0
            if empty.any():  # no data is no answer, never "normal"
                level[empty], shape[empty], channel[empty] = np.nan, np.nan, -1
            score, sensor = np.maximum(level, shape), np.zeros(len(level), np.int64)
            if (stopped := watch.states(samples, memory.arrays, stride)) is not None:
                sensor, found = stopped.max(1).ravel(), stopped.argmax(1).ravel()
                channel = np.where((sensor > 0) & (score <= STOPPED_SCORE * threshold), found, channel)
                score = np.where(sensor > 0, np.maximum(score, STOPPED_SCORE * threshold), score)
            columns = {
                "score": score,
                "alarm": pd.arrays.BooleanArray(score > threshold, empty),
                "channel": names[channel],
                "level": level,
                "shape": shape,
                "present": present,
                "warming_up": traits.warming_up.ravel(),
                "sensor": states[sensor],
            }
            if by_channel:
                columns |= {f"score_{name}": channels[:, index].ravel() for index, name in enumerate(names[:-1])}
                stopped = np.zeros(channels.shape, np.int64) if stopped is None else stopped
                columns |= {f"state_{name}": stopped[:, index].ravel() for index, name in enumerate(names[:-1])}
            return columns

        return ScanPlan(answer, stride, stride, stride, layout.longest_gap, layout.batch, self.device, causal=True)

    def signal(self, recording: Any, **options: Any) -> Signal:
        layout = self.state.layout
        signal, stride = layout.conform(self.recording(recording, **options)), layout.architecture.stride
        if len(signal) < stride:
            raise InputError(
                f"{signal.recording.source} has {len(signal):,} samples, fewer than one step of {stride:,}"
            )
        layout.schema.check_scale(signal.values.T, only_units=True)
        return signal

    def tables(self, recording: Any, by_channel: bool = False, **options: Any) -> Iterable[pd.DataFrame]:
        """A row for each step, in several tables if the recording is a large file."""
        plan = self.scan_plan(by_channel)
        if is_large(recording):
            return self.rows_in_pieces(Path(recording), plan, **options)
        return [Scanner(plan).whole(self.signal(recording, **options))]

    def alarms(self, recording: Any, **options: Any) -> pd.DataFrame:
        alarming, count = [], 0
        for rows in self.tables(recording, by_channel=True, **options):
            matters = rows["alarm"].to_numpy(bool, na_value=False) | rows["sensor"].notna().to_numpy()
            alarming.append(rows.set_axis(rows.index + count)[matters])
            count += len(rows)
        table = pd.concat([rows for rows in alarming if len(rows)] or alarming[-1:])
        return events(table, self.state.layout.schema.channels, self.state.threshold)

    def sample_scores(self, recording: Any) -> SampleScores:
        signal, stride = self.signal(recording), self.state.layout.architecture.stride
        lacking = -len(signal) % stride
        values = np.pad(signal.values, ((0, 0), (0, lacking)), constant_values=np.nan) if lacking else signal.values
        rows = Scanner(self.scan_plan()).whole(replace(signal, values=values, times=None))
        scores = rows["score"].to_numpy(copy=True)
        if lacking and not np.isnan(scores[-1]):  # a part of a patch has no shape, so the score before it stands
            scores[-1] = np.fmax(scores[-1], scores[-2])
        samples = np.arange(len(signal.recording))
        step = signal.columns(samples, samples)[0] // stride
        return SampleScores(scores[step], step, bool(self.count_seen([signal])))

    def explain(self, data: Dataset, label: Any) -> SensorExplanation:
        """A detector scores each channel anyway."""
        refuse_label(label)
        signal, layout = self.signal(data.recordings[0]), self.state.layout
        rows = Scanner(self.scan_plan(by_channel=True)).whole(signal).set_index("start")
        moments = rows[[f"score_{name}" for name in layout.schema.channels]].set_axis(layout.schema.channels, axis=1)
        # The mean of the highest twentieth, so that a lasting deviation outranks a blip.
        weights = moments[moments >= moments.quantile(0.95)].mean().sort_values(ascending=False)
        samples = signal.values[:, : len(rows) * layout.architecture.stride]
        return SensorExplanation(None, weights, moments, samples, layout.schema)


def new_network(layout: DetectorLayout) -> NextPatchTransformer:
    return NextPatchTransformer(len(layout.schema.channels), **layout.architecture.arguments())
