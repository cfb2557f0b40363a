"""Delimited text: find the dialect and the layout, then let pyarrow read it, whole or in pieces."""

import csv
import io
import mmap
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise, starmap
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from patchloom.data.readers.layout import NOT_AVAILABLE, Layout, kind_of, layout_of
from patchloom.errors import MAX_CHANNELS, MAX_LINE_BYTES, InputError, check_limit, check_memory
from patchloom.feedback import note

HEAD_LINES = 200
_HEAD_BYTES = 2**18
_PART_BYTES = 2**25
_FOOTER = re.compile(rb'[\r\n]"?(grand total|totals?|sum|average)"?:?[,;\t|][^\r\n]*\s*\Z', re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    decimal: str
    layout: Layout
    skipped: int  # lines before the data
    ragged: bool  # the header has further columns, such as a comment, that rows may leave out

    def labelled(self, table: pd.DataFrame) -> pd.DataFrame:
        """Parsed columns under their names, with what the settings said in `attrs`."""
        layout = self.layout
        table.columns = layout.names or range(len(layout.kinds))
        units = dict(zip(table.columns, layout.units or [], strict=False))
        if layout.names is None:  # positions count the columns that hold data
            kept = [
                name
                for name in table
                if name not in layout.unused and (layout.kinds[name] or table[name].notna().any())
            ]
            table, units = (
                table[kept].set_axis(range(len(kept)), axis=1),
                {at: units.get(name, "") for at, name in enumerate(kept)},
            )
        stated = {str(name): unit for name, unit in units.items() if unit}
        table.attrs = {
            "text": True,
            "units": stated,
            "rate": layout.rate,
            "start": layout.start,
            "only_name": layout.only_name,
        }
        return table


def decode(path: Path) -> str:
    check_memory(f"reading {path}", 4.0 * path.stat().st_size, "split the file")
    return decode_bytes(path.read_bytes(), path)


def decode_bytes(content: bytes, source: object) -> str:
    return content.decode(_encoding(content, source), errors="replace").removeprefix("\ufeff")


def _encoding(content: bytes, source: object) -> str:
    fits = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0)
    best = min(fits, key=lambda fit: "utf_8" not in fit.could_be_from_charset, default=None)  # never valid by chance
    if best is None or "\0" in str(best)[:4096]:
        raise InputError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252; export it as CSV")
    return "utf_8" if "utf_8" in best.could_be_from_charset else best.encoding


def read_delimited(
    path: Path, text_columns: Collection[str] = (), piece_bytes: int | None = None
) -> Iterator[pd.DataFrame]:
    """One table, or one for each piece. `text_columns` (lower case) stay as written."""
    if piece_bytes is None and path.stat().st_size < 64 * _HEAD_BYTES:
        yield parse_text(decode(path), path, text_columns)
        return
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        encoding = _encoding(
            head if head[:2] in (b"\xff\xfe", b"\xfe\xff") else head[: head.rfind(b"\n") + 1] or head, path
        )
    with path.open(encoding=encoding, errors="replace", newline="") as file:
        lines = _head(iter(lambda: file.readline(MAX_LINE_BYTES + 1), ""), path)
        dialect = sniff([lines[0].removeprefix("\ufeff"), *lines[1:]], path)
        if piece_bytes is not None:
            rest = "".join(lines[dialect.skipped :])
            while block := rest + file.read(piece_bytes) + file.readline(MAX_LINE_BYTES):
                rest = ""
                yield _parse(path, block.encode(), dialect, lines, text_columns)
            return
    check_memory(f"reading {path} whole", 2.5 * path.stat().st_size, "inspect, predict and fit take it in pieces")
    if encoding != "utf_8":
        yield parse_text(decode(path), path, text_columns)
        return
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    yield _parse(path, content, dialect, lines, text_columns, len("".join(lines[: dialect.skipped]).encode()))


def parse_text(text: str, source: object, text_columns: Collection[str] = ()) -> pd.DataFrame:
    lines = _head((match[0] for match in re.finditer(r"[^\r\n]*(?:\r\n|\r|\n|$)", text)), source)
    dialect = sniff(lines, source)
    return _parse(source, text[sum(map(len, lines[: dialect.skipped])) :].encode(), dialect, lines, text_columns)


def _head(lines: Iterator[str], source: object) -> list[str]:
    """Of very long lines, a few are enough."""
    head, size = [], 0
    for line in islice(lines, HEAD_LINES):
        check_limit(f"bytes in a line of {source}", len(line), MAX_LINE_BYTES, "write a row per instant")
        head.append(line)
        if (size := size + len(line)) > 4 * _HEAD_BYTES and len(head) >= 24:
            break
    return head


