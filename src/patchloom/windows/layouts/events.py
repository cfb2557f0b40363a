"""The layouts for events and irregular readings: a token for each bin of time, or for each event."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from msgspec import structs

from patchloom.data.grid import Signal
from patchloom.data.lengths import Length, describe_duration, duration_seconds
from patchloom.data.recording import Recording
from patchloom.data.schema import Schema
from patchloom.data.windows import Windows
from patchloom.errors import MAX_TOKENS, InputError, check_limit, check_positive
from patchloom.feedback import few_notes, note
from patchloom.models.layout import Architecture
from patchloom.models.options import SIZES
from patchloom.reading.labelled.dataset import Dataset
from patchloom.training.augment import Augmentation
from patchloom.windows.layouts.base import WindowLayout, WindowLength, WindowOptions
from patchloom.windows.layouts.encoding import EventEncoding, extent

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from patchloom.nn.networks.event_model import EventTransformer
    from patchloom.nn.tokenizers.events import BinTokenizer, EventTokenizer
    from patchloom.training.loop import Plan

_BINS = 12  # in a window
_BATCH_TOKENS = 2**13


class BinLayout(WindowLayout, frozen=True, kw_only=True, tag="bins"):
    """The schema's channels are the counts and means of a bin, and its rate is in bins a second."""

    has_bins = True
    uses_mixup = True  # without it the network soon memorises its few tokens
    least_steps: ClassVar[int] = 400
    batch: ClassVar[int] = 96

    encoding: EventEncoding

    @classmethod
    def window_length(cls, options: WindowOptions, data: Dataset) -> WindowLength:
        """By default each whole recording is one window."""
        whole, spans = True, []
        for index, start, end in data.segments[["recording", "start", "end"]].to_numpy():
            recording = data.recordings[index]
            whole &= (entire := end - start == len(recording))
            bounds = extent(recording) if entire else recording.main.seconds(np.array([start, max(start, end - 1)]))
            spans.append(np.ptp(bounds))
        automatic = float(max(spans) if whole and len(spans) >= 10 else np.median(spans) / 4) or 1.0
        duration = _seconds("window", options.window, automatic)
        rate = 1 / _seconds("patch", options.patch, duration / _BINS)
        count = max(1, int(np.ceil(duration * rate - 1e-6)))
        check_limit("bins in a window", count, MAX_TOKENS, "use a longer patch")
        return WindowLength(count, rate, f"{count / rate!r}s" if options.window == "auto" else options.window)

    @classmethod
    def choose(cls, options: WindowOptions, data: Dataset, **fields: Any) -> Self:
        if options.causal or options.stride != "auto":
            raise InputError("causal and stride are for regular samples, not for bins or events")
        window, rate, _ = cls.window_length(options, data)
        with few_notes():
            encoding = EventEncoding.learn(data.recordings, window)
        schema = Schema(encoding.channels, True, rate, dict(data.recordings[0].read_options))
        sizes = SIZES["small" if options.size == "auto" else options.size]
        architecture = Architecture(1, 1, *sizes, str(cls.__struct_config__.tag), bool(options.mix_channels))
        return cls(schema=schema, architecture=architecture, window=window, encoding=encoding, **fields)

    def measured(self, options: WindowOptions, windows: Windows, rpm: float | None) -> Self:
        schema = self.schema.measured(windows.covered(), only_moments=True)
        # Normal scores and roots of counts are on one scale already, and a rare variable must stay small.
        unknown: list[int | None] = [None] * len(schema.channels)
        schema = replace(schema, std=np.fmax(schema.std, 1).tolist(), longest_missing=unknown, longest_flat=unknown)
        return structs.replace(self, schema=schema)

    @property
    def columns(self) -> list[str]:
        return []

    @property
    def patch_lengths(self) -> dict[str, int]:
        return {}

    def conform(self, recording: Recording, longest_gap: int | None = None) -> Signal:
        return self.encoding.signal(recording, self.schema.rate or 1)

    def check_scale(self, samples: np.ndarray) -> None:
        """Values are replaced by their ranks, so no scale is wrong."""

    def holds_whole(self, data: Dataset) -> bool:
        longest = max(np.ptp(extent(recording)) for recording in data.recordings)
        return bool(longest * (self.schema.rate or 1) <= self.window + 1e-6)

    def describe(self, tokens: str | None = None) -> str:
        duration = describe_duration(self.window / (self.schema.rate or 1))
        return f"window {duration}: {tokens or f'{self.window} bins'} as tokens"

    def tokenizer(self) -> BinTokenizer | EventTokenizer:
        from patchloom.nn.tokenizers.events import BinTokenizer

        return BinTokenizer(len(self.schema.channels), self.window, self.architecture.width)

    def build(self, outputs: int) -> EventTransformer:
        from patchloom.nn.networks.event_model import EventTransformer

        sizes = self.architecture
        return EventTransformer(self.tokenizer(), outputs, sizes.width, sizes.depth, sizes.heads)

    def schedule(self, options: WindowOptions, count: int) -> tuple[Plan, int]:
        from patchloom.training.loop import Plan

        steps = options.training_steps(np.clip(count / 8, self.least_steps, 3000))
        return Plan(steps, 2e-3 * (64 / self.architecture.width) ** 0.5, weight_decay=0.2), self.batch

    def draw(
        self, windows: Windows, index: np.ndarray, augmentation: Augmentation, random: np.random.Generator
    ) -> Tensor:
        import torch

        return self.scaling(torch.device("cpu"))(torch.from_numpy(windows.take(index)))


