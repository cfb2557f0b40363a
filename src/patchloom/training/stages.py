"""One training loop among several workers: their shared gradients, their draws, and checkpoints to go on from."""

import time
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from patchloom.feedback import note
from patchloom.training.team import Team

_PATIENCE = 30  # a checkpoint is due when this many times the cost of the last one has passed
_LEAST_SECONDS = 1.0


class _Loss(nn.Module):
    """DistributedDataParallel must see the whole of a step's forward pass."""

    def __init__(self, network: nn.Module, next_loss: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.network, self.next_loss = network, next_loss

    def forward(self) -> Tensor:
        return self.next_loss(self.network)


class Stage:
    """A fit is a fixed sequence of loops. After a restart it runs again, and each loop takes what it had saved.

    `saved` holds the loop's own tensors, and the averaged weights at each of its checks, which must be made again.
    """

    def __init__(self, team: Team, network: nn.Module, next_loss: Callable[[Any], Tensor], random: Any) -> None:
        team.stages += 1
        self._team, self._network, self._random = team, network, random
        self._loss = DistributedDataParallel(
            _Loss(network, next_loss), broadcast_buffers=False, find_unused_parameters=True
        )
        start = nn.utils.parameters_to_vector(network.parameters()).detach().cpu().numpy()
        self._name, self._due = (
            f"{team.job}_{team.stages}_{zlib.crc32(start.data):08x}",
            time.monotonic() + _LEAST_SECONDS,
        )
        self._seed, self._state = int(random.integers(2**62)), random.bit_generator.state
        content = team.first_workers(b"" if team.store is None else team.store.get(self._name))
        try:
            self.saved: dict[str, Tensor] = safetensors.torch.load(content) if content else {}
        except SafetensorError:
            note("a checkpoint is damaged, so that part of the fit is done again")
            self.saved = {}

    def gradients(self, step: int) -> list[Tensor]:
        """The mean over the workers. A draw depends on the worker and the step alone, so a restart repeats it."""
        self._random.bit_generator.state = np.random.PCG64([self._seed, self._team.rank, step]).state
        try:
            self._network.zero_grad()
            self._loss().backward()
        finally:
            self._random.bit_generator.state = self._state
        weights = self._network.parameters()
        return [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]

    def keep(self, tensors: dict[str, Tensor], place: tuple[int, float]) -> None:
        """Write a checkpoint if one is due, or if the loop is done. `place` is its step and its share done."""
        started = time.monotonic()
        if self._team.store is not None and (started >= self._due or place[1] >= 1):
            tensors = self.saved | tensors | {"place": torch.tensor(place, dtype=torch.float64)}
            self._team.store.put(self._name, safetensors.torch.save({k: v.cpu() for k, v in tensors.items()}))
            self._due = time.monotonic() + max(_LEAST_SECONDS, _PATIENCE * (time.monotonic() - started))
