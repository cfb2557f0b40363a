"""Delimited text: find the dialect, the header and the first row of data, then let pyarrow read it."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import charset_normalizer
import pandas as pd
import pyarrow as pa
from clevercsv import Sniffer
from pyarrow import csv as arrow_csv

from patchloom.data.lengths import unit_seconds
from patchloom.data.units import is_known, split_unit
from patchloom.errors import MAX_LINE_BYTES, InputError, check_limit, check_memory
from patchloom.feedback import note

NOT_AVAILABLE = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "-nan", "NULL", "null", "None", "<NA>"]

HEAD_LINES = 200
_NUMBER = re.compile(r"[-+−]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE)
_DATE = re.compile(
    r"\d{1,4}([-/.]\d{1,2}[-/.]\d{1,4}|:\d\d|-\d\d$|[- ][a-z]{3,9}[- ]\d)|[a-z]{3,9} \d\d?,? \d{4}", re.I
)


@dataclass(frozen=True)
class _Layout:
    names: list[str] | None  # None with no header
    first_row: int  # of data, counting the rows of the head
    kinds: list[str]  # of each column: "number", "date" or "text"


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    decimal: str
    names: list[str] | None  # None with no header
    kinds: list[str]
    skipped: int  # lines before the data


def decode(path: Path) -> str:
    check_memory(f"reading {path}", 4.0 * path.stat().st_size, "split the file, or convert it to Parquet")
    return decode_bytes(path.read_bytes(), path)


def decode_bytes(content: bytes, source: object) -> str:
    fits = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0)
    best = min(fits, key=lambda fit: "utf_8" not in fit.could_be_from_charset, default=None)  # never valid by chance
    if best is None or "\0" in (text := str(best))[:4096]:
        raise InputError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252; export it as CSV")
    return text.removeprefix("\ufeff")


def read_delimited(path: Path, text_columns: Collection[str] = ()) -> pd.DataFrame:
    """A table whose `text_columns` (lower case) stay as written. With no header, its columns are numbers."""
    text = decode(path)
    lines = [match[0] for match in islice(re.finditer(r"[^\r\n]*(?:\r\n|\r|\n|$)", text), HEAD_LINES)]
    dialect = sniff(lines, path)
    body = text[sum(map(len, lines[: dialect.skipped])) :]
    body = _unpadded(body) if dialect.delimiter == " " and any(_unpadded(line) != line for line in lines) else body
    names = dialect.names or [""] * len(dialect.kinds)
    as_text = [
        kind == "date" or name.casefold() in text_columns for name, kind in zip(names, dialect.kinds, strict=True)
    ]
    table = _parse(path, body, dialect.delimiter, dialect.decimal, as_text)
    table.columns = dialect.names or range(len(names))
    return table


def sniff(lines: list[str], source: object) -> Dialect:
    """From the first lines, with their endings."""
    check_limit(f"bytes in a line of {source}", max(map(len, lines)), MAX_LINE_BYTES, "write a row per instant")
    filled = [line.strip("\r\n") for line in lines if line.strip() and not line.startswith("#")]
    if not filled:
        raise InputError(f"{source} is empty")
    delimiter = _delimiter(filled)
    reader = csv.reader(map(_unpadded, lines) if delimiter == " " else lines, delimiter=delimiter)
    try:
        rows, row_ends = zip(*(([cell.strip() for cell in row], reader.line_num) for row in reader), strict=True)
    except csv.Error as error:
        raise InputError(f"{source} is not a table ({error}); write a row per instant") from error
    layout = _layout(list(rows))
    if layout.first_row >= len(rows) or not any(map(any, rows[layout.first_row :])):
        raise InputError(f"{source} has a header but no rows")
    decimal = _decimal_mark(source, list(rows[layout.first_row :]), layout, delimiter)
    return Dialect(
        delimiter, decimal, layout.names, layout.kinds, row_ends[layout.first_row - 1] if layout.first_row else 0
    )


def holds_numbers(line: str) -> bool:
    """Whether a line looks more like data than like a title or a header, whatever its delimiter."""
    kinds = [_kind(cell.strip('"')) for cell in re.split(r"[\s;|,]+", line.strip())]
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
        dialect = Sniffer().sniff("\n".join(sample), delimiters=candidates)
        return (dialect and dialect.delimiter) or candidates[0]
    if candidates:
        return candidates[0]
    cells = sample[-1].split()
    return " " if len(cells) > 1 and any(_kind(cell) == "number" for cell in cells) else ","


def _kind(cell: str) -> str:
    if cell in NOT_AVAILABLE:
        return ""
    return "date" if _DATE.match(cell) else "number" if _NUMBER.fullmatch(cell) else "text"


def _layout(rows: list[list[str]]) -> _Layout:
    """Learn what data looks like from the end of the head, then find where it starts and the header above it."""
    filled = [index for index, row in enumerate(rows) if any(row) and not (row[0].startswith("#") and not any(row[1:]))]
    if not filled:
        return _Layout(None, len(rows), [])
    tail = [rows[index] for index in filled[max(len(filled) // 2, len(filled) - 20) :]]
    width = Counter(map(len, tail)).most_common(1)[0][0]
    kinds = []
    for column in zip(*(row for row in tail if len(row) == width), strict=True):
        seen = Counter(filter(None, map(_kind, column)))
        kinds.append(seen.most_common(1)[0][0] if seen else "")
    typed = [column for column, kind in enumerate(kinds) if kind in ("number", "date")]
    wide = [index for index in filled if len(rows[index]) >= width or (len(rows[index]) == width - 1 and not kinds[-1])]

    def is_data(row: list[str]) -> bool:
        found = [_kind(row[column]) for column in typed]
        return any(found) and "text" not in found

    first = next((index for index in wide if is_data(rows[index])), None)
    if first is None:  # all text: the header is the first of the fullest rows
        header = max(wide, key=lambda index: sum(map(bool, rows[index])))
        return _Layout(_names(rows[header], None, width), header + 1, kinds)

    above = [index for index in wide if index < first and 2 * sum(map(bool, rows[index])) > len(typed)]
    wordy = [index for index in above if all(_kind(rows[index][column]) in ("text", "") for column in typed)]
    units = max((index for index in wide if index < first), default=0)  # few of its cells need be filled
    if wordy and wordy[0] < units and _are_units(rows[units]):
        return _Layout(_names(rows[max(set(wordy) - {units})], rows[units], width), units + 1, kinds)
    if above:
        header = (wordy or above)[-1]
        return _Layout(_names(rows[header], None, width), header + 1, kinds)
    # pandas writes 0, 1, 2, ... as the header of an unnamed table.
    numbering = [cell for cell in rows[first] if cell]
    if len(numbering) > 1 and numbering == list(map(str, range(len(numbering)))):
        return _Layout(rows[first] if not rows[first][0] else None, first + 1, kinds)
    return _Layout(None, first, kinds)


def _are_units(row: list[str]) -> bool:
    cells = [cell for cell in row if cell.strip("-")]
    units = [cell[0] in "([" or cell == "%" or is_known(cell) or bool(unit_seconds(cell)) for cell in cells]
    return 2 * sum(units) >= len(cells)


def _names(header: list[str], units: list[str] | None, width: int) -> list[str]:
    names = [*header, ""][:width]
    names[0] = names[0].removeprefix("# ")
    for column, unit in enumerate((units or [])[:width]):
        if unit.strip("-") and not split_unit(names[column])[1]:
            names[column] += f" ({unit.strip('()[]')})"
    return names


def _decimal_mark(source: object, rows: list[list[str]], layout: _Layout, delimiter: str) -> str:
    numbers = [cell for row in rows for cell, kind in zip(row, layout.kinds, strict=False) if kind == "number"]
    with_comma = [cell for cell in numbers if "," in cell]
    if not with_comma or any("." in cell for cell in numbers):
        return "."
    if delimiter != ";" and all(re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", cell) for cell in with_comma):
        raise InputError(f"{source}: the comma in {with_comma[0]} may mark decimals or thousands; save it with neither")
    return ","


def _parse(path: Path, body: str, delimiter: str, decimal: str, as_text: list[bool]) -> pd.DataFrame:
    columns = [str(index) for index in range(len(as_text))]
    last_line = "" if body.endswith(("\n", "\r")) else body[-MAX_LINE_BYTES // 16 :].splitlines()[-1]

    def on_odd_row(row: arrow_csv.InvalidRow) -> str:
        if row.text == last_line and row.actual_columns < row.expected_columns:
            note(f"{path}: the last line is cut off, and is left out")
            return "skip"
        return "skip" if not row.text.strip(f' \t"{delimiter}') or row.text.startswith("#") else "error"

    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(body.encode()),
            arrow_csv.ReadOptions(column_names=columns, block_size=max(2**20, 64 * len(columns))),
            arrow_csv.ParseOptions(delimiter=delimiter, invalid_row_handler=on_odd_row, newlines_in_values='"' in body),
            arrow_csv.ConvertOptions(
                column_types={name: pa.string() for name, text in zip(columns, as_text, strict=True) if text},
                null_values=NOT_AVAILABLE,
                decimal_point=decimal,
            ),
        )
    except pa.ArrowInvalid as error:
        raise InputError(f"{path} has a row that does not fit its {len(columns)} columns: {error}") from error
    return table.to_pandas()
