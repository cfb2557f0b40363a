"""The one training loop: AdamW on a one-cycle schedule, with averaged weights."""

import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from patchloom.errors import InputError
from patchloom.feedback import progress_bar

Network = TypeVar("Network", bound=nn.Module)

_WARM_UP = 0.1


@dataclass(frozen=True)
class Plan:
    steps: int
    learning_rate: float
    weight_decay: float = 0.05
    averaging: float = 0.05  # the share of the steps that the averaged weights remember
    checks: Sequence[float] = ()  # the shares of the way at which `on_check` is called


@dataclass
class Run:
    """What the stages of one fit share."""

    deadline: float | None  # on the `time.monotonic` clock
    progress: bool | None
    stopped: str | None = None  # "time_limit" or "interrupted"


def train(
    network: Network,
    next_loss: Callable[[Network], Tensor],
    plan: Plan,
    run: Run,
    on_check: Callable[[Network], None] = lambda averaged: None,
    time_share: float = 1.0,
) -> Network:
    """Train, and return a copy with the averaged weights.

    The schedule follows the steps or the clock, whichever is further along, so a time limit still ends on a low
    learning rate. `time_share` is how much of the time left this stage may take. Ctrl-C ends it, and is noted in `run`.
    """
    averaged = deepcopy(network).eval()
    optimiser = _AdamW(network.train(), plan.weight_decay)
    mean_weights = _flatten(averaged)
    checks, started, done, step = sorted(plan.checks), time.monotonic(), 0.0, 0
    seconds = float("inf") if run.deadline is None else max(1e-3, (run.deadline - started) * time_share)
    try:
        with progress_bar("Training", run.progress) as show, torch.enable_grad():
            while done < 1:
                step += 1
                rate = min((done + 1 / plan.steps) / _WARM_UP, (1 - done) / (1 - _WARM_UP), 1)
                optimiser.step(next_loss(network), plan.learning_rate * rate)
                done = max(step / plan.steps, (time.monotonic() - started) / seconds)
                mean_weights.lerp_(optimiser.weights, min(1, done / (step * plan.averaging)) if step > 1 else 1)
                if checks and done >= checks[0]:
                    checks = [share for share in checks if share > done]
                    on_check(averaged)
                show(done)
        if step < plan.steps:
            run.stopped = "time_limit"
    except KeyboardInterrupt:
        run.stopped = "interrupted"
    if not mean_weights.isfinite().all():
        raise InputError("training diverged; look for wild values in the data, and name them with missing")
    return averaged


def _flatten(network: nn.Module) -> Tensor:
    """Make every parameter a view of one vector: an update is then one operation, not one for each tensor."""
    flat = nn.utils.parameters_to_vector(network.parameters()).detach()
    nn.utils.vector_to_parameters(flat, network.parameters())
    return flat


class _AdamW:
    """torch's fused kernel on the flat weights. `torch.optim.AdamW` imports the compiler, which takes seconds."""

    def __init__(self, network: nn.Module, weight_decay: float) -> None:
        self.parameters = list(network.parameters())
        self.weights, self.weight_decay = _flatten(network), weight_decay
        self.moments = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.count = self.weights.new_zeros(())

    def step(self, loss: Tensor, learning_rate: float) -> None:
        parts = torch.autograd.grad(loss, self.parameters, allow_unused=True, materialize_grads=True)
        gradient = torch.cat([part.reshape(-1) for part in parts])
        gradient /= gradient.norm().clamp(min=1)
        adamw(
            [self.weights],
            [gradient],
            [self.moments[0]],
            [self.moments[1]],
            [],
            [self.count],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.98,
            lr=learning_rate,
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )
