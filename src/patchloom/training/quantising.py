"""Rounding an encoder's linear layers to int8, guided by the inputs that they get."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from patchloom.nn.int8 import Int8Linear

_BALANCE = 0.6  # 1 gives every input channel the same width


def quantised(encoder: nn.Module, run: Callable[[], object], weight_levels: int = 127) -> dict[str, Tensor]:
    """The `Int8Linear` tensors for every linear layer of `encoder`, by name. `run` passes one batch through it."""
    tensors: dict[str, Tensor] = {}

    def watch(name: str, linear: nn.Linear) -> torch.utils.hooks.RemovableHandle:
        def on_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            tensors.update(_rounded(linear, inputs[0].flatten(0, -2), weight_levels).state_dict(prefix=f"{name}."))

        return linear.register_forward_pre_hook(on_input)

    hooks = [watch(name, module) for name, module in encoder.named_modules() if isinstance(module, nn.Linear)]
    try:
        with torch.no_grad():
            run()
    finally:
        for hook in hooks:
            hook.remove()
    return tensors


def _rounded(linear: nn.Linear, x: Tensor, weight_levels: int) -> Int8Linear:
    """A wide input channel is narrowed at its weights' cost (Xiao et al., "SmoothQuant", 2023)."""
    (low, high), mean = x.aminmax(dim=0), x.mean(0)
    # Clipping costs far more than rounding, and a channel that was quiet on these photos may speak on the next.
    # So each gets the room of the widest twentieth, and then some.
    below, above = (1.2 * side.clamp(min=float(side.quantile(0.95)) + 1e-12) for side in (mean - low, high - mean))
    width, heft = below + above, linear.weight.square().mean(0).sqrt()
    step = width**_BALANCE / heft.clamp(min=0.01 * float(heft.mean()) + 1e-12) ** (1 - _BALANCE)
    step *= (width / step).max() / 255
    layer, weight = Int8Linear(linear.in_features, linear.out_features), linear.weight * step
    layer.gain, layer.shift = 1 / step, (255 * below / width - mean / step).round()
    layer.scale = (weight.abs().amax(1) / weight_levels).clamp(min=1e-30)
    layer.weight = (weight / layer.scale.unsqueeze(1)).round().to(torch.int8)
    # The bias takes up the shift, and the mean of what rounding the weights changed.
    layer.bias = linear.forward(mean) - layer.weight.float() @ (mean * layer.gain + layer.shift) * layer.scale
    return layer
