"""`patchloom inspect`."""

import json as json_module
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import patchloom
from patchloom.cli import options
from patchloom.cli.terminal import exit_if_unread, printable
from patchloom.errors import InputError
from patchloom.scoring.tables import check_picture


def inspect(
    command: typer.Context,
    data: options.Data,
    json: Annotated[bool, Option("--json", help="Print a line of JSON for each file.")] = False,
    plot: Annotated[Path | None, Option(help="Draw the signal with patch boundaries: .png, .svg or .pdf.")] = None,
    join: options.Join = False,
    label: options.Label = None,
    group: options.Group = None,
    channels: options.Channels = None,
    exclude: options.Exclude = None,
    missing: options.Missing = None,
    time: options.Time = None,
    rate: options.Rate = None,
    dayfirst: options.DayFirst = None,
    variable: options.Variable = None,
    value: options.Value = None,
    rpm: options.Rpm = None,
) -> None:
    """Show what recordings hold, and suggest a patch."""
    from patchloom.reading.files import find_recordings
    from patchloom.reading.options import ReadOptions
    from patchloom.reading.recordings import read_joined

    files, reading, unread = find_recordings(data), options.reading(command.params), []
    sources: list[object] = [read_joined(files, ReadOptions(**reading), data[0])] if join else [*files]
    if plot is not None:
        if len(sources) > 1:
            raise InputError(f"--plot draws one recording, but there are {len(sources):,}; name one, or give --join")
        check_picture(plot)
    for source in sources:
        try:
            found = patchloom.inspect(source, rpm=rpm, label=label, group=group, **reading)
        except InputError as error:
            if len(sources) == 1:
                raise
            unread.append(str(error))
            continue
        print(json_module.dumps(found.to_dict()) if json else printable(f"{found}\n"), flush=True)
        if plot is not None:
            found.plot(plot)
    exit_if_unread(unread)
