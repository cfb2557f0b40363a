"""Patch transformers for sensor streams and images.

Public names are imported on first use, so `import patchloom` loads neither torch nor a runtime.
"""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

from patchloom.errors import InputError as InputError
from patchloom.version import __version__ as __version__

if TYPE_CHECKING:
    from patchloom import nn as nn
    from patchloom.data.recording import Recording as Recording
    from patchloom.detection.detector import AnomalyDetector as AnomalyDetector
    from patchloom.forecasting.forecaster import Forecaster as Forecaster
    from patchloom.models.loading import load as load
    from patchloom.patches import kernel_to_projection as kernel_to_projection
    from patchloom.patches import patch_embed as patch_embed
    from patchloom.patches import patchify as patchify
    from patchloom.patches import projection_to_kernel as projection_to_kernel
    from patchloom.reading.labelled.dataset import Dataset as Dataset
    from patchloom.reading.labelled.datasets import read_dataset as read_dataset
    from patchloom.reading.recordings import read as read
    from patchloom.store.configs import AdaptiveConfig as AdaptiveConfig
    from patchloom.store.configs import ValuesConfig as ValuesConfig
    from patchloom.vision.classifier import ImageClassifier as ImageClassifier
    from patchloom.vision.inspection.detector import ImageAnomalyDetector as ImageAnomalyDetector
    from patchloom.vision.optimizing import optimize as optimize
    from patchloom.windows.classifier import Classifier as Classifier
    from patchloom.windows.pretrainer import Pretrainer as Pretrainer
    from patchloom.windows.regressor import Regressor as Regressor
    from patchloom.workflows.evaluating import evaluate as evaluate
    from patchloom.workflows.exporting import export as export
    from patchloom.workflows.fitting import fit_and_score as fit_and_score
    from patchloom.workflows.inspection import inspect as inspect
    from patchloom.workflows.predicting import predict_files as predict_files
    from patchloom.workflows.similarity import similar as similar
    from patchloom.workflows.sweeps import sweep as sweep

_NAMES = {
    "data.recording": "Recording",
    "detection.detector": "AnomalyDetector",
    "forecasting.forecaster": "Forecaster",
    "models.loading": "load",
    "patches": "kernel_to_projection patch_embed patchify projection_to_kernel",
    "reading.labelled.dataset": "Dataset",
    "reading.labelled.datasets": "read_dataset",
    "reading.recordings": "read",
    "store.configs": "AdaptiveConfig ValuesConfig",
    "vision.classifier": "ImageClassifier",
    "vision.inspection.detector": "ImageAnomalyDetector",
    "vision.optimizing": "optimize",
    "windows.classifier": "Classifier",
    "windows.pretrainer": "Pretrainer",
    "windows.regressor": "Regressor",
    "workflows.evaluating": "evaluate",
    "workflows.exporting": "export",
    "workflows.fitting": "fit_and_score",
    "workflows.inspection": "inspect",
    "workflows.predicting": "predict_files",
    "workflows.similarity": "similar",
    "workflows.sweeps": "sweep",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted([*_HOMES, "InputError", "nn"])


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
