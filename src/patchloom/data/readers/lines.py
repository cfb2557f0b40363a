"""CSV or JSON Lines that arrive in pieces. A bad line costs only itself."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from patchloom.data.readers.chunks import SOURCE
from patchloom.data.readers.delimited import HEAD_LINES, Dialect, decode_bytes, holds_numbers, sniff
from patchloom.data.readers.layout import NOT_AVAILABLE
from patchloom.errors import MAX_CHANNELS, MAX_LINE_BYTES, InputError
from patchloom.store.state import State, as_array


class LineReader:
    """`on_malformed` is told how many lines were skipped."""

    def __init__(self, on_malformed: Callable[[int], None]) -> None:
        self._on_malformed = on_malformed
        self._partial = bytearray()  # a line whose end has not come
        self._overlong = False
        self._head: list[bytes] = []  # the first lines, which say what the format is
        self._format: Dialect | str | None = None  # "json" for JSON Lines
        self._keys: dict[str, None] = {}  # all that JSON objects have had so far

    def read(self, content: bytes, last: bool = False) -> pd.DataFrame:
        """The rows that these bytes complete. `last` ends the final line."""
        lines = self._whole_lines(content + b"\n" * last)
        if self._format is None:
            self._head += lines
            lines = self._settle(last)
        if not lines:
            return pd.DataFrame()
        return self._csv(lines, self._format) if isinstance(self._format, Dialect) else self._json(lines)

    def _whole_lines(self, content: bytes) -> list[bytes]:
        end = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
        lines = []
        if end:
            lines = (bytes(self._partial) + content[:end]).splitlines()[self._overlong :]
            self._partial, self._overlong = bytearray(), False
        self._partial += content[end:]
        if len(self._partial) > MAX_LINE_BYTES:
            self._on_malformed(not self._overlong)
            self._partial, self._overlong = bytearray(), True
        return list(filter(bytes.strip, lines))

    def _settle(self, last: bool) -> list[bytes]:
        """Once the head shows the format, the lines of data in it."""
        lines, head = self._head, self._head[:HEAD_LINES]
        if not lines:
            return []
        text = [line.decode("utf-8-sig", errors="replace") for line in head]
        if any(line.lstrip().startswith(("{", "[{")) for line in text[:3]):
            self._format, self._head = "json", [b"{}"]
            return lines
        if sum(map(holds_numbers, text[-2:])) < 2 and len(head) < HEAD_LINES and not last:
            return []
        # Only a header needs its letters right; noise in a line of numbers must not decide the encoding.
        text = [
            own if holds_numbers(own) or line.isascii() else decode_bytes(line, SOURCE)
            for line, own in zip(head, text, strict=True)
        ]
        self._format = sniff([f"{line}\n" for line in text], SOURCE)
        self._head = head
        return lines[self._format.skipped :]

    def _csv(self, lines: list[bytes], dialect: Dialect) -> pd.DataFrame:
        header = set(self._head[: dialect.skipped])
        rows = [line for line in lines if line not in header and not line.startswith(b"#") and not line.count(b'"') % 2]
        if dialect.delimiter == " ":
            rows = [b" ".join(line.split()) for line in rows]
        table = pd.DataFrame()
        if rows:
            names = [str(index) for index in range(len(dialect.layout.kinds))]
            body = b"\n".join([*rows, b""]).decode(errors="replace").encode()
            table = arrow_csv.read_csv(
                pa.py_buffer(body),
                arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=len(body) + 1),
                arrow_csv.ParseOptions(delimiter=dialect.delimiter, invalid_row_handler=lambda row: "skip"),
                arrow_csv.ConvertOptions(
                    column_types={
                        name: pa.string()
                        for name, kind in zip(names, dialect.layout.kinds, strict=True)
                        if kind == "date"
                    },
                    null_values=NOT_AVAILABLE,
                    decimal_point=dialect.decimal,
                ),
            ).to_pandas(use_threads=False)
            table = dialect.labelled(table)
        self._on_malformed(len(lines) - len(table))
        return table

    def _json(self, lines: list[bytes]) -> pd.DataFrame:
        records: list[dict[str, Any]] = []
        for line in lines:
            try:
                records += _records(json.loads(line))
            except (ValueError, RecursionError):
                self._on_malformed(1)
        table = pd.DataFrame(records)
        if len(self._keys) < MAX_CHANNELS:  # a value that one line leaves out is missing
            self._keys |= dict.fromkeys(table.columns)
        return table.reindex(columns=list(self._keys))

    def state(self) -> State:
        texts = {
            "partial": bytes(self._partial),
            "head": b"\n".join(self._head),
            "keys": json.dumps(list(self._keys)).encode(),
        }
        return {name: as_array(text) for name, text in texts.items()} | {"settled": np.array(self._format is not None)}

    def restore(self, state: State) -> None:
        self._partial, self._head = bytearray(state["partial"].tobytes()), state["head"].tobytes().splitlines()
        self._keys = dict.fromkeys(json.loads(state["keys"].tobytes()))
        if state["settled"]:
            self._settle(last=True)


def _records(value: Any) -> list[dict[str, Any]]:
    """The rows in an object, in a list of objects, or in an object of equally long lists."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return [record for item in value for record in _records(item)]
    if not isinstance(value, dict):
        raise InputError("not an object")
    lists = {key: cells for key, cells in value.items() if isinstance(cells, list)}
    if not lists:
        return [value]
    return [value | dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