def sniff(lines: list[str], source: object) -> Dialect:
    """From the first lines, with their endings."""
    filled = [line.strip("\r\n") for line in lines if line.strip() and not line.startswith("#")]
    if not filled:
        raise InputError(f"{source} is empty")
    delimiter = _delimiter(filled)
    columns = 1 + (_unpadded(filled[-1]) if delimiter == " " else filled[-1]).count(delimiter)
    check_limit(f"columns in {source}", columns, MAX_CHANNELS, "a table has a row per instant: transpose it?")
    reader = csv.reader(map(_unpadded, lines) if delimiter == " " else lines, delimiter=delimiter)
    try:
        rows, row_ends = zip(*(([cell.strip() for cell in row], reader.line_num) for row in reader), strict=True)
    except csv.Error as error:
        raise InputError(f"{source} is not a table ({error}); write a row per instant") from error
    layout = layout_of(list(rows))
    if layout.first_row >= len(rows) or not any(map(any, rows[layout.first_row :])):
        raise InputError(f"{source} has a header but no rows")
    decimal = _decimal_mark(source, list(rows[layout.first_row :]), layout, delimiter)
    ragged = layout.names is not None and any(
        any(row[len(layout.kinds) :]) and row[: len(layout.kinds)] == layout.names for row in rows
    )
    return Dialect(delimiter, decimal, layout, row_ends[layout.first_row - 1] if layout.first_row else 0, ragged)


def holds_numbers(line: str) -> bool:
    """Whether a line looks more like data than like a title or a header, whatever its delimiter."""
    kinds = [kind_of(cell.strip('"')) for cell in re.split(r"[\s;|,]+", line.strip())]
    return kinds.count("number") + kinds.count("date") > kinds.count("text") and not line.startswith("#")


def _unpadded(text: str) -> str:
    """Columns that are aligned by padding, with one space between them."""
    return re.sub(r"[ \t]+", " ", re.sub(r"(?m)^[ \t]+|[ \t]+(?=\r?$)", "", text))


def _delimiter(lines: list[str]) -> str:
    # The last lines of the head are clear of any preamble. A space is the last resort, as dates and names hold some.
    sample = [line[:2000] for line in lines[-12:]]
    candidates = [mark for mark in "\t;|," if sum(mark in line for line in sample) > len(sample) / 2]
    if len(candidates) > 1:
        if candidates[1:] == [","] and all(candidates[0] in line for line in [lines[0], *sample]):
            return candidates[0]  # the commas are decimal
        from clevercsv import Sniffer  # slow to import, and seldom needed

        dialect = Sniffer().sniff("\n".join(sample), delimiters=candidates)
        return (dialect and dialect.delimiter) or candidates[0]
    if candidates:
        return candidates[0]
    cells = sample[-1].split()
    return " " if len(cells) > 1 and any(kind_of(cell) == "number" for cell in cells) else ","


