"""Training a ViT on photos: its last blocks, all of it, or from nothing."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from patchloom.feedback import tracked
from patchloom.nn.encoder import Encoder
from patchloom.nn.networks.vit import PhotoModel, ViT
from patchloom.nn.tokens import Tokens
from patchloom.training.calibration import calibrate
from patchloom.training.loop import Plan, Run, train
from patchloom.training.team import own_share
from patchloom.vision.backbones import Examples

_CALIBRATE_AT = 0.7  # the share of training after which it calibrates; the held-out photos then join the others


class _Tail(nn.Module):
    """The last blocks and the head of a ViT, sharing its weights."""

    def __init__(self, vit: ViT, blocks: int) -> None:
        super().__init__()
        self.encoder, self.head = Encoder(replace(vit.config.encoder, depth=0)), vit.head
        self.encoder.config = replace(vit.config.encoder, depth=blocks)
        self.encoder.blocks, self.encoder.norm = vit.encoder.blocks[-blocks:], vit.encoder.norm

    def forward(self, tokens: Tensor) -> Tensor:
        assert self.head is not None
        return self.head(self.encoder(Tokens(tokens), keep=1).values[:, 0])


def automatic_plan(photos: int, blocks: int | None, scratch: bool) -> tuple[Plan, int]:
    """The plan and the batch size."""
    if scratch:
        return Plan(int(np.clip(2 * photos, 800, 20_000)), 2e-3), 32
    return Plan(int(np.clip(photos / 2, 80, 4000)), 2e-5 if blocks is None else 1e-4), 16


def finetune(
    model: PhotoModel, examples: Examples, blocks: int | None, plan: Plan, batch: int, half: bool, run: Run
) -> dict[str, np.ndarray]:
    """The tensors of `model.vit` that training changes. `blocks` is how many train, from the last; None is everything.

    With `half`, the matrix products are in bf16.
    """
    pixels, classes, held_out, stay_out = examples
    vit, device, random = model.vit, model.gain.device, run.random
    arithmetic = torch.autocast(device.type, torch.bfloat16, enabled=half, cache_enabled=False)

    def images(rows: Sequence[int] | np.ndarray) -> Tensor:
        return model.normalised(torch.from_numpy(np.stack([pixels[row] for row in rows])).to(device))

    network: nn.Module = vit if blocks is None else _Tail(vit, blocks)
    if blocks is not None:  # the frozen blocks run only once for each photo, so there is no augmentation
        with torch.no_grad(), arithmetic, tempfile.TemporaryFile() as file:
            for first in tracked(starts := range(0, len(pixels), batch), len(starts), "Frozen blocks", run.progress):
                x = vit.tokenizer(images(range(first, min(first + batch, len(pixels))))).values
                for block in vit.encoder.blocks[:-blocks]:
                    x = block(x)
                file.write(x.clamp(-6e4, 6e4).half().cpu().numpy().tobytes())
            file.flush()
            tokens = np.memmap(file, np.float16, "r", shape=(len(pixels), *x.shape[1:]))

    def logits(network: nn.Module, rows: np.ndarray, varied: bool) -> Tensor:
        x = images(rows) if blocks is None else torch.from_numpy(tokens[rows]).to(device).float()
        x = _varied(x, random) if varied and blocks is None else x
        with arithmetic:
            return network(x).float()

    pool, temperature = np.setdiff1d(np.arange(len(classes)), held_out), 1.0

    def next_loss(network: nn.Module) -> Tensor:
        rows = random.choice(pool[own_share(len(pool))], batch)
        target = torch.from_numpy(classes[rows]).to(device)
        return functional.cross_entropy(logits(network, rows, True), target, label_smoothing=0.1)

    def validate(averaged: nn.Module) -> None:
        nonlocal pool, temperature
        pool = pool if stay_out else np.arange(len(classes))
        if len(held_out):
            with torch.no_grad():
                parts = [logits(averaged, rows, False) for rows in np.array_split(held_out, 1 + len(held_out) // batch)]
            temperature = calibrate(torch.cat(parts).cpu().numpy(), classes[held_out]).temperature

    trained = train(network, next_loss, replace(plan, checks=[_CALIBRATE_AT]), run, validate)
    network.load_state_dict(trained.state_dict())
    changed = {id(parameter) for parameter in network.parameters()}
    return {
        name: parameter.detach().cpu().numpy() / np.float32(temperature if name.startswith("head.") else 1)
        for name, parameter in vit.named_parameters()
        if id(parameter) in changed
    }


def _varied(images: Tensor, random: np.random.Generator) -> Tensor:
    """Shrink each image a little and move it. Cropping, flipping or recolouring could change its class."""
    zoom = random.uniform(1, 1.2, (len(images), 2, 1))
    moves = np.concatenate([zoom * np.eye(2), (zoom - 1) * random.uniform(-1, 1, zoom.shape)], -1)
    grid = functional.affine_grid(torch.from_numpy(moves).to(images), list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
