"""A causal network from one call to the next: in its compiled graph, or in torch."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from patchloom.runtime.memory import Memory
from patchloom.runtime.sessions import Session

if TYPE_CHECKING:
    from torch import Tensor, nn

    from patchloom.nn.cache import Cache
    from patchloom.runtime.tracing import Trace

# From float64 (streams, channels, steps · stride) samples to (streams, ..., steps, features).
StepFunction = Callable[["Tensor", "Cache"], "Tensor"]
Step = Callable[[np.ndarray, Memory], np.ndarray]
_AT_ONCE = 64  # steps: new tokens attend to each other at a cost that grows with their square
_CACHED_LOGITS = 2**17  # and those of a long history should stay in the processor's cache


def torch_step(function: StepFunction, device: str, threads: int | None) -> Step:
    import torch

    from patchloom.devices import few_threads

    def step(samples: np.ndarray, memory: Memory) -> np.ndarray:
        with torch.inference_mode(), few_threads(threads):
            x = torch.from_numpy(np.require(samples, np.float64, ["C", "W"])).to(device)
            return function(x, memory.cache(device)).cpu().numpy()

    return step


def graph_step(general: Session, complete: Session | None) -> Step:
    """`complete` is the same graph for samples of which none is missing, with half the operations."""
    stride = general.shapes["samples"][-1]
    most = stride * int(np.clip(_CACHED_LOGITS // general.shapes["places"][-1], 16, _AT_ONCE))
    overlaps = [name for name in general.shapes if name.endswith("overlap")]

    def step(samples: np.ndarray, memory: Memory) -> np.ndarray:
        if samples.shape[-1] > most:
            cuts = range(most, samples.shape[-1], most)
            return np.concatenate([step(part, memory) for part in np.split(samples, cuts, -1)], -2)
        x = np.ascontiguousarray(samples, np.float64).reshape(*samples.shape[:2], -1, stride)
        rings = [part.rings(general, 1) for part in memory.parts] or [memory.rings(general, len(x))]
        inputs = rings[0].arrays
        if len(rings) > 1:
            inputs = {name: np.concatenate([each.arrays[name] for each in rings]) for name in inputs}
        total = sum((inputs[name].sum() for name in overlaps), x.sum())
        answers, *outputs = (complete if complete and total - total == 0 else general)({"samples": x, **inputs})
        for index, each in enumerate(rings):
            each.advance([part[index : index + 1].copy() for part in outputs] if rings[1:] else outputs, x.shape[2])
        return answers

    return step


def step_trace(
    network: "nn.Module", function: StepFunction, usual: np.ndarray, stride: int, band: int, complete: bool = False
) -> "Trace":
    """`usual` is the mean and the standard deviation of each channel."""
    import torch

    from patchloom.nn.norms import nothing_missing
    from patchloom.nn.step_cache import StepCache
    from patchloom.runtime.tracing import Trace

    def run(samples: "Tensor", given: dict[str, "Tensor"]) -> tuple["Tensor", StepCache]:
        with nothing_missing(complete):
            return function(samples.flatten(2), cache := StepCache(given)), cache

    def example(streams: int, steps: int) -> dict[str, np.ndarray]:
        """Part of the way through a stream."""
        random = np.random.default_rng(steps)
        mean, std = usual[:, :, None, None]
        samples = mean + std * random.standard_normal((streams, usual.shape[1], steps, stride))
        if not complete:
            samples[0, 0, -1, stride // 2 :] = np.nan
        with torch.no_grad():
            blank = run(torch.tensor(np.nan_to_num(samples)), {"steps": torch.full((streams,), 1000)})[1]
        state = {name: (blank.next.get(name, tensor)).numpy().copy() for name, tensor in blank.given.items()}
        for name, array in state.items():
            if name.startswith(("keys.", "values.")) or name.endswith("overlap"):
                array[...] = random.standard_normal(array.shape)
        state["places"][...] = 999 - np.arange(state["places"].shape[-1])
        return {"samples": samples, **state}

    examples: Sequence[dict[str, Any]] = [example(2, 3), example(1, 1), example(3, 5)]
    names = list(examples[0])[1:]

    def traced(samples: "Tensor", *state: "Tensor") -> tuple["Tensor", ...]:
        answers, cache = run(samples, dict(zip(names, state, strict=True)))
        return answers, *cache.next.values(), *cache.new.values()

    with torch.no_grad():
        cache = run(torch.tensor(examples[0]["samples"]), {"steps": torch.zeros(2, dtype=torch.int64)})[1]
    outputs = ["answers", *(f"next.{name}" for name in cache.next), *(f"new.{name}" for name in cache.new)]
    return Trace(network, traced, examples, outputs, {"band": band, "fills": cache.fills}, {2: "tokens"})
