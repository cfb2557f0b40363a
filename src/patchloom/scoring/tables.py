"""Writing results as they come: CSV, JSON Lines or Parquet by suffix, or CSV on standard output."""

import csv
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from patchloom.cli.terminal import printable
from patchloom.errors import InputError, check_picture_name, listed
from patchloom.store import MADE_BY
from patchloom.store.atomic import check_writable, publishing

if TYPE_CHECKING:
    import pandas as pd

_PARQUET = (".parquet", ".pq")
_JSON_LINES = (".jsonl", ".ndjson")
_SUFFIXES = (".csv", *_PARQUET, *_JSON_LINES)
_FORMULA = re.compile(r"\s*[=@]|\s*[-+](?![\d.]+(e[-+]?\d+)?$)|[\t\r]")


def check_output(out: Path | None, inputs: Iterable[str | Path]) -> None:
    """Refuse a bad `--out` before the work starts."""
    if out is None:
        return
    if out.suffix.lower() not in _SUFFIXES or (out.exists() and not out.is_file()):
        raise InputError(f"--out {out} must be a file that ends in {listed(_SUFFIXES)}")
    if out.exists() and any(Path(path).exists() and out.samefile(path) for path in inputs):
        raise InputError(f"--out {out} is one of the inputs, and would be overwritten")
    check_writable(out)


def check_picture(path: Path | None) -> None:
    if path is not None:
        check_picture_name(path)
        check_writable(path)


def check_report(path: Path | None) -> None:
    if path is not None:
        if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
            raise InputError(f"--report {path} must be a file that ends in .html")
        check_writable(path)


def write_tables(tables: Iterable["pd.DataFrame"], out: Path | None, maker: str | None = None) -> None:
    """Tables of the same columns, as they come. A Parquet file keeps the model's identity, `maker`."""
    remaining = iter(tables)
    first = next(remaining)
    while not len(first) and (later := next(remaining, None)) is not None:  # an empty one says nothing of its types
        first = later
    if out is None or out.suffix.lower() not in _PARQUET:
        _write_text(list(first), chain.from_iterable(map(_rows, chain([first], remaining))), out)
        return
    import pyarrow as pa
    from pyarrow import parquet

    schema = pa.Schema.from_pandas(first, preserve_index=False)
    fields = [field.with_type(pa.string()) if field.type == pa.null() else field for field in schema]
    schema = pa.schema(fields, schema.metadata | {MADE_BY: maker or ""})
    with publishing(out) as draft, parquet.ParquetWriter(draft, schema) as writer:
        for table in filter(len, chain([first], remaining)):
            writer.write_table(pa.Table.from_pandas(table, schema, preserve_index=False))


def write_json_lines(table: "pd.DataFrame", file: TextIO) -> None:
    _write_json(list(table), _rows(table), file)
    file.flush()


def _rows(table: "pd.DataFrame") -> Iterable[Sequence[Any]]:
    return zip(*(column.to_numpy(object, na_value=None) for _, column in table.items()), strict=True)


def write_rows(
    columns: Mapping[str, str], rows: Iterable[Sequence[Any]], out: Path | None, maker: str | None = None
) -> None:
    """Without pandas, and in bounded memory. `columns` gives each an Arrow type's name, or "vector"."""
    if out is None or out.suffix.lower() not in _PARQUET:
        _write_text(list(columns), rows if out else _flushed(rows), out)
        return
    import pyarrow as pa
    from pyarrow import parquet

    kinds = {name: pa.list_(pa.float32()) if kind == "vector" else kind for name, kind in columns.items()}
    schema = pa.schema(kinds, {MADE_BY: maker or ""})
    remaining = ([_encodable(cell) for cell in row] for row in rows)
    with publishing(out) as draft, parquet.ParquetWriter(draft, schema) as writer:
        while batch := list(islice(remaining, 4096)):
            writer.write_table(pa.table(list(map(list, zip(*batch, strict=True))), schema=schema))


def _flushed(rows: Iterable[Sequence[Any]]) -> Iterable[Sequence[Any]]:
    for row in rows:
        yield row
        sys.stdout.flush()


def _write_text(columns: list[str], rows: Iterable[Sequence[Any]], out: Path | None) -> None:
    if out is None:
        _write_csv(columns, rows, sys.stdout)
        return
    with publishing(out) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        if out.suffix.lower() in _JSON_LINES:
            _write_json(columns, rows, file)
        else:
            _write_csv(columns, rows, file)


def _write_json(columns: list[str], rows: Iterable[Sequence[Any]], file: TextIO) -> None:
    encode = json.JSONEncoder(default=_json_value).encode
    for row in rows:
        cells = (None if isinstance(cell, float) and not math.isfinite(cell) else cell for cell in row)
        file.write(encode(dict(zip(columns, cells, strict=True))) + "\n")


def _write_csv(columns: list[str], rows: Iterable[Sequence[Any]], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, str):  # a leading apostrophe keeps a spreadsheet from running it as a formula
        return ("'" if _FORMULA.match(value) else "") + printable(value)
    return value.tolist() if getattr(value, "ndim", 0) else value


def _encodable(value: Any) -> Any:
    """A file name need not be valid Unicode."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _json_value(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime) else value.tolist()
