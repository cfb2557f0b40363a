"""A torch module run by torch: on a GPU, or on a processor that OpenVINO has no wheels for."""

import threading
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

_GRAPH_BATCHES = (1, 8)  # up to these sizes, launching the kernels takes longer than running them


class OnProcessor:
    threads = 1

    def __init__(self, module: nn.Module, batch: int) -> None:
        self._module, self.batch = module, batch

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            return self._module(torch.from_numpy(pixels)).numpy()


class OnGPU:
    """While one thread's batch is computed, another's is copied from pinned memory.

    With `one_shape` every call runs the same kernels, for a model that turns rounding into different choices.
    """

    threads = 2

    def __init__(
        self, module: nn.Module, shape: tuple[int, ...], device: str, exact: bool, one_shape: bool, batch: int
    ) -> None:
        self._device, self._busy = torch.device(device), threading.Lock()
        self._module, self._copies = module.to(device), torch.cuda.Stream(device)
        self._half = not exact and torch.cuda.get_device_capability(device) >= (8, 0)
        if self._half:  # norms and the sums between blocks stay in float32
            for layer in module.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    layer.bfloat16()
        sizes = _GRAPH_BATCHES[-1:] if one_shape else [size for size in _GRAPH_BATCHES if size <= batch]
        self.batch = sizes[-1] if one_shape else batch
        with torch.inference_mode(), torch.cuda.device(self._device):
            self._replays = {size: self._captured((size, *shape)) for size in sizes}

    def _forward(self, pixels: Tensor) -> Tensor:
        # cuDNN would round a float32 convolution to 10 bits.
        arithmetic = nullcontext() if self._half else torch.backends.cudnn.flags(enabled=False)
        with arithmetic, torch.autocast("cuda", torch.bfloat16, enabled=self._half, cache_enabled=False):
            return self._module(pixels).float()

    def _captured(self, shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
        inputs, graph = torch.zeros(shape, dtype=torch.uint8, device=self._device), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._copies):  # libraries set themselves up on first use, which cannot be captured
            for _ in range(3):
                self._forward(inputs)
        torch.cuda.synchronize()
        # On a stream of its own, and without barring other threads from the GPU meanwhile.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(self._device), capture_error_mode="thread_local"):
            outputs = self._forward(inputs)

        def replay(pixels: Tensor) -> Tensor:
            inputs[: len(pixels)] = pixels
            graph.replay()
            return outputs[: len(pixels)]

        return replay

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        with torch.inference_mode(), torch.cuda.device(self._device):
            with torch.cuda.stream(self._copies):
                staged = torch.from_numpy(pixels).pin_memory().to(self._device, non_blocking=True)
            self._copies.synchronize()
            run = next((replay for size, replay in self._replays.items() if size >= len(pixels)), self._forward)
            with self._busy:
                return run(staged).cpu().numpy()
