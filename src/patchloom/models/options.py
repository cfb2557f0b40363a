"""The options that every sensor model takes, and what their automatic values resolve to."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
from msgspec import structs, to_builtins

from patchloom.data.lengths import Length, describe_length, to_samples
from patchloom.data.recording import Recording
from patchloom.errors import InputError, check_choice, check_positive
from patchloom.feedback import note
from patchloom.models.job import Model
from patchloom.models.layout import Architecture, Layout
from patchloom.store.configs import TOKENIZERS, TokenizerChoice, tokenizer_config

if TYPE_CHECKING:
    from patchloom.training.loop import Run

SIZES = {"tiny": (32, 2, 2), "small": (64, 1, 2), "medium": (128, 3, 4), "large": (256, 6, 8)}  # width, depth, heads
AnyLayout = TypeVar("AnyLayout", bound=Layout)


# The estimators are dataclasses so that they inherit these options. scikit-learn reads them from `__init__`.
@dataclass(eq=False, repr=False, kw_only=True)
class SensorOptions:
    takes_speed_channel: ClassVar[bool] = False
    tokenizers: ClassVar[tuple[str, ...]] = ("auto", *TOKENIZERS)

    patch: Length = "auto"
    stride: Length = "auto"
    tokenizer: TokenizerChoice = "auto"
    mix_channels: bool = False
    size: str = "auto"
    steps: int | str = "auto"
    init: Model | str | os.PathLike[str] | None = None
    rate: float | None = None
    rpm: float | str | None = None  # the classifier and the regressor also take the name of a speed channel
    random_state: int | None = 0
    time_limit: float | None = None
    device: str = "auto"
    progress: bool | None = None

    def start_run(self) -> Run:
        """Check the options, and start the clock of one fit."""
        from patchloom.devices import resolve_device
        from patchloom.models.fitted import seed_of
        from patchloom.training.loop import Run

        for name in "time_limit", "rate", "rpm":
            is_channel = name == "rpm" and self.takes_speed_channel and isinstance(self.rpm, str)
            if getattr(self, name) is not None and not is_channel:
                check_positive(name, getattr(self, name))
        check_choice("size", self.size, ("auto", *SIZES))
        if isinstance(self.tokenizer, str):
            check_choice("tokenizer", self.tokenizer, self.tokenizers)
        check_choice("align", getattr(self, "align", "native"), ("native", "resample"))
        resolve_device(self.device)
        deadline = None if self.time_limit is None else time.monotonic() + float(self.time_limit)
        return Run(deadline, self.progress, np.random.default_rng(seed_of(self.random_state)))

    @property
    def fixed_rpm(self) -> float | None:
        return None if self.rpm is None or (self.takes_speed_channel and isinstance(self.rpm, str)) else float(self.rpm)

    def samples(self, name: str, automatic: int, rate: float | None, rpm: float | None = None) -> int:
        """The length option of this name, in samples."""
        length = getattr(self, name)
        return automatic if length in ("auto", None) else to_samples(name, length, rate, self.fixed_rpm or rpm)

    def training_steps(self, automatic: float) -> int:
        return round(automatic) if self.steps == "auto" else max(1, round(check_positive("steps", self.steps)))

    def architecture(
        self, span: tuple[str, int], patch: int, size: str, tokenizer: str, rate: float | None, rpm: float | None = None
    ) -> Architecture:
        """`span` is the name and length of what is cut into patches. The next three are the automatic choices."""
        name, length = span
        patch = self.samples("patch", min(patch, length), rate, rpm)
        stride = self.samples("stride", patch, rate, rpm)
        if patch > length:
            raise InputError(f"the patch of {patch:,} samples is longer than the {name} of {length:,}; shorten it")
        if stride > patch:
            raise InputError(f"a stride of {stride:,} samples would skip data between patches of {patch:,}")
        chosen = to_builtins(tokenizer if self.tokenizer == "auto" else self.tokenizer)
        sizes = SIZES[size if self.size == "auto" else self.size]
        return Architecture(patch, stride, *sizes, chosen, bool(self.mix_channels))

    def band(self, automatic: int, longest: int, stride: int, rate: float | None, rpm: float | None) -> int:
        """A causal model's `history` in tokens. Training cannot teach more than the `longest` run of its data."""
        band = -(-self.samples("history", automatic * stride, rate, rpm) // stride)
        if band > (most := max(longest // stride, automatic)):
            note(f"history is cut to {describe_length(most * stride, rate)}: the training data shows no more")
        return min(band, most)

    def inherit(self, layout: AnyLayout, recordings: Sequence[Recording], **lengths: int) -> AnyLayout:
        """The layout of the model given as `init`, for these recordings. Options that disagree with it are refused."""
        inherited, rate, causal = layout.architecture, layout.schema.rate, layout.schema.causal
        pairs: dict[str, tuple[Any, Any]] = {"causal": (bool(getattr(self, "causal", causal)), causal)}
        pairs |= {name: (self.samples(name, had, rate), had) for name, had in (lengths | layout.patch_lengths).items()}
        pairs["mix_channels"] = bool(self.mix_channels), inherited.mix_channels
        if self.size != "auto":
            pairs["size"] = self.size, next(name for name, sizes in SIZES.items() if sizes[0] == inherited.width)
        if self.tokenizer != "auto":
            pairs["tokenizer"] = _comparable(self.tokenizer), _comparable(inherited.tokenizer)
        for name, (asked, had) in pairs.items():
            if asked != had:
                raise InputError(f"{name} is {asked}, but the model given as init has {had}; they must agree")
        return structs.replace(layout, schema=replace(layout.schema, read_options=dict(recordings[0].read_options)))


def _comparable(tokenizer: TokenizerChoice) -> TokenizerChoice:
    return TOKENIZERS.get(tokenizer, tokenizer) if isinstance(tokenizer, str) else tokenizer_config(tokenizer)