class EventLayout(BinLayout, frozen=True, kw_only=True, tag="events"):
    """The bins still give the windows their places."""

    has_bins, uses_mixup, least_steps, batch = False, False, 600, 32

    max_tokens: int

    @classmethod
    def choose(cls, options: WindowOptions, data: Dataset, **fields: Any) -> Self:
        budget = max(1, round(check_positive("max_tokens", options.max_tokens)))
        check_limit("tokens in one attention span", budget, MAX_TOKENS, "lower max_tokens")
        return super().choose(options, data, max_tokens=budget)

    @property
    def tokens(self) -> int:
        return self.max_tokens

    def describe(self, tokens: str | None = None) -> str:
        return super().describe(f"up to {self.max_tokens:,} events")

    def tokenizer(self) -> EventTokenizer:
        from patchloom.nn.tokenizers.events import EventTokenizer

        return EventTokenizer(len(self.encoding.sources), self.encoding.most_features, self.architecture.width)

    def draw(
        self, windows: Windows, index: np.ndarray, augmentation: Augmentation, random: np.random.Generator
    ) -> Tensor:
        import torch

        # A quarter of the events trains faster, and varies the cases.
        return torch.from_numpy(windows.take_events(index, -(-self.max_tokens // 4), random))

    def run(
        self, function: Callable[..., Tensor], windows: Windows, device: torch.device | str, *extras: np.ndarray
    ) -> np.ndarray:
        import torch

        from patchloom.devices import few_threads

        counts, budget = windows.event_counts(), self.max_tokens
        if over := int((counts > budget).sum()):
            note(
                f"{over:,} of {len(counts):,} windows hold more events than the {budget:,} of max_tokens (up to "
                f"{counts.max():,}), so an even sample of each is read; raise max_tokens, or use bins, "
                "which count them all"
            )
        size = max(1, _BATCH_TOKENS // budget)
        results = []
        for batch in (slice(first, first + size) for first in range(0, len(windows), size)):
            arrays = windows.take_events(batch, budget), *(extra[batch] for extra in extras)
            with torch.inference_mode(), few_threads():
                results.append(function(*(torch.from_numpy(array).to(device) for array in arrays)).cpu().numpy())
        return np.concatenate(results)


def _seconds(name: str, length: Length, automatic: float) -> float:
    if (found := automatic if length == "auto" else duration_seconds(str(length))) is None or found <= 0:
        raise InputError(f"{name} is {length!r}, but irregular data has no samples to count; give a duration ('2s')")
    return found
