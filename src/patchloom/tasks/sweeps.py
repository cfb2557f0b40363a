"""`sweep`: one model for each patch, stride and tokenizer, all scored on the same held-out data."""

import time
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from patchloom.data.lengths import Length
from patchloom.data.readers.datasets import as_dataset
from patchloom.data.readers.options import as_list
from patchloom.errors import InputError, check_positive
from patchloom.feedback import note, tracked
from patchloom.patches import patch_grid
from patchloom.tasks.holdout import Fitter, Protocol

_SCORES = {"classifier": "accuracy", "regressor": "mae", "forecaster": "mse"}


def sweep(
    model: Any,
    data: Any,
    y: Any = None,
    groups: Any = None,
    *,
    patch: Sequence[Length],
    stride: Sequence[Length] = ("auto",),
    tokenizer: Sequence[str] = ("auto",),
    seeds: int = 3,
    test_groups: Sequence[Any] | None = None,
) -> pd.DataFrame:
    """Fit copies of an unfitted `model` on `data`, which is what its `fit` takes. A row for each combination.

    `attention` is the pairs of tokens compared, as a share of the most in the table. `spread` is the score's standard
    deviation over seeds. A combination that does not fit the data is left out, with a note.
    """
    if getattr(model, "kind", None) not in _SCORES:
        raise InputError("sweep takes a Classifier, a Regressor or a Forecaster")
    forecasts, name, rows, refusals = model.kind == "forecaster", _SCORES[model.kind], [], []
    if forecasts and test_groups is not None:
        raise InputError("a forecaster is tested on the end of each series, not on groups")
    data = model.history_in(data) if forecasts else as_dataset(data, y, groups)
    ways, count = list(product(*map(as_list, (patch, stride, tokenizer)))), int(np.ceil(check_positive("seeds", seeds)))
    for way in tracked(ways, len(ways), "Sweeping", model.progress):
        settings, scores, started = dict(zip(("patch", "stride", "tokenizer"), way, strict=True)), [], time.monotonic()
        try:
            for seed in range(count):
                template = clone(model).set_params(**settings, random_state=seed, progress=False)
                fitter = Fitter(template, Protocol(test_groups=test_groups, refit=False))
                result = fitter.forecasts(data) if forecasts else fitter.windows(data)
                scores.append(result[name])
        except InputError as error:
            refusals.append((way, error))
            continue
        fitted = fitter.model
        span = fitted.context_ if forecasts else fitted.window_
        rows.append(
            {
                "patch": fitted.patch_,
                "stride": fitted.stride_,
                "tokenizer": str(
                    fitted.architecture_.get("tokenizer", "events" if "max_tokens" in fitted.architecture_ else "bins")
                ),
                "duration_s": fitted.patch_ / (fitted.rate_ or np.nan),
                "tokens": fitted.architecture_.get("max_tokens")
                or patch_grid(span, fitted.patch_, fitted.stride_, "left")[0],
                "attention": np.nan,
                name: np.mean(scores),
                "spread": np.std(scores, ddof=1) if count > 1 else np.nan,
                "seconds": (time.monotonic() - started) / count,
            }
        )
    if not rows:
        raise refusals[0][1] if refusals else InputError("give at least one patch")
    for way, cause in refusals:
        note(f"patch {way[0]} with stride {way[1]} and tokenizer {way[2]} is left out: {cause}")
    note(f"scored on {result.split}. The best of several reads high: test it on other data before you quote it")
    table = pd.DataFrame(rows)
    return table.assign(attention=(table["tokens"] / table["tokens"].max()) ** 2)
