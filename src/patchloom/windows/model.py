"""What the classifier and the regressor share: from cases to windows, and from windows back to cases."""

from collections.abc import Callable
from concurrent.futures import Executor
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from patchloom.data.events import Coding, are_sparse, extent
from patchloom.data.labels import label_key
from patchloom.data.lengths import Length, describe_duration
from patchloom.data.recording import as_floats
from patchloom.data.schema import Schema, common_rate
from patchloom.data.windows import Corpus, Windows
from patchloom.detection.traits import moving_count
from patchloom.devices import few_threads, resolve_device
from patchloom.errors import MAX_TOKENS, InputError, check_limit, check_memory, check_positive, listed
from patchloom.features.periods import dominant_periods, patch_for
from patchloom.feedback import few_notes
from patchloom.models.sensor import SIZES, SensorModel, TorchFunction, fingerprint, joined_rows
from patchloom.nn.window_model import WindowTransformer
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.datasets import as_dataset, has_a_case_per_row
from patchloom.reading.labelled.screening import screened
from patchloom.reading.options import ReadOptions
from patchloom.reading.pieces import is_large
from patchloom.reading.recordings import as_recording
from patchloom.reading.table import is_table
from patchloom.runtime.scanning import Columns, Memory, Scanner, ScanPlan
from patchloom.store.configs import TokenizerChoice
from patchloom.training.augment import Augmentation, draw
from patchloom.training.loop import Plan, Run
from patchloom.windows.events import EVENT_TOKENIZERS, bins_for, embed_events, event_network

_BATCH = 96
_LEARNING_RATE = 6e-3  # at a width of 64


