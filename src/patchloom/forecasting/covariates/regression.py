"""Fitting the effects of the covariates that are known ahead."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from patchloom.data.schema import Schema
from patchloom.data.windows import Corpus, Windows
from patchloom.errors import check_memory
from patchloom.forecasting.covariates.effects import Effects
from patchloom.forecasting.covariates.roles import ChannelRoles
from patchloom.training.ridge import PENALTIES, Ridge

_MOST_LAGS = 256
_SAMPLES = 2**24
_ROUNDS = 3


def fit_effects(
    roles: ChannelRoles,
    schema: Schema,
    corpus: Corpus,
    parts: Sequence[Windows],
    cycles: list[str],
    context: int,
    refit: bool,
) -> Effects:
    """`parts` are the training and the validation windows, and their samples the roles' inputs."""
    check_memory("the covariates", 12.0 * len(corpus.samples) * (9 * len(roles.known) + 35), "give less data")
    known = replace(parts[0], samples=corpus.samples).covered().T[roles.known]
    effects = Effects.untrained(roles.standard_known(schema, known), cycles)
    features = np.concatenate([roles.features_of(schema, effects, signal).T for signal in corpus.signals])
    count = len(roles.targets)
    samples = np.hstack([parts[0].samples[:, :count] / schema.scale[roles.targets], features])
    training, validation = (replace(part, samples=samples) for part in parts)
    return replace(effects, weights=_weights(training, validation, context, count, refit))


def _weights(training: Windows, validation: Windows, context: int, targets: int, refit: bool) -> list[list[float]]:
    """From windows whose columns are the scaled targets and then the features.

    A plain regression would credit a covariate with any trend or season that it shares with a target. So the
    weights explain only what a linear forecast misses, and that forecast is in turn fitted to what they leave.
    """
    seen, unseen = (_sample(windows, context) for windows in (training, validation))
    lags = min(context, _MOST_LAGS)
    linear = torch.zeros(lags, seen.shape[-1] - lags)
    for done in range(_ROUNDS):
        residuals, held_out = (part[..., lags:] - part[..., :lags] @ linear for part in (seen, unseen))
        # Near steps are the least noisy, and so tell the most.
        noise = residuals[:, :targets].square().nanmean((0, 1)).sqrt().nan_to_num(1).clamp(min=1e-3)
        rows, checks = ((part / noise).transpose(1, 2).flatten(0, 1) for part in (residuals, held_out))
        solutions = torch.stack([*_solutions(rows, targets), torch.zeros(rows.shape[1] - targets, targets)])
        errors = [(checks[:, targets:] @ weight - checks[:, :targets]).square().nansum(0) for weight in solutions]
        choice, each = torch.stack(errors).argmin(0), torch.arange(targets)
        weights = solutions[choice, :, each]
        if done < _ROUNDS - 1:
            rest = (seen[:, :targets] - weights @ seen[:, targets:]).flatten(0, 1)
            ridge = Ridge(lags, linear.shape[1], linear.device)
            ridge.add(rest[:, :lags], rest[:, lags:])
            linear = next(ridge.solutions([0.01]))
    if refit:
        share = len(validation) / len(training) * len(rows) / len(checks)  # each was sampled to its own budget
        solutions[:-1] = torch.stack(_solutions(torch.cat([rows, checks * share**0.5]), targets))
    return solutions[choice, :, each].tolist()


def _solutions(rows: Tensor, targets: int) -> list[Tensor]:
    ridge = Ridge(rows.shape[1] - targets, targets, rows.device)
    ridge.add(rows[:, targets:], rows[:, :targets])
    return list(ridge.solutions(PENALTIES))


def _sample(windows: Windows, context: int) -> Tensor:
    """(windows, columns, lags + a few steps ahead), less the mean of the lags. Only the steps ahead may be NaN."""
    lags, horizon = min(context, _MOST_LAGS), windows.length - context
    kept = np.append(np.arange(lags), lags - 1 + np.unique(np.geomspace(1, horizon, 6).round().astype(int)))
    windows, columns = windows.with_lead(lags - context), windows.samples.shape[1]
    parts = []
    for batch in windows.evenly(max(256, _SAMPLES // (len(kept) * columns))).in_batches(2**22):
        x = torch.from_numpy(batch.take()[..., kept])
        x = (x - x[..., :lags].nanmean(-1, keepdim=True)).float()
        parts.append(torch.cat([x[..., :lags].nan_to_num(), x[..., lags:]], -1))
    return torch.cat(parts)
