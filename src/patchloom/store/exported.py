"""What an ONNX file holds beside its graph, so that patchloom can run it as it runs the model's folder."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from patchloom.errors import InputError
from patchloom.store.folder import FORMAT, check_format, to_plain
from patchloom.store.migrations import upgraded
from patchloom.store.state import as_array, digest
from patchloom.store.tensors import reading

KEY = "patchloom.model"  # in the file's metadata


def is_exported(name: object) -> bool:
    return str(name).lower().endswith(".onnx") and not Path(str(name)).is_dir()


def packed(kind: str, config: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> str:
    text = json.dumps({"format": FORMAT, "kind": kind, **config}, default=to_plain)
    whole = {name: np.asarray(array, order="C") for name, array in arrays.items()} | {"config": as_array(text.encode())}
    return base64.b64encode(safetensors.numpy.save(whole | {"checksum": digest(whole)})).decode()


def unpacked(metadata: Mapping[str, str], path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    if KEY not in metadata:
        cause = "holds an image model, or is of an earlier version" if "patchloom" in metadata else "is another's"
        raise InputError(f"{path} {cause}; patchloom runs the files that it exports from sensor models")
    with reading(path):
        arrays = safetensors.numpy.load(base64.b64decode(metadata[KEY]))
        if not np.array_equal(arrays.pop("checksum"), digest(arrays)):
            raise ValueError("its checksum is wrong")
        check_format(config := json.loads(arrays.pop("config").tobytes()), path)
        return upgraded(config), arrays
