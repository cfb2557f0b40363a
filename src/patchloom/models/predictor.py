"""A fitted sensor model, as it runs and is saved: typed state in JSON, and a network in safetensors."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import msgspec
import numpy as np
import pandas as pd

from patchloom.data.grid import Signal
from patchloom.data.recording import Recording
from patchloom.members.names import Contribution
from patchloom.models.layout import Layout
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.datasets import as_dataset, read_cases
from patchloom.reading.options import ReadOptions
from patchloom.reading.recordings import as_recording
from patchloom.reading.table import is_table
from patchloom.runtime.scanning import ScanPlan
from patchloom.runtime.sessions import Session
from patchloom.runtime.weights import Weights
from patchloom.scoring.occlusion import SensorExplanation
from patchloom.store.folder import to_plain
from patchloom.store.paths import are_paths
from patchloom.store.state import as_array, digest, nested, part
from patchloom.streaming.opening import rows_in_pieces

if TYPE_CHECKING:
    from torch import nn

    from patchloom.runtime.tracing import Trace

_STATE, _MOST_IN_JSON = "state", 1024
GRAPHS = "graphs"
_MOST_REMEMBERED = 20_000  # training recordings


class FittedState(msgspec.Struct, frozen=True):
    """All that a fit learned, except for the network's weights."""

    members: dict[str, Contribution]
    seen: dict[str, int]  # the length of each training recording, by its fingerprint
    labelling: dict[str, Any]  # the options by which labels and groups were found in the training files
    layout: Layout


State = TypeVar("State", bound=FittedState)
Network = TypeVar("Network", bound="nn.Module")


