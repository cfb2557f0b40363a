"""A sensor model's answers for many cases, computed on the workers of an executor."""

from concurrent.futures import Executor
from typing import Any

import numpy as np

from patchloom.reading.files import find_recordings
from patchloom.reading.labelled.dataset import Dataset
from patchloom.runtime.workers import anywhere, distribute, in_parts
from patchloom.store.paths import are_paths, is_path


def on_workers(model: Any, method: str, X: Any, executor: Executor, folders_are_recordings: bool = False) -> Any:
    """What `model.method(X)` gives. One table or recording stays on one worker."""
    model.check_fitted()
    if is_path(X) and folders_are_recordings:
        parts = [anywhere(X)]
    elif are_paths(X):
        parts = in_parts(list(map(anywhere, X if folders_are_recordings else find_recordings(X))), 64)
    elif isinstance(X, Dataset):
        parts = [X.with_segments(rows) for rows in in_parts(X.segments, 4096)]
    elif (isinstance(X, list | tuple) or getattr(X, "ndim", 0) == 3) and len(X) and not np.isscalar(X[0]):
        parts = in_parts(X, 4096)
    else:
        parts = [X]
    first, *others = distribute(_call, (model, method), parts, executor)
    if isinstance(first, list):
        return [answer for part in (first, *others) for answer in part]
    return np.concatenate([first, *others]) if others else first


def _call(shared: tuple[Any, str], X: Any) -> Any:
    return getattr(*shared)(X)
