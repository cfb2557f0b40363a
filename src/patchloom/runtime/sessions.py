"""An ONNX graph in ONNX Runtime. It needs no torch."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from patchloom.errors import InputError

_REPEATS = 16  # of one shape, after which it gets a session of its own
_MOST_SHAPES = 8


@cache
def onnxruntime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as it is imported
    import onnxruntime as library

    library.disable_telemetry_events()
    return library


def open_session(content: bytes, sizes: Mapping[str, int] | None = None, optimized: bool = True) -> Any:
    """Each call has one core, since threads within so small an operation cost more than they gain."""
    library = onnxruntime()
    options = library.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimized:
        options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
    for name, size in (sizes or {}).items():
        options.add_free_dimension_override_by_name(name, size)
    return library.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def metadata_of(path: Path) -> dict[str, str]:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    try:
        return open_session(path.read_bytes(), optimized=False).get_modelmeta().custom_metadata_map
    except Exception as error:  # the runtime has no common class for its errors
        raise InputError(f"{path} is damaged or no ONNX file ({error}); export it again") from error


class Session:
    """Runs from any number of threads. For sizes that keep coming, the arithmetic on shapes is folded away."""

    def __init__(self, content: bytes) -> None:
        self.content, self._general = content, open_session(content)
        self.shapes = {each.name: each.shape for each in self._general.get_inputs()}
        self.doubles = {each.name for each in self._general.get_inputs() if each.type == "tensor(double)"}
        self.outputs = [each.name for each in self._general.get_outputs()]
        self.about = json.loads(self._general.get_modelmeta().custom_metadata_map.get("patchloom", "{}"))
        self._first = next(iter(self.shapes))  # it has every free axis
        self._fixed: dict[tuple[int, ...], Any] = {}
        self._seen: Counter[tuple[int, ...]] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.content,)

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        shape = inputs[self._first].shape
        return (self._fixed.get(shape) or self._session_for(shape)).run(self.outputs, inputs)

    def _session_for(self, shape: tuple[int, ...]) -> Any:
        if len(self._fixed) >= _MOST_SHAPES or len(self._seen) > 1000:
            return self._general
        self._seen[shape] += 1
        if self._seen[shape] == _REPEATS:
            axes = zip(self.shapes[self._first], shape, strict=True)
            self._fixed[shape] = open_session(
                self.content, {name: size for name, size in axes if isinstance(name, str)}
            )
        return self._general
