"""`predict` and `embed` on recordings: a few files at a time, here or on workers."""

import hashlib
import io
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from patchloom.cli.terminal import tell
from patchloom.errors import InputError
from patchloom.feedback import note
from patchloom.forecasting.forecasts import tabulate
from patchloom.models.sensor import joined_rows
from patchloom.reading.formats.physionet import record_files
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.options import ReadOptions
from patchloom.reading.pieces import LARGE_BYTES, is_large, stored_bytes
from patchloom.reading.recordings import as_recordings, last_piece, read_joined
from patchloom.runtime.workers import anywhere, as_given, part_size, spread
from patchloom.scoring.tables import check_output, write_tables
from patchloom.store.journal import stamp
from patchloom.store.resume import ResumeStore

_PART_BYTES, _PART_FILES = LARGE_BYTES // 4, 256


@dataclass(frozen=True)
class Job:
    model: Any
    reading: dict[str, Any]
    per: str
    embed: bool
    out: Path | None
    joined: str | None  # the name of the one recording that the files make
    levels: np.ndarray | None
    future: str | None
    several: bool

    def tables(self, files: list[Path]) -> Iterator[pd.DataFrame]:
        """The rows of a few files, or of one large file in pieces."""
        model, settings = self.model, ReadOptions(**self.reading)
        joined = [read_joined(files, settings, self.joined)] if self.joined else None
        if model.kind == "forecaster":
            yield from (self._forecast(file, joined, settings) for file in files[: 1 if joined else None])
        elif not joined and is_large(file := files[0]) and not model.schema_.coding:
            if self.embed or self.per == "case":
                raise InputError(f"{file} is too large to hold, so it is answered window by window, with no embedding")
            by_event = model.kind == "detector" and self.per != "step"
            tables = [model.alarms(file, **self.reading)] if by_event else model.rows_in_pieces(file, **self.reading)
            yield from (_named(table, file) for table in tables)
        else:
            data = Dataset(joined) if joined else model.cases(files, **self.reading)
            check_output(self.out, [recording.source for recording in data.recordings])  # those that a manifest names
            if model.kind == "detector":
                answer = model.annotate if self.per == "step" else model.alarms
                yield from (_named(answer(recording), recording.source) for recording in data.recordings)
                return
            short = bool(model.schema_.coding) or max(map(len, data.recordings)) <= 2 * model.window_
            per_case = self.per == "case" or (self.per == "auto" and (data.listed or (model.whole_cases_ and short)))
            table = model.table(data, not per_case, self.embed)
            table.attrs = {"per_case": per_case}
            yield table

    def _forecast(self, file: Path, joined: Any, settings: ReadOptions) -> pd.DataFrame:
        if joined or self.model.series is not None:
            recordings, before = joined or as_recordings(file, settings), 0.0
        else:
            recording, before = last_piece(file, settings)
            recordings = [recording]
        table = tabulate(self.model, recordings, self.future, self.levels)
        table = table.set_axis(table.index + before) if before else table
        table = table.rename_axis([name or "time" for name in table.index.names]).reset_index(allow_duplicates=True)
        return _named(table, file) if self.several else table


def answer(job: Job, files: list[Path], executor: Executor | None, resume: bool) -> None:
    if job.embed and job.model.kind in ("forecaster", "detector"):
        raise InputError(f"a {job.model.kind} has no embedding; embed with a classifier, a regressor or an image model")
    parts, identity = [files] if job.joined else list(_parts(files, executor is not None)), job.model.identity()
    progress = None
    if job.out is not None and len(parts) > 1:
        settings = identity, job.reading, job.embed, job.levels, job.future and stamp(Path(job.future))
        progress = ResumeStore(job.out, _digest(settings), resume)
        if resume:
            note(f"going on after {len(progress):,} of {len(parts):,} parts")
    try:
        write_tables(_alike(job, parts, executor, progress), job.out, identity)
    except KeyboardInterrupt:
        if progress is not None:
            tell(f"interrupted: the rows so far are in {progress.folder}; add --resume to go on")
        raise
    if progress is not None:
        progress.finish()


def _parts(files: list[Path], for_workers: bool) -> Iterator[list[Path]]:
    """Runs of files that fit in memory together. A large file is alone."""
    most, part, total = part_size(len(files), _PART_FILES) if for_workers else _PART_FILES, list[Path](), 0
    for file in files:
        size = stored_bytes(file)
        if part and (total + size > _PART_BYTES or len(part) == most):
            yield part
            part, total = [], 0
        part.append(file)
        total += size
    yield part


def _alike(
    job: Job, parts: list[list[Path]], executor: Executor | None, progress: ResumeStore | None
) -> Iterator[pd.DataFrame]:
    """By default each case gets a row only if that suits every part; else all get a row for each window."""
    if job.per == "auto" and job.model.kind not in ("forecaster", "detector") and len(parts) > 1:
        # The first part goes alone, since it usually settles the matter.
        tables = chain(_tables(job, parts[:1], executor, progress), _tables(job, parts[1:], executor, progress))
        small = not any(is_large(part[0]) for part in parts)
        cases = list(takewhile(lambda table: table.attrs.get("per_case"), tables)) if small else []
        if len(cases) == len(parts):
            return iter(cases)
        job = replace(job, per="window")
    return _tables(job, parts, executor, progress)


def _tables(
    job: Job, parts: list[list[Path]], executor: Executor | None, progress: ResumeStore | None
) -> Iterator[pd.DataFrame]:
    names = ["" if progress is None else _digest([job.per, *map(_stamps, part)]) for part in parts]
    done = {name for name in names if progress is not None and progress.path(name).is_file()}
    left = (list(map(anywhere, part)) for part, name in zip(parts, names, strict=True) if name not in done)
    remote = spread(_whole, replace(job, out=anywhere(job.out), future=anywhere(job.future)), left, executor)
    for part, name in zip(parts, names, strict=True):
        if progress is not None and name in done:
            yield pd.read_parquet(progress.path(name))
            continue
        if executor is None and (progress is None or is_large(part[0])):
            yield from job.tables(part)
            continue
        table = _whole(job, part) if executor is None else next(remote)
        if executor is not None and "path" in table:
            paths = table["path"].unique()
            table["path"] = table["path"].replace({path: as_given(path, part[0]) for path in paths})
        if progress is not None and table.columns.is_unique and _are_own(table, part):
            table.to_parquet(content := io.BytesIO())
            progress.put(name, content.getvalue())
        yield table


def _stamps(path: Path) -> list[str]:
    """A folder and a WFDB header stand for the files with them."""
    others = path.rglob("*") if path.is_dir() else record_files(path) if path.suffix == ".hea" else ()
    return [stamp(file) for file in (path, *sorted(others))]


def _are_own(table: pd.DataFrame, files: list[Path]) -> bool:
    """A manifest's rows come from other files, whose changes would go unseen."""
    names = tuple(map(str, files))
    return all(path.startswith(names) for path in table["path"].unique())


def _whole(job: Job, files: list[Path]) -> pd.DataFrame:
    return joined_rows(job.tables(files))


def _named(table: pd.DataFrame, source: object) -> pd.DataFrame:
    table.insert(0, "path", str(source), allow_duplicates=True)
    return table


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
