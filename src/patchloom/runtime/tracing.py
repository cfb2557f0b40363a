"""A function of torch modules as an ONNX graph, which is checked against torch before it is used."""

import io
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from patchloom.errors import InputError
from patchloom.runtime.sessions import open_session
from patchloom.store.folder import to_plain

_TOLERANCE = 1e-3  # of an output's range


class Trace(NamedTuple):
    network: nn.Module  # on the CPU; it holds the weights that `function` uses
    function: Callable[..., tuple[Tensor, ...]]
    examples: Sequence[Mapping[str, np.ndarray]]  # by name. It is traced on the first, and checked on the others.
    outputs: list[str]
    about: Mapping[str, Any] = {}  # goes into the file's metadata
    free: Mapping[int, str] = {}  # the first input's axes of any length, beside every input's first


def batches(**inputs: np.ndarray) -> list[dict[str, np.ndarray]]:
    """Examples for a `Trace` from three cases."""
    return [{name: array[part] for name, array in inputs.items()} for part in (slice(2), slice(2, 3), slice(3))]


class _Traceable(TorchFunctionMode):
    """Spells out the operations that the exporter lacks, or for which it would fix the sizes of the example."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.cumsum and args[0].dtype == torch.bool:
            args = args[0].long(), *args[1:]
        if function is Tensor.asinh:
            return args[0].sign() * (args[0].abs() + (args[0].square() + 1).sqrt()).log()
        if function is Tensor.unflatten:
            x, axis, sizes = args
            return x.reshape(*x.shape[: axis % x.ndim], *sizes, *x.shape[axis % x.ndim + 1 :])
        if function is Tensor.unfold:
            x, axis, size, step = args
            places = torch.arange(0, x.shape[axis] - size + 1, step)[:, None] + torch.arange(size)
            return x[..., places] if axis == -1 else x[..., places, :].transpose(-1, -2)
        return function(*args, **kwargs or {})


class _Function(nn.Module):
    def __init__(self, network: nn.Module, function: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.network, self.function = network, function

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        with _Traceable() if torch.jit.is_tracing() else nullcontext():
            return self.function(*inputs)


def to_onnx(trace: Trace) -> tuple[Any, float]:
    """The model, and its largest difference from torch, as a share of an output's range."""
    module = _Function(trace.network, trace.function).eval()
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > 2**31 - 2**24:
        raise InputError("the weights are over the 2 GB that one ONNX file holds")
    model = _traced(module, trace)
    model.metadata_props.add(key="patchloom", value=json.dumps(dict(trace.about), default=to_plain))
    session, worst = open_session(model.SerializeToString()), 0.0
    used = [each.name for each in session.get_inputs()]
    for inputs in trace.examples[1:]:
        with torch.no_grad():
            expected = [output.double().numpy() for output in module(_tensors(inputs))]
        for got, wanted in zip(session.run(None, {name: inputs[name] for name in used}), expected, strict=True):
            known = wanted[~np.isnan(wanted)]
            unit = max(np.ptp(known), np.abs(known).max() / 100, 1e-30) if known.size else 1
            difference = np.where(np.isnan(got) & np.isnan(wanted), 0, np.abs(got - wanted)).max(initial=0) / unit
            worst = max(worst, float(np.nan_to_num(difference, nan=np.inf)))
    if worst > _TOLERANCE:
        raise InputError(f"ONNX Runtime differs from the model by {worst:.2g} of its range, so nothing was written")
    return model, worst


def _tensors(inputs: Mapping[str, np.ndarray]) -> list[Tensor]:
    return [torch.tensor(array) for array in inputs.values()]


def _traced(module: nn.Module, trace: Trace) -> Any:
    """By TorchScript's tracer, as photos are. torch.export takes 20 times as long, and every new model would wait."""
    import onnx

    torch._C._jit_set_onnx_log_output_stream("stderr")  # it prints a graph that fails
    example, file = trace.examples[0], io.BytesIO()
    free = {name: {0: "batch"} for name in [*example, *trace.outputs]}
    free[next(iter(example))] |= trace.free
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # it warns of each size that becomes fixed
        names = {"input_names": list(example), "output_names": trace.outputs, "dynamic_axes": free}
        torch.onnx.export(module, (_tensors(example),), file, opset_version=18, dynamo=False, **names)  # type: ignore[arg-type]
    return onnx.load_from_string(file.getvalue())
