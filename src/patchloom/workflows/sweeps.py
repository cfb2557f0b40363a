"""`sweep`: one model for each patch, stride and tokenizer, all scored on the same held-out data."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone

from patchloom.data.lengths import Length
from patchloom.errors import InputError, check_positive
from patchloom.feedback import note, tracked
from patchloom.reading.labelled.datasets import as_dataset
from patchloom.reading.options import as_list
from patchloom.runtime.workers import spread
from patchloom.scoring.holdout import Fitter, Protocol

_SCORES = {"classifier": "accuracy", "regressor": "mae", "forecaster": "mse"}
_ONE_FIT = threading.Lock()  # torch has one generator for all of a process's threads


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
    executor: Executor | None = None,
) -> pd.DataFrame:
    """Fit copies of an unfitted `model` on `data`, which is what its `fit` takes. A row for each combination.

    `attention` is the pairs of tokens compared, as a share of the most in the table. `spread` is the score's standard
    deviation over seeds. A combination that does not fit the data is left out, with a note.
    An `executor` shares the fits among its workers.
    """
    if getattr(model, "kind", None) not in _SCORES:
        raise InputError("sweep takes a Classifier, a Regressor or a Forecaster")
    forecasts, rows, refusals = model.kind == "forecaster", [], []
    if forecasts and test_groups is not None:
        raise InputError("a forecaster is tested on the end of each series, not on groups")
    data = model.history_in(data) if forecasts else as_dataset(data, y, groups)
    ways, count = list(product(*map(as_list, (patch, stride, tokenizer)))), int(np.ceil(check_positive("seeds", seeds)))
    trials = list(product(ways, range(count)))
    results = spread(_trial, (model, data, test_groups), trials, executor)
    results = tracked(results, len(trials), "Sweeping", model.progress)
    for way in ways:
        runs: list[Any] = list(islice(results, count))
        if errors := [run for run in runs if isinstance(run, InputError)]:
            refusals.append((way, errors[0]))
            continue
        scores, split = [run.score for run in runs], runs[0].split
        figures = {_SCORES[model.kind]: np.mean(scores), "spread": np.std(scores, ddof=1) if count > 1 else np.nan}
        rows.append(runs[0].layout | {"attention": 0.0} | figures | {"seconds": np.mean([run.seconds for run in runs])})
    next(results, None)  # which ends the progress bar
    if not rows:
        raise refusals[0][1] if refusals else InputError("give at least one patch")
    for way, cause in refusals:
        note(f"patch {way[0]} with stride {way[1]} and tokenizer {way[2]} is left out: {cause}")
    note(f"scored on {split}. The best of several reads high: test it on other data before you quote it")
    table = pd.DataFrame(rows)
    return table.assign(attention=(table["tokens"] / table["tokens"].max()) ** 2)


class _Trial(NamedTuple):
    layout: dict[str, Any]
    score: float
    seconds: float
    split: str | None


def _trial(shared: tuple[Any, Any, Any], trial: tuple[tuple[Any, ...], int]) -> _Trial | InputError:
    (model, data, test_groups), ((patch, stride, tokenizer), seed) = shared, trial
    template = clone(model).set_params(
        patch=patch, stride=stride, tokenizer=tokenizer, random_state=seed, progress=False
    )
    with _ONE_FIT:
        started = time.monotonic()
        try:
            fitter = Fitter(template, Protocol(test_groups=test_groups, refit=False))
            result = fitter.forecasts(data) if model.kind == "forecaster" else fitter.windows(data)
        except InputError as error:
            return error
    fitted, own = fitter.model, fitter.model.architecture_
    layout = {
        "patch": fitted.patch_,
        "stride": fitted.stride_,
        "tokenizer": str(own.get("tokenizer", "events" if "max_tokens" in own else "bins")),
        "duration_s": fitted.patch_ / (fitted.rate_ or np.nan),
        "tokens": own.get("max_tokens") or fitted.tokens_,
    }
    return _Trial(layout, result[_SCORES[model.kind]], time.monotonic() - started, result.split)
