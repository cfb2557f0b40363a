"""What the jobs on recordings share: files are answered a few at a time, here or on workers."""

import io
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd

from patchloom.errors import InputError
from patchloom.feedback import note
from patchloom.models.job import Job, Request
from patchloom.models.predictor import GRAPHS
from patchloom.reading.files import find_recordings
from patchloom.reading.formats.physionet import record_files
from patchloom.reading.labelled.dataset import Dataset
from patchloom.reading.pieces import LARGE_BYTES, is_large, stored_bytes
from patchloom.reading.recordings import read_joined
from patchloom.runtime.placement import usable_cores
from patchloom.runtime.workers import anywhere, as_given, distribute, local_executor, part_size
from patchloom.scoring.tables import check_output
from patchloom.store.exported import KEY, packed
from patchloom.store.paths import is_path
from patchloom.store.resume import ResumeStore, key_of, stamp
from patchloom.store.state import as_array, nested
from patchloom.streaming.opening import joined_rows

if TYPE_CHECKING:
    from torch import Tensor, nn

    from patchloom.models.sensor import SensorModel
    from patchloom.runtime.tracing import Trace
    from patchloom.streaming.deferred import Stream

_PART_BYTES, _PART_FILES = LARGE_BYTES // 4, 256
_MANY_FILES = 1000  # from so many, starting workers pays
Estimator = TypeVar("Estimator", bound="SensorModel[Any]")


