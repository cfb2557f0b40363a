"""Pretrained forecasters. Chronos-2 runs as a compiled graph, and other checkpoints through their own library."""

import hashlib
import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from inspect import signature
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np

from patchloom.errors import InputError, check_limit
from patchloom.runtime import graphs
from patchloom.runtime.overlap import overlapped
from patchloom.runtime.placement import quick_device
from patchloom.store.chronos import Chronos2Config, is_chronos
from patchloom.store.hub import locate
from patchloom.store.resume import stamp
from patchloom.store.tensors import find_weights, read_json, reading, shards_of

Weights = Path | Mapping[str, np.ndarray]  # a checkpoint's file, or the arrays of a saved model
_BATCH_TOKENS, _GPU_BATCH_TOKENS = 768, 2**15  # the first stays in a core's cache
_MOST_TARGETS, _MOST_COVARIATES = 32, 256  # in one group


def open_backbone(name: str | os.PathLike[str], precision: str = "auto", device: str = "auto") -> "Backbone":
    if not is_chronos(folder := locate(name)):
        raise InputError(f"{name} is no Chronos checkpoint; a forecaster's backbone is one such as amazon/chronos-2")
    if (weights := find_weights(folder)) is None:
        raise InputError(f"{name} has no model.safetensors; pickled weights can run code, and are never opened")
    config = read_json(folder / "config.json")
    stamps = [stamp(file.resolve()) for file in shards_of(weights)]
    identity = hashlib.sha256(json.dumps([config, stamps]).encode()).hexdigest()
    with reading(folder / "config.json"):
        return backbone_of(str(name), config, identity, weights, precision, device)


def backbone_of(
    name: str, config: dict[str, Any], identity: str, weights: Weights, precision: str, device: str
) -> "Backbone":
    kind = Chronos2Backbone if config.get("chronos_pipeline_class") == "Chronos2Pipeline" else LibraryBackbone
    return kind(name, config, identity, weights, precision, device)


