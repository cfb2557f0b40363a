"""Reading JSON and safetensors files, with damage reported by name."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from patchloom.errors import InputError, listed

Shapes = Mapping[str, tuple[int, ...]]
SHARD_INDEX = "model.safetensors.index.json"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a damaged file or a nonsensical setting in it causes into an error that names the file."""
    try:
        yield
    except InputError:
        raise
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged or incomplete ({cause}); restore it from a copy") from error


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(json.loads(path.read_bytes()))


def find_weights(folder: Path) -> Path | None:
    """A checkpoint's safetensors file, or the index of its shards."""
    return next((path for name in ("model.safetensors", SHARD_INDEX) if (path := folder / name).is_file()), None)


def shards_of(weights: Path) -> list[Path]:
    if weights.name != SHARD_INDEX:
        return [weights]
    with reading(weights):
        names = sorted(set(read_json(weights)["weight_map"].values()))
        if outside := [name for name in names if Path(name).name != name or not name.endswith(".safetensors")]:
            raise ValueError(f"{outside[0]!r} is not the name of a safetensors file inside the folder")
    return [weights.parent / name for name in names]


def read_shapes(weights: Path) -> Shapes:
    """The shapes in the files' headers. No tensor is read."""
    shapes: dict[str, tuple[int, ...]] = {}
    for path in shards_of(weights):
        with reading(path), safe_open(path, "numpy") as file:
            shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    return shapes


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with reading(path), safe_open(path, "numpy") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def check_shapes(found: Shapes, expected: Shapes, source: object) -> None:
    """No tensor may be unknown, absent or of another shape, so no weight is ever left random."""
    misshapen = [name for name in expected if name in found and found[name] != expected[name]]
    faults = {
        "unknown tensors": [name for name in found if name not in expected],
        "missing tensors": [name for name in expected if name not in found],
        "tensors of another shape": [f"{name} is {found[name]}, not {expected[name]}" for name in misshapen],
    }
    problems = [f"{kind}: {listed(names, 4)}" for kind, names in faults.items() if names]
    if problems:
        raise InputError(f"the weights of {source} do not match its settings; " + "; ".join(problems))
