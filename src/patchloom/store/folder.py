"""The model folder: `patchloom.json` and one safetensors file.

The weights are named after their content and the JSON is replaced last, so saving over a model is atomic.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from patchloom.errors import InputError
from patchloom.store.atomic import PARTIAL, check_writable, locked, publishing
from patchloom.store.migrations import upgraded
from patchloom.store.tensors import read_json, reading
from patchloom.version import __version__

FORMAT = 6
CONFIG = "patchloom.json"
_WEIGHTS = re.compile(r"weights-([0-9a-f]{16})\.safetensors")


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    kind: str
    config: dict[str, Any]
    weights: Path

    def verify(self) -> None:
        """Check the weights against the digest in their name."""
        with reading(self.weights), self.weights.open("rb") as file:
            if self.weights.name != _weights_name(hashlib.file_digest(file, "sha256")):
                raise ValueError("its checksum is wrong")


def is_model(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def check_destination(folder: Path) -> None:
    """A model may go to a new path, into an empty folder, or over another model."""
    if folder.exists() and not is_model(folder) and not (folder.is_dir() and all(map(_is_ours, folder.iterdir()))):
        raise InputError(f"{folder} exists and is not a patchloom model; choose a new or empty folder")
    check_writable(folder)


def save_model(
    path: str | os.PathLike[str], kind: str, config: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    folder = Path(path)
    check_destination(folder)
    weights = safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})
    name = _weights_name(hashlib.sha256(weights))
    header = {"format": FORMAT, "patchloom": __version__, "kind": kind, "weights": name}
    files = {name: weights, CONFIG: json.dumps({**header, **config}, indent=1, default=to_plain).encode()}

    if not folder.exists():
        with publishing(folder) as draft:
            draft.mkdir()
            for file, content in files.items():
                (draft / file).write_bytes(content)
        return
    with locked(folder):  # or each of two savers could remove the other's weights
        superseded = [file for file in folder.iterdir() if _WEIGHTS.fullmatch(file.name) and file.name != name]
        for file, content in files.items():
            with publishing(folder / file) as draft:
                draft.write_bytes(content)
        for old in superseded:
            old.unlink(missing_ok=True)


def open_model(folder: Path) -> SavedModel:
    config = read_json(folder / CONFIG)
    with reading(folder / CONFIG):
        check_format(config, folder)
        if not _WEIGHTS.fullmatch(config["weights"]):
            raise ValueError(f"{config['weights']!r} is not the name of a weights file inside the folder")
        return SavedModel(folder, config["kind"], upgraded(config), folder / config["weights"])


def check_format(config: Mapping[str, Any], source: Path) -> None:
    if config["format"] > FORMAT:
        known = f"format {FORMAT} that patchloom {__version__} reads"
        raise InputError(f"{source} has model format {config['format']}, newer than {known}; upgrade patchloom")


def _weights_name(digest: Any) -> str:
    return f"weights-{digest.hexdigest()[:16]}.safetensors"


def _is_ours(file: Path) -> bool:
    """What a save that was killed may have left."""
    return file.name.startswith(PARTIAL) or bool(_WEIGHTS.fullmatch(file.name))


def to_plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
