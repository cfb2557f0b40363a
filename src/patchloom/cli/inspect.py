"""`patchloom inspect`."""

import json as json_module
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import patchloom
from patchloom.cli.options import FIRST_READING, SHAFT, Data, pick, shared
from patchloom.cli.terminal import check_picture, exit_if_unread
from patchloom.errors import InputError
from patchloom.scoring.tables import printable


@shared("join label group", FIRST_READING, SHAFT)
def inspect(
    data: Data,
    json: Annotated[bool, Option("--json", help="Print a line of JSON for each file.")] = False,
    plot: Annotated[Path | None, Option(help="Draw the signal and its spectra: .png, .svg or .pdf.")] = None,
    **options: Any,
) -> None:
    """Show what recordings hold, suggest a patch, and name a bearing's likely fault."""
    from patchloom.reading.files import find_recordings
    from patchloom.reading.options import ReadOptions
    from patchloom.reading.recordings import read_joined

    files, reading, unread = find_recordings(data), pick(options, FIRST_READING), []
    sources: list[object] = [read_joined(files, ReadOptions(**reading), data[0])] if options["join"] else [*files]
    if plot is not None:
        if len(sources) > 1:
            raise InputError(f"--plot draws one recording, but there are {len(sources):,}; name one, or give --join")
        check_picture(plot)
    for source in sources:
        try:
            found = patchloom.inspect(source, **pick(options, SHAFT, "label group"), **reading)
        except InputError as error:
            if len(sources) == 1:
                raise
            unread.append(str(error))
            continue
        print(json_module.dumps(found.to_dict()) if json else printable(f"{found}\n"), flush=True)
        if plot is not None:
            found.plot(plot)
    exit_if_unread(unread)