def _decimal_mark(source: object, rows: list[list[str]], layout: Layout, delimiter: str) -> str:
    numbers = [cell for row in rows for cell, kind in zip(row, layout.kinds, strict=False) if kind == "number"]
    with_comma = [cell for cell in numbers if "," in cell]
    if not with_comma or any("." in cell for cell in numbers):
        return "."
    if delimiter != ";" and all(re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", cell) for cell in with_comma):
        raise InputError(f"{source}: the comma in {with_comma[0]} may mark decimals or thousands; save it with neither")
    return ","


def _parse(
    source: object, content: Any, dialect: Dialect, head: list[str], text_columns: Collection[str], start: int = 0
) -> pd.DataFrame:
    """The rows in UTF-8 bytes, from `start` on."""
    try:
        table = _rows(source, content, dialect, head, text_columns, start)
        if not any(
            kind == "number" and own.kind == "O" for kind, own in zip(dialect.layout.kinds, table.dtypes, strict=True)
        ):
            return dialect.labelled(table)
    except InputError:
        if (cleaned := _without_restarts(content, dialect, head, start)) is None:
            raise
    else:
        if (cleaned := _without_restarts(content, dialect, head, start)) is None:
            return dialect.labelled(table)
    return dialect.labelled(_rows(source, cleaned, dialect, head, text_columns, 0))


def _without_restarts(content: Any, dialect: Dialect, head: list[str], start: int) -> bytes | None:
    """A logger that starts again writes its settings and header again. None if this one did not."""
    above, delimiter = (
        [line.strip("\r\n\ufeff").encode() for line in head[: dialect.skipped]],
        dialect.delimiter.encode(),
    )
    words = [line for line in above if re.match(rb"\W*[A-Za-z]", line)]
    if not words or content.find(words[-1], start) < 0:
        return None
    keys = b"|".join({re.escape(line.split(delimiter)[0]) for line in words})
    return re.sub(rb"(?m)^(?:%b)(?:%b[^\r\n]*)?\r?$" % (keys, re.escape(delimiter)), b"", content[start:])


def _rows(
    source: object, content: Any, dialect: Dialect, head: list[str], text_columns: Collection[str], start: int
) -> pd.DataFrame:
    layout, delimiter = dialect.layout, dialect.delimiter
    if delimiter == " " and any(_unpadded(line) != line for line in head):
        content, start = _unpadded(content[start:].decode(errors="replace")).encode(), 0
    columns = [str(index) for index in range(len(layout.kinds))]
    as_text = [
        column
        for index, (column, name) in enumerate(zip(columns, layout.names or columns, strict=True))
        if layout.kinds[index] == "date" or name.casefold() in text_columns or index in layout.unused
    ]
    last_line = re.split(rb"[\r\n]", content[max(start, len(content) - 2**18) :])[-1].decode(errors="replace")

    def on_odd_row(row: arrow_csv.InvalidRow) -> str:
        if row.text == last_line and row.actual_columns < row.expected_columns:
            note(f"{source}: the last line is cut off, and is left out")
            return "skip"
        if not row.text.strip(f' \t"{delimiter}') or row.text.startswith("#"):
            return "skip"
        if re.fullmatch(rf"[^\d{re.escape(delimiter)}]+[\s{re.escape(delimiter)}]*", row.text):
            note(f"{source}: a line of words, {row.text[:40]!r}, is left out")
            return "skip"
        return "error"

    end = len(content)
    # Unless that word is one of the first column's own, as the name of a variable may be.
    footer = _FOOTER.search(content, max(start, end - 2**16))
    if footer and content.find(footer[1], start, footer.start()) < 0:
        note(f"{source}: the summary at the end, {footer[1].decode()!r}, is left out")
        end = footer.start() + 1
    quoted = content.find(b'"', start, start + 2**24) >= 0

    def parse(first: int, last: int) -> pa.Table:
        return arrow_csv.read_csv(
            pa.py_buffer(content).slice(first, last - first),
            arrow_csv.ReadOptions(column_names=columns, block_size=max(2**20, 64 * len(columns))),
            arrow_csv.ParseOptions(delimiter=delimiter, invalid_row_handler=on_odd_row, newlines_in_values=quoted),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(as_text, pa.string()),
                null_values=NOT_AVAILABLE,
                decimal_point=dialect.decimal,
            ),
        )

    try:
        if (
            len(content) - start > 2 * _PART_BYTES
            and not quoted
            and (frame := _in_parts(content, start, end, parse)) is not None
        ):
            return frame
        table = parse(start, end)
    except pa.ArrowInvalid as error:
        if not dialect.ragged:
            raise InputError(f"{source} has a row that does not fit its {len(columns)} columns: {error}") from error
        settings = {"sep": delimiter, "decimal": dialect.decimal, "dtype": dict.fromkeys(as_text, str)}
        frame = pd.read_csv(io.BytesIO(content[start:]), names=columns, usecols=columns, index_col=False, **settings)
        table = pa.Table.from_pandas(frame.astype(dict.fromkeys(frame.columns[frame.isna().all()], object)))
    return table.to_pandas(split_blocks=True)


def _in_parts(content: Any, start: int, end: int, parse: Callable[[int, int], pa.Table]) -> pd.DataFrame | None:
    """Filling new memory costs as much as parsing, so each part's floats go straight into one array, for good.

    None if a later part is unlike the first.
    """
    ends = [content.find(b"\n", at, end) + 1 or end for at in range(start + _PART_BYTES, end, _PART_BYTES)]
    count, others = 0, list[pa.Table]()
    for part in starmap(parse, pairwise(sorted({start, *ends, end}))):
        if not others:
            schema, floats = part.schema, [field.name for field in part.schema if field.type == pa.float64()]
            block = np.empty((len(floats), int(1.5 * len(part) * (len(ends) + 1))))  # unused pages cost nothing
        if part.schema != schema or count + len(part) > block.shape[1]:
            return None
        for row, name in zip(block, floats, strict=True):
            np.concatenate(
                [chunk.to_numpy(zero_copy_only=False) for chunk in part[name].chunks],
                out=row[count : count + len(part)],
            )
        others.append(part.drop_columns(floats))
        count += len(part)
    columns = dict(pa.concat_tables(others).to_pandas().items()) | dict(zip(floats, block[:, :count], strict=True))
    return pd.DataFrame({name: columns[name] for name in schema.names}, copy=False)
