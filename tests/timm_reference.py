"""Prints timm_reference.json. Run it where timm is installed: its torchvision clashes with a CPU-only torch."""

import json

import timm
import torch
from helpers import picture
from PIL import Image

SIZES = [(333, 501), (180, 97), (251, 248)]  # odd margins, on which timm and transformers round differently

model = timm.create_model("hf-hub:timm/vit_small_patch16_224.augreg_in21k_ft_in1k", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
logits = model(torch.stack([transform(Image.fromarray(picture(*size))) for size in SIZES]))[:, ::25]
print(
    json.dumps(
        {"timm": timm.__version__, "sizes": SIZES, "every_25th_logit": logits.double().round(decimals=6).tolist()}
    )
)
