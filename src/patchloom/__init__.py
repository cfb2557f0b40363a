"""Patch transformers for sensor streams and images.

Public names are imported on first use, so `import patchloom` loads neither torch nor a runtime.
"""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

from patchloom.errors import InputError

if TYPE_CHECKING:
    from patchloom import nn
    from patchloom.data.recording import Recording
    from patchloom.detection.detector import AnomalyDetector
    from patchloom.forecasting.forecaster import Forecaster
    from patchloom.patches import kernel_to_projection, patch_embed, patchify, projection_to_kernel
    from patchloom.reading.labelled.dataset import Dataset
    from patchloom.reading.labelled.datasets import read_dataset
    from patchloom.reading.recordings import read
    from patchloom.store.configs import AdaptiveConfig, ValuesConfig
    from patchloom.vision.classifier import ImageClassifier
    from patchloom.vision.optimizing import optimize
    from patchloom.windows.classifier import Classifier
    from patchloom.windows.pretrainer import Pretrainer
    from patchloom.windows.regressor import Regressor
    from patchloom.workflows.evaluating import evaluate
    from patchloom.workflows.exporting import export
    from patchloom.workflows.inspection import inspect
    from patchloom.workflows.loading import load
    from patchloom.workflows.similarity import similar
    from patchloom.workflows.sweeps import sweep

__version__ = "0.1.0"

__all__ = [
    "AdaptiveConfig",
    "AnomalyDetector",
    "Classifier",
    "Dataset",
    "Forecaster",
    "ImageClassifier",
    "InputError",
    "Pretrainer",
    "Recording",
    "Regressor",
    "ValuesConfig",
    "evaluate",
    "export",
    "inspect",
    "kernel_to_projection",
    "load",
    "nn",
    "optimize",
    "patch_embed",
    "patchify",
    "projection_to_kernel",
    "read",
    "read_dataset",
    "similar",
    "sweep",
]

_HOMES = {
    "AdaptiveConfig": "store.configs",
    "AnomalyDetector": "detection.detector",
    "Classifier": "windows.classifier",
    "Dataset": "reading.labelled.dataset",
    "Forecaster": "forecasting.forecaster",
    "ImageClassifier": "vision.classifier",
    "Pretrainer": "windows.pretrainer",
    "Recording": "data.recording",
    "Regressor": "windows.regressor",
    "ValuesConfig": "store.configs",
    "evaluate": "workflows.evaluating",
    "export": "workflows.exporting",
    "inspect": "workflows.inspection",
    "kernel_to_projection": "patches",
    "load": "workflows.loading",
    "optimize": "vision.optimizing",
    "patch_embed": "patches",
    "patchify": "patches",
    "projection_to_kernel": "patches",
    "read": "reading.recordings",
    "read_dataset": "reading.labelled.datasets",
    "similar": "workflows.similarity",
    "sweep": "workflows.sweeps",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("patchloom.nn")
    if name not in _HOMES:
        raise AttributeError(f"module 'patchloom' has no attribute {name!r}")
    collecting = gc.isenabled()
    gc.disable()  # importing torch and scikit-learn makes no garbage, and looking for it takes a fifth of the time
    try:
        return getattr(import_module(f"patchloom.{_HOMES[name]}"), name)
    finally:
        if collecting:
            gc.enable()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
