"""`patchloom explain`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import patchloom
from patchloom.cli import options
from patchloom.cli.photos import write_with_errors
from patchloom.errors import InputError


def explain(
    command: typer.Context,
    model: options.Model,
    data: options.Data,
    out: Annotated[Path, Option(help="The folder for the pictures.", show_default=False)],
    label: Annotated[str | None, Option(help="The class to explain. Default: each input's own.")] = None,
    rate: options.Rate = None,
    dayfirst: options.DayFirst = None,
    progress: options.Progress = None,
) -> None:
    """Draw, for each photo or recording, which parts decided its answer."""
    from patchloom.feedback import tracked
    from patchloom.store.atomic import check_writable

    if out.is_file():
        raise InputError(f"--out {out} is a file; name a folder")
    check_writable(out)
    loaded = patchloom.load(model)
    photos = loaded.kind == "image"
    found = options.files_for(loaded, data)
    files = sorted({file for file in found if ".explained." not in file.name}, key=str)
    if not files:
        raise InputError("these files are all explanations; name the photos themselves")
    if photos:  # a bad model or label is refused once, not for each photo
        loaded.outcomes([])
        if label is not None:
            loaded.class_index(label)
    root = os.path.commonpath([os.path.abspath(file.parent) for file in files])
    names = ["path", *(["label", "probability"] if photos else ["answer", "channel"]), "picture", "error"]

    def row(file: Path) -> tuple[Any, ...]:
        picture = out / f"{os.path.relpath(file, root)}.explained.{'jpg' if photos else 'png'}"
        try:
            given = file if photos else patchloom.read(file, **loaded.reading() | options.reading(command.params))
            why = loaded.explain(given, label)
        except InputError as error:
            return str(file), None, None, None, str(error)
        why.save(picture)
        cells = (
            (why.label, why.probability and round(why.probability, 6))
            if photos
            else (why.answer, why.channels.index[0])
        )
        return str(file), *cells, str(picture), None

    rows = tracked(map(row, files), len(files), "Explaining", progress)
    write_with_errors(dict.fromkeys(names, "string"), rows, None, len(files))
