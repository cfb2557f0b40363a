"""Ridge regression, for many cases and for many features."""

from collections.abc import Iterator

import torch
from torch import Tensor

PENALTIES = [1e-6, 1e-5, 1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0]
_WIDE_PENALTIES = torch.logspace(-3, 0.477, 8, device="cpu").tolist()


class Ridge:
    """It accumulates products, so that the data is seen once and in pieces."""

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
        # A missing target added nothing to its column, which is scaled up to compensate.
        projected = directions.T @ (self.cross * self.rows / self.present.clamp(min=1))
        unit = energies.mean().clamp(min=1e-30)
        for strength in strengths:
            yield (directions @ (projected / (energies.clamp(min=0) + strength * unit).unsqueeze(1))).float()


def solve_wide(
    x: Tensor, targets: Tensor, penalty: float | None = None, emphasis: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a ridge regression with more features than cases.

    Without a `penalty`, leave-one-out picks one. Features count alike, or by their `emphasis`.
    """
    mean, scale = x.mean(0), (x.std(0, correction=0) + 1e-2) * x.shape[1] ** 0.5
    scale = scale if emphasis is None else scale * emphasis.square().mean().sqrt() / emphasis
    standard, target_mean = (x - mean) / scale, targets.mean(0)
    # This is the dual form. The added constant stands for the bias.
    values, vectors = torch.linalg.eigh((standard @ standard.T).double() + 100)
    rotated, solutions = vectors.T @ (targets - target_mean), []
    for strength in [penalty] if penalty else _WIDE_PENALTIES:
        inverse = 1 / (values.clamp(min=0) + strength)
        dual = vectors @ (rotated * inverse.unsqueeze(1))
        solutions.append((float((dual / (vectors.square() @ inverse).unsqueeze(1)).square().sum()), dual))
    weight = min(solutions, key=lambda solution: solution[0])[1].T.float() @ standard / scale
    return weight, target_mean.float() - weight @ mean
