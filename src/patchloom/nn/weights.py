"""Putting stored tensors into modules, including those named by transformers and timm."""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from patchloom.errors import InputError
from patchloom.store.checkpoints import Checkpoint
from patchloom.store.tensors import check_shapes, reading, shards_of

Network = TypeVar("Network", bound=nn.Module)

_UNUSED = re.compile(r"(embeddings\.mask_token|pooler\..*)")
# ours: (transformers' ViT and DINOv2, timm)
_OUTER_NAMES = {
    "tokenizer.class_token": r"embeddings\.cls_token|cls_token",
    "tokenizer.positions": r"embeddings\.position_embeddings|pos_embed",
    "tokenizer.projection": r"embeddings\.patch_embeddings\.projection|patch_embed\.proj",
    "encoder.norm": r"layernorm|norm",
    "head": r"classifier",
}
_BLOCK_NAMES = {
    "attention_norm": r"layernorm_before|norm1",
    "attention.query": r"attention\.attention\.query",
    "attention.key": r"attention\.attention\.key",
    "attention.value": r"attention\.attention\.value",
    "attention.qkv": r"attn\.qkv",
    "attention.out": r"attention\.output\.dense|attn\.proj",
    "attention_scale.weight": r"layer_scale1\.lambda1",
    "mlp_norm": r"layernorm_after|norm2",
    "expand": r"intermediate\.dense|mlp\.fc1",
    "contract": r"output\.dense|mlp\.fc2",
    "mlp_scale.weight": r"layer_scale2\.lambda1",
}


def build_with(build: Callable[[], Network], tensors: Mapping[str, Tensor], source: object) -> Network:
    """Build a network around stored tensors. Shapes are checked before the network allocates anything."""
    try:
        with torch.device("meta"):
            network = build()
    except RuntimeError as error:
        raise InputError(f"the settings of {source} describe no network: {error}") from error
    expected = network.state_dict()
    check_shapes(_shapes(tensors), _shapes(expected), source)
    network.load_state_dict({name: tensors[name].to(like.dtype) for name, like in expected.items()}, assign=True)
    return network.eval()


def checkpoint_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """A checkpoint's tensors under the names of `ViT`, with query, key and value fused."""
    changed = {name: torch.from_numpy(array) for name, array in checkpoint.changed.items()}
    if checkpoint.weights is None:
        return changed
    if checkpoint.saved:
        checkpoint.saved.verify()
    with reading(checkpoint.weights):
        files = (load_file(path).items() for path in shards_of(checkpoint.weights))
        stored = {re.sub(r"^(vit|dinov2)\.", "", name): value for file in files for name, value in file}
        tensors = {_our_name(name): value for name, value in stored.items() if not _UNUSED.fullmatch(name)}
        for name in [name for name in tensors if ".query." in name]:
            parts = [tensors.pop(name.replace("query", part)) for part in ("query", "key", "value")]
            if len({part.shape for part in parts}) > 1:
                raise ValueError(f"{name} differs in shape from its key or value")
            tensors[name.replace("query", "qkv")] = torch.cat(parts)
    headless = not checkpoint.config.classes
    return {name: value for name, value in tensors.items() if not (headless and name.startswith("head."))} | changed


def _our_name(name: str) -> str:
    block = re.match(r"(?:encoder\.layer|blocks)\.(\d+)\.", name)
    rest, prefix = (name[block.end() :], f"encoder.blocks.{block[1]}.") if block else (name, "")
    for ours, theirs in (_BLOCK_NAMES if block else _OUTER_NAMES).items():
        if match := re.fullmatch(rf"(?:{theirs})(\.weight|\.bias)?", rest):
            return prefix + ours + (match[1] or "")
    return name


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
