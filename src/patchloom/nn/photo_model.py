"""A ViT with its normalisation, as it is run and exported."""

from pathlib import Path

import torch
from torch import Tensor, nn

from patchloom.nn.int8 import to_int8
from patchloom.nn.vit import ViT
from patchloom.nn.weights import checkpoint_tensors
from patchloom.store.checkpoints import Checkpoint
from patchloom.store.configs import Preprocessing
from patchloom.store.tensors import reading


class PhotoModel(nn.Module):
    """uint8 pixels (B, H, W, 3) to the embedding, followed in the same row by the logits if there is a head."""

    gain: Tensor
    offset: Tensor

    def __init__(self, vit: ViT, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.vit = vit
        mean, std = (torch.tensor(values).view(1, -1, 1, 1) for values in (preprocessing.mean, preprocessing.std))
        self.register_buffer("gain", preprocessing.rescale / std)
        self.register_buffer("offset", -mean / std)

    @classmethod
    def of(cls, checkpoint: Checkpoint, weight_levels: int = 127) -> "PhotoModel":
        tensors = checkpoint_tensors(checkpoint)
        vit = ViT.with_tensors(checkpoint, tensors)
        if checkpoint.int8:
            with reading(Path(checkpoint.name)):
                to_int8(vit.encoder, tensors, weight_levels)
        return cls(vit, checkpoint.preprocessing).eval()

    def normalised(self, pixels: Tensor) -> Tensor:
        return pixels.permute(0, 3, 1, 2).float() * self.gain + self.offset

    def forward(self, pixels: Tensor) -> Tensor:
        embedding = self.vit.embed(self.normalised(pixels))
        return embedding if self.vit.head is None else torch.cat([embedding, self.vit.head(embedding)], 1)
