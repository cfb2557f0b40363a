"""From a folder or a hub name to a local folder. This is the only code that fetches anything."""

import os
import re
from pathlib import Path

from patchloom.errors import InputError
from patchloom.store.tensors import SHARD_INDEX, find_weights, read_json, read_shapes

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*(@\w[\w.-]*(/\w[\w.-]*)*)?")
_FILES = ["config.json", "preprocessor_config.json", "model.safetensors", SHARD_INDEX, "model-*-of-*.safetensors"]


def locate(name: str | os.PathLike[str]) -> Path:
    """The folder that holds a model. A hub name, or name@revision, is downloaded once, then found with no network."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{name} is a file; a model is a folder or a hub name such as google/vit-base-patch16-224")
    # A name whose first part exists here is a mistyped path, and must not be sent anywhere.
    if not isinstance(name, str) or not _HUB_NAME.fullmatch(name) or Path(path.parts[0]).exists():
        raise InputError(f"there is no model folder at {name}")
    return _cached(name) or _download(name)


def is_downloaded(name: str) -> bool:
    return _cached(name) is not None


def _snapshot(name: str) -> Path:
    from huggingface_hub import constants

    # The documented cache layout is read directly: the library's own look-up imports its HTTP stack first.
    repository, _, revision = name.partition("@")
    folder = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    reference = folder / "refs" / (revision or "main")
    return folder / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision or "main")


def _cached(name: str) -> Path | None:
    snapshot = _snapshot(name)
    if not (snapshot / "config.json").is_file() or not find_weights(snapshot) or _is_damaged(snapshot):
        return None
    # timm's and Chronos's checkpoints have all their settings in one file.
    is_whole = re.search(rb'"(pretrained_cfg|chronos_config)"', (snapshot / "config.json").read_bytes())
    return snapshot if is_whole or (snapshot / "preprocessor_config.json").is_file() else None


def _is_damaged(snapshot: Path) -> bool:
    """Whether a file cannot be read, as after a download that was cut off."""
    try:
        for file in snapshot.glob("*config.json"):
            read_json(file)
        if weights := find_weights(snapshot):
            read_shapes(weights)
    except InputError:
        return True
    return False


def _download(name: str) -> Path:
    from huggingface_hub import constants, errors, snapshot_download

    # The constant too, as the library reads the variable only when it is first imported.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    constants.HF_HUB_DISABLE_TELEMETRY = True
    repository, _, revision = name.partition("@")
    causes = {
        errors.GatedRepoError: "it is gated; accept its terms on its page, and set HF_TOKEN",
        errors.RepositoryNotFoundError: "there is no such model, or it is private; check the spelling, or set HF_TOKEN",
        errors.RevisionNotFoundError: f"it has no branch, tag or commit {revision}",
    }
    try:
        anew = _is_damaged(_snapshot(name))  # the library leaves a cached file alone
        path = snapshot_download(repository, revision=revision or None, allow_patterns=_FILES, force_download=anew)
        return Path(path)
    except Exception as error:  # the library passes on the errors of its HTTP client, which differs by version
        known = (why for kind, why in causes.items() if isinstance(error, kind) or isinstance(error.__cause__, kind))
        reason = next(known, str(error).strip().partition("\n")[0])
        raise InputError(f"{name} is not a folder here, and could not be fetched from the hub: {reason}") from error
