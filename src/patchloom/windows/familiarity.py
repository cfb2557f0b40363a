"""Whether a window is unlike all the training data, in which case its answer is only a guess."""

import numpy as np
import torch
from torch import Tensor, nn

from patchloom.features.spectra import band_powers, centred
from patchloom.features.summary import SUMMARY, summarise
from patchloom.windows.layouts.base import WindowLayout
from patchloom.windows.members.base import WindowTask

_PROTOTYPES, _MOST_NUMBERS = 256, 2**17
_BANDS = 8
_LEAST_STD = 0.1  # of a feature: a tenth of a channel's standard deviation, or a tenth of an amplitude
_MARGIN, _LEAST_DISTANCE = 1.5, 1.0
_BEYOND = 1.1  # past the range of a feature: a factor of 3 in an amplitude, or about a standard deviation in a level


class Familiarity(nn.Module):
    """Compares each channel's level, amplitude, kurtosis and spectrum with those of the training windows.

    A window is unfamiliar if one of these is far outside their range, or if together they are far from any window's.
    """

    prototypes: Tensor
    scale: Tensor
    limit: Tensor
    bounds: Tensor

    def __init__(self, layout: WindowLayout) -> None:
        super().__init__()
        self.bands = _BANDS if layout.window >= 16 * _BANDS else 0
        features = len(layout.schema.channels) * (4 + self.bands)
        self.register_buffer(
            "prototypes", torch.zeros(int(np.clip(_MOST_NUMBERS // features, 16, _PROTOTYPES)), features)
        )
        self.register_buffer("scale", torch.ones(features))
        self.register_buffer("limit", torch.ones(()))
        self.register_buffer("bounds", torch.zeros(2, features))

    def describe(self, x: Tensor, shaft: Tensor | None = None) -> Tensor:
        summary = summarise(x)
        amplitudes = (summary[..., [SUMMARY.index("std"), SUMMARY.index("roughness")]] + 1e-2).log()
        kurtosis = summary[..., [SUMMARY.index("kurtosis")]].log1p() / 2
        parts = [summary[..., len(SUMMARY) : len(SUMMARY) + 1], amplitudes, kurtosis]
        if self.bands:
            bands = (band_powers(centred(x), self.bands).exp() + 1e-4).log() / 2
            parts.append(nn.functional.pad(bands, (0, self.bands - bands.shape[-1])))
        return torch.cat(parts, -1).flatten(1)

    def _distances(self, features: Tensor) -> Tensor:
        """To each prototype, as the root mean square over the features."""
        return torch.cdist(features / self.scale, self.prototypes / self.scale) / len(self.scale) ** 0.5

    def forward(self, x: Tensor) -> Tensor:
        features = self.describe(x)
        outside = ((features < self.bounds[0]) | (features > self.bounds[1])).any(1)
        return outside | (self._distances(features).amin(1) > self.limit)

    def fit(self, task: WindowTask) -> None:
        """The limit lies well beyond the distances of the validation windows from the others."""
        parts = task.sample(task.training, 1000), task.sample(task.validation, 500), task.sample(task.everything, 1000)
        training, validation, everything = (part.to(task.device) for part in task.features_of(self.describe, *parts))
        self.scale.copy_(everything.std(0).clamp(min=_LEAST_STD))
        self.bounds.copy_(torch.stack([everything.amin(0) - _BEYOND, everything.amax(0) + _BEYOND]))
        self._choose(training)
        if len(validation):
            distances = self._distances(validation).amin(1)
        else:  # the nearest is the window itself
            distances = self._distances(training).kthvalue(1 + -(-len(self.prototypes) // len(training)), 1).values
        self.limit.copy_((_MARGIN * distances.quantile(0.98)).clamp(min=_LEAST_DISTANCE))
        self._choose(everything)

    def _choose(self, features: Tensor) -> None:
        """Each next prototype is the window furthest from those so far, so that rare states are among them."""
        distances = torch.cdist(features / self.scale, features / self.scale).cpu().numpy()
        nearest, chosen = np.inf, [0]
        while len(chosen) < min(len(self.prototypes), len(features)):
            nearest = np.minimum(nearest, distances[chosen[-1]])
            chosen.append(int(np.argmax(nearest)))
        self.prototypes.copy_(features[np.resize(chosen, len(self.prototypes))])
