"""`similar`: the nearest rows of a file that `patchloom embed` wrote."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from patchloom.errors import InputError, check_count
from patchloom.models.job import Model, Request
from patchloom.models.loading import job_of
from patchloom.store import MADE_BY


def similar(
    model: Model | str | os.PathLike[str], query: Any, index: str | os.PathLike[str], top_k: int = 10
) -> pd.DataFrame:
    """For each photo or case of `query`, the `top_k` rows of `index` with the highest cosine `similarity`.

    The search is exact, and reads the index in pieces. A query that cannot be read gets one row, with its `error`.
    """
    (job := job_of(model)).check(Request(embed=True))
    check_count("top_k", top_k)
    file, asked = _open_index(Path(index), job.model.identity()), job.embeddings(query)
    asked["query"] = [number if pd.isna(path) else path for number, path in enumerate(asked["path"])]
    readable = asked[asked["embedding"].notna()]
    tables = [asked.loc[asked["embedding"].isna(), ["query", "error"]]]
    if len(readable):
        scores, rows = _nearest(_unit(np.stack(readable["embedding"].tolist())), file, top_k)
        kept = [name for name in file.schema_arrow.names if name not in ("embedding", "error")]
        found = file.read(kept).take(rows.ravel()).to_pandas()
        found.insert(0, "query", readable["query"].repeat(rows.shape[1]).to_numpy())
        found.insert(1, "rank", np.indices(rows.shape)[1].ravel() + 1)
        found = found.assign(similarity=scores.ravel().astype(float).round(6), error=None)
        tables.insert(0, found.set_axis(readable.index.repeat(rows.shape[1])).astype({"rank": "Int64"}))
    return pd.concat(tables).sort_index(kind="stable").reset_index(drop=True)


def _open_index(path: Path, identity: str) -> parquet.ParquetFile:
    remedy = "make it with: patchloom embed MODEL DATA --out index.parquet"
    try:
        file = parquet.ParquetFile(path)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is not a readable Parquet index; {remedy}") from error
    maker = (file.schema_arrow.metadata or {}).get(MADE_BY.encode())
    if maker is None or "embedding" not in file.schema_arrow.names:
        raise InputError(f"{path} does not say which model made it; {remedy}")
    if maker.decode(errors="replace") != identity:
        raise InputError(f"{path} was made by another model, whose vectors do not compare with this one's; {remedy}")
    return file


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)


def _nearest(queries: np.ndarray, file: parquet.ParquetFile, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The best cosines and their rows, each (queries, count), best first."""
    scores, rows, first = np.empty((len(queries), 0), np.float32), np.empty((len(queries), 0), np.int64), 0
    for batch in file.iter_batches(max(256, min(4096, 2**23 // len(queries))), columns=["embedding"]):
        vectors = batch.column(0)
        places = first + np.flatnonzero(vectors.is_valid().to_numpy(zero_copy_only=False))
        new = queries @ _unit(vectors.flatten().to_numpy().reshape(len(places), queries.shape[1])).T
        scores, rows = np.hstack([scores, new]), np.hstack([rows, np.broadcast_to(places, new.shape)])
        if scores.shape[1] > count:
            best = np.argpartition(-scores, count)[:, :count]
            scores, rows = np.take_along_axis(scores, best, 1), np.take_along_axis(rows, best, 1)
        first += len(vectors)
    if not scores.size:
        raise InputError("the index holds no embeddings")
    order = np.lexsort((rows, -scores))
    return np.take_along_axis(scores, order, 1), np.take_along_axis(rows, order, 1)
