"""The workers that torchrun starts for one fit. All run the same program, and meet in the training loop."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import distributed

from patchloom.devices import resolve_device
from patchloom.errors import InputError
from patchloom.feedback import logger
from patchloom.store.resume import ResumeStore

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
        with _output_to_errors():
            distributed.init_process_group(
                "cpu:gloo,cuda:nccl" if nccl else "gloo", store=store, rank=rank, world_size=size
            )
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
