"""`patchloom evaluate`."""

import typer

import patchloom
from patchloom.cli import options
from patchloom.cli.terminal import exit_if_unread, print_evaluation
from patchloom.scoring.tables import check_report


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
    report: options.Report = None,
) -> None:
    """Score a model on data with known answers, beside a simple baseline."""
    check_report(report)
    loaded = patchloom.load(model, precision=precision, device=device)
    result = patchloom.evaluate(
        loaded,
        data,
        **options.given(label=label, group=group, normal=options.split_list(normal)),
        **options.reading(command.params),
    )
    print_evaluation(result, json)
    if report is not None:
        result.report(report, model)
    exit_if_unread(result.unread)
