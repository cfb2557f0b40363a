"""Writing result tables as they come: CSV, JSON Lines or Parquet by the file's suffix, or CSV to an open file."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO, TypeAlias

from patchloom.errors import InputError, listed
from patchloom.store import MADE_BY
from patchloom.store.atomic import check_writable, publishing

if TYPE_CHECKING:
    import pandas as pd

_PARQUET = (".parquet", ".pq")
_JSON_LINES = (".jsonl", ".ndjson")
_SUFFIXES = (".csv", *_PARQUET, *_JSON_LINES)
_ROW_GROUP = 4096
_FORMULA = re.compile(r"\s*[=@]|\s*[-+](?![\d.]+(e[-+]?\d+)?$)|[\t\r]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Rows(NamedTuple):
    """A table without pandas, which takes longer to import than a photo takes to label."""

    columns: dict[str, str]  # the name of each column's Arrow type, or "vector"
    rows: Sequence[Sequence[Any]]


ResultTable: TypeAlias = "pd.DataFrame | Rows"


def printable(text: str) -> str:
    """Text with its control characters escaped, so that a label or a file name cannot act as a terminal command."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def check_output(out: Path | None, inputs: Iterable[str | Path]) -> None:
    """Refuse a bad output file before the work starts."""
    if out is None:
        return
    if out.suffix.lower() not in _SUFFIXES or (out.exists() and not out.is_file()):
        raise InputError(f"--out {out} must be a file that ends in {listed(_SUFFIXES)}")
    if out.exists() and any(Path(path).exists() and out.samefile(path) for path in inputs):
        raise InputError(f"--out {out} is one of the inputs, and would be overwritten")
    check_writable(out)


def write_tables(tables: Iterable[ResultTable], out: Path | TextIO, identity: Callable[[], str] = str) -> None:
    """Write tables of the same columns in bounded memory. A Parquet file also keeps the model's `identity`."""
    remaining = iter(tables)
    first = next(remaining)
    while not _length(first) and (later := next(remaining, None)) is not None:  # an empty table has no types to go by
        first = later
    tables = chain([first], remaining)
    if not isinstance(out, Path):
        _write_csv(list(first.columns), tables, out)
        return
    with publishing(out) as draft:
        if out.suffix.lower() in _PARQUET:
            _write_parquet(first, tables, draft, identity())
            return
        with draft.open("w", encoding="utf-8", newline="") as file:
            if out.suffix.lower() in _JSON_LINES:
                for table in tables:
                    write_json_lines(table, file)
            else:
                _write_csv(list(first.columns), tables, file)


def write_json_lines(table: ResultTable, file: TextIO) -> None:
    file.writelines(f"{line}\n" for line in json_lines(table))
    file.flush()


def json_lines(table: ResultTable) -> Iterator[str]:
    encode, columns = json.JSONEncoder(default=_json_value).encode, list(table.columns)
    for row in _rows(table):
        cells = (None if isinstance(cell, float) and not math.isfinite(cell) else cell for cell in row)
        yield encode(dict(zip(columns, cells, strict=True)))


def as_frame(tables: Iterable[ResultTable]) -> "pd.DataFrame":
    import pandas as pd

    first, *_ = parts = list(tables)
    if not isinstance(first, Rows):
        return pd.concat([table for table in parts if _length(table)] or [first], ignore_index=True)
    table = pd.DataFrame([row for part in parts for row in part.rows], columns=list(first.columns), dtype=object)
    return table.astype({name: "Int64" for name, kind in first.columns.items() if kind == "int64"}).infer_objects()


def noting_errors(tables: Iterable[ResultTable], on_error: Callable[[str], object]) -> Iterator[ResultTable]:
    """The tables, with a call for each row whose `error` says that its file could not be read."""
    for table in tables:
        if isinstance(table, Rows):
            place = list(table.columns).index("error")
            for cause in filter(None, (row[place] for row in table.rows)):
                on_error(cause)
        yield table


def _length(table: ResultTable) -> int:
    return len(table.rows if isinstance(table, Rows) else table)


def _rows(table: ResultTable) -> Iterable[Sequence[Any]]:
    if isinstance(table, Rows):
        return table.rows
    return zip(*(column.to_numpy(object, na_value=None) for _, column in table.items()), strict=True)


def _write_csv(columns: list[str], tables: Iterable[ResultTable], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    for table in tables:
        writer.writerows(map(_cell, row) for row in _rows(table))
        file.flush()


def _write_parquet(first: ResultTable, tables: Iterable[ResultTable], path: Path, identity: str) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    if isinstance(first, Rows):
        types = {name: pa.list_(pa.float32()) if kind == "vector" else kind for name, kind in first.columns.items()}
        schema = pa.schema(types, {MADE_BY: identity})
    else:
        found = pa.Schema.from_pandas(first, preserve_index=False)
        fields = [field.with_type(pa.string()) if field.type == pa.null() else field for field in found]
        schema = pa.schema(fields, found.metadata | {MADE_BY: identity})

    def converted(table: ResultTable) -> Any:
        if isinstance(table, Rows):
            return pa.table([list(map(_encodable, cells)) for cells in zip(*table.rows, strict=True)], schema=schema)
        return pa.Table.from_pandas(table, schema, preserve_index=False)

    with parquet.ParquetWriter(path, schema) as writer:
        waiting, count = [], 0
        for table in chain(map(converted, filter(_length, tables)), [None]):
            if table is not None:
                waiting.append(table)
                count += len(table)
            if count >= (1 if table is None else _ROW_GROUP):  # many small row groups would be slow to read
                writer.write_table(pa.concat_tables(waiting))
                waiting, count = [], 0


def _cell(value: Any) -> Any:
    if isinstance(value, str):  # a leading apostrophe keeps a spreadsheet from running it as a formula
        return ("'" if _FORMULA.match(value) else "") + printable(value)
    return value.tolist() if getattr(value, "ndim", 0) else value


def _encodable(value: Any) -> Any:
    """A file name need not be valid Unicode."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _json_value(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime) else value.tolist()
