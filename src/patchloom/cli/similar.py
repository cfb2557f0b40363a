"""`patchloom similar`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import patchloom
from patchloom.cli import options
from patchloom.cli.terminal import exit_if_unread
from patchloom.scoring.tables import check_output, write_tables


def similar(
    model: options.Model,
    query: options.Data,
    index: Annotated[Path, Option(help="A Parquet file that embed wrote with this model.", show_default=False)],
    top_k: Annotated[int, Option(help="How many rows for each query.")] = 10,
    out: options.Out = None,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
) -> None:
    """Find the photos or recordings that are most like these."""

    loaded = patchloom.load(model, precision=precision, device=device)
    files = options.files_for(loaded, query)
    check_output(out, [index, *files])
    write_tables([table := patchloom.similar(loaded, files, index, top_k)], out)
    exit_if_unread(table["error"].dropna().tolist())
