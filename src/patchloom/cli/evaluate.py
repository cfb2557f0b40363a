"""`patchloom evaluate`."""

import typer

import patchloom
from patchloom.cli import options
from patchloom.cli.terminal import print_evaluation, tell


def evaluate(
    command: typer.Context,
    model: options.Model,
    data: options.Data,
    label: options.Label = None,
    group: options.Group = None,
    normal: options.Normal = None,
    channels: options.Channels = None,
    missing: options.Missing = None,
    time: options.Time = None,
    rate: options.Rate = None,
    dayfirst: options.DayFirst = None,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Score a model on data with known answers, beside a simple baseline."""
    loaded = patchloom.load(model, precision=precision, device=device)
    result = patchloom.evaluate(
        loaded,
        data,
        **options.given(label=label, group=group, normal=options.split_list(normal)),
        **options.reading(command.params),
    )
    print_evaluation(result, json)
    for cause in result.unread:
        tell(f"error: {cause}")
    if result.unread:
        raise typer.Exit(1)
