"""The workers that torchrun starts for one fit. All run the same program, and meet in the training loop."""

import logging
import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from patchloom.devices import resolve_device
from patchloom.errors import InputError
from patchloom.feedback import logger, note
from patchloom.store.resume import ResumeStore

_PATIENCE = 30  # a checkpoint is due when this many times the cost of the last one has passed
_LEAST_SECONDS = 1.0
_current: ContextVar["Team | None"] = ContextVar("team", default=None)


@dataclass
class Team:
    rank: int
    size: int
    store: ResumeStore | None = None  # for checkpoints; only the first worker has one
    job: str = ""  # a digest of the data and the options
    stages: int = 0  # the training loops begun so far

    def first_workers(self, content: bytes) -> bytes:
        """What the first worker passes, on every worker."""
        distributed.broadcast(length := torch.tensor(len(content)), 0)
        own = np.frombuffer(content, np.uint8) if self.rank == 0 else np.empty(int(length), np.uint8)
        distributed.broadcast(buffer := torch.tensor(own), 0)
        return buffer.numpy().tobytes()

    def largest(self, value: float) -> float:
        distributed.all_reduce(buffer := torch.tensor(value, dtype=torch.float64), distributed.ReduceOp.MAX)
        return float(buffer)

    def add_up(self, values: np.ndarray) -> None:
        """In place."""
        distributed.all_reduce(torch.from_numpy(values))

    def agree_on(self, job: str) -> None:
        self.job = job
        if self.largest(self.first_workers(job.encode()) != job.encode()):
            raise InputError("the workers read different data or options; give each the same files at the same paths")


def current_team() -> Team | None:
    return _current.get()


def own_share(count: int) -> Any:
    """Which of so many cases this worker trains on."""
    team = current_team()
    return slice(None) if team is None or count < team.size else slice(team.rank, None, team.size)


def has_own_gpu(device: str) -> bool:
    """NCCL needs a card for each worker. gloo serves the others, on a GPU too."""
    workers = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    cards = 1 if ":" in device else torch.cuda.device_count()
    return resolve_device(device).type == "cuda" and workers <= cards and distributed.is_nccl_available()


@contextmanager
def teamwork(device: str) -> Iterator[Team]:
    """Join the workers that torchrun's variables name."""
    if gpus := 0 if device == "cpu" else torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    level = logger.level
    try:
        store, rank, size = next(distributed.rendezvous("env://"))
        # torchrun's store outlives a restart, and would hand out the addresses of the workers that are gone.
        store = distributed.PrefixStore(f"patchloom/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        store.set(f"nccl/{rank}", "yes" if has_own_gpu(device) else "no")
        nccl = all(store.get(f"nccl/{other}") == b"yes" for other in range(size))
        backend = "cpu:gloo,cuda:nccl" if nccl else "gloo"
        with _output_to_errors():
            distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
        logger.setLevel(logging.ERROR if rank else level)
        _current.set(team := Team(rank, size))
        yield team
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error).lower():
            raise
        raise ConnectionError("another worker is gone; the same command goes on from the last checkpoint") from error
    finally:
        _current.set(None)
        logger.setLevel(level)
        if distributed.is_initialized():
            distributed.destroy_process_group()


@contextmanager
def _output_to_errors() -> Iterator[None]:
    """In some versions gloo reports its connections on standard output, where only results may go."""
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(output, 1)
        os.close(output)


class _Loss(nn.Module):
    """DistributedDataParallel must see the whole of a step's forward pass."""

    def __init__(self, network: nn.Module, next_loss: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.network, self.next_loss = network, next_loss

    def forward(self) -> Tensor:
        return self.next_loss(self.network)


class Stage:
    """One training loop among the workers: their shared gradients, their draws, and checkpoints to go on from.

    A fit is a fixed sequence of loops. After a restart it runs again, and each loop takes what it had saved.
    `saved` holds the loop's own tensors, and the averaged weights at each of its checks, which must be made again.
    """

    def __init__(self, team: Team, network: nn.Module, next_loss: Callable[[Any], Tensor], random: Any) -> None:
        team.stages += 1
        self._team, self._network, self._random = team, network, random
        loss = _Loss(network, next_loss)
        self._loss = DistributedDataParallel(loss, broadcast_buffers=False, find_unused_parameters=True)
        start = nn.utils.parameters_to_vector(network.parameters()).detach().cpu().numpy()
        self._name = f"{team.job}_{team.stages}_{zlib.crc32(start.data):08x}"
        self._due = time.monotonic() + _LEAST_SECONDS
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
