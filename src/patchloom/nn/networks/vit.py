"""The Vision Transformer, alone and with the normalisation that it is run and exported with."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchloom.errors import InputError
from patchloom.nn.encoder import Encoder
from patchloom.nn.int8 import RANGES, to_int8
from patchloom.nn.tokenizers.image import ImageTokenizer
from patchloom.nn.weights import build_with, checkpoint_tensors
from patchloom.store.checkpoints import Checkpoint, open_checkpoint
from patchloom.store.configs import Preprocessing, ViTConfig, tiling
from patchloom.store.tensors import reading


class ViT(nn.Module):
    """Normalised images (B, C, H, W) to logits (B, classes). Any size of at least one patch works.

    >>> ViT.preset("Ti/16", classes=10)(torch.zeros(2, 3, 224, 224)).shape
    torch.Size([2, 10])
    """

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = ImageTokenizer(config)
        self.encoder = Encoder(config.encoder)
        self.head = nn.Linear(config.encoder.width, config.classes) if config.classes else None

    @classmethod
    def preset(cls, name: str, classes: int = 1000, image_size: int = 224, channels: int = 3) -> "ViT":
        """An untrained model of a published size, such as "Ti/16", "S/16", "B/16", "B/32", "L/16" or "H/14"."""
        return cls(ViTConfig.preset(name, classes, image_size, channels))

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str] | Checkpoint) -> "ViT":
        """A trained model, in evaluation mode, from a hub name, a checkpoint folder or a saved image model."""
        checkpoint = name if isinstance(name, Checkpoint) else open_checkpoint(name)
        return cls.with_tensors(checkpoint, checkpoint_tensors(checkpoint))

    @classmethod
    def with_tensors(cls, checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> "ViT":
        weights = {name: tensor for name, tensor in tensors.items() if not name.startswith(RANGES)}
        return build_with(lambda: cls(checkpoint.config), weights, checkpoint.name)

    def embed(self, images: Tensor) -> Tensor:
        """The class token after the last LayerNorm: (B, D)."""
        return self.encoder(self.tokenizer(images), keep=1).values[:, 0]

    def attention_maps(self, images: Tensor) -> Tensor:
        """(B, blocks, heads, 1 + N, 1 + N). A row is where one token looks; row 0 is the class token's."""
        maps: list[Tensor] = []
        self.encoder(self.tokenizer(images), maps=maps)
        return torch.stack(maps, 1)

    def forward(self, images: Tensor) -> Tensor:
        if self.head is None:
            raise InputError("this ViT has no classification head; call embed() for its features")
        return self.head(self.embed(images))


class PhotoModel(nn.Module):
    """uint8 pixels (B, H, W, 3) to the embedding. With `taps`, those blocks' patch tokens follow in the same row.

    A large photo is then cut into tiles, so that its cost grows with its area, and its embedding is their mean.
    """

    gain: Tensor
    offset: Tensor

    def __init__(self, vit: ViT, preprocessing: Preprocessing, taps: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.vit, self.taps = vit, taps
        height, width = (side // vit.config.patch for side in preprocessing.size)
        self.tiles = tiling((height, width)) if taps else (1, 1)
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
        return cls(vit, checkpoint.preprocessing, checkpoint.taps).eval()

    def normalised(self, pixels: Tensor) -> Tensor:
        return pixels.permute(0, 3, 1, 2).float() * self.gain + self.offset

    def tiled(self, pixels: Tensor) -> Tensor:
        """The normalised tiles of each photo, in raster order."""
        down, across = self.tiles
        height, width = int(pixels.shape[1]) // down, int(pixels.shape[2]) // across
        return self.normalised(pixels.reshape(-1, down, height, across, width, 3).transpose(2, 3).flatten(0, 2))

    def forward(self, pixels: Tensor) -> Tensor:
        if not self.taps:
            return self.vit.embed(self.normalised(pixels))
        (down, across), encoder, states = self.tiles, self.vit.encoder, list[Tensor]()
        height, width = map(int, (tiles := self.tiled(pixels)).shape[2:])
        embedding = encoder(self.vit.tokenizer(tiles), states=states).values[:, 0]
        tokens = torch.stack([encoder.norm(states[block - 1][:, 1:]) for block in self.taps], 1)
        shape = down, across, len(self.taps), height // self.vit.config.patch, width // self.vit.config.patch
        tokens = tokens.reshape(-1, *shape, encoder.config.width).permute(0, 3, 1, 4, 2, 5, 6)
        embedding = embedding.reshape(-1, down * across, encoder.config.width).mean(1)
        return torch.cat([embedding, functional.normalize(tokens.float(), dim=-1).flatten(1)], 1)
