"""Delimited text: find the dialect and the header, then let pyarrow read it, whole or in pieces."""

import csv
import io
import mmap
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise, starmap
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from patchloom.data.account import Account, Fate, Skipped
from patchloom.data.units import is_known
from patchloom.errors import MAX_CHANNELS, MAX_LINE_BYTES, InputError, check_limit, check_memory
from patchloom.reading.formats.text.cells import Marks, find_marks, kind_of
from patchloom.reading.formats.text.header import Header, find_header
from patchloom.reading.formats.text.labview import with_segment_times
from patchloom.reading.formats.text.settings import listed_columns
from patchloom.reading.numbers import NOT_AVAILABLE
from patchloom.reading.table import Stated, Table, as_table, distinct_names

HEAD_LINES = 200
_HEAD_BYTES = 2**18
_PART_BYTES = 2**25
_FOOTER_LINES = 100
_LABVIEW = "LabVIEW Measurement"


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    marks: Marks
    header: Header
    above: list[str]  # the lines before the data
    names_line: str | None  # the one of them that holds the names
    ragged: bool  # the header has further columns, such as a comment, that rows may leave out
    padded: bool  # the columns are aligned by spaces

    def table(self, cells: pd.DataFrame, source: object, account: Account) -> Table:
        """Parsed columns under their names, with what the settings said."""
        header, units = self.header, self.header.units or [""] * len(self.header.kinds)
        if self.marks.thousands:
            for at, (kind, dtype) in enumerate(zip(header.kinds, cells.dtypes, strict=False)):
                if kind == "number" and dtype.kind == "O":
                    cells.isetitem(at, self.marks.ungrouped(cells.iloc[:, at]))
        if header.names is not None:
            names: list[Any] = distinct_names(header.names)
        else:  # positions count the columns that hold data
            kept = [at for at, kind in enumerate(header.kinds) if kind or cells.iloc[:, at].notna().any()]
            kept = [at for at in kept if at not in header.unused]
            why = {at: "it holds settings" if at in header.unused else "it is empty" for at in range(len(units))}
            account = account.with_fates(Fate(f"column {at + 1}", "ignored", why[at]) for at in why if at not in kept)
            cells, names, units = cells.iloc[:, kept], list(range(len(kept))), [units[at] for at in kept]
        cells.columns = names
        named_units = {str(name): unit for name, unit in zip(names, units, strict=True) if unit}
        stated = Stated(named_units, header.rate, header.start, header.only_name, text=True)
        return as_table(cells, str(source), True, stated, account)

    def account(self) -> Account:
        lines = [line.strip() for line in self.above if line.strip()]
        return Account().skipping(len(lines), "the header, and what stands above it", "".join(lines[:1]), expected=True)


def decode(path: Path) -> str:
    check_memory(f"reading {path}", 4.0 * path.stat().st_size, "split the file")
    return decode_bytes(path.read_bytes(), path)


def decode_bytes(content: bytes, source: object) -> str:
    return content.decode(_encoding(content, source), errors="replace").removeprefix("\ufeff")


def _encoding(content: bytes, source: object) -> str:
    if content.isascii() and b"\0" not in content[:4096]:
        return "utf_8"
    fits = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0)
    # Valid UTF-8 wins, since other text is never valid UTF-8 by chance.
    best = min(fits, key=lambda fit: "utf_8" not in fit.could_be_from_charset, default=None)
    if best is None or "\0" in str(best)[:4096]:
        cause = "holds zero bytes, and so is" if b"\0" in content[:4096] else "is"
        raise InputError(f"{source} {cause} not text in UTF-8, UTF-16 or Windows-1252; export it as CSV")
    return "utf_8" if "utf_8" in best.could_be_from_charset else best.encoding