class WindowModel(SensorModel):
    _state: ClassVar[tuple[str, ...]] = ("hop_", "whole_cases_", "groups_", "label_options_", "fitted_on_")

    _tokenizers = (*SensorModel._tokenizers, *EVENT_TOKENIZERS)
    _starts_from = ("pretrained", "classifier", "regressor")

    hop_: int
    whole_cases_: bool  # each case is about one window, as in the UEA archive
    groups_: list[str]
    fitted_on_: (
        dict[str, Any] | None
    )  # of an array or a table with `y`: its `features`, and whether y was `per_instant`
    _answers_at_end = False  # an answer is of its window's last sample, and not of all of it

    def __init__(
        self,
        window: Length = "auto",
        *,
        hop: Length = "auto",
        patch: Length = "auto",
        stride: Length = "auto",
        tokenizer: TokenizerChoice = "auto",
        mix_channels: bool = True,
        align: str = "native",
        max_tokens: int = 512,
        causal: bool = False,
        history: Length = "auto",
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
        self.window = window
        self.hop = hop
        self.patch = patch
        self.stride = stride
        self.tokenizer = tokenizer
        self.mix_channels = mix_channels
        self.align = align
        self.max_tokens = max_tokens
        self.causal = causal
        self.history = history
        self.size = size
        self.steps = steps
        self.init = init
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

    @property
    def n_features_in_(self) -> int:
        """As scikit-learn counts them: the second axis of X, or else the channels."""
        return self.fitted_on_["features"] if self.fitted_on_ else len(self.channels_)

    @property
    def _span(self) -> int:
        return self.window_

    @property
    def history_(self) -> int | None:
        """How far back a token of a causal model attends."""
        return self.architecture_["band"] * self.stride_ if self.schema_.causal else None

    def describe(self) -> str:
        """The resolved lengths, in words."""
        if self.schema_.coding and self.rate_:
            tokens = f"up to {self._token_budget:,} events" if self._token_budget else f"{self.window_} bins"
            return f"window {describe_duration(self.window_ / self.rate_)}: {tokens} as tokens"
        history = {"history": self.history_} if self.history_ else {}
        return f"{self._describe(window=self.window_, hop=self.hop_, **history)}: {self._tokens(self.window_)} tokens"

    def _build(self) -> Any:
        if self.schema_.coding:
            return event_network(Coding(**self.schema_.coding), self.architecture_)
        return WindowTransformer(**self.architecture_)

    def _train(
        self, data: Dataset, corpus: Corpus, windows: Windows, labels: np.ndarray, run: Run, random: np.random.Generator
    ) -> None:
        """Set `network_`."""
        raise NotImplementedError

    def _rescaling(self) -> tuple[float, np.ndarray]:
        """The gain and the offsets from the network's outputs to logits or to a value."""
        raise NotImplementedError

    def _answers(self, embeddings: np.ndarray) -> np.ndarray:
        """For each window, its probabilities or its value: (windows, outputs)."""
        gain, offset = self._rescaling()
        return self._outputs(embeddings).astype(np.float64) * gain + offset

    def _check_regular(self, doing: str) -> None:
        if self.schema_.coding:
            raise InputError(f"a model on bins or events cannot {doing}; give predict each recording whole")

    def as_function(self) -> TorchFunction:
        self._check_regular("be exported")
        network = deepcopy(self.network_).cpu()
        scaled, (gain, offsets) = self._scaling(network), self._rescaling()
        offset, labels = torch.from_numpy(offsets), self.kind == "classifier"

        def function(x: Tensor) -> tuple[Tensor, ...]:
            embedding = network.embed(scaled(pad(x, (self._lead, 0), value=torch.nan)))
            answer = network.head(embedding).double() * gain + offset
            return answer.softmax(1) if labels else answer[:, 0], embedding

        return network, function, ["probabilities" if labels else "values", "embeddings"], self.window_

    @property
    def _lead(self) -> int:
        """The samples before its window that a causal model is shown."""
        return self.history_ + -(self.window_ + self.history_) % self.stride_ if self.history_ else 0

    def _columns(self, answers: np.ndarray) -> dict[str, np.ndarray]:
        """Answers as the columns of a table."""
        raise NotImplementedError

    def labelled_windows(self, corpus: Corpus, segments: pd.DataFrame) -> tuple[Windows, np.ndarray]:
        """The windows that are trained or scored, and the label of each."""
        windows = corpus.windows(segments, self.window_, self.hop_, reach_end=self.whole_cases_)
        windows = windows[windows.share_present() > 0]
        return windows, segments["label"].to_numpy()[windows.case]

    def takes_events(self, data: Dataset) -> bool:
        if (source := self.source()) is not None:
            return bool(source.schema_.coding)
        return self.tokenizer in EVENT_TOKENIZERS or (self.tokenizer == "auto" and are_sparse(data.recordings))

    @property
    def _token_budget(self) -> int | None:
        """Set for a model with a token for each event."""
        return self.architecture_.get("max_tokens")

    def resolve_window(self, data: Dataset) -> tuple[int, float | None]:
        """The window in samples, and the rate that they are counted at. Only the cases' lengths are looked at."""
        if (source := self.source()) is not None:
            return source.window_, source.rate_
        if self.takes_events(data):
            return bins_for(data, self.window, self.patch)
        rate = self._schema_for(data).rate
        rows, lengths, scale = data.segments, *_sizes(data, rate)
        spans = ((rows["end"] - rows["start"]) * scale).to_numpy()
        if (spans == lengths * scale).all() and spans.max() <= (16_384 if len(spans) >= 50 else 2048):
            automatic = round(spans.max())
        else:
            # Several windows to a typical segment. Points and per-sample labels say nothing of that.
            typical = np.median(spans) / 4 if np.median(spans) >= 16 else min(128, lengths.sum() / 50)
            automatic = int(2 ** np.floor(np.log2(np.clip(typical, 16, 2048))))
        return self._length("window", automatic, rate, data.rpm), rate

    def training_data(self, X: Any, y: Any = None, groups: Any = None) -> Dataset:
        data = as_dataset(X, y, groups).with_rate(self.rate)
        data.check_labelled()
        return data if data.whole else screened(data, self.kind == "classifier")

    def _schema_for(self, data: Dataset, native: bool = False) -> Schema:
        data = data.whole or data
        rates = np.array([recording.rate or np.inf for recording in data.recordings])[data.segments["recording"]]
        slow = pd.Series(rates < 0.9 * (common_rate(data.recordings) or 0))
        # If the few slower files are most of a class, their bandwidth would give that class away.
        lowest = self.kind == "classifier" and slow.any() and slow.groupby(data.labels).mean().max() > 0.5
        return Schema.of(data.recordings, native, lowest)

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Train on a `Dataset`, on labelled files, or on cases with a label `y` (and a group) each.

        Cases are a (cases, channels, time) array, or a list of recordings, tables or (channels, time) arrays.
        """
        with self._fitting() as (run, random):
            data, source = self.training_data(X, y, groups), self.source()
            if self.history != "auto" and not self.causal:
                raise InputError("history is for a causal model: give causal too")
            if source is not None:
                self._inherit(source, data.recordings, "window")
            else:
                (self._lay_out_bins if self.takes_events(data) else self._lay_out_patches)(data)
            window, rate = self.window_, self.rate_
            if self.schema_.coding:
                self.whole_cases_ = all(np.ptp(extent(own)) * rate <= window + 1e-6 for own in data.recordings)
            else:
                self.whole_cases_ = bool(_longest(data, rate) <= window)
            self.hop_ = self._length("hop", self.stride_ if self.causal else max(1, window // 2), rate, data.rpm)
            if self.causal and self.hop_ % self.stride_:
                raise InputError(f"a causal model's hop must be whole strides of {self.stride_:,}, not {self.hop_:,}")

            corpus = self._corpus(data.recordings, window)
            windows, labels = self.labelled_windows(corpus, data.segments)
            if len(windows) < 2:
                raise InputError(f"the data gives {len(windows)} windows of {window:,} samples; use a shorter window")
            if self.causal and source is None:
                # With half a window, every window has tokens that see all that they will see in a stream.
                room = int((windows.high - windows.low).max()) // self.stride_
                self.architecture_["band"] = self._band(-(-self._tokens(window) // 2), room, data.rpm)
            if source is None:  # inherited weights expect the scaling that they were trained with
                self.schema_ = self.schema_.measured(windows.covered())
            seen = map(label_key, data.segments["group"].dropna().unique())
            self.groups_ = sorted({*seen, *(source.groups_ if source else ())})
            self.label_options_, self.fitted_on_ = data.read_options, None
            if y is not None and len(getattr(X, "shape", ())) > 1:
                self.fitted_on_ = {"features": X.shape[1], "per_instant": is_table(X) and not has_a_case_per_row(X, y)}
            self._remember(corpus.signals, source)
            self._train(data, corpus, windows, labels, run, random)
        return self

    def _lay_out_patches(self, data: Dataset) -> None:
        self.schema_ = replace(self._schema_for(data, self.align == "native"), causal=bool(self.causal))
        self.schema_.name_odd_ones(data.recordings)
        window, rate = self.resolve_window(data)
        if window > 4 * (longest := _longest(data, rate)):
            raise InputError(f"the window of {window:,} samples is far longer than the longest recording, {longest:,}")
        check_memory("a batch of windows", 200.0 * window * len(self.channels_) * 8, "use a shorter window")
        patch = max(min(8, max(2, window // 3)), -(-window // 32) * 4)  # about eight tokens
        if self.patch == "auto" and not self.schema_.slow and (period := _strongest_period(data, window, rate)):
            patch = patch_for(period, patch)
        self.architecture_ = self._layers(("window", window), patch, "small", "conv", data.rpm)
        if self.schema_.slow:
            self.architecture_["thinning"] = self.schema_.thinning(self.patch_, self.stride_)

    def _lay_out_bins(self, data: Dataset) -> None:
        if self.causal or self.stride != "auto":
            raise InputError("causal and stride are for regular samples, not for bins or events")
        window, rate = bins_for(data, self.window, self.patch)
        with few_notes():
            self.schema_ = Schema.of_events(data.recordings, rate, window)
        sizes = dict(
            zip(("width", "depth", "heads"), SIZES["small" if self.size == "auto" else self.size], strict=True)
        )
        self.architecture_ = {"channels": len(self.channels_), "window": window, "patch": 1, "stride": 1, **sizes}
        if self.tokenizer == "events":
            check_limit(
                "tokens in one attention span",
                budget := round(check_positive("max_tokens", self.max_tokens)),
                MAX_TOKENS,
                "lower max_tokens",
            )
            self.architecture_["max_tokens"] = max(1, budget)

    def _windows_in_all(self, data: Dataset) -> int:
        """About how many windows all the data has, of which `data` may be the training part."""
        data = data.whole or data
        spans = (data.segments["end"] - data.segments["start"]).to_numpy() * _sizes(data, self.rate_)[1]
        return int(((spans - self.window_).clip(min=0) // self.hop_ + 1).sum())

    def _start(self, outputs: int, count: int) -> tuple[WindowTransformer, Plan, int]:
        """An untrained network, the plan for `count` windows, and the batch size."""
        self.architecture_["outputs"] = outputs
        network = self._build().to(resolve_device(self.device))
        if (source := self.source()) is not None:
            body = {key: own for key, own in source.network_.state_dict().items() if not key.startswith("head.")}
            network.load_state_dict(body, strict=False)  # it may also have a readout, which is solved anew
            if source.kind == self.kind:
                with torch.no_grad():
                    weight, bias = (part.to(network.head.weight) for part in source.network_.head.parameters())
                    self._take_head(network.head, weight[:, : network.head.in_features], bias, source)
        if self.schema_.coding:
            plan = Plan(
                self._steps(np.clip(count / 8, 600 if self._token_budget else 400, 3000)),
                2e-3 * (64 / self.architecture_["width"]) ** 0.5,
                0.2,
            )
            return network, plan, 32 if self._token_budget else 96
        samples = self.window_ * len(self.channels_)
        tokens = self._tokens(self.window_) * (1 if self.mix_channels else len(self.channels_))
        batch = int(np.clip(min(2**17 // samples, 2**13 // tokens), 8, _BATCH if count > 1000 else 32))
        independent = count * min(1, 2 * self.hop_ / self.window_)  # a small hop adds windows, but no data
        steps = self._steps(np.clip(16 * independent**0.5, 300, 3000))
        plan = Plan(steps, _LEARNING_RATE * (64 / self.architecture_["width"]) ** 0.5)
        return network, plan, batch

    def _take_head(self, head: torch.nn.Linear, weight: Tensor, bias: Tensor, source: Any) -> None:
        """Start from the head of a model of the same kind."""
        head.weight.copy_(weight), head.bias.copy_(bias)

    def _drawing(
        self, network: WindowTransformer, augmentation: Augmentation, random: np.random.Generator
    ) -> Callable[[Windows, np.ndarray], Tensor]:
        mean, scale, device = np.array(self.schema_.mean), self.schema_.scale, network.head.weight.device

        def drawn(windows: Windows, index: np.ndarray) -> Tensor:
            if self._token_budget:  # a quarter of the budget trains faster, and varies the cases
                return torch.from_numpy(windows.take_events(index, -(-self._token_budget // 4), random)).to(device)
            if self.schema_.coding:
                return self._scaling(network)(torch.from_numpy(windows.take(index)).to(device))
            # A causal model learns to answer both from a cold start and with a past behind it.
            windows = windows if not self.causal or random.random() < 0.3 else self._with_past(windows)
            return torch.from_numpy(draw(windows, index, mean, scale, augmentation, random)).to(device)

        return drawn

    def _with_past(self, windows: Windows) -> Windows:
        """For a causal model, windows that also show what came before them in their segment."""
        if not self.history_ or not len(windows):
            return windows
        lead = min(self.history_, int((windows.high - windows.low).max()) - self.window_)
        return windows.with_lead(max(lead, 0) + -(self.window_ + max(lead, 0)) % self.stride_)

    def _scaling(self, network: WindowTransformer) -> Callable[[Tensor], Tensor]:
        mean, scale = (
            torch.tensor(values, dtype=torch.float64, device=network.head.weight.device).unsqueeze(1)
            for values in (self.schema_.mean, self.schema_.scale)
        )
        return lambda x: (x - mean) / scale

    def _embed_windows(self, windows: Windows, network: WindowTransformer | None = None) -> np.ndarray:
        network = network or self.network_
        scaled = self._scaling(network)
        if budget := self._token_budget:
            return embed_events(network, windows, budget)
        if self.history_:  # the same length for every batch, so that a case's answer never depends on the others
            windows = windows.with_lead(self._lead)
        return self._apply(lambda x: network.embed(scaled(x)), windows, network)

    def _outputs(self, embeddings: np.ndarray, network: WindowTransformer | None = None) -> np.ndarray:
        weight, bias = (part.detach().cpu().numpy() for part in (network or self.network_).head.parameters())
        return np.einsum("nd,kd->nk", embeddings, weight) + bias  # no BLAS: its threads would fight torch's

    def _case_windows(self, X: Any) -> Windows:
        X = X.to_numpy() if self._has_a_case_per_row(X) else X
        if isinstance(X, np.ndarray) and X.ndim == 2:
            X = X[:, None] if len(self.channels_) == 1 else X[None]
        if isinstance(X, np.ndarray) and X.ndim == 3 and len(X) and X.shape[2] == self.window_:
            self.schema_.check_count(X.shape[1], f"X, of shape {X.shape},")
            windows = Windows.of_cases(as_floats(X, "X"))
            self.schema_.check_scale(windows.samples)
            return windows
        data = self.cases(X)
        return self._corpus(data.recordings, self.window_).windows(data.segments, self.window_, self.hop_, True)

    def answers_for(self, windows: Windows) -> np.ndarray:
        return self._answers(self._embed_windows(windows))

    def _per_case(self, X: Any, embed: bool = False) -> np.ndarray:
        self.check_fitted()
        windows = self._case_windows(X)
        if len(empty := np.flatnonzero(np.bincount(windows.case, windows.share_present()) == 0)):
            raise InputError(f"case {listed(empty, 5)} holds no values at all, so it has no answer; leave it out")
        results = self._embed_windows(windows)
        return mean_per_case(results, windows) if embed else self._of_cases(self._answers(results), windows)

    def _of_cases(self, results: np.ndarray, windows: Windows) -> np.ndarray:
        return mean_per_case(results, windows)

    def _predicted(self, X: Any, y: Any = None) -> np.ndarray:
        """The answers for each case; or for each row of a table, if that is what labels `y` were or are given for."""
        self.check_fitted()
        if not is_table(X) or self._has_a_case_per_row(X):
            return self._per_case(X)
        per_instant = (self.fitted_on_ or {}).get("per_instant") if y is None else len(y) == len(X) > 1
        return self._per_instant(X) if per_instant else self._per_case(X)

    def _has_a_case_per_row(self, X: Any) -> bool:
        return len(self.channels_) == 1 and not self.schema_.named and has_a_case_per_row(X)

    def _per_instant(self, table: Any) -> np.ndarray:
        """Each row takes the answer of the window that is nearest to it."""
        data = as_dataset(table, np.arange(len(table)), **self.reading())  # each row is a case, labelled by its number
        corpus, source = self._corpus(data.recordings, self.window_), data.segments["recording"].to_numpy()
        windows = corpus.windows(Dataset(data.recordings).segments, self.window_, self.hop_, reach_end=True)
        marks = windows.start + (self.window_ - 1 if self._answers_at_end else self.window_ // 2)
        nearest = np.searchsorted((marks[1:] + marks[:-1]) / 2, corpus.spans(data.segments)[0])
        nearest = nearest.clip(
            np.searchsorted(windows.case, source), np.searchsorted(windows.case, source, "right") - 1
        )
        rows = (
            pd.Series(nearest, data.labels).reindex(range(len(table))).ffill().bfill()
        )  # with those that were left out
        return self.answers_for(windows)[rows.to_numpy(np.int64)]

    def embed(self, X: Any, executor: Executor | None = None) -> np.ndarray:
        """A vector for each case: (cases, features). A long case is the mean of its windows."""
        if executor is not None:
            return self._on_workers("embed", X, executor)
        return self._per_case(X, embed=True).astype(np.float32)

    def annotate(self, recording: Any) -> pd.DataFrame:
        """A row for each window of one recording, with its `start` and `end` in the recording's own time."""
        self.check_fitted()
        if is_large(recording) and not self.schema_.coding:
            return joined_rows(self.rows_in_pieces(Path(recording)))
        return self.table(Dataset([as_recording(recording, ReadOptions(**self.reading()))]), True).drop(columns="path")

    def table(self, data: Dataset, per_window: bool, embed: bool = False) -> pd.DataFrame:
        """`path`, `start`, `end` and the answer (or the embedding), for each case or for each of its windows."""
        if self.history_ and per_window and not embed and not data.listed:
            steps = self._stepping()
            signals = self._corpus(data.recordings, steps.longest_gap).signals
            tables = [Scanner(steps).whole(signal) for signal in signals]
            paths = [signal.recording.source for signal in signals]
            return pd.concat(tables, keys=paths, names=["path", None]).reset_index("path").reset_index(drop=True)
        corpus = self._corpus(data.recordings, self.window_)
        windows = corpus.windows(data.segments, self.window_, self.hop_, reach_end=True)
        results = self._embed_windows(windows)
        results = results if embed else self._answers(results)
        source, present = data.segments["recording"].to_numpy(), windows.share_present() > 0
        if per_window:
            source = source[windows.case]
            start, end = np.maximum(windows.start, windows.low), np.minimum(windows.start + self.window_, windows.high)
        else:
            results, (start, end) = (
                (mean_per_case if embed else self._of_cases)(results, windows),
                corpus.spans(data.segments),
            )
            present = np.bincount(windows.case, present) > 0
        columns = _where({"embedding": list(results.astype(np.float32))} if embed else self._columns(results), present)
        flags = {"warming_up": windows.warming_up()} if per_window and not embed else {}
        return pd.concat([corpus.locate(source, start, end), pd.DataFrame(columns | flags)], axis=1)

    def _stepping(self) -> ScanPlan:
        self._check_regular("run on a stream, or on a file in pieces")
        network, window, hop, stride = self.network_, self.window_, self.hop_, self.stride_
        scaled, device, tokens = self._scaling(network), network.head.weight.device, network.count

        def columns(embeddings: np.ndarray, present: np.ndarray, warming_up: np.ndarray) -> Columns:
            return _where(self._columns(self._answers(embeddings)), present.ravel()) | {
                "warming_up": warming_up.ravel()
            }

        def by_window(samples: np.ndarray, steps: int, memory: Memory) -> Columns:
            windows = Windows.along(samples, window + self._lead, steps).with_lead(-self._lead)
            return columns(self._embed_windows(windows), windows.share_present() > 0, windows.warming_up())

        def by_token(samples: np.ndarray, steps: int, memory: Memory) -> Columns:
            ends, half = slice(hop // stride - 1, None, hop // stride), -(-tokens // 2)
            with torch.inference_mode(), few_threads():
                x = scaled(torch.from_numpy(np.array(samples, np.float64, order="C")).to(device))
                embeddings = network.embed_steps(x, memory.cache)[:, ends].flatten(0, 1).cpu().numpy()
            filled = ~np.isnan(samples).all(1).reshape(len(samples), -1, stride).all(-1)
            recent = memory.with_past("filled", filled, tokens - 1)
            older = moving_count(recent, half)[:, : filled.shape[1]]
            return columns(embeddings, moving_count(recent, tokens)[:, ends] > 0, older[:, ends] == 0)

        most = max(1, 2**18 // (max(hop, self.patch_ * hop // stride) * len(self.channels_)))
        if not self.history_:
            return ScanPlan(by_window, window, hop, window, window, most, device, whole_window=(by_window, window))
        longest_gap, last = max(window, self.history_) + self.patch_ + hop, (by_window, window + self._lead)
        return ScanPlan(by_token, hop, hop, window, longest_gap, most, device, True, whole_window=last)

    def window_answers(self, data: Dataset) -> tuple[pd.DataFrame, int]:
        """What is scored: `truth`, `group` and the answer for each window, or each case if cases are whole.

        Also how many of the recordings were trained on.
        """
        self.check_fitted()
        corpus = self._corpus(data.recordings, self.window_)
        windows, truth = self.labelled_windows(corpus, data.segments)
        if not len(windows):
            raise InputError("the labelled parts of the data hold no values")
        answers, case = self.answers_for(windows), windows.case
        if self.whole_cases_:
            case, first = np.unique(case, return_index=True)
            answers, truth = self._of_cases(answers, windows), truth[first]
        seen = sum(fingerprint(signal.values, self.window_) in self.seen_ for signal in corpus.signals)
        return pd.DataFrame(
            {"truth": truth, "group": data.segments["group"].to_numpy()[case], **self._columns(answers)}
        ), seen


def _where(columns: dict[str, Any], present: np.ndarray) -> Columns:
    """No data is no answer."""
    result = {}
    for name, values in columns.items():
        column = pd.Series(values)
        if not present.all():  # in a type that can be empty, else a label 3 would become 3.0
            column = column.astype({"i": "Int64", "b": "boolean"}.get(column.dtype.kind, column.dtype)).where(present)
        result[name] = column.values
    return result


def mean_per_case(results: np.ndarray, windows: Windows) -> np.ndarray:
    """Windows count by the data that they hold."""
    first = np.flatnonzero(np.diff(windows.case, prepend=-1))
    weight = windows.share_present()[:, None]
    if len(first) == len(results):
        return results
    return np.add.reduceat(results * (weight + 1e-12), first) / np.add.reduceat(weight + 1e-12, first)


def _sizes(data: Dataset, rate: float | None) -> tuple[np.ndarray, np.ndarray]:
    """For each case, the rows in its recording, and how many samples at `rate` one row makes."""
    source = data.segments["recording"].to_numpy()
    return np.array([len(recording) for recording in data.recordings])[source], 1 / data.rows_per_sample(rate)[source]


def _longest(data: Dataset, rate: float | None) -> int:
    return round(np.multiply(*_sizes(data, rate)).max())


def _strongest_period(data: Dataset, window: int, rate: float | None) -> float | None:
    """In samples, over the starts of some of the cases."""
    cases = data.segments[(data.rows_per_sample(rate) == 1)[data.segments["recording"]]]
    spans = cases["end"] - cases["start"]
    length = int(min(window, spans.median())) if len(cases) else 0
    cases = cases[spans >= max(1, length)][["recording", "start"]].to_numpy()
    rows = [
        data.recordings[index].main.values[:16, start:][:, :length] for index, start in cases[:: 1 + len(cases) // 64]
    ]
    return next(iter(dominant_periods(np.concatenate(rows), 1) if rows else ()), None)
