"""`patchloom sweep`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import patchloom
from patchloom.cli import options
from patchloom.errors import InputError, check_choice
from patchloom.scoring.tables import check_output, check_picture, write_tables

_MODELS = {"classify": "Classifier", "regress": "Regressor", "forecast": "Forecaster"}


def sweep(
    command: typer.Context,
    data: options.Data,
    patch: Annotated[str, Option(help="Patch lengths: '5,10,25' or '0.1s,0.5s'.", show_default=False)],
    stride: Annotated[str, Option(help="Strides; auto is no overlap.")] = "auto",
    tokenizer: Annotated[str, Option(help="Tokenizers: 'linear,conv'.")] = "auto",
    task: Annotated[
        str, Option(help="classify, regress or forecast; auto forecasts if there is a --horizon.")
    ] = "auto",
    seeds: Annotated[int, Option(help="Fits for each combination.")] = 3,
    out: options.Out = None,
    plot: Annotated[Path | None, Option(help="Draw score against patch: .png, .svg or .pdf.")] = None,
    label: options.Label = None,
    group: options.Group = None,
    classes: options.Classes = None,
    background: options.Background = None,
    test_groups: options.TestGroups = None,
    window: Annotated[str | None, Option(help="As for fit.")] = None,
    hop: Annotated[str | None, Option(help="As for fit.")] = None,
    horizon: Annotated[str | None, Option(help="As for fit.")] = None,
    context: Annotated[str | None, Option(help="As for fit.")] = None,
    targets: options.Targets = None,
    known: options.Known = None,
    series: options.Series = None,
    size: Annotated[str | None, Option(help="As for fit.")] = None,
    steps: Annotated[str | None, Option(help="As for fit.")] = None,
    channels: options.Channels = None,
    exclude: options.Exclude = None,
    missing: options.Missing = None,
    time: options.Time = None,
    rate: options.Rate = None,
    dayfirst: options.DayFirst = None,
    rpm: options.Rpm = None,
    dask: options.Dask = None,
    device: options.Device = "auto",
    progress: options.Progress = None,
) -> None:
    """Compare patch lengths, strides and tokenizers on held-out data."""
    from patchloom.runtime.workers import dask_executor

    check_choice("--task", task, ("auto", *_MODELS))
    check_output(out, data)
    check_picture(plot)
    model = getattr(patchloom, _MODELS[task if task != "auto" else "forecast" if horizon else "classify"])()
    names = "window", "hop", "horizon", "context", "size", "steps", "rate", "rpm", "device", "progress", "series"
    roles = {"targets": options.split_list(targets), "known": options.split_list(known)}
    settings = options.given(**{name: command.params[name] for name in names}, **roles)
    labelling = options.given(label=label, group=group, classes=options.list_or_mapping(classes), background=background)
    forecasts = model.kind == "forecaster"
    if unused := sorted(set(settings) - set(model.get_params())) + list(labelling if forecasts else ()):
        raise InputError(f"--{unused[0]} is not for a {model.kind}")
    model.set_params(**settings)
    reading = options.reading(command.params)
    loaded = model.history_in(data, **reading) if forecasts else patchloom.read_dataset(data, **labelling, **reading)
    lists: dict[str, Any] = {
        name: options.split_list(command.params[name]) for name in ("patch", "stride", "tokenizer", "test_groups")
    }
    with dask_executor(dask) as executor:
        table = patchloom.sweep(model, loaded, seeds=seeds, executor=executor, **lists)
    write_tables([table.map(lambda cell: float(f"{cell:.4g}") if isinstance(cell, float) else cell)], out)
    if plot is not None:
        from patchloom.scoring.plots import plot_sweep

        plot_sweep(table, plot)
