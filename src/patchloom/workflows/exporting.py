"""`export`: a model as one ONNX file, checked in ONNX Runtime before it is published."""

import json
import logging
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from patchloom.errors import InputError
from patchloom.models.job import ExportPlan, Model
from patchloom.models.loading import job_of
from patchloom.store.atomic import check_writable, publishing
from patchloom.store.folder import to_plain

_CHECKED_BATCHES = (1, 3)  # it is traced at 2
_TOLERANCE = 1e-3  # of an output's range


class _Function(nn.Module):
    def __init__(self, network: nn.Module, function: Callable[[Tensor], tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.network, self.function = network, function

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.function(x)


def export(model: Model | str | os.PathLike[str], path: str | os.PathLike[str]) -> float:
    """Write a model for any batch size. Returns the largest difference from torch, as a share of an output's range."""
    job, path = job_of(model), Path(path)
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"{path} must be a file that ends in .onnx")
    plan = job.export_plan()
    check_writable(path)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read as it is imported
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise InputError("export needs the ONNX libraries: pip install 'patchloom[onnx]'") from error
    onnxruntime.disable_telemetry_events()

    module = _Function(plan.network, plan.function).eval()
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > 2**31 - 2**24:
        raise InputError("the weights are over the 2 GB that one ONNX file holds")
    graph = _traced(module, plan)
    about = json.dumps({"kind": job.model.kind, **plan.about}, default=to_plain)
    graph.metadata_props.add(key="patchloom", value=about)
    content = graph.SerializeToString()
    session, worst = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"]), 0.0
    for size in _CHECKED_BATCHES:
        with torch.no_grad():
            expected = [output.numpy() for output in module(torch.from_numpy(plan.examples[-size:]))]
        for got, wanted in zip(session.run(None, {plan.input: plan.examples[-size:]}), expected, strict=True):
            difference = np.abs(got - wanted).max() / max(np.ptp(wanted), np.abs(wanted).max() / 100, 1e-30)
            worst = max(worst, float(np.nan_to_num(difference, nan=np.inf)))
    if worst > _TOLERANCE:
        raise InputError(f"ONNX Runtime differs from the model by {worst:.2g} of its range, so nothing was written")
    with publishing(path) as draft:
        draft.write_bytes(content)
    return worst


def _traced(module: nn.Module, plan: ExportPlan) -> Any:
    from onnxscript import optimizer

    chatter = logging.getLogger("torch.onnx")
    level = chatter.level
    chatter.setLevel(logging.ERROR)  # it lists the optional libraries that are not installed
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                module,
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
