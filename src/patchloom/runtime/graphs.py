"""A torch module as a cached OpenVINO graph. Once the cache is warm, torch is not imported."""

import queue
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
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
def openvino() -> Any:
    # OpenVINO reports its own import over the network, and uses a silent stub when this package will not import.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino as library

    return library


@cache
def has_bf16() -> bool:
    return is_available() and "BF16" in openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


@cache
def int8_weight_levels() -> int:
    """The largest weight that this processor multiplies exactly. Without VNNI, sums of two products overflow."""
    import torch

    from patchloom.nn.int8 import Int8Linear

    ones = torch.nn.utils.skip_init(torch.nn.Linear, 64, 64).requires_grad_(False)
    ones.weight.fill_(1), ones.bias.fill_(0)
    probe = Int8Linear(ones, torch.tensor([0.0, 0, 255]).outer(torch.ones(64)), 127)
    white = np.full((1, 16, 64), 255, np.uint8)
    compiled = openvino().Core().compile_model(converted(probe, [white]), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return 127 if np.allclose(compiled(white)[0], 255 * 64, 1e-2) else 63


class Graph:
    """Runs from any number of threads. Each call has a core to itself, which is the fastest way through many.

    `build` is given a function that compiles a converted module. With no `identity` nothing is cached.
    """

    def __init__(self, identity: object, build: Callable[[Callable[[Any], Any]], Any], exact: bool) -> None:
        library, core = openvino(), openvino().Core()
        precision = "bf16" if not exact and has_bf16() else "f32"
        settings = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "THROUGHPUT"}

        def compiled() -> Any:
            return build(lambda converted: core.compile_model(converted, "CPU", settings))

        def exported() -> bytes:
            note("compiling the model for this processor, once")
            return compiled().export_model().getvalue()

        if identity is None:
            self._compiled = compiled()
        else:
            machine = [core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
            key = identity, exact, settings, machine, library.__version__, _definition()
            self._blob = cached_file(repr(key), exported)
            if not isinstance(self._blob, bytes):  # mapped, not read: the graph keeps pointing into it
                self._blob = library.Tensor(np.memmap(self._blob, mode="c"), shared_memory=True)
            self._compiled = core.import_model(self._blob, "CPU", settings)
        # One thread more than the graph has streams: it prepares inputs while they compute.
        self.threads: int = self._compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS") + 1
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        return self.run_all(*inputs)[0]

    def run_all(self, *inputs: np.ndarray) -> list[np.ndarray]:
        try:
            request = self._idle.get_nowait()
        except queue.Empty:
            request = self._compiled.create_infer_request()
        outputs = list(request.infer(list(inputs)).to_tuple())
        self._idle.put(request)
        return outputs


class PhotoGraph(Graph):
    """Takes up to `batch` uint8 photos of a fixed shape at a time."""

    def __init__(
        self, identity: object, module: Callable[[], Any], shape: tuple[int, ...], exact: bool, batch: int
    ) -> None:
        def build(compiled: Callable[[Any], Any]) -> Any:
            noise = np.random.default_rng(0).integers(256, size=(batch, *shape), dtype=np.uint8)
            return compiled(converted(module(), [noise]))

        super().__init__(identity and (identity, shape, batch), build, exact)
        self.batch = batch

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return self.run(np.resize(pixels, (self.batch, *pixels.shape[1:])))[: len(pixels)]


def converted(module: Any, examples: Sequence[np.ndarray], free_axes: Collection[int] = ()) -> Any:
    """A module as a graph for inputs like the `examples`, but of any length on the `free_axes`."""
    import torch

    library, tensors = openvino(), tuple(map(torch.from_numpy, examples))
    shapes = [[-1 if axis in free_axes else size for axis, size in enumerate(each.shape)] for each in examples]
    inputs = [(shape, library.Type(each.dtype)) for shape, each in zip(shapes, examples, strict=True)]
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # tracing warns that shapes become fixed
        traced = torch.jit.trace(module, tensors, check_trace=False)
        return library.convert_model(traced, example_input=tensors, input=inputs)


def _definition() -> list[bytes]:
    """The code that a graph is exported from: when it changes, cached graphs are stale."""
    package = Path(__file__).parent.parent
    return [file.read_bytes() for file in (Path(__file__), *sorted((package / "nn").rglob("*.py")))]
