"""From a folder or a hub name to a local folder. This is the only code that uses the network."""

import os
import re
from pathlib import Path

from patchloom.errors import InputError

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*")
_FILES = ["config.json", "preprocessor_config.json", "model.safetensors"]


def locate(name: str | os.PathLike[str]) -> Path:
    """The folder that holds a model. A hub name is downloaded once, then found without the network."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{name} is a file; a model is a folder or a hub name such as google/vit-base-patch16-224")
    # A name whose first part exists here is a mistyped path, and must not be sent anywhere.
    if not isinstance(name, str) or not _HUB_NAME.fullmatch(name) or path.parent.exists():
        raise InputError(f"there is no model folder at {name}")
    return _cached(name) or _download(name)


def is_downloaded(name: str) -> bool:
    return _cached(name) is not None


def _cached(name: str) -> Path | None:
    from huggingface_hub import constants

    # The documented cache layout is read directly: the library's own look-up imports its HTTP stack first.
    repository = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    try:
        snapshot = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    except OSError:
        return None
    needed = [file for file in _FILES if file != "preprocessor_config.json" or not _is_timm(snapshot)]
    return snapshot if all((snapshot / file).is_file() for file in needed) else None


def _is_timm(snapshot: Path) -> bool:
    config = snapshot / "config.json"
    return config.is_file() and b'"pretrained_cfg"' in config.read_bytes()


def _download(name: str) -> Path:
    from huggingface_hub import constants, snapshot_download

    # The constant too, as the library reads the variable only when it is first imported.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        return Path(snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # the library passes on the errors of its HTTP client, which differs by version
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} is not a folder here, and could not be fetched from the hub: {reason}") from error
