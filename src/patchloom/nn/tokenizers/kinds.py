"""From the name or the config of a tokenizer to its module."""

from collections.abc import Callable
from typing import Any

from torch import nn

from patchloom.errors import InputError
from patchloom.nn.tokenizers.adaptive import AdaptiveTokenizer
from patchloom.nn.tokenizers.signal import ConvTokenizer, LinearTokenizer, SignalTokenizer, ValueTokenizer
from patchloom.store.configs import AdaptiveConfig, TokenizerChoice, ValuesConfig, tokenizer_config


def fixed_patches(
    kind: TokenizerChoice, patch: int, width: int, stride: int | None, channels: int | None = None
) -> SignalTokenizer:
    config = tokenizer_config(kind)
    if isinstance(config, AdaptiveConfig):
        raise InputError("adaptive boundaries depend on the whole window, so a causal model cannot have them")
    if isinstance(config, ValuesConfig):
        return ValueTokenizer(patch, width, stride, channels=channels, vocabulary=config.vocabulary)
    return (ConvTokenizer if config == "conv" else LinearTokenizer)(patch, width, stride, channels=channels)


def any_patches(
    kind: TokenizerChoice,
    build: Callable[[TokenizerChoice], nn.Module],
    usual: str,
    patch: int,
    width: int,
    stride: int | None,
    fused: bool,
) -> Any:
    """`build` makes a tokenizer of fixed patches. Adaptive boundaries go around one of the `usual` kind."""
    config = tokenizer_config(kind)
    if not isinstance(config, AdaptiveConfig):
        return build(config)
    if stride not in (None, patch):
        raise InputError("adaptive patches do not overlap; leave out stride")
    return AdaptiveTokenizer(build(usual), patch, width, config.learned, config.even, fused)
