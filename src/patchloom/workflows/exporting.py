"""`export`: a model as one ONNX file, checked in ONNX Runtime before it is published."""

import json
import logging
import os
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from patchloom.errors import InputError
from patchloom.feedback import note
from patchloom.store.atomic import check_writable, publishing
from patchloom.store.folder import to_plain
from patchloom.workflows.loading import as_model

_CHECKED_BATCHES = (1, 3)  # it is traced at 2
_TOLERANCE = 1e-3  # of an output's range


class _Function(nn.Module):
    def __init__(self, network: nn.Module, function: Callable[[Tensor], tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.network, self.function = network, function

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.function(x)


class _Export(NamedTuple):
    module: nn.Module
    input: str
    outputs: list[str]
    examples: np.ndarray
    about: dict[str, Any]


def export(model: Any, path: str | os.PathLike[str]) -> float:
    """Write a model for any batch size. Returns the largest difference from torch, as a share of an output's range."""
    model, path = as_model(model), Path(path)
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"{path} must be a file that ends in .onnx")
    if model.kind == "detector":
        raise InputError("a detector keeps state from step to step, which ONNX cannot hold; run it with stream")
    check_writable(path)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as it is imported
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise InputError("export needs the ONNX libraries: pip install 'patchloom[onnx]'") from error
    onnxruntime.disable_telemetry_events()

    plan = _photos(model) if model.kind == "image" else _sensors(model)
    if sum(tensor.nbytes for tensor in plan.module.state_dict().values()) > 2**31 - 2**24:
        raise InputError("the weights are over the 2 GB that one ONNX file holds")
    graph = _traced(plan)
    graph.metadata_props.add(key="patchloom", value=json.dumps({"kind": model.kind, **plan.about}, default=to_plain))
    content = graph.SerializeToString()
    session, worst = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]), 0.0
    for size in _CHECKED_BATCHES:
        with torch.no_grad():
            expected = [output.numpy() for output in plan.module(torch.from_numpy(plan.examples[-size:]))]
        for got, wanted in zip(session.run(None, {plan.input: plan.examples[-size:]}), expected, strict=True):
            difference = np.abs(got - wanted).max() / max(np.ptp(wanted), np.abs(wanted).max() / 100, 1e-30)
            worst = max(worst, float(np.nan_to_num(difference, nan=np.inf)))
    if worst > _TOLERANCE:
        raise InputError(
            f"ONNX Runtime differs from the model by {worst:.2g} of an output's range; nothing was written"
        )
    with publishing(path) as draft:
        draft.write_bytes(content)
    return worst


def _traced(plan: _Export) -> Any:
    from onnxscript import optimizer

    chatter = logging.getLogger("torch.onnx")
    level = chatter.level
    chatter.setLevel(logging.ERROR)  # it lists the optional libraries that are not installed
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                plan.module.eval(),
                (torch.from_numpy(plan.examples[:2]),),
                input_names=[plan.input],
                output_names=plan.outputs,
                dynamic_shapes=[{0: "batch"}],
                optimize=False,  # its rewriting of chained clamps gives broken graphs
                verbose=False,
            )
    finally:
        chatter.setLevel(level)
    assert program is not None
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    return program.model_proto


def _photos(model: Any) -> _Export:
    if model.checkpoint.optimized:
        note("what optimize chose was measured in this runtime alone, so the model is exported without it")
    checkpoint, network, encoder = model.checkpoint, model.module, model.checkpoint.config.encoder

    def function(pixels: Tensor) -> tuple[Tensor, ...]:
        embedding, logits = network(pixels).tensor_split([encoder.width], 1)
        answer = logits.softmax(1) if checkpoint.problem == "single_label" else logits
        answer = logits.sigmoid() if checkpoint.problem == "multi_label" else answer
        return (answer, embedding) if checkpoint.labels else (embedding,)

    examples = np.random.default_rng(0).integers(256, size=(3, *checkpoint.preprocessing.size, 3), dtype=np.uint8)
    outputs = ["values" if checkpoint.problem == "regression" else "probabilities", "embeddings"][
        not checkpoint.labels :
    ]
    framing = {name: asdict(checkpoint.preprocessing)[name] for name in ("size", "resize", "resample")}
    return _Export(_Function(network, function), "pixels", outputs, examples, {"classes": checkpoint.labels, **framing})


def _sensors(model: Any) -> _Export:
    network, function, outputs, length = model.as_function()
    if model.schema_.slow:
        note("the file takes every channel at the fastest rate: repeat each slower reading until the next")
    mean, scale = np.array(model.schema_.mean)[:, None], model.schema_.scale[:, None]
    kind = np.float64 if (np.abs(mean) > 1e3 * scale).any() else np.float32  # which would lose ripples on a high level
    examples = (mean + scale * np.random.default_rng(0).standard_normal((3, len(mean), length))).astype(kind)
    examples[1, 0, length // 2 : length // 2 + length // 4] = np.nan
    about = {"channels": model.channels_, "rate": model.rate_, "classes": getattr(model, "class_list_", None)}
    about |= {"targets": model.targets_} if model.kind == "forecaster" else {}
    module = _Function(network, lambda x: tuple(output.to(x.dtype) for output in function(x.double())))
    return _Export(module, "samples", outputs, examples, about)
