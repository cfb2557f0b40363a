"""Solving for a `KernelReadout`."""

import numpy as np
import torch

_PENALTIES = np.geomspace(1e-3, 3, 8)


def solve_readout(features: np.ndarray, classes: np.ndarray, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight and bias of a ridge regression on `count` classes, its penalty chosen by leaving one out."""
    x, targets = torch.from_numpy(features), torch.eye(count, dtype=torch.float64)[classes]
    mean, spread = x.mean(0), x.std(0, correction=0) + 1e-2
    standard, usual = (x - mean) / (spread * x.shape[1] ** 0.5), targets.mean(0)
    # Solved over cases, of which there are fewer than features. The added constant stands for the bias.
    values, vectors = torch.linalg.eigh((standard @ standard.T).double() + 100)
    rotated, solutions = vectors.T @ (targets - usual), []
    for penalty in _PENALTIES:
        inverse = 1 / (values.clamp(min=0) + penalty)
        dual = vectors @ (rotated * inverse.unsqueeze(1))
        solutions.append((float((dual / (vectors.square() @ inverse).unsqueeze(1)).square().sum()), dual))
    weight = min(solutions, key=lambda each: each[0])[1].T.float() @ standard / (spread * x.shape[1] ** 0.5)
    return weight, usual.float() - weight @ mean
