"""A sensor model's network, and the graphs that are traced from it. With the graphs cached, torch is not imported."""

import hashlib
import os
import sys
from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np

from patchloom.errors import InputError, check_choice
from patchloom.feedback import note
from patchloom.runtime.placement import quick_device
from patchloom.runtime.sessions import Session
from patchloom.store.cache import cached_bytes

if TYPE_CHECKING:
    from torch import nn

    from patchloom.runtime.tracing import Trace

Network = TypeVar("Network", bound="nn.Module")
_TRACED_FROM = "nn", "features", "members", "windows", "forecasting", "detection", "runtime"


def compiles() -> bool:
    runtime = os.environ.get("PATCHLOOM_RUNTIME") or "auto"
    check_choice("PATCHLOOM_RUNTIME", runtime, ("auto", "torch"))
    return runtime == "auto"


class Weights(Generic[Network]):
    """Where torch is loaded anyway, as after a fit, it answers batches, and only streams are compiled."""

    def __init__(self, network: Network | None) -> None:
        self._network, self.eager = network, network is not None
        self._build: Callable[[], Network] | None = None
        self._arrays: dict[str, np.ndarray] = {}
        self._key: str | None = None
        self._graphs: dict[str, Session | None] = {}

    @classmethod
    def saved(cls, build: Callable[[], Network], arrays: dict[str, np.ndarray], key: str, device: str) -> Self:
        """`key` stands for all that is saved. `build` refuses a damaged model, so it runs the first time at least."""
        weights = cls(None)
        weights._build, weights._arrays, weights._key = build, arrays, key
        if (device := quick_device(device)) != "cpu" or not compiles():
            weights._network, weights.eager = build().to(device), True
        elif sys.modules.get("torch"):
            weights._network, weights.eager = build(), True
        else:
            cached_bytes(f"whole {key} {_definition()}", lambda: bytes(weights.network is None))
        return weights

    @classmethod
    def exported(cls, graphs: Mapping[str, bytes]) -> Self:
        weights = cls(None)
        weights._graphs = {name: Session(content) for name, content in graphs.items()}
        return weights

    @property
    def is_exported(self) -> bool:
        return self._network is None and self._build is None

    @property
    def network(self) -> Network:
        if self._network is None:
            if self._build is None:
                raise InputError("an exported file predicts, annotates and streams; for this, use its model folder")
            self._network = self._build()
        return self._network

    def arrays(self) -> dict[str, np.ndarray]:
        if self._network is None and self._build is not None:
            return self._arrays
        return {name: tensor.cpu().numpy() for name, tensor in self.network.state_dict().items()}

    @property
    def device(self) -> str:
        tensors = () if self._network is None else chain(self._network.parameters(), self._network.buffers())
        return next((str(tensor.device) for tensor in tensors), "cpu")

    def run_as(self, eager: bool) -> Self:
        """The same network and graphs, to answer in torch, or else compiled where that is possible."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), eager=eager and not self.is_exported)
        return other

    def on_cpu(self) -> "Weights[Network]":
        return self if self.device == "cpu" else Weights(deepcopy(self.network).cpu())

    def graph(self, name: str, trace: "Callable[[], Trace]", identity: Callable[[], str]) -> Session | None:
        """None where torch is to answer."""
        if self.eager or (not self.is_exported and (self.device != "cpu" or not compiles())):
            return None
        if name not in self._graphs:
            _ = self.is_exported and self.network  # refuses
            content = cached_bytes(f"graph {name} {self._key or identity()} {_definition()}", lambda: _compiled(trace))
            self._graphs[name] = Session(content) if content else None
        return self._graphs[name]

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds its weights on the CPU, so that it opens on any machine."""
        state = copy(vars(self.on_cpu()))
        return state if self.is_exported else state | {"_graphs": {}}


def _compiled(trace: "Callable[[], Trace]") -> bytes:
    """It takes under a second. Empty if this model cannot be traced, which is cached too, so it is tried only once."""
    from patchloom.runtime.tracing import to_onnx

    try:
        return to_onnx(trace())[0].SerializeToString()
    except Exception as error:  # the exporter and the runtime each fail in many ways
        note(f"this model runs in torch, since it did not compile ({str(error).strip().splitlines()[0][:200]})")
        return b""


@cache
def _definition() -> str:
    """The code that graphs are traced from: when it changes, they are stale."""
    package = Path(__file__).parent.parent
    files = sorted(file for name in _TRACED_FROM for file in (package / name).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
