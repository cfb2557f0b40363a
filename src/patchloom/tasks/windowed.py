"""What the classifier and the regressor share: from cases to windows, and from windows back to cases."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from patchloom.data.dataset import Dataset, label_key
from patchloom.data.lengths import Length
from patchloom.data.readers.datasets import as_dataset, read_cases
from patchloom.data.readers.options import ReadOptions
from patchloom.data.readers.paths import are_paths
from patchloom.data.readers.recordings import as_recording
from patchloom.data.recording import as_floats
from patchloom.data.schema import Schema
from patchloom.data.windows import Corpus, Windows
from patchloom.errors import InputError, check_memory
from patchloom.feedback import note
from patchloom.nn.window_model import WindowTransformer
from patchloom.tasks.base import SensorModel, fingerprint
from patchloom.training.augment import Augmentation, draw
from patchloom.training.devices import resolve_device
from patchloom.training.loop import Plan, Run

_MOST_REMEMBERED = 20_000  # training recordings
_BATCH = 96
_LEARNING_RATE = 6e-3  # at a width of 64


class WindowModel(SensorModel):
    _state: ClassVar[tuple[str, ...]] = ("hop_", "whole_cases_", "groups_", "label_options_")

    hop_: int
    whole_cases_: bool  # each case is about one window, as in the UEA archive
    groups_: list[str]
    label_options_: dict[str, Any]  # how `read_dataset` found the training labels

    def __init__(
        self,
        window: Length = "auto",
        *,
        hop: Length = "auto",
        patch: Length = "auto",
        stride: Length = "auto",
        tokenizer: str = "auto",
        mix_channels: bool = True,
        size: str = "auto",
        steps: int | str = "auto",
        rate: float | None = None,
        rpm: float | None = None,
        random_state: int | None = 0,
        time_limit: float | None = None,
        device: str = "auto",
        progress: bool | None = None,
    ) -> None:
        self.window = window
        self.hop = hop
        self.patch = patch
        self.stride = stride
        self.tokenizer = tokenizer
        self.mix_channels = mix_channels
        self.size = size
        self.steps = steps
        self.rate = rate
        self.rpm = rpm
        self.random_state = random_state
        self.time_limit = time_limit
        self.device = device
        self.progress = progress

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        return tags

    @property
    def window_(self) -> int:
        return self.architecture_["window"]

    def describe(self) -> str:
        """The resolved lengths, in words."""
        return f"{self._describe(window=self.window_, hop=self.hop_)}: {self._tokens(self.window_)} tokens"

    def _build(self) -> WindowTransformer:
        return WindowTransformer(**self.architecture_)

    def _train(
        self, data: Dataset, corpus: Corpus, windows: Windows, labels: np.ndarray, run: Run, random: np.random.Generator
    ) -> None:
        """Set `network_`."""
        raise NotImplementedError

    def _answers(self, embeddings: np.ndarray) -> np.ndarray:
        """For each window, its probabilities or its value: (windows, outputs)."""
        raise NotImplementedError

    def _columns(self, answers: np.ndarray) -> dict[str, np.ndarray]:
        """Answers as the columns of a table."""
        raise NotImplementedError

    def labelled_windows(self, corpus: Corpus, segments: pd.DataFrame) -> tuple[Windows, np.ndarray]:
        """The windows that are trained or scored, and the label of each."""
        windows = corpus.windows(segments, self.window_, self.hop_, reach_end=self.whole_cases_)
        windows = windows[windows.share_present() > 0]
        return windows, segments["label"].to_numpy()[windows.case]

    def resolve_window(self, data: Dataset) -> tuple[int, float | None]:
        """The window in samples, and the rate that they are counted at. Only the cases' lengths are looked at."""
        rate = Schema.of(data.recordings).rate
        rows, lengths, scale = data.segments, *_sizes(data, rate)
        spans = ((rows["end"] - rows["start"]) * scale).to_numpy()
        if (spans == lengths * scale).all() and spans.max() <= (16_384 if len(spans) >= 50 else 2048):
            automatic = round(spans.max())
        else:
            # Several windows to a typical segment. Points and per-sample labels say nothing of that.
            typical = np.median(spans) / 4 if np.median(spans) >= 16 else min(128, lengths.sum() / 50)
            automatic = int(2 ** np.floor(np.log2(np.clip(typical, 16, 2048))))
        return self._length("window", automatic, rate, data.rpm), rate

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Train on a `Dataset`, on labelled files, or on cases with a label `y` (and a group) each.

        Cases are a (cases, channels, time) array, or a list of recordings, tables or (channels, time) arrays.
        """
        with self._fitting() as (run, random):
            data = as_dataset(X, y, groups).with_rate(self.rate)
            data.check_labelled()
            self.schema_ = Schema.of(data.recordings)
            window, rate = self.resolve_window(data)
            lengths, scale = _sizes(data, rate)
            if window > 4 * (longest := round((lengths * scale).max())):
                raise InputError(
                    f"the window of {window:,} samples is far longer than the longest recording, {longest:,}"
                )
            check_memory("a batch of windows", 200.0 * window * len(self.channels_) * 8, "use a shorter window")
            self.hop_ = self._length("hop", max(1, window // 2), rate, data.rpm)
            self.whole_cases_ = bool(longest <= window)
            patch = max(min(8, max(2, window // 3)), -(-window // 32) * 4)  # about eight tokens
            self.architecture_ = self._layers(("window", window), patch, "small", "conv", data.rpm)

            corpus = self._corpus(data.recordings, window)
            windows, labels = self.labelled_windows(corpus, data.segments)
            if len(windows) < 2:
                raise InputError(f"the data gives {len(windows)} windows of {window:,} samples; use a shorter window")
            self.schema_ = self.schema_.measured(windows.covered())
            self.groups_ = sorted(set(map(label_key, data.segments["group"].dropna().unique())))
            self.label_options_ = data.read_options
            self.seen_ = {fingerprint(each.values, window): len(each) for each in corpus.signals[:_MOST_REMEMBERED]}
            self._train(data, corpus, windows, labels, run, random)
        return self

    def _start(self, outputs: int, count: int) -> tuple[WindowTransformer, Plan, int]:
        """An untrained network, the plan for `count` windows, and the batch size."""
        self.architecture_["outputs"] = outputs
        samples = self.window_ * len(self.channels_)
        tokens = self._tokens(self.window_) * (1 if self.mix_channels else len(self.channels_))
        batch = int(np.clip(min(2**17 // samples, 2**13 // tokens), 8, _BATCH if count > 1000 else 32))
        independent = count * min(1, 2 * self.hop_ / self.window_)  # a small hop adds windows, but no data
        steps = self._steps(np.clip(16 * independent**0.5, 300, 3000))
        plan = Plan(steps, _LEARNING_RATE * (64 / self.architecture_["width"]) ** 0.5)
        return self._build().to(resolve_device(self.device)), plan, batch

    def _drawing(
        self, network: WindowTransformer, augmentation: Augmentation, random: np.random.Generator
    ) -> Callable[[Windows, np.ndarray], Tensor]:
        mean, scale, device = np.array(self.schema_.mean), self.schema_.scale, network.head.weight.device
        return lambda windows, index: torch.from_numpy(draw(windows, index, mean, scale, augmentation, random)).to(
            device
        )

    def _embed_windows(self, windows: Windows, network: WindowTransformer | None = None) -> np.ndarray:
        network = network or self.network_
        mean, scale = (
            torch.tensor(values, dtype=torch.float64, device=network.head.weight.device).unsqueeze(1)
            for values in (self.schema_.mean, self.schema_.scale)
        )
        return self._apply(lambda x: network.embed((x - mean) / scale), windows, network)

    def _outputs(self, embeddings: np.ndarray, network: WindowTransformer | None = None) -> np.ndarray:
        weight, bias = (part.detach().cpu().numpy() for part in (network or self.network_).head.parameters())
        return np.einsum("nd,kd->nk", embeddings, weight) + bias  # no BLAS: its threads would fight torch's

    def cases(self, X: Any, **options: Any) -> Dataset:
        """Anything that `predict` takes, as a dataset. Files are read the way the training files were."""
        self.check_fitted()
        if not are_paths(X):
            return as_dataset(X)
        return read_cases(X, self.label_options_.get("group"), **self.reading() | options)

    def _case_windows(self, X: Any) -> Windows:
        self.check_fitted()
        if isinstance(X, np.ndarray) and X.ndim == 2:
            X = X[:, None] if len(self.channels_) == 1 else X[None]
        if isinstance(X, np.ndarray) and X.ndim == 3 and len(X) and X.shape[2] == self.window_:
            self.schema_.check_count(X.shape[1], f"X, of shape {X.shape},")
            windows = Windows.of_cases(as_floats(X, "X"))
            self.schema_.check_scale(windows.samples)
            return windows
        data = self.cases(X)
        return self._corpus(data.recordings, self.window_).windows(data.segments, self.window_, self.hop_, True)

    def _per_case(self, X: Any, transform: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        windows = self._case_windows(X)
        return mean_per_case(transform(self._embed_windows(windows)), windows)

    def embed(self, X: Any) -> np.ndarray:
        """A vector for each case: (cases, width). A long case is the mean of its windows."""
        return self._per_case(X, lambda embeddings: embeddings).astype(np.float32)

    def annotate(self, recording: Any) -> pd.DataFrame:
        """A row for each window of one recording, with its `start` and `end` in the recording's own time."""
        self.check_fitted()
        return self.table(Dataset([as_recording(recording, ReadOptions(**self.reading()))]), True).drop(columns="path")

    def table(self, data: Dataset, per_window: bool, embed: bool = False) -> pd.DataFrame:
        """`path`, `start`, `end` and the answer (or the embedding), for each case or for each of its windows."""
        corpus = self._corpus(data.recordings, self.window_)
        windows = corpus.windows(data.segments, self.window_, self.hop_, reach_end=not per_window)
        results = self._embed_windows(windows)
        results = results if embed else self._answers(results)
        source, present = data.segments["recording"].to_numpy(), windows.share_present() > 0
        if per_window:
            source = source[windows.case]
            start, end = np.maximum(windows.start, windows.low), np.minimum(windows.start + self.window_, windows.high)
        else:
            results, (start, end) = mean_per_case(results, windows), corpus.spans(data.segments)
            present = np.bincount(windows.case, present) > 0
        answers = pd.DataFrame({"embedding": list(results.astype(np.float32))} if embed else self._columns(results))
        if not present.all():  # no data is no answer
            whole = dict.fromkeys(answers.select_dtypes("integer"), "Int64")  # else a label 3 would become 3.0
            answers = answers.astype(whole).where(pd.Series(present), axis=0)
        return pd.concat([corpus.locate(source, start, end), answers], axis=1)

    def window_answers(self, data: Dataset) -> tuple[pd.DataFrame, int]:
        """What is scored: `truth`, `group` and the answer for each window, or each case if cases are whole.

        Also how many of the recordings were trained on.
        """
        self.check_fitted()
        corpus = self._corpus(data.recordings, self.window_)
        windows, truth = self.labelled_windows(corpus, data.segments)
        if not len(windows):
            raise InputError("the labelled parts of the data hold no values")
        answers, case = self._answers(self._embed_windows(windows)), windows.case
        if self.whole_cases_:
            case, first = np.unique(case, return_index=True)
            answers, truth = mean_per_case(answers, windows), truth[first]
        seen = sum(fingerprint(signal.values, self.window_) in self.seen_ for signal in corpus.signals)
        return pd.DataFrame(
            {"truth": truth, "group": data.segments["group"].to_numpy()[case], **self._columns(answers)}
        ), seen


def mean_per_case(results: np.ndarray, windows: Windows) -> np.ndarray:
    """Windows count by the data that they hold."""
    first = np.flatnonzero(np.diff(windows.case, prepend=-1))
    weight = windows.share_present()[:, None]
    if empty := (np.add.reduceat(weight, first) == 0).sum():
        note(f"{empty:,} cases hold no values at all, so their answers rest on nothing")
    if len(first) == len(results):
        return results
    return np.add.reduceat(results * (weight + 1e-12), first) / np.add.reduceat(weight + 1e-12, first)


def _sizes(data: Dataset, rate: float | None) -> tuple[np.ndarray, np.ndarray]:
    """For each case, the rows in its recording, and how many samples at `rate` one row makes."""
    source = data.segments["recording"].to_numpy()
    return np.array([len(recording) for recording in data.recordings])[source], 1 / data.rows_per_sample(rate)[source]
