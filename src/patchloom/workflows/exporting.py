"""`export`: a model as one ONNX file, checked in ONNX Runtime before it is published."""

import os
from pathlib import Path

from patchloom.errors import InputError
from patchloom.models.job import Model
from patchloom.models.loading import job_of
from patchloom.runtime.tracing import to_onnx
from patchloom.store.atomic import check_writable, publishing


def export(model: Model | str | os.PathLike[str], path: str | os.PathLike[str]) -> float:
    """Write a model for any batch size. Returns the largest difference from torch, as a share of an output's range."""
    job, path = job_of(model), Path(path)
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"{path} must be a file that ends in .onnx")
    trace = job.export_trace()
    check_writable(path)
    graph, worst = to_onnx(trace._replace(about={"kind": job.model.kind, **trace.about}))
    for key, value in job.export_extras().items():
        graph.metadata_props.add(key=key, value=value)
    with publishing(path) as draft:
        draft.write_bytes(graph.SerializeToString())
    return worst
