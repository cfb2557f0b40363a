"""CSV or JSON Lines that arrive in pieces. A bad line costs only itself, and a new header is adopted."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from copy import copy

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from patchloom.data.account import Account
from patchloom.data.units import name_key
from patchloom.errors import MAX_CHANNELS, MAX_LINE_BYTES, InputError
from patchloom.reading.formats.json_lines import parse_json_lines
from patchloom.reading.formats.text.delimited import HEAD_LINES, Dialect, decode_bytes, holds_numbers, sniff
from patchloom.reading.numbers import NOT_AVAILABLE
from patchloom.reading.table import Table, as_table
from patchloom.store.state import State, as_array
from patchloom.streaming.parsing import SOURCE

_MOST_MISFITS = 100  # consecutive lines of numbers that may fail to fit the columns
_CUT_OFF = re.compile(rb"(?:\d[\d.,;:|\t TZ+-]*[\d.,;:|\t-]|[-\d][\d.,;|\t-]*)?")  # what is left of a row


class LineReader:
    """`on_malformed` is told how many lines were skipped. A line that names the `channels` is a header.

    The cells of the column `key` stay as they are written.
    """

    def __init__(self, on_malformed: Callable[[int], None], channels: Collection[str] = (), key: str = "") -> None:
        self._on_malformed, self._channels, self._key = on_malformed, channels, name_key(key)
        self.sent: set[str] = set()  # the names in the JSON objects that were read last
        self._partial = bytearray()  # a line whose end has not come
        self._overlong = False
        self._head: list[bytes] = []  # the first lines, which say what the format is
        self._format: Dialect | str | None = None  # "json" for JSON Lines
        self._keys: dict[str, None] = {}  # the header's names, or all that JSON objects have had so far
        self._misfits = 0

    def read(self, content: bytes, last: bool = False) -> Iterator[Table]:
        """Yield the rows that these bytes complete, a table per header. `last` ends an unfinished line."""
        lines = self._whole_lines(content + b"\n" * last)
        while True:
            if self._format is None:
                self._head += lines
                lines = self._settle(last)
            change = self._new_header(lines)
            if lines[:change] and (table := self._table(lines[:change])) is not None:
                yield table
            if change is None:
                break
            self._format, self._head, self._misfits, lines = None, [], 0, lines[change:]
        if self._misfits >= _MOST_MISFITS:
            self._misfits = 0
            raise InputError(f"the rows of {SOURCE} no longer fit its columns; send a header that names them")

    @property
    def reads_csv(self) -> bool:
        return isinstance(self._format, Dialect)

    def trial(self, on_malformed: Callable[[int], None]) -> "LineReader":
        """A copy that goes on from here."""
        other = copy(self)
        other._on_malformed, other._partial = on_malformed, self._partial.copy()
        other._head, other._keys = list(self._head), dict(self._keys)
        return other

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
        """Find the format from the first lines, and return their lines of data; none until the format is clear."""
        lines, head = self._head, self._head[:HEAD_LINES]
        if not lines:
            return []
        text = [line.decode("utf-8-sig", errors="replace") for line in head]
        if any(line.lstrip().startswith(("{", "[{")) for line in text[:3]):
            self._format, self._head = "json", [b"{}"]
            return lines
        numeric = list(map(holds_numbers, text))
        # What follows a later header must not decide what the first one means.
        first = next((text[at] for at, line in enumerate(head) if not numeric[at] and self._header_in(line)), "")
        names = _names_in(first)
        headers = [at for at, line in enumerate(head) if not numeric[at] and self._header_in(line, names)]
        later = next((at for at in headers[1:] if any(numeric[headers[0] : at])), None)
        if later is None and sum(numeric[-2:]) < 2 and len(head) < HEAD_LINES and not last:
            return []
        if not any(numeric) and len(head) < 3 and self._keys:  # a header, and then the end
            return []
        # Only a header's encoding matters. Noise in a line of numbers must not decide it.
        text = [
            decoded if is_numeric or line.isascii() else decode_bytes(line, SOURCE)
            for line, decoded, is_numeric in zip(head[:later], text, numeric, strict=False)
        ]
        self._format = sniff([f"{line}\n" for line in text], SOURCE)
        self._head, self._keys = head[:later], dict.fromkeys(self._format.header.names or self._keys or [""])
        return lines[len(self._format.above) :]

    def _header_in(self, line: bytes, others: Iterable[str] = ()) -> bytes | None:
        """The line, if it names two of the columns or the only one. A restart may leave part of a row before it."""
        known = {name_key(name) for name in (*self._keys, *self._channels, *others) if not name.isdigit()} - {""}
        for candidate in line[_CUT_OFF.match(line).end() :], line:  # type: ignore[union-attr]
            text = candidate[:100_000].decode("utf-8-sig", errors="replace")
            if known and len(_names_in(text) & known) >= min(2, len(known)) and not holds_numbers(text):
                return candidate
        return None

    def _new_header(self, lines: list[bytes]) -> int | None:
        """The index of the first header among the lines that differs from the present one."""
        if not isinstance(self._format, Dialect) or not lines:
            return None
        words = {re.match(rb"\w*", name_key(name).encode())[0] for name in (*self._keys, *self._channels)}  # type: ignore[index]
        words, content = {word for word in words if word and not word.isdigit()}, b"\n".join(lines).lower()
        if not (words := {word for word in words if word in content}):  # the usual case, and a fast one
            return None
        above = set(self._head[: len(self._format.above)])
        for at, line in enumerate(lines):
            if any(word in line.lower() for word in words) and (header := self._header_in(line)) is not None:
                lines[at] = header
                if header not in above:
                    return at
        return None

    def _table(self, lines: list[bytes]) -> Table | None:
        return self._csv(lines, self._format) if isinstance(self._format, Dialect) else self._json(lines)

    def _csv(self, lines: list[bytes], dialect: Dialect) -> Table | None:
        above, kinds = set(self._head[: len(dialect.above)]), dialect.header.kinds
        lines = [line for line in lines if line not in above]  # a header may well come with every message
        rows = [line for line in lines if not line.startswith(b"#") and not line.count(b'"') % 2]
        if dialect.delimiter == " ":
            rows = [b" ".join(line.split()) for line in rows]
        if not rows:
            self._on_malformed(len(lines))
            return None
        names, body = list(map(str, range(len(kinds)))), b"\n".join([*rows, b""]).decode(errors="replace").encode()
        dates = {name: pa.string() for name, kind in zip(names, kinds, strict=True) if kind == "date"}
        titles = zip(names, dialect.header.names or () if self._key else (), strict=False)
        dates |= {name: pa.string() for name, title in titles if name_key(title) == self._key}
        misfits: set[int] = set()

        def on_odd_row(row: arrow_csv.InvalidRow) -> str:
            misfits.update([row.number] if holds_numbers(row.text[:500]) else [])
            return "skip"

        read = arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=len(body) + 1)
        parse = arrow_csv.ParseOptions(delimiter=dialect.delimiter, invalid_row_handler=on_odd_row)
        decimal = dialect.marks.decimal
        convert = arrow_csv.ConvertOptions(column_types=dates, null_values=NOT_AVAILABLE, decimal_point=decimal)
        cells = arrow_csv.read_csv(pa.py_buffer(body), read, parse, convert)
        self._on_malformed(len(lines) - len(cells))
        run = next((count for count in range(len(rows)) if len(rows) - count not in misfits), None)  # at the end
        self._misfits = self._misfits + len(rows) if run is None else run
        return dialect.table(cells.to_pandas(use_threads=False), SOURCE, Account()) if len(cells) else None

    def _json(self, lines: list[bytes]) -> Table | None:
        cells, malformed = parse_json_lines(lines)
        self._on_malformed(len(malformed))
        self.sent = set(map(str, cells.columns))
        if len(self._keys) < MAX_CHANNELS:  # a value that one line leaves out is missing
            self._keys |= dict.fromkeys(cells.columns)
        return as_table(cells.reindex(columns=list(self._keys)), SOURCE) if cells.size else None

    def state(self) -> State:
        keys = json.dumps(list(self._keys)).encode()
        texts = {"partial": bytes(self._partial), "head": b"\n".join(self._head), "keys": keys}
        return {name: as_array(text) for name, text in texts.items()} | {"settled": np.array(self._format is not None)}

    def restore(self, state: State) -> None:
        self._partial, self._head = bytearray(state["partial"].tobytes()), state["head"].tobytes().splitlines()
        self._keys = dict.fromkeys(json.loads(state["keys"].tobytes()))
        if state["settled"]:
            self._settle(last=True)


def _names_in(line: str) -> set[str]:
    cells = re.split(r"[,;\t|]" if re.search(r"[,;\t|]", line) else " +", line)
    return {name_key(cell.strip(' "')) for cell in cells}
