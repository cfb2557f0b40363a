"""Alarms for whatever is unlike normal running."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from patchloom.data.grid import Signal
from patchloom.data.lengths import Length, describe_length
from patchloom.data.paths import are_paths
from patchloom.data.recording import Recording
from patchloom.data.schema import Schema
from patchloom.data.watch import STATES
from patchloom.data.windows import Corpus
from patchloom.detection.events import STOPPED_SCORE, events
from patchloom.detection.metrics import normal_starts
from patchloom.detection.normal import mask_glitches, short_term_spread
from patchloom.detection.profile import Profile, spread_of_steps
from patchloom.detection.thresholds import Tolerance
from patchloom.detection.training import automatic_steps, train_next_patch
from patchloom.detection.traits import AMPLITUDE, SHAPE, WARM_UP, Traits, traits_of
from patchloom.devices import few_threads, resolve_device
from patchloom.errors import InputError, listed
from patchloom.feedback import few_notes, note
from patchloom.models.sensor import SensorModel, fingerprint, joined_rows
from patchloom.nn.next_patch import NextPatchTransformer
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.datasets import read_faults
from patchloom.reading.options import ReadOptions
from patchloom.reading.pieces import is_large
from patchloom.reading.recordings import as_recording, as_recordings
from patchloom.reading.table import is_table
from patchloom.runtime.scanning import Columns, Memory, Scanner, ScanPlan
from patchloom.store.configs import TokenizerChoice

_HELD_OUT = 0.25
_LEAST_STEPS = 48
_BAND = 32  # tokens
_WILDEST = 1e6  # spreads


class AnomalyDetector(SensorModel):
    """Learns normal running without labels, and scores each step's shape and level against it.

    Shape is the error of a causal transformer that predicts the next patch. `false_alarms` is a rate ("1/day") or a
    share of the time (0.01), and `history` is how far back a token attends.

    >>> signal = np.sin(np.arange(4000) / 5) + np.random.default_rng(0).normal(0, 0.1, 4000)
    >>> model = AnomalyDetector(rate=100, steps=30).fit(signal[:3000])
    >>> model.alarms(np.append(signal[3000:3800], 3 * signal[3800:]))["start"].tolist()
    [8.0]
    """

    kind = "detector"
    _starts_from = ("detector",)
    _state = ("units_", "profile_", "threshold_", "supported_", "label_options_")

    units_: list[float]  # each channel's short-term spread
    profile_: dict[str, Any]
    threshold_: float
    supported_: bool  # whether there was enough normal data to count the false alarms

    def __init__(
        self,
        false_alarms: str | float = "auto",
        *,
        history: Length = "auto",
        patch: Length = "auto",
        stride: Length = "auto",
        tokenizer: TokenizerChoice = "auto",
        mix_channels: bool = False,
        align: str = "native",
        size: str = "auto",
        steps: int | str = "auto",
        init: Any = None,
        rate: float | None = None,
        rpm: float | None = None,
        random_state: int | None = 0,
        time_limit: float | None = None,
        device: str = "auto",
        progress: bool | None = None,
    ) -> None:
        self.false_alarms = false_alarms
        self.history = history
        self.patch = patch
        self.stride = stride
        self.tokenizer = tokenizer
        self.mix_channels = mix_channels
        self.align = align
        self.size = size
        self.steps = steps
        self.init = init
        self.rate = rate
        self.rpm = rpm
        self.random_state = random_state
        self.time_limit = time_limit
        self.device = device
        self.progress = progress

    @property
    def history_(self) -> int:
        return self.architecture_["band"] * self.stride_

    def describe(self) -> str:
        """The resolved lengths and the threshold, in words."""
        return f"{self._describe(history=self.history_)}: alarms above a score of {self.threshold_:.3g}"

    @property
    def _span(self) -> int:
        return self.history_

    def _build(self) -> NextPatchTransformer:
        return NextPatchTransformer(**self.architecture_)

    def _check_restored(self) -> None:
        super()._check_restored()
        (channels, traits), errors = Profile.from_dict(self.profile_).span.shape, 2 + self.network_.bands.shape[1]
        if traits - SHAPE not in (errors, 2 * errors) or not channels == len(self.units_) == len(self.channels_):
            raise ValueError("its profile does not match its network")

    def fit(self, X: Any, y: None = None) -> Self:
        """Train on normal running: a table, a file, a recording or a (channels, time) array, or a list of them.

        Each counts up to its first labelled fault. The last quarter of that is held out of the network's training,
        to set the threshold.
        """
        if y is not None:
            raise InputError("an AnomalyDetector learns from normal running alone; pass no y")
        with self._fitting() as (run, random):
            recordings = _normal_recordings(X, {"rate": self.rate}, {})
            if (source := self.source()) is not None:
                self._inherit(source, recordings)
            else:
                self.schema_ = replace(Schema.of(recordings, self.align == "native"), causal=True)
                self.schema_.name_odd_ones(recordings)
                lengths = [len(own) * (self.rate_ / own.rate if self.rate_ and own.rate else 1) for own in recordings]
                self._choose_layers(round(sum(lengths)), round(max(lengths)), self.rpm or getattr(X, "rpm", None))
            tolerance = self._tolerance()
            corpus, self.schema_, self.units_ = self._normal_corpus(recordings)
            cuts = (np.diff(corpus.offsets) * (1 - _HELD_OUT)).astype(np.int64)
            network = self._build().to(resolve_device(self.device))
            if source is not None:
                network.load_state_dict(source.network_.state_dict())
            steps = self._steps(automatic_steps(cuts.sum() * len(self.channels_) // self.stride_))
            scaled = _scaling(self.schema_, self.units_, network)
            network = train_next_patch(network, corpus, cuts, scaled, steps, run, random)
            self._measure(network, scaled, corpus, cuts, tolerance)
            self._remember(corpus.signals, source)
            self.label_options_ = X.read_options if isinstance(X, Dataset) else {}
            self.network_ = network
        return self

    def calibrate(self, normal: Any) -> Self:
        """Adopt the normal running of another machine or operating point, in place of the old. Nothing is trained."""
        self.check_fitted()
        tolerance = self._tolerance()
        corpus, schema, units = self._normal_corpus(_normal_recordings(normal, self.reading(), self.label_options_))
        cuts = np.zeros(len(corpus.signals), np.int64)
        self._measure(self.network_, _scaling(schema, units, self.network_), corpus, cuts, tolerance)
        self.schema_, self.units_ = schema, units
        self._remember(corpus.signals, self)
        return self

    def _choose_layers(self, total: int, longest: int, rpm: float | None) -> None:
        # With nothing known of the machine, a patch balances the samples in a token against the tokens in a second.
        patch = 2 * self.rate_**0.5 if self.rate_ else min(total**0.5 / 8, 256)
        patch = round(15 * self.rate_ / rpm) if rpm and self.rate_ else 2 ** round(np.log2(max(patch, 1)))
        patch = max(2, min(patch, total // 128, longest // 32))
        self.architecture_ = self._layers(("recording", longest), patch, "tiny", "linear", rpm)
        del self.architecture_["recording"]
        if self.patch_ < 2:
            raise InputError("a patch needs at least 2 samples to have a shape")
        room = int(longest * (1 - _HELD_OUT)) // self.stride_
        self.architecture_["band"] = self._band(_BAND, room, rpm)

    def _tolerance(self) -> Tolerance:
        return Tolerance.parse(self.false_alarms, self.stride_ / self.rate_ if self.rate_ else None)

    @property
    def _longest_gap(self) -> int:
        """Past every layer's band, the running statistics and the longest mean."""
        return (max(self.architecture_["band"], 64) + 16) * self.stride_ + self.patch_

    def _normal_corpus(self, recordings: Sequence[Recording]) -> tuple[Corpus, Schema, list[float]]:
        with few_notes():
            corpus = Corpus([self.schema_.conform(recording, self._longest_gap) for recording in recordings])
        filled = int((~np.isnan(corpus.samples).all(1)).sum())
        longest = int(np.diff(corpus.offsets).max())
        if filled < _LEAST_STEPS * self.stride_ or longest < 2 * WARM_UP * self.stride_:
            raise InputError(
                f"the normal data has {describe_length(filled, self.rate_)}, but a stride of {self.stride_:,} needs "
                f"{_LEAST_STEPS * self.stride_:,}, and {2 * WARM_UP * self.stride_:,} in one recording; give more "
                "data or a shorter patch"
            )
        mask_glitches(corpus.samples, self.channels_)
        schema = self.schema_.measured(corpus.samples)
        return corpus, schema, short_term_spread(corpus.samples, 16 * self.stride_, schema).tolist()

    def _measure(
        self,
        network: NextPatchTransformer,
        scaled: Callable[..., Tensor],
        corpus: Corpus,
        cuts: np.ndarray,
        tolerance: Tolerance,
    ) -> None:
        """Set the profile and the threshold. The network was trained up to the cuts, so its errors count from there."""
        stride, most, recordings, trained, held_out = self.stride_, self._most_steps() * self.stride_, [], [], []
        for first, last, cut in zip(corpus.offsets[:-1], corpus.offsets[1:], -(-cuts // stride), strict=True):
            values, memory = corpus.samples[first : last - (last - first) % stride].T[None], Memory()
            if values.size:
                pieces = (values[..., start : start + most] for start in range(0, values.shape[-1], most))
                parts = [_traits(network, scaled(piece), memory) for piece in pieces]
                recordings.append(np.concatenate([part.weighted for part in parts], 3))
                trained.append(recordings[-1][:, :, :, :cut, SHAPE:])
                usable = np.concatenate([part.share[0].any(0) & ~part.warming_up[0] for part in parts])
                held_out.append(usable & (np.arange(len(usable)) >= cut))
        if sum(map(np.count_nonzero, held_out)) < WARM_UP:
            raise InputError("the end of the normal data, which sets the threshold, is nearly empty; cut that part off")
        coarse = [row for row, period, _ in self.schema_.slow if period * (self.rate_ or 1) > self.patch_ / 2]
        for own in recordings:  # a patch with one or two readings has neither a shape nor an amplitude
            own[:, :, coarse, :, AMPLITUDE:] = 0
        seen_spread = spread_of_steps(recordings)
        for errors in trained:
            errors.fill(0)
        profile = Profile.measure(recordings, seen_spread)
        scores = [
            profile.scores(own, Memory(), np.inf)[0].max((0, 2))[rows]
            for own, rows in zip(recordings, held_out, strict=True)
        ]
        self.threshold_, self.supported_ = tolerance.threshold(np.concatenate(scores), (1 / profile.span).sum())
        self.profile_ = profile.to_dict()
        blind = ~np.any([own[1, 0, :, :, SHAPE].any(1) for own in recordings], 0)
        blind[coarse] = False
        if blind.any():
            note(f"{listed(np.array(self.channels_)[blind])} has too few whole patches for its shape to be watched")

    def _most_steps(self) -> int:
        return max(1, min(2**19 // self.patch_, 2**13) // len(self.channels_))

    def stepping_by_channel(self) -> ScanPlan:
        """With the columns `score_<name>` and `state_<name>` for each channel."""
        return self._stepping(by_channel=True)

    def _stepping(self, by_channel: bool = False) -> ScanPlan:
        network, profile, threshold = self.network_, Profile.from_dict(self.profile_), self.threshold_
        scaled, names = _scaling(self.schema_, self.units_, network), np.array([*self.channels_, None], object)
        watch, states = self._watch(), np.array(STATES, object)

        def answer(samples: np.ndarray, steps: int, memory: Memory) -> Columns:
            traits = _traits(network, scaled(samples), memory)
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

        stride, device = self.stride_, network.taper.device
        return ScanPlan(
            answer, stride, stride, stride, self._longest_gap, self._most_steps(), device, True, watches=True
        )

    def signal_of(self, recording: Any) -> Signal:
        self.check_fitted()
        signal = self.schema_.conform(as_recording(recording, ReadOptions(**self.reading())), self._longest_gap)
        if len(signal) < self.stride_:
            raise InputError(
                f"{signal.recording.source} has {len(signal):,} samples, fewer than one step of {self.stride_:,}"
            )
        self.schema_.check_scale(signal.values.T, only_units=True)
        return signal

    def annotate(self, recording: Any) -> pd.DataFrame:
        """A row for each whole step: `start`, `end`, `score`, `alarm`, and the `channel` that scored highest.

        `score` is the larger of `level` and `shape`, and alarms too where `sensor` is "dead" or "stuck". `present` is
        the share of the step's samples that hold data.
        """
        if is_large(recording):
            return joined_rows(self.rows_in_pieces(Path(recording)))
        signal = self.signal_of(recording)
        return Scanner(self._stepping()).whole(signal)

    def alarms(self, recording: Any, **options: Any) -> pd.DataFrame:
        """A row for each event: `start`, `end`, peak `score`, its `kind`, and each channel's share of it.

        Options are those of `read`.
        """
        self.check_fitted()
        steps, loud, count = self.stepping_by_channel(), [], 0
        if is_large(recording):
            tables: Iterable[pd.DataFrame] = self.rows_in_pieces(Path(recording), steps, **options)
        else:
            tables = [
                Scanner(steps).whole(self.signal_of(as_recording(recording, ReadOptions(**self.reading() | options))))
            ]
        for rows in tables:
            loud.append(
                rows.set_axis(rows.index + count)[
                    rows["alarm"].to_numpy(bool, na_value=False) | rows["sensor"].notna().to_numpy()
                ]
            )
            count += len(rows)
        return events(pd.concat([rows for rows in loud if len(rows)] or loud[-1:]), self.channels_, self.threshold_)

    def anomaly_score(self, X: Any, executor: Executor | None = None) -> Any:
        """For each sample, in time order, the score of the step that holds it; NaN where that step has no data.

        (channels, time) gives (time,), and (cases, channels, time) gives (cases, time). A list gives a list.
        """
        if executor is not None:
            return self._on_workers("anomaly_score", X, executor)
        if getattr(X, "ndim", 0) == 3 or (isinstance(X, list | tuple) and len(X) and not np.isscalar(X[0])):
            with few_notes():
                scores = [self.anomaly_score(case) for case in X]
            return np.array(scores) if isinstance(X, np.ndarray) else scores
        return self.sample_scores(X)[0]

    def predict(self, X: Any, executor: Executor | None = None) -> Any:
        """For each sample, True if its score is over `threshold_`, or if it has none: no data is never normal."""
        scores = self.anomaly_score(X, executor)
        return (
            [~(own <= self.threshold_) for own in scores] if isinstance(scores, list) else ~(scores <= self.threshold_)
        )

    def sample_scores(self, recording: Any) -> tuple[np.ndarray, np.ndarray, bool]:
        """Each row's score, the step that gave it, and whether the recording was trained on."""
        signal = self.signal_of(recording)
        lacking = -len(signal) % self.stride_
        values = np.pad(signal.values, ((0, 0), (0, lacking)), constant_values=np.nan) if lacking else signal.values
        scores = (
            Scanner(self._stepping()).whole(replace(signal, values=values, times=None))["score"].to_numpy(copy=True)
        )
        if lacking and not np.isnan(scores[-1]):  # a part of a patch has no shape, so the last verdict on that stands
            scores[-1] = np.fmax(scores[-1], scores[-2])
        rows = np.arange(len(signal.recording))
        step = signal.columns(rows, rows)[0] // self.stride_
        return scores[step], step, fingerprint(signal.values, self.history_) in self.seen_


def _normal_recordings(data: Any, options: dict[str, Any], labelling: dict[str, Any]) -> list[Recording]:
    """Files and tables are read as `fit detect` reads them, so that what they label as a fault is not learned."""
    if isinstance(data, list | tuple) and not are_paths(data) and any(map(is_table, data)):
        with few_notes():
            return [recording for item in data for recording in _normal_recordings(item, options, labelling)]
    if are_paths(data) or is_table(data):
        data = read_faults(data, labelling.get("label"), labelled=False, **options)
    if isinstance(data, Dataset):
        lengths = normal_starts(data, labelling.get("normal"))
        data = [recording.head(length) for recording, length in zip(data.recordings, lengths, strict=True) if length]
    return as_recordings(data, ReadOptions(**options))


def _scaling(schema: Schema, units: list[float], network: NextPatchTransformer) -> Callable[..., Tensor]:
    """From (B, C, L) samples, of the `source` channels or of all, to the network's input."""
    mean, unit, device = np.array(schema.mean)[:, None], np.array(units)[:, None], network.taper.device

    def scaled(samples: np.ndarray, source: np.ndarray | slice = slice(None)) -> Tensor:
        reach = _WILDEST * unit[source]
        centred = np.minimum(np.maximum(np.subtract(samples, mean[source], order="C"), -reach), reach)
        return torch.from_numpy(centred / unit[source]).to(device)

    return scaled


def _traits(network: NextPatchTransformer, x: Tensor, memory: Memory) -> Traits:
    config = network.encoder.config
    small = config.width <= 64 and (config.band or 0) <= 256  # then more threads gain nothing, and stall on a busy core
    with torch.inference_mode(), few_threads(1 if small else None):
        return traits_of(network(x, memory.cache), network.shape.patch, memory)
