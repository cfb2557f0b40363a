"""`patchloom predict` and `patchloom embed`: run a model over files and write its rows."""

from typing import Annotated

import typer

import patchloom
from patchloom.cli import options, photos
from patchloom.errors import InputError, check_choice, listed
from patchloom.scoring.tables import check_output


def predict(
    command: typer.Context,
    model: options.Model,
    data: options.Data,
    out: options.Out = None,
    per: options.Per = "auto",
    top_k: Annotated[int, typer.Option(help="For photos: this many labels, in further columns.")] = 1,
    quantiles: Annotated[
        str | None, typer.Option(help="For a forecaster: these levels, such as '0.1,0.5,0.9'.")
    ] = None,
    future: Annotated[
        str | None, typer.Option(help="For a forecaster: a table with the coming values of its known covariates.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on where a run with this --out stopped.")] = False,
    dask: options.Dask = None,
    join: options.Join = False,
    channels: options.Channels = None,
    missing: options.Missing = None,
    time: options.Time = None,
    rate: options.Rate = None,
    dayfirst: options.DayFirst = None,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    progress: options.Progress = None,
) -> None:
    """Label photos, label, measure or watch recordings, or forecast past the end of a series."""
    from patchloom.runtime.workers import dask_executor

    check_output(out, [*data, *filter(None, [future])])
    if resume and out is None:
        raise InputError("--resume needs --out, the file that was being written")
    loaded, embed = patchloom.load(model, precision=precision, device=device), command.info_name == "embed"
    if (quantiles or future) and loaded.kind != "forecaster":
        raise InputError(f"--{'quantiles' if quantiles else 'future'} is for a forecaster")
    check_choice("--per", per, ("auto", *(("step", "event") if loaded.kind == "detector" else ("window", "case"))))
    files, reading = options.files_for(loaded, data), options.reading(command.params)
    check_output(out, files)
    if loaded.kind == "image":
        if reading or join:
            raise InputError(f"--{listed(reading or ['join'])} is for recordings, but this is an image model")
        loaded.progress = progress
        with dask_executor(dask) as executor:
            photos.answer(loaded, sorted(files, key=str), out, embed, top_k, resume, executor)
        return
    if top_k != 1:
        raise InputError(f"--top-k is for image models, but this is a {loaded.kind}")
    from patchloom.forecasting.forecasts import as_levels
    from patchloom.workflows import predicting as recordings

    levels, joined = as_levels(options.split_list(quantiles)) if quantiles else None, data[0] if join else None
    several = len(files) > 1 and not join
    job = recordings.Job(loaded, loaded.reading() | reading, per, embed, out, joined, levels, future, several)
    with dask_executor(dask) as executor:
        recordings.answer(job, files, executor, resume)
