"""What every sensor model shares: its life cycle, its input schema and its folder."""

import json
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from torch import Tensor, nn

from patchloom.data.grid import Signal
from patchloom.data.lengths import Length, describe_length, to_samples
from patchloom.data.paths import are_paths, is_path
from patchloom.data.recording import Recording
from patchloom.data.schema import Schema
from patchloom.data.watch import SensorWatch
from patchloom.data.windows import Corpus, Windows
from patchloom.devices import few_threads, idle_cores, resolve_device, seeded
from patchloom.errors import InputError, check_choice, check_count, check_positive, listed
from patchloom.feedback import few_notes, note
from patchloom.models.fitted import Fitted, seed_of
from patchloom.nn.weights import build_with
from patchloom.patches import patch_grid
from patchloom.reading.files import find_recordings
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.datasets import as_dataset, read_cases
from patchloom.reading.options import ReadOptions
from patchloom.reading.pieces import read_pieces
from patchloom.reading.recordings import piece_as_recording
from patchloom.reading.roles import assign_roles
from patchloom.reading.table import is_table
from patchloom.runtime.overlap import overlapped
from patchloom.runtime.scanning import Scanner, ScanPlan
from patchloom.runtime.workers import anywhere, in_parts, spread
from patchloom.scoring.occlusion import SensorExplanation, explain_recording
from patchloom.store.configs import TOKENIZERS, TokenizerChoice, tokenizer_config
from patchloom.store.folder import SavedModel, save_model, to_plain
from patchloom.store.migrations import ADDED_IN_FORMAT_3
from patchloom.store.state import as_array, digest, read_state
from patchloom.store.tensors import read_arrays, reading
from patchloom.streaming.feed import Feed
from patchloom.streaming.live import LiveStream
from patchloom.training.loop import Run
from patchloom.workflows.loading import as_model

# name: width, depth, heads
SIZES = {"tiny": (32, 2, 2), "small": (64, 1, 2), "medium": (128, 3, 4), "large": (256, 6, 8)}
_BATCH_SAMPLES = 2**18  # a batch of this many, when predicting, stays in the processor's cache
_BATCH_TOKENS = 2**13
_MOST_REMEMBERED = 20_000  # training recordings


TorchFunction = tuple[nn.Module, Callable[[Tensor], tuple[Tensor, ...]], list[str], int]


