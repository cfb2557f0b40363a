"""Settings of the encoder, tokenizers and image models. They need no torch, so a cached graph runs without it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from patchloom.errors import MAX_TOKENS, InputError, check_choice, check_limit


@dataclass(frozen=True)
class EncoderConfig:
    width: int
    depth: int
    heads: int
    hidden: int | None = None  # of the MLP; four times the width by default
    norm_eps: float = 1e-6
    layer_scale: bool = False
    rotary: bool = False  # rotate queries and keys by `Tokens.time`
    band: int | None = None  # causal: a token attends to itself and the `band - 1` before it
    merge: tuple[float, ...] = ()  # for each block but the last, the share of the tokens left after its attention

    def __post_init__(self) -> None:
        if min(self.width, self.heads, self.hidden or 1) < 1 or not 0 <= self.depth <= 1024:
            raise InputError(f"an encoder needs positive sizes and at most 1,024 layers, got {self}")
        if self.band is not None:
            check_limit("tokens in one attention span", self.band, MAX_TOKENS, "use a longer patch or less history")
            if self.band < 1:
                raise InputError(f"a band holds at least the token itself, got {self.band}")
        if self.merge and (len(self.merge) != self.depth - 1 or not 0 < min(self.merge) <= max(self.merge) <= 1):
            raise InputError(f"merge needs a share above 0 and up to 1 for each of {self.depth - 1} blocks")
        if self.merge and (self.rotary or self.band):
            raise InputError("merged tokens have no place in time, so merge goes with neither rotary nor band")
        if self.width % (self.heads * (2 if self.rotary else 1)):
            kind = "even-sized heads" if self.rotary else "heads"
            raise InputError(f"a width of {self.width} does not divide into {self.heads} {kind}")


@dataclass(frozen=True)
class ValuesConfig:
    """Each sample is rounded to one of `vocabulary` levels, which have learned vectors."""

    vocabulary: int = 256

    def __post_init__(self) -> None:
        if not isinstance(self.vocabulary, int) or not 2 <= self.vocabulary <= 2**16:
            raise InputError(f"vocabulary must be a whole number from 2 to 65,536, not {self.vocabulary!r}")


@dataclass(frozen=True)
class AdaptiveConfig:
    """As many tokens as fixed patches would give, but short where the signal is busy, by a rule or `learned`."""

    learned: bool = False
    even: float = 0.5  # the share of the tokens' budget that ignores the signal

    def __post_init__(self) -> None:
        if not 0 < self.even <= 1:
            raise InputError(f"even must be above 0 and at most 1, not {self.even!r}")


TokenizerChoice = str | ValuesConfig | AdaptiveConfig | Mapping[str, Any]  # a mapping is a config as it is saved
TOKENIZERS: dict[str, str | ValuesConfig | AdaptiveConfig] = {
    "linear": "linear",
    "conv": "conv",
    "values": ValuesConfig(),
    "adaptive": AdaptiveConfig(),
    "learned": AdaptiveConfig(learned=True),
}


def tokenizer_config(choice: TokenizerChoice) -> str | ValuesConfig | AdaptiveConfig:
    if isinstance(choice, ValuesConfig | AdaptiveConfig):
        return choice
    if isinstance(choice, Mapping):
        return ValuesConfig(**choice) if "vocabulary" in choice else AdaptiveConfig(**choice)
    check_choice("tokenizer", choice, TOKENIZERS)
    return TOKENIZERS[choice]


# name: width, depth, heads
_VIT_SIZES = {"Ti": (192, 12, 3), "S": (384, 12, 6), "B": (768, 12, 12), "L": (1024, 24, 16), "H": (1280, 32, 16)}
VIT_PRESETS = ("Ti/16", "S/16", "S/32", "S/8", "B/16", "B/32", "B/8", "L/16", "L/32", "H/14")


@dataclass(frozen=True)
class ViTConfig:
    encoder: EncoderConfig
    patch: int = 16
    grid: tuple[int, int] = (14, 14)  # rows and columns of the stored positions
    channels: int = 3
    classes: int = 0  # 0: no head
    antialias_positions: bool = False  # timm does when it resizes them; transformers does not

    def __post_init__(self) -> None:
        if min(self.patch, self.channels, *self.grid) < 1 or self.classes < 0:
            raise InputError(f"a ViT needs a positive patch, grid and channel count, got {self}")
        check_limit("tokens in an image", self.grid[0] * self.grid[1], MAX_TOKENS, "use a larger patch")

    @classmethod
    def preset(cls, name: str, classes: int = 1000, image_size: int = 224, channels: int = 3) -> "ViTConfig":
        check_choice("the preset", name, VIT_PRESETS)
        size, patch = name.split("/")
        side = image_size // int(patch)
        return cls(EncoderConfig(*_VIT_SIZES[size]), int(patch), (side, side), channels, classes)


class Levels(NamedTuple):
    """The values that are black and white in photos of over 8 bits."""

    black: float
    white: float
    floats: bool = False  # whether they are for photos of floats, or of whole numbers
    only: bool = False  # whether every training photo was of that kind, so that others are refused


FULL_16_BITS = Levels(0, 65_535)


@dataclass(frozen=True)
class Preprocessing:
    """How a photo becomes a model's input: resize, crop the centre, then (pixel · rescale − mean) / std."""

    size: tuple[int, int]  # height and width that the model sees
    resize: tuple[int, int] | int  # height and width, or the short side
    resample: int  # a Pillow filter
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rescale: float = 1 / 255
    centring: Literal["floor", "round"] = "floor"  # where an odd margin goes; the reference libraries differ
    # These two are left out of the text that `Checkpoint.identity` hashes, which must not change for saved models.
    levels: Levels | None = field(default=None, repr=False)
    draft: bool = field(default=False, repr=False)  # a large JPEG is decoded at a smaller scale

    def __post_init__(self) -> None:
        sides = (*self.size, *([self.resize] if isinstance(self.resize, int) else self.resize))
        if not all(1 <= side <= 8192 for side in sides) or self.resample not in range(6):
            raise InputError(f"image sides must be from 1 to 8,192 pixels and the filter one of Pillow's, got {self}")
        if self.levels is not None and not self.levels.black < self.levels.white:
            raise InputError(f"white must be above black, got {self.levels}")


def tiling(grid: tuple[int, int]) -> tuple[int, int]:
    """How many tiles, down and across, a grid of patches is cut into. A tile has at most about 600 patches.

    >>> tiling((16, 16)), tiling((8, 64)), tiling((48, 48))
    ((1, 1), (1, 1), (2, 2))
    """
    down, across = 1, 1
    while (grid[0] / down) * (grid[1] / across) > 600:
        down, across = (2 * down, across) if grid[0] / down > grid[1] / across else (down, 2 * across)
    return down, across
