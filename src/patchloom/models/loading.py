"""`load`, and the one table that leads from a kind of model to its code."""

import os
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from patchloom.errors import InputError, check_choice, listed
from patchloom.models.job import Job, Model
from patchloom.runtime.sessions import metadata_of
from patchloom.store.checkpoints import DETECTOR as INSPECTOR
from patchloom.store.checkpoints import KIND as IMAGE
from patchloom.store.checkpoints import open_checkpoint
from patchloom.store.chronos import is_chronos
from patchloom.store.exported import is_exported, unpacked
from patchloom.store.folder import is_model, open_model
from patchloom.store.hub import locate
from patchloom.store.tensors import read_arrays


class Kind(NamedTuple):
    """The classes are imported on first use, so that labelling a photo loads neither torch nor pandas."""

    package: str
    model: str
    job: str
    fitter: str
    fitted: str = ""  # a sensor model that cannot be fitted again, and so needs no scikit-learn


_CHRONOS = "pretrained forecaster"
_WINDOWS = "job:WindowJob", "fitter:WindowFitter"
# A saved folder chooses among these, and can never name anything else to import.
KINDS = {
    "classifier": Kind("windows", "classifier:Classifier", *_WINDOWS, "fitted:FittedClassifier"),
    "regressor": Kind("windows", "regressor:Regressor", *_WINDOWS, "fitted:FittedRegressor"),
    "pretrained": Kind("windows", "pretrainer:Pretrainer", "job:PretrainedJob", "fitter:PretrainingFitter"),
    "forecaster": Kind(
        "forecasting", "forecaster:Forecaster", "job:ForecastJob", "fitter:ForecastFitter", "fitted:FittedForecaster"
    ),
    _CHRONOS: Kind("forecasting", "pretrained:PretrainedForecaster", "job:PretrainedForecastJob", ""),
    "detector": Kind(
        "detection", "detector:AnomalyDetector", "job:DetectionJob", "fitter:DetectionFitter", "fitted:FittedDetector"
    ),
    IMAGE: Kind("vision", "model:ImageModel", "job:ImageJob", "holdout:ImageFitter"),
    INSPECTOR: Kind("vision", "inspection.inspector:ImageInspector", "job:InspectionJob", "holdout:InspectionFitter"),
}


def class_of(kind: str, role: str) -> Any:
    """`role` is a field of `Kind`."""
    return resolve_name(f"patchloom.{KINDS[kind].package}.{getattr(KINDS[kind], role) or KINDS[kind].model}")


def load(name: str | os.PathLike[str], *, precision: str = "auto", device: str = "auto", **options: Any) -> Any:
    """Open a saved model, an .onnx file, a checkpoint folder, or a hub name such as "google/vit-base-patch16-224".

    A pretrained forecaster, such as "amazon/chronos-2", takes a `Forecaster`'s `options`: `horizon`, `targets`,
    `known`, `calendar`, `series`, `context` and `rate`.

    For pretrained networks `precision="float32"` matches the reference library, and "auto" uses 16-bit or 8-bit
    arithmetic where the processor has it. What a sensor model has learned itself always runs in float32.
    """
    return open_as("model", name, precision, device, **options)


def open_as(
    role: str, name: str | os.PathLike[str], precision: str = "auto", device: str = "auto", **options: Any
) -> Any:
    """`load`. With the `role` "fitted", a sensor model is only to answer, and opens twice as fast."""
    check_choice("precision", precision, ("auto", "float32"))
    folder = Path(name).expanduser() if is_exported(name) else locate(name)
    if folder.is_dir() and not is_model(folder) and is_chronos(folder):
        return class_of(_CHRONOS, "model").open(name, precision, device, **options)
    if options:
        raise InputError(f"{listed(options)} is for a pretrained forecaster, but {name} keeps the settings that it has")
    if is_exported(name):
        (config, arrays), role = unpacked(metadata_of(folder), folder), "fitted"
    elif (saved := open_model(folder) if is_model(folder) else None) and saved.kind not in (IMAGE, INSPECTOR):
        saved.verify()
        config, arrays = saved.config, read_arrays(saved.weights)
    else:
        return class_of(saved.kind if saved else IMAGE, "model")(open_checkpoint(name), precision, device)
    if str(kind := config["kind"]) not in KINDS or kind in (_CHRONOS, IMAGE, INSPECTOR):
        raise InputError(f"{name} holds a model of the unknown kind {kind!r}; upgrade patchloom")
    return class_of(kind, role).restore(config, arrays, folder, device, precision)


def as_model(model: Model | str | os.PathLike[str]) -> Any:
    """A fitted model from itself or its name. An estimator of photos gives the model that it made."""
    if isinstance(model, str | os.PathLike):
        return load(model)
    if getattr(model, "kind", None) not in KINDS:
        raise InputError(f"expected a patchloom model or its folder, not {type(model).__name__}")
    if hasattr(model, "check_fitted"):
        model.check_fitted()
    return getattr(model, "model_", model)


def job_of(model: Model | str | os.PathLike[str]) -> Job[Any]:
    fitted = as_model(model)
    return class_of(fitted.kind, "job")(fitted)
