"""Vision Transformer checkpoints in the formats of transformers, timm and patchloom, read as one kind."""

import hashlib
import math
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from patchloom.errors import InputError
from patchloom.store.cache import file_checksum
from patchloom.store.configs import FULL_16_BITS, EncoderConfig, Levels, Preprocessing, ViTConfig
from patchloom.store.folder import SavedModel, is_model, open_model
from patchloom.store.hub import locate
from patchloom.store.tensors import Shapes, find_weights, read_json, read_shapes, reading, shards_of

KIND, DETECTOR = "image", "image detector"
HEADS = ("head.", "memory.")  # what the names of the tensors that are not the backbone's start with
_BIT_COLOURS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)  # mean and std


@dataclass(frozen=True)
class Checkpoint:
    name: str
    weights: Path | None
    config: ViTConfig
    preprocessing: Preprocessing
    labels: tuple[Any, ...]
    saved: SavedModel | None = None
    changed: Mapping[str, np.ndarray] = field(default_factory=dict)  # tensors that replace those in `weights`
    int8: bool = False  # its tensors include the input ranges that int8 needs
    second_look: float = 0.0  # a photo whose answer is a closer call than this runs again, `unoptimized`
    seen: tuple[str, ...] = ()  # checksums of the photos that it was fitted on
    problem: str = "single_label"  # or "multi_label", whose classes are each a yes or a no; or "regression"
    taps: tuple[int, ...] = ()  # the blocks, from 1, whose patch tokens are read
    threshold: float | None = None  # with a memory bank of good patches: the anomaly score that good photos stay under
    normal: int | None = None  # the class that means no defect
    least_normal: float = 0.0  # the probability that `normal` must exceed to be the answer

    @property
    def has_memory(self) -> bool:
        return self.threshold is not None

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of patches in a photo."""
        height, width = self.preprocessing.size
        return height // self.config.patch, width // self.config.patch

    @property
    def optimized(self) -> bool:
        return self.int8 or bool(self.config.encoder.merge)

    def merging(self, shares: tuple[float, ...]) -> "Checkpoint":
        return replace(self, config=replace(self.config, encoder=replace(self.config.encoder, merge=shares)))

    def unoptimized(self) -> "Checkpoint":
        return replace(self.merging(()), int8=False, second_look=0.0)

    def headless(self) -> "Checkpoint":
        body = {name: array for name, array in self.changed.items() if not name.startswith(HEADS)}
        bare = replace(self, config=replace(self.config, classes=0), labels=(), changed=body, problem="single_label")
        return replace(bare, second_look=0.0, threshold=None, normal=None, least_normal=0.0)

    def identity(self, by_content: bool = False) -> str:
        """A hash that differs between networks. Files count by path, size and times, or with `by_content` by bytes."""
        stored: object = None
        if self.weights is not None and by_content:
            stored = "".join(map(file_checksum, shards_of(self.weights)))
        elif self.weights is not None:
            files = {path.resolve(): path.stat() for path in shards_of(self.weights)}
            stored = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in files.items()]
        changed = [(name, zlib.crc32(np.ascontiguousarray(array).data)) for name, array in self.changed.items()]
        parts: tuple[object, ...] = stored, changed, self.config, self.preprocessing, self.int8
        levels = None if self.preprocessing.levels == FULL_16_BITS else self.preprocessing.levels
        if any(added := (levels, self.preprocessing.draft, self.taps, self.threshold, self.least_normal)):
            parts += added
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]

    def settings(self) -> dict[str, Any]:
        """What a model folder keeps beside the weights."""
        names = "labels", "int8", "second_look", "seen", "problem", "taps", "threshold", "normal", "least_normal"
        plain = {name: getattr(self, name) for name in names}
        return {"network": asdict(self.config), "preprocessing": asdict(self.preprocessing), **plain}


def open_checkpoint(name: str | os.PathLike[str]) -> Checkpoint:
    """Read the settings of a hub name, a checkpoint folder or a saved image model. No tensor is loaded."""
    folder = locate(name)
    if is_model(folder):
        return _saved(open_model(folder))
    if not (folder / "config.json").is_file():
        raise InputError(f"{name} is not a model: it holds neither patchloom.json nor config.json")
    settings, weights = read_json(folder / "config.json"), find_weights(folder)
    family = settings.get("model_type")
    if family not in ("vit", "dinov2") and "pretrained_cfg" not in settings:
        raise _unsupported(name, f"the architecture {family!r}")
    if weights is None:
        raise InputError(
            f"{name} has no model.safetensors. Pickled weights (.bin, .pth) can run code and are never opened; if you "
            "trust them, load the model in its own library and save it there as safetensors"
        )
    shapes = read_shapes(weights)
    with reading(folder / "config.json"):
        if "pretrained_cfg" in settings:
            config, preprocessing, labels = _timm(name, settings)
        else:
            config, labels = _transformers(name, settings, shapes)
            preprocessing = _image_processor(name, folder / "preprocessor_config.json")
        # With nothing stated, transformers' pipeline takes a single output for a yes or a no.
        problem = settings.get("problem_type") or ("multi_label" if config.classes == 1 else "single_label")
        problem = problem.removesuffix("_classification") if config.classes else "single_label"
        return _checked(Checkpoint(str(name), weights, config, preprocessing, labels, problem=problem))


def _checked(checkpoint: Checkpoint) -> Checkpoint:
    if len(checkpoint.labels) != checkpoint.config.classes:
        raise ValueError(f"it names {len(checkpoint.labels)} labels for {checkpoint.config.classes} classes")
    if checkpoint.problem not in ("single_label", "multi_label", "regression"):
        raise ValueError(f"its problem type {checkpoint.problem!r} is not known")
    if not all(1 <= block <= checkpoint.config.encoder.depth for block in checkpoint.taps):
        raise ValueError(f"it reads the blocks {checkpoint.taps}, which it does not have")
    if (checkpoint.has_memory and not checkpoint.taps) or checkpoint.normal not in (
        None,
        *range(len(checkpoint.labels)),
    ):
        raise ValueError("its memory bank or its normal class does not match its network")
    return checkpoint


def _unsupported(name: object, what: str) -> InputError:
    return InputError(
        f"{name} uses {what}, which patchloom does not run. It runs ViT and DINOv2 checkpoints of transformers, and "
        "timm's vit_<size>_patch<P>_<pixels>; for another model, copy its weights into a patchloom.nn.ViT"
    )


def _require(name: object, settings: dict[str, Any], supported: dict[str, Any]) -> None:
    """Refuse any setting that would change the result without changing a tensor."""
    for key, value in supported.items():
        if settings.get(key, value) != value:
            raise _unsupported(name, f"{key}={settings[key]!r}")


def _saved(saved: SavedModel) -> Checkpoint:
    if saved.kind not in (KIND, DETECTOR):
        raise InputError(f"{saved.folder} holds a {saved.kind}, not an image model")
    with reading(saved.folder):
        network, preprocessing = _tuples(saved.config["network"]), _tuples(saved.config["preprocessing"])
        preprocessing["levels"] = preprocessing.get("levels") and Levels(*preprocessing["levels"])
        config = ViTConfig(**{**network, "encoder": EncoderConfig(**_tuples(network["encoder"]))})
        parts = str(saved.folder), saved.weights, config, Preprocessing(**preprocessing), tuple(saved.config["labels"])
        second_look, seen = float(saved.config["second_look"]), tuple(saved.config["seen"])
        int8, problem = bool(saved.config["int8"]), saved.config["problem"]
        checkpoint = Checkpoint(*parts, saved, int8=int8, second_look=second_look, seen=seen, problem=problem)
        taps, threshold, normal, least = (
            saved.config[name] for name in ("taps", "threshold", "normal", "least_normal")
        )
        threshold = None if threshold is None and saved.kind == KIND else float(threshold)
        return _checked(
            replace(checkpoint, taps=tuple(taps), threshold=threshold, normal=normal, least_normal=float(least))
        )


def _tuples(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in settings.items()}


def _pair(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _transformers(name: object, settings: dict[str, Any], shapes: Shapes) -> tuple[ViTConfig, tuple[str, ...]]:
    _require(name, settings, {"hidden_act": "gelu", "qkv_bias": True, "use_swiglu_ffn": False, "num_channels": 3})
    dino = settings["model_type"] == "dinov2"
    if dino and "classifier.weight" in shapes:
        raise _unsupported(name, "DINOv2's head on averaged patch tokens")
    width, patch = settings.get("hidden_size", 768), settings.get("patch_size", 14 if dino else 16)
    encoder = EncoderConfig(
        width,
        depth=settings.get("num_hidden_layers", 12),
        heads=settings.get("num_attention_heads", 12),
        hidden=int(width * settings.get("mlp_ratio", 4)) if dino else settings.get("intermediate_size", 3072),
        norm_eps=settings.get("layer_norm_eps", 1e-6 if dino else 1e-12),
        layer_scale=dino,
    )
    height, breadth = _pair(settings.get("image_size", 224))
    classes = shapes.get("classifier.weight", (0,))[0]
    names = settings.get("id2label", {})
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(classes))
    return ViTConfig(encoder, patch, (height // patch, breadth // patch), classes=classes), labels


def _image_processor(name: object, path: Path) -> Preprocessing:
    settings = read_json(path)
    _require(name, settings, {"do_resize": True})
    kind = settings.get("image_processor_type") or settings.get("feature_extractor_type") or "ViT"
    if not kind.startswith(("ViT", "Bit")):
        raise _unsupported(name, f"the image processor {kind}")
    crops = kind.startswith("Bit")  # whose defaults differ: the short side, bicubic, a crop
    with reading(path):
        size = settings.get("size", 224)
        if isinstance(size, dict) and "shortest_edge" in size:
            resize = size["shortest_edge"]
        else:
            resize = size if crops and isinstance(size, int) else _pair(size)
        cropped = settings.get("do_center_crop", crops)
        if isinstance(resize, int) and not cropped:
            raise _unsupported(name, "inputs of varying size")
        # Either may be left to the processor's default, or be one number for all three colours.
        usual = _BIT_COLOURS if crops else (0.5, 0.5)
        given = [settings.get(key) or value for key, value in zip(("image_mean", "image_std"), usual, strict=True)]
        colours = given if settings.get("do_normalize", True) else (0.0, 1.0)
        mean, std = (tuple(np.broadcast_to(np.array(colour, float), 3).tolist()) for colour in colours)
        return Preprocessing(
            size=_pair(settings.get("crop_size", 224) if cropped else resize),
            resize=resize,
            resample=settings.get("resample", 3 if crops else 2),
            mean=mean,
            std=std,
            rescale=settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1.0,
        )


_TIMM_SIZES = {"tiny": "Ti/16", "small": "S/16", "base": "B/16", "large": "L/16", "huge": "H/14"}
_TIMM_FILTERS = {"bilinear": 2, "bicubic": 3}


def _timm(name: object, settings: dict[str, Any]) -> tuple[ViTConfig, Preprocessing, tuple[str, ...]]:
    match = re.fullmatch(rf"vit_({'|'.join(_TIMM_SIZES)})_patch(\d+)_(\d+)", settings["architecture"])
    if not match:
        raise _unsupported(name, f"the architecture {settings['architecture']!r}")
    inputs = settings["pretrained_cfg"]
    _require(name, settings, {"global_pool": "token", "model_args": {}})
    _require(name, inputs, {"crop_mode": "center"})
    patch, classes, (_, height, width) = int(match[2]), settings["num_classes"], inputs["input_size"]
    preset = ViTConfig.preset(_TIMM_SIZES[match[1]], classes)
    config = replace(preset, patch=patch, grid=(height // patch, width // patch), antialias_positions=True)
    if height != width:
        raise _unsupported(name, f"an input of {height}×{width} pixels")
    preprocessing = Preprocessing(
        size=(height, width),
        resize=math.floor(height / inputs.get("crop_pct", 0.875)),
        resample=_TIMM_FILTERS[inputs["interpolation"]],
        mean=tuple(inputs["mean"]),
        std=tuple(inputs["std"]),
        centring="round",
    )
    return config, preprocessing, tuple(map(str, settings.get("label_names") or range(classes)))
