"""A linear layer in 8-bit integers."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Int8Linear(nn.Module):
    """Torch computes it in floats. It is written so that a graph compiler sees an integer product."""

    gain: Tensor  # for each input: it and `shift` bring the input to 0..255
    shift: Tensor
    weight: Tensor
    scale: Tensor  # for each output
    bias: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(outputs, inputs, dtype=torch.int8))
        for name, size in {"gain": inputs, "shift": inputs, "scale": outputs, "bias": outputs}.items():
            self.register_buffer(name, torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        levels = torch.fake_quantize_per_tensor_affine(x * self.gain + self.shift, 1.0, 0, 0, 255)
        return functional.linear(levels, self.weight.float() * self.scale.unsqueeze(1), self.bias)
