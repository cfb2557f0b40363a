"""Which patches a Vision Transformer's answer rests on, by its attention."""

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import Tensor

from patchloom.devices import few_threads
from patchloom.nn.networks.vit import PhotoModel, ViT
from patchloom.reading.formats.images import preprocess, seen_box
from patchloom.store.checkpoints import Checkpoint


def relevance_map(module: PhotoModel, checkpoint: Checkpoint, photo: Image.Image, index: int | None) -> Image.Image:
    """In grey, the size of the photo. `index` is the output to explain, or None for a model with no head."""
    settings = checkpoint.preprocessing
    with few_threads():
        images = module.normalised(torch.from_numpy(preprocess(photo, settings))[None])
        grid = patch_relevance(module.vit, images, index)[0].numpy()
    # A ViT stores global information in a few background patches, so the highest values are clipped.
    grid = gaussian_filter(grid.clip(max=np.quantile(grid, 0.97)), 0.7)
    grid = (grid - np.quantile(grid, 0.25)).clip(0)

    left, top, right, bottom = seen_box(photo, settings)
    patch = checkpoint.config.patch  # pixels that fill no patch are dropped
    used = np.array(grid.shape) * patch / settings.size
    size = max(1, round((right - left) * used[1])), max(1, round((bottom - top) * used[0]))
    heat = Image.new("L", photo.size)
    shades = Image.fromarray(np.round(255 * grid / (grid.max() or 1)).astype(np.uint8))
    heat.paste(shades.resize(size, Image.Resampling.BICUBIC), (int(left), int(top)))
    return heat


def patch_relevance(vit: ViT, images: Tensor, class_index: int | None) -> Tensor:
    """How much each patch counted, (B, rows, columns). With no class, the class token's attention in the last block.

    Attention times its gradient is followed back from the class token (Chefer et al., 2021). The heads are summed
    before negative values are dropped, which keeps objects of other classes out of the map.
    """
    maps: list[Tensor] = []
    with torch.inference_mode(False), torch.enable_grad():
        embedding = vit.encoder(vit.tokenizer(images.clone().requires_grad_()), maps=maps).values[:, 0]
        if class_index is None or vit.head is None:
            relevance = maps[-1].mean(1)[:, :1]
        else:
            logits = vit.head(embedding)
            gradients = torch.autograd.grad((logits[:, class_index] - logits.mean(1)).sum(), maps)
            relevance = torch.zeros_like(maps[0][:, 0, :1])
            relevance[..., 0] = 1
            for attention, gradient in zip(reversed(maps), reversed(gradients), strict=True):
                relevance = relevance + relevance @ (attention * gradient).mean(1).clamp(min=0)
    return relevance.detach()[:, 0, 1:].unflatten(1, [side // vit.config.patch for side in images.shape[2:]])
