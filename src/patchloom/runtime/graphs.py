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


@cache
def has_bf16() -> bool:
    return is_available() and "BF16" in _openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


@cache
def int8_weight_levels() -> int:
    """The largest weight that this processor multiplies exactly. Without VNNI, sums of two products overflow."""
    import torch

    from patchloom.nn.int8 import Int8Linear

    ones, shape = torch.nn.utils.skip_init(torch.nn.Linear, 64, 64).requires_grad_(False), (1, 16, 64)
    ones.weight.fill_(1), ones.bias.fill_(0)
    probe = Int8Linear(ones, torch.tensor([0.0, 0, 255]).outer(torch.ones(64)), 127)
    compiled = _openvino().Core().compile_model(_convert(probe, shape), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return 127 if np.allclose(compiled(np.full(shape, 255, np.uint8))[0], 255 * 64, 1e-2) else 63


class Graph:
    """Runs up to `batch` uint8 inputs of a fixed shape at a time, from any number of threads.

    Each call has a core to itself, which is the fastest way through many. With no `identity` nothing is cached.
    """

    def __init__(
        self, identity: str | None, module: Callable[[], Any], shape: tuple[int, ...], exact: bool, batch: int = 1
    ) -> None:
        openvino = _openvino()
        core = openvino.Core()
        precision = "bf16" if not exact and has_bf16() else "f32"
        settings = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "THROUGHPUT"}

        def compiled(network: Any, batch: int) -> Any:
            return core.compile_model(_convert(network, (batch, *shape)), "CPU", settings)

        def build() -> bytes:
            note("compiling the model for this processor, once")
            network = module()
            graph = compiled(network, 1)
            if batch > 1:  # the batched graph is kept only if its output is bit-identical to the single one's
                together = compiled(network, batch)
                noise = np.random.default_rng(0).integers(256, size=(batch, *shape), dtype=np.uint8)
                alone = np.concatenate([graph(image[None])[0] for image in noise])
                graph = together if np.array_equal(together(noise)[0], alone) else graph
            return graph.export_model().getvalue()

        if identity is None:
            self._compiled = compiled(module(), batch)
        else:
            machine = [core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
            key = identity, shape, batch, settings, machine, openvino.__version__, _definition()
            self._blob = cached_file(repr(key), build)
            if not isinstance(self._blob, bytes):  # mapped, not read: the graph keeps pointing into it
                self._blob = openvino.Tensor(np.memmap(self._blob, mode="c"), shared_memory=True)
            self._compiled = core.import_model(self._blob, "CPU", settings)
        self.batch: int = self._compiled.input().shape[0]
        # One thread more than the graph has streams: it decodes while they compute.
        self.threads: int = self._compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS") + 1
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        try:
            request = self._idle.get_nowait()
        except queue.Empty:
            request = self._compiled.create_infer_request()
        output = request.infer([np.resize(pixels, (self.batch, *pixels.shape[1:]))])[0]
        self._idle.put(request)
        return output[: len(pixels)]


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
