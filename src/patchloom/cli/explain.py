"""`patchloom explain`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from patchloom.cli.options import MACHINE, READING, Data, Model, pick, shared
from patchloom.cli.terminal import counting_errors
from patchloom.scoring.tables import noting_errors, write_tables


@shared("", "rate dayfirst", MACHINE, "progress")
def explain(
    model: Model,
    data: Data,
    out: Annotated[Path, Option(help="The folder for the pictures.", show_default=False)],
    label: Annotated[str | None, Option(help="The class to explain. Default: the one predicted.")] = None,
    **options: Any,
) -> None:
    """Draw, for each photo or recording, which parts decided its answer."""
    from patchloom.workflows.explaining import explain_files

    rows = explain_files(model, data, out, label, options["progress"], **pick(options, READING, MACHINE))
    with counting_errors() as on_error:
        write_tables(noting_errors(rows, on_error), sys.stdout)
