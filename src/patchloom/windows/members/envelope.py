"""Envelope analysis, the standard method for bearings: a fault strikes at a fixed multiple of the shaft's speed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchloom.data.shaft import FAULTS, SPEED_ERROR
from patchloom.features import spectra
from patchloom.nn.norms import hold_last, present
from patchloom.windows.layouts.base import WindowLayout
from patchloom.windows.members.base import WindowTask
from patchloom.windows.members.ridge import RidgeMember

ORDER_STEP = 0.05
ORDERS = np.arange(4, 361) * ORDER_STEP
_BANDS = 64
_ASSUMED_TURNS = 20  # in a window, where the speed is unknown. The orders then stand for fixed frequencies.
_LEAST_RATE, _LEAST_WINDOW, _MOST_CHANNELS = 2000, 512, 8
# Leave-one-out would choose far less, since the windows of one bearing are alike. A new bearing is not.
_CLASS_PENALTY = 3.0
# For each of the forms, and then for the highest of the envelopes. Each bearing rings in other bands, so the two
# spectra that depend least on the band count most.
_EMPHASIS, _BAND_EMPHASIS = (1, 1, 3, 1, 1, 1, 3), 2


class VibrationRidge(RidgeMember):
    def __init__(self, layout: WindowLayout, outputs: int, features_per_channel: int) -> None:
        self.layout = layout
        self.channels = [place for place in range(len(layout.schema.channels)) if place != layout.speed_channel]
        super().__init__(layout, outputs, len(self.channels) * features_per_channel)

    @classmethod
    def obstacle(cls, task: WindowTask) -> str | None:
        too_short = task.layout.window < 2 * _BANDS
        return super().obstacle(task) or (f"needs a window of at least {2 * _BANDS} samples" if too_short else None)

    @classmethod
    def is_automatic(cls, task: WindowTask) -> bool:
        layout = task.layout
        is_vibration = (layout.schema.rate or 0) >= _LEAST_RATE and layout.window >= _LEAST_WINDOW
        return (layout.sees_turns or is_vibration) and len(layout.schema.channels) <= _MOST_CHANNELS

    def speed(self, x: Tensor, shaft: Tensor) -> Tensor:
        """In revolutions a sample: for each window, or for each of its samples if a channel gives the speed."""
        layout, schema = self.layout, self.layout.schema
        if not layout.sees_turns:
            return torch.full_like(shaft[:, :1], _ASSUMED_TURNS / layout.window)
        if (place := layout.speed_channel) is None:
            return shaft[:, :1] / (60 * (schema.rate or 1))
        speed = hold_last(x[:, place], present(x[:, place])) * float(schema.scale[place]) + schema.mean[place]
        return speed.abs() * (layout.speed_factor / (60 * (schema.rate or 1)))

    def solve(self, task: WindowTask, features: Tensor, targets: np.ndarray, **settings: Any) -> None:
        super().solve(task, features, targets, penalty=_CLASS_PENALTY if task.options.has_classes else None, **settings)
        size = task.target.size(torch.nn.functional.linear(features, self.weight.cpu(), self.bias.cpu()).numpy())
        self.weight /= size
        self.bias /= size


class Envelope(VibrationRidge):
    """Reads the spectra of the signal and of its envelopes in shaft orders, and the power in frequency bands."""

    name, title = "envelope", "envelope analysis"

    mean: Tensor

    def __init__(self, layout: WindowLayout, outputs: int) -> None:
        super().__init__(layout, outputs, len(_EMPHASIS) * len(ORDERS) + _BANDS)
        self.register_buffer("mean", torch.zeros(self.weight.shape[1]))

    def prior(self, task: WindowTask) -> float:
        """The other members learn what each training bearing sounds like, which says little of the next one."""
        return 24.0 if task.layout.sees_turns and task.options.has_classes else 1.0

    def order_spectra(self, x: Tensor, shaft: Tensor) -> Tensor:
        """(B, channels, forms, orders), as multiples of the noise floor."""
        found, bins = spectra.order_spectra(spectra.centred(x[:, self.channels]), self.speed(x, shaft))
        orders = torch.tensor(ORDERS, dtype=torch.float32, device=x.device)[None]
        return spectra.at_orders(found, bins, orders, ORDER_STEP / 3, 3) / spectra.noise_floor(found, bins, ORDERS[-1])

    def describe(self, x: Tensor, shaft: Tensor) -> Tensor:
        levels = self.order_spectra(x, shaft).log1p()
        highest = levels[:, :, 1:].amax(2, keepdim=True)
        bands = spectra.band_powers(spectra.centred(x[:, self.channels]), _BANDS)
        bands = torch.nn.functional.pad(bands, (0, _BANDS - bands.shape[-1]))
        return torch.cat([torch.cat([levels, highest], 2).flatten(2), bands], -1).flatten(1)

    def describing(self, task: WindowTask) -> Callable[[Tensor, Tensor], Tensor]:
        def at_a_wrong_speed(x: Tensor, shaft: Tensor) -> Tensor:
            errors = torch.from_numpy(task.run.random.uniform(-SPEED_ERROR, SPEED_ERROR, (len(x), 1))).to(shaft)
            return self.describe(x, torch.cat([shaft[:, :1] * (1 + errors), shaft[:, 1:]], 1))

        return at_a_wrong_speed

    def solve(self, task: WindowTask, features: Tensor, targets: np.ndarray, **settings: Any) -> None:
        emphasis = np.append(np.repeat(_EMPHASIS, len(ORDERS)), [_BAND_EMPHASIS] * _BANDS)
        super().solve(task, features, targets, emphasis=torch.tensor(np.tile(emphasis, len(self.channels))).float())
        self.mean.copy_(features.mean(0))

    def evidence(self, x: Tensor, shaft: Tensor, output: int) -> Tensor:
        """(B, channels, orders): how much each order raises one output above the mean of all, or a value at all."""
        weight = self.weight[output] - (self.weight.mean(0) if len(self.weight) > 1 else 0)
        parts = ((self.describe(x, shaft) - self.mean) * weight).unflatten(1, (len(self.channels), -1))
        return parts[..., :-_BANDS].unflatten(-1, (-1, len(ORDERS))).sum(2)


class BearingPeaks(VibrationRidge):
    """Reads only the peaks at the bearing's fault frequencies, so it carries over to a bearing of another type."""

    name, title = "bearing", "fault frequencies"

    def __init__(self, layout: WindowLayout, outputs: int) -> None:
        super().__init__(layout, outputs, (2 * len(FAULTS) + 1) * spectra.HARMONICS)

    @classmethod
    def obstacle(cls, task: WindowTask) -> str | None:
        known = task.layout.sees_turns and any(task.layout.shaft[1:])
        return super().obstacle(task) or (None if known else "needs rpm, and one of bpfo, bpfi, bsf and ftf")

    def is_needed(self, task: WindowTask) -> bool:
        return True

    def describe(self, x: Tensor, shaft: Tensor) -> Tensor:
        found, bins = spectra.order_spectra(spectra.centred(x[:, self.channels]), self.speed(x, shaft))
        peaks = spectra.fault_peaks(found[:, :, 1:], bins, shaft[:, 1:].float()).log1p()
        # The first orders of the signal itself show unbalance, misalignment and looseness on any machine.
        orders = torch.arange(1.0, 1 + spectra.HARMONICS, device=x.device)[None]
        tones = spectra.at_orders(found[:, :, 0], bins, orders, 0.05, 5) / spectra.noise_floor(
            found[:, :, 0], bins, 18.0
        )
        parts = peaks.amax(2).flatten(2), peaks[:, :, spectra.WHITENED - 1].flatten(2), tones.log1p()
        return torch.cat(parts, -1).flatten(1)
