"""`load`: any model, from a folder or a hub name."""

import os
from typing import Any

import patchloom
from patchloom.errors import InputError, check_choice
from patchloom.store.checkpoints import KIND as IMAGE
from patchloom.store.checkpoints import open_checkpoint
from patchloom.store.folder import is_model, open_model
from patchloom.store.hub import locate

# A folder chooses among these, and can never name anything else to import.
_SENSOR_MODELS = {
    "classifier": "Classifier",
    "regressor": "Regressor",
    "forecaster": "Forecaster",
    "detector": "AnomalyDetector",
}


def load(name: str | os.PathLike[str], *, precision: str = "auto", device: str = "auto") -> Any:
    """Open a saved model, a checkpoint folder, or a hub name such as "google/vit-base-patch16-224".

    For image models `precision="float32"` matches the reference library, and "auto" uses 16-bit arithmetic where
    the processor has it. Sensor models always run in float32.
    """
    check_choice("precision", precision, ("auto", "float32"))
    folder = locate(name)
    if is_model(folder) and (saved := open_model(folder)).kind != IMAGE:
        if str(saved.kind) not in _SENSOR_MODELS:
            raise InputError(f"{name} holds a model of the unknown kind {saved.kind!r}; upgrade patchloom")
        return getattr(patchloom, _SENSOR_MODELS[saved.kind]).restore(saved, device)

    from patchloom.tasks.images import ImageModel

    return ImageModel(open_checkpoint(name), precision, device)
