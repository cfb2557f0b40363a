"""Images to tokens."""

import torch
from torch import Tensor, nn

from patchloom.errors import InputError
from patchloom.nn.positions import resize_grid, small_random
from patchloom.nn.tokens import Tokens
from patchloom.store.configs import ViTConfig


class ImageTokenizer(nn.Module):
    """(B, C, H, W) -> (B, 1 + N, D): the class token, then the patches in raster order, each with its position."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config = config
        width = config.encoder.width
        self.projection = nn.Conv2d(config.channels, width, config.patch, stride=config.patch)
        self.class_token = small_random(1, 1, width)
        self.positions = small_random(1, 1 + config.grid[0] * config.grid[1], width)

    def forward(self, images: Tensor) -> Tokens:
        config = self.config
        if images.ndim != 4 or images.shape[1] != config.channels or min(images.shape[2:]) < config.patch:
            expected = f"(B, {config.channels}, H, W) with sides of at least {config.patch} pixels"
            raise InputError(f"expected images of shape {expected}, got {tuple(images.shape)}")
        patches = self.projection(images)  # (B, D, rows, columns)
        grid = int(patches.shape[2]), int(patches.shape[3])
        values = torch.cat([self.class_token.expand(images.shape[0], -1, -1), patches.flatten(2).transpose(1, 2)], 1)
        return Tokens(values + resize_grid(self.positions, config.grid, grid, config.antialias_positions))