class Backbone:
    """Nothing large is loaded until the first forecast. `identity` changes when the checkpoint does."""

    def __init__(
        self, name: str, config: dict[str, Any], identity: str, weights: Weights, precision: str, device: str
    ) -> None:
        self.name, self.config, self.identity, self.weights = name, config, identity, weights
        self.exact, self.device = precision == "float32", quick_device(device)
        settings = config["chronos_config"]
        self.context, self.patch = int(settings["context_length"]), int(settings.get("input_patch_size", 1))
        self.levels = np.array(settings.get("quantiles", np.arange(1, 10) / 10), float)
        self.takes_covariates = "max_output_patches" in settings
        self._loaded: dict[object, Any] = {}
        self._loading = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        precision = "float32" if self.exact else "auto"
        device = "cpu" if self.device == "cpu" else "auto"  # so that a pickle opens on any machine
        return type(self), (self.name, self.config, self.identity, self.weights, precision, device)

    def arrays(self) -> Mapping[str, np.ndarray]:
        if not isinstance(self.weights, Path):
            return self.weights
        from safetensors.torch import load_file  # NumPy has no bfloat16

        with reading(self.weights):
            files = (load_file(path).items() for path in shards_of(self.weights))
            return {name: tensor.float().numpy() for file in files for name, tensor in file}

    def tokens(self, channels: int, context: int, horizon: int) -> int:
        """What one forecast costs."""
        return channels * (-(-min(context, self.context) // self.patch) + 1 - (-horizon // self.patch))

    def quantiles(self, contexts: np.ndarray, future: np.ndarray, targets: int) -> np.ndarray:
        """(B, targets, horizon, its own levels), from (B, channels, context) and (B, known, horizon) samples.

        The channels are the targets, then the past covariates, then those that are known ahead.
        """
        contexts = contexts[..., -self.context :]
        check_limit(f"covariates for {self.name}", contexts.shape[1] - targets, _MOST_COVARIATES, "choose fewer")
        parts = []
        for group in np.array_split(np.arange(targets), -(-targets // _MOST_TARGETS)):
            rows = contexts if len(group) == targets else contexts[:, np.r_[group, targets : contexts.shape[1]]]
            parts.append(self._of_group(rows, future, len(group)))
        empty = np.isnan(contexts[:, :targets]).all(-1)
        return np.where(empty[..., None, None], np.nan, np.sort(np.concatenate(parts, 1)))

    def _of_group(self, contexts: np.ndarray, future: np.ndarray, targets: int) -> np.ndarray:
        raise NotImplementedError

    def at_levels(self, quantiles: np.ndarray, levels: Any) -> np.ndarray:
        """Linear between its own levels. Beyond them the distance from the median grows as a Gaussian's does."""
        inside, score = np.clip(levels, self.levels[0], self.levels[-1]), np.vectorize(NormalDist().inv_cdf)
        weights = np.array([np.interp(np.append(inside, 0.5), self.levels, row) for row in np.eye(len(self.levels))])
        wanted, median = np.split(quantiles @ weights, [-1], -1)
        stretch = np.divide(score(levels), score(inside), out=np.ones(len(inside)), where=inside != levels)
        return wanted + (wanted - median) * (stretch - 1)

    def _once(self, key: object, load: Callable[[], Any]) -> Any:
        with self._loading:
            if key not in self._loaded:
                self._loaded[key] = load()
            return self._loaded[key]


class Chronos2Backbone(Backbone):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.settings = Chronos2Config.published(self.config, self.name)
        self.takes_covariates = True

    def module(self) -> Any:
        import torch

        from patchloom.nn.networks.chronos import Chronos2

        tensors = {name: torch.from_numpy(array) for name, array in self.arrays().items()}
        with reading(self.weights if isinstance(self.weights, Path) else Path(self.name)):
            return Chronos2.published(self.settings, tensors, self.name)

    def _runner(self, lone: bool) -> tuple[Callable[[np.ndarray, np.ndarray], np.ndarray], int]:
        """The function from patches to quantiles, and how many threads should call it."""

        def network(int8: bool) -> Any:
            from patchloom.nn.networks.chronos import PatchForecaster

            return PatchForecaster(self.module(), lone, int8)

        def build(compiled: Callable[[Any], Any]) -> Any:
            examples = [np.ones((2, 1 if lone else 3, count, 3 * self.patch), np.float32) for count in (5, 4)]
            int8 = not self.exact and graphs.int8_weight_levels() == 127
            return compiled(graphs.converted(network(int8), examples, (0, 2) if lone else (0, 1, 2)))

        if self.device == "cpu" and graphs.is_available():
            graph = graphs.Graph((self.identity, lone), build, self.exact)
            return graph.run, graph.threads
        import torch

        eager = network(False).to(self.device)

        @torch.inference_mode()
        def run(*patches: np.ndarray) -> np.ndarray:
            return eager(*(torch.from_numpy(part).to(self.device) for part in patches)).cpu().numpy()

        return run, 1

    def _of_group(self, contexts: np.ndarray, future: np.ndarray, targets: int) -> np.ndarray:
        unknown = (0, 0), (contexts.shape[1] - future.shape[1], 0), (0, 0)
        future, parts = np.pad(future, unknown, constant_values=np.nan), list[np.ndarray]()
        # Past its longest horizon it goes on from its medians, and the doubt about those adds to that of what follows.
        doubt = np.zeros(1)
        for ahead in np.split(future, range(self.settings.horizon, future.shape[-1], self.settings.horizon), -1):
            quantiles = self._one_pass(contexts, ahead)
            if future.shape[-1] == ahead.shape[-1]:
                return quantiles[:, :targets]
            median = self.at_levels(quantiles := np.sort(quantiles), [0.5])
            offsets = np.sign(self.levels - 0.5) * np.hypot(quantiles - median, doubt)
            doubt = offsets[:, :, -self.patch :].mean(2, keepdims=True)
            contexts = np.concatenate([contexts, np.where(np.isnan(ahead), median[..., 0], ahead)], -1)
            parts.append((median + offsets)[:, :targets])
        return np.concatenate(parts, 2)

    def _one_pass(self, contexts: np.ndarray, future: np.ndarray) -> np.ndarray:
        lone, horizon = contexts.shape[1] == 1, future.shape[-1]
        run, threads = self._once(lone, lambda: self._runner(lone))
        answers = np.empty((*future.shape, len(self.levels)))

        def answer(batch: tuple[np.ndarray, int]) -> None:
            rows, length = batch
            past, coming, mean, std = self.settings.patches(contexts[rows, :, -length:], future[rows])
            answers[rows] = np.sinh(run(past, coming)[:, :, :horizon]) * std[..., None] + mean[..., None]

        list(overlapped(answer, self._batches(contexts, horizon, max(1, threads - 1)), threads))
        return answers

    def _batches(self, contexts: np.ndarray, horizon: int, cores: int) -> Iterator[tuple[np.ndarray, int]]:
        """Cases of one length in patches go together, the longest first, so that no padding is computed."""
        lengths = -(-_lengths(contexts) // self.patch) * self.patch
        costs = {int(length): self.tokens(contexts.shape[1], length, horizon) for length in np.unique(lengths)[::-1]}
        share = sum(map(costs.__getitem__, lengths.tolist())) // cores + 1
        most = min(_BATCH_TOKENS if self.device == "cpu" else _GPU_BATCH_TOKENS, share)
        for length, cost in costs.items():
            rows = np.flatnonzero(lengths == length)
            yield from ((part, length) for part in np.array_split(rows, min(len(rows), -(-len(rows) * cost // most))))


class LibraryBackbone(Backbone):
    """Any other checkpoint of the chronos-forecasting package, run by that package."""

    def _pipeline(self) -> Any:
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        try:
            from chronos import BaseChronosPipeline
        except ImportError as error:
            raise InputError(f"{self.name} needs its own library: pip install 'patchloom[chronos]'") from error
        from safetensors.numpy import save_file

        # A saved model holds the checkpoint among its own arrays, and the library opens only folders.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            folder = self.weights.parent if isinstance(self.weights, Path) else Path(scratch)
            if not isinstance(self.weights, Path):
                (folder / "config.json").write_text(json.dumps(self.config))
                save_file(dict(self.weights), folder / "model.safetensors")
            options = {"device_map": self.device, "use_safetensors": True, "trust_remote_code": False}
            with reading(folder):
                return BaseChronosPipeline.from_pretrained(folder, **options)

    def _of_group(self, contexts: np.ndarray, future: np.ndarray, targets: int) -> np.ndarray:
        import torch

        pipeline, horizon, answers = self._once(None, self._pipeline), future.shape[-1], []
        # Cases in one batch may be moments of one series, which must not learn from each other.
        options = {"cross_learning": False} if "cross_learning" in signature(pipeline.predict).parameters else {}
        for first in range(0, len(contexts), size := max(1, 64 // contexts.shape[1])):
            batch, ahead = contexts[first : first + size], future[first : first + size]
            batch = batch[..., -_lengths(batch).max() :].astype(np.float32)
            inputs = torch.from_numpy(batch[:, :targets]).flatten(0, 1)
            given = (
                [_named(*case, targets) for case in zip(batch, ahead, strict=True)] if self.takes_covariates else inputs
            )
            quantiles = pipeline.predict_quantiles(given, horizon, self.levels.tolist(), **options)[0]
            answers.append(torch.stack(list(quantiles)).reshape(len(batch), targets, horizon, -1).double().numpy())
        return np.concatenate(answers)


def _named(context: np.ndarray, future: np.ndarray, targets: int) -> dict[str, Any]:
    past = {str(row): context[row] for row in range(targets, len(context))}
    known = {str(row): values for row, values in enumerate(future, len(context) - len(future))}
    return {"target": context[:targets], "past_covariates": past, "future_covariates": known}


def _lengths(contexts: np.ndarray) -> np.ndarray:
    """From each case's first value to its end."""
    return contexts.shape[-1] - np.isnan(contexts).all(1).argmin(-1)