class SensorJob(Job[Estimator]):
    explanation_columns, picture_suffix = ("answer", "channel"), "png"

    def rows(self, files: list[Path], request: Request) -> Iterator[pd.DataFrame]:
        """The rows of one part."""
        raise NotImplementedError

    def find_files(self, paths: Any) -> list[Path]:
        return find_recordings(paths)

    def read(self, files: list[Path], request: Request) -> Dataset:
        predictor = self.model.predictor_
        if request.joined:
            return Dataset([read_joined(files, predictor.read_options(**request.reading), request.joined)])
        data = predictor.cases(files, **request.reading)
        check_output(request.out, [recording.source for recording in data.recordings])  # a manifest names more files
        return data

    def tables(
        self, files: list[Path], request: Request, store: ResumeStore | None, executor: Executor | None
    ) -> Iterator[pd.DataFrame]:
        parts = [files] if request.joined else list(_parts(files, executor is not None))
        store = store if len(parts) > 1 else None
        # Reading a small file is nearly all Python, so only processes can share that among the cores.
        if executor is None and len(files) >= _MANY_FILES and len(parts) <= len(files) / 64 and self._runs_anywhere():
            return self._on_every_core(parts, request, store)
        return self.tables_of_parts(parts, request, store, executor)

    def _runs_anywhere(self) -> bool:
        """Whether workers would start quickly, and could have a core each."""
        predictor = getattr(self.model, "predictor_", None)
        return (
            usable_cores() > 1
            and predictor is not None
            and not predictor.weights.eager
            and not getattr(predictor, "backbone", None)
        )

    def _on_every_core(
        self, parts: list[list[Path]], request: Request, store: ResumeStore | None
    ) -> Iterator[pd.DataFrame]:
        with local_executor(type(self.model).__module__) as executor:
            yield from self.tables_of_parts(parts, request, store, executor)

    def tables_of_parts(
        self, parts: list[list[Path]], request: Request, store: ResumeStore | None, executor: Executor | None
    ) -> Iterator[pd.DataFrame]:
        keys, done = [""] * len(parts), set[str]()
        if store is not None:
            import joblib

            future = stamp(Path(request.future)) if is_path(request.future) else request.future
            job = self.model.identity(), joblib.hash(replace(request, future=future, out=None, progress=None))
            keys = [key_of(job, *map(_stamps, part)) for part in parts]
            if done := {key for key in keys if key in store}:
                note(f"going on after {len(done):,} of {len(parts):,} parts")
        left = (list(map(anywhere, part)) for part, key in zip(parts, keys, strict=True) if key not in done)
        shared = self, replace(request, out=anywhere(request.out), future=anywhere(request.future))
        remote = distribute(_whole, shared, left, executor)
        for part, key in zip(parts, keys, strict=True):
            if store is not None and key in done:
                yield pd.read_parquet(io.BytesIO(store.get(key)))
            elif executor is None and (store is None or is_large(part[0])):
                yield from self.rows(part, request)
            else:
                table = _whole((self, request), part) if executor is None else next(remote)
                if executor is not None and "path" in table:
                    given = {path: as_given(path, part[0]) for path in table["path"].unique()}
                    table["path"] = table["path"].replace(given)
                # A manifest's rows come from other files, whose changes the key would not show.
                names = tuple(map(str, part))
                if store is not None and table.columns.is_unique and table["path"].str.startswith(names).all():
                    store.put(key, table.to_parquet())
                yield table

    def inputs_in(self, file: Path, reading: Mapping[str, Any]) -> list[tuple[str, Any]]:
        cases = self.model.predictor_.cases(file, **reading)
        parts = [cases.with_segments(rows) for _, rows in cases.segments.groupby("recording")]
        return [(part.recordings[0].source, part) for part in parts]

    def explain(self, given: Any, label: Any, picture: Path) -> tuple[Any, Any]:
        (why := self.model.explain(given, label)).save(picture)
        return why.answer, why.channels.index[0]

    def open_stream(self, hop: str | None, key: str | None = None, **options: Any) -> "Stream":
        if hop is not None:
            raise InputError(f"--hop is for a forecaster; a {self.model.kind} keeps the one that it was fitted with")
        return self.model.stream(**options)

    def exported(
        self, network: "nn.Module", function: "Callable[[Tensor], tuple[Tensor, ...]]", outputs: list[str], **about: Any
    ) -> "Trace":
        """The trace of a `function` of (B, channels, span) float64 samples."""
        from patchloom.runtime.tracing import Trace, batches

        schema, layout = self.model.schema_, self.model.predictor_.state.layout
        if schema.slow:
            note("the file takes every channel at the fastest rate: repeat each slower reading until the next")
        mean, scale = np.array(schema.mean)[:, None], schema.scale[:, None]
        # float32 would lose small ripples on a high level.
        dtype = np.float64 if (np.abs(mean) > 1e3 * scale).any() else np.float32
        examples = layout.examples(layout.span).astype(dtype)
        about = {"channels": schema.channels, "rate": schema.rate, "classes": None} | about

        def in_given_type(x: "Tensor") -> "tuple[Tensor, ...]":
            return tuple(output.to(x.dtype) for output in function(x.double()))

        return Trace(network, in_given_type, batches(samples=examples), outputs, about)

    def export_extras(self) -> dict[str, str]:
        """The model's state and the graphs that it answers with, for `load`."""
        from patchloom.runtime.tracing import to_onnx

        predictor = self.model.predictor_.on_cpu().run_as(eager=False)
        graphs = {}
        for name, trace in predictor.traces().items():
            cached = predictor.graph(name)
            graphs[name] = as_array(cached.content if cached else to_onnx(trace())[0].SerializeToString())
        arrays = predictor.state_arrays() | nested(GRAPHS, graphs)
        return {KEY: packed(self.model.kind, self.model.settings(), arrays)}

    def in_torch(self) -> Estimator:
        """For work that needs the network itself, or is done once, so that compiling would not pay."""
        model = copy(self.model)
        _ = model.predictor_.network  # an exported file is refused
        model.predictor_ = model.predictor_.run_as(eager=True)
        return model


def with_path(table: pd.DataFrame, source: object) -> pd.DataFrame:
    table.insert(0, "path", str(source), allow_duplicates=True)
    return table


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


def _stamps(path: Path) -> list[str]:
    """A folder and a WFDB header stand for the files that go with them."""
    others = path.rglob("*") if path.is_dir() else record_files(path) if path.suffix == ".hea" else ()
    return [stamp(file) for file in (path, *sorted(others))]


def _whole(shared: tuple[SensorJob[Any], Request], files: list[Path]) -> pd.DataFrame:
    return joined_rows(shared[0].rows(files, shared[1]))
