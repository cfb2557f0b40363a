"""A layout says how recordings become a network's input: the channels, the rate, the lengths and the patches."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct

from patchloom.data.grid import Signal
from patchloom.data.lengths import describe_length
from patchloom.data.recording import Recording
from patchloom.data.schema import Schema
from patchloom.data.watch import SensorWatch
from patchloom.data.windows import Corpus, Windows
from patchloom.feedback import few_notes
from patchloom.patches import patch_grid
from patchloom.runtime.overlap import overlapped
from patchloom.runtime.placement import usable_cores
from patchloom.runtime.sessions import Session

if TYPE_CHECKING:
    import torch

_BATCH_SAMPLES = 2**18  # a batch of this many stays in the processor's cache
_GRAPH_SAMPLES = 2**13  # a graph has no loop within a batch, and a call costs it little
_BATCH_TOKENS = 2**15


@dataclass(frozen=True)
class Architecture:
    """The transformer's settings."""

    patch: int
    stride: int
    width: int
    depth: int
    heads: int
    tokenizer: str | dict[str, Any]
    mix_channels: bool
    band: int | None = None  # of a causal model: how many tokens back it attends

    def arguments(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def tokens(self, length: int) -> int:
        return patch_grid(length, self.patch, self.stride, "left")[0]


class Layout(Struct, frozen=True, kw_only=True):
    schema: Schema
    architecture: Architecture

    @property
    def span(self) -> int:
        """The samples that one answer sees: a window, a context or a history."""
        raise NotImplementedError

    @property
    def longest_gap(self) -> int:
        """No answer sees across a gap of this many samples, so longer gaps are shortened to it."""
        return self.span

    @property
    def columns(self) -> list[str]:
        """The columns of a file that were channels in training."""
        return self.schema.channels if self.schema.named else []

    @property
    def tokens(self) -> int:
        return self.architecture.tokens(self.span)

    @property
    def history(self) -> int:
        """How many samples back a causal model attends; 0 for other models."""
        return (self.architecture.band or 0) * self.architecture.stride

    @property
    def patch_lengths(self) -> dict[str, int]:
        history = {"history": self.history} if self.history else {}
        return history | {"patch": self.architecture.patch, "stride": self.architecture.stride}

    def describe(self) -> str:
        raise NotImplementedError

    def describe_lengths(self, **lengths: int) -> str:
        lengths |= self.patch_lengths
        return ", ".join(f"{name} {describe_length(length, self.schema.rate)}" for name, length in lengths.items())

    def conform(self, recording: Recording, longest_gap: int | None = None) -> Signal:
        return self.schema.conform(recording, longest_gap or self.longest_gap)

    def corpus(self, recordings: Sequence[Recording], longest_gap: int | None = None) -> Corpus:
        with few_notes():
            corpus = Corpus([self.conform(recording, longest_gap) for recording in recordings])
        if self.schema.mean:
            self.check_scale(corpus.samples)
        return corpus

    def check_scale(self, samples: np.ndarray) -> None:
        self.schema.check_scale(samples)

    def fingerprint(self, signal: Signal) -> str:
        """A checksum of a signal's first samples, by which training data is recognised when it is scored."""
        return f"{zlib.crc32(np.ascontiguousarray(signal.values[:, : self.span], np.float32).data):08x}"

    def watch(self) -> SensorWatch:
        least = max(16, 8 * self.architecture.stride)
        return SensorWatch(self.schema.longest_missing, self.schema.longest_flat, least)

    def apply(
        self,
        function: Callable[..., "torch.Tensor"],
        windows: Windows | np.ndarray,
        device: "torch.device | str",
        *extras: np.ndarray,
    ) -> np.ndarray:
        """`function` of every window, which it gets as float64 in the user's units, and of its row of each extra."""
        import torch

        from patchloom.devices import few_threads

        def answer(*arrays: np.ndarray) -> list[np.ndarray]:
            with torch.inference_mode():
                return [function(*(torch.from_numpy(array).to(device) for array in arrays)).cpu().numpy()]

        with few_threads(1) as threads:
            return self.in_batches(answer, windows, extras, threads if str(device) == "cpu" else 1)[0]

    def apply_graph(self, graph: Session, windows: Windows | np.ndarray, *extras: np.ndarray) -> list[np.ndarray]:
        """Like `apply`, for each output of a compiled graph."""

        def answer(*arrays: np.ndarray) -> list[np.ndarray]:
            return graph(dict(zip(graph.shapes, arrays, strict=False)))  # a graph drops the inputs that it does not use

        return self.in_batches(answer, windows, extras, usable_cores(), _GRAPH_SAMPLES)

    def in_batches(
        self,
        answer: Callable[..., list[np.ndarray]],
        windows: Windows | np.ndarray,
        extras: Sequence[np.ndarray],
        threads: int,
        samples: int = _BATCH_SAMPLES,
    ) -> list[np.ndarray]:
        # Batches are sized by samples and tokens, so that a thousand channels take no more memory than one.
        length, take = (
            (windows.length, windows.take) if isinstance(windows, Windows) else (windows.shape[-1], windows.__getitem__)
        )
        most = min(samples // length, _BATCH_TOKENS // self.architecture.tokens(length))
        size = max(1, most // len(self.schema.channels))
        batches = [slice(first, first + size) for first in range(0, len(windows), size)]

        def of_batch(batch: slice) -> list[np.ndarray]:
            return answer(np.require(take(batch), np.float64, ["C", "W"]), *(extra[batch] for extra in extras))

        # One batch for each thread is faster than threads within each operation, and a busy core stalls no other.
        results = overlapped(of_batch, batches, threads) if threads > 1 and batches[1:] else map(of_batch, batches)
        return list(map(np.concatenate, zip(*results, strict=True)))

    def examples(self, length: int, channels: Sequence[int] | slice = slice(None)) -> np.ndarray:
        """Three cases of noise to trace a graph on. One has a gap."""
        mean, scale = np.array([self.schema.mean, self.schema.scale])[:, channels, None]
        cases = mean + scale * np.random.default_rng(0).standard_normal((3, len(mean), length))
        cases[1, 0, length // 2 : length // 2 + length // 4] = np.nan
        return cases