def read_delimited(path: Path, text_columns: Collection[str] = (), piece_bytes: int | None = None) -> Iterator[Table]:
    """One table, or one for each piece. `text_columns` (lower case) stay as written."""
    if piece_bytes is None and path.stat().st_size < 64 * _HEAD_BYTES:
        yield parse_text(decode(path), path, text_columns)
        return
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        is_utf16 = head[:2] in (b"\xff\xfe", b"\xfe\xff")
        encoding = _encoding(head if is_utf16 else head[: head.rfind(b"\n") + 1] or head, path)
    with path.open(encoding=encoding, errors="replace", newline="") as file:
        lines = _head(iter(lambda: file.readline(MAX_LINE_BYTES + 1), ""), path)
        dialect = sniff([lines[0].removeprefix("\ufeff"), *lines[1:]], path, text_columns)
        if piece_bytes is not None:
            rest, account = "".join(lines[len(dialect.above) :]), dialect.account()
            while block := rest + file.read(piece_bytes) + file.readline(MAX_LINE_BYTES):
                yield _parse(path, block.encode(), 0, dialect, text_columns, account)
                rest, account = "", Account()
            return
    check_memory(f"reading {path} whole", 2.5 * path.stat().st_size, "inspect, predict and fit take it in pieces")
    if encoding != "utf_8" or lines[0].startswith(_LABVIEW):
        yield parse_text(decode(path), path, text_columns)
        return
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    start = len("".join(lines[: len(dialect.above)]).encode())
    yield _parse(path, content, start, dialect, text_columns, dialect.account())


def parse_text(text: str, source: object, text_columns: Collection[str] = ()) -> Table:
    lines = _head((match[0] for match in re.finditer(r"[^\r\n]*(?:\r\n|\r|\n|$)", text)), source)
    dialect, content = sniff(lines, source, text_columns), text.encode()
    table = _parse(source, content, len("".join(dialect.above).encode()), dialect, text_columns, dialect.account())
    return with_segment_times(table, content) if text.startswith(_LABVIEW) else table


def _head(lines: Iterator[str], source: object) -> list[str]:
    """The first lines of a file; fewer of them if they are very long."""
    head, size = [], 0
    for line in islice(lines, HEAD_LINES):
        if len(line) > MAX_LINE_BYTES:
            check_limit(f"bytes in a line of {source}", len(line), MAX_LINE_BYTES, "write a row per instant")
        head.append(line)
        if (size := size + len(line)) > 4 * _HEAD_BYTES and len(head) >= 24:
            break
    return head


def sniff(lines: list[str], source: object, stated: Collection[str] = ()) -> Dialect:
    """Find the dialect from the first lines, with their endings. `stated` are names that the header may have."""
    filled = [line.strip("\r\n") for line in lines if line.strip() and not line.startswith("#")]
    if not filled:
        raise InputError(f"{source} is empty")
    remarks = next((count for count, line in enumerate(filled[:-_FOOTER_LINES:-1]) if holds_numbers(line[:2000])), 0)
    filled = filled[: len(filled) - remarks]
    delimiter = _delimiter(filled)
    columns = 1 + (_unpadded(filled[-1]) if delimiter == " " else filled[-1]).count(delimiter)
    check_limit(f"columns in {source}", columns, MAX_CHANNELS, "a table has a row per instant: transpose it?")
    reader = csv.reader(map(_unpadded, lines) if delimiter == " " else lines, delimiter=delimiter)
    try:
        rows, row_ends = zip(*((list(map(str.strip, row)), reader.line_num) for row in reader), strict=True)
    except csv.Error as error:
        raise InputError(f"{source} is not a table ({error}); write a row per instant") from error
    header = find_header(list(rows), stated)
    if header.first_row >= len(rows) or not any(map(any, rows[header.first_row :])):
        raise InputError(f"{source} has a header but no rows")
    above, width = lines[: row_ends[header.first_row - 1] if header.first_row else 0], len(header.kinds)
    if header.names is None and above:
        ends_empty = not header.kinds[-1]
        names, units = listed_columns(above, width - ends_empty)
        if names:
            header = replace(header, names=names + [""] * ends_empty, units=units and units + [""] * ends_empty)
    marks = find_marks(list(rows[header.first_row :]), header.kinds, delimiter, source)
    names_line = None if header.row is None else lines[row_ends[header.row] - 1].strip("\r\n")
    ragged = header.row is not None and any(rows[header.row][width:])
    padded = delimiter == " " and any(_unpadded(line) != line for line in lines)
    return Dialect(delimiter, marks, header, above, names_line, ragged, padded)


