"""`patchloom predict` and `patchloom embed`: run a model over files and write its rows."""

import sys
from typing import Annotated, Any

import typer
from typer import Option

import patchloom
from patchloom.cli.options import MACHINE, PRETRAINED, READING, Data, Model, load_model, pick, shared
from patchloom.cli.terminal import counting_errors
from patchloom.runtime.workers import dask_executor
from patchloom.scoring.tables import check_output


@shared("out", "dask join", PRETRAINED, READING, MACHINE, "precision device progress")
def predict(
    command: typer.Context,
    model: Model,
    data: Data,
    per: Annotated[str, Option(help="A row per 'window' or 'case'; for a detector, per 'event' or 'step'.")] = "auto",
    top_k: Annotated[int, Option(help="For photos: this many labels, in further columns.")] = 1,
    quantiles: Annotated[str | None, Option(help="For numbers or forecasts: levels such as '0.1,0.5,0.9'.")] = None,
    future: Annotated[str | None, Option(help="For a forecaster: a table of its known covariates to come.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on where a run with this --out stopped.")] = False,
    **options: Any,
) -> None:
    """Label photos, label, measure or watch recordings, or forecast past the end of a series."""
    check_output(options["out"], data)  # before a model is downloaded
    loaded = load_model(model, options)
    chosen = pick(command.params, "per top_k quantiles future resume join progress", READING, MACHINE)
    with dask_executor(options["dask"]) as executor, counting_errors() as on_error:
        out, embed = options["out"] or sys.stdout, command.info_name == "embed"
        patchloom.predict_files(loaded, data, out, embed=embed, executor=executor, on_error=on_error, **chosen)
