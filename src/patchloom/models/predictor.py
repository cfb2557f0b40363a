"""A fitted sensor model, as it runs and is saved: typed state in JSON, and a network in safetensors."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import msgspec
import numpy as np
import pandas as pd
import torch
from torch import nn

from patchloom.data.grid import Signal
from patchloom.data.recording import Recording
from patchloom.members.blend import Contribution
from patchloom.models.layout import Layout
from patchloom.nn.weights import build_with
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.labelled.datasets import as_dataset, read_cases
from patchloom.reading.options import ReadOptions
from patchloom.reading.recordings import as_recording
from patchloom.reading.table import is_table
from patchloom.runtime.scanning import ScanPlan
from patchloom.scoring.occlusion import SensorExplanation
from patchloom.store.folder import to_plain
from patchloom.store.paths import are_paths
from patchloom.store.state import as_array, digest, nested, part
from patchloom.streaming.opening import rows_in_pieces

_STATE, _MOST_IN_JSON = "state", 1024
_MOST_REMEMBERED = 20_000  # training recordings


class FittedState(msgspec.Struct, frozen=True):
    """All that a fit learned, except for the network's weights."""

    members: dict[str, Contribution]
    seen: dict[str, int]  # the length of each training recording, by its fingerprint
    labelling: dict[str, Any]  # the options by which labels and groups were found in the training files
    layout: Layout


State = TypeVar("State", bound=FittedState)
Network = TypeVar("Network", bound=nn.Module)


@dataclass(frozen=True)
class Predictor(Generic[State, Network]):
    """Each job has a subclass, which computes its answers."""

    state: State
    network: Network
    saved_identity: str | None = None

    @classmethod
    def build(cls, state: State) -> Network:
        """The network for this state, with no weights yet. Raises ValueError if the state contradicts itself."""
        raise NotImplementedError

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
        state = msgspec.convert(config["state"], state_type, dec_hook=partial(_as_array, part(_STATE, arrays)))
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items() if not name.startswith(f"{_STATE}/")}
        schema = state.layout.schema
        per_channel: tuple[list[Any], ...] = schema.mean, schema.std, schema.longest_missing, schema.longest_flat
        if set(map(len, per_channel)) != {len(schema.channels)}:
            raise ValueError("its statistics do not match its channels")
        return cls(state, build_with(lambda: cls.build(state), tensors, source), str(config["identity"]))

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
        weights = {name: tensor.cpu().numpy() for name, tensor in self.network.state_dict().items()}
        return weights | nested(_STATE, self._split_state()[1])

    def identity(self) -> str:
        """It is saved with the model, so that stream states and search indexes still match after a migration."""
        if self.saved_identity is not None:
            return self.saved_identity
        return digest(self.arrays() | {"state": as_array(json.dumps(self.plain_state()).encode())}).tobytes().hex()

    @property
    def device(self) -> torch.device:
        return next(chain(self.network.parameters(), self.network.buffers()), torch.empty(0)).device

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
