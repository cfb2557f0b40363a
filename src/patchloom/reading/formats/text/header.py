"""Which rows of a text table are its settings, its header, its data and its footer."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

import pandas as pd

from patchloom.data.units import split_unit
from patchloom.reading.formats.text.cells import Rows, are_units, gives_units, kind_of, padded, shape_of
from patchloom.reading.formats.text.settings import declared_rate, declared_start

Shapes = frozenset[tuple[int, str]]  # what the data's text looks like in each column
_SUMMARY = re.compile(
    r"(grand |sub ?)?totals?|sum|average|avg|mean|median|min(imum)?|max(imum)?|count|std\.?( ?dev\w*)?|summe|gesamt",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Header:
    first_row: int  # of data
    kinds: list[str]  # of each column: "number", "date", "text", or "" for one that is empty
    names: list[str] | None = None  # None with no header
    units: list[str] | None = None
    row: int | None = None  # where the names stand
    unused: tuple[int, ...] = ()  # columns that hold settings beside the data
    rate: float | None = None  # if a setting gives it
    start: pd.Timestamp | None = None  # if a setting gives it
    only_name: str | None = None  # a setting's name for the one channel of a file with no header
    shapes: Shapes = frozenset()

    def is_footer(self, row: list[str]) -> bool:
        """Whether a row at the end is a summary or a remark."""
        if row and _SUMMARY.fullmatch(row[0].rstrip(":")) and (0, shape_of(row[0])) not in self.shapes:
            return True
        if _resembles(row, self.shapes):
            return False
        words = any(kind_of(cell) == "text" for cell in row)
        if len(row) < len(self.kinds) - (not self.kinds[-1]):
            return words or any(re.search(r"[A-Za-z]{3}", cell) for cell in row)
        pairs = zip(self.kinds, row, strict=False)
        fits = [kind == kind_of(cell) for kind, cell in pairs if kind in ("number", "date")]
        if not words or not fits or any(fits):
            return False
        return self.kinds[0] != "text" or sum(map(bool, row)) == 1 or len(row) != len(self.kinds)


def _resembles(row: list[str], shapes: Shapes) -> bool:
    return bool(shapes) and any((column, shape_of(cell)) in shapes for column, cell in enumerate(row) if cell)


def find_header(rows: Rows, stated: Collection[str] = ()) -> Header:
    """Learn what data looks like from the last rows, then find where it starts and what stands above it.

    A row of words with one of the `stated` names, in lower case, is never data. With "path" it is a manifest's header.
    """
    filled = [index for index, row in enumerate(rows) if any(row) and not _is_comment(row)]
    if not filled:
        return Header(len(rows), [])
    filled = _without_remarks(rows, filled)
    kinds = _kinds([rows[index] for index in filled[max(len(filled) // 2, len(filled) - 20) :]])
    wide = [index for index in filled if len(rows[index]) >= len(kinds) - (not kinds[-1])]
    if beside := _beside(rows, wide, kinds):
        return beside
    typed = [column for column, kind in enumerate(kinds) if kind in ("number", "date")]

    def found(index: int) -> set[str]:
        return {kind_of(rows[index][column]) for column in typed}

    def is_data(index: int) -> bool:
        return any(seen := found(index)) and "text" not in seen and bool(kinds[0] or kind_of(rows[index][0]) != "text")

    if (first := next(filter(is_data, wide), None)) is None:  # all text: the header is the first of the fullest rows
        row = max(wide, key=lambda index: sum(map(bool, rows[index])))
        shapes = _shapes([rows[index] for index in wide if index > row][:-1], kinds)
        return Header(row + 1, kinds, padded(rows[row], len(kinds)), row=row, shapes=shapes)
    # Numbers among the settings, or as names, are not data if the first row of words comes after them.
    title = next((index for index in wide if found(index) == {"text"}), 0) if typed[1:] else 0
    distinct = len({rows[title][column] for column in typed}) == len(typed) if title > first else False
    if distinct or (title == first + 1 and are_units(rows[title])):
        first = next((index for index in wide if index > title and is_data(index)), first)

    shapes = _shapes([rows[index] for index in wide if "text" in kinds and index >= first and is_data(index)], kinds)
    before = [index for index in wide if index < first]
    named = [at for at in before if found(at) <= {"text", ""} and any(cell.casefold() in stated for cell in rows[at])]
    # Rows with blank numbers, or with words as ids, are still data.
    data = [index for index in before if _resembles(rows[index], shapes) and index not in named[:1]]
    before = [index for index in before if index not in data]
    above = [index for index in before if 2 * sum(map(bool, rows[index])) > len(typed)]
    wordy = [index for index in above if found(index) <= {"text", ""}]
    if wordy[1:] and wordy[-1] + 1 in before and found(wordy[-1] + 1) == {"text", ""}:  # as pandas names an index
        wordy.append(wordy[-1] + 1)
    if named and "path" in map(str.casefold, rows[named[0]]):
        wordy, before = named[:1], before[: before.index(named[0]) + 1]
    if wordy or (above and not (len(kinds) < 3 and declared_rate([rows[above[-1]]]))):
        header = _with_names(rows, before, wordy or above[-1:], kinds)
    else:
        header = _bare(rows, min([first, *data]), kinds)
    settings = [row for index, row in enumerate(rows[: header.first_row]) if index != header.row]
    rate = header.rate or declared_rate(settings)
    return replace(header, rate=rate, start=header.start or (declared_start(settings) if rate else None), shapes=shapes)


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("#") and (not any(row[1:]) or "{" in row[0])


def _kinds(tail: Rows) -> list[str]:
    width, kinds = Counter(map(len, tail)).most_common(1)[0][0], []
    for column in zip(*(row for row in tail if len(row) == width), strict=True):
        seen = Counter(filter(None, map(kind_of, column)))
        kinds.append(seen.most_common(1)[0][0] if seen else "")
    if kinds[0] == "text" and 2 * sum(not row[0] for row in tail) > len(tail):
        kinds[0] = ""  # in a short file, the tail reaches into the settings
    return kinds


def _shapes(data: Rows, kinds: list[str]) -> Shapes:
    """A word such as "total" that comes only once is the footer's, not a variable's name."""
    cells = Counter(pair for row in data for pair in enumerate(row[: len(kinds)]) if pair[1])
    usual = (pair for pair, count in cells.items() if count > 1 or not _SUMMARY.fullmatch(pair[1]))
    return frozenset((at, shape_of(cell)) for at, cell in usual if kinds[at] == "text")


def _without_remarks(rows: Rows, filled: list[int]) -> list[int]:
    """The `filled` rows, without the remarks that end a short file."""

    def numbers(index: int) -> int:
        return sum(kind_of(cell) in ("number", "date") for cell in rows[index])

    if len(rows[filled[-1]]) == len(rows[filled[len(filled) // 2]]) and numbers(filled[-1]):
        return filled
    counts = list(map(numbers, filled))
    return filled[: 1 + max((at for at, count in enumerate(counts) if 2 * count > max(counts)), default=len(filled))]


def _beside(rows: Rows, wide: list[int], kinds: list[str]) -> Header | None:
    """Some oscilloscopes write pairs of a setting and its value to the left of the first samples."""
    left = next((column for column, kind in enumerate(kinds) if kind), 0)
    if left < 2 or not wide or kind_of(rows[wide[0]][0]) != "text" or kind_of(rows[wide[0]][left]) != "number":
        return None
    settings = [rows[index][:left] for index in wide if rows[index][0]]
    name = next((row[1] for row in settings if re.fullmatch(r"source|channel", row[0], re.I)), None)
    unit = next((row[1] for row in settings if gives_units(row[0])), "")
    units = [unit if column > left else "" for column in range(len(kinds))]
    return Header(wide[0], kinds, None, units, None, tuple(range(left)), declared_rate(settings), only_name=name)


def _bare(rows: Rows, first: int, kinds: list[str]) -> Header:
    """The `Header` of a file that has no row of names."""
    cells = [cell for cell in rows[first] if cell]
    if len(cells) > 1 and cells == list(map(str, range(len(cells)))):  # pandas numbers the columns of an unnamed table
        return Header(first + 1, kinds, rows[first] if not rows[first][0] else None, row=first)
    # Wristbands write a row of the start, in Unix time, and a row of the rate.
    top = [{float(cell) for cell in row if re.fullmatch(r"\d+\.?\d*", cell)} for row in rows[first : first + 2]]
    if list(map(len, top)) == [1, 1] and len(set(cells)) == 1 and 8e8 < min(top[0]) < 3e9 and 0 < min(top[1]) < 1e5:
        return Header(first + 2, kinds, rate=min(top[1]), start=pd.Timestamp(min(top[0]), unit="s"))
    return Header(first, kinds)


def _with_names(rows: Rows, before: list[int], wordy: list[int], kinds: list[str]) -> Header:
    """Of the rows of words just above the data, the one with the most different words has the names.

    `before` are the rows above the data that are as wide as it is, and `wordy` those of them that hold no numbers.
    """
    width, block = len(kinds), wordy[-1:]
    while block[0] - 1 in wordy:
        block.insert(0, block[0] - 1)
    upper = padded(rows[block[0] - 1], width) if block[0] - 1 in before else []
    if are_units(rows[block[0]], share=1) and len(set(upper) - {""}) == width:  # the names are numbers
        block.insert(0, block[0] - 1)
    worded = [index for index in block if index == block[0] or not are_units(rows[index])]
    row = max(worded, key=lambda index: (len(set(rows[index][:width]) - {""}), index))
    below = [index for index in before if index > row]
    stated = next((rows[index] for index in below if are_units(rows[index][:width])), [])
    last = max([row, *(index for index in below if index in block or rows[index] is stated)])
    listed = next((["", *cells[1:]] for cells in rows[:row] if cells and gives_units(cells[0])), [])
    names, units = padded(rows[row], width), [unit.strip("-()[]") for unit in padded(stated or listed, width)]
    names[0] = names[0].removeprefix("# ")
    if len(set(names) - {""}) < sum(map(bool, kinds)):
        above = [padded(rows[index], width) for index in before if index < row and rows[index][0][:1] != "#"]
        lower = [padded(rows[index], width) for index in worded if index > row]
        names, units = _completed(names, units, above, row - 1 in before, lower)
    # A setting may also stand in a column of its own, with its value in the row of units.
    upright = declared_rate([list(pair) for pair in zip(rows[row], stated, strict=False)])
    return Header(last + 1, kinds, names, units, row, rate=upright)


def _completed(
    names: list[str], units: list[str], above: Rows, adjoins: bool, below: Rows
) -> tuple[list[str], list[str]]:
    """Complete repeated or blank names from the other header rows. `adjoins`: the last row `above` is adjacent."""
    twins = [column for column, name in enumerate(names) if name and names.count(name) > 1]
    named = sorted({*twins, *(column for column, name in enumerate(names) if name and column)})
    for other in reversed(above) if twins else ():
        if len({other[column] for column in named if kind_of(other[column]) == "text"}) == len(named):
            # A row of labels tells apart names such as "Value (V)", which then only give the unit.
            units = [unit or (at in twins and split_unit(names[at])[1]) or "" for at, unit in enumerate(units)]
            return [other[at] if at in twins else name for at, name in enumerate(names)], units
    upper = above[-1:] if adjoins and above and len(set(above[-1]) - {""}) > 1 else []  # one word alone is a title
    if not twins and not any(any(row[1:]) for row in below):
        columns = zip(names, *upper, *below, strict=True)
        return [name or next(filter(None, column), "") for name, *column in columns], units
    rows = [*upper, list(names), *below]
    top, others = rows[0], rows[1:]
    for column in range(1, len(top)):  # a merged cell has its text in its first column
        top[column] = top[column] or (top[column - 1] if any(row[column] for row in others) else "")
    stacked = [".".join(dict.fromkeys(filter(None, column))) for column in zip(top, *others, strict=True)]
    return stacked if others and len(set(stacked)) > len(set(names)) - bool(below) else names, units
