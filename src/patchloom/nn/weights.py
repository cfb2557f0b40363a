"""Putting stored tensors into modules."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from patchloom.errors import InputError
from patchloom.store.checkpoints import Checkpoint
from patchloom.store.tensors import check_shapes
from patchloom.store.weights import checkpoint_arrays

Network = TypeVar("Network", bound=nn.Module)


def build_with(build: Callable[[], Network], tensors: Mapping[str, Tensor], source: object) -> Network:
    """Build a network around stored tensors. Shapes are checked before the network allocates anything."""
    try:
        with torch.device("meta"):
            network = build()
    except RuntimeError as error:
        raise InputError(f"the settings of {source} describe no network: {error}") from error
    expected = network.state_dict()
    check_shapes(_shapes(tensors), _shapes(expected), source)
    network.load_state_dict({name: tensors[name].to(like.dtype) for name, like in expected.items()}, assign=True)
    return network.eval()


def checkpoint_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Those of the backbone and its linear head."""
    arrays = checkpoint_arrays(checkpoint)
    return {name: torch.from_numpy(array) for name, array in arrays.items() if not name.startswith("memory.")}


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
