"""The state of a live stream: named arrays in one safetensors file."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import safetensors.numpy

from patchloom.errors import InputError
from patchloom.store.atomic import publishing
from patchloom.store.tensors import read_arrays, reading

State = dict[str, np.ndarray]


def nested(name: str, state: Mapping[str, np.ndarray]) -> State:
    return {f"{name}/{key}": array for key, array in state.items()}


def part(name: str, state: Mapping[str, np.ndarray]) -> State:
    return {key.removeprefix(f"{name}/"): array for key, array in state.items() if key.startswith(f"{name}/")}


def as_array(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)


def digest(state: Mapping[str, np.ndarray]) -> np.ndarray:
    return as_array(hashlib.sha256(_serialised(state)).digest())


def write_state(path: str | os.PathLike[str], state: State) -> None:
    with publishing(Path(path)) as draft:
        draft.write_bytes(_serialised(state | {"checksum": digest(state)}))


@contextmanager
def owning(path: Path) -> Iterator[None]:
    """Keep other processes from using a state file. The lock ends with the process, however that ends."""
    from filelock import FileLock, Timeout

    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(target.with_name(f".{target.name}.lock"), blocking=False))
        except Timeout:
            raise InputError(f"{path} is in use by another stream; stop that one, or give each its own state") from None
        yield


def read_state(path: str | os.PathLike[str]) -> State:
    if not Path(path).is_file():
        raise InputError(f"there is no state file {path}")
    state = read_arrays(Path(path))
    with reading(Path(path)):
        if not np.array_equal(state.pop("checksum"), digest(state)):
            raise ValueError("its checksum is wrong")
    return state


def _serialised(state: Mapping[str, np.ndarray]) -> bytes:
    return safetensors.numpy.save({name: np.asarray(state[name], order="C") for name in sorted(state)})
