"""Where torch runs."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import psutil
import torch

from patchloom.errors import InputError
from patchloom.feedback import note


def resolve_device(name: str) -> torch.device:
    """ "auto" is a CUDA GPU when there is one that this torch can use, else the CPU."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() and _gpu_works() else "cpu")
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdigit()):
        raise InputError(f"device is {name!r}; choose 'auto', 'cpu', 'cuda' or 'cuda:N'")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {name!r}, but torch finds {torch.cuda.device_count()} GPUs here; use 'cpu'")
    if kind == "cuda" and (cause := _failure(name)):
        raise InputError(f"device is {name!r}, but this torch cannot run on it ({cause}); use 'cpu'")
    return torch.device(name)


@cache
def _gpu_works() -> bool:
    if cause := _failure("cuda"):
        note(f"this torch cannot run on the GPU ({cause}), so the CPU is used")
    return not cause


@cache
def _failure(device: str) -> str | None:
    """Why torch cannot run on a device, if it cannot. It lists even cards that its kernels do not support."""
    try:
        ones = torch.ones(2, 2, device=device)
        (ones @ ones).sum().item()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().partition("\n")[0]
    return None


@contextmanager
def few_threads(most: int | None = None) -> Iterator[int]:
    """Yields how many there were to use. torch ignores a container's quota, and small models slow down past eight."""
    before = torch.get_num_threads()
    usable = min(before, _most_threads())
    if (wanted := min(usable, most or usable)) == before:
        yield usable
        return
    torch.set_num_threads(wanted)
    try:
        yield usable
    finally:
        torch.set_num_threads(before)


def idle_cores() -> int | None:
    """How many cores no other process is using; None if that is all of them.

    torch's threads wait for each other at every operation, so one that shares its core slows a fit severalfold.
    """
    if torch.get_num_threads() == 1:
        return None
    # If the cores were idle since the last call, that is enough. Otherwise measure again over a short pause.
    for pause in 0, 0.06:
        time.sleep(pause)
        before, now = _readings[0], _reading()
        _readings[0] = now
        seconds, idle = np.subtract(now, before)
        cores = int(idle / max(seconds, 0.05) + 0.4)
        if seconds > 0.05 and cores >= _most_threads():
            return None
    return max(1, cores)


def _reading() -> tuple[float, float]:
    """The clock, and the seconds that this process's cores have spent idle or on it."""
    times = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
    idle = sum(cpu.idle + getattr(cpu, "iowait", 0) for core, cpu in enumerate(times) if core in allowed)
    return time.monotonic(), idle + time.process_time()


_readings = [_reading()]


@cache
def _most_threads() -> int:
    from joblib import cpu_count

    return min(cpu_count(), 8)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's generator, which initialises weights, and give the caller's state back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
