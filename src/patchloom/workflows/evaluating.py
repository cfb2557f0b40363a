"""`evaluate`: a model's score on data with known answers."""

import os
from typing import Any

from patchloom.models.job import Model
from patchloom.models.loading import job_of
from patchloom.scoring.evaluation import Evaluation


def evaluate(
    model: Model | str | os.PathLike[str], data: Any, y: Any = None, groups: Any = None, **options: Any
) -> Evaluation:
    """Score a model beside a simple baseline.

    `data` is what `fit` takes. Files are read as the training files were, unless `options` say otherwise. For an
    image model it is a folder per class, a manifest, or images with `y`. For a detector, `y` or a label column marks
    the faults, and `normal` names the labels that are not faults.
    """
    job = job_of(model).configured(options)
    result = job.evaluate(data, y, groups, options)
    result.members = getattr(job.model, "members_", None)
    return result
