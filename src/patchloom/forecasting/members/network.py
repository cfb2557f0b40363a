"""A forecaster's network: the blend of its members, and a linear map of any past covariates."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from patchloom.data.windows import Windows
from patchloom.forecasting.layout import ForecastLayout
from patchloom.forecasting.members.base import VALIDATION_SAMPLES, Contexts, ForecastMember
from patchloom.forecasting.members.ridge import FITTED_SAMPLES, MOST_INPUTS
from patchloom.members.blend import Blend
from patchloom.nn.norms import LIMIT, RevIN, hold_last, present
from patchloom.training.ridge import PENALTIES, Ridge


class ForecastNetwork(nn.Module):
    """(B, targets + past covariates, context) to (B, targets, horizon), in the input's units."""

    def __init__(self, blend: Blend[ForecastMember], layout: ForecastLayout) -> None:
        super().__init__()
        self.blend, self.read = blend, layout.lags
        self.channels, self.targets = layout.member_channels, len(layout.roles.targets)

    def forward(self, x: Tensor) -> Tensor:
        contexts = Contexts.of(x[:, : self.channels], self.read)
        return (self.blend(contexts) * contexts.std + contexts.mean)[:, : self.targets]

    def fit(self, training: Windows, validation: Windows) -> None:
        """Learn what comes after the blend."""

    def refit(self, everything: Windows) -> None:
        """The same, with the settings that `fit` chose."""


class CovariateNetwork(ForecastNetwork):
    """Adds a ridge regression from every channel's last samples onto what the blend leaves unexplained."""

    cross: Tensor
    scale: Tensor

    def __init__(self, blend: Blend[ForecastMember], layout: ForecastLayout) -> None:
        super().__init__(blend, layout)
        inputs, self.context, self.horizon = layout.roles.inputs, layout.context, layout.horizon
        self.lags = min(layout.lags, max(2 * layout.horizon, 32), MOST_INPUTS // len(inputs))
        self.register_buffer("cross", torch.zeros(len(inputs) * self.lags, self.targets * layout.horizon))
        self.register_buffer("scale", torch.tensor(layout.schema.scale[inputs, None]))

    def _lagged(self, x: Tensor) -> Tensor:
        standard, (_, std) = RevIN()(x[..., -self.read :])
        recent = hold_last(standard, present(standard))[..., -self.lags :] * std / self.scale
        return recent.clamp(-LIMIT, LIMIT).flatten(1).to(self.cross.dtype)

    def forward(self, x: Tensor) -> Tensor:
        added = (self._lagged(x) @ self.cross).unflatten(1, (self.targets, -1))
        return super().forward(x) + added * self.scale[: self.targets]

    @torch.no_grad()
    def fit(self, training: Windows, validation: Windows) -> None:
        """Each target gets the penalty that validation favours, or no map at all."""
        inputs, residuals = map(torch.cat, zip(*self._rows(validation, VALIDATION_SAMPLES), strict=True))
        solutions = self._solutions(training)
        errors = [(inputs @ weights - residuals).square().nansum(0) for weights in solutions]
        errors.append(0.99 * residuals.square().nansum(0))  # the best of many penalties gains about 1% by chance
        self._choice = torch.stack(errors).unflatten(1, (self.targets, -1)).sum(-1).argmin(0).tolist()
        self._adopt(solutions)

    @torch.no_grad()
    def refit(self, everything: Windows) -> None:
        if min(self._choice) < len(PENALTIES):
            self._adopt(self._solutions(everything))

    def _adopt(self, solutions: list[Tensor]) -> None:
        for target, choice in enumerate(self._choice):
            columns = slice(target * self.horizon, (target + 1) * self.horizon)
            self.cross[:, columns] = solutions[choice][:, columns] if choice < len(solutions) else 0

    def _solutions(self, windows: Windows) -> list[Tensor]:
        ridge = Ridge(len(self.cross), self.cross.shape[1], self.cross.device)
        for inputs, residuals in self._rows(windows, FITTED_SAMPLES):
            ridge.add(inputs, residuals)
        return list(ridge.solutions(PENALTIES))

    def _rows(self, windows: Windows, samples: int) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in windows.evenly(max(samples // (windows.length * len(self.scale)), 1024)).in_batches(2**19):
            past, truth = torch.from_numpy(batch.take()).to(self.scale).tensor_split([self.context], -1)
            residuals = (truth[:, : self.targets] - super().forward(past)) / self.scale[: self.targets]
            yield self._lagged(past), residuals.flatten(1).float()


def network_for(blend: Blend[ForecastMember], layout: ForecastLayout) -> ForecastNetwork:
    return (CovariateNetwork if layout.roles.past else ForecastNetwork)(blend, layout)