def holds_numbers(line: str) -> bool:
    """Whether a line looks more like data than like a title or a header, whatever its delimiter."""
    kinds = [kind_of(cell.strip('"')) for cell in re.split(r"[\s;|,]+", line.strip())]
    return kinds.count("number") + kinds.count("date") > kinds.count("text") and not line.startswith("#")


def _unpadded(text: str) -> str:
    """Reduce the padding between aligned columns to one space."""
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
    if len(cells) == 2 and is_known(cells[1]) and len(lines[0].split()) == 1:  # one column, with a unit in each cell
        return ","
    return " " if len(cells) > 1 and any(kind_of(cell) == "number" for cell in cells) else ","


def _parse(
    source: object, content: Any, start: int, dialect: Dialect, text_columns: Collection[str], account: Account
) -> Table:
    """Parse the rows in the UTF-8 `content`, from byte `start` on."""
    try:
        cells, skipped = _rows(source, content, start, dialect, text_columns)
        kinds = zip(dialect.header.kinds, cells.dtypes.tolist(), strict=True)
        suspect = any(kind == "number" and dtype.kind == "O" for kind, dtype in kinds)
        restarts = _without_restarts(content, start, dialect) if suspect or skipped.skipped else None
    except InputError:
        if (restarts := _without_restarts(content, start, dialect)) is None:
            raise
    if restarts is not None:
        cells, skipped = _rows(source, restarts[0], 0, dialect, text_columns)
        skipped = skipped.skipping(restarts[1], "the header comes again", dialect.names_line or "", expected=True)
    return dialect.table(cells, source, account + skipped)


def _without_restarts(content: Any, start: int, dialect: Dialect) -> tuple[bytes, int] | None:
    """The content without the headers that a restarted logger wrote again, and their line count; None if none."""
    above, delimiter = [line.strip("\r\n").encode() for line in dialect.above], re.escape(dialect.delimiter.encode())
    words = [line for line in above if re.match(rb"\W*[A-Za-z]", line)]
    names = (dialect.names_line or "").encode()
    if not words or content.find(names or words[-1], start) < 0:
        return None
    # A setting may come again with another value. The names must be the same, or the columns would differ.
    keys = {re.escape(re.split(delimiter, line)[0]) for line in words if line != names} - {b""}
    settings = rb"(?:%b)(?:%b[^\r\n]*)?" % (b"|".join(keys), delimiter) if keys else rb"(?!)"
    # LabVIEW writes a line with only a tab before each header.
    lines = rb"(?m)^(?:\t\r?\n)?(?:%b|%b)\r?$" % (b"|".join(map(re.escape, words)), settings)
    return re.subn(lines, b"", content[start:])


def _footer(content: Any, start: int, dialect: Dialect) -> tuple[int, Account]:
    """Where the data ends, and the lines below it."""
    end, account, first = len(content), Account(), max(start, len(content) - 2**18)
    lines = content[first:end].splitlines(keepends=True)[1:]
    for line in lines[:-_FOOTER_LINES:-1]:
        text = line.decode(errors="replace").strip("\r\n")
        if text.count('"') % 2 or len(text) > 2**16:  # it may be the end of a cell that spans lines
            break
        reader = csv.reader([_unpadded(text) if dialect.padded else text], delimiter=dialect.delimiter)
        row = [cell.strip() for cell in next(reader, [])]
        cut_off = not line.endswith((b"\n", b"\r")) and 0 < len(row) < len(dialect.header.kinds)
        if cut_off and not dialect.header.is_footer(row):
            account = account.skipping(1, "the last line is cut off", text)
        elif not any(row):
            account = account.skipping(bool(text.strip()), "they are empty", "at the end", expected=True)
        elif dialect.header.is_footer(row):
            account = account.skipping(1, "they stand below the data", text)
        else:
            break
        end -= len(line)
    return end, Account(skipped=account.skipped[::-1]).summed()