class SensorModel(Fitted, BaseEstimator):
    _learned_attribute = "network_"
    kind: ClassVar[str]
    _tokenizers: ClassVar[tuple[str, ...]] = ("auto", *TOKENIZERS)
    _starts_from: ClassVar[tuple[str, ...]]  # the kinds of model that `init` may be
    _state: ClassVar[tuple[str, ...]]  # the fitted attributes that are saved as JSON

    patch: Length
    stride: Length
    size: str
    tokenizer: TokenizerChoice
    init: Any
    mix_channels: bool
    steps: int | str
    rate: float | None
    rpm: float | None
    random_state: Any
    time_limit: float | None
    device: str
    progress: bool | None

    network_: Any
    schema_: Schema
    architecture_: dict[str, Any]  # the network's arguments
    stopped_: str | None  # "time_limit" or "interrupted", if training was cut short
    seen_: dict[str, int]  # a checksum of the start of each training recording: its length
    label_options_: dict[str, Any]  # how the labels and groups were found in the training files

    def _build(self) -> nn.Module:
        """The untrained network for `architecture_`."""
        raise NotImplementedError

    @property
    def channels_(self) -> list[str]:
        return self.schema_.channels

    @property
    def rate_(self) -> float | None:
        return self.schema_.rate

    @property
    def patch_(self) -> int:
        return self.architecture_["patch"]

    @property
    def stride_(self) -> int:
        return self.architecture_["stride"]

    @property
    def tokens_(self) -> int:
        """In a window, a context or a history."""
        return self._tokens(self._span)

    def _on_workers(self, method: str, X: Any, executor: Executor) -> Any:
        """A method's answers for many cases, a part of them on each worker. One table or recording stays whole."""
        self.check_fitted()
        if are_paths(X) and self.kind in ("forecaster", "detector"):  # to these, a folder is one recording
            parts = [anywhere(X)] if is_path(X) else in_parts(list(map(anywhere, X)), 64)
        elif are_paths(X):
            parts = in_parts(list(map(anywhere, find_recordings(X))), 64)
        elif isinstance(X, Dataset):
            parts = [X.with_segments(rows) for rows in in_parts(X.segments, 4096)]
        elif (isinstance(X, list | tuple) or getattr(X, "ndim", 0) == 3) and len(X) and not np.isscalar(X[0]):
            parts = in_parts(X, 4096)
        else:
            parts = [X]
        answers = list(spread(_call, (self, method), parts, executor))
        if len(answers) == 1 or isinstance(answers[0], list):
            return answers[0] if len(answers) == 1 else [answer for part in answers for answer in part]
        return np.concatenate(answers)

    def __sklearn_clone__(self) -> Self:
        """A copy shares its `init`, which scikit-learn would strip of what it has learned."""
        bare = copy(self)
        bare.init = None
        return BaseEstimator.__sklearn_clone__(bare).set_params(init=self.init)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds its weights on the CPU, so that it opens on any machine."""
        state = dict(super().__getstate__())
        if "network_" in state and next(self.network_.parameters()).device.type != "cpu":
            state["network_"] = deepcopy(self.network_).cpu()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "network_" in state and self.device != "cpu":
            self.network_ = self.network_.to(resolve_device(self.device if torch.cuda.device_count() > 1 else "auto"))

    def source(self) -> Any:
        """The fitted model that `init` is or names."""
        if self.init is None:
            return None
        source = as_model(self.init)
        if source.kind not in self._starts_from:
            raise InputError(
                f"init is a {source.kind} model, but a {self.kind} starts from: {listed(self._starts_from)}"
            )
        return source

    def _inherit(self, source: Any, recordings: Sequence[Recording], *lengths: str) -> None:
        """Take the channels, rate and network of `source`. Settings that ask for others are refused."""
        self.schema_ = replace(source.schema_, read_options=dict(recordings[0].read_options))
        own = self.architecture_ = {name: value for name, value in source.architecture_.items() if name != "readout"}
        asked: dict[str, tuple[Any, Any]] = {
            name: (self._length(name, own[name], self.rate_), own[name])
            for name in (*lengths, *(() if self.schema_.coding else ("patch", "stride")))
        }
        asked["mix_channels"] = bool(self.mix_channels), own.get("mix_channels", self.mix_channels)
        asked["causal"] = bool(getattr(self, "causal", self.schema_.causal)), self.schema_.causal
        if "band" in own:
            asked["history"] = self._length("history", source.history_, self.rate_), source.history_
        if self.size != "auto":
            asked["size"] = self.size, next(name for name, sizes in SIZES.items() if sizes[0] == own["width"])
        if self.tokenizer != "auto" and "tokenizer" in own:
            asked["tokenizer"] = tokenizer_config(self.tokenizer), tokenizer_config(own["tokenizer"])
        for name, (wanted, had) in asked.items():
            if wanted != had:
                raise InputError(f"{name} is {wanted}, but the model given as init has {had}; they must agree")

    @property
    def _span(self) -> int:
        """How many first samples tell a recording from others."""
        raise NotImplementedError

    def _remember(self, signals: Sequence[Signal], source: Any) -> None:
        own = {fingerprint(signal.values, self._span): len(signal) for signal in signals[:_MOST_REMEMBERED]}
        earlier = {} if source is None else source.seen_
        self.seen_ = earlier | {key: max(length, earlier.get(key, 0)) for key, length in own.items()}

    def trained_on(self, recordings: Sequence[Recording]) -> int:
        """How many of these begin as a training recording did."""
        signals = self._corpus(recordings, self._span).signals
        return sum(fingerprint(signal.values, self._span) in self.seen_ for signal in signals)

    def reading(self) -> dict[str, Any]:
        """The options for reading later files as the training files were read."""
        schema, columns = self.schema_, getattr(self, "label_options_", {})
        roles = dict.fromkeys(schema.channels if schema.named and not schema.coding else (), "channel")
        roles |= {columns[name]: role for name, role in (("label", "label"), ("group", "key")) if name in columns}
        return schema.read_options | {"assumed_rate": self.rate_, "trained_roles": roles}

    def cases(self, X: Any, **options: Any) -> Dataset:
        """Recordings or files to answer for, as a dataset. Files are read the way the training files were."""
        self.check_fitted()
        if not are_paths(X) and not is_table(X):
            return as_dataset(X, **self.reading() | options)
        return read_cases(X, self.label_options_.get("group"), **self.reading() | options)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model as JSON and safetensors. A model already there is replaced atomically."""
        self.check_fitted()
        params = self.get_params(deep=False) | {"init": None}
        if not isinstance(params["random_state"], int | np.integer):
            params["random_state"] = None
        config, arrays = self._learned()
        save_model(folder, self.kind, {"params": params, **config}, arrays)

    def _learned(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        state = {name: getattr(self, name) for name in ("architecture_", "stopped_", "seen_", *self._state)}
        arrays = {name: tensor.cpu().numpy() for name, tensor in self.network_.state_dict().items()}
        return {"schema": asdict(self.schema_), "state": state}, arrays

    def explain(self, x: Any, label: Any = None) -> SensorExplanation:
        """Which channels and moments of one recording decided the answer; for a classifier, `label` or its own."""
        return explain_recording(self, x, label)

    def identity(self) -> str:
        """The same only for models with the same weights and settings."""
        config, arrays = self._learned()
        config = {name: _of_every_format(settings) for name, settings in config.items()}
        return digest(arrays | {"settings": as_array(json.dumps(config, default=to_plain).encode())}).tobytes().hex()

    def as_function(self) -> TorchFunction:
        """For export: the network, a function of (B, C, L) float64 samples that uses it, its outputs' names, and L."""
        raise NotImplementedError

    def _stepping(self) -> ScanPlan:
        """How the model answers along a signal."""
        raise NotImplementedError

    def stream(
        self, count: int | None = None, *, state: str | os.PathLike[str] | None = None, **options: Any
    ) -> LiveStream:
        """Start a live stream, or go on from the file `state`. Options are those of `read`.

        With `count`, that many streams run in step as one batch, and a chunk is (streams, channels, time).
        """
        self.check_fitted()
        return self._live(self._stepping(), count, state, **options)

    def rows_in_pieces(self, path: Path, steps: ScanPlan | None = None, **options: Any) -> Iterator[pd.DataFrame]:
        """The rows of `annotate` for a file of any size, which is fed to a stream a piece at a time."""
        self.check_fitted()
        live, reading, is_long = None, ReadOptions(**self.reading() | options), None
        for piece in read_pieces(path, reading):
            if is_long is None:
                is_long = not isinstance(piece, Recording) and bool(assign_roles(piece, reading, live=True).variable)
            piece = piece_as_recording(piece, reading) if is_long else piece
            if live is None:  # a recording's channels are chosen already
                chosen: dict[str, Any] = {}
                if isinstance(piece, Recording):
                    chosen = {"rate": piece.rate} | dict.fromkeys(("channels", "exclude", "time", "variable", "value"))
                first_rows = len(piece)
                live = self._live(steps or self._stepping(), None, None, not chosen, first_rows, **options | chosen)
            yield live.push(piece)
        yield from [] if live is None else [live.flush()]

    def _live(
        self,
        steps: ScanPlan,
        count: int | None,
        state: Any,
        from_text: bool = False,
        first_rows: int | None = None,
        **options: Any,
    ) -> LiveStream:
        if count is not None:
            check_count("count", count)
        reading = ReadOptions(**self.reading() | options)
        settings = json.dumps([self.identity(), _of_every_format(asdict(reading)), count, steps.hop], default=to_plain)
        feed = Feed(self.schema_, reading, steps.longest_gap, count, from_text, first_rows)
        identity = digest({"settings": as_array(settings.encode())})
        live = LiveStream(feed, Scanner(steps, count), identity, None if steps.watches else self._watch())
        if state is not None:
            live.restore(read_state(state), state)
        return live

    def _watch(self) -> SensorWatch:
        return SensorWatch(self.schema_.longest_missing, self.schema_.longest_flat, max(16, 8 * self.stride_))

    @classmethod
    def restore(cls, saved: SavedModel, device: str) -> Self:
        saved.verify()
        tensors = {name: torch.from_numpy(array) for name, array in read_arrays(saved.weights).items()}
        with reading(saved.folder):
            model = cls(**{**saved.config["params"], "device": device})
            model.schema_ = Schema(**saved.config["schema"])
            for name in ("architecture_", "stopped_", "seen_", *cls._state):
                setattr(model, name, saved.config["state"][name])
            model.network_ = build_with(model._build, tensors, saved.folder).to(resolve_device(device))
            model._check_restored()
        if model.stopped_ == "interrupted":
            note(f"{saved.folder} was saved from a fit that was interrupted")
        return model

    def _check_restored(self) -> None:
        schema = self.schema_
        lists: list[list[Any]] = [schema.mean, schema.spread, schema.longest_missing, schema.longest_flat]
        counts = {*map(len, lists), self.architecture_["channels"]}
        if counts != {len(self.channels_)}:
            raise ValueError("its channels do not match its network")

    @contextmanager
    def _fitting(self) -> Iterator[tuple[Run, np.random.Generator]]:
        """Around a fit. After Ctrl-C the model keeps its best weights so far, and the interrupt goes on up."""
        self.__dict__.pop("network_", None)
        limit = None if self.time_limit is None else check_positive("time_limit", self.time_limit)
        for name in ("rate", "rpm"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))
        check_choice("size", self.size, ("auto", *SIZES))
        if isinstance(self.tokenizer, str):
            check_choice("tokenizer", self.tokenizer, self._tokenizers)
        check_choice("align", getattr(self, "align", "native"), ("native", "resample"))
        resolve_device(self.device)
        random = np.random.default_rng(seed_of(self.random_state))
        run = Run(None if limit is None else time.monotonic() + limit, self.progress, random)
        with few_threads(idle_cores()), seeded(int(random.integers(2**31))):
            yield run, random
        self.stopped_ = run.stopped
        if run.stopped == "interrupted":
            raise KeyboardInterrupt

    def _length(self, name: str, automatic: int, rate: float | None, rpm: float | None = None) -> int:
        length = getattr(self, name)
        return automatic if length in ("auto", None) else to_samples(name, length, rate, self.rpm or rpm)

    def _steps(self, automatic: float) -> int:
        return round(automatic) if self.steps == "auto" else max(1, round(check_positive("steps", self.steps)))

    def _layers(
        self, span: tuple[str, int], patch: int, size: str, tokenizer: str, rpm: float | None
    ) -> dict[str, Any]:
        """The arguments that all networks share. `patch`, `size` and `tokenizer` are the automatic choices."""
        (name, length), rate = span, self.rate_
        patch = self._length("patch", min(patch, length), rate, rpm)
        stride = self._length("stride", patch, rate, rpm)
        if patch > length:
            raise InputError(f"the patch of {patch:,} samples is longer than the {name} of {length:,}; shorten it")
        if stride > patch:
            raise InputError(f"a stride of {stride:,} samples would skip data between patches of {patch:,}")
        width, depth, heads = SIZES[size if self.size == "auto" else self.size]
        return {
            "channels": len(self.channels_),
            name: length,
            "patch": patch,
            "stride": stride,
            "width": width,
            "depth": depth,
            "heads": heads,
            "tokenizer": tokenizer if self.tokenizer == "auto" else self.tokenizer,
            "mix_channels": bool(self.mix_channels),
        }

    def _band(self, automatic: int, room: int, rpm: float | None) -> int:
        """A causal model's `history` in tokens. Training cannot teach a distance longer than the `room` in its data."""
        band = -(-self._length("history", automatic * self.stride_, self.rate_, rpm) // self.stride_)
        if band > max(room, automatic):
            band = max(room, automatic)
            note(
                f"history is cut to {describe_length(band * self.stride_, self.rate_)}: the training data shows no more"
            )
        return band

    def _tokens(self, length: int) -> int:
        return patch_grid(length, self.patch_, self.stride_, "left")[0]

    def _describe(self, **lengths: int) -> str:
        lengths |= {"patch": self.patch_, "stride": self.stride_}
        return ", ".join(f"{name} {describe_length(samples, self.rate_)}" for name, samples in lengths.items())

    def _corpus(self, recordings: Sequence[Recording], longest_gap: int) -> Corpus:
        with few_notes():
            corpus = Corpus([self.schema_.conform(recording, longest_gap) for recording in recordings])
        if self.schema_.mean:
            self.check_scale(corpus.samples)
        return corpus

    def check_scale(self, samples: np.ndarray) -> None:
        self.schema_.check_scale(samples)

    def _batches(self, count: int, length: int, channels: int) -> list[slice]:
        """Batches sized by samples and tokens, so that a thousand channels take no more memory than one."""
        size = max(
            1, min(_BATCH_SAMPLES // (length * channels), 4 * _BATCH_TOKENS // (self._tokens(length) * channels))
        )
        return [slice(first, first + size) for first in range(0, count, size)]

    def _apply(self, function: Callable[[Tensor], Tensor], windows: Windows, network: nn.Module) -> np.ndarray:
        """A function of the network on every window, given as float64 in the user's units."""
        device = next(network.parameters()).device
        batches = self._batches(len(windows), windows.length, len(self.channels_))

        def answer(batch: slice) -> np.ndarray:
            with torch.inference_mode():
                x = torch.from_numpy(np.ascontiguousarray(windows.take(batch), np.float64))
                return function(x.to(device)).cpu().numpy()

        # A batch for each thread is faster than threads within each operation, and a busy core holds up no other.
        with few_threads(1) as threads:
            apart = threads > 1 and len(batches) > 1 and device.type == "cpu"
            return np.concatenate(list(overlapped(answer, batches, threads) if apart else map(answer, batches)))


def _of_every_format(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in ADDED_IN_FORMAT_3}


def _call(shared: tuple[SensorModel, str], X: Any) -> Any:
    return getattr(*shared)(X)


def fingerprint(values: np.ndarray, length: int) -> str:
    """Recognises a (channels, time) signal by its first samples, to tell when training data is scored."""
    return f"{zlib.crc32(np.ascontiguousarray(values[:, :length], np.float32).data):08x}"


def joined_rows(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """The rows of a stream as one table."""
    parts = list(tables)
    return pd.concat([rows for rows in parts if len(rows)] or parts[-1:], ignore_index=True)
