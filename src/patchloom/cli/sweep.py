"""`patchloom sweep`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import patchloom
from patchloom.cli.options import LABELLING, READING, Data, pick, shared, split_list
from patchloom.cli.terminal import check_picture
from patchloom.errors import InputError, check_choice
from patchloom.runtime.workers import dask_executor
from patchloom.scoring.tables import check_output, write_tables

_MODELS = {"classify": "Classifier", "regress": "Regressor", "forecast": "Forecaster"}
_SETTINGS = "window hop horizon context targets known series members size steps rpm device progress"


@shared("out label group classes background test_groups", _SETTINGS, READING, "exclude dask")
def sweep(
    data: Data,
    patch: Annotated[str, Option(help="Patch lengths: '5,10,25' or '0.1s,0.5s'.", show_default=False)],
    stride: Annotated[str, Option(help="Strides; auto is no overlap.")] = "auto",
    tokenizer: Annotated[str, Option(help="Tokenizers: 'linear,conv'.")] = "auto",
    task: Annotated[str, Option(help="classify, regress or forecast. auto forecasts if given --horizon.")] = "auto",
    seeds: Annotated[int, Option(help="Fits for each combination.")] = 3,
    plot: Annotated[Path | None, Option(help="Draw score against patch: .png, .svg or .pdf.")] = None,
    **options: Any,
) -> None:
    """Compare patch lengths, strides and tokenizers on held-out data."""
    from patchloom.workflows.sweeps import plot_sweep

    check_choice("--task", task, ("auto", *_MODELS))
    check_output(options["out"], data)
    check_picture(plot)
    settings = {name: value for name, value in pick(options, _SETTINGS, "rate").items() if value != "auto"}
    task = task if task != "auto" else "forecast" if "horizon" in settings else "classify"
    model = getattr(patchloom, _MODELS[task])()
    if unused := sorted(set(settings) - set(model.get_params())):
        raise InputError(f"--{unused[0]} is not for a {model.kind}")
    chosen = {"patch": split_list(patch), "stride": split_list(stride), "tokenizer": split_list(tokenizer)}
    chosen |= pick(options, LABELLING, READING, "exclude test_groups")
    with dask_executor(options["dask"]) as executor:
        table = patchloom.sweep(model.set_params(**settings), data, seeds=seeds, executor=executor, **chosen)
    rounded = table.map(lambda cell: float(f"{cell:.4g}") if isinstance(cell, float) else cell)
    write_tables([rounded], options["out"] or sys.stdout)
    if plot is not None:
        plot_sweep(table, plot)
