"""Linear layers in 8-bit integers. A model keeps its float weights, and only its inputs' ranges are stored."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn import functional

RANGES = "int8."  # what the names of the ranges start with, among a checkpoint's tensors
_BALANCE = 0.6  # 1 gives every input channel the same width


class Int8Linear(nn.Module):
    """Torch computes it in floats. It is written so that a graph compiler sees an integer product.

    `ranges` is each input's mean, and its reach below and above that. A wide input is narrowed at its weights' cost
    (Xiao et al., "SmoothQuant", 2023).
    """

    gain: Tensor
    shift: Tensor
    weight: Tensor
    scale: Tensor
    bias: Tensor

    @torch.no_grad()
    def __init__(self, linear: nn.Linear, ranges: Tensor, weight_levels: int) -> None:
        super().__init__()
        mean, below, above = ranges
        width, heft = below + above, linear.weight.square().mean(0).sqrt()
        step = width**_BALANCE / heft.clamp(min=0.01 * float(heft.mean()) + 1e-12) ** (1 - _BALANCE)
        step *= (width / step).max() / 255
        shift, stepped = (255 * below / width - mean / step).round(), linear.weight * step
        scale = (stepped.abs().amax(1) / weight_levels).clamp(min=1e-30)
        weight = (stepped / scale.unsqueeze(1)).round()
        # The bias takes up the shift, and the mean of what rounding the weights changed.
        bias = linear(mean) - weight @ (mean / step + shift) * scale
        buffers = {"gain": 1 / step, "shift": shift, "weight": weight.to(torch.int8), "scale": scale, "bias": bias}
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, x: Tensor) -> Tensor:
        levels = torch.fake_quantize_per_tensor_affine(x * self.gain + self.shift, 1.0, 0, 0, 255)
        return functional.linear(levels, self.weight.float() * self.scale.unsqueeze(1), self.bias)


def _linears(network: nn.Module) -> dict[str, nn.Linear]:
    return {name: module for name, module in network.named_modules() if isinstance(module, nn.Linear)}


def measure_ranges(network: nn.Module, run: Callable[[], object]) -> dict[str, Tensor]:
    """The input ranges of every linear layer, measured while `run` passes one batch through the network."""
    ranges, names = {}, {linear: RANGES + name for name, linear in _linears(network).items()}

    def on_input(linear: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].flatten(0, -2)
        (low, high), mean = x.aminmax(dim=0), x.mean(0)
        # Clipping costs far more than rounding, and an input that is small on these photos may be large on others.
        # So each range is at least the 95th percentile of all ranges, plus a 20% margin.
        sides = (1.2 * side.clamp(min=abs(float(side.quantile(0.95))) + 1e-12) for side in (mean - low, high - mean))
        ranges[names[linear]] = torch.stack([mean, *sides])

    with torch.no_grad(), ExitStack() as hooks:
        for linear in names:
            hooks.enter_context(linear.register_forward_pre_hook(on_input))
        run()
    return ranges


def to_int8(network: nn.Module, ranges: Mapping[str, Tensor], weight_levels: int) -> None:
    """Replace every linear layer."""
    for name, linear in _linears(network).items():
        if ranges[RANGES + name].shape != (3, linear.in_features):
            raise ValueError(f"the ranges of {name} have the wrong shape")
        network.set_submodule(name, Int8Linear(linear, ranges[RANGES + name], weight_levels))


class DynamicInt8Linear(nn.Module):
    """Like `Int8Linear`, but each token is scaled by its own largest input, so that no ranges need be measured."""

    weight: Tensor
    scale: Tensor

    @torch.no_grad()
    def __init__(self, weight: Tensor, signed: bool) -> None:
        super().__init__()
        self.signed = signed
        self.register_buffer("scale", (weight.abs().amax(1, keepdim=True) / 127).clamp(min=1e-30))
        self.register_buffer("weight", (weight / self.scale).round().to(torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        largest = (x.abs() if self.signed else x).amax(-1, keepdim=True) + 1e-12
        low, high = (-128, 127) if self.signed else (0, 255)
        levels = torch.fake_quantize_per_tensor_affine(x * (1 / largest), 1 / high, 0, low, high)
        return functional.linear(levels, self.weight.float() * self.scale) * largest
