"""`patchloom optimize`, and `predict` and `embed` on photos."""

import json as json_module
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import patchloom
from patchloom.cli import options
from patchloom.cli.terminal import exit_if_unread, printable, tell
from patchloom.errors import InputError
from patchloom.scoring.tables import write_rows


def answer(
    model: Any, files: list[Path], out: Path | None, embed: bool, top_k: int, resume: bool, executor: Any
) -> None:
    from patchloom.store.journal import Journal

    columns = model.columns(embed, top_k)

    def compute(some: list[Path]) -> Iterator[Sequence[Any]]:
        return model.rows(some, embed, top_k, executor)

    if out is None:
        return write_with_errors(columns, compute(files), None, len(files))
    maker, error = model.identity(), list(columns).index("error")
    journal = Journal(out.with_name(f"{out.name}.partial"), [maker, model.precision, list(columns)], resume)
    finished = False
    try:
        rows = journal.rows(files, compute, failed=lambda row: row[error] is not None)
        write_with_errors(columns, rows, out, len(files), maker)
        finished = True
    except typer.Exit:
        finished = True
        raise
    except KeyboardInterrupt:
        tell(f"interrupted: the rows so far are in {journal.path}; add --resume to go on")
        raise
    finally:
        journal.close(finished)


def write_with_errors(
    columns: dict[str, str], rows: Iterator[Sequence[Any]], out: Path | None, count: int, maker: str | None = None
) -> None:
    failed, error = 0, list(columns).index("error")

    def noting_errors() -> Iterator[Sequence[Any]]:
        nonlocal failed
        for row in rows:
            if row[error] is not None:
                failed += 1
                tell(f"error: {row[error]}")
            yield row

    write_rows(columns, noting_errors(), out, maker)
    if failed:
        tell(f"{failed:,} of {count:,} files could not be read")
        raise typer.Exit(1)


def optimize(
    model: options.Model,
    photos: options.Data,
    out: options.ModelOut,
    agreement: Annotated[float, Option(help="The share of labels to keep; with no head, the mean cosine.")] = 0.97,
    time_limit: Annotated[float, Option(help="Seconds.")] = 300,
    progress: options.Progress = None,
    json: options.Json = False,
) -> None:
    """Make the fastest image model that keeps its answers on photos like these."""
    from patchloom.data.paths import IMAGE_SUFFIXES, find_files
    from patchloom.store.folder import check_destination

    check_destination(out)
    if out.exists() and Path(model).exists() and out.samefile(model):
        raise InputError(f"--out {out} is the model itself, whose exact weights would be lost; choose another folder")
    files = find_files(photos, IMAGE_SUFFIXES)
    result = patchloom.optimize(model, files, agreement, time_limit=time_limit, progress=progress)
    result.model.save(out)
    print(json_module.dumps(result.to_dict()) if json else printable(str(result)))
    tell(f"Saved {out}")
    exit_if_unread(result.unread)
