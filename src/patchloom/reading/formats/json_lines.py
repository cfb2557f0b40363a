"""JSON Lines, from a file or a stream. Nested objects give columns such as `ENERGY.Power`."""

import codecs
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from patchloom.data.account import Account
from patchloom.errors import MAX_LINE_BYTES, InputError, check_limit, check_memory
from patchloom.reading.table import Table, as_table


def read_json_lines(path: Path, piece_bytes: int | None) -> Iterator[Table]:
    if path.suffix.lower() == ".json" or piece_bytes is None:
        check_memory(f"reading {path} whole", 12.0 * path.stat().st_size, "JSON Lines are also taken in pieces")
        yield _table(path.read_bytes(), path)
        return
    with path.open("rb") as file:
        while content := file.read(piece_bytes) + file.readline(MAX_LINE_BYTES):
            yield _table(content, path)


def _table(content: bytes, path: Path) -> Table:
    lines = list(filter(bytes.strip, content.removeprefix(codecs.BOM_UTF8).splitlines()))
    is_json = path.suffix.lower() == ".json"
    if not is_json:
        check_limit(f"bytes in a line of {path}", max(map(len, lines), default=0), MAX_LINE_BYTES, "write shorter ones")
    if lines and (lines[0].strip() == b"[" or (is_json and not lines[0].rstrip().endswith((b"}", b"]")))):
        lines = [b" ".join(lines)]  # one JSON value that spans all the lines
    cells, malformed = parse_json_lines(lines)
    if cells.empty:
        raise InputError(f"{path} holds no JSON objects; write one for each instant, each on its own line")
    first = b"".join(malformed[:1]).decode(errors="replace")
    account = Account().skipping(len(malformed), "they are no JSON objects", first)
    return as_table(cells, str(path), True, account=account)


def parse_json_lines(lines: list[bytes]) -> tuple[pd.DataFrame, list[bytes]]:
    """The rows, and the lines that could not be read."""
    if len(lines) > 500:
        with suppress(ValueError, RecursionError, pa.ArrowException):
            return _by_arrow(lines), []
    records, malformed = list[dict[str, Any]](), []
    for line in lines:
        try:
            value = json.loads(line)
            if len(lines) == 1 and _is_columns(value):  # a fast signal's message, which needs no object for each row
                return pd.DataFrame(value), []
            records += _records(value)
        except (ValueError, RecursionError):
            malformed.append(line)
    return pd.DataFrame(records), malformed


def _by_arrow(lines: list[bytes]) -> pd.DataFrame:
    """Many times faster, but only for lines that each hold one row, with the same types throughout."""
    from pyarrow import json as arrow_json

    if not isinstance(first := json.loads(lines[0]), dict):
        raise ValueError("not an object")
    schema = pa.schema(_text_fields(first))  # or Arrow would read dates by rules of its own
    table = arrow_json.read_json(pa.BufferReader(b"\n".join(lines)), parse_options=arrow_json.ParseOptions(schema))
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    unsupported = any(pa.types.is_nested(kind) or pa.types.is_temporal(kind) for kind in table.schema.types)
    if len(table) != len(lines) or unsupported:
        raise ValueError("not a row for each line")
    return table.select(list(dict.fromkeys([*_flat(first), *table.column_names]))).to_pandas()


def _text_fields(value: dict[str, Any]) -> list[pa.Field]:
    return [
        pa.field(key, pa.string() if isinstance(inner, str) else pa.struct(_text_fields(inner)))
        for key, inner in value.items()
        if isinstance(inner, str | dict)
    ]


def _flat(value: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, inner in value.items():
        flat |= (
            {f"{key}.{name}": cell for name, cell in _flat(inner).items()} if isinstance(inner, dict) else {key: inner}
        )
    return flat


def _is_columns(value: Any) -> bool:
    """Whether it is an object of long lists of numbers or text alone."""
    columns = value.values() if isinstance(value, dict) else [None]
    return all(isinstance(own, list) and len(own) > 4 and not isinstance(own[0], dict | list) for own in columns)


def _records(value: Any) -> list[dict[str, Any]]:
    """The rows in an object, in a list of objects, or in an object of equally long lists."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return [record for item in value for record in _records(item)]
    if not isinstance(value, dict):
        raise ValueError("not an object")
    value = _flat(value)
    lists = {key: cells for key, cells in value.items() if isinstance(cells, list)}
    if not lists:
        return [value]
    rest = {key: cell for key, cell in value.items() if key not in lists}
    if any(isinstance(cell, dict | list) for cells in lists.values() for cell in cells[:1]):
        return [rest | record for cells in lists.values() for record in _records(cells)]
    # A few numbers under one time are the axes or the phases of one reading.
    one_time = any("time" in key.casefold() for key in rest) and not any("time" in key.casefold() for key in lists)
    if one_time and max(map(len, lists.values())) <= 4:
        return [rest | {f"{key}.{at}": cell for key, cells in lists.items() for at, cell in enumerate(cells)}]
    return [value | dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
