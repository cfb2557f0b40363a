"""`patchloom evaluate`."""

from typing import Any

import patchloom
from patchloom.cli.options import LABELLING, READING, Data, Model, pick, shared
from patchloom.cli.terminal import exit_if_unread, print_evaluation


@shared("label group normal", READING, "precision device json report")
def evaluate(model: Model, data: Data, **options: Any) -> None:
    """Score a model on data with known answers, beside a simple baseline."""
    from patchloom.scoring.reports import check_report

    check_report(options["report"])
    loaded = patchloom.load(model, **pick(options, "precision device"))
    result = patchloom.evaluate(loaded, data, **pick(options, LABELLING, READING))
    print_evaluation(result, options["json"])
    if options["report"] is not None:
        result.report(options["report"], model)
    exit_if_unread(result.unread)
