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
    from patchloom.patches import kernel_to_projection, patch_embed, patchify, projection_to_kernel
    from patchloom.reading.labelled.dataset import Dataset
    from patchloom.reading.labelled.datasets import read_dataset
    from patchloom.reading.recordings import read
    from patchloom.store.configs import AdaptiveConfig, ValuesConfig
    from patchloom.tasks.classifier import Classifier
    from patchloom.tasks.detector import AnomalyDetector
    from patchloom.tasks.evaluation import evaluate
    from patchloom.tasks.exporting import export
    from patchloom.tasks.forecaster import Forecaster
    from patchloom.tasks.image_classifier import ImageClassifier
    from patchloom.tasks.inspection import inspect
    from patchloom.tasks.loading import load
    from patchloom.tasks.optimizing import optimize
    from patchloom.tasks.pretrainer import Pretrainer
    from patchloom.tasks.regressor import Regressor
    from patchloom.tasks.similarity import similar
    from patchloom.tasks.sweeps import sweep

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
    "AnomalyDetector": "tasks.detector",
    "Classifier": "tasks.classifier",
    "Dataset": "reading.labelled.dataset",
    "Forecaster": "tasks.forecaster",
    "ImageClassifier": "tasks.image_classifier",
    "Pretrainer": "tasks.pretrainer",
    "Recording": "data.recording",
    "Regressor": "tasks.regressor",
    "ValuesConfig": "store.configs",
    "evaluate": "tasks.evaluation",
    "export": "tasks.exporting",
    "inspect": "tasks.inspection",
    "kernel_to_projection": "patches",
    "load": "tasks.loading",
    "optimize": "tasks.optimizing",
    "patch_embed": "patches",
    "patchify": "patches",
    "projection_to_kernel": "patches",
    "read": "reading.recordings",
    "read_dataset": "reading.labelled.datasets",
    "similar": "tasks.similarity",
    "sweep": "tasks.sweeps",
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
