"""`predict_files`: a model's rows for any number of files, in bounded memory."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from patchloom.errors import InputError
from patchloom.feedback import logger, note
from patchloom.models.job import Model, Request
from patchloom.models.loading import job_of
from patchloom.scoring.tables import as_frame, check_output, noting_errors, write_tables
from patchloom.store.paths import is_path
from patchloom.store.resume import ResumeStore

if TYPE_CHECKING:
    import pandas as pd


def predict_files(
    model: Model | str | os.PathLike[str],
    paths: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str] | TextIO | None = None,
    *,
    embed: bool = False,
    per: str = "auto",
    top_k: int = 1,
    quantiles: Sequence[float] | None = None,
    future: Any = None,
    join: bool = False,
    resume: bool = False,
    executor: Executor | None = None,
    progress: bool | None = None,
    on_error: Callable[[str], object] = note,
    **options: Any,
) -> "pd.DataFrame | None":
    """Run a model over files, folders and globs, as `patchloom predict` and `patchloom embed` do.

    Without `out` the rows are returned as one table. Otherwise they are written as they come: to a .csv, .parquet or
    .jsonl file, or as CSV to an open file. With a file name, `resume` goes on where an earlier call stopped. A photo
    that cannot be read gets its `error` in its row, and in a call to `on_error`. `options` are those of `read`.
    """
    given: list[Any] = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    target = Path(out).expanduser() if isinstance(out, str | os.PathLike) else None
    check_output(target, [*given, *filter(is_path, [future])])
    if resume and target is None:
        raise InputError("resume needs out, the file that was being written")
    if not given or not all(map(is_path, given)):
        raise InputError("predict_files takes names of files or folders; for data in memory, use the model's predict")
    job = job_of(model).configured(options)
    files = job.find_files(given)
    check_output(target, files)
    joined, several = str(given[0]) if join else None, len(files) > 1 and not join
    job.check(request := Request(options, embed, per, top_k, quantiles, future, joined, several, target, progress))
    with nullcontext() if target is None else ResumeStore(target, resume) as store:
        try:
            tables = noting_errors(job.tables(files, request, store, executor), on_error)
            if out is None:
                return as_frame(tables)
            write_tables(tables, target or out, job.model.identity)  # type: ignore[arg-type]
        except KeyboardInterrupt:
            if store is not None and store.has_parts:
                logger.info(f"interrupted: the rows so far are in {store.path}; add --resume to go on")
            raise
    return None
