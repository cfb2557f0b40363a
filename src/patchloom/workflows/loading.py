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
    "pretrained": "Pretrainer",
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

    from patchloom.vision.model import ImageModel

    return ImageModel(open_checkpoint(name), precision, device)


def as_model(model: Any) -> Any:
    """A fitted model from itself or its name. An `ImageClassifier` gives the image model that it made."""
    if isinstance(model, str | os.PathLike):
        return load(model)
    if not hasattr(model, "kind"):
        raise InputError(f"expected a patchloom model or its folder, not {type(model).__name__}")
    if hasattr(model, "check_fitted"):
        model.check_fitted()
    return getattr(model, "model_", model)


def load_image_model(model: Any) -> Any:
    if (model := as_model(model)).kind != IMAGE:
        raise InputError(f"this is for image models, not for a {model.kind}")
    return model
