"""`patchloom explain`."""

import os
from collections.abc import Iterator
from itertools import chain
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
    from patchloom.reading.options import ReadOptions
    from patchloom.reading.recordings import as_recordings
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

    def inputs(file: Path) -> list[tuple[str, Any]]:
        """A file is read as `predict` reads it, so it may list or hold several recordings."""
        if photos:
            return [(str(file), file)]
        reading = options.reading(command.params)
        if loaded.kind == "forecaster":
            return [(own.source, own) for own in as_recordings(file, ReadOptions(**loaded.reading() | reading))]
        cases = loaded.cases(file, **reading)
        parts = [cases.with_segments(rows) for _, rows in cases.segments.groupby("recording")]
        return [(part.recordings[0].source, part) for part in parts]

    def rows_of(file: Path) -> Iterator[tuple[Any, ...]]:
        try:
            found = inputs(file)
        except InputError as error:
            yield str(file), None, None, None, str(error)
            return
        for number, (source, given) in enumerate(found, 1):
            stem = os.path.relpath(file, root) + (f".{number}" if found[1:] else "")
            yield row(source, given, out / f"{stem}.explained.{'jpg' if photos else 'png'}")

    def row(source: str, given: Any, picture: Path) -> tuple[Any, ...]:
        try:
            why = loaded.explain(given, label)
        except InputError as error:
            return source, None, None, None, str(error)
        why.save(picture)
        cells = (
            (why.label, why.probability and round(why.probability, 6))
            if photos
            else (why.answer, why.channels.index[0])
        )
        return source, *cells, str(picture), None

    rows = chain.from_iterable(map(rows_of, tracked(files, len(files), "Explaining", progress)))
    write_with_errors(dict.fromkeys(names, "string"), rows, None, len(files))
