"""`patchloom similar`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import patchloom
from patchloom.cli.options import Data, Model, pick, shared
from patchloom.cli.terminal import exit_if_unread
from patchloom.scoring.tables import check_output, write_tables


@shared("out precision device")
def similar(
    model: Model,
    query: Data,
    index: Annotated[Path, Option(help="A Parquet file that embed wrote with this model.", show_default=False)],
    top_k: Annotated[int, Option(help="How many rows for each query.")] = 10,
    **options: Any,
) -> None:
    """Find the photos or recordings that are most like these."""
    from patchloom.models.loading import job_of

    loaded = patchloom.load(model, **pick(options, "precision device"))
    files = job_of(loaded).find_files(query)
    check_output(options["out"], [index, *files])
    write_tables([table := patchloom.similar(loaded, files, index, top_k)], options["out"] or sys.stdout)
    exit_if_unread(table["error"].dropna().tolist())
