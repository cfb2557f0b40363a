"""A checkpoint's tensors under the names of `ViT`, whichever library wrote them. It needs no torch."""

import hashlib
import re
from collections.abc import Callable

import ml_dtypes  # noqa: F401  # NumPy then knows bfloat16
import numpy as np
from safetensors import safe_open

from patchloom.store.cache import cached_bytes
from patchloom.store.checkpoints import HEADS, Checkpoint
from patchloom.store.tensors import reading, shards_of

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


def checkpoint_arrays(checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """All of them, in float32, with query, key and value fused."""
    if checkpoint.saved:
        checkpoint.saved.verify()
    return _arrays(checkpoint, lambda name: True)


def head_arrays(checkpoint: Checkpoint) -> dict[str, np.ndarray]:
    """Those of the head and the memory bank. The backbone's are not read."""
    return _arrays(checkpoint, lambda name: name.startswith(HEADS))


def backbone_digest(checkpoint: Checkpoint) -> str:
    """The same for the same backbone in any file, so that every model built on it shares one compiled graph."""

    def digest() -> bytes:
        found, total = checkpoint_arrays(checkpoint), hashlib.sha256()
        for name in sorted(name for name in found if not name.startswith(HEADS)):
            total.update(f"{name} {found[name].shape}".encode())
            total.update(np.ascontiguousarray(found[name]).data)
        return total.hexdigest().encode()

    return cached_bytes(f"digest {checkpoint.headless().identity()}", digest).decode()  # so a file is read for it once


def _arrays(checkpoint: Checkpoint, wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
    arrays = {}
    for path in shards_of(checkpoint.weights) if checkpoint.weights else ():
        with reading(path), safe_open(path, "numpy") as file:
            for stored in file.keys():  # noqa: SIM118
                name = _our_name(re.sub(r"^(vit|dinov2)\.", "", stored))
                if wanted(name) and _is_used(name, checkpoint) and name not in checkpoint.changed:
                    arrays[name] = file.get_tensor(stored).astype(np.float32, copy=False)
    for name in [name for name in arrays if ".query." in name]:
        assert checkpoint.weights is not None
        with reading(checkpoint.weights):
            parts = [arrays.pop(name.replace("query", part)) for part in ("query", "key", "value")]
            if len({part.shape for part in parts}) > 1:
                raise ValueError(f"{name} differs in shape from its key or value")
            arrays[name.replace("query", "qkv")] = np.concatenate(parts)
    return arrays | {name: array for name, array in checkpoint.changed.items() if wanted(name)}


def _is_used(name: str, checkpoint: Checkpoint) -> bool:
    if name.startswith(HEADS):
        return checkpoint.has_memory if name.startswith("memory.") else checkpoint.config.classes > 0
    return not _UNUSED.fullmatch(name)


def _our_name(name: str) -> str:
    block = re.match(r"(?:encoder\.layer|blocks)\.(\d+)\.", name)
    rest, prefix = (name[block.end() :], f"encoder.blocks.{block[1]}.") if block else (name, "")
    for ours, theirs in (_BLOCK_NAMES if block else _OUTER_NAMES).items():
        if match := re.fullmatch(rf"(?:{theirs})(\.weight|\.bias)?", rest):
            return prefix + ours + (match[1] or "")
    return name
