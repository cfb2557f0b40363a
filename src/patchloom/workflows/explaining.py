"""A picture of what decided the answer, for each photo or recording in some files."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from patchloom.errors import InputError
from patchloom.feedback import tracked
from patchloom.models.job import Model
from patchloom.models.loading import job_of
from patchloom.scoring.tables import Rows
from patchloom.store.atomic import check_writable


def explain_files(
    model: Model | str, paths: Sequence[str], out: Path, label: Any, progress: bool | None, **options: Any
) -> Iterator[Rows]:
    """Draw the pictures in the folder `out`, and give a row for each. A file that fails costs only its own row."""
    if out.is_file():
        raise InputError(f"--out {out} is a file; name a folder")
    check_writable(out)
    job = job_of(model).configured(options)
    if not (files := sorted({file for file in job.find_files(paths) if ".explained." not in file.name}, key=str)):
        raise InputError("these files are all explanations; name the photos themselves")
    job.check_explanation(label)
    root = os.path.commonpath([os.path.abspath(file.parent) for file in files])
    columns = dict.fromkeys(["path", *job.explanation_columns, "picture", "error"], "string")

    def row(source: str, given: Any, stem: str) -> tuple[Any, ...]:
        picture = out / f"{stem}.explained.{job.picture_suffix}"
        try:
            return source, *job.explain(given, label, picture), str(picture), None
        except InputError as error:
            return source, None, None, None, str(error)

    for file in tracked(files, len(files), "Explaining", progress):
        try:
            inputs = job.inputs_in(file, options)
        except InputError as error:
            yield Rows(columns, [(str(file), None, None, None, str(error))])
            continue
        for number, (source, given) in enumerate(inputs, 1):
            stem = os.path.relpath(file, root) + (f".{number}" if inputs[1:] else "")
            yield Rows(columns, [row(source, given, stem)])
