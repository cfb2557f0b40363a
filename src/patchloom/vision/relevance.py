"""How much each patch of an image counted."""

import torch
from torch import Tensor

from patchloom.nn.vit import ViT


def patch_relevance(vit: ViT, images: Tensor, class_index: int | None) -> Tensor:
    """(B, rows, columns), from 0 up. With no class it is where the class token looks in the last block.

    Attention times its gradient is followed back from the class token (Chefer et al., 2021). The heads are summed
    before what speaks against the class is dropped, which keeps other objects dark.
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
