"""Ridge regression from accumulated products, so that the data is seen once and in pieces."""

from collections.abc import Iterator

import torch
from torch import Tensor

PENALTIES = [1e-6, 1e-5, 1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0]


class Ridge:
    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        self.gram = torch.zeros(inputs, inputs, dtype=torch.float64, device=device)
        self.cross = torch.zeros(inputs, outputs, dtype=torch.float64, device=device)
        self.present = torch.zeros(outputs, dtype=torch.float64, device=device)
        self.rows = 0

    def add(self, x: Tensor, y: Tensor) -> None:
        """Rows of inputs and of targets, in which NaN is a missing target."""
        self.gram += (x.T @ x).double()
        self.cross += (x.T @ y.nan_to_num()).double()
        self.present += (~y.isnan()).sum(0)
        self.rows += len(x)

    def solutions(self, strengths: list[float]) -> Iterator[Tensor]:
        """The weights for each penalty, given as a share of the inputs' mean energy."""
        energies, directions = torch.linalg.eigh(self.gram)
        # A missing target added nothing to its column, which is scaled up to make good.
        projected = directions.T @ (self.cross * self.rows / self.present.clamp(min=1))
        unit = energies.mean().clamp(min=1e-30)
        for strength in strengths:
            yield (directions @ (projected / (energies.clamp(min=0) + strength * unit).unsqueeze(1))).float()
