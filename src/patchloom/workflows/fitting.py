"""`fit_and_score`: from data to a model with a score on data that it did not train on."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Generic

import joblib
from sklearn.base import clone

from patchloom.errors import InputError
from patchloom.feedback import logger
from patchloom.models.loading import KINDS, class_of
from patchloom.reading.options import as_list
from patchloom.runtime.workers import is_follower, under_torchrun
from patchloom.scoring.evaluation import Evaluation
from patchloom.scoring.holdout import Fitter, Holdout, JobEstimator
from patchloom.store.folder import check_destination
from patchloom.store.resume import ResumeStore
from patchloom.version import __version__


@dataclass(frozen=True)
class FitResult(Generic[JobEstimator]):
    model: JobEstimator
    evaluation: Evaluation
    refitted_on: str | None  # such as "all the data"; None if `model` is the one that was scored


def fit_and_score(
    model: JobEstimator,
    data: Any,
    y: Any = None,
    groups: Any = None,
    *,
    test: Any = None,
    test_y: Any = None,
    test_groups: Sequence[Any] | None = None,
    folds: int | None = None,
    refit: bool | None = None,
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> FitResult[JobEstimator]:
    """Split the data, fit a copy of `model`, score it, and refit on all the data, as `patchloom fit` does.

    `data`, `y` and `groups` are what the model's `fit` takes, and `options` are those of `read_dataset`. To choose the
    split, give separate `test` data (with `test_y` if it needs labels), `test_groups` or `folds`. With `out` the model
    is saved there, Ctrl-C saves the best weights so far, and a script started by torchrun trains on all its workers.

    >>> import numpy as np, patchloom
    >>> X = np.sin([[np.arange(64) * speed + phase] for phase in range(12) for speed in (0.2, 0.8)])
    >>> fit_and_score(patchloom.Classifier(steps=20), X, ["slow", "fast"] * 12).evaluation["accuracy"]
    1.0
    """
    folder = None if out is None else Path(out)
    if folder is not None and not is_follower():
        check_destination(folder)
    fitter = fitter_for(model, options, separate_test=test is not None)
    training = fitter.read(data, y, groups)
    held_out = None if test is None else fitter.read(test, test_y, test=True)
    holdout = fitter.settled(
        training, Holdout(held_out, None if test_groups is None else as_list(test_groups), folds, refit)
    )
    together = folder is not None and under_torchrun()
    with _on_workers(fitter, folder, (training, holdout)) if together else _keeping_the_best(fitter, folder):
        evaluation, fitted = fitter.score(training, holdout), fitter.model
        assert fitted is not None
        if folder is not None and not is_follower():
            try:
                fitted.save(folder)
            except OSError as error:
                raise InputError(f"cannot write {folder}: {error.strerror or error}") from error
    if fitted.stopped_:
        evaluation.notes.append("the time limit cut training short")
    evaluation.members = getattr(fitted, "members_", None)
    return FitResult(fitted, evaluation, f"all the {fitter.trains_on}" if holdout.refits else None)


def fitter_for(model: JobEstimator, options: dict[str, Any], separate_test: bool = False) -> Fitter[JobEstimator, Any]:
    if getattr(model, "kind", None) not in KINDS or not hasattr(model, "fit"):
        raise InputError(f"expected a patchloom model to fit, such as Classifier(), not {type(model).__name__}")
    template = clone(model)
    if getattr(template, "init", None) is not None:
        template.init = template.source()  # so that it is loaded once
    return class_of(template.kind, "fitter")(template, options, separate_test)


@contextmanager
def _keeping_the_best(fitter: Fitter[Any, Any], out: Path | None) -> Iterator[None]:
    """Ctrl-C saves the best weights so far, but never over a finished model."""
    try:
        yield
    except KeyboardInterrupt:
        if out is not None and fitter.model is not None:
            beside = (Path(f"{out.resolve()}.interrupted-{number}") for number in count(1))
            out = next(path for path in beside if not path.exists()) if out.exists() else out
            fitter.model.stopped_ = "interrupted"
            fitter.model.save(out)
            logger.info(f"interrupted: the best weights so far are in {out}, marked as such")
        raise


@contextmanager
def _on_workers(fitter: Fitter[Any, Any], out: Any, data: object) -> Iterator[None]:
    """Join torchrun's other workers. The first alone keeps checkpoints, until the model is saved."""
    from patchloom.training.team import teamwork

    with teamwork(fitter.template.device) as team:
        params = fitter.template.get_params(deep=False) | {"progress": None}
        params["init"] = params.get("init") and params["init"].identity()
        team.agree_on(joblib.hash([params, data, team.size, __version__]))
        if team.rank:
            fitter.template.progress = False
            yield
        else:
            with ResumeStore(out, resume=True) as team.store:
                yield
