"""The one training loop: AdamW on a one-cycle schedule, with averaged weights."""

import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from patchloom.errors import InputError
from patchloom.feedback import note, progress_bar
from patchloom.training.team import Stage, current_team

Network = TypeVar("Network", bound=nn.Module)

_WARM_UP = 0.1
_LEAST_STEPS = 300  # below these, a larger batch does not make up for fewer steps
_ADAMW: dict[str, Any] = {"beta1": 0.9, "beta2": 0.98, "eps": 1e-8, "amsgrad": False, "maximize": False, "fused": True}


@dataclass(frozen=True)
class Plan:
    steps: int
    learning_rate: float
    weight_decay: float = 0.05
    averaging: float = 0.05  # the share of the steps that the averaged weights remember
    checks: Sequence[float] = ()  # the shares of the way at which `on_check` is called

    def among(self, workers: int) -> "Plan":
        """Each worker draws a batch of its own, so fewer and longer steps see as much data."""
        saving = min(workers, max(1, self.steps / _LEAST_STEPS))
        return replace(self, steps=round(self.steps / saving), learning_rate=self.learning_rate * min(saving, 4) ** 0.5)


@dataclass
class Run:
    """What the stages of one fit share."""

    deadline: float | None  # on the `time.monotonic` clock
    progress: bool | None
    random: np.random.Generator  # what batches are drawn with
    stopped: str | None = None  # "time_limit" or "interrupted"
    step: int = 0  # of the loop under way, from 1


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
    team = current_team()
    stage = None if team is None else Stage(team, network, next_loss, run.random)
    plan = plan.among(1 if team is None else team.size)
    averaged = deepcopy(network).eval()
    optimiser = _AdamW(network.train(), plan.weight_decay)
    mean_weights, checks = _flatten(averaged), sorted(plan.checks)
    state, done, run.step = optimiser.state | {"mean": mean_weights}, 0.0, 0
    if stage is not None and stage.saved:
        for name in sorted(name for name in stage.saved if name.startswith("check")):
            mean_weights.copy_(stage.saved[name])
            on_check(averaged)
        for name, tensor in state.items():
            tensor.copy_(stage.saved[name])
        run.step, done = int(stage.saved["place"][0]), float(stage.saved["place"][1])
        checks = [share for share in checks if share > done]
        if done < 1:
            note(f"going on from step {run.step:,} of {plan.steps:,}")
    started, before = time.monotonic(), done
    seconds = float("inf") if run.deadline is None else max(1e-3, (run.deadline - started) * time_share)
    try:
        with progress_bar("Training", run.progress) as show, torch.enable_grad():
            while done < 1:
                step = run.step = run.step + 1
                rate = min((done + 1 / plan.steps) / _WARM_UP, (1 - done) / (1 - _WARM_UP), 1)
                gradients = optimiser.gradients(next_loss(network)) if stage is None else stage.gradients(step)
                optimiser.step(gradients, plan.learning_rate * rate)
                by_clock = 0.0 if run.deadline is None else before + (time.monotonic() - started) / seconds
                done = max(step / plan.steps, team.largest(by_clock) if team and run.deadline else by_clock)
                mean_weights.lerp_(optimiser.weights, min(1, done / (step * plan.averaging)) if step > 1 else 1)
                if checks and done >= checks[0]:
                    checks = [share for share in checks if share > done]
                    on_check(averaged)
                    if stage is not None:
                        stage.saved[f"check {step:012}"] = mean_weights.clone()
                if stage is not None:
                    stage.keep(state, (step, done))
                show(done)
        if run.step < plan.steps:
            run.stopped = "time_limit"
    except KeyboardInterrupt:
        if team is not None:  # the others may be gone; the checkpoint has the weights
            raise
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
        self.state = {name: torch.zeros_like(self.weights) for name in ("first", "second")}  # the moments
        self.state |= {"weights": self.weights, "count": self.weights.new_zeros(())}

    def gradients(self, loss: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad(loss, self.parameters, allow_unused=True, materialize_grads=True)

    def step(self, gradients: Sequence[Tensor], learning_rate: float) -> None:
        gradient = torch.cat([part.reshape(-1) for part in gradients])
        gradient /= gradient.norm().clamp(min=1)
        first, second, count = self.state["first"], self.state["second"], self.state["count"]
        tensors = [self.weights], [gradient], [first], [second], list[Tensor](), [count]
        adamw(*tensors, lr=learning_rate, weight_decay=self.weight_decay, **_ADAMW)
