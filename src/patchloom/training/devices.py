"""Where torch runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from patchloom.errors import InputError


def resolve_device(name: str) -> torch.device:
    """ "auto" is a CUDA GPU when there is one, else the CPU."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdigit()):
        raise InputError(f"device is {name!r}; choose 'auto', 'cpu', 'cuda' or 'cuda:N'")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {name!r}, but torch finds {torch.cuda.device_count()} GPUs here; use 'cpu'")
    return torch.device(name)


@contextmanager
def few_threads() -> Iterator[None]:
    """torch ignores a container's CPU quota, and small models only slow down past about eight threads."""
    before = torch.get_num_threads()
    if before <= _most_threads():
        yield
        return
    torch.set_num_threads(_most_threads())
    try:
        yield
    finally:
        torch.set_num_threads(before)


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
