"""Rounding an encoder's linear layers to int8, guided by the inputs that they get."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from patchloom.nn.int8 import Int8Linear

_BALANCES = (0.4, 0.6, 0.8, 1.0)
_TRIAL_ROWS = 384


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
    """A wide input channel is narrowed at its weights' cost (Xiao et al., "SmoothQuant", 2023), as far as pays."""
    low, high = x.aminmax(dim=0)
    mean, width = x.mean(0), high - low
    width = width.clamp(min=1e-3 * float(width.median()) + 1e-12)
    heft = linear.weight.square().mean(0).sqrt().clamp(min=1e-8)
    trial = x[torch.linspace(0, len(x) - 1, _TRIAL_ROWS).long()]
    truth, candidates = linear.forward(trial), []
    for balance in _BALANCES:
        step = width**balance / heft ** (1 - balance)
        step *= (width / step).max() / 255
        layer = Int8Linear(linear.in_features, linear.out_features)
        layer.gain, layer.shift = 1 / step, (127.5 - (low + high) / 2 / step).round()
        weight = linear.weight * step
        layer.scale = (weight.abs().amax(1) / weight_levels).clamp(min=1e-30)
        layer.weight = (weight / layer.scale.unsqueeze(1)).round().to(torch.int8)
        # The bias takes up the shift, and the mean of what rounding the weights changed.
        layer.bias = linear.forward(mean) - layer.weight.float() @ (mean * layer.gain + layer.shift) * layer.scale
        candidates.append((float((layer(trial) - truth).square().mean()), layer))
    return min(candidates, key=lambda candidate: candidate[0])[1]