@dataclass(frozen=True)
class Predictor(Generic[State, Network]):
    """Each job has a subclass, which computes its answers."""

    state: State
    weights: Weights[Network]
    saved_identity: str | None = None

    @classmethod
    def build(cls, state: State) -> Network:
        """The network for this state, with no weights yet. Raises ValueError if the state contradicts itself."""
        raise NotImplementedError

    def traces(self) -> "dict[str, Callable[[], Trace]]":
        """By name, the functions of the network that it answers with. Each becomes a graph."""
        raise NotImplementedError

    def graph(self, name: str) -> Session | None:
        """None where torch is to answer."""
        return self.weights.graph(name, lambda: self.traces()[name](), self.identity)

    def with_state(self, state: State) -> Self:
        """The same weights with another state, and so of another identity."""
        other = replace(self, state=state, saved_identity=None)
        if not self.weights.is_exported:
            return other
        text = json.dumps([self.saved_identity, other.plain_state()]).encode()
        return replace(other, saved_identity=hashlib.sha256(text).hexdigest())

    def on_cpu(self) -> Self:
        return replace(self, weights=self.weights.on_cpu())

    def run_as(self, eager: bool) -> Self:
        """To answer in torch, or else compiled where that is possible."""
        return replace(self, weights=self.weights.run_as(eager))

    @property
    def network(self) -> Network:
        return self.weights.network

    def scan_plan(self) -> ScanPlan:
        """How the model answers along a signal, in batch or live."""
        raise NotImplementedError

    def explain(self, data: Dataset, label: Any) -> SensorExplanation:
        """`data` holds one recording."""
        raise NotImplementedError

    @classmethod
    def restore(
        cls, state_type: type[State], config: dict[str, Any], arrays: dict[str, np.ndarray], source: Path
    ) -> Self:
        """`arrays` hold the network's weights, or else the graphs of an exported file."""
        state = msgspec.convert(config["state"], state_type, dec_hook=partial(_as_array, part(_STATE, arrays)))
        schema = state.layout.schema
        per_channel: tuple[list[Any], ...] = schema.mean, schema.std, schema.longest_missing, schema.longest_flat
        if set(map(len, per_channel)) != {len(schema.channels)}:
            raise ValueError("its statistics do not match its channels")
        if graphs := {name: content.tobytes() for name, content in part(GRAPHS, arrays).items()}:
            return cls(state, Weights.exported(graphs), str(config["identity"]))
        own = {name: array for name, array in arrays.items() if not name.startswith(f"{_STATE}/")}
        key = hashlib.sha256(json.dumps([config["weights"], config["state"]]).encode()).hexdigest()
        weights = Weights.saved(partial(cls._built, state, own, source), own, key, config["params"]["device"])
        return cls(state, weights, str(config["identity"]))

    @classmethod
    def _built(cls, state: State, arrays: dict[str, np.ndarray], source: Path) -> Network:
        import torch

        from patchloom.nn.weights import build_with

        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return build_with(lambda: cls.build(state), tensors, source)

    def contributions(self) -> dict[str, Contribution]:
        """The rows of `members_`."""
        return self.state.members

    def plain_state(self) -> Any:
        return self._split_state()[0]

    def _split_state(self) -> tuple[Any, dict[str, np.ndarray]]:
        """For JSON, with a name in place of each large array; and those arrays, which go with the weights."""
        large: dict[str, np.ndarray] = {}

        def plain(value: Any) -> Any:
            if not isinstance(value, np.ndarray) or (value.size <= _MOST_IN_JSON and np.isfinite(value).all()):
                return to_plain(value)
            large[name := str(len(large))] = value
            return name

        return msgspec.to_builtins(self.state, enc_hook=plain), large

    def arrays(self) -> dict[str, np.ndarray]:
        return self.weights.arrays() | self.state_arrays()

    def state_arrays(self) -> dict[str, np.ndarray]:
        return nested(_STATE, self._split_state()[1])

    def identity(self) -> str:
        """It is saved with the model, so that stream states and search indexes still match after a migration."""
        return self.saved_identity or self._digest()

    def _digest(self) -> str:
        return digest(self.arrays() | {"state": as_array(json.dumps(self.plain_state()).encode())}).tobytes().hex()

    @property
    def device(self) -> str:
        return self.weights.device

    def reading(self) -> dict[str, Any]:
        """The options for reading later files as the training files were read."""
        schema, columns = self.state.layout.schema, self.state.labelling
        roles = dict.fromkeys(self.state.layout.columns, "channel")
        roles |= {columns[name]: role for name, role in (("label", "label"), ("group", "key")) if name in columns}
        return schema.read_options | {"assumed_rate": schema.rate, "trained_roles": roles}

    def read_options(self, **options: Any) -> ReadOptions:
        return ReadOptions(**self.reading() | options)

    def recording(self, data: Any, **options: Any) -> Recording:
        return as_recording(data, self.read_options(**options))

    def cases(self, X: Any, **options: Any) -> Dataset:
        """Recordings or files to answer for, as a dataset."""
        if are_paths(X) or is_table(X):
            return read_cases(X, self.state.labelling.get("group"), **self.reading() | options)
        return as_dataset(X, **self.reading() | options)

    def rows_in_pieces(self, path: Path, plan: ScanPlan | None = None, **options: Any) -> Iterator[pd.DataFrame]:
        return rows_in_pieces(plan or self.scan_plan(), self.state.layout.schema, path, self.read_options(**options))

    def count_seen(self, signals: Sequence[Signal]) -> int:
        """How many of these signals begin as a training recording did."""
        return sum(self.state.layout.fingerprint(signal) in self.state.seen for signal in signals)


def remember(layout: Layout, signals: Sequence[Signal], earlier: Predictor[Any, Any] | None) -> dict[str, int]:
    """The value of `seen` after training on these signals, going on from an `earlier` model."""
    seen = {} if earlier is None else dict(earlier.state.seen)
    for signal in signals[:_MOST_REMEMBERED]:
        key = layout.fingerprint(signal)
        seen[key] = max(len(signal), seen.get(key, 0))
    return seen


def _as_array(large: dict[str, np.ndarray], kind: type, values: Any) -> np.ndarray:
    """The only type in a state that msgspec does not know is an array of numbers."""
    if (array := large[values] if isinstance(values, str) else np.array(values)).dtype.kind not in "if":
        raise ValueError("expected numbers")
    return array
