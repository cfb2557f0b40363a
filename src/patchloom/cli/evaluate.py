"""`patchloom evaluate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import patchloom
from patchloom.cli.options import LABELLING, MACHINE, PRETRAINED, READING, Data, Model, load_model, pick, shared
from patchloom.cli.terminal import exit_if_unread, print_evaluation
from patchloom.scoring.tables import check_output


@shared("label group normal", PRETRAINED, READING, MACHINE, "precision device json report")
def evaluate(
    model: Model,
    data: Data,
    out: Annotated[Path | None, Option(help="Write each scored row to this file, the worst first.")] = None,
    **options: Any,
) -> None:
    """Score a model on data with known answers, beside a simple baseline."""
    from patchloom.scoring.reports import check_report

    check_report(options["report"])
    check_output(out, data)
    loaded = load_model(model, options, "model")
    result = patchloom.evaluate(loaded, data, **pick(options, LABELLING, READING, MACHINE))
    if out is not None:
        result.write_rows(out)
    print_evaluation(result, options["json"])
    if options["report"] is not None:
        result.report(options["report"], model)
    exit_if_unread(result.unread)
