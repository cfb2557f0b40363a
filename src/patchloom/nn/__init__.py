"""Plain torch modules, for your own training loop."""

from patchloom.nn.attention import Attention
from patchloom.nn.cache import Cache
from patchloom.nn.encoder import Block, Encoder
from patchloom.nn.networks.chronos import Chronos2
from patchloom.nn.networks.event_model import EventTransformer
from patchloom.nn.networks.next_patch import NextPatchTransformer
from patchloom.nn.networks.patchtst import PatchTST
from patchloom.nn.networks.vit import ViT
from patchloom.nn.networks.window_model import WindowTransformer
from patchloom.nn.norms import RevIN, RunningNorm
from patchloom.nn.positions import SensorPositions, TimePositions
from patchloom.nn.tokenizers.adaptive import AdaptiveTokenizer
from patchloom.nn.tokenizers.events import BinTokenizer, EventTokenizer
from patchloom.nn.tokenizers.features import FeatureTokenizer, MultiRateTokenizer
from patchloom.nn.tokenizers.image import ImageTokenizer
from patchloom.nn.tokenizers.signal import ConvTokenizer, LinearTokenizer, ValueTokenizer
from patchloom.nn.tokenizers.weights import WeightTokenizer, WeightTransformer
from patchloom.nn.tokens import Tokens
from patchloom.store.chronos import Chronos2Config
from patchloom.store.configs import EncoderConfig, ViTConfig

__all__ = [
    "AdaptiveTokenizer",
    "Attention",
    "BinTokenizer",
    "Block",
    "Cache",
    "Chronos2",
    "Chronos2Config",
    "ConvTokenizer",
    "Encoder",
    "EncoderConfig",
    "EventTokenizer",
    "EventTransformer",
    "FeatureTokenizer",
    "ImageTokenizer",
    "LinearTokenizer",
    "MultiRateTokenizer",
    "NextPatchTransformer",
    "PatchTST",
    "RevIN",
    "RunningNorm",
    "SensorPositions",
    "TimePositions",
    "Tokens",
    "ValueTokenizer",
    "ViT",
    "ViTConfig",
    "WeightTokenizer",
    "WeightTransformer",
    "WindowTransformer",
]
