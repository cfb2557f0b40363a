"""Parquet: one file, or a folder of the parts of one table, as Spark, Dask and Arrow write it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from patchloom.errors import check_memory
from patchloom.reading.devices import is_device_name
from patchloom.reading.table import Stated, Table, as_table

SUFFIXES = (".parquet", ".pq")


def table_folder(file: Path) -> Path | None:
    """The folder of the table that a file is a part of."""
    if file.suffix.lower() not in SUFFIXES:
        return None
    folder = next(parent for parent in file.parents if not re.fullmatch(r"[^=]+=.*", parent.name))
    named_so = folder.suffix.lower() in SUFFIXES or re.fullmatch(r"part[-._]\d.*|[0-9a-f]{32}-\d+", file.stem)
    return folder if folder != file.parent or named_so else None


def parts_in(folder: Path) -> list[Path]:
    """The files of a partitioned table, in numerical order."""
    files = [file for file in folder.rglob("*") if table_folder(file) == folder]
    files = [file for file in files if file.name[0] not in "._" and file.is_file()]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(file)))


def stored_bytes(path: Path) -> int:
    from pyarrow import parquet

    sizes = map(parquet.read_metadata, parts_in(path) if path.is_dir() else [path])
    return sum(8 * about.num_rows * about.num_columns for about in sizes)


def read_parquet(path: Path, piece_bytes: int | None) -> Iterator[Table]:
    from pyarrow import parquet

    if piece_bytes is None and (path.is_dir() or path.stat().st_size > 2**14):
        check_memory(f"reading {path} whole", 2.0 * stored_bytes(path), "inspect, predict and fit take it in pieces")
    if not path.is_dir():
        with parquet.ParquetFile(path, buffer_size=2**20 if piece_bytes else 0, pre_buffer=not piece_bytes) as file:
            rows = piece_bytes and 1 + piece_bytes // (8 * file.metadata.num_columns)
            batches = file.iter_batches(rows) if rows else [file.read()]
            yield from (as_table(batch, str(path), True) for batch in batches)
        return
    import pyarrow as pa
    from pyarrow import dataset

    files = list(map(str, parts_in(path)))
    found: Any = dataset.dataset(files, format="parquet", partitioning="hive", partition_base_dir=str(path))
    schemas = list(map(parquet.read_schema, files))
    keys = [name for name in found.partitioning.schema.names if name not in schemas[0].names]
    # Later parts may have gained columns, or hold values where the first has none.
    schema = pa.unify_schemas([*schemas, found.schema], promote_options="permissive")
    found = dataset.dataset(files, schema, format="parquet", partitioning="hive", partition_base_dir=str(path))
    stated = Stated(aside={name: "it is a key of the folders" for name in keys if not is_device_name(name)})
    rows = piece_bytes and 1 + piece_bytes // (8 * len(schema))
    batches = found.to_batches(batch_size=rows, batch_readahead=1, fragment_readahead=1) if rows else [found.to_table()]
    yield from (as_table(batch, str(path), True, stated) for batch in batches if len(batch) or not rows)
