"""A torch module as a cached OpenVINO graph. Once the cache is warm, torch is not imported."""

import queue
import sys
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from patchloom.feedback import note
from patchloom.store.cache import cached_file


def is_available() -> bool:
    return find_spec("openvino") is not None


@cache
def _openvino() -> Any:
    # OpenVINO reports its own import over the network, and uses a silent stub when this package will not import.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


class Graph:
    """Runs one uint8 input of a fixed shape at a time, from any number of threads.

    Each input has a core to itself, which is the fastest way through many, and makes its answer independent of them.
    """

    def __init__(self, identity: str, module: Callable[[], Any], shape: tuple[int, ...], exact: bool) -> None:
        openvino = _openvino()
        core = openvino.Core()
        sixteen_bits = not exact and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        settings = {"INFERENCE_PRECISION_HINT": "bf16" if sixteen_bits else "f32", "PERFORMANCE_HINT": "THROUGHPUT"}

        def build() -> bytes:
            note("compiling the model for this processor, once")
            return core.compile_model(_convert(module(), shape), "CPU", settings).export_model().getvalue()

        machine = core.get_property("CPU", "FULL_DEVICE_NAME"), core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        blob = cached_file(repr((identity, shape, settings, machine, openvino.__version__, _definition())), build)
        # Mapped, not read: the graph keeps pointing into it.
        self._blob = blob if isinstance(blob, bytes) else openvino.Tensor(np.memmap(blob, mode="c"), shared_memory=True)
        self._compiled = core.import_model(self._blob, "CPU", settings)
        self.streams: int = self._compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        try:
            request = self._idle.get_nowait()
        except queue.Empty:
            request = self._compiled.create_infer_request()
        output = request.infer([pixels])[0]
        self._idle.put(request)
        return output


def _convert(module: Any, shape: tuple[int, ...]) -> Any:
    import torch

    openvino = _openvino()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # tracing warns that shapes become fixed
        example = torch.zeros(shape, dtype=torch.uint8)
        traced = torch.jit.trace(module, example, check_trace=False)
        return openvino.convert_model(traced, example_input=example, input=[(list(shape), openvino.Type.u8)])


def _definition() -> list[bytes]:
    """The code that a graph is exported from: when it changes, cached graphs are stale."""
    package = Path(__file__).parent.parent
    return [file.read_bytes() for file in (Path(__file__), *sorted((package / "nn").rglob("*.py")))]
