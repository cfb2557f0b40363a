"""`sweep`: one model for each patch, stride and tokenizer, all scored on the same held-out data."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from patchloom.data.lengths import Length
from patchloom.errors import InputError, check_positive
from patchloom.feedback import note, tracked
from patchloom.models.sensor import SensorModel
from patchloom.reading.options import as_list
from patchloom.runtime.workers import distribute
from patchloom.scoring.holdout import Holdout
from patchloom.scoring.plots import drawing
from patchloom.workflows.fitting import fitter_for

_ONE_FIT = threading.Lock()  # torch has one generator for all of a process's threads


def sweep(
    model: SensorModel[Any],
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
    **options: Any,
) -> pd.DataFrame:
    """Fit copies of an unfitted `model` on `data`, which is what its `fit` takes. A row for each combination.

    `attention` is the pairs of tokens compared, as a share of the most in the table. `spread` is the score's standard
    deviation over seeds. A combination that does not fit the data is left out, with a note.
    An `executor` shares the fits among its workers, and `options` are those of `read_dataset`.
    """
    fitter, rows, refusals = fitter_for(model, options), [], []
    score, data = fitter.sweep_score, fitter.read(data, y, groups)
    ways, count = list(product(*map(as_list, (patch, stride, tokenizer)))), int(np.ceil(check_positive("seeds", seeds)))
    trials = list(product(ways, range(count)))
    results = distribute(_trial, (fitter.template, data, test_groups), trials, executor)
    results = tracked(results, len(trials), "Sweeping", model.progress)
    for way in ways:
        runs: list[Any] = list(islice(results, count))
        if errors := [run for run in runs if isinstance(run, InputError)]:
            refusals.append((way, errors[0]))
            continue
        scores, split = [run.score for run in runs], runs[0].split
        figures = {score: np.mean(scores), "spread": np.std(scores, ddof=1) if count > 1 else np.nan}
        seconds = np.mean([run.seconds for run in runs])
        rows.append(runs[0].settings | {"attention": 0.0} | figures | {"seconds": seconds})
    next(results, None)  # which ends the progress bar
    if not rows:
        raise refusals[0][1] if refusals else InputError("give at least one patch")
    for way, cause in refusals:
        note(f"patch {way[0]} with stride {way[1]} and tokenizer {way[2]} is left out: {cause}")
    note(f"scored on {split}. The best of several reads high: test it on other data before you quote it")
    table = pd.DataFrame(rows)
    return table.assign(attention=(table["tokens"] / table["tokens"].max()) ** 2)


class _Trial(NamedTuple):
    settings: dict[str, Any]
    score: float
    seconds: float
    split: str | None


def _trial(shared: tuple[Any, Any, Any], trial: tuple[tuple[Any, ...], int]) -> _Trial | InputError:
    (template, data, test_groups), ((patch, stride, tokenizer), seed) = shared, trial
    fitter = fitter_for(template, {})
    fitter.template.set_params(patch=patch, stride=stride, tokenizer=tokenizer, random_state=seed, progress=False)
    with _ONE_FIT:
        started = time.monotonic()
        try:
            result = fitter.score(data, Holdout(test_groups=test_groups, refit=False))
        except InputError as error:
            return error
    model = cast(SensorModel[Any], fitter.model)
    name = model.predictor_.state.layout.architecture.tokenizer if tokenizer == "auto" else tokenizer
    settings = {"patch": model.patch_, "stride": model.stride_, "tokenizer": str(name)}
    settings |= {"duration_s": model.patch_ / (model.rate_ or np.nan), "tokens": model.tokens_}
    return _Trial(settings, result[fitter.sweep_score], time.monotonic() - started, result.split)


def plot_sweep(table: pd.DataFrame, path: Path) -> None:
    score, timed = table.columns[-3], table["duration_s"].notna().all()
    along = "duration_s" if timed else "patch"
    overlaps = np.where(table["stride"] < table["patch"], ", overlapping", "")
    with drawing(path, 10, 3.8) as figure:
        scores, costs = figure.subplots(1, 2, sharex=True)
        for name, rows in table.sort_values(along).groupby(table["tokenizer"] + overlaps):
            scores.errorbar(rows[along], rows[score], rows["spread"].fillna(0), marker="o", capsize=3, label=name)
            costs.plot(rows[along], rows["seconds"], marker="o")
        for axes, name in (scores, score), (costs, "seconds to fit and score"):
            axes.set(xscale="log", xlabel=f"patch ({'seconds' if timed else 'samples'})", ylabel=name)
            axes.set_xticks(ticks := table[along].unique(), [f"{tick:.3g}" for tick in ticks])
            axes.minorticks_off()
            axes.grid(alpha=0.3)
        scores.legend()
