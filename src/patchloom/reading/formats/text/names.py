"""The names and the units of a text table's columns, from the rows of words above its data."""

from typing import NamedTuple

from patchloom.data.units import split_unit
from patchloom.reading.formats.text.cells import Rows, are_units, gives_units, kind_of, padded


class Names(NamedTuple):
    names: list[str]
    units: list[str]
    row: int  # where the names stand
    last: int  # the header's last row
    units_row: list[str]  # as written; empty if there is none


def find_names(rows: Rows, before: list[int], wordy: list[int], kinds: list[str]) -> Names:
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
    return Names(names, units, row, last, stated)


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