def _rows(
    source: object, content: Any, start: int, dialect: Dialect, text_columns: Collection[str]
) -> tuple[pd.DataFrame, Account]:
    header, delimiter = dialect.header, dialect.delimiter
    end, footer = _footer(content, start, dialect)
    if dialect.padded:
        content = _unpadded(content[start:end].decode(errors="replace")).encode()
        start, end = 0, len(content)
    columns, odd = [str(index) for index in range(len(header.kinds))], list[Skipped]()
    described = enumerate(zip(header.kinds, header.names or columns, strict=True))
    textual = (at for at, (kind, name) in described if kind == "date" or name.casefold() in text_columns)
    as_text = [columns[at] for at in (*textual, *header.unused)]

    def on_odd_row(row: arrow_csv.InvalidRow) -> str:
        if not row.text.strip(f' \t"{delimiter}'):
            odd.append(Skipped(1, "they are empty", row.text[:60], expected=True))
        elif row.text.startswith("#"):
            odd.append(Skipped(1, "they are comments", row.text[:60], expected=True))
        elif re.fullmatch(rf"[^\d{re.escape(delimiter)}]+[\s{re.escape(delimiter)}]*", row.text):
            odd.append(Skipped(1, "they hold only words", row.text[:60]))
        else:
            return "error"
        return "skip"

    large = end - start > 2**18  # threads cost more than a small file takes
    quoted = content.find(b'"', start, start + 2**24) >= 0
    reading = arrow_csv.ReadOptions(column_names=columns, block_size=max(2**20, 64 * len(columns)), use_threads=large)
    parsing = arrow_csv.ParseOptions(delimiter=delimiter, invalid_row_handler=on_odd_row, newlines_in_values=quoted)
    types, decimal = dict.fromkeys(as_text, pa.string()), dialect.marks.decimal
    converting = arrow_csv.ConvertOptions(column_types=types, null_values=NOT_AVAILABLE, decimal_point=decimal)

    def parse(first: int, last: int) -> pa.Table:
        return arrow_csv.read_csv(pa.py_buffer(content).slice(first, last - first), reading, parsing, converting)

    try:
        cells = _in_parts(content, start, end, parse) if end - start > 2 * _PART_BYTES and not quoted else None
        if cells is None:
            odd.clear()
            cells = parse(start, end).to_pandas(split_blocks=True, use_threads=large)
    except pa.ArrowInvalid as error:
        if not dialect.ragged:
            raise InputError(f"{source} has a row that does not fit its {len(columns)} columns: {error}") from error
        odd.clear()
        settings = {"sep": delimiter, "decimal": decimal, "dtype": dict.fromkeys(as_text, str)}
        cells = pd.read_csv(io.BytesIO(content[start:end]), names=columns, usecols=columns, index_col=False, **settings)
        cells = cells.astype(dict.fromkeys(cells.columns[cells.isna().all()], object))
    return cells, Account(skipped=tuple(odd)).summed() + footer


def _in_parts(content: Any, start: int, end: int, parse: Callable[[int, int], pa.Table]) -> pd.DataFrame | None:
    """Parse a large file in parts; None if a later part has other types, or far more rows, than the first.

    Filling new memory costs as much as parsing, so each part's floats go straight into their final array.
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
            chunks = [chunk.to_numpy(zero_copy_only=False) for chunk in part[name].chunks]
            np.concatenate(chunks, out=row[count : count + len(part)])
        others.append(part.drop_columns(floats))
        count += len(part)
    columns = dict(pa.concat_tables(others).to_pandas().items()) | dict(zip(floats, block[:, :count], strict=True))
    return pd.DataFrame({name: columns[name] for name in schema.names}, copy=False)
